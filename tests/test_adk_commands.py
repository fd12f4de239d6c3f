"""ADK's own command line, and the demo, with the example agent."""

import contextlib
import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from session_store import service_from_uri
from session_store.cli import demo_workflow
from session_store.errors import InvalidInputError
from tests.servers import free_port, sql, wait_for_port
from tests.support import ROOT, cli

ADK = [sys.executable, "-m", "google.adk.cli"]


@pytest.fixture
def agents(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "agents")


@contextlib.contextmanager
def adk_server(command, agents, url, log):
    port = free_port()
    arguments = [command, "--host", "127.0.0.1", "--port", str(port), "--session_service_uri", f"store+{url}"]
    with log.open("a") as output, subprocess.Popen([*ADK, *arguments, agents], stdout=output) as server:

        def post(path, body):
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                return json.load(response)

        try:
            wait_for_port(port, server)
            yield post
        finally:
            server.kill()


def test_a_pause_over_http_survives_a_restart_of_the_server(url, agents, tmp_path):
    def turn(part):
        message = {"role": "user", "parts": [part]}
        return {"appName": "purchase_approval", "userId": "u", "sessionId": session["id"], "newMessage": message}

    log = tmp_path / "server.log"
    with adk_server("api_server", agents, url, log) as post:
        session = post("/apps/purchase_approval/users/u/sessions", {})
        question = post("/run", turn({"text": "1200"}))[-1]["content"]["parts"][0]["functionCall"]
    # The second start plugs in by the other file.
    (agents / "services.yaml").unlink()
    shutil.copy(agents / "purchase_approval/services.py", agents)
    with adk_server("api_server", agents, url, log) as post:
        answer = {"id": question["id"], "name": question["name"], "response": {"approved": True}}
        assert post("/run", turn({"functionResponse": answer}))[-1]["output"] == {"paid": 1200}
    assert [
        line[4:] for line in log.read_text().splitlines() if line.startswith("ran ")
    ] == demo_workflow.EXPECTED_NODES


@pytest.mark.parametrize("in_url", [True, False], ids=["services.yaml", "services.py"])
def test_options_reach_the_service_in_a_server(sqlite_url, agents, tmp_path, in_url):
    if not in_url:
        (agents / "services.py").write_text("import session_store\nsession_store.register(max_event_bytes=1000)")
    query = "?max_event_bytes=1000&reconnect_patience=2.5" if in_url else ""
    sessions = "/apps/purchase_approval/users/u/sessions"
    with adk_server("api_server", agents, sqlite_url + query, tmp_path / "server.log") as post:
        assert post(sessions, {"state": {"k": "x" * 900}})["state"] == {"k": "x" * 900}
        with pytest.raises(urllib.error.HTTPError):
            post(sessions, {"state": {"k": "x" * 1100}})


def test_options_in_the_url_are_converted_and_win():
    query = "guard_replies=false&reconnect_patience=2.5&pool_size=3&schema=mine"
    service = service_from_uri(f"store+postgresql://u:p%3F@127.0.0.1/db?{query}", pool_size=9, max_depth=7)
    store = service._store
    assert (store.quiet_period, store.database.reconnect_patience, store.codec.limits.max_depth) == (None, 2.5, 7)
    assert (service.db_engine.pool.size(), service.db_engine.url.password) == (3, "p?")
    assert "mine" in store.database.prefix


@pytest.mark.parametrize(
    "query", ["max_depth=1.5", "guard_replies=maybe", "cache_bytes=1&cache_bytes=2", "reconnect_patience=-1"]
)
def test_a_bad_option_in_the_url_is_named(sqlite_url, query):
    with pytest.raises(InvalidInputError, match=query.partition("=")[0]):
        service_from_uri(f"store+{sqlite_url}?{query}")


async def test_adk_web_uses_the_store(sqlite_url, agents, tmp_path):
    with adk_server("web", agents, sqlite_url, tmp_path / "server.log") as post:
        session = post("/apps/purchase_approval/users/u/sessions", {})
    assert await sql(sqlite_url, "SELECT id FROM store_sessions") == [(session["id"],)]


async def test_adk_run_uses_the_store(sqlite_url, agents):
    command = [*ADK, "run", "--session_service_uri", f"store+{sqlite_url}", agents / "purchase_approval"]
    subprocess.run(command, input="20\nexit\n", text=True, check=True, capture_output=True)
    assert await sql(sqlite_url, "SELECT route FROM store_events WHERE route IS NOT NULL") == [('"small"',)]


async def test_the_demo_resumes_and_shows_the_columns(url):
    result = await cli("demo", url)
    assert result.exit_code == 0, result.output
    assert ["purchase_approval@1/check_amount@1", '"large"', '{"amount":1200.0}'] in [
        line.split()[2:] for line in result.output.splitlines()
    ]
    first, again = (line for line in result.output.splitlines() if "idempotency key" in line)
    assert (first, result.output.count("provider: paid"), "killed in mid-run" in result.output) == (again, 1, True)
    assert result.output.count("told the manager") == 1
    record = 'manager Approve a purchase of 1200.00? {"approved": true} finished'
    assert result.output.splitlines()[-1].split()[2:] == record.split()


async def test_the_demo_fails_when_the_store_forgets_a_node(sqlite_url):
    await cli("upgrade", sqlite_url)
    await sql(
        sqlite_url,
        """CREATE TRIGGER forget AFTER INSERT ON store_events BEGIN
           UPDATE store_events SET node_info = NULL WHERE node_path LIKE '%check_amount%'; END""",
    )
    result = await cli("demo", sqlite_url)
    assert result.exit_code == 1
    assert "should have run once" in result.output
