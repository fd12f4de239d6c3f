"""Gives runs their turns on a session, holds their leases, and finishes those that were abandoned."""

import asyncio
import contextlib
import dataclasses
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence

from google.adk.events.event import Event

from session_store import metrics
from session_store.attempts import Attempt, current
from session_store.database.base import Mode
from session_store.database.transaction import Parameters, Row, Statement
from session_store.errors import DatabaseError, ReplyRefusedError, SessionBusyError, StoreError, UpgradeError
from session_store.events.encryption import MissingKeyError
from session_store.runs import leases
from session_store.storage import runs, turns
from session_store.storage.keys import SessionKey
from session_store.storage.runs import Lease, RunInfo, Status
from session_store.storage.store import Store
from session_store.storage.turns import Outcome, Request

logger = logging.getLogger("session_store")
Emit = Callable[[Event], None]
Work = Callable[[], Awaitable[None]]
_LONGEST_POLL_SECONDS = 0.25
# A run's lease says nothing of how long it will take, so a busy session is worth asking about again soon.
_RETRY_AFTER_SECONDS = 1.0


def ignore(event: Event) -> None:
    """For the events of a run whose caller is gone."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What one call of the runner wants to do in its turn."""

    request: Request
    work: Work
    emit: Emit
    # Loads or creates the session, or raises ADK's error for a missing one.
    find_session: Callable[[], Awaitable[object]]
    abort_signal: asyncio.Event | None = None
    # Whether the work watches that signal itself, and need not be cancelled.
    work_aborts_itself: bool = False


class Scheduler:
    def __init__(
        self,
        store: Store,
        resume: Callable[[SessionKey, str, Emit], Awaitable[None]],
        *,
        lease_seconds: float,
        wait_seconds: float,
        max_attempts: int,
    ) -> None:
        self.store = store
        self.lease_seconds = lease_seconds
        self._resume = resume
        self._wait_seconds = wait_seconds
        self._max_attempts = max_attempts
        self._attempts: dict[int, Attempt] = {}

    async def run(self, job: Job) -> None:
        """Waits for the job's turn, and does its work under a lease."""
        await self.store.prepare_extended()
        if lease := await self._wait_for_turn(job):
            await self._attempt(lease, job.work, job.abort_signal, aborts_itself=job.work_aborts_itself)

    async def _wait_for_turn(self, job: Job) -> Lease | None:
        """None if nothing is left to do."""
        deadline = time.monotonic() + self._wait_seconds
        queued: Lease | None = None
        try:
            while not (job.abort_signal and job.abort_signal.is_set() and queued):
                outcome, lease, front = await self._take_turn(job.request)
                queued = None if outcome is Outcome.GRANTED else lease
                if outcome is Outcome.GRANTED:
                    return lease
                if outcome is Outcome.NOTHING_TO_DO:
                    return None
                if outcome is Outcome.NO_SESSION:
                    await job.find_session()
                    continue
                if outcome is Outcome.BUSY or (outcome is Outcome.QUEUED and time.monotonic() >= deadline):
                    busy = SessionBusyError(job.request.key.session_id, _RETRY_AFTER_SECONDS)
                    metrics.count_if_refusal(busy, metrics.database_attributes(self.store.database))
                    raise busy
                assert lease and front
                with leases.renewed(self.store.database, lease, lambda row: None):
                    if outcome is Outcome.QUEUED:
                        await self._while_others_are_ahead(lease, deadline, job.abort_signal)
                    elif outcome is Outcome.BEHIND_ABANDONED:
                        started = time.monotonic()
                        await self.recover(front)
                        deadline += time.monotonic() - started
                    elif (claim := await self._claim(front)) and claim.lease:
                        await self._finish(claim.run, claim.lease, job.emit, job.abort_signal)
                        return None
            return None
        finally:
            if queued:
                await self._release(runs.FORGET, queued.where)

    async def _take_turn(self, request: Request) -> turns.Turn:
        try:
            return await self.store.database.write(lambda tx: turns.take(tx, self.store.codec, request))
        except ReplyRefusedError as error:
            metrics.count_if_refusal(error, metrics.database_attributes(self.store.database))
            raise

    async def _while_others_are_ahead(self, lease: Lease, deadline: float, abort_signal: asyncio.Event | None) -> None:
        """Polls without a lock, and holds no connection in between."""
        pause = 0.01
        while (left := deadline - time.monotonic()) > 0 and not (abort_signal and abort_signal.is_set()):
            await asyncio.sleep(min(random.uniform(0.5, 1) * pause, left))
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
            latest = await self.store.database.query(runs.LATEST, lease.key.where)
            ahead = [row for row in latest if row.number < lease.number and row.end_time is None]
            if not ahead or not all(map(runs.is_alive, ahead)):
                return

    async def _claim(self, run: Row) -> turns.Claim | None:
        if own := self._attempts.get(run.holder):
            # It lives in this very process. Its lease lapsed while the database could not be reached.
            await runs.renew(self.store.database, own.lease)
            return None
        key, holder = SessionKey.of(run), runs.new_holder()
        return await self.store.database.write(
            lambda tx: turns.claim(tx, key, run.number, holder, self.lease_seconds, self._max_attempts)
        )

    async def recover(self, run: Row) -> RunInfo | None:
        """Finishes an abandoned run whose caller is gone, so its error is logged. None if another replica has it."""
        claim = await self._claim(run)
        if claim is None:
            return None
        key = SessionKey.of(run)
        if claim.lease is None:
            logger.error("Run %d of the %s is %s: %s.", run.number, key, claim.run.status, claim.run.error)
            return runs.to_info(claim.run)
        try:
            await self._finish(claim.run, claim.lease, ignore)
        except Exception as error:
            logger.exception("The recovery of run %d of the %s failed.", run.number, key)
            if isinstance(error, MissingKeyError):
                raise
        afterwards = await self.store.database.query(runs.FIND, key.where | {"item": run.number})
        return runs.to_info(afterwards[0] if afterwards else claim.run)

    async def _finish(self, run: Row, lease: Lease, emit: Emit, abort_signal: asyncio.Event | None = None) -> None:
        invocation = run.invocation_id
        await self._attempt(lease, lambda: self._resume(lease.key, invocation, emit), abort_signal, recovers=invocation)

    async def _attempt(
        self,
        lease: Lease,
        work: Work,
        abort_signal: asyncio.Event | None,
        *,
        aborts_itself: bool = False,
        recovers: str | None = None,
    ) -> None:
        """Runs the work in a task of its own, which can be stopped without stopping the caller."""

        async def as_the_current_attempt() -> None:
            current.set(attempt)
            await work()

        def on_renewal(row: Row | None) -> None:
            if row is None or row.cancel_requested:
                _stop(attempt, lost=row is None)

        async def on_abort(signal: asyncio.Event) -> None:
            await signal.wait()
            if not aborts_itself:
                _stop(attempt, lost=False)

        attempt = Attempt(self.store, lease, asyncio.ensure_future(as_the_current_attempt()), recovers)
        self._attempts[lease.holder] = attempt
        watching = asyncio.ensure_future(on_abort(abort_signal)) if abort_signal else None
        with leases.renewed(self.store.database, lease, on_renewal):
            try:
                await asyncio.wait([attempt.task])
            except asyncio.CancelledError:
                _stop(attempt, lost=True)
                await asyncio.wait([attempt.task])
                raise
            finally:
                del self._attempts[lease.holder]
                if watching:
                    watching.cancel()
                await self._record_end(attempt, aborted=bool(abort_signal and abort_signal.is_set()))
        if not attempt.task.cancelled():
            attempt.task.result()
        elif not attempt.cancelled_on_purpose:
            raise runs.lost(lease.key)

    async def _record_end(self, attempt: Attempt, *, aborted: bool) -> None:
        task, where = attempt.task, attempt.lease.where
        error = task.exception() if task.done() and not task.cancelled() else None
        cut_off = not task.done() or task.cancelled()
        if aborted or (attempt.cancelled_on_purpose and cut_off):
            await self._release(runs.END, where | runs.ending(Status.CANCELLED))
        elif attempt.lost and (cut_off or error):
            await self._release(runs.HAND_BACK, where)
        elif cut_off or isinstance(error, DatabaseError | UpgradeError):
            # The run itself has not failed, and recovery gets it once the lease has lapsed.
            attempt.lost = True
        elif isinstance(error, ReplyRefusedError | MissingKeyError) and attempt.lease.lacks_invocation:
            await self._release(runs.FORGET, where)
        elif isinstance(error, MissingKeyError):
            await self._release(runs.HAND_BACK, where)  # For a replica that has the key.
        else:
            ending = runs.ending(Status.FAILED, type(error).__name__) if error else runs.ending(Status.FINISHED)
            await self._release(runs.END, where | ending)
        attempt.over = not attempt.lost

    async def _release(self, statement: Statement, parameters: Parameters) -> None:
        try:
            await self.store.database.run(lambda tx: tx.execute(statement, parameters), Mode.ONE_WRITE)
        except StoreError as error:
            logger.warning("A run could not give its lease back, which lapses by itself: %s", error)

    async def cancel(self, key: SessionKey) -> bool:
        await self.store.prepare_extended()
        run = await self.store.database.write(lambda tx: turns.request_cancel(tx, key))
        if run and (attempt := self._attempts.get(run.holder)):
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                attempt.task.get_loop().call_soon_threadsafe(_stop, attempt, False)
        return run is not None

    async def abandoned(self, app_name: str) -> Sequence[Row]:
        await self.store.prepare_extended()
        await self.store.require_usable()
        lapsed = await self.store.database.query(runs.LAPSED, {"app": app_name})
        if dead_waiters := [runs.held_by(row) for row in lapsed if row.status == Status.WAITING]:
            await self.store.database.write(lambda tx: tx.execute_many(runs.FORGET_DEAD_WAITER, dead_waiters))
        return [row for row in lapsed if row.status == Status.RUNNING]


def _stop(attempt: Attempt, lost: bool) -> None:
    if not attempt.task.done():
        stopping = attempt.lost or attempt.task.cancelling()
        attempt.lost |= lost
        attempt.cancelled_on_purpose |= not lost
        if not stopping:
            attempt.task.cancel()
