"""The service's operations, on our tables alone. Each raises `Unsettled` while ADK's tables have a say."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from session_store.pauses import signals_of
from session_store.storage import reading, schema, writing
from session_store.storage.cache import RowCache
from session_store.storage.database import Database
from session_store.storage.locks import Locks
from session_store.storage.reading import Selection
from session_store.storage.records import (
    Appended,
    NewEvent,
    Revision,
    SessionKey,
    StateChanges,
    StoredSession,
    Unmarked,
)
from session_store.storage.transaction import Transaction

T = TypeVar("T")


class Store:
    def __init__(
        self, database: Database, *, create_tables: bool, quiet_period: float | None, cache_bytes: int
    ) -> None:
        self._cache = RowCache(cache_bytes)
        self.database = database
        self._create_tables = create_tables
        self._quiet_period = quiet_period
        self._ready = False
        self._starting = Locks()

    async def prepare(self) -> None:
        if self._ready:
            return
        async with self._starting.held():
            if not self._ready:
                await self._start(await schema.current_revision(self.database))
                self._ready = True

    async def _start(self, revision: str | None) -> None:
        if self._create_tables and await schema.is_unfinished_setup(self.database, revision):
            await schema.upgrade_to_head(self.database)
        else:
            schema.require_head(self.database, revision)

    async def close(self) -> None:
        self._ready = False
        await self.database.close()

    async def create(self, key: SessionKey, now: float, state: StateChanges) -> StoredSession:
        incarnation = writing.new_incarnation()

        def create(tx: Transaction) -> StoredSession:
            writing.create(tx, key, incarnation, now, state)
            created = reading.load(tx, key, Selection())
            assert created is not None
            return created

        return await self.write(create)

    async def load(self, key: SessionKey, selection: Selection) -> StoredSession | None:
        cached = self._cache.get(key)
        rows = await self.database.query(*reading.load_query(key, selection, cached.known))
        phase, session = reading.parse_load(key, rows)
        reading.require_settled(phase)
        if session is None:
            self.forget_cached(key)
        return self._cache.complete(cached, session) if session and selection == Selection() else session

    def forget_cached(self, under: tuple[str, ...]) -> None:
        """Only to free the memory: a load never trusts the cache unchecked."""
        self._cache.forget(under)

    async def list(self, app_name: str, user_id: str | None) -> Sequence[StoredSession]:
        return await self.read(lambda tx: reading.list_sessions(tx, app_name, user_id))

    async def user_state(self, app_name: str, user_id: str) -> dict[str, Any]:
        return await self.read(lambda tx: reading.user_state(tx, app_name, user_id))

    async def append(self, key: SessionKey, seen: Revision | Unmarked, events: Sequence[NewEvent]) -> Appended:
        ordinary = len(events) == 1 and signals_of(events[0].row) is None
        if (
            ordinary
            and isinstance(seen, Revision)
            and await self.database.append_in_one_statement(key, seen, events[0])
        ):
            return Appended(Revision(seen.incarnation, seen.seq + 1), [0], [0])
        return await self.write(lambda tx: writing.append(tx, key, seen, events, self._quiet_period))

    async def read(self, work: Callable[[Transaction], T]) -> T:
        def settled(tx: Transaction) -> T:
            reading.require_settled(reading.read_phase(tx))
            return work(tx)

        return await self.database.read(settled)

    async def write(self, work: Callable[[Transaction], T]) -> T:
        def settled(tx: Transaction) -> T:
            reading.require_settled(reading.read_phase(tx, hold=True))
            return work(tx)

        return await self.database.write(settled)
