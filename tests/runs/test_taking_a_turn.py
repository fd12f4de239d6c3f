"""PostgreSQL's shortcut to a free session's turn, and the timer that begins to renew a lease."""

import asyncio
import contextvars
import time

import pytest

from session_store import ColumnSessionService
from session_store.database.tasks.background import background
from session_store.errors import EncryptionError
from session_store.service import store_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs import states, turns
from session_store.storage.runs.run_rows import Kind, new_holder
from session_store.storage.shortcuts import quick_turn
from tests.generated.sweeping import KEYS
from tests.relay import Relay
from tests.runs.support import Gate, durable, statuses
from tests.runs.test_turns import echo
from tests.servers import sql
from tests.support import KEY, run_turn, said

on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
RUNS = """SELECT number, session_origin, kind, status, invocation_id, holder, attempts, cancel_requested, end_time,
    start_seq, end_seq, error, round(lease_until - create_time) FROM store_runs ORDER BY number"""


def request():
    return turns.RunRequest(SessionKey(**KEY), new_holder(), Kind.RUN, 30, 10, True, journal='["request","$1\'é"]\n')


async def rows_of(url):
    return await sql(url, RUNS), await sql(url, "SELECT * FROM store_journal")


@on_postgresql
@pytest.mark.parametrize("earlier_runs", [0, 2])
async def test_the_shortcut_stores_what_the_transaction_stores(url, service, session, earlier_runs):
    for _ in range(earlier_runs):
        await run_turn(durable(service, echo(Gate())), KEY, "hi")
    store, asked = await store_of(service), request()
    slow = await store.database.write(lambda tx: turns.take(tx, store.codec, asked, may_start=True))
    expected = await rows_of(url)
    await store.database.write(lambda tx: states.change(tx, slow.lease.where, states.Change.WITHDRAW))
    quick = await quick_turn.try_take(store.database, store.codec, asked)
    quick.lease.renewed_at = slow.lease.renewed_at
    assert (quick, await rows_of(url)) == (slow, expected)


@on_postgresql
@pytest.mark.parametrize("obstacle", ["a run", "an old journal", "a lock", "a lock that ends between the passes"])
async def test_the_shortcut_writes_nothing_unless_the_session_is_free(url, service, session, obstacle, monkeypatch):
    store = await store_of(service)
    if obstacle in ("a run", "an old journal"):
        assert await quick_turn.try_take(store.database, store.codec, request())
    if obstacle == "an old journal":
        await sql(url, "DELETE FROM store_runs")
    if obstacle == "a lock that ends between the passes":
        send = store.database.write_in_one_round_trip
        monkeypatch.setattr(store.database, "write_in_one_round_trip", lambda text, passes: send(text, passes[1:]))
    before = await rows_of(url)
    async with service.db_engine.begin() as other:
        if obstacle == "a lock":
            await other.exec_driver_sql("SELECT FROM store_sessions FOR UPDATE")
        assert await quick_turn.try_take(store.database, store.codec, request()) is None
    assert await rows_of(url) == before


@on_postgresql
async def test_a_process_without_the_key_stores_no_request(url):
    async with ColumnSessionService(url, encryption_keys=KEYS) as keyed, ColumnSessionService(url) as keyless:
        await keyed.append_event(await keyed.create_session(**KEY), said("secret"))
        store = await store_of(keyless)
        assert await quick_turn.try_take(store.database, store.codec, request()) is None
        with pytest.raises(EncryptionError):
            await run_turn(durable(keyless, echo(Gate())), KEY, "hi")
    assert await rows_of(url) == ([], [])


@on_postgresql
async def test_a_turn_whose_acknowledgement_is_lost_is_taken_once(url, session):
    async with Relay(url) as relay, ColumnSessionService(relay.url) as service:
        runner = durable(service, echo(gate := Gate()))
        await run_turn(runner, KEY, "prepares the statements")
        relay.lose_next_answer = True
        await run_turn(runner, KEY, "hi")
    assert (len(gate.keys), await statuses(url)) == (2, ["finished"] * 2)


async def test_work_that_shares_a_timer_starts_in_its_own_time_and_context_and_only_while_its_block_lasts():
    name, delays, cancelled = contextvars.ContextVar("name"), {}, set()

    async def block(number, lasts):
        async def work():
            delays[name.get()] = time.monotonic() - began
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.add(name.get())

        await asyncio.sleep(0.03 * number)
        name.set(number)
        began = time.monotonic()
        with background.started_after(0.11, work):
            while lasts and number not in delays:
                await asyncio.sleep(0.01)

    async with asyncio.timeout(60):
        await asyncio.gather(*(block(number, lasts=number % 2) for number in (0, 1, 2, 3, 14, 15)))
        while len(cancelled) < 3:
            await asyncio.sleep(0.01)
    assert (delays.keys(), min(delays.values()) >= 0.11) == ({1, 3, 15}, True)
