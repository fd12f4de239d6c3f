"""One attempt at a run, in one process: why it stops, and how the run then stands."""

import asyncio
import contextlib
import contextvars
import enum
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from session_store.database.base import Mode
from session_store.database.transaction import Row, Transaction
from session_store.errors import DatabaseError, ReplyRefusedError, RunFailedError, StoreError, UpgradeError
from session_store.events.encryption import MissingKeyError
from session_store.runs import leases
from session_store.runs.options import RunOptions
from session_store.storage.runs import run_rows, states
from session_store.storage.runs.run_rows import Lease
from session_store.storage.runs.states import Change
from session_store.storage.sessions.writing import lock_head
from session_store.storage.store import Store

logger = logging.getLogger("session_store")
LastWrite = Callable[[Transaction], None]


class Stop(enum.Enum):
    """Why an attempt stops before its work is done."""

    CANCELLED = enum.auto()
    SHUTDOWN = enum.auto()
    LEASE_LOST = enum.auto()
    # The database cannot be used, or the event loop is ending. Recovery gets the run once its lease has lapsed.
    CUT_OFF = enum.auto()
    # This process lacks an encryption key, or its code does not fit the journal. Another replica may do better.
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


class Attempt:
    """`has_caller` says whether somebody gets its error, and so may hear of a refusal that leaves no row."""

    def __init__(self, store: Store, lease: Lease, options: RunOptions, *, has_caller: bool) -> None:
        self.store, self.lease, self.options, self._has_caller = store, lease, options, has_caller
        self.stopped: Stop | None = None
        # For the run's row, and for the caller.
        self.reason: str | None = None
        self.error: BaseException | None = None
        # For the row of a run that has finished because no edge takes a route.
        self.dead_end: str | None = None
        # Once its work has ended, tasks that its nodes have left behind write as anybody else does.
        self.is_over = False
        # Whether its row has been changed, or needs no change.
        self.is_settled = False
        # Gives what is to be stored together with the change of the run's row.
        self.last_write: Callable[[], Awaitable[LastWrite | None]] | None = None
        # Gets the ids of the interrupts that it has just stored.
        self.on_asked: Callable[[list[str]], None] = lambda ids: None
        # The refusals of its message that nobody will ask about, so that no row need tell of them.
        self.quiet_refusals: tuple[type[ReplyRefusedError], ...] = ()
        self._loop = asyncio.get_running_loop()
        self._supervisor: Any = asyncio.current_task()
        self._stopping = self._loop.create_future()
        self._stopped_at, self._ends_at = math.inf, time.monotonic() + (options.max_run_seconds or math.inf)

    @property
    def is_stopped(self) -> bool:
        """When an event loop ends, all its tasks are cancelled at once, and the work may hear of it first."""
        return self.stopped is not None or bool(self._supervisor.cancelling())

    def stop(self, why: Stop, reason: str | None = None, error: BaseException | None = None) -> BaseException:
        """From any thread. The first cause counts. Returns an error for the work to raise."""
        if self.stopped is None and not self.is_over:
            self.stopped, self.reason, self.error, self._stopped_at = why, reason, error, time.monotonic()
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                self._loop.call_soon_threadsafe(self._stopping.cancel)
        return asyncio.CancelledError()

    def stop_after(self, error: BaseException) -> BaseException:
        is_refusal = isinstance(error, ReplyRefusedError | MissingKeyError | UpgradeError)
        if isinstance(error, self.quiet_refusals) and self.lease.lacks_invocation:
            return self.stop(Stop.REFUSED)
        if is_refusal and self.lease.lacks_invocation and self._has_caller:
            return self.stop(Stop.REFUSED, error=error)
        if isinstance(error, DatabaseError | UpgradeError):
            return self.stop(Stop.CUT_OFF, error=error)
        return self.stop(Stop.UNFIT if isinstance(error, MissingKeyError) else Stop.FAILED, type(error).__name__, error)

    @property
    def may_have_lost_its_lease(self) -> bool:
        """A process that was frozen must not start what another has run meanwhile."""
        return time.monotonic() - self.lease.renewed_at >= self.lease.seconds - self.options.renewal_seconds

    async def renew(self) -> None:
        self._note_renewal(await run_rows.renew(self.store.database, self.lease))

    def _note_renewal(self, row: Row | None) -> None:
        if row is None or row.cancel_requested:
            self.stop(Stop.LEASE_LOST if row is None else Stop.CANCELLED)
        elif time.monotonic() >= self._ends_at:
            self._stop_as_too_long()

    def _stop_as_too_long(self) -> None:
        self.stop(Stop.FAILED, f"It took longer than max_run_seconds ({self.options.max_run_seconds:g})")

    async def _on_renewal(self, row: Row | None) -> None:
        """On the background thread, so that a node which blocks its event loop cannot keep the session."""
        self._note_renewal(row)
        is_overdue = time.monotonic() - self._stopped_at >= self.options.renewal_seconds
        if row and is_overdue and self.stopped in (Stop.CANCELLED, Stop.FAILED):
            await self.settle(Mode.URGENT)

    async def run(
        self,
        work: Callable[["Attempt"], Awaitable[None]],
        context: contextvars.Context,
        abort_signal: asyncio.Event | None,
        *,
        aborts_itself: bool,
    ) -> None:
        """Runs the work in a task of its own, which can be stopped or left behind. Then changes the run's row."""

        async def do_work() -> None:
            await work(self)

        task = self._loop.create_task(do_work(), context=context)
        watching = [task, self._stopping, *([self._loop.create_task(abort_signal.wait())] if abort_signal else ())]
        with leases.renewed(self.store.database, self.lease, self.options.renewal_seconds, self._on_renewal):
            try:
                await asyncio.wait(watching, timeout=self.options.max_run_seconds, return_when=asyncio.FIRST_COMPLETED)
                if abort_signal and abort_signal.is_set():
                    self.stop(Stop.CANCELLED)
                    if aborts_itself:
                        await asyncio.wait([task], timeout=self.options.renewal_seconds / 2)
                elif not task.done() and self.stopped is None:
                    self._stop_as_too_long()
            except asyncio.CancelledError:
                self.stop(Stop.SHUTDOWN)
                raise
            finally:
                for each in watching[2:]:
                    each.cancel()
                await self._end(task)
        if self.error is not None:
            raise self.error
        if self.stopped in (Stop.LEASE_LOST, Stop.CUT_OFF):
            raise run_rows.lost(self.lease.key)
        if self.reason:
            raise RunFailedError(f"Run {self.lease.number} of the {self.lease.key} has stopped. {self.reason}.")

    async def _end(self, task: "asyncio.Task[None]") -> None:
        if not task.done():
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task], timeout=self.options.renewal_seconds)
        if not task.done():
            logger.warning("A node of the %s ignores its cancellation. It can store nothing more.", self.lease.key)
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        elif task.cancelled():
            self.stop(Stop.CUT_OFF)
        elif error := task.exception():
            self.stop_after(error)
        self.is_over = task.done() and _CHANGE_AFTER[self.stopped] not in (None, Change.HAND_BACK)
        try:
            last_write = await self.last_write() if self.last_write and task.done() and self._change else None
            await self.settle(Mode.ONE_WRITE, last_write)
        except StoreError as error:
            logger.warning("A run could not give its lease back, which lapses by itself: %s", error)

    @property
    def _change(self) -> Change | None:
        return _CHANGE_AFTER[self.stopped]

    async def settle(self, mode: Mode, last_write: LastWrite | None = None) -> None:
        def settle(tx: Transaction, change: Change) -> None:
            if last_write and lock_head(tx, self.lease.key) and tx.first(run_rows.FIND_HELD, self.lease.where):
                with contextlib.suppress(MissingKeyError):
                    last_write(tx)
            states.change(tx, self.lease.where, change, error=self.reason if self.stopped else self.dead_end)

        if change := self._change:
            await self.store.database.run(lambda tx: settle(tx, change), Mode.WRITE if last_write else mode)
        self.is_settled = True
