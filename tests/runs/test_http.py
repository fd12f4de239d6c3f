"""`register` under `get_fast_api_app`, and the router of approvals, in this process."""

import asyncio
import contextlib
import importlib.util
import shutil
import sys

import httpx
import pytest
from fastapi import FastAPI
from google.adk.cli import service_registry
from google.adk.cli.api_server import ApiServer
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.events import Event
from google.adk.models import LlmResponse
from google.genai import types

from session_store import ColumnSessionService, adk, register
from session_store.errors import DependencyError, InvalidInputError
from session_store.runs import approvals_router
from session_store.serving import registration
from session_store.serving.refusals import response_to
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from tests.runs import http_agents
from tests.runs.http_support import Visit, answer, frames, listening, outcome, until, write_agents
from tests.runs.support import WHERE, Gate, asked, durable, payment
from tests.servers import sql
from tests.support import KEY, ROOT, asks

ORIGIN = "http://localhost:4200"


def client(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", headers={"Origin": ORIGIN})


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def build(url, tmp_path, monkeypatch):
    """Builds ADK's app. What `register` changes in ADK is undone afterwards."""
    agents = str(write_agents(tmp_path / "agents"))
    monkeypatch.setenv("PAYMENTS", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(ApiServer, "get_fast_api_app", ApiServer.get_fast_api_app)
    monkeypatch.setattr(service_registry.get_service_registry(), "_session_factories", {})
    monkeypatch.setattr(registration, "_registration", None)
    adk.server._server.cache_clear()
    yield lambda uri=f"store+{url}", web=False, **options: get_fast_api_app(
        agents_dir=agents, session_service_uri=uri, web=web, allow_origins=[ORIGIN], use_local_storage=False, **options
    )
    adk.server._server.cache_clear()


@contextlib.asynccontextmanager
async def serving(app):
    async with app.router.lifespan_context(app), client(app) as server:
        yield server


@pytest.mark.parametrize("name", ["one_file", "team.one_file"])
async def test_a_new_server_recovers_the_runs_of_an_agent_that_adk_does_not_list(build, url, tmp_path, name, caplog):
    async def has_finished():
        return await sql(url, "SELECT status FROM store_runs WHERE app_name = :app", app=name) == [("finished",)] * 2

    if (web := "." in name) and not importlib.util.find_spec("google.adk.cli.utils._nested_agent_loader"):
        pytest.skip("this ADK serves no nested agents")
    file = (tmp_path / "agents").joinpath(*name.split(".")).with_suffix(".py")
    file.parent.mkdir(exist_ok=True)
    file.write_text("from tests.runs.http_agents import single as root_agent\n")
    register(durable={"shutdown_seconds": 0})
    async with serving(build(web=web)) as server:
        visit = await Visit(tmp_path, name).begin(server)
        paying = await visit.held(server, answer(True))
    await asyncio.gather(paying, return_exceptions=True)
    visit.release()
    others = (
        "INSERT INTO store_runs SELECT :app, 'u', 's', 1, 0, 'run', 'running', NULL, 0, 0, 1, 0, 0, NULL, 0, NULL, NULL"
    )
    for app in ("of_another_server", "../agents/one_file", "x" * 500):
        await sql(url, others, app=app)
    assert not await has_finished()
    async with serving(build(web=web)):
        await until(has_finished)
    assert (visit.payments, "cannot be loaded" in caplog.text) == (visit.payments[:1] * 2, False)


@pytest.mark.parametrize("route", ["/run", "/run_sse"])
async def test_without_durable_runs_refusals_have_their_status_and_no_run_is_recorded(build, url, tmp_path, route):
    register(durable=False)
    async with serving(build()) as server:
        visit = await Visit(tmp_path).begin(server)
        invalid = await visit.send(server, answer([1]), route=route)
        assert outcome(invalid) == (422, "invalid_reply", False)
        assert ("'q'" in invalid.json()["detail"], invalid.headers["Access-Control-Allow-Origin"]) == (True, ORIGIN)
        (await visit.send(server, answer(True), route=route)).raise_for_status()
        assert outcome(await visit.send(server, answer(True), route=route)) == (409, "already_answered", False)
        failed = await visit.send(server, {"text": "fail"}, route=route)
    assert failed.status_code == {"/run": 500, "/run_sse": 200}[route]
    assert (len(visit.payments), await sql(url, "SELECT * FROM store_runs")) == (1, [])


@pytest.mark.parametrize("web", [False, True], ids=["api_server", "web"])
async def test_a_busy_session_is_refused_with_a_time_to_retry(build, tmp_path, web):
    register(durable={"when_busy": "reject"})
    adk_app = build(web=web)
    outer = FastAPI(lifespan=lambda _: adk_app.router.lifespan_context(adk_app))
    outer.mount("/adk", adk_app)
    async with serving(outer) as server:
        server.base_url = "http://localhost/adk"
        visit = await Visit(tmp_path).begin(server)
        paying = await visit.held(server, answer(True))
        for route in ("/run", "/run_sse"):
            assert outcome(await visit.send(server, {"text": "hi"}, route=route)) == (409, "session_busy", True)
        visit.release()
        (await paying).raise_for_status()


async def test_a_stale_session_is_a_conflict_and_another_value_error_is_not(service, session):
    other = await service.get_session(**KEY)
    await service.append_event(session, Event())
    [stale] = await asyncio.gather(service.append_event(other, Event()), return_exceptions=True)
    assert [response_to(error).status_code for error in (stale, run_rows.lost(SessionKey(**KEY)))] == [409, 409]
    assert response_to(ValueError("a bug")) is None


@pytest.mark.parametrize("options", [{"lease": 1}, {"lease_seconds": 0}, "yes"])
def test_a_bad_option_stops_the_server_from_starting(build, options):
    register(durable=options)
    with pytest.raises(InvalidInputError, match="lease_seconds"):
        build()


@pytest.mark.parametrize(
    ("registered", "in_yaml", "query", "is_durable"),
    [
        ({}, False, "", True),
        ({}, False, "?durable=false", False),
        ({"durable": False}, False, "?durable=true", True),
        (None, True, "", True),
        (None, True, "?durable=false", False),
        ({"durable": False}, True, "", False),
    ],
)
async def test_runs_are_durable_unless_the_user_says_no(build, url, tmp_path, registered, in_yaml, query, is_durable):
    if registered is not None:
        register(**registered)
    if in_yaml:
        shutil.copy(ROOT / "examples/services.yaml", tmp_path / "agents")
    async with serving(build(f"store+{url}{query}")) as server:
        visit = await Visit(tmp_path).begin(server)
        assert (await server.get(f"{visit.path}/runs/1")).status_code == (200 if is_durable else 404)
        assert outcome(await visit.send(server, answer([1]))) == (422, "invalid_reply", False)
    assert await sql(url, "SELECT status FROM store_runs WHERE number = 1") == [("finished",)] * is_durable


@pytest.mark.parametrize("uri", [None, "store+sqlite:///:memory:"])
async def test_by_default_a_server_also_runs_on_another_service_and_in_memory(build, tmp_path, uri):
    register()
    async with serving(build(uri)) as server:
        visit = await Visit(tmp_path).begin(server)
        assert (await server.get(f"{visit.path}/runs/1")).status_code == (200 if uri else 404)


async def test_adks_server_has_the_routes_of_runs_for_its_apps_behind_its_own_checks(build, tmp_path):
    register()
    async with serving(build(auto_create_session=True)) as server:
        path, message = "/apps/parrot/users/u/sessions/s", {"newMessage": {"parts": [{"text": "hi"}]}}
        assert (await server.post(f"{path}/runs", json=message, headers={"Origin": "http://other"})).status_code == 403
        started = await server.post(f"{path}/runs", json=message)
        assert (started.status_code, started.headers["Access-Control-Allow-Origin"]) == (202, ORIGIN)
        *events, end = [frame.data async for frame in frames(await server.get(f"{path}/runs/1/events"))]
        assert (events, end["status"]) == ((await server.get(path)).json()["events"], "finished")
        assert outcome(await server.get("/apps/none/users/u/sessions/s/runs/1")) == (404, "not_found", False)
        paths = (await server.get("/openapi.json")).json()["paths"]
        assert "/apps/{app_name}/users/{user_id}/sessions/{session_id}/runs/{run}/events" in paths


async def test_a_stream_leaves_out_what_adks_server_leaves_out(build, url):
    register()
    login = asks("login", name="adk_request_credential")
    credential = {"authType": "oauth2", "oauth2": {"clientId": "shop", "clientSecret": "hunter2"}}
    login.get_function_calls()[0].args = {"authConfig": {"rawAuthCredential": credential}}
    login.custom_metadata = {adk.STAMPS_KEY: "stamp", "own": 1}
    async with ColumnSessionService(url) as service, listening(build()) as server:
        await service.append_event(await service.create_session(app_name="single", user_id="u", session_id="s"), login)
        async with server.stream("GET", "/apps/single/users/u/sessions/s/events") as response:
            sent = (await anext(frames(response))).data
        assert [sent] == (await server.get("/apps/single/users/u/sessions/s")).json()["events"]
    assert ("stamp'" in str(sent["customMetadata"]), "hunter2" in str(sent)) == (
        adk.RELEASE < (2, 11),
        adk.RELEASE < (2, 12),
    )


@pytest.mark.skipif(adk.RELEASE < (2, 11), reason="ADK's server has no such limit")
async def test_the_servers_limit_of_model_calls_holds_for_started_runs(build, monkeypatch):
    async def counted(model, llm_request, stream=False):
        calls.append(1)
        yield LlmResponse(content=types.ModelContent(types.Part.from_function_call(name="again", args={})))

    calls, path = [], "/apps/parrot/users/u/sessions/s/runs"
    monkeypatch.setattr(http_agents.Dictated, "generate_content_async", counted)
    monkeypatch.setattr(http_agents.parrot, "tools", [again])
    register()
    async with serving(build(auto_create_session=True, max_llm_calls=2)) as server:
        await server.post(path, json={"newMessage": {"parts": [{"text": "hi"}]}})
        *_, end = [frame.data async for frame in frames(await server.get(f"{path}/1/events"))]
    assert (end["error"], len(calls)) == ("LlmCallsLimitExceededError", 2)


def again():
    return "again"


def test_a_changed_server_stops_only_a_durable_start(build, monkeypatch, caplog):
    monkeypatch.delattr(ApiServer, "_create_runner")
    with pytest.raises(DependencyError, match="how its server makes runners"):
        register(durable=True)
    with pytest.raises(DependencyError):  # Also where ADK has hidden the first error.
        build()
    register()
    build(None)
    with pytest.raises(DependencyError, match="durable=False"):
        build()
    register(durable=False)
    build()
    assert "status 500" in caplog.text


@pytest.fixture
async def desk(service, session):
    gate, app = Gate(), FastAPI()
    runner = durable(service, payment(gate))
    app.include_router(approvals_router(runner))
    async with client(app) as server:
        yield server, runner, gate
    await runner.close()


async def test_the_router_lists_and_answers_once(desk):
    def reply(response, **other):
        return server.post("/approvals/answer", json={**WHERE, "id": item["id"], "response": response, **other})

    server, runner, gate = desk
    await asked(runner)
    [item] = (await server.get("/approvals")).json()["items"]
    assert (item["message"], item["response_schema"]) == ("Pay?", {"type": "boolean"})
    assert outcome(await reply([1])) == (422, "invalid_reply", False)
    for wrong in ({"id": "other"}, {"id": "\0"}, {"user_id": "bob"}):
        assert outcome(await reply(True, **wrong)) == (404, "not_found", False)
    assert outcome(await reply(True, user_id="x" * 5000)) == (422, "invalid_input", False)
    clicks = await asyncio.gather(reply(True), reply(True))
    assert sorted(click.status_code for click in clicks) == [200, 409]
    assert outcome(await reply(False)) == (409, "already_answered", False)
    assert (len(gate.keys), (await server.get("/approvals")).json()["items"]) == (1, [])


async def test_the_router_pages_and_filters_within_its_app_and_shows_no_secret(desk, service, session):
    async def listed(**query):
        return (await server.get("/approvals", params=query)).json()

    server, *_ = desk
    login, odd = asks("login", name="adk_request_credential"), asks("odd")
    login.get_function_calls()[0].args = {"authConfig": {"clientSecret": "hunter2"}}
    odd.get_function_calls()[0].args = {"payload": [float("nan"), "\ud800"]}
    await service.append_events(session, [login, odd])
    await service.append_event(await service.create_session(**KEY | {"app_name": "other"}), asks("foreign"))
    first = await listed(limit=1)
    second = await listed(limit=1, cursor=first["next_cursor"])
    shown = [(item["id"], item["payload"]) for item in first["items"] + second["items"]]
    assert (shown, second["next_cursor"]) == ([("login", None), ("odd", [None, "\ud800"])], None)
    assert ("hunter2" in str(first), await listed(kind="auth")) == (False, first | {"next_cursor": None})
    for query in ({"user_id": "bob"}, {"session_id": "s2"}, {"node": "none"}, {"older_than_seconds": 3600}):
        assert (await listed(**query))["items"] == []
    for query in ({"cursor": "x"}, {"limit": 0}, {"kind": "x"}, {"older_than_seconds": 1e99}):
        assert (await server.get("/approvals", params=query)).status_code == 422
    for id, status in (("login", 422), ("foreign", 404)):
        assert (await server.post("/approvals/answer", json={**WHERE, "id": id, "response": 1})).status_code == status
