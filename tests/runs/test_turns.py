"""One run at a time on a session, and what ends a run."""

import asyncio
import contextlib
import inspect
import subprocess
import sys
import threading
import time

import pytest
from google.adk import Runner, Workflow
from google.adk.agents import LlmAgent
from google.adk.agents.live_request_queue import LiveRequestQueue
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import InMemorySessionService
from google.genai import types

from session_store import ColumnSessionService, DurableRunner
from session_store.adk import SessionNotFoundError, StaleSessionError
from session_store.errors import InvalidInputError, SessionBusyError, StoreError
from session_store.operations import list_runs
from tests.relay import Relay
from tests.runs.support import WHERE, Gate, asked, durable, held_at, payment, statuses, until_statuses
from tests.servers import sql
from tests.support import KEY, run_turn, said


def echo(gate):
    async def answer(ctx, node_input: str):
        await gate.pass_through(ctx)
        return node_input

    return Workflow(name="echo", edges=[("START", answer)])


async def outputs(service):
    return [event.output for event in (await service.get_session(**KEY)).events if event.output]


async def test_messages_wait_their_turn_in_order_of_arrival_across_replicas(url, service, session):
    gate = Gate()
    async with ColumnSessionService(url, pool_size=1, max_overflow=0) as replica:
        turns = [await held_at(gate, durable(service, echo(gate)), "0")]
        for number in range(1, 5):
            runner = durable([service, replica][number % 2], echo(gate))
            turns.append(asyncio.ensure_future(run_turn(runner, KEY, str(number))))
            await until_statuses(url, "running", *["waiting"] * number)
        assert await replica.get_session(**KEY), "a waiter holds the only connection"
        gate.open()
        assert [events[-1].output for events in await asyncio.gather(*turns)] == list("01234")
    assert (await outputs(service), await statuses(url)) == (list("01234"), ["finished"] * 5)


@pytest.mark.parametrize("options", [{"when_busy": "reject"}, {"wait_seconds": 0.1}], ids=str)
async def test_a_busy_session_refuses_and_stores_nothing(url, service, session, options):
    gate = Gate()
    runner = durable(service, echo(gate), **options)
    first = await held_at(gate, runner, "first")
    with pytest.raises(SessionBusyError):
        await run_turn(runner, KEY, "second")
    with pytest.raises(SessionBusyError):
        await runner.rewind_async(**WHERE, rewind_before_invocation_id="any")
    with pytest.raises(SessionBusyError):
        await anext(runner.run_live(**WHERE, live_request_queue=LiveRequestQueue()))
    gate.open()
    await first
    assert (len((await service.get_session(**KEY)).events), await statuses(url)) == (2, ["finished"])


async def test_a_waiter_that_died_blocks_nobody_past_its_lease(url, service, session):
    runner = durable(service, echo(Gate()))
    await run_turn(runner, KEY, "one")
    await sql(url, "UPDATE store_runs SET status = 'waiting', lease_until = end_time + 0.5, end_time = NULL")
    assert (await run_turn(runner, KEY, "two"))[-1].output == "two"
    assert await statuses(url) == ["finished"]


async def test_a_state_write_from_outside_is_kept_and_seen_and_the_run_goes_on(service, session):
    gate, seen = Gate(), []
    runner = durable(service, payment(gate, seen=seen))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    for value in (1, 2):
        await service.append_event(await service.get_session(**KEY), Event(author="user", state={"crm": value}))
    gate.open()
    assert (await turn)[-1].output == "paid"
    assert (seen, len(gate.keys), (await service.get_session(**KEY)).state) == (["reserve", 2], 1, {"crm": 2})


@pytest.mark.parametrize("plain", [True, False], ids=["state under a plain Runner", "a message under a durable one"])
async def test_other_writes_from_outside_still_make_a_run_stale(service, session, plain):
    gate = Gate()
    runner = (
        Runner(app_name="shop", node=echo(gate), session_service=service) if plain else durable(service, echo(gate))
    )
    turn = await held_at(gate, runner, "hi")
    await service.append_event(await service.get_session(**KEY), Event(state={"k": 1}) if plain else said("other"))
    gate.open()
    with pytest.raises(StaleSessionError):
        await turn


@pytest.mark.parametrize("how", ["cancelled", "closes the stream", "stops reading"])
async def test_a_caller_that_goes_away_does_not_cut_the_run_off(url, service, session, how):
    gate = Gate()
    runner = durable(service, payment(gate))
    reply = (await asked(runner)).reply(True)
    if how == "cancelled":
        (await held_at(gate, runner, reply)).cancel()
    else:
        gate.shut()
        events = runner.run_async(**WHERE, new_message=reply, yield_user_message=True)
        assert (await anext(events)).author == "user"
        if how == "closes the stream":
            await events.aclose()
    await asyncio.sleep(0.05)
    gate.open()
    await until_statuses(url, "finished", "finished")
    assert (len(gate.keys), (await outputs(service))[-2:]) == (1, ["paid", "paid"])


def test_the_blocking_run_finishes_though_its_caller_stops_early(url):
    service = ColumnSessionService(url)
    runner = durable(service, payment(Gate()), auto_create_session=True)
    with contextlib.closing(runner.run(**WHERE, new_message=types.UserContent("go"))) as events:
        assert next(events).output == "reserved"
    assert asyncio.run(sql(url, "SELECT status FROM store_runs JOIN store_interrupts USING (session_id)")) == [
        ("finished",)
    ]


@pytest.mark.parametrize("how", ["abort_signal", "cancel", "cancel on another replica"])
async def test_an_abort_or_a_cancel_cuts_the_run_off_for_good(url, service, session, how):
    gate, signal = Gate(), asyncio.Event()
    runner = durable(service, echo(gate), lease_seconds=1)
    turn = await held_at(gate, runner, "hi", abort_signal=signal)
    if how == "abort_signal":
        signal.set()
    else:
        assert await (runner if how == "cancel" else durable(service, echo(gate))).cancel(**WHERE)
    await turn
    assert (await statuses(url), await outputs(service), await runner.recover()) == (["cancelled"], [], [])
    assert not await runner.cancel(**WHERE)


async def test_a_node_that_blocks_the_loop_keeps_its_lease(url, service, session):
    claimed = []

    async def look_for_abandoned_runs():
        async with ColumnSessionService(url) as replica:
            claimed.extend(await durable(replica, echo(Gate())).recover())

    async def block():
        time.sleep(3)
        other = threading.Thread(target=asyncio.run, args=(look_for_abandoned_runs(),))
        other.start()
        other.join()
        return "done"

    runner = durable(service, Workflow(name="blocks", edges=[("START", block)]), lease_seconds=2)
    assert ((await run_turn(runner, KEY, "go"))[-1].output, claimed) == ("done", [])


@pytest.mark.parametrize("renews", [False, True], ids=["at its next append", "at its next renewal"])
async def test_a_run_that_lost_its_lease_stores_nothing_more(url, service, session, renews):
    gate = Gate()
    turn = await held_at(gate, durable(service, echo(gate), lease_seconds=0.5 if renews else 300), "hi")
    await sql(url, "UPDATE store_runs SET holder = 1")
    if not renews:
        gate.open()
    with pytest.raises(StaleSessionError, match="no longer holds"):
        await turn
    assert (len((await service.get_session(**KEY)).events), await statuses(url)) == (1, ["running"])


async def test_at_a_shutdown_a_run_finishes_or_is_handed_back(url, service, session):
    gate = Gate()
    runner = durable(service, echo(gate))
    turn = await held_at(gate, runner, "in time")
    asyncio.get_running_loop().call_later(0.05, gate.open)
    await runner.close()
    assert (await turn)[-1].output == "in time"

    runner = durable(service, echo(gate), shutdown_seconds=0.05)
    turn = await held_at(gate, runner, "too slow")
    await runner.close()
    with pytest.raises(StoreError, match="shutdown"):
        await turn
    gate.open()
    [recovered] = await durable(service, echo(gate)).recover()
    assert (recovered.status, recovered.attempts) == ("finished", 1)
    assert [event.error_code for event in (await service.get_session(**KEY)).events] == [None] * 4


def test_a_run_whose_event_loop_ends_is_left_for_recovery(url):
    service = ColumnSessionService(url)

    async def leave_in_mid_run():
        await held_at(gate := Gate(), durable(service, echo(gate), auto_create_session=True), "hi")

    async def recover():
        return await durable(service, echo(Gate())).recover(), await outputs(service)

    asyncio.run(leave_in_mid_run())
    [run], stored = asyncio.run(recover())
    assert (run.status, stored) == ("finished", ["hi"])


async def test_a_failing_node_fails_its_run_and_frees_the_session(url, service, session):
    def fails():
        raise KeyError("a secret")

    runner = durable(service, Workflow(name="fails", edges=[("START", fails)]), when_busy="reject")
    for _ in range(2):
        with pytest.raises(KeyError):
            await run_turn(runner, KEY, "go")
    assert await sql(url, "SELECT status, error FROM store_runs") == [("failed", "KeyError")] * 2


async def test_a_rewind_takes_its_turn_and_deleting_a_session_deletes_its_runs(url, service, session):
    gate = Gate()
    runner = durable(service, echo(gate))
    turn = await held_at(gate, runner, "hi")
    [message] = (await service.get_session(**KEY)).events
    rewind = asyncio.ensure_future(runner.rewind_async(**WHERE, rewind_before_invocation_id=message.invocation_id))
    await until_statuses(url, "running", "waiting")
    gate.open()
    await asyncio.gather(turn, rewind)
    assert (await service.get_session(**KEY)).events[-1].actions.rewind_before_invocation_id == message.invocation_id
    await service.delete_session(**KEY)
    assert await statuses(url) == []


class Live(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        yield LlmResponse(content=types.ModelContent("typed"))

    @contextlib.asynccontextmanager
    async def connect(self, llm_request):
        class Connection:
            async def receive(self):
                yield LlmResponse(content=types.ModelContent("spoken"))
                await asyncio.Event().wait()

            async def close(self):
                pass

        yield Connection()


async def test_a_live_run_holds_the_session_until_its_caller_leaves(url, service, session):
    agent = LlmAgent(name="voice", model=Live())
    runner = DurableRunner(app_name="shop", agent=agent, session_service=service, when_busy="reject")
    async with contextlib.aclosing(runner.run_live(**WHERE, live_request_queue=LiveRequestQueue())) as events:
        assert (await anext(events)).content.parts[0].text == "spoken"
        with pytest.raises(SessionBusyError):
            await run_turn(runner, KEY, "hi")
    assert (await run_turn(runner, KEY, "hi"))[-1].content.parts[0].text == "typed"
    assert [run.kind for run in (await list_runs(service)).items] == ["run", "live"]


async def test_first_messages_at_once_create_the_session_once_and_only_if_asked(service):
    with pytest.raises(SessionNotFoundError):
        await run_turn(durable(service, echo(Gate())), KEY, "hi")
    runner = durable(service, echo(Gate()), auto_create_session=True)
    await asyncio.gather(*(run_turn(runner, KEY, text) for text in "abc"))
    assert sorted(await outputs(service)) == list("abc")


async def test_an_append_under_a_lease_is_one_round_trip(postgresql_url):
    def steps(count):
        def node(number):
            def step():
                return number

            step.__name__ = f"step{number}"
            return step

        return Workflow(name="steps", edges=[("START", *map(node, range(count)))])

    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url) as service:
        await service.create_session(**KEY)
        trips = []
        for count in (1, 1, 11):
            before = relay.round_trips
            await run_turn(durable(service, steps(count)), KEY, "go")
            trips.append(relay.round_trips - before)
    # One to take the lease and store the request, the load, the message, one node, and one to give the lease back.
    assert trips[1:] == [5, 15]


def test_it_takes_what_a_runner_takes_and_names_what_it_cannot():
    with pytest.raises(InvalidInputError, match="ColumnSessionService itself"):
        durable(InMemorySessionService(), echo(Gate()))
    for options in ({"when_busy": "queue"}, {"lease_seconds": 0}, {"max_attempts": 0}, {"wait_seconds": -1}):
        with pytest.raises(InvalidInputError):
            durable(ColumnSessionService("sqlite://"), echo(Gate()), **options)
    assert inspect.isasyncgenfunction(DurableRunner.run_async)


async def test_renewals_add_only_two_connections_to_the_pool(postgresql_url):
    async def slow():
        await asyncio.sleep(1)

    async with ColumnSessionService(postgresql_url, pool_size=5, max_overflow=0) as service:
        workflow = Workflow(name="slow", edges=[("START", slow)])
        runner = durable(service, workflow, lease_seconds=0.6, auto_create_session=True)
        await asyncio.gather(*(run_turn(runner, KEY | {"session_id": str(n)}, "go") for n in range(40)))
        others = "datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
        assert await sql(postgresql_url, f"SELECT count(*) FROM pg_stat_activity WHERE {others}") == [(7,)]


def test_making_a_runner_prints_no_warning():
    code = "from google.adk import Workflow; import session_store as s; s.DurableRunner(app_name='a', "
    code += "node=Workflow(name='w'), session_service=s.ColumnSessionService('sqlite://'))"
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
