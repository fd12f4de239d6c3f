"""ADK's own `VertexAiSessionService`, against a stand-in for the REST API on the loopback address."""

import http.server
import json
import threading
import urllib.parse

import pytest
from google.adk.sessions import VertexAiSessionService

from session_store import ColumnSessionService
from tests.support import cli_json
from tests.ways_in.test_forms import NAME, TEXT, expected, written

agentplatform = pytest.importorskip("agentplatform", reason="needs the dependency group `vertex`")
if not hasattr(VertexAiSessionService, "_build_api_client"):
    pytest.skip("this ADK's client cannot be pointed at a stand-in", allow_module_level=True)

FORMS = ["vertex in parts", "vertex with the whole event"]
STATE = {"own": 1, "user:plan": "gold", "app:limit": 5}
SESSIONS = [
    {"name": f"{NAME[:-1]}{n}", "userId": user, "sessionState": STATE, "updateTime": TEXT}
    for n, user in enumerate(["alice", "bob"])
]


def events_of(number):
    return [written(FORMS[number]), written(FORMS[0]) | {"name": NAME + "/events/last"}]


class StandIn(http.server.BaseHTTPRequestHandler):
    """It only reads, and gives one item on a page."""

    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(address.query))
        match address.path.partition("reasoningEngines/7/")[2].split("/"):
            case ["sessions"]:
                wanted = [s for s in SESSIONS if query.get("filter") in (None, f'user_id="{s["userId"]}"')]
                body = page("sessions", wanted, query)
            case ["sessions", id]:
                body = SESSIONS[int(id[1:])]
            case ["sessions", id, "events"]:
                body = page("sessionEvents", events_of(int(id[1:])), query)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def page(name, items, query):
    place = int(query.get("pageToken", 0))
    return {name: items[place : place + 1]} | ({"nextPageToken": str(place + 1)} if items[place + 1 :] else {})


def open_vertex(url):
    class OnTheStandIn(VertexAiSessionService):
        def _build_api_client(self):
            # With a key and an address, the client looks for no credentials.
            return agentplatform.Client(api_key="made-up", http_options={"base_url": url}).aio

    return OnTheStandIn(agent_engine_id="7")


@pytest.fixture
def stand_in():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_every_page_is_exported_and_agrees_with_the_rest_apis_own_json(stand_in, sqlite_url, tmp_path):
    export = "export", "--service", f"{__name__}:open_vertex", stand_in, tmp_path / "shop.jsonl", "--app", "shop"
    assert await cli_json(*export) == {"sessions": 2, "events": 4}
    await cli_json("import", sqlite_url, tmp_path / "shop.jsonl")
    async with ColumnSessionService(sqlite_url) as service:
        for number, user in enumerate(["alice", "bob"]):
            session = await service.get_session(app_name="shop", user_id=user, session_id=f"s{number}")
            assert (session.state, session.events[0]) == (STATE, expected(FORMS[number]))
    as_sent = [each | {"appName": "shop", "sessionEvents": events_of(n)} for n, each in enumerate(SESSIONS)]
    assert (await cli_json("import", "--compare", sqlite_url, "-", input=json.dumps(as_sent)))["same_sessions"] == 2
