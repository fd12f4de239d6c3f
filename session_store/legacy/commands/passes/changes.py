"""Finds the sessions, users and apps whose rows have changed, so that only those are verified once the fence is up.

Each of them is hashed to one of a fixed number of buckets, so memory does not grow with the tables. A scan adds up a
fingerprint of every row in each bucket. If a sum differs from the last scan's, all in that bucket count as changed.
"""

import array
import asyncio
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import KeyScan
from session_store.events.state import Scope
from session_store.legacy.adk_tables.layouts import SESSION_KEY
from session_store.legacy.commands.passes.batches import OwnersByScope, shared_owners
from session_store.legacy.commands.passes.workers import Worker, WorkerTask
from session_store.legacy.sync.ledger import LINK_KEY, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions import reading
from session_store.storage.sessions.state import STATE_TABLES

_BUCKETS = 2**18
_LOW_BITS = 2**63 - 1
_ROWS_AT_ONCE = 2000


@functools.lru_cache(maxsize=1024)
def bucket_of(owner: Owner) -> int:
    """Unlike `hash`, this gives the same number in every process."""
    return zlib.crc32(ascii(tuple(owner)).encode()) % _BUCKETS


class _ScannedTable(NamedTuple):
    table: sa.Table
    owner_columns: list[Any]
    joined: Any = None


class ChangeDetector:
    def __init__(self, database: Database, context: UpgradeContext, workers: Sequence[Worker] = ()) -> None:
        self._database = database
        self._context = context
        # One worker scans our tables. It must always be the same one, because the sums use `hash`.
        self._worker = next((worker for worker in workers if worker.has_started), None)
        self._sums: dict[str, Sequence[int]] = {}
        self._mark: object = None

    async def scan(self) -> set[int]:
        """The buckets that have changed since the last scan, in ADK's tables or in ours."""
        before = self._mark
        self._mark = await self._database.connected(self._context.layout.dialect.write_mark, Mode.STATEMENT)
        if self._mark == before:
            return set()
        if self._worker is None:
            return await self._scan("old", self._old_sources()) | await self.scan_ours()
        ours = asyncio.ensure_future(self._worker.run(self._context, WorkerTask("scan")))
        try:
            return await self._scan("old", self._old_sources()) | set(await ours)
        finally:
            ours.cancel()
            await asyncio.gather(ours, return_exceptions=True)

    async def scan_ours(self) -> set[int]:
        return await self._scan("ours", self._our_sources())

    async def _scan(self, side: str, sources: Iterator[_ScannedTable]) -> set[int]:
        dialect, sums = self._context.layout.dialect, array.array("q", [0]) * _BUCKETS
        for number, (table, owner_columns, joined) in enumerate(sources):
            owner = [column.label(name) for column, name in zip(owner_columns, SESSION_KEY, strict=False)]
            scan = dialect.fingerprints(table if joined is None else joined, table, owner)
            async for page in self._database.pages(scan, dialect.fingerprints_at_once):
                for row in page:
                    bucket = bucket_of(row[: len(owner)])
                    sums[bucket] = (sums[bucket] + hash((number, row))) & _LOW_BITS
        before, self._sums[side] = self._sums.get(side, ()), sums
        if before == sums:
            return set()
        return {bucket for bucket, (one, other) in enumerate(zip(before, sums, strict=False)) if one != other}

    def _old_sources(self) -> Iterator[_ScannedTable]:
        old = self._context.old
        yield _ScannedTable(old.sessions, old.session_key)
        if old.layout.dialect.case_insensitive_keys:  # An event may spell its session's key in another way.
            yield _ScannedTable(old.events, old.session_key, old.sessions.join(old.events, old.event_is_of_session))
        else:
            yield _ScannedTable(old.events, old.event_owner)
        for state in old.shared.values():
            yield _ScannedTable(state.table, list(state.table.primary_key))

    def _our_sources(self) -> Iterator[_ScannedTable]:
        yield _ScannedTable(tables.sessions, reading.SESSION_KEY)
        for table in (tables.events, tables.legacy_sessions, tables.legacy_mirrors):
            yield _ScannedTable(table, [table.c[name] for name in SESSION_KEY])
        for ours in STATE_TABLES.values():
            yield _ScannedTable(ours.table, list(ours.owner_columns))

    async def owners_in(self, buckets: set[int], other_spellings: dict[Owner, Owner]) -> OwnersByScope:
        """A user also counts if the row of state that they share with one of `other_spellings` is in a bucket."""
        if not buckets:
            return {Scope.SESSION: []}
        database, context, sessions = self._database, self._context, set()
        links = KeyScan(sa.select(*LINK_KEY), LINK_KEY, database.dialect.name)
        for scan in (context.old.scans[0], links):
            async for page in database.pages(scan, _ROWS_AT_ONCE):
                sessions |= {key for key in map(SessionKey.of, page) if bucket_of(key) in buckets}
        owners: OwnersByScope = {Scope.SESSION: sorted(sessions)}
        for scope, table in context.old.shared.items():
            found = set(map(table.owner_of_session, sessions))
            async for batch in shared_owners(database, context, scope, _ROWS_AT_ONCE):
                found |= {o for o in batch if {bucket_of(o), bucket_of(other_spellings.get(o, o))} & buckets}
            owners[scope] = sorted(found)
        return owners
