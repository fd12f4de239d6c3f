"""ADK's session service contract. No SQL stands here."""

from collections.abc import Sequence
from typing import Any, Self

from google.adk.events.event import Event
from google.adk.platform import time as adk_time
from google.adk.platform import uuid as adk_uuid
from google.adk.sessions.base_session_service import (
    BaseSessionService,
    GetSessionConfig,
    ListSessionsResponse,
)
from google.adk.sessions.session import Session
from sqlalchemy import URL
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store import adk, codec
from session_store.errors import InvalidInputError
from session_store.flatten import DEFAULT_MAX_DEPTH, DEFAULT_MAX_EVENT_BYTES, Limits, flatten_state
from session_store.handles import to_session
from session_store.legacy.bridge import BridgedStore
from session_store.legacy.erasing import erase
from session_store.storage.cache import DEFAULT_CACHE_BYTES
from session_store.storage.connect import open_database
from session_store.storage.locks import Locks
from session_store.storage.reading import Selection
from session_store.storage.records import NewEvent, Revision, SessionKey, Unmarked, state_changes
from session_store.tracing import traced

DEFAULT_REPLY_QUIET_PERIOD = 60.0


class ColumnSessionService(BaseSessionService):
    """Stores ADK sessions in SQL columns. It takes what `DatabaseSessionService` takes.

    Args:
        db_url: A SQLAlchemy URL. It may leave out the async driver.
        db_engine: The caller's own engine, in place of `db_url`. `close` leaves it open.
        schema: The PostgreSQL schema of the tables.
        create_tables: Whether to set up an empty database on first use.
        max_event_bytes: The largest event, or initial state, as stored.
        max_depth: The deepest nesting of an event or a state, at most 400.
        cache_bytes: Memory for the rows of recently loaded sessions. 0 turns the cache off.
        guard_replies: Whether to refuse a malformed or a repeated reply to an interrupt.
        reply_quiet_period: Seconds without a write to the session, after which a reply may be repeated.
        **engine_kwargs: For `create_async_engine`.
    """

    def __init__(
        self,
        db_url: str | URL | None = None,
        db_engine: AsyncEngine | None = None,
        *,
        schema: str | None = None,
        create_tables: bool = True,
        max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES,
        max_depth: int = DEFAULT_MAX_DEPTH,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        guard_replies: bool = True,
        reply_quiet_period: float = DEFAULT_REPLY_QUIET_PERIOD,
        **engine_kwargs: Any,
    ) -> None:
        if cache_bytes < 0 or not reply_quiet_period >= 0:
            raise InvalidInputError("cache_bytes and reply_quiet_period must be 0 or more.")
        self._limits = Limits(max_event_bytes, max_depth)
        database = open_database(db_url, db_engine, schema, **engine_kwargs)
        quiet_period = reply_quiet_period if guard_replies else None
        self._store = BridgedStore(
            database, create_tables=create_tables, quiet_period=quiet_period, cache_bytes=cache_bytes
        )
        self._handles = Locks()
        self.db_engine = database.engine

    async def prepare_tables(self) -> None:
        """Checks or sets up the tables now, and not on first use."""
        await self._store.prepare()

    @traced
    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        key = _checked_key(app_name, user_id, session_id or adk_uuid.new_uuid())
        changes = state_changes(flatten_state(_without_temp(state or {}), self._limits))
        self._limits.check_size([text for entries in changes.values() for e in entries for text in (e.name, e.value)])
        await self._store.prepare()
        return to_session(await self._store.create(key, adk_time.get_time(), changes))

    @traced
    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        selection = Selection(config.num_recent_events, config.after_timestamp) if config else Selection()
        if (selection.recent or 0) < 0:
            raise InvalidInputError("num_recent_events must be 0 or more.")
        if not await self._may_hold(app_name, user_id, session_id):
            return None
        stored = await self._store.load(SessionKey(app_name, user_id, session_id), selection)
        return to_session(stored) if stored else None

    @traced
    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        if not await self._may_hold(app_name, user_id or ""):
            return ListSessionsResponse()
        return ListSessionsResponse(sessions=[to_session(each) for each in await self._store.list(app_name, user_id)])

    @traced
    async def delete_session(self, app_name: str, user_id: str, session_id: str) -> None:
        if await self._may_hold(app_name, user_id, session_id):
            await self._store.delete(SessionKey(app_name, user_id, session_id))

    @traced
    async def delete_app(self, *, app_name: str) -> None:
        """Deletes an app's sessions with its user and app state, for which ADK's contract has no call."""
        if await self._may_hold(app_name):
            await erase(self._store, (app_name,))

    @traced
    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        return await self._store.user_state(app_name, user_id) if await self._may_hold(app_name, user_id) else {}

    @traced
    async def append_event(self, session: Session, event: Event) -> Event:
        await self._append(session, [event])
        return event

    @traced
    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Stores all of the events or none."""
        await self._append(session, events)
        return list(events)

    async def flush(self) -> None:
        """Nothing waits here: an append returns after its commit."""

    async def close(self) -> None:
        """Closes the connections. The service opens new ones if it is used again."""
        await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _may_hold(self, *ids: str) -> bool:
        """An id that `create_session` refuses names nothing, so looking it up is no error."""
        await self._store.prepare()
        return all(map(codec.is_storable_id, ids))

    async def _append(self, session: Session, events: Sequence[Event]) -> None:
        whole = [event for event in events if not event.partial]
        if whole:
            key = _checked_key(session.app_name, session.user_id, session.id)
            # Before the first await: the caller's nodes may go on changing what an event holds.
            encoded = [self._encode(event) for event in whole]
            await self._store.prepare()
            await self._handles.run_to_its_end(key, lambda: self._commit(session, key, whole, encoded))

    def _encode(self, event: Event) -> NewEvent:
        if event.actions and (delta := event.actions.state_delta) and len(kept := _without_temp(delta)) < len(delta):
            event = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": kept})})
        document = codec.event_to_document(event, self._limits)
        codec.check_document(document)
        encoded = NewEvent.of(document)
        self._limits.check_size(codec.texts_of(encoded.row))
        return encoded

    async def _commit(self, session: Session, key: SessionKey, events: list[Event], encoded: list[NewEvent]) -> None:
        seen = Revision.from_marker(adk.marker_of(session)) or Unmarked(
            frozenset(event.id for event in session.events), session.last_update_time
        )
        appended = await self._store.append(key, seen, encoded)
        adk.set_marker(session, appended.revision.marker())
        unseen = set(appended.unseen)
        for place, event in enumerate(events):
            if place in unseen:
                await super().append_event(session, event)
                session.last_update_time = event.timestamp
            else:
                adk.move_temp_state(self, session, event)


async def store_of(service: ColumnSessionService) -> BridgedStore:
    """For this package's operations."""
    if not isinstance(service, ColumnSessionService):
        raise InvalidInputError("Pass the ColumnSessionService itself, not a service that wraps it.")
    await service.prepare_tables()
    return service._store


def limits_of(service: ColumnSessionService) -> Limits:
    return service._limits


def _checked_key(app_name: str, user_id: str, session_id: str) -> SessionKey:
    key = SessionKey(app_name, user_id, session_id)
    for field, value in zip(key._fields, key, strict=True):
        codec.check_id(field, value)
    return key


def _without_temp(state: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in state):
        raise InvalidInputError("A state key is not text. Convert it with str().")
    return {key: value for key, value in state.items() if not key.startswith("temp:")}
