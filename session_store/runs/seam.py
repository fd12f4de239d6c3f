"""What an attempt reads and writes: ADK's calls on the run's session, and the journal that goes with them."""

import asyncio
from collections.abc import Callable, Sequence

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store import adk
from session_store.database.tasks.cancelling import mark_as_seen
from session_store.errors import DatabaseError, StoreError, UpgradeError
from session_store.events.codec import NewEvent
from session_store.events.encryption import MissingKeyError
from session_store.events.state import only_changes_state
from session_store.run_seam import Load
from session_store.runs.attempts import Attempt, Stop
from session_store.runs.recovery.journal import Journal
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Lease
from session_store.storage.sessions import reading
from session_store.storage.sessions.handles import to_event, version_of
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.records import Appended, SessionVersion
from session_store.storage.store import Store

# These say nothing about the run's code, so the run must not see them as the outcome of a step.
OF_THE_STORE = (DatabaseError, UpgradeError, MissingKeyError)


class LeasedSeam:
    """For a call without a journal. Its appends are stored only while it holds its lease."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._store, self._key = attempt, attempt.store, attempt.lease.key

    def holds(self, store: Store, key: SessionKey) -> bool:
        return store is self._store and key == self._key and not self._attempt.is_over

    async def load(self, selection: Selection, load: Load) -> Session | None:
        return await load(selection)

    def handle_for(self, session: Session) -> Session:
        return session

    def without_repeats(self, session: Session, events: list[Event]) -> list[Event]:
        return events

    async def append(self, session: Session, events: Sequence[Event], encoded: Sequence[NewEvent]) -> Appended:
        while (appended := await self._try_append(session, encoded, self._attempt.lease)) is None:
            pass
        return appended

    async def _try_append(self, session: Session, events: Sequence[NewEvent], lease: Lease) -> Appended | None:
        """None if others have changed the state meanwhile. The handle then has those changes, and can try again."""
        attempt, seen = self._attempt, version_of(session)
        # At a shutdown ADK would store "aborted". After a cancel that is right.
        if attempt.is_stopped and attempt.stopped is not Stop.CANCELLED:
            raise run_rows.lost(self._key)
        try:
            appended = await self._store.append(self._key, seen, events, lease)
        except OF_THE_STORE as error:
            attempt.stop_after(error)
            raise
        except adk.StaleSessionError as error:
            # Before ADK 2.7 that class is ValueError, which some of our own errors are too.
            if isinstance(error, StoreError) or not isinstance(seen, SessionVersion):
                raise
            if await run_rows.renew(self._store.database, attempt.lease) is None:
                attempt.stop(Stop.LEASE_LOST)
                raise
            reached, missed = await self._store.state_writes_after(self._key, seen)
            if not missed:
                raise
            # The handle does not get the events: ADK would take one by "user" for the end of the user's reply.
            self._take_outside(session, {k: v for e in missed for k, v in e.actions.state_delta.items()}, reached.seq)
            adk.set_marker(session, reached.marker())
            return None
        attempt.lease.lacks_invocation &= not events
        if lease.announces:
            attempt.on_asked([id for event in events if event.signals for id in event.signals.asks])
        if lease.is_cancelled:
            attempt.stop(Stop.CANCELLED)
        return appended

    def _take_outside(self, session: Session, changes: dict[str, object], seq: int) -> None:
        session.state.update(changes)


class JournaledSeam(LeasedSeam):
    """Each append to the run's own handle also stores the journal's new lines. A step may load other handles."""

    def __init__(self, attempt: Attempt, journal: Journal) -> None:
        super().__init__(attempt)
        # Turns what ADK asks for into what the run's own handle gets.
        self.select: Callable[[Selection], Selection] = lambda selection: selection
        self._journal, self._history = journal, journal.history
        self.writing = asyncio.Lock()
        # Whether somebody else has added an event since the run began. Its first attempt could not have gone on either.
        self.is_overtaken = False

    async def load(self, selection: Selection, load: Load) -> Session | None:
        history = self._history
        if history.session is not None:
            return await load(selection)
        session = await load(self.select(selection)._replace(up_to=history.found_seq))
        if session is None:
            return None
        version = version_of(session)
        assert isinstance(version, SessionVersion)
        if history.found_seq is None:
            history.found_seq = version.seq
        elif (after := history.found_seq) < version.seq:
            codec, key = self._store.codec, self._key
            rows = await self._store.browse(lambda tx: list(reading.all_events(tx, codec, key, after)), key)
            others = history.take_stored([(n, to_event(codec, key, n, row)) for n, row in rows if n <= version.seq])
            self.is_overtaken = not all(map(only_changes_state, others))
        return session

    def handle_for(self, session: Session) -> Session:
        own = self._history.session
        return own if own and self._history.is_own(session) else session

    def without_repeats(self, session: Session, events: list[Event]) -> list[Event]:
        return self._history.without_repeats(session, events, self._journal.root)

    async def append(self, session: Session, events: Sequence[Event], encoded: Sequence[NewEvent]) -> Appended:
        history = self._history
        if session is not history.session:
            return await super().append(session, events, encoded)
        places = list(range(len(events)))
        if not self._journal.order.is_passed:
            history.held_back += encoded
            version = version_of(session)
            assert isinstance(version, SessionVersion)
            history.after_append(events, version.seq + 0.75)
            return Appended(version, places, [])
        async with self.writing:
            earlier = len(history.held_back)
            history.note_progress(events)
            appended = await self._write(session, encoded)
        history.after_append(events, appended.version.seq)
        if not earlier:
            return appended
        return appended._replace(unseen=[place for place in places if place + earlier in appended.unseen])

    async def flush(self) -> None:
        """It is not cancelled with its caller: a write that arrived late could replace a newer one."""

        async def write() -> None:
            async with self.writing:
                if self._history.session and (self._journal.pending.has_lines or self._history.held_back):
                    await self._write(self._history.session, [])

        task = asyncio.ensure_future(write())
        task.add_done_callback(mark_as_seen)
        await asyncio.shield(task)

    async def _write(self, session: Session, new: Sequence[NewEvent]) -> Appended:
        history, pending, appended = self._history, self._journal.pending, None
        events = [*history.held_back, *new]
        if events:
            self.require_not_overtaken()
        ids = [event.row.id for event in events]
        while appended is None:
            page, lines = pending.page(history.repeats.lines_for(ids))
            appended = await self._try_append(session, events, self._attempt.lease.with_page(page))
        pending.stored(page, lines)
        history.held_back.clear()
        history.repeats.forget(ids)
        if events:
            adk.set_marker(session, appended.version.marker())
        return appended

    def require_not_overtaken(self) -> None:
        if self.is_overtaken:
            raise self._attempt.stop(Stop.FAILED, "Another writer has added events to the session since it began")

    def _take_outside(self, session: Session, changes: dict[str, object], seq: int) -> None:
        if session is self._history.session:
            self._history.take_outside(changes, seq)
        else:
            super()._take_outside(session, changes, seq)
