"""Walks through the sessions and the owners of shared state, a batch at a time."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import KeyScan
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import as_session_key, owner_of
from session_store.legacy.steps.reports import Progress
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import reading, tables
from session_store.storage.keys import Owner, SessionKey, matching, names_a_user, where
from session_store.storage.state import STATE_TABLES

T = TypeVar("T")
SESSIONS_AT_ONCE = 64
OWNERS_AT_ONCE = 64
_OUR_KEY = as_session_key(reading.SESSION_KEY)


async def old_sessions(
    database: Database, context: UpgradeContext, under: Owner = ()
) -> AsyncIterator[list[SessionKey]]:
    """The sessions in ADK's tables: all, or those `under` an app or a user."""
    async for page in database.pages(context.old.scans[len(under)], SESSIONS_AT_ONCE, where(under)):
        yield [SessionKey.of(row) for row in page]


@functools.cache
def _link_scan(depth: int, dialect: str, few_rows: bool) -> KeyScan:
    under = [matching(*ledger.LINK_KEY[:depth])] if depth else []
    return KeyScan(sa.select(*ledger.LINK_KEY).where(*under), ledger.LINK_KEY, dialect, few_rows=few_rows)


async def vanished_sessions(
    database: Database, context: UpgradeContext, under: Owner = ()
) -> AsyncIterator[list[SessionKey]]:
    """The sessions that were copied, and that ADK's tables no longer have."""
    scan = _link_scan(len(under), context.layout.dialect.name, few_rows=names_a_user(under))
    async for page in database.pages(scan, SESSIONS_AT_ONCE, where(under)):
        keys = [SessionKey.of(row) for row in page]
        present = await database.read(functools.partial(context.old.read_sessions, keys=keys, lock=False))
        if gone := [key for key in keys if key not in present]:
            yield gone


async def each_batch(
    context: UpgradeContext,
    batches: AsyncIterator[list[SessionKey]],
    work: Callable[[list[SessionKey]], Coroutine[Any, Any, None]],
    progress: Progress | None,
) -> None:
    """Runs `work` on each batch, on as many at once as suits the database."""
    running: deque[tuple[asyncio.Task[None], int]] = deque()

    async def wait_until_fewer_than(count: int) -> None:
        while len(running) >= count:
            await running[0][0]
            _, sessions = running.popleft()
            if progress:
                progress.advance(sessions)

    try:
        async for keys in batches:
            running.append((asyncio.create_task(work(keys)), len(keys)))
            await wait_until_fewer_than(context.layout.dialect.batches_at_once)
        await wait_until_fewer_than(1)
    finally:
        for task, _ in running:
            task.cancel()
        await asyncio.gather(*(task for task, _ in running), return_exceptions=True)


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
    ours = [KeyScan(sa.select(*columns).distinct(), columns, dialect.name) for columns in sources]
    for scan in (old.scan, *ours):
        async for page in database.pages(scan, at_once):
            yield [owner_of(row, old.owner_names) for row in page]
