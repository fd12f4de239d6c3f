"""Lists sessions, users and apps in batches, and shares the batches out between this process and its workers."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import KeyScan
from session_store.database.pacing import Pace
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import as_session_key, owner_of
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.passes.workers import BatchResult, Worker, WorkerTask
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, names_a_user, where
from session_store.storage.sessions import reading
from session_store.storage.sessions.state import STATE_TABLES
from session_store.telemetry.progress import Progress

T = TypeVar("T")
# Sessions, apps and users, by the scope of their state.
OwnersByScope = dict[Scope, list[Any]]
SESSIONS_AT_ONCE = 64
OWNERS_AT_ONCE = 256
_EVENTS_IN_A_BATCH = 1500
_FEWEST_SESSIONS, _MOST_SESSIONS = 16, 256
_OUR_KEY = as_session_key(reading.SESSION_KEY)


class Batching(NamedTuple):
    """Who works on the batches of a pass, how large they are, and how fast it may go."""

    workers: Sequence[Worker] = ()
    sessions_at_once: int = SESSIONS_AT_ONCE
    pace: Pace = Pace()


class BatchedPass:
    """The base of the copy and the verification. A subclass says what is done with one batch."""

    def __init__(self, database: Database, context: UpgradeContext, batching: Batching | None = None) -> None:
        self.database = database
        self.context = context
        self.batching = batching or Batching()

    def _task(self, scope: Scope, keys: list[Any]) -> WorkerTask:
        raise NotImplementedError

    async def run_batch(self, task: WorkerTask) -> BatchResult:
        """Runs in this process or in a worker."""
        raise NotImplementedError

    async def _collect(self, result: BatchResult) -> None:
        """Always runs in the command's own process."""
        raise NotImplementedError

    async def only(self, owners: OwnersByScope, progress: Progress) -> None:
        for scope, keys in owners.items():
            await self._run(scope, in_chunks(keys), progress if scope is Scope.SESSION else None)

    async def _all_shared_state(self) -> None:
        for scope in self.context.old.shared:
            await self._run(scope, shared_owners(self.database, self.context, scope))

    async def _run(self, scope: Scope, batches: AsyncIterator[list[Any]], progress: Progress | None = None) -> None:
        """One asyncio task for each worker, and one or two for this process, take batches until none is left."""
        one_at_a_time, workers = asyncio.Lock(), self.batching.workers
        starting: set[asyncio.Task[Any] | None] = set()

        async def take_batches(worker: Worker | None) -> None:
            if worker and not await worker.is_usable():
                return
            starting.discard(asyncio.current_task())
            while True:
                async with one_at_a_time:
                    keys = await anext(batches, None)
                if keys is None:
                    return
                task = self._task(scope, keys)
                await self._collect(await (worker.run(self.context, task) if worker else self.run_batch(task)))
                if progress:
                    progress.advance(len(keys))

        here = [None] * self.context.layout.dialect.batches_at_once
        takers = [asyncio.create_task(take_batches(worker)) for worker in (*workers, *here)]
        starting.update(takers[: len(workers)])
        try:
            running = set(takers)
            while running - starting:  # A worker that is still starting at the end is not waited for.
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for taker in ended:
                    taker.result()
        finally:
            for taker in takers:
                taker.cancel()
            await asyncio.gather(*takers, return_exceptions=True)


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


async def sessions_at_once(database: Database, context: UpgradeContext) -> int:
    """Short sessions go in larger batches, to save round trips. Long ones go in smaller, to spread the work."""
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
    """Every app or user that has state in ADK's tables or in ours. Some may be listed twice."""
    dialect, old = context.layout.dialect, context.old.shared[scope]
    sources = [STATE_TABLES[scope].owner_columns]
    if dialect.case_insensitive_keys:
        # `Alice` may use the row of state of `alice`, and then only her sessions show that she exists.
        sources.append([tables.sessions.c[name] for name in old.owner_names])
    async for page in database.pages(old.scan, at_once):
        yield [owner_of(row, old.owner_names) for row in page]
    for columns in sources:
        async for page in database.pages(KeyScan(sa.select(*columns).distinct(), columns, dialect.name), at_once):
            owners = [owner_of(row, old.owner_names) for row in page]
            if not dialect.case_insensitive_keys:
                seen = await database.read(functools.partial(old.with_a_row, owners=owners))
                owners = [owner for owner in owners if owner not in seen]
            if owners:
                yield owners
