"""Reads a run's events as they are stored."""

import asyncio
from collections.abc import AsyncGenerator

from google.adk.events.event import Event

from session_store.database.transaction import Row, Transaction
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Status
from session_store.storage.sessions import reading
from session_store.storage.sessions.handles import to_event
from session_store.storage.sessions.records import NumberedRow
from session_store.storage.store import Store


async def events_of_run(store: Store, key: SessionKey, run: Row, after: int | None) -> AsyncGenerator[Event, None]:
    def read(tx: Transaction) -> tuple[Row | None, list[NumberedRow]]:
        now = run_rows.find(tx, key, run.number)
        if now is None or now.create_time != run.create_time or (now.status == Status.WAITING and not now.attempts):
            return now if now and now.create_time == run.create_time else None, []
        rows = reading.event_page(tx, store.codec, key, max(after or 0, now.start_seq), reading.EVENTS_AT_ONCE)
        return now, [row for row in rows if now.end_seq is None or row.seq <= now.end_seq]

    while True:
        now, rows = await store.database.read(read)
        for after, row in rows:
            yield to_event(store.codec, key, after, row)
        if not rows:
            if now is None or run_rows.has_ended(now):
                return
            await asyncio.sleep(0.05)
