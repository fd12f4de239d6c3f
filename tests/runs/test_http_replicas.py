"""Two `adk api_server` processes on one PostgreSQL, with a counter of payments."""

import asyncio
import signal
import subprocess
from types import SimpleNamespace

import httpx
import pytest
from google.adk.events import Event
from google.adk.sessions import Session

from session_store import ColumnSessionService, adk
from session_store.operations import list_interrupts
from tests import servers
from tests.runs.http_support import ADK, Visit, answer, client_of, frames, outcome, two_adk_servers, until, write_agents

# With no quiet period, only the runs' rows guard a reply.
SERVICES = "import session_store\nsession_store.register(durable={'lease_seconds': 6}, reply_quiet_period=0)"
REFUSED = (409, "already_answered", False)
FOLLOWED = "SELECT 1 FROM store_sessions WHERE id = :id AND followed_until IS NOT NULL"
either_route = pytest.mark.parametrize("route", ["/run", "/run_sse"])


@pytest.fixture(scope="module")
def pair(postgresql_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    agents = write_agents(folder / "agents", SERVICES)
    with (
        servers.new_database(postgresql_server) as url,
        two_adk_servers(["api_server"], url, agents, folder) as (ports, processes),
    ):
        yield SimpleNamespace(url=url, folder=folder, ports=ports, processes=processes)


@pytest.fixture
async def a(pair):
    async with client_of(pair.ports[0]) as opened:
        yield opened


@pytest.fixture
async def b(pair):
    async with client_of(pair.ports[1]) as opened:
        yield opened


@pytest.fixture
async def visit(pair, a):
    return await Visit(pair.folder).begin(a)


@pytest.fixture
async def service(pair):
    async with ColumnSessionService(pair.url) as opened:
        yield opened


async def statuses(pair, visit):
    query = "SELECT status FROM store_runs WHERE session_id = :id ORDER BY number"
    return [status for (status,) in await servers.sql(pair.url, query, id=visit.id)]


async def until_runs(pair, visit, *expected):
    """The runs after the first, which asked."""

    async def reached():
        return await statuses(pair, visit) == ["finished", *expected]

    await until(reached)


async def release_once_waiting(pair, visit, *requests):
    await until_runs(pair, visit, "running", "waiting")
    visit.release()
    return [response.raise_for_status().json() for response in await asyncio.gather(*requests)]


async def test_a_second_message_waits_its_turn(pair, a, b, visit):
    await release_once_waiting(pair, visit, await visit.held(a, answer(True)), visit.send(b, {"text": "hello"}))
    assert (len(visit.payments), await statuses(pair, visit)) == (1, ["finished"] * 3)


async def test_a_patch_during_a_payment_is_kept_and_the_run_goes_on(pair, a, b):
    visit = await Visit(pair.folder, "double").begin(a)
    paying = await visit.held(a, answer(True, "1"))
    (await b.patch(visit.path, json={"stateDelta": {"crm": 7}})).raise_for_status()
    visit.release()
    (await paying).raise_for_status()
    stored = (await b.get(visit.path)).json()
    outputs = [event.get("output") for event in stored["events"]]
    assert (stored["state"]["crm"], outputs.count("paid"), len(visit.payments)) == (7, 1, 1)


async def test_two_approvers_pay_once_each(pair, a, b):
    visit = await Visit(pair.folder, "double").begin(a)
    await release_once_waiting(pair, visit, await visit.held(a, answer(True, "1")), visit.send(b, answer(True, "2")))
    assert len(visit.payments) == len(set(visit.payments)) == 2


async def test_a_retry_beside_a_slow_payment_does_not_pay(pair, a, b, visit):
    paying = await visit.held(a, answer(True))
    for route in ("/run", "/run_sse"):
        assert outcome(await visit.send(b, answer(True), route=route)) == (409, "already_answered", True)
    visit.release()
    assert ((await paying).status_code, len(visit.payments)) == (200, 1)


async def test_a_resume_after_a_refresh_gets_the_missed_events_and_then_the_live_ones(pair, a, b):
    def spoken(frame):
        return frame.data["content"]["parts"][0]["text"], frame.data.get("partial", False)

    visit = Visit(pair.folder, "parrot")
    (await a.post(visit.path, json={})).raise_for_status()
    (held := pair.folder / "wait!").touch()
    body = {"appName": "parrot", "userId": "u", "sessionId": visit.id, "streaming": True}
    async with a.stream("POST", "/run_sse", json=body | {"newMessage": {"parts": [{"text": "wait! go"}]}}) as first:
        invocation = (await anext(frames(first))).data["invocationId"]
    async with b.stream("POST", "/run_sse", json=body | {"invocationId": invocation}) as second:
        stream = frames(second)
        assert [spoken(await anext(stream)) for _ in range(3)] == [("You ", True), ("said: ", True), ("wait! ", True)]
        held.unlink()
        assert [spoken(frame) async for frame in stream][-1] == ("You said: wait! go", False)
    assert await statuses(pair, visit) == ["finished"]


async def test_a_resume_beside_a_slow_payment_joins_its_run_and_does_not_pay(pair, a, b):
    async def is_followed():
        return await servers.sql(pair.url, FOLLOWED, id=visit.id)

    visit = await Visit(pair.folder, "double").begin(a)
    paying, resumed = await visit.held(a, answer(True, "1")), visit.send(b, invocationId=visit.invocation)
    await until(is_followed)
    visit.release()
    paid, joined = [response.raise_for_status().json() for response in await asyncio.gather(paying, resumed)]
    assert (joined, "paid" in [event.get("output") for event in joined], len(visit.payments)) == (paid, True, 1)
    assert await statuses(pair, visit) == ["finished"] * 2


@either_route
async def test_a_message_that_is_sent_again_under_its_key_counts_once(pair, a, b, route):
    async def events(request):
        response = (await request).raise_for_status()
        return response.json() if route == "/run" else [frame.data async for frame in frames(response)]

    visit, keyed = await Visit(pair.folder, "double").begin(a), {"route": route, "headers": {"Idempotency-Key": "k"}}
    (await visit.held(a, answer(True, "1"), **keyed)).cancel()
    again = visit.send(b, answer(True, "1"), **keyed)
    visit.release()
    assert "paid" in [event.get("output") for event in await events(again)]
    assert await events(visit.send(a, answer(True, "1"), **keyed)) == await events(again)
    assert outcome(await visit.send(b, {"text": "go"}, **keyed)) == (422, "request_id_reused", False)
    for key in ("", "k" * 513):
        refused = await visit.send(b, {"text": "go"}, route=route, headers={"Idempotency-Key": key})
        assert outcome(refused) == (422, "invalid_input", False)
    assert (len(visit.payments), await statuses(pair, visit)) == (1, ["finished"] * 2)


@either_route
async def test_another_replica_stops_a_run_whose_client_does_not_know_its_number(pair, a, b, visit, route):
    paying = await visit.held(a, answer(True), route=route)
    assert (await b.post(f"{visit.path}/runs/cancel")).json() == {"cancelled": True}
    (await paying).raise_for_status()
    assert (await b.get(f"{visit.path}/runs/last")).json()["status"] == "cancelled"


@either_route
async def test_a_bad_reply_and_a_repeat_after_the_end_are_refused(a, b, visit, route):
    assert outcome(await visit.send(b, answer([1]), route=route)) == (422, "invalid_reply", False)
    (await visit.send(a, answer(True), route=route)).raise_for_status()
    assert (outcome(await visit.send(b, answer(True), route=route)), len(visit.payments)) == (REFUSED, 1)


@either_route
async def test_a_disconnect_neither_stops_the_payment_nor_allows_a_decline(pair, a, b, visit, route):
    paying = await visit.held(a, answer(True), route=route, headers={"Referer": "http://localhost/shop?from=/dev-ui/"})
    paying.cancel()
    await asyncio.wait([paying])
    assert outcome(await visit.send(a, answer(False))) == REFUSED
    visit.release()
    await until_runs(pair, visit, "finished")
    assert (outcome(await visit.send(b, answer(False))), len(visit.payments)) == (REFUSED, 1)


@either_route
async def test_a_rewind_cuts_the_run_off(pair, a, visit, route):
    if not any(path.endswith("/rewind") for path in (await a.get("/openapi.json")).json()["paths"]):
        pytest.skip("this ADK has no route for a rewind")
    paying = await visit.held(a, answer(True), route=route)
    (await a.post(f"{visit.path}/rewind", json={"rewindBeforeInvocationId": visit.invocation})).raise_for_status()
    await paying
    assert await statuses(pair, visit) == ["finished", "cancelled", "finished"]


async def test_an_unrelated_failure_does_not_overturn_a_decline(pair, a, b, visit):
    (await visit.send(a, answer(False))).raise_for_status()
    assert "an unrelated turn fails" in (await visit.send(a, {"text": "fail"}, route="/run_sse")).text
    assert (outcome(await visit.send(b, answer(True))), visit.payments) == (REFUSED, [])


async def test_an_interrupt_with_a_number_for_its_id_stays_open_and_guarded(pair, a, b, service):
    visit = await Visit(pair.folder, "double").begin(a)
    (await visit.send(a, answer(True, "2"))).raise_for_status()
    assert [each.id for each in (await list_interrupts(service, session_id=visit.id)).items] == ["1"]
    clicks = await asyncio.gather(*(visit.send(server, answer(True, "1")) for server in (a, b)))
    assert (sorted(click.status_code for click in clicks), len(visit.payments)) == ([200, 409], 2)


@pytest.mark.skipif(adk.RELEASE < (2, 17), reason="ADK 2.11 itself runs the first tool again")
async def test_a_message_may_repeat_one_answer_beside_a_new_one(pair, a, b, service):
    visit = await Visit(pair.folder, "chat").begin(a)
    asked = (await list_interrupts(service, session_id=visit.id)).items
    one, two = (each.reply(True).parts[0].model_dump(exclude_none=True) for each in asked)
    (await visit.send(a, one)).raise_for_status()
    (await visit.send(b, one, two)).raise_for_status()
    assert len(visit.payments) == len(set(visit.payments)) == 2


async def test_a_reply_that_the_client_stored_itself_runs_once(a, b, visit, service):
    session = await service.get_session(app_name=visit.app, user_id="u", session_id=visit.id)
    content = {"role": "user", "parts": [answer(True)]}
    await service.append_event(session, Event(author="user", invocation_id=visit.invocation, content=content))
    (await visit.send(a, answer(True))).raise_for_status()
    assert (outcome(await visit.send(b, answer(True))), len(visit.payments)) == (REFUSED, 1)


@pytest.mark.skipif(adk.RELEASE < (2, 2), reason="ADK 2.0 and 2.1 start a resumed workflow over")
async def test_the_survivor_of_a_sigkill_finishes_the_run_of_an_app_that_it_never_served(pair, a, b):
    """This ends the first server, so only the test of a shutdown comes after it."""
    visit = await Visit(pair.folder, "unvisited").begin(a)
    paying = await visit.held(a, answer(True))
    pair.processes[0].kill()
    with pytest.raises(httpx.TransportError):
        await paying
    assert await statuses(pair, visit) == ["finished", "running"]
    visit.release()
    await until_runs(pair, visit, "finished")
    first, again = visit.payments
    assert (again, outcome(await visit.send(b, answer(True)))) == (first, REFUSED)


async def test_a_shutdown_ends_streams_and_lets_a_run_without_a_caller_finish(pair, b):
    async def is_shutting_down():
        # ADK 2.0 does not end a request whose client has left, so there the server waits for the request itself.
        log = (pair.folder / f"{pair.ports[1]}.log").read_text()
        return "Waiting for application shutdown" in log or (adk.RELEASE < (2, 11) and "Waiting for background" in log)

    visit = await Visit(pair.folder).begin(b)
    (await visit.held(b, answer(True))).cancel()
    async with b.stream("GET", f"{visit.path}/events") as following:
        pair.processes[1].terminate()
        await asyncio.wait_for(following.aread(), 10)
    await until(is_shutting_down)
    visit.release()
    assert await asyncio.to_thread(pair.processes[1].wait, 60) in (0, -signal.SIGTERM)
    assert (await statuses(pair, visit), len(visit.payments)) == (["finished"] * 2, 1)


@pytest.mark.skipif(adk.RELEASE < (2, 17), reason="older releases may not mark restored events")
async def test_adk_run_resumes_a_history_that_holds_a_resent_reply(sqlite_url, tmp_path):
    question = {"functionCall": {"id": "q", "name": "adk_request_input", "args": {}}}
    asks = Event(author="single", content={"role": "model", "parts": [question]}, long_running_tool_ids={"q"})
    replies = [Event(author="user", content={"role": "user", "parts": [answer(True)]}) for _ in range(2)]
    saved = tmp_path / "saved.json"
    saved.write_text(Session(id="s", app_name="single", user_id="u", events=[asks, *replies]).model_dump_json())
    agents = write_agents(tmp_path / "agents", "import session_store\nsession_store.register()")
    (agents / "services.py").rename(agents / "single/services.py")  # Where `adk run` looks for it.
    command = [*ADK, "run", "--session_service_uri", f"store+{sqlite_url}", "--resume", saved, agents / "single"]
    done = subprocess.run(command, input="exit\n", text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert await servers.sql(sqlite_url, "SELECT count(*) FROM store_events") == [(3,)]
