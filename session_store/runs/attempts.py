"""One attempt at a run, in one process: what it may write, why it stops, and how the run then stands."""

import asyncio
import dataclasses
import enum
import time
from collections.abc import Sequence
from typing import Any

from google.adk.sessions.session import Session

from session_store import adk
from session_store.errors import DatabaseError, ReplyRefusedError, StoreError, UpgradeError
from session_store.events.codec import NewEvent
from session_store.events.encryption import MissingKeyError
from session_store.events.state import only_changes_state
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Lease
from session_store.storage.runs.states import Change
from session_store.storage.sessions.handles import version_of
from session_store.storage.sessions.records import Appended, SessionVersion
from session_store.storage.store import Store


class Stop(enum.Enum):
    """Why an attempt stops before its work is done."""

    CANCELLED = enum.auto()
    SHUTDOWN = enum.auto()
    LEASE_LOST = enum.auto()
    # The database cannot be used, or the event loop is ending. Recovery gets the run once its lease has lapsed.
    CUT_OFF = enum.auto()
    # This process lacks an encryption key, so the run is left to a replica that has it.
    UNFIT = enum.auto()
    # Its message was refused, and nothing was stored.
    REFUSED = enum.auto()
    FAILED = enum.auto()


_CHANGE_AFTER = {
    None: Change.FINISH,
    Stop.CANCELLED: Change.CANCEL,
    Stop.SHUTDOWN: Change.HAND_BACK,
    Stop.LEASE_LOST: None,
    Stop.CUT_OFF: None,
    Stop.UNFIT: Change.HAND_BACK,
    Stop.REFUSED: Change.WITHDRAW,
    Stop.FAILED: Change.FAIL,
}
# Another attempt goes on with the run, so this one and the tasks that it has started may never write again.
_LEFT_TO_ANOTHER = (Stop.SHUTDOWN, Stop.LEASE_LOST, Stop.CUT_OFF)


@dataclasses.dataclass
class Attempt:
    """It is the `RunSeam` of its task."""

    store: Store
    lease: Lease
    task: "asyncio.Task[Any]"
    # The invocation that it finishes for an earlier attempt, if it does.
    recovers: str | None = None
    stopped: Stop | None = None
    # Once the run has ended, tasks that its nodes started write as anybody else does.
    _is_over: bool = False

    def stop(self, reason: Stop) -> None:
        if not self.task.done():
            if not self.stopped and not self.task.cancelling():
                self.task.cancel()
            self.stopped = self.stopped or reason

    def end(self, *, aborted: bool) -> tuple[Change | None, str | None]:
        """How the run's row changes, if it does, and the error to record."""
        is_cut_off = not self.task.done() or self.task.cancelled()
        error = None if is_cut_off else self.task.exception()
        if aborted:
            self.stopped = Stop.CANCELLED
        elif is_cut_off:
            self.stopped = self.stopped or Stop.CUT_OFF
        elif error is None or self.stopped not in _LEFT_TO_ANOTHER:
            self.stopped = None if error is None else self._stop_after(error)
        self._is_over = self.stopped not in _LEFT_TO_ANOTHER
        return _CHANGE_AFTER[self.stopped], type(error).__name__ if self.stopped is Stop.FAILED else None

    def _stop_after(self, error: BaseException) -> Stop:
        if isinstance(error, DatabaseError | UpgradeError):
            return Stop.CUT_OFF
        if isinstance(error, ReplyRefusedError | MissingKeyError) and self.lease.lacks_invocation:
            return Stop.REFUSED
        return Stop.UNFIT if isinstance(error, MissingKeyError) else Stop.FAILED

    def holds(self, store: Store, key: SessionKey) -> bool:
        return store is self.store and key == self.lease.key and not self._is_over

    async def after_load(self, session: Session) -> None:
        """The first attempt saw outside changes of state but not their events, so a recovery hides the events again."""
        if invocation := self.recovers:
            start = next((place for place, e in enumerate(session.events) if e.invocation_id == invocation), 0)
            later = session.events[start:]
            session.events[start:] = [e for e in later if e.invocation_id == invocation or not only_changes_state(e)]
            await self._confirm_lease()

    async def append(self, session: Session, events: Sequence[NewEvent]) -> Appended:
        """Where others have only changed the state, the run's handle takes those changes, and the run goes on."""
        key = self.lease.key
        # During a shutdown ADK would store "aborted", and then not resume the tool that was cut off.
        if self.stopped in _LEFT_TO_ANOTHER or (self.task.cancelling() and self.stopped is not Stop.CANCELLED):
            raise run_rows.lost(key)
        while True:
            seen = version_of(session)
            try:
                appended = await self.store.append(key, seen, events, self.lease)
                break
            except adk.StaleSessionError as error:
                # Before ADK 2.7 that class is ValueError, which some of our own errors are too.
                if isinstance(error, StoreError) or not isinstance(seen, SessionVersion):
                    raise
                reached, missed = await self.store.state_writes_after(key, seen)
                if not missed:
                    raise
            # The handle does not get the events: ADK would take one by "user" for the end of the user's reply.
            for event in missed:
                session.state.update(event.actions.state_delta)
            adk.set_marker(session, reached.marker())
        self.lease.lacks_invocation = False
        await self._confirm_lease()
        return appended

    async def _confirm_lease(self) -> None:
        """Before ADK goes on to the next node. A process that was frozen must not start one that another has run."""
        may_have_lapsed = time.monotonic() - self.lease.renewed_at >= self.lease.seconds
        if may_have_lapsed and await run_rows.renew(self.store.database, self.lease) is None:
            self.stopped = Stop.LEASE_LOST
            raise run_rows.lost(self.lease.key)
