"""Two `adk api_server` processes on one PostgreSQL, with a counter of payments."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from google.adk.events import Event
from google.adk.sessions import Session

from session_store import ColumnSessionService, adk
from session_store.operations import list_interrupts
from tests import servers
from tests.runs.http_support import Visit, answer, outcome, until, write_agents

ADK = [sys.executable, "-m", "google.adk.cli"]
# With no quiet period, only the runs' rows guard a reply.
SERVICES = "import session_store\nsession_store.register(durable={'lease_seconds': 6}, reply_quiet_period=0)"
REFUSED = (409, "already_answered", False)
either_route = pytest.mark.parametrize("route", ["/run", "/run_sse"])


@pytest.fixture(scope="module")
def pair(postgresql_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    agents, ports = write_agents(folder / "agents", SERVICES), [servers.free_port(), servers.free_port()]
    with servers.new_database(postgresql_server) as url, contextlib.ExitStack() as stack:
        processes = []
        for port in ports:
            command = [*ADK, "api_server", "--port", str(port), "--session_service_uri", f"store+{url}", agents]
            log = stack.enter_context((folder / f"{port}.log").open("w"))
            environment = os.environ | {"PAYMENTS": str(folder)}
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        for port, process in zip(ports, processes, strict=True):
            servers.wait_for_port(port, process, 120)
        yield SimpleNamespace(url=url, folder=folder, ports=ports, processes=processes)


def client(port):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


@pytest.fixture
async def a(pair):
    async with client(pair.ports[0]) as opened:
        yield opened


@pytest.fixture
async def b(pair):
    async with client(pair.ports[1]) as opened:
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


async def test_a_retry_or_a_resume_beside_a_slow_payment_does_not_pay(pair, a, b, visit):
    paying = await visit.held(a, answer(True))
    for route in ("/run", "/run_sse"):
        assert outcome(await visit.send(b, answer(True), route=route)) == (409, "already_answered", True)
    resuming = visit.send(b, invocationId=visit.invocation)
    assert not (await asyncio.wait([resuming], timeout=1))[0], "it joins the run"
    visit.release()
    assert [response.status_code for response in await asyncio.gather(paying, resuming)] == [200, 200]
    assert (len(visit.payments), await statuses(pair, visit)) == (1, ["finished"] * 2)


@either_route
async def test_a_bad_reply_and_a_repeat_after_the_end_are_refused(a, b, visit, route):
    assert outcome(await visit.send(b, answer([1]), route=route)) == (422, "invalid_reply", False)
    (await visit.send(a, answer(True), route=route)).raise_for_status()
    assert (outcome(await visit.send(b, answer(True), route=route)), len(visit.payments)) == (REFUSED, 1)


@either_route
async def test_a_disconnect_neither_stops_the_payment_nor_allows_a_decline(pair, a, b, visit, route):
    paying = await visit.held(a, answer(True), route=route)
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


async def test_a_shutdown_lets_a_run_without_a_caller_finish(pair, b):
    async def is_shutting_down():
        # ADK 2.0 does not end a request whose client has left, so there the server waits for the request itself.
        log = (pair.folder / f"{pair.ports[1]}.log").read_text()
        return "Waiting for application shutdown" in log or (adk.RELEASE < (2, 11) and "Waiting for background" in log)

    visit = await Visit(pair.folder).begin(b)
    (await visit.held(b, answer(True))).cancel()
    pair.processes[1].terminate()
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
