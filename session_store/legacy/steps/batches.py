"""Walks through the sessions and the owners of shared state, a batch at a time."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import KeyScan
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import as_session_key, owner_of
from session_store.legacy.steps import survey
from session_store.legacy.steps.reports import Progress
from session_store.legacy.steps.workers import Worker
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, names_a_user, where
from session_store.storage.sessions import reading
from session_store.storage.sessions.state import STATE_TABLES

T = TypeVar("T")
SESSIONS_AT_ONCE = 64
OWNERS_AT_ONCE = 256
_EVENTS_IN_A_BATCH = 1500
_FEWEST_SESSIONS, _MOST_SESSIONS = 16, 256
_OUR_KEY = as_session_key(reading.SESSION_KEY)


class Crew(NamedTuple):
    """How a pass over all sessions is shared out."""

    workers: Sequence[Worker] = ()
    sessions_at_once: int = SESSIONS_AT_ONCE


ALONE = Crew()


async def old_sessions(
    database: Database, context: UpgradeContext, under: Owner = (), at_once: int = SESSIONS_AT_ONCE
) -> AsyncIterator[list[SessionKey]]:
    """The sessions in ADK's tables: all, or those `under` an app or a user."""
    async for page in database.pages(context.old.scans[len(under)], at_once, where(under)):
        yield [SessionKey.of(row) for row in page]


@functools.cache
def _link_scan(depth: int, dialect: str, few_rows: bool) -> KeyScan:
    under = [matching(*ledger.LINK_KEY[:depth])] if depth else []
    return KeyScan(sa.select(*ledger.LINK_KEY).where(*under), ledger.LINK_KEY, dialect, few_rows=few_rows)


async def vanished_sessions(
    database: Database, context: UpgradeContext, under: Owner = (), at_once: int = SESSIONS_AT_ONCE
) -> AsyncIterator[list[SessionKey]]:
    """The sessions that were copied, and that ADK's tables no longer have."""
    scan = _link_scan(len(under), context.layout.dialect.name, few_rows=names_a_user(under))
    async for page in database.pages(scan, at_once, where(under)):
        keys = [SessionKey.of(row) for row in page]
        present = await database.read(functools.partial(context.old.read_sessions, keys=keys, lock=False))
        if gone := [key for key in keys if key not in present]:
            yield gone


async def each_batch(
    context: UpgradeContext,
    batches: AsyncIterator[list[T]],
    work: Callable[[list[T], Worker | None], Awaitable[None]],
    progress: Progress | None,
    workers: Sequence[Worker] = (),
) -> None:
    """Runs `work` on each batch: in each worker, and with None here, on as many at once as suits the database."""
    turn = asyncio.Lock()
    starting: set[asyncio.Task[Any] | None] = set()

    async def take_batches(worker: Worker | None) -> None:
        if worker and not await worker.is_usable():
            return
        starting.discard(asyncio.current_task())
        while True:
            async with turn:
                keys = await anext(batches, None)
            if keys is None:
                return
            await work(keys, worker)
            if progress:
                progress.advance(len(keys))

    here = [None] * context.layout.dialect.batches_at_once
    tasks = [asyncio.create_task(take_batches(worker)) for worker in (*workers, *here)]
    starting.update(tasks[: len(workers)])
    try:
        running = set(tasks)
        while running - starting:  # A worker that is still starting at the end is not waited for.
            ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def sessions_at_once(database: Database, context: UpgradeContext) -> int:
    """Short sessions go in larger batches, which saves round trips. Long ones in smaller, for even shares."""
    sessions, events = [await survey.count(database, table) for table in (context.old.sessions, context.old.events)]
    return min(max(_EVENTS_IN_A_BATCH * sessions // max(events, 1), _FEWEST_SESSIONS), _MOST_SESSIONS)


async def our_sessions(database: Database) -> AsyncIterator[list[SessionKey]]:
    scan = KeyScan(sa.select(*_OUR_KEY), _OUR_KEY, database.dialect.name)
    async for page in database.pages(scan, SESSIONS_AT_ONCE):
        yield [SessionKey.of(row) for row in page]


async def in_chunks(items: Sequence[T]) -> AsyncIterator[list[T]]:
    for first in range(0, len(items), SESSIONS_AT_ONCE):
        yield list(items[first : first + SESSIONS_AT_ONCE])


async def shared_owners(
    database: Database, context: UpgradeContext, scope: Scope, at_once: int = OWNERS_AT_ONCE
) -> AsyncIterator[list[Owner]]:
    """Every app or user that either side knows. One may come more than once."""
    dialect, old = context.layout.dialect, context.old.shared[scope]
    sources = [STATE_TABLES[scope].owner_columns]
    if dialect.case_blind_keys:
        # Users whose names differ only by case have sessions of their own, but one row of state.
        sources.append([tables.sessions.c[name] for name in old.owner_names])
    async for page in database.pages(old.scan, at_once):
        yield [owner_of(row, old.owner_names) for row in page]
    for columns in sources:
        async for page in database.pages(KeyScan(sa.select(*columns).distinct(), columns, dialect.name), at_once):
            owners = [owner_of(row, old.owner_names) for row in page]
            if not dialect.case_blind_keys:
                seen = await database.read(functools.partial(old.with_a_row, owners=owners))
                owners = [owner for owner in owners if owner not in seen]
            if owners:
                yield owners
