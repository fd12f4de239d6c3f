"""Finds what has changed on either side since an earlier look, so that only that is verified behind the fence.

A look sums up a fingerprint of every row, whoever wrote it and how. The sums are kept for a fixed number of buckets
of sessions and owners, so memory does not grow with the tables. A bucket that differs is checked whole.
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
from session_store.legacy.steps.batches import shared_owners
from session_store.legacy.steps.workers import Request, Worker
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
    """The same in every process."""
    return zlib.crc32(ascii(tuple(owner)).encode()) % _BUCKETS


class Changed(NamedTuple):
    """The sessions, and the owners of shared state, to look at again."""

    sessions: list[SessionKey]
    owners: dict[Scope, list[Owner]]


class _Source(NamedTuple):
    table: sa.Table
    owner_columns: list[Any]
    joined: Any = None


class Watch:
    def __init__(self, database: Database, context: UpgradeContext, workers: Sequence[Worker] = ()) -> None:
        self._database = database
        self._context = context
        # Python's hashes differ between processes, so the one that takes the first look at a side takes them all.
        self._worker = next((worker for worker in workers if worker.has_started), None)
        self._sums: dict[str, Sequence[int]] = {}
        self._mark: object = None

    async def look(self) -> set[int]:
        """The buckets that differ from the look before."""
        before = self._mark
        self._mark = await self._database.connected(self._context.layout.dialect.write_mark, Mode.STATEMENT)
        if self._mark == before:
            return set()
        if self._worker is None:
            return await self._look("old", self._old_sources()) | await self.look_at_ours()
        ours = asyncio.ensure_future(self._worker.run(self._context, Request("look")))
        try:
            return await self._look("old", self._old_sources()) | set(await ours)
        finally:
            ours.cancel()
            await asyncio.gather(ours, return_exceptions=True)

    async def look_at_ours(self) -> set[int]:
        return await self._look("ours", self._our_sources())

    async def _look(self, side: str, sources: Iterator[_Source]) -> set[int]:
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

    def _old_sources(self) -> Iterator[_Source]:
        old = self._context.old
        yield _Source(old.sessions, old.session_key)
        if old.layout.dialect.case_blind_keys:  # An event may spell its session's key in another way.
            yield _Source(old.events, old.session_key, old.sessions.join(old.events, old.event_is_of_session))
        else:
            yield _Source(old.events, old.event_owner)
        for state in old.shared.values():
            yield _Source(state.table, list(state.table.primary_key))

    def _our_sources(self) -> Iterator[_Source]:
        yield _Source(tables.sessions, reading.SESSION_KEY)
        for table in (tables.events, tables.legacy_sessions, tables.legacy_mirrors):
            yield _Source(table, [table.c[name] for name in SESSION_KEY])
        for ours in STATE_TABLES.values():
            yield _Source(ours.table, list(ours.owner_columns))

    async def members(self, buckets: set[int], sharing: dict[Owner, Owner]) -> Changed:
        """`sharing` maps an owner to another spelling, whose row of state it uses under a case-blind collation."""
        if not buckets:
            return Changed([], {})
        database, context, sessions = self._database, self._context, set()
        links = KeyScan(sa.select(*LINK_KEY), LINK_KEY, database.dialect.name)
        for scan in (context.old.scans[0], links):
            async for page in database.pages(scan, _ROWS_AT_ONCE):
                sessions |= {key for key in map(SessionKey.of, page) if bucket_of(key) in buckets}
        owners = {}
        for scope, table in context.old.shared.items():
            found = set(map(table.owner_of_session, sessions))
            async for batch in shared_owners(database, context, scope, _ROWS_AT_ONCE):
                found |= {each for each in batch if {bucket_of(each), bucket_of(sharing.get(each, each))} & buckets}
            owners[scope] = sorted(found)
        return Changed(sorted(sessions), owners)
