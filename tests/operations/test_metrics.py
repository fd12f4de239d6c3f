import asyncio
import contextlib
import gc
import os
import sqlite3
import subprocess
import sys
import weakref

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from google.adk.events import Event
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, adk
from session_store.database.connect import open_database
from session_store.errors import AlreadyAnsweredError, DuplicateEventError, InvalidReplyError, SessionBusyError
from session_store.operations import dismiss_interrupt
from session_store.runs import approvals_router
from session_store.storage import backlog
from session_store.telemetry import gauges, metrics
from tests import plans
from tests.legacy.support import kind_of
from tests.relay import Relay
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment
from tests.runs.test_http import client
from tests.servers import sql, with_driver
from tests.support import KEY, ROOT, asks, reply_to, run_turn, said

DURATION, REFUSED = "db.client.operation.duration", "session_store.writes.refused"
OPEN, AGE = "session_store.interrupts.open", "session_store.interrupts.oldest_age"
ABANDONED, KIND = "session_store.runs.abandoned", "session_store.interrupt.kind"
COUNT, LIMIT = "db.client.connection.count", "db.client.connection.max"
POOL, STATE = "db.client.connection.pool.name", "db.client.connection.state"


class Collected(dict):
    """The points of each metric."""

    def __init__(self, reader):
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        super().__init__({metric.name: metric.data.data_points for metric in found})
        self.text = data.to_json() if data else ""

    def by(self, name, *attributes):
        def key(point):
            values = tuple(map(point.attributes.get, attributes))
            return values[0] if len(values) == 1 else values

        return {key(point): point.count if name == DURATION else point.value for point in self.get(name, ())}


@pytest.fixture
def reader(monkeypatch):
    """A provider of this test's own, which sees only this test's services. The global one can be set only once."""
    provider = MeterProvider([found := InMemoryMetricReader()], shutdown_on_exit=False)
    meter = provider.get_meter("session_store")
    monkeypatch.setattr(metrics, "instruments", metrics.Instruments(meter))
    monkeypatch.setattr(gauges, "_all", weakref.WeakValueDictionary())
    monkeypatch.setattr(gauges, "WAIT_SECONDS", 5)
    gauges.register(meter)
    return found


async def collect(reader):
    """On a thread, as an exporter does, and as if the last query were long ago."""
    for each in gauges._all.values():
        each._started -= gauges.QUERY_SECONDS
    return await asyncio.to_thread(Collected, reader)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_times_errors_and_refusals_by_operation(reader, service, session):
    stale, question = await service.get_session(**KEY), asks("secret")
    await service.append_events(session, [said("secret", id="secret"), question])
    await service.append_event(session, said("sec", partial=True))
    await dismiss_interrupt(service, **KEY, interrupt_id="secret")
    with pytest.raises(adk.StaleSessionError):
        await service.append_event(stale, said("late"))
    session = await service.get_session(**KEY)
    with pytest.raises(DuplicateEventError):
        await service.append_event(session, said("other", id="secret"))
    with pytest.raises(AlreadyAnsweredError):
        await service.append_event(session, Event(author="user", content=reply_to(question, ok=True)))
    found = await collect(reader)
    assert found.by(DURATION, "db.operation.name", "error.type") == {
        ("create_session", None): 1,
        ("get_session", None): 2,
        ("append_events", None): 1,
        ("dismiss_interrupt", None): 1,
        ("append_event", adk.StaleSessionError.__name__): 1,
        ("append_event", "DuplicateEventError"): 1,
        ("append_event", "DismissedError"): 1,
    }
    assert all(point.sum > 0 and point.explicit_bounds[0] == 0.001 for point in found[DURATION])
    assert found.by(REFUSED, "session_store.reason") == {"stale_session": 1, "duplicate_event": 1, "dismissed": 1}
    assert [text for text in ("secret", *KEY.values()) if f'"{text}' in found.text] == []
    page = (ROOT / "docs/monitoring.md").read_text("utf-8")
    names = {*found, *(name for points in found.values() for point in points for name in point.attributes)}
    assert (len(found), [name for name in names if f"`{name}`" not in page]) == (7, [])


async def test_a_durable_runs_refusals_count_once_and_its_crash_shows(reader, url, service, session):
    runner = durable(service, payment(gate := Gate()), when_busy="reject")
    interrupt = await asked(runner)
    found = await collect(reader)
    assert found.by(OPEN, KIND) == {"input": 1, "confirmation": 0, "auth": 0, "tool": 0}
    assert found.by(AGE, KIND)["input"] > found.by(AGE, KIND)["auth"] == 0
    with pytest.raises(InvalidReplyError):
        await run_turn(runner, KEY, interrupt.reply("perhaps"))
    turn = await held_at(gate, runner, interrupt.reply(True))
    with pytest.raises(AlreadyAnsweredError):
        await run_turn(runner, KEY, interrupt.reply(True))
    with pytest.raises(SessionBusyError):
        await run_turn(runner, KEY, "more")
    found = await collect(reader)
    assert found.by(REFUSED, "session_store.reason") == {"invalid_reply": 1, "already_answered": 1, "session_busy": 1}
    assert (found.by(OPEN, KIND)["input"], found.by(ABANDONED)) == (0, {(): 0})
    await crash(url, runner, turn, gate)
    assert (await collect(reader)).by(ABANDONED) == {(): 1}


async def test_the_approvals_api_counts_a_late_answer(reader):
    async with ColumnSessionService("sqlite://") as service:
        await service.create_session(**KEY)
        runner, app = durable(service, payment(Gate())), FastAPI()
        app.include_router(approvals_router(runner))
        answer = WHERE | {"id": (await asked(runner)).id, "response": True}
        async with client(app) as server:
            assert [(await server.post("/approvals/answer", json=answer)).status_code for _ in range(2)] == [200, 409]
        found = await collect(reader)
    assert (found.by(REFUSED, "session_store.reason"), found.by(OPEN, KIND)["input"]) == ({"already_answered": 1}, 0)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://u:secret@db:6432/agents?schema=s", {"server.address": "db", "server.port": 6432}),
        ("postgresql+psycopg://u@db/agents?password=secret&schema=s", {"server.address": "db"}),
        ("postgresql://u:secret@/agents?host=/run/postgresql&schema=s", {"server.address": "/run/postgresql"}),
        ("postgresql://u:secret@db1:1,db2:2/agents?schema=s", {}),
    ],
)
def test_a_database_is_named_without_its_password(url, expected):
    named = {"db.system.name": "postgresql", "db.namespace": "agents|s"}
    assert metrics.database_attributes(open_database(url)) == named | expected


async def test_a_full_pool_shows_and_does_not_hold_the_gauges_up(reader, url):
    engine = create_async_engine(with_driver(url), pool_size=1, max_overflow=1)
    async with ColumnSessionService(db_engine=engine) as one, ColumnSessionService(db_engine=engine) as other:
        await one.append_event(await other.create_session(**KEY), asks("q"))
        async with engine.connect(), engine.connect():
            full = await collect(reader)
        idle = await collect(reader)
    await engine.dispose()
    parsed = sa.make_url(url)
    name = f"{parsed.host}:{parsed.port}/{parsed.database}" if parsed.host else parsed.database
    assert full.by(COUNT, POOL, STATE) == {(f"{name}#1", "used"): 2, (f"{name}#1", "idle"): 0}
    assert (full.by(LIMIT, POOL), full.by(OPEN, KIND)["input"]) == ({f"{name}#1": 2}, 1)
    assert idle.by(COUNT, POOL, STATE) == {
        (f"{name}#{pool}", state): int(state == "idle") for pool in ("1", "background") for state in ("used", "idle")
    }


async def test_only_an_open_service_is_reported_and_none_is_kept_alive(reader, url):
    service = ColumnSessionService(url)
    assert await collect(reader) == {}
    for _ in range(2):
        await service.prepare_tables()
        assert OPEN in await collect(reader)
        await service.close()
        assert await collect(reader) == {}
    if kind_of(url) == "postgresql":  # This returns once no connection is left.
        await asyncio.wait_for(plans.table_scans(url, "store_runs"), 30)
    store = weakref.ref(service._store)
    del service
    gc.collect()
    assert store() is None


async def test_a_database_that_is_down_gives_no_values_and_one_warning(reader, postgresql_url, monkeypatch, caplog):
    monkeypatch.setattr(gauges, "QUERY_SECONDS", 0.3)
    async with Relay(postgresql_url) as relay:
        service = ColumnSessionService(relay.url)
        await service.append_event(await service.create_session(**KEY), asks("q"))
    monkeypatch.setattr(gauges, "WAIT_SECONDS", 0.2)
    for _ in range(2):
        assert set(await collect(reader)) == {DURATION, COUNT, LIMIT}
        await asyncio.sleep(0.4)
    assert caplog.text.count("are left out for now") == 1
    for limit in ("QUERY_SECONDS", "WAIT_SECONDS"):
        monkeypatch.setattr(gauges, limit, 5)
    async with await asyncio.start_server(relay._serve, "127.0.0.1", sa.make_url(relay.url).port), service:
        assert (await collect(reader)).by(OPEN, KIND)["input"] == 1


async def test_a_query_that_hangs_holds_up_neither_a_collection_nor_close(reader, postgresql_url, monkeypatch):
    engine = create_async_engine(with_driver(postgresql_url))
    async with ColumnSessionService(postgresql_url) as service:
        await service.append_event(await service.create_session(**KEY), asks("q"))
        await collect(reader)
        monkeypatch.setattr(gauges, "QUERY_SECONDS", 10_000)
        async with engine.begin() as locking:
            await locking.execute(sa.text("LOCK TABLE store_interrupts"))
            monkeypatch.setattr(gauges, "WAIT_SECONDS", 0.05)
            assert (await collect(reader)).by(OPEN, KIND)["input"] == 1  # From the query before.
            assert OPEN not in await collect(reader)
            with monkeypatch.context() as on_the_loop:
                on_the_loop.setattr(gauges.StoreGauges, "wait", lambda *_: pytest.fail("It blocked the event loop."))
                assert COUNT in Collected(reader)
            await asyncio.wait_for(service.close(), 30)
    await engine.dispose()


async def test_the_gauges_read_no_history(sqlite_url, postgresql_url):
    for url in (sqlite_url, postgresql_url):
        async with ColumnSessionService(url) as service:
            await plans.fill(url, service, 1000)
            answered = "SELECT app_name, user_id, session_id, id, id, 'input', NULL, 0, 1, 2 FROM store_events"
            await sql(url, f"INSERT INTO store_interrupts {answered}", "ANALYZE")
            dialect = service.db_engine.dialect
        for statement in (backlog._OPEN_INTERRUPTS, backlog._ABANDONED_RUNS):
            text = str(statement.compile(dialect=dialect))
            if url == postgresql_url:
                plan = str(await sql(url, f"EXPLAIN {text}"))
            else:
                with contextlib.closing(sqlite3.connect(sa.make_url(url).database)) as connection:
                    plan = str(connection.execute(f"EXPLAIN QUERY PLAN {text}").fetchall())
            assert "_by_age" in plan or "_by_status" in plan, plan
            assert "SCAN" not in plan and "Seq Scan" not in plan, plan


FORK = """
import asyncio, os, sys
from opentelemetry.metrics import set_meter_provider
from session_store import ColumnSessionService
from session_store.telemetry import gauges
from tests.operations.test_metrics import *

async def ask(id):
    await service.append_event(await service.create_session(**KEY | {"session_id": id}), asks(id))
    return (await collect(reader)).by(OPEN, KIND)["input"]

gauges.WAIT_SECONDS = 5
service = ColumnSessionService(sys.argv[1])
set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
assert asyncio.run(ask("before")) == 1
with service._gauges._guard:  # As if the exporter's thread were collecting just now.
    if os.fork() == 0:
        os._exit(asyncio.run(ask("child")))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
assert asyncio.run(ask("after")) == 3
assert Collected(reader).by(DURATION, "db.operation.name") == {"create_session": 2, "append_event": 2}
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_provider_that_is_set_late_gets_the_metrics_of_parent_and_child(postgresql_url):
    command = [sys.executable, "-c", FORK, postgresql_url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
