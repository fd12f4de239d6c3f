"""Nothing that one run or one session does keeps the others waiting for ever."""

import asyncio
import contextlib
import gc
import threading
import weakref

import asyncpg
import pytest
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.genai import types

from session_store import ColumnSessionService, DurableRunner, adk
from session_store.errors import RunFailedError, SessionBusyError
from session_store.storage.runs import run_rows
from tests import servers
from tests.conftest import needing_a_server
from tests.relay import Relay
from tests.runs.recovery.copies import Planned, agent, answer, flow
from tests.runs.support import WHERE, Gate, durable, held_at, statuses, until_statuses
from tests.runs.test_following import echo, rest
from tests.runs.test_requests import start
from tests.servers import sql
from tests.support import KEY, run_turn


@pytest.mark.parametrize("by", ["cancel", "max_run_seconds"])
@pytest.mark.parametrize("how", ["blocks its loop", "swallows its cancellation"])
async def test_a_node_that_hangs_does_not_keep_the_session(url, service, session, how, by):
    reached, released, ran = threading.Event(), threading.Event(), []

    async def hang():
        reached.set()
        while how == "swallows its cancellation" and not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        released.wait()
        return "late"

    def pay():
        ran.append("pay")

    async def elsewhere():
        async with ColumnSessionService(url) as own:
            limit = 0.5 if by == "max_run_seconds" else None
            with contextlib.suppress(RunFailedError):
                await run_turn(durable(own, flow(hang, pay), lease_seconds=1.5, max_run_seconds=limit), KEY, "go")
            await asyncio.to_thread(released.wait)
            await asyncio.sleep(0.2)  # For the node to try to go on.

    hanging = asyncio.ensure_future(asyncio.to_thread(asyncio.run, elsewhere()))
    try:
        await asyncio.to_thread(reached.wait)
        runner = durable(service, echo(Gate()), wait_seconds=30)
        assert by != "cancel" or await runner.cancel(**WHERE)
        assert (await run_turn(runner, KEY, "next"))[-1].output == "next"
    finally:
        released.set()
        await hanging
    assert (ran, await statuses(url)) == ([], ["cancelled" if by == "cancel" else "failed", "finished"])
    assert "late" not in [event.output for event in (await service.get_session(**KEY)).events]


async def test_a_run_that_took_too_long_says_so_and_can_be_tried_again(service, session):
    gate = Gate()
    gate.shut()
    with pytest.raises(RunFailedError, match=r"longer than max_run_seconds \(0.3\)"):
        await run_turn(durable(service, echo(gate), max_run_seconds=0.3), KEY, "go")
    gate.open()
    runner = durable(service, echo(gate))
    assert (await rest(runner.follow(**WHERE, run=(await runner.retry(**WHERE)).number)))[-1].output == "go"


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("event", [1, 2], ids=["the message", "an output"])
async def test_a_run_that_is_stopped_inside_a_write_goes_on(url, service, session, monkeypatch, event, is_committed):
    gate, store, is_writing = Gate(), service._store, asyncio.Event()

    async def never_answered(key, seen, events, lease, append=store.append):
        if not events or seen.seq + 1 != event:
            return await append(key, seen, events, lease)
        if is_committed:
            await append(key, seen, events, lease)
        is_writing.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(store, "append", never_answered)
        async with durable(service, echo(gate), shutdown_seconds=0) as leaving:
            await start(leaving, "go")
            await is_writing.wait()
    [run] = await durable(service, echo(gate)).recover()
    outputs = [each.output for each in (await service.get_session(**KEY)).events]
    assert (run.status, run.error, outputs, len(gate.keys)) == ("finished", None, [None, "go"], 1)


@pytest.mark.parametrize("how", ["abort_signal", "cancel"])
async def test_a_cancel_while_the_database_is_away_is_stored_when_it_is_back(postgresql_url, how):
    gate, signal = Gate(), asyncio.Event()
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url, reconnect_patience=0.2) as service:
        runner = durable(service, echo(gate), lease_seconds=1.5, auto_create_session=True)
        turn = await held_at(gate, runner, "go", abort_signal=signal)
        other = ColumnSessionService(relay.url, reconnect_patience=0.2)
        async with other, runner, durable(other, echo(gate), lease_seconds=3) as sweeping:
            await other.prepare_tables()
            sweeping.keep_recovering(0.1)
            async with relay.shut():
                if how == "abort_signal":
                    signal.set()
                else:
                    assert await runner.cancel(**WHERE)
                await turn
                gate.open()
                await asyncio.sleep(1.6)
            await until_statuses(postgresql_url, "cancelled")
    assert len(gate.keys) == 1


async def test_one_limit_holds_for_messages_started_runs_and_recoveries(url, service):
    running, most, gate = set(), [], Gate()

    async def work(ctx):
        running.add(ctx.session.id)
        most.append(len(running))
        try:
            await gate.pass_through(ctx)
            await asyncio.sleep(0.02)
        finally:
            running.discard(ctx.session.id)

    gate.shut()
    async with durable(service, flow(work), auto_create_session=True, shutdown_seconds=0) as leaving:
        for number in range(20):
            await leaving.start(user_id="u", session_id=f"left {number}", new_message=said_by_user())
    most.clear()
    runner = durable(service, flow(work), auto_create_session=True, max_concurrent_runs=3)
    recovering = asyncio.ensure_future(runner.recover())
    turns = asyncio.gather(*(run_turn(runner, KEY | {"session_id": f"new {n}"}, "go") for n in range(4)))
    for number in range(4):
        await runner.start(user_id="u", session_id=f"started {number}", new_message=said_by_user())
    gate.open()
    await asyncio.gather(recovering, turns)
    await until_statuses(url, *["finished"] * 28)
    assert (max(most), len(most)) == (3, 28)


def said_by_user():
    return types.UserContent("go")


async def test_without_a_limit_slow_recoveries_hold_up_no_other(url, service):
    gate = Gate()
    gate.shut()
    async with durable(service, echo(gate), auto_create_session=True, shutdown_seconds=0) as leaving:
        for number in range(20):
            await leaving.start(user_id="u", session_id=str(number), new_message=said_by_user())
    await sql(url, "UPDATE store_runs SET attempts = 2 WHERE session_id IN ('1', '2')")
    gate.keys.clear()
    recovering = asyncio.ensure_future(durable(service, echo(gate), lease_seconds=6).recover())
    async with asyncio.timeout(30):
        while len(gate.keys) < 20:
            await asyncio.sleep(0.02)
    gate.open()
    assert len(await recovering) == 20


async def test_a_message_that_gets_no_slot_in_time_is_refused(url, service, session):
    gate = Gate()
    runner = durable(service, echo(gate), max_concurrent_runs=1, wait_seconds=0.2, auto_create_session=True)
    turn = await held_at(gate, runner, "first")
    with pytest.raises(SessionBusyError, match="max_concurrent_runs"):
        await run_turn(runner, KEY | {"session_id": "other"}, "second")
    gate.open()
    await turn
    await run_turn(runner, KEY, "third")
    assert await statuses(url) == ["finished"] * 2


async def test_a_queue_has_a_limit_and_each_waiter_reads_one_row(url, service, session, monkeypatch):
    gate, database, read = Gate(), service._store.database, []
    runner = durable(service, echo(gate), max_waiting_runs=30)
    await held_at(gate, runner, "first")
    for number in range(30):
        await start(runner, str(number))
    with pytest.raises(SessionBusyError, match="30 runs are waiting"):
        await run_turn(runner, KEY, "one too many")

    async def counting(statement, parameters, query=database.query):
        rows = await query(statement, parameters)
        read.extend(rows if statement is run_rows.AHEAD else ())
        return rows

    monkeypatch.setattr(database, "query", counting)
    gate.open()
    await until_statuses(url, *["finished"] * 31)
    assert len(read) == 30


async def test_a_locked_row_holds_up_only_its_own_session_and_only_for_wait_seconds(postgresql_url):
    async with ColumnSessionService(postgresql_url, pool_size=2, max_overflow=0) as service:
        runner = durable(service, echo(Gate()), wait_seconds=0.5, auto_create_session=True)
        await run_turn(runner, KEY, "first")
        locking = await asyncpg.connect(postgresql_url)
        await locking.execute("BEGIN; SELECT 1 FROM store_sessions FOR UPDATE")
        stuck = asyncio.gather(*(run_turn(runner, KEY, "more") for _ in range(20)), return_exceptions=True)
        await run_turn(runner, KEY | {"session_id": "other"}, "go")
        assert {type(each) for each in await asyncio.wait_for(stuck, 30)} == {SessionBusyError}
        await locking.close()


@pytest.mark.skipif(adk.RELEASE < (2, 2), reason="ADK does not compact after this agent's turn")
@pytest.mark.parametrize("ends_unseen", [False, True], ids=["at any time", "between two looks of the waiter"])
async def test_a_message_right_after_the_answer_waits_for_the_compaction(
    url, service, session, monkeypatch, ends_unseen
):
    summarizing, may_end = asyncio.Event(), asyncio.Event()

    class Slow(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            summarizing.set()
            await may_end.wait()
            yield answer("so far")

    compaction = EventsCompactionConfig(
        compaction_interval=1, overlap_size=0, summarizer=LlmEventSummarizer(llm=Slow())
    )
    app = App(name=KEY["app_name"], root_agent=agent(), events_compaction_config=compaction)
    runner = DurableRunner(app=app, session_service=service, when_busy="reject")
    await start(runner, "first")
    await summarizing.wait()
    await asyncio.sleep(0.6)
    second = asyncio.ensure_future(run_turn(runner, KEY, "second"))
    await until_statuses(url, "running", "waiting")

    async def outdated(statement, parameters, query=service._store.database.query):
        rows = await query(statement, parameters)
        if statement is run_rows.AHEAD and not may_end.is_set():
            may_end.set()
            await until_statuses(url, "finished", "waiting")
        return rows

    if ends_unseen:
        monkeypatch.setattr(service._store.database, "query", outdated)
    else:
        may_end.set()
    await second
    assert await statuses(url) == ["finished"] * 2


async def test_after_a_cancel_on_another_replica_no_further_step_starts(url, service, session):
    gate, paid = Gate(), []

    async def prepare(ctx):
        await gate.pass_through(ctx)

    def pay():
        paid.append(1)

    turn = await held_at(gate, durable(service, flow(prepare, pay), lease_seconds=300), "go")
    assert await durable(service, flow(prepare, pay)).cancel(**WHERE)
    gate.open()
    await turn
    assert (paid, await statuses(url)) == ([], ["cancelled"])


async def test_behind_pgbouncer_its_query_timeout_frees_the_lock_of_a_frozen_process(postgresql_url, postgresql_server):
    """After a prepare the server counts the connection as active, so its own limit on idle transactions is no help."""
    async with ColumnSessionService(postgresql_url) as service:
        await service.create_session(**KEY)
        with needing_a_server(), servers.LocalPgBouncer(postgresql_server, "query_timeout = 5\n") as pooler:
            frozen = await asyncpg.connect(pooler.route(postgresql_url), statement_cache_size=0)
            await frozen.execute("BEGIN; SELECT 1 FROM store_sessions FOR UPDATE")
            await frozen.prepare("SELECT $1::int", name="")
            with pytest.raises(SessionBusyError):
                await run_turn(durable(service, echo(Gate()), wait_seconds=0), KEY, "go")
            await run_turn(durable(service, echo(Gate()), wait_seconds=30), KEY, "go")
            frozen.terminate()


async def test_an_ended_run_frees_its_session_without_the_garbage_collector(service, session):
    handles = []

    def look(ctx):
        handles.append(weakref.ref(ctx.session))
        return "seen"

    runner = durable(service, flow(look))
    await run_turn(runner, KEY, "warm up")
    gc.disable()
    try:
        await run_turn(runner, KEY, "go")
        await run_turn(runner, KEY, "again")
        assert handles[1]() is None
    finally:
        gc.enable()
