"""ADK's session service contract. No SQL stands here, and no rule about runs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

from google.adk.events.event import Event
from google.adk.platform import time as adk_time
from google.adk.platform import uuid as adk_uuid
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig, ListSessionsResponse
from google.adk.sessions.session import Session
from sqlalchemy import URL
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store import adk
from session_store.database.connect import open_database
from session_store.database.retries import DEFAULT_RECONNECT_PATIENCE
from session_store.database.tasks.large import aside
from session_store.database.tasks.locks import Locks
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, Draft
from session_store.events.encryption import Keyring
from session_store.events.flatten import DEFAULT_MAX_DEPTH, DEFAULT_MAX_EVENT_BYTES, Limits
from session_store.events.ids import check_id, is_storable_id
from session_store.events.interrupts import stamp_reply
from session_store.events.state import without_temp
from session_store.legacy.bridge import BridgedStore
from session_store.run_seam import run_on, sender_on
from session_store.storage.compacted import shortlist
from session_store.storage.compacted.shortlist import SinceCompaction, SomeEvents
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.cache import DEFAULT_CACHE_BYTES
from session_store.storage.sessions.handles import to_session, version_of
from session_store.storage.sessions.loading import Selection, warn_of_a_gap
from session_store.storage.sessions.reading import payload_bytes
from session_store.storage.sessions.records import SessionVersion
from session_store.storage.store import Store
from session_store.telemetry.gauges import StoreGauges
from session_store.telemetry.tracing import traced

# Decoding is this much quicker than the other work on large values, so it moves to a thread only at a larger size.
_DECODED_FASTER_BY = 4


class ColumnSessionService(BaseSessionService):
    """Stores ADK sessions in SQL columns. It takes what `DatabaseSessionService` takes.

    Besides the errors that it names, each call can raise `DatabaseError`, `EncryptionError`, `SchemaError` and
    `UpgradeError`.

    Args:
        db_url: A SQLAlchemy URL. It may leave out the async driver.
        db_engine: The caller's own engine, in place of `db_url`. `close` leaves it open.
        schema: The PostgreSQL schema of the tables.
        create_tables: Whether the first use sets up the tables, or migrates those of an earlier release.
        max_event_bytes: The largest event, or initial state, as stored.
        max_depth: The deepest nesting of an event or a state, at most 400.
        cache_bytes: Memory for the attachments of recently loaded sessions. 0 turns the cache off.
        guard_replies: Whether to refuse a malformed or a repeated reply to an interrupt.
        reply_quiet_period: Under a plain `Runner`, lets a reply be repeated after so many seconds without a write to
            the session. A node that is still at work then runs twice.
        reconnect_patience: Seconds for which a call waits for a server that is restarting or failing over.
        encryption_keys: Keys of 32 bytes in URL-safe base64. The first writes, and all read. By default those in
            the environment variable `SESSION_STORE_KEYS`, separated by commas. An empty list means none.
        min_attachment_bytes: Inline data of this size or more is stored as bytes, once for each session.
        **engine_kwargs: For `create_async_engine`.

    Raises:
        InvalidInputError: The URL or an option cannot be used.
        DependencyError: The installed ADK has changed something that the store relies on.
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
        reply_quiet_period: float | None = None,
        reconnect_patience: float = DEFAULT_RECONNECT_PATIENCE,
        encryption_keys: Sequence[str | bytes] | None = None,
        min_attachment_bytes: int | None = None,
        **engine_kwargs: Any,
    ) -> None:
        quiet_period = math.inf if reply_quiet_period is None else reply_quiet_period
        if cache_bytes < 0 or not quiet_period >= 0 or not reconnect_patience >= 0:
            raise InvalidInputError("cache_bytes, reply_quiet_period and reconnect_patience must be 0 or more.")
        adk.require_marker()
        if guard_replies:
            adk.reply_validator()
        self._codec = Codec(Limits(max_event_bytes, max_depth), Keyring.parse(encryption_keys), min_attachment_bytes)
        database = open_database(db_url, db_engine, schema, **engine_kwargs)
        database.reconnect_patience = reconnect_patience
        self._store: Store = BridgedStore(
            database,
            self._codec,
            create_tables=create_tables,
            quiet_period=quiet_period if guard_replies else None,
            cache_bytes=cache_bytes,
        )
        self._handles = Locks()
        self._gauges = StoreGauges(self._store)
        self._database_attributes = self._gauges.attributes
        self.db_engine = database.engine

    async def prepare_tables(self) -> None:
        """Checks or sets up the tables now, and not on first use.

        Raises:
            SchemaError: The tables are missing or outdated, and the service may not set them up.
            UpgradeError: ADK's own tables hold sessions that have not been upgraded.
        """
        await self._store.prepare()

    @traced("create_session")
    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        """Creates a session.

        Args:
            app_name: The app.
            user_id: The user.
            state: The initial state. `app:` and `user:` keys are shared, and `temp:` keys are not stored.
            session_id: The new session's id. By default a random one.

        Returns:
            A handle on the session, with the app's and the user's state merged in.

        Raises:
            AlreadyExistsError: The user has a session with this id. This is ADK's own class.
            InvalidInputError: An id or the state is past a limit.
        """
        key = _checked_key(app_name, user_id, session_id or adk_uuid.new_uuid())
        self._codec.keyring.require_none_set_later()
        changes = self._codec.encode_initial_state(state or {})
        await self._store.prepare()
        first = SessionVersion.new(self._codec, is_a_copy=False)
        return to_session(self._codec, await self._store.create(key, first, adk_time.get_time(), changes))

    @traced("get_session")
    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        """Loads a session as one snapshot.

        Args:
            app_name: The app.
            user_id: The user.
            session_id: The session.
            config: Limits the events to the most recent ones, to those from a time on, or with `SinceCompaction()` to
                those that a turn needs.

        Returns:
            A handle that the caller may change freely, or None if there is no such session.

        Raises:
            InvalidInputError: `num_recent_events` is negative.
            UnreadableEventError: The installed ADK cannot load a stored event.
        """
        selection = Selection(config.num_recent_events, config.after_timestamp) if config else Selection()
        if (selection.recent or 0) < 0:
            raise InvalidInputError("num_recent_events must be 0 or more.")
        if isinstance(config, SinceCompaction):
            if selection != Selection():
                raise InvalidInputError("SinceCompaction takes no num_recent_events and no after_timestamp.")
            selection = Selection(overlap_size=config.overlap_size)
        if not await self._may_hold(app_name, user_id, session_id):
            return None
        key = SessionKey(app_name, user_id, session_id)
        if run := run_on(self._store, key):
            return await run.load(selection, functools.partial(self._load, key))
        return await self._load(key, selection)

    async def _load(self, key: SessionKey, selection: Selection) -> Session | None:
        if selection.overlap_size is not None:
            return await shortlist.load(self._store, key, selection)
        stored = await self._store.load(key, selection)
        if stored is None:
            return None
        warn_of_a_gap(stored, selection)
        size = payload_bytes([each.row for each in stored.events])
        return await aside(size // _DECODED_FASTER_BY, lambda: to_session(self._codec, stored))

    @traced("list_sessions")
    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        """Lists sessions with their state and without their events.

        Args:
            app_name: The app.
            user_id: The user, or None for all of the app's users.

        Returns:
            The sessions, the least recently updated first.
        """
        if not await self._may_hold(app_name, user_id or ""):
            return ListSessionsResponse()
        listed = await self._store.list(app_name, user_id)
        return ListSessionsResponse(sessions=[to_session(self._codec, each) for each in listed])

    @traced("delete_session")
    async def delete_session(self, app_name: str, user_id: str, session_id: str) -> None:
        """Deletes a session with its events and its own state. A missing session is no error.

        Args:
            app_name: The app.
            user_id: The user.
            session_id: The session.
        """
        if await self._may_hold(app_name, user_id, session_id):
            await self._store.delete(SessionKey(app_name, user_id, session_id))

    @traced("delete_app")
    async def delete_app(self, *, app_name: str, visible_rows_only: bool = False) -> None:
        """Deletes an app's sessions with its user and app state, for which ADK's contract has no call.

        Args:
            app_name: The app.
            visible_rows_only: Go on even if row-level security may hide rows from this role.

        Raises:
            StoreError: Row-level security may hide rows, or some are still there afterwards.
        """
        if await self._may_hold(app_name):
            if not visible_rows_only:
                await self._store.require_every_row_to_delete()
            await self._store.erase((app_name,))
            await self._store.database.forget_deleted_data()

    @traced("get_user_state")
    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        """Reads a user's state without loading a session.

        Args:
            app_name: The app.
            user_id: The user.

        Returns:
            The user's keys, without their `user:` prefix.
        """
        return await self._store.user_state(app_name, user_id) if await self._may_hold(app_name, user_id) else {}

    async def append_event(self, session: Session, event: Event) -> Event:
        """Stores an event with its state changes, all or nothing. A partial event is not stored.

        Args:
            session: The caller's handle. It gets the event and the changes after the commit.
            event: The event. Sending the same one again stores it once.

        Returns:
            The event, without `temp:` keys.

        Raises:
            StaleSessionError: Another writer has appended since the handle was loaded. This is ADK's own class.
            SessionNotFoundError: The session is gone. This is ADK's own class.
            InvalidInputError: The event is not valid, or is past a limit.
            DuplicateEventError: The session has a different event with this id.
            ReplyRefusedError: The event answers an interrupt wrongly, or a second time.
        """
        if not event.partial:  # They are not stored, and must not count in the metrics of appends.
            await self._append_one(session, [event])
        return event

    @traced("append_events")
    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Stores all of the events or none. It raises what `append_event` raises.

        Args:
            session: The caller's handle.
            events: The events, in order.

        Returns:
            The events, without `temp:` keys.
        """
        await self._append(session, events)
        return list(events)

    async def flush(self) -> None:
        """Does nothing, as nothing is buffered: an append returns after its commit."""

    async def close(self) -> None:
        """Closes the connections. The service opens new ones if it is used again."""
        async with self._gauges.paused():
            await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _may_hold(self, *ids: str) -> bool:
        """Prepares the store, and says whether these ids could be stored. Looking up others finds nothing."""
        await self._store.prepare()
        return all(map(is_storable_id, ids))

    async def _append(self, session: Session, events: Sequence[Event]) -> None:
        whole = [event for event in events if not event.partial]
        key = _checked_key(session.app_name, session.user_id, session.id)
        for event in whole:
            if event.author == "user":
                stamp_reply(event, sender_on(key))
        if run := run_on(self._store, key):
            session = run.handle_for(session)
            whole = run.without_repeats(session, whole)
        if whole:
            self._codec.keyring.require_none_set_later()
            # Copied before the first await, because the caller's nodes may go on changing what an event holds.
            drafts = [self._codec.draft(event) for event in whole]
            await self._store.prepare()
            await self._handles.run_to_its_end(key, lambda: self._commit(session, key, whole, drafts))
        if isinstance(session.events, SomeEvents):
            await shortlist.complete_if_needed(self._store, key, session, events)

    _append_one = traced("append_event")(_append)

    async def _commit(self, session: Session, key: SessionKey, events: list[Event], drafts: list[Draft]) -> None:
        size = sum([draft.attachment_bytes for draft in drafts])
        encoded = await aside(size, lambda: list(map(self._codec.encode_draft, drafts)))
        if run := run_on(self._store, key):
            appended = await run.append(session, events, encoded)
        else:
            appended = await self._store.append(key, version_of(session), encoded)
        adk.set_marker(session, appended.version.marker())
        unseen = set(appended.unseen)
        for place, event in enumerate(events):
            if place in unseen:
                await super().append_event(session, event)
                session.last_update_time = event.timestamp
            else:
                _move_temp_state(session, event)


def unprepared_store_of(service: ColumnSessionService) -> Store:
    if not isinstance(service, ColumnSessionService):
        raise InvalidInputError("Pass the ColumnSessionService itself, not a service that wraps it.")
    return service._store


async def store_of(service: ColumnSessionService) -> Store:
    """The service's store, prepared, for this package's operations."""
    store = unprepared_store_of(service)
    await store.prepare()
    return store


def _checked_key(app_name: str, user_id: str, session_id: str) -> SessionKey:
    key = SessionKey(app_name, user_id, session_id)
    if not key.is_storable:
        for field, value in zip(key._fields, key, strict=True):
            check_id(field, value)
    return key


def _move_temp_state(session: Session, event: Event) -> None:
    """For an event that the handle has already: moves its `temp:` keys to the handle, as an append would."""
    if event.actions and (delta := event.actions.state_delta):
        event.actions.state_delta = stored = without_temp(delta)
        session.state.update({name: value for name, value in delta.items() if name not in stored})
