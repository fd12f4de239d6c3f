"""Storing a history with many rewinds takes work in proportion to its length."""

import collections
import io

import pytest
from google.adk.events import Event, EventActions
from google.adk.sessions.database_session_service import DatabaseSessionService

from session_store import ColumnSessionService, operations
from session_store.errors import AlreadyAnsweredError
from session_store.storage.interrupts import index
from session_store.storage.sessions import reading, writing
from tests.servers import sql, with_driver
from tests.support import KEY, asks, cli, reply_to


def rewind(before, **fields):
    return Event(author="user", actions=EventActions(rewind_before_invocation_id=before), **fields)


def answer(id, invocation_id="", ok=True):
    return Event(author="user", invocation_id=invocation_id, content=reply_to(asks(id), ok=ok))


def history(turns):
    """Each turn leaves one interrupt open and one answered. Its rewind hides a question and a reply."""
    events = []
    for n in range(turns):
        events += [asks(f"open-{n}", invocation_id=f"a{n}"), asks(f"done-{n}"), answer(f"done-{n}")]
        events += [asks(f"hidden-{n}", invocation_id=f"b{n}"), answer(f"open-{n}"), Event(), rewind(f"b{n}")]
    for place, event in enumerate(events):
        event.timestamp = 1.8e9 + place
    return events


async def assert_indexed(url, turns):
    found = await sql(url, "SELECT id, asked_seq, answered_seq FROM store_interrupts")
    expected = [(f"open-{n}", 7 * n + 1, 0) for n in range(turns)]
    assert sorted(found) == sorted(expected + [(f"done-{n}", 7 * n + 2, 7 * n + 3) for n in range(turns)])


@pytest.fixture
def work(monkeypatch):
    """Counts the events that are replayed, and the rows of the index that are written."""
    counts, add, write = collections.Counter(), index.History.add, index._write
    monkeypatch.setattr(index.History, "add", lambda *given: counts.update(events=1) or add(*given))
    monkeypatch.setattr(index, "_write", lambda *given: counts.update(rows=len(given[-1])) or write(*given))
    return counts


async def exported(events):
    async with ColumnSessionService("sqlite:///:memory:") as source:
        await source.append_events(await source.create_session(**KEY), events)
        await operations.export_sessions(source, file := io.BytesIO())
    return file.getvalue()


async def test_an_append_replays_each_event_once(url, service, session, work):
    await service.append_events(session, history(30))
    assert work["events"] == 210 and work["rows"] <= 210
    await assert_indexed(url, 30)


async def test_rewinds_that_undo_each_other_stay_cheap(service, session, work):
    events = [asks(f"q{n}", invocation_id="r0") for n in range(50)]
    for n in range(50):
        events += [rewind(f"r{n}", invocation_id=f"r{n + 1}"), answer("unknown")]
    await service.append_events(session, events)
    assert work == {"events": 150, "rows": 50}


@pytest.mark.parametrize("batch", [4, 20])
async def test_an_import_replays_each_event_once(url, service, work, monkeypatch, batch):
    file = await exported(history(20))
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", batch)
    work.clear()
    await operations.import_sessions(service, io.BytesIO(file))
    assert work["events"] == 140 and work["rows"] <= 140
    await assert_indexed(url, 20)


async def test_an_import_that_stops_leaves_nothing_in_the_index(url, service, monkeypatch):
    file, insert = await exported(history(6)), writing.insert_events
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", 14)

    def failing(tx, codec, events, **options):
        insert(tx, codec, events, **options)
        if any(seq > 28 for numbered in events.values() for seq, _ in numbered):
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writing, "insert_events", failing)
        await operations.import_sessions(service, io.BytesIO(file))
    assert await sql(url, "SELECT 1 FROM store_interrupts") == []
    await operations.import_sessions(service, io.BytesIO(file))
    await assert_indexed(url, 6)


async def test_a_batch_that_is_rolled_back_and_repeated_is_indexed(url, service, monkeypatch):
    file, write = await exported(history(6)), service._store.write_in_phase
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", 14)

    async def twice(work):
        with pytest.raises(ZeroDivisionError):
            await write(lambda tx, phase: (work(tx, phase), 1 / 0))
        return await write(work)

    monkeypatch.setattr(service._store, "write_in_phase", twice)
    await operations.import_sessions(service, io.BytesIO(file))
    await assert_indexed(url, 6)


async def test_an_upgrade_replays_each_event_once(sqlite_url, work, monkeypatch):
    old = DatabaseSessionService(with_driver(sqlite_url))
    session = await old.create_session(**KEY)
    for event in history(8):
        await old.append_event(session, event)
    await old.close()
    monkeypatch.setattr("session_store.legacy.adk_tables.statements._EVENTS_AT_ONCE", 10)
    result = await cli("upgrade", sqlite_url)
    assert result.exit_code == 0, result.output
    assert work["events"] == 56 and work["rows"] <= 56
    await assert_indexed(sqlite_url, 8)


async def test_a_reply_in_a_batch_is_checked_against_the_rewinds_before_it(service, session):
    await service.append_events(session, [asks("q", invocation_id="a"), answer("q", "b")])
    with pytest.raises(AlreadyAnsweredError):
        await service.append_events(session, [answer("q", ok=False), rewind("b")])
    with pytest.raises(AlreadyAnsweredError):
        await service.append_events(session, [rewind("b"), answer("q"), answer("q", ok=False)])
    await service.append_events(session, [rewind("b"), answer("q", ok=False)])
    assert len(session.events) == 4
