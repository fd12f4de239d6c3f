"""`runs_router` in a user's own app, on a real Uvicorn."""

import asyncio
import contextlib
import itertools
import json

import jsonschema
import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from google.adk.agents.run_config import RunConfig
from google.adk.events import Event
from google.adk.runners import Runner

from session_store import DurableRunner, adk
from session_store.errors import DatabaseError, InvalidInputError
from session_store.runs import runs_router
from session_store.runs.following import watching
from session_store.serving import event_streams
from tests.runs.http_support import answer, frames, listening, outcome, until
from tests.runs.recovery.copies import flow
from tests.runs.support import Gate, asked, crash, durable, held_at, payment, statuses, until_statuses
from tests.support import KEY, said

SESSION = "/apps/{app_name}/users/{user_id}/sessions/{session_id}"
PATH = SESSION.format(**KEY)
NOT_FOUND, INVALID = (404, "not_found", False), (422, "invalid_input", False)


def message(text="hi", **more):
    return {"newMessage": {"role": "user", "parts": [{"text": text}]}, **more}


def echo(gate, errors=()):
    def first():
        gate.keys.append("first")
        return "heard"

    async def second(ctx):
        await gate.pass_through(ctx)
        if errors:
            raise errors.pop()
        return "done"

    return flow(first, second)


def require_owner(user_id: str, x_user: str = Header(KEY["user_id"])):
    if x_user != user_id:
        raise HTTPException(403)


@contextlib.asynccontextmanager
async def serving(runner, *others, **options):
    app = FastAPI()
    app.include_router(runs_router(runner, *others, **options), dependencies=[Depends(require_owner)])
    async with runner, listening(app) as server:
        yield server


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
async def server(service, session, gate):
    async with serving(durable(service, echo(gate), max_waiting_runs=1)) as opened:
        yield opened
        gate.open()


@contextlib.asynccontextmanager
async def following(server, route, last_id=None, **query):
    headers = {"Last-Event-ID": last_id} if last_id else {}
    async with server.stream("GET", f"{PATH}/{route}", headers=headers, params=query) as response:
        yield frames(response)


async def whole(server, route="runs/1/events", last_id=None, **query):
    async with following(server, route, last_id, **query) as stream:
        return [frame async for frame in stream]


async def test_a_run_is_started_once_followed_and_rejoined_at_any_point(server, service, gate):
    gate.shut()
    posts = [server.post(f"{PATH}/runs", json=message(), headers={"Idempotency-Key": "k"}) for _ in range(2)]
    for started in await asyncio.gather(*posts):
        status = (await server.get(started.url.join(started.headers["Location"]))).json()
        assert (started.status_code, started.json()["number"], status["status"]) == (202, 1, "running")
    async with following(server, "runs/1/events") as stream:
        got = [await anext(stream), await anext(stream)]
        gate.open()
        got += [frame async for frame in stream]
    *events, end = got
    stored = (await service.get_session(**KEY)).events
    assert [(frame.event, frame.id, frame.data.get("output")) for frame in events] == [
        ("message", event.id, output) for event, output in zip(stored, (None, "heard", "done"), strict=True)
    ]
    assert (end.event, end.data["status"], len(gate.keys)) == ("end", "finished", 2)
    assert end.data == (await server.get(f"{PATH}/runs/last")).json()
    for count, frame in enumerate(events, 1):
        assert await whole(server, after=frame.id) == got[count:]
        assert await whole(server, last_id=frame.id, after=events[0].id) == got[count:]
    assert (await server.get(f"{PATH}/runs/1/events", headers={"Last-Event-ID": end.id})).status_code == 204


async def test_a_waiting_and_a_running_run_are_cancelled_and_their_streams_say_so(server, gate):
    async def cancel(route):
        return (await server.post(f"{PATH}/{route}/cancel")).json()["cancelled"]

    gate.shut()
    runs = [await server.post(f"{PATH}/runs", json=message()) for _ in range(3)]
    assert [run.json()["status"] for run in runs[:2]] == ["running", "waiting"]
    assert outcome(runs[2]) == (429, "queue_full", True)
    await gate.reached.wait()
    first = asyncio.ensure_future(whole(server))
    assert await cancel("runs/2")
    [end] = await whole(server, "runs/2/events")
    assert (end.data["status"], first.done()) == ("cancelled", False)
    assert (await server.get(f"{PATH}/runs/2/events", headers={"Last-Event-ID": end.id})).status_code == 204
    assert await cancel("runs")
    assert (await first)[-1].data["status"] == "cancelled"
    assert (await cancel("runs/1"), await cancel("runs")) == (False, False)


async def test_a_failed_run_is_retried_from_its_step_and_its_stream_goes_on(service, session, gate):
    async with serving(durable(service, echo(gate, [KeyError("a secret"), KeyError("a secret")]))) as server:
        for number in (1, 2):
            await server.post(f"{PATH}/runs", json=message())
            *_, end = await whole(server, f"runs/{number}/events")
            assert (end.data["status"], end.data["error"]) == ("failed", "KeyError")
        assert outcome(await server.post(f"{PATH}/runs/1/retry")) == (409, "not_retryable", False)
        retried = await server.post(f"{PATH}/runs/2/retry")
        assert (retried.status_code, retried.json()["number"]) == (202, 2)
        event, end = await whole(server, "runs/2/events", end.id)
        assert (event.data["output"], end.data["status"], gate.keys.count("first")) == ("done", "finished", 2)
        assert outcome(await server.post(f"{PATH}/runs/2/retry")) == (409, "not_retryable", False)


async def test_the_router_finishes_a_run_whose_process_has_died(url, service, session, gate):
    dying = durable(service, echo(gate))
    await crash(url, dying, await held_at(gate, dying, "hi"), gate)
    async with serving(durable(service, echo(gate))) as server:
        assert (await whole(server))[-1].data["status"] == "finished"


async def test_replies_are_guarded(url, service, session, gate):
    def reply(value):
        return server.post(f"{PATH}/runs", json={"newMessage": {"parts": [answer(value, interrupt.id)]}})

    interrupt = await asked(runner := durable(service, payment(gate)))
    async with serving(runner) as server:
        assert outcome(await reply([1])) == (422, "invalid_reply", False)
        assert (await reply(True)).status_code == 202
        await until_statuses(url, "finished", "finished")
        assert (outcome(await reply(False)), len(gate.keys)) == ((409, "already_answered", False), 1)


async def test_a_request_adds_to_the_run_config_and_cannot_replace_it(service, session):
    def note(ctx):
        seen.append((ctx.run_config.max_llm_calls, ctx.run_config.custom_metadata, ctx.state.get("k")))

    seen, config = [], RunConfig(max_llm_calls=3, custom_metadata={"tenant": "ours"})
    async with serving(durable(service, flow(note)), run_config=config) as server:
        await server.post(f"{PATH}/runs", json=message(customMetadata={"tenant": "x", "a": 1}, stateDelta={"k": 2}))
        await whole(server)
    delta = 2 if adk.RELEASE >= (2, 2) else None  # ADK 2.0 and 2.1 drop it.
    assert seen == [(3, {"tenant": "ours", "a": 1}, delta)]


async def test_bad_requests_are_refused_and_store_nothing(url, server):
    await server.post(f"{PATH}/runs", json=message(), headers={"Idempotency-Key": "k"})
    reused = await server.post(f"{PATH}/runs", json=message("other"), headers={"Idempotency-Key": "k"})
    assert outcome(reused) == (422, "request_id_reused", False)
    for key in ("", "k" * 513):
        assert outcome(await server.post(f"{PATH}/runs", json=message(), headers={"Idempotency-Key": key})) == INVALID
    deep = json.loads("[" * 300 + "]" * 300)
    for body in ({}, [], {"newMessage": {}}, {"newMessage": "hi"}, message(stateDelta={"k": deep})):
        assert outcome(await server.post(f"{PATH}/runs", json=body)) == INVALID, body
    for text in ("{", '{"\\ud800": NaN}'):
        sent = await server.post(f"{PATH}/runs", content=text, headers={"Content-Type": "application/json"})
        assert outcome(sent) == INVALID
    for method, route in (("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("POST", "/retry")):
        for run, expected in ((2, NOT_FOUND), (0, INVALID), (2**70, INVALID), ("x", INVALID)):
            assert outcome(await server.request(method, f"{PATH}/runs/{run}{route}")) == expected
    for last_id in ("unknown", "%00%ff", "partial-99-1-1"):
        assert outcome(await server.get(f"{PATH}/events", headers={"Last-Event-ID": last_id})) == INVALID
    assert len(await statuses(url)) == 1


async def test_every_route_keeps_to_the_session_in_its_path(url, service, session, gate):
    elsewhere = [KEY | {"app_name": "other"}, KEY | {"user_id": "bob"}, KEY | {"session_id": "other"}]
    other_app = DurableRunner(app_name="other", node=echo(gate), session_service=service)
    async with serving(durable(service, echo(gate)), other_app) as server:
        gate.shut()
        await server.post(f"{PATH}/runs", json=message())
        await gate.reached.wait()
        paths = (await server.get("/openapi.json")).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        assert (len(routes), all(path.startswith(SESSION) for _, path in routes)) == (8, True)
        for method, path in routes:
            refused = await server.request(method, path.format(**KEY, run=1), headers={"X-User": "bob"})
            assert refused.status_code == 403
            for key in (*elsewhere, KEY | {"app_name": "none"}, KEY | {"session_id": "%00"}):
                arguments = {"params": KEY, "json": message(), "headers": {"X-User": key["user_id"]}}
                assert outcome(await server.request(method, path.format(**key, run=1), **arguments)) == NOT_FOUND, path
        ids = [{name: "other"} for name in ("appName", "userId", "sessionId", "user_id")]
        for fields in (*ids, {"stateDelta": {"app:k": 1}}, {"stateDelta": {"user:k": 1}}):
            assert outcome(await server.post(f"{PATH}/runs", json=message(**fields))) == INVALID
        foreign = await service.append_event(await service.create_session(**elsewhere[1]), said("private"))
        assert outcome(await server.get(f"{PATH}/events", params={"after": foreign.id})) == INVALID
        assert await statuses(url) == ["running"]
        gate.open()
        await service.create_session(**elsewhere[0])
        assert (await server.post(f"{SESSION.format(**elsewhere[0])}/runs", json=message())).status_code == 202
    await other_app.close()


async def test_no_event_breaks_a_sessions_stream_which_ends_with_the_session(server, service, session):
    ids = ["two\n\ndata: lines", " ü/end", "%41", "unwritable", "last"]
    outputs = [float("nan"), "a\ud800\r\n\u2028", float("inf"), {"\ud800": 1}, "<b>"]
    async with following(server, "events") as stream:
        await service.append_events(session, [Event(id=id, output=[o]) for id, o in zip(ids, outputs, strict=True)])
        got = [await anext(stream) for _ in ids]
        shown = [frame.data.get("output", frame.event) for frame in got]
        assert shown == [[None], [outputs[1]], [None], "skipped", ["<b>"]]
        for frame, next_frame in itertools.pairwise(got):
            async with following(server, "events", frame.id) as rejoined:
                assert await anext(rejoined) == next_frame
        await service.delete_session(**KEY)
        assert [frame async for frame in stream] == []
    assert outcome(await server.get(f"{PATH}/events")) == NOT_FOUND


async def test_an_idle_stream_is_kept_alive_and_ends_with_its_client_its_time_or_the_server(server, monkeypatch):
    async def nobody_follows():
        return not watching._watchers

    monkeypatch.setattr(event_streams, "_KEEP_ALIVE_SECONDS", 0.1)
    monkeypatch.setattr(event_streams, "_SECONDS_BETWEEN_LOOKS", 0.05)
    async with server.stream("GET", f"{PATH}/events") as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(5)] == ["retry: 1000", "", ": keep-alive", "", ": keep-alive"]
    await until(nobody_follows)
    with monkeypatch.context() as patch:
        patch.setattr(event_streams, "_LONGEST_SECONDS", 0.2)
        assert await asyncio.wait_for(whole(server, "events"), 10) == []
    async with server.stream("GET", f"{PATH}/events") as response:
        server.uvicorn.should_exit = True
        await asyncio.wait_for(response.aread(), 10)


async def test_while_the_database_is_away_a_stream_tells_its_client_to_come_back(server, service, session, monkeypatch):
    async def away(*_, **__):
        raise DatabaseError("db.internal is away")

    await service.append_event(session, said("one"))
    async with following(server, "events") as stream:
        first = await anext(stream)
        with monkeypatch.context() as patch:
            for name in ("run", "query", "read"):
                patch.setattr(service._store.database, name, away)
            told = [frame async for frame in stream] + await whole(server, "events", first.id)
            assert [(frame.event, frame.id) for frame in told] == [("unavailable", None)] * 2
            refused = await server.post(f"{PATH}/runs", json=message())
            assert (outcome(refused), "db.internal" in refused.text + str(told)) == ((503, "unavailable", True), False)


async def test_the_routes_are_typed_in_openapi(server):
    def schema(route, method, status, media="application/json"):
        return document["paths"][f"{SESSION}/{route}"][method]["responses"][status]["content"][media]["schema"]

    document = (await server.get("/openapi.json")).json()
    run, event = ({"$ref": f"#/components/schemas/{name}"} for name in ("RunStatus", "Event"))
    assert schema("runs", "post", "202") == schema("runs/{run}", "get", "200") == run
    assert schema("runs/{run}/events", "get", "200", "text/event-stream")["anyOf"] == [event, run]
    assert schema("events", "get", "200", "text/event-stream") == event
    assert (
        schema("events", "get", "404")["required"] == schema("runs", "post", "429")["required"] == ["detail", "reason"]
    )
    await server.post(f"{PATH}/runs", json=message())
    jsonschema.validate((await server.get(f"{PATH}/runs/1")).json(), document | run)


async def test_the_router_takes_one_durable_runner_for_each_app(service, gate):
    plain, ours = Runner(app_name="plain", node=echo(gate), session_service=service), durable(service, echo(gate))
    for runners in ([plain], [ours, ours]):
        with pytest.raises(InvalidInputError, match="one DurableRunner for each app"):
            runs_router(*runners)
