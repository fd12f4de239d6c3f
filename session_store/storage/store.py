"""Every operation on sessions, using our tables alone."""

import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from google.adk.events.event import Event

from session_store.database.base import Database
from session_store.database.large import aside
from session_store.database.locks import Locks
from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.events.state import StateChanges, only_changes_state
from session_store.pacing import Pace
from session_store.progress import Progress
from session_store.storage import (
    appending,
    key_list,
    loading,
    quick_append,
    quick_create,
    reading,
    schema,
    session_runs,
    tables,
    writing,
)
from session_store.storage.cache import NOTHING_CACHED, Cached, RowCache
from session_store.storage.keys import Owner, SessionKey, matching, names_a_user, where
from session_store.storage.loading import Selection
from session_store.storage.phases import read_phase, require_settled
from session_store.storage.records import Appended, Revision, SessionHead, StoredSession, Unmarked
from session_store.storage.runs import Lease
from session_store.storage.whole import ReadOptions, SharedState, WholeSession

T = TypeVar("T")

# So few that a batch of deletes holds its locks only briefly.
DELETES_AT_ONCE = 20


class Store:
    """While an upgrade or a rollback is unfinished, each operation raises `UnfinishedUpgradeError`."""

    def __init__(
        self, database: Database, codec: Codec, *, create_tables: bool, quiet_period: float | None, cache_bytes: int
    ) -> None:
        self.database = database
        self.codec = codec
        self._cache = RowCache(cache_bytes)
        self._create_tables = create_tables
        self._quiet_period = quiet_period
        self.guards_replies = quiet_period is not None
        self._ready = self._is_extended = False
        self._starting = Locks()
        database.on_missing_table = functools.partial(key_list.look_for_the_table_again, codec.keys)

    async def prepare(self) -> None:
        """Checks the tables, or creates them, once."""
        if self._ready:
            return
        async with self._starting.held():
            if not self._ready:
                await self._start(await schema.current_revision(self.database))
                if self.needs_extension and self._create_tables:
                    await schema.upgrade_to_head(self.database)
                await self.database.look_for_shards()
                key_list.look_for_the_table_again(self.codec.keys)
                await self.database.read(lambda tx: key_list.read(tx, self.codec.keys))
                self._ready = True

    async def _start(self, revision: str | None) -> None:
        if self._create_tables and await schema.is_unfinished_setup(self.database, revision):
            await schema.upgrade_to_head(self.database)
        else:
            schema.require(self.database, revision, tables.OLDEST_USABLE_REVISION)

    @property
    def is_ready(self) -> bool:
        """From its first use until `close`."""
        return self._ready

    @property
    def needs_extension(self) -> bool:
        return bool(self.codec.keys.first or self.codec.min_attachment_bytes)

    async def prepare_extended(self) -> None:
        """As `prepare`, and also checks or adds the tables of runs, keys and attachments."""
        if self._is_extended:
            return
        await self.prepare()
        if self._create_tables:
            await schema.upgrade_to_head(self.database)
        else:
            schema.require(self.database, await schema.current_revision(self.database), tables.EXTENDED_REVISION)
        self._is_extended = True

    async def close(self) -> None:
        self._ready = self._is_extended = False
        await self.database.close()

    async def read(self, work: Callable[[Transaction], T]) -> T:
        def settled(tx: Transaction) -> T:
            require_settled(read_phase(tx))
            return work(tx)

        return await self.database.read(settled)

    async def write(self, work: Callable[[Transaction], T]) -> T:
        def settled(tx: Transaction) -> T:
            require_settled(read_phase(tx, hold=True))
            return work(tx)

        return await self.database.write(settled)

    async def require_settled(self) -> None:
        await self.read(lambda tx: None)

    async def require_usable(self) -> None:
        """Raises in the phases of an upgrade or a rollback in which no session can be loaded."""
        await self.browse(lambda tx: None)

    async def not_upgraded(self, options: ReadOptions) -> AsyncGenerator[SharedState | WholeSession, None] | None:
        """What ADK's tables hold, if a subclass knows them and the sessions are only there. Needs no `prepare`."""
        return None

    async def browse(self, work: Callable[[Transaction], T], under: Owner | None = None) -> T:
        """A read for a listing, which a subclass may also allow during an upgrade. `under` is whose rows it reads."""
        return await self.read(work)

    async def catch_up(self, under: Owner, pace: Pace, progress: Progress) -> None:
        """During an upgrade, a subclass copies what 1.x has written to all sessions, or to those `under` an app."""

    async def create(self, key: SessionKey, now: float, state: StateChanges) -> StoredSession:
        incarnation = writing.new_incarnation()

        def create(tx: Transaction) -> StoredSession:
            writing.create(tx, self.codec, key, incarnation, now, state)
            created = loading.load(tx, self.codec, key, Selection())
            assert created is not None
            return created

        quick = await quick_create.try_create(self.database, self.codec, key, incarnation, now, state)
        return quick or await self.write(create)

    async def load(self, key: SessionKey, selection: Selection) -> StoredSession | None:
        cached = self._cache.get(key) if selection == Selection() else NOTHING_CACHED
        while True:
            rows = await self.database.query(*loading.load_query(key, selection, cached.last_known))
            to_decrypt = loading.bytes_to_decrypt(self.codec, rows)
            phase, session = await aside(to_decrypt, functools.partial(loading.parse_load, self.codec, key, rows))
            require_settled(phase)
            if session and reading.attachments_needed(session.events):
                session = await self._load_with_attachments(key, selection, cached)
            if session is None:
                self._cache.forget(key)
            if session is None or selection != Selection():
                return session
            if whole := self._cache.complete(self.codec, cached, session):
                return whole
            cached = NOTHING_CACHED

    async def _load_with_attachments(
        self, key: SessionKey, selection: Selection, cached: Cached
    ) -> StoredSession | None:
        """Reads the events again, so that they and their attachments are of one snapshot."""
        return await self.read(
            lambda tx: loading.load(tx, self.codec, key, selection, cached.last_known, cached.attachments)
        )

    async def list(self, app_name: str, user_id: str | None) -> Sequence[StoredSession]:
        return await self.read(lambda tx: reading.list_sessions(tx, self.codec, app_name, user_id))

    async def user_state(self, app_name: str, user_id: str) -> dict[str, Any]:
        return await self.read(lambda tx: reading.user_state(tx, self.codec, app_name, user_id))

    async def append(
        self, key: SessionKey, seen: Revision | Unmarked, events: Sequence[NewEvent], lease: Lease | None = None
    ) -> Appended:
        """With a `lease`, nothing is stored unless it is still held."""
        database, codec = self.database, self.codec
        if database.writes_in_one_statement and isinstance(seen, Revision):
            reached = await quick_append.try_append(database, codec, key, seen, events, lease, self.guards_replies)
            if reached:
                return Appended(reached, list(range(len(events))), list(range(len(events))))

        def append(tx: Transaction) -> Appended:
            require_settled(read_phase(tx, hold=True))
            return appending.append(tx, codec, key, seen, events, self._quiet_period, lease)

        return await database.share_commit(append)

    async def state_writes_after(self, key: SessionKey, seen: Revision) -> tuple[Revision, Sequence[Event]]:
        """The events after `seen` that only change state, up to the first that does more. And the revision there."""

        def read(tx: Transaction) -> tuple[Revision, Sequence[Event]]:
            rows = [each.row for each in reading.event_page(tx, self.codec, key, seen.seq, reading.EVENTS_AT_ONCE)]
            events = list(itertools.takewhile(only_changes_state, map(self.codec.to_event, rows)))
            head = tx.first(reading.THIS_HEAD, key.where)
            if head and head.incarnation == seen.incarnation:  # They are from 0.1.0, which keeps no checksum.
                return seen._replace(seq=seen.seq + len(events)), events
            return seen.after(self.codec, rows[: len(events)]), events

        return await self.browse(read)

    async def delete(self, *keys: SessionKey) -> None:
        await self._delete_rows(keys)
        for key in keys:
            self._cache.forget(key)

    async def _delete_rows(self, keys: Sequence[SessionKey]) -> None:
        def delete(tx: Transaction) -> None:
            for key in keys:
                writing.delete(tx, key)

        await self.write(delete)

    async def delete_unchanged(self, heads: Sequence[SessionHead]) -> Sequence[SessionHead]:
        """Deletes the sessions that are still at the given revision and have no unfinished run, and returns them."""

        def delete(tx: Transaction) -> Sequence[SessionHead]:
            deleted = []
            for head in heads:
                locked = writing.lock_head(tx, head.key)
                if locked and locked.revision == head.revision and not session_runs.unfinished(tx, head):
                    writing.delete(tx, head.key)
                    deleted.append(head)
            return deleted

        return await self.write(delete)

    async def apps_with_users(self) -> Sequence[str]:
        """Every app in which some user has a session, state or a run."""
        return await self.read(
            lambda tx: sorted({app for t in session_runs.tables_with_users(tx) for app in reading.app_names(tx, t)})
        )

    async def erase(self, under: Owner) -> int:
        """Deletes the sessions and the state of an app, or of one user in it. Returns the number of sessions."""
        erased = await self._erase_sessions(under)
        erased += await self._erase_the_rest(under)
        self._cache.forget(under)
        return erased

    async def _erase_sessions(self, under: Owner) -> int:
        columns, erased = reading.SESSION_KEY, 0
        select = sa.select(*columns).where(matching(*columns[: len(under)]))
        scan = KeyScan(select, columns, self.database.dialect.name, few_rows=names_a_user(under))
        async for page in self.database.pages(scan, DELETES_AT_ONCE, where(under)):
            await self._delete_rows([SessionKey(row.app_name, row.user_id, row.id) for row in page])
            erased += len(page)
        return erased

    async def _erase_the_rest(self, under: Owner) -> int:
        """Returns how many more sessions went with it."""
        await self.write(lambda tx: writing.delete_the_rest(tx, under))
        return 0
