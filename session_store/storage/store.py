"""Every operation on sessions, using our tables alone."""

import functools
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from google.adk.events.event import Event

from session_store.database.base import Database
from session_store.database.lookups import KeyScan
from session_store.database.pacing import Pace
from session_store.database.tasks.large import aside
from session_store.database.tasks.locks import Locks
from session_store.database.transaction import Transaction
from session_store.errors import StoreError
from session_store.events.codec import Codec, NewEvent
from session_store.events.state import StateChanges, only_changes_state
from session_store.storage import key_list, row_security
from session_store.storage.faults import Fault
from session_store.storage.owners import Owner, SessionKey, matching, names_a_user, where
from session_store.storage.phases import Phase, UnfinishedUpgradeError, read_phase, require_settled
from session_store.storage.runs.run_rows import Lease
from session_store.storage.schema import revisions
from session_store.storage.sessions import appending, loading, owned_rows, reading, writing
from session_store.storage.sessions.cache import AttachmentCache
from session_store.storage.sessions.deleting import Eraser, not_deleted
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.records import Appended, SessionHead, SessionVersion, StoredSession, Unmarked
from session_store.storage.sessions.state import Delta, write_state
from session_store.storage.shortcuts import guarded_append, quick_append
from session_store.storage.whole import ReadOptions, SharedState, WholeSession

if TYPE_CHECKING:
    from session_store.telemetry.progress import Progress

P = ParamSpec("P")
T = TypeVar("T")

# Sessions are deleted in batches this small, so that each transaction holds its locks only briefly.
DELETES_AT_ONCE = 20
# An erasure starts over if something was written meanwhile.
_ERASURE_ROUNDS = 3


class BridgeIsOff(Exception):
    """The bridge was turned off since the last operation. Nothing was done."""


def _or_on_the_bridge(
    operation: Callable[Concatenate["Store", P], Awaitable[T]],
) -> Callable[Concatenate["Store", P], Coroutine[Any, Any, T]]:
    """While ADK 1.x shares the sessions, the bridge's method of the same name takes this one's place.

    Each call goes the way that worked last time, and switches if the phase has changed. So a running service follows
    `finish` and `rollback` without a restart, and pays nothing once the upgrade is over.
    """

    async def either(store: "Store", /, *arguments: P.args, **options: P.kwargs) -> T:
        while True:
            try:
                if not store._is_bridged:
                    return await operation(store, *arguments, **options)
                return cast(T, await getattr(store._bridge, operation.__name__)(*arguments, **options))
            except BridgeIsOff:
                store._is_bridged = False
            except UnfinishedUpgradeError as unfinished:
                if unfinished.phase is not Phase.LIVE or store._bridge is None:
                    raise
                store._is_bridged = True

    return either


class Store:
    """Knows only our tables. While an upgrade or a rollback is unfinished, it raises `UnfinishedUpgradeError`."""

    # Set by the subclass in `legacy`.
    _bridge: object | None = None
    _is_bridged = False

    def __init__(
        self, database: Database, codec: Codec, *, create_tables: bool, quiet_period: float | None, cache_bytes: int
    ) -> None:
        self.database = database
        self.codec = codec
        self._cache = AttachmentCache(cache_bytes)
        self._create_tables = create_tables
        self.quiet_period = quiet_period
        self.guards_replies = quiet_period is not None
        # From its first use until `close`.
        self.is_ready = False
        self._starting = Locks()

    async def prepare(self) -> None:
        """Once: checks the tables, and creates or migrates them if it may."""
        if self.is_ready:
            return
        async with self._starting.held():
            if not self.is_ready:
                await self._start()
                await self.database.look_for_shards()
                await self.database.read(lambda tx: key_list.read(tx, self.codec.keyring))
                self.is_ready = True

    async def _start(self) -> None:
        await (revisions.upgrade_to_head if self._create_tables else revisions.require_current)(self.database)

    async def close(self) -> None:
        self.is_ready = False
        await self.database.close()

    async def read(self, work: Callable[[Transaction], T]) -> T:
        def settled(tx: Transaction) -> T:
            require_settled(read_phase(tx))
            return work(tx)

        return await self.database.read(settled)

    async def write(self, work: Callable[[Transaction], T]) -> T:
        return await self.write_in_phase(lambda tx, phase: work(tx))

    async def write_in_phase(self, work: Callable[[Transaction, str | None], T]) -> T:
        def settled(tx: Transaction) -> T:
            require_settled(phase := read_phase(tx, hold=True))
            return work(tx, phase)

        return await self.database.write(settled)

    async def require_settled(self) -> None:
        await self.read(lambda tx: None)

    async def require_usable(self) -> None:
        """Raises in the phases of an upgrade or a rollback in which no session can be loaded."""
        await self.browse(lambda tx: None)

    async def not_upgraded(self, options: ReadOptions) -> AsyncGenerator[SharedState | WholeSession, None] | None:
        """The contents of ADK's tables if the database has not been upgraded, or else None. Needs no `prepare`."""
        return None

    async def faults_of_the_upgrade(self) -> Sequence[Fault]:
        """What is wrong with ADK's own tables, or with the move from them. Needs no `prepare`, and only reads."""
        return []

    @_or_on_the_bridge
    async def browse(self, work: Callable[[Transaction], T], under: Owner | None = None) -> T:
        """As `read`, but it also works while the bridge is on. `under` is whose rows it reads."""
        return await self.read(work)

    @_or_on_the_bridge
    async def catch_up(self, under: Owner, pace: Pace, progress: "Progress") -> None:
        """While the bridge is on, copies what 1.x has written to all sessions, or to those `under` an app."""
        await self.require_settled()

    @_or_on_the_bridge
    async def create(self, key: SessionKey, first: SessionVersion, now: float, state: StateChanges) -> StoredSession:
        def create(tx: Transaction, phase: str | None) -> StoredSession:
            writing.create(tx, self.codec, key, first, now, state, phase)
            created = loading.load(tx, self.codec, key, Selection())
            assert created is not None
            return created

        database = self.database
        if database.writes_in_one_statement and (
            quickly := await quick_append.try_create(database, self.codec, key, first, now, state)
        ):
            return quickly
        created = await self.write_in_phase(create)
        await self._wait_for_shared_state(key, [state])
        return created

    @_or_on_the_bridge
    async def load(self, key: SessionKey, selection: Selection) -> StoredSession | None:
        rows = await self.database.query(*loading.load_query(key, selection))
        to_decrypt = loading.bytes_to_decrypt(self.codec, rows)
        phase, session = await aside(to_decrypt, functools.partial(loading.parse_load, self.codec, key, rows))
        require_settled(phase)
        cached = self._cache.get(key)
        if session and (needed := reading.attachments_needed(session.events)):
            if all(sizes.keys() <= cached.keys() for sizes in needed.values()):
                reading.attach(session.events, needed, cached)
            else:  # The events are read again, so that they and their attachments are of one snapshot.
                session = await self.read(lambda tx: loading.load(tx, self.codec, key, selection, cached))
            events = session.events if session else ()
            self._cache.put(key, {digest: data for _, row in events for digest, data in row.attachments.items()})
        return session

    @_or_on_the_bridge
    async def list(self, app_name: str, user_id: str | None) -> Sequence[StoredSession]:
        return await self.read(lambda tx: reading.list_sessions(tx, self.codec, app_name, user_id))

    @_or_on_the_bridge
    async def user_state(self, app_name: str, user_id: str) -> dict[str, Any]:
        return await self.read(lambda tx: reading.user_state(tx, self.codec, app_name, user_id))

    @_or_on_the_bridge
    async def append(
        self, key: SessionKey, seen: SessionVersion | Unmarked, events: Sequence[NewEvent], lease: Lease | None = None
    ) -> Appended:
        """With a `lease`, nothing is stored unless it is still held."""
        database, codec = self.database, self.codec
        if database.writes_in_one_statement and isinstance(seen, SessionVersion):
            reached = await quick_append.try_append(database, codec, key, seen, events, lease)
            if reached:
                return Appended(reached, places := list(range(len(events))), places)

        def append(tx: Transaction) -> Appended:
            if reached := guarded_append.try_append(tx, codec, key, seen, events, lease):
                return Appended(reached, [0], [0])
            require_settled(read_phase(tx, hold=True))
            return appending.append(tx, codec, key, seen, events, self.quiet_period, lease)

        appended = await database.share_commit(append)
        await self._wait_for_shared_state(key, [event.state for event in events])
        return appended

    async def _wait_for_shared_state(self, key: SessionKey, changes: Sequence[StateChanges]) -> None:
        if self.database.is_sharded:
            shared = [{scope: each[scope] for scope in each if scope.prefix} for each in changes]
            if deltas := [Delta(0, 0.0, each) for each in shared if each]:
                await self.database.wait_until_visible(lambda tx: write_state(tx, self.codec, key, deltas))

    async def state_writes_after(self, key: SessionKey, seen: SessionVersion) -> tuple[SessionVersion, Sequence[Event]]:
        """The version that the state-only events right after `seen` lead to, and those events."""

        def read(tx: Transaction) -> tuple[SessionVersion, Sequence[Event]]:
            rows = [each.row for each in reading.event_page(tx, self.codec, key, seen.seq, reading.EVENTS_AT_ONCE)]
            events = list(itertools.takewhile(only_changes_state, map(self.codec.to_event, rows)))
            return seen.after(self.codec, rows[: len(events)]), events

        return await self.browse(read)

    async def delete(self, *keys: SessionKey) -> None:
        await self._erasing(lambda eraser: eraser.delete(keys))
        for key in keys:
            self._cache.forget(key)

    async def delete_unchanged(self, heads: Sequence[SessionHead], with_files: bool) -> Sequence[SessionHead]:
        """Deletes the sessions that are still at the given version and have no unfinished run, and returns them.

        With `with_files`, the same transaction gives each a row in `store_files_to_delete`.
        """
        return await self._erasing(lambda eraser: eraser.delete_unchanged(heads, with_files))

    async def forget_files(self, origins: Mapping[SessionKey, int]) -> None:
        """Removes those rows again. One that was written meanwhile, for a later session with the same id, stays."""
        await self._erasing(lambda eraser: eraser.forget_files(origins))

    async def apps_with_users(self) -> Sequence[str]:
        """Every app in which some user has anything."""
        return await self._erasing(
            lambda eraser: sorted({app for t in eraser.tables_with_users() for app in reading.app_names(eraser.tx, t)})
        )

    async def require_every_row(self, *, has_option: bool = True) -> None:
        """Raises if row-level security may hide some of our rows from this role. It only reads."""
        schema, among = self.database.schema, row_security.WITH_DATA
        await self.database.read(lambda tx: row_security.require_every_row(tx, schema, among, has_option=has_option))

    async def require_every_row_to_delete(self) -> None:
        """The same for the tables that a deletion reaches, which may include ADK's."""
        schema = self.database.schema
        await self._erasing(lambda e: row_security.require_every_row(e.tx, schema, e.all_tables(), has_option=True))

    async def erase(self, under: Owner) -> int:
        """Deletes all that an app has, or one user in it, and checks that nothing is left.

        Returns the number of sessions. One of which only some rows were left counts too.
        """
        erased = 0
        for _ in range(_ERASURE_ROUNDS):
            erased += await self._erase_sessions(under)
            erased += await self._erasing(lambda eraser: eraser.delete_the_rest(under))
            self._cache.forget(under)
            if not (left := await self._erasing(lambda eraser: eraser.tables_with_rows(under))):
                return erased
        raise StoreError(f"The erasure in the app {under[0]!r} is not complete. {not_deleted(left)}")

    async def _erasing(self, work: Callable[[Eraser], T]) -> T:
        return await self.write(lambda tx: work(Eraser(tx)))

    async def _erase_sessions(self, under: Owner) -> int:
        erased = 0
        for table in await self._erasing(lambda eraser: eraser.tables_with_sessions()):
            columns = owned_rows.key_columns(table)
            select = owned_rows.keys_in(table).where(matching(*columns[: len(under)]))
            scan = KeyScan(select, columns, self.database.dialect.name, few_rows=names_a_user(under))
            async for page in self.database.pages(scan, DELETES_AT_ONCE, where(under)):
                await self.delete(*map(SessionKey._make, page))
                erased += len(page)
        return erased
