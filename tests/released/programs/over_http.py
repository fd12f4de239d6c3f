"""docs/http.md, and the store in ADK's own commands as docs/service.md sets it up."""

import asyncio
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from fastapi import FastAPI
from fastapi.testclient import TestClient
from google.adk.cli.fast_api import get_fast_api_app

from session_store import ColumnSessionService, DurableRunner
from session_store.runs import approvals_router
from tests.released.programs.agents.shop.agent import root_agent, send
from tests.released.shell import AGENTS, python, release, report

URL = sys.argv[1]
tempfile.tempdir = str(Path.cwd())  # `adk run` keeps a log there.


@contextlib.contextmanager
def adk_server(folder):
    with TestClient(get_fast_api_app(agents_dir=folder, session_service_uri=f"store+{URL}", web=False)) as client:
        yield client


def run(client, session_id, part, route="/run"):
    where = {"appName": "shop", "userId": "alice", "sessionId": session_id}
    return client.post(route, json=where | {"newMessage": {"role": "user", "parts": [part]}})


def reply(ok):
    return {"functionResponse": {"id": "ask-1", "name": "adk_request_input", "response": {"ok": ok}}}


def refusal(response):
    assert response.json()["detail"]
    return response.status_code, response.json()["reason"]


def with_services_yaml():
    shutil.copytree(AGENTS, "with_yaml")
    shutil.copy(release() / "examples/services.yaml", "with_yaml")
    with adk_server("with_yaml") as client:
        client.post("/apps/shop/users/alice/sessions/yaml", json={}).raise_for_status()
        assert run(client, "yaml", {"text": "20"}).json()[-1]["output"] == "refunded 20"
    assert [each["id"] for each in report(f"sessions --app shop {URL}")["sessions"]] == ["yaml"]


def in_adk_run():
    shutil.copytree(AGENTS / "shop", "terminal")
    Path("terminal/services.py").write_text("import session_store\nsession_store.register(reconnect_patience=60)\n")
    assert "Refund 500?" in python(
        f"-m google.adk.cli run --session_service_uri store+{URL} terminal", stdin='500\n{"ok": true}\nexit\n'
    )
    assert [each["answer"] for each in report(f"pending --answered {URL}")["interrupts"]] == [{"ok": True}]


def with_durable_runs(name, durable):
    shutil.copytree(AGENTS, name)
    Path(name, "services.py").write_text(f"import session_store\nsession_store.register(durable={durable})\n")
    sys.modules.pop("services", None)  # ADK imports it by that name, and this process starts several servers.
    with adk_server(name) as client:
        client.post(f"/apps/shop/users/alice/sessions/{name}", json={}).raise_for_status()
        run(client, name, {"text": "500"}).raise_for_status()
        assert refusal(run(client, name, reply("perhaps"))) == (422, "invalid_reply")
        assert run(client, name, reply(True)).json()[-1]["output"] == "refunded 500"
        for route in ("/run", "/run_sse"):
            assert refusal(run(client, name, reply(True), route)) == (409, "already_answered")
    assert len(report(f"runs --session {name} --status finished {URL}")["runs"]) == 2


def with_the_approvals_router():
    service = ColumnSessionService(URL)
    runner = DurableRunner(app_name="shop", node=root_agent, session_service=service, auto_create_session=True)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with service, runner:
            await asyncio.gather(send(runner, "a", "500"), send(runner, "b", "600"))
            yield

    app = FastAPI(lifespan=lifespan)
    app.include_router(approvals_router(runner=runner))
    with TestClient(app) as client:
        filters = {"user_id": "alice", "node": "ask", "kind": "input", "older_than_seconds": 0}
        first = client.get("/approvals", params=filters | {"limit": 1}).json()
        second = client.get("/approvals", params=filters | {"cursor": first["next_cursor"]}).json()
        assert {each["payload"] for each in first["items"] + second["items"]} == {500, 600}
        [item] = client.get("/approvals", params={"session_id": "a"}).json()["items"]
        answer = {name: item[name] for name in ("user_id", "session_id", "id")} | {"response": {"ok": True}}
        assert client.post("/approvals/answer", json=answer).json()["invocation_id"] == item["invocation_id"]
        assert refusal(client.post("/approvals/answer", json=answer)) == (409, "already_answered")
        assert refusal(client.post("/approvals/answer", json=answer | {"id": "other"})) == (404, "not_found")
        assert refusal(client.get("/approvals", params={"cursor": "?"})) == (422, "invalid_input")


in_adk_run()
with_services_yaml()
with_durable_runs("with_defaults", True)
with_durable_runs("with_options", {"lease_seconds": 10, "when_busy": "reject"})
with_the_approvals_router()
