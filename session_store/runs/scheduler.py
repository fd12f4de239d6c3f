"""Gives runs their turns on a session, holds their leases, and finishes those that were abandoned."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence

from google.adk.events.event import Event

from session_store.database.base import Mode
from session_store.database.transaction import Row
from session_store.errors import ReplyRefusedError, SessionBusyError, StoreError
from session_store.events.encryption import MissingKeyError
from session_store.run_seam import current_run
from session_store.runs import leases
from session_store.runs.attempts import Attempt, Stop
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows, states, turns
from session_store.storage.runs.run_rows import Lease, RunInfo, Status
from session_store.storage.runs.states import Change
from session_store.storage.runs.turns import Admission, RunRequest
from session_store.storage.store import Store
from session_store.telemetry import metrics

logger = logging.getLogger("session_store")
Emit = Callable[[Event], None]
Work = Callable[[], Awaitable[None]]
_LONGEST_POLL_SECONDS = 0.25
# A run's lease says nothing of how long it will take, so a busy session is worth asking about again soon.
_RETRY_AFTER_SECONDS = 1.0


def ignore(event: Event) -> None:
    """For the events of a run whose caller is gone."""


@dataclasses.dataclass(frozen=True)
class Call:
    """What one call of the runner wants to do in its turn."""

    request: RunRequest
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

    async def run(self, call: Call) -> None:
        """Waits for the call's turn, and does its work under a lease."""
        await self.store.prepare()
        if lease := await self._wait_for_turn(call):
            await self._attempt(lease, call.work, call.abort_signal, aborts_itself=call.work_aborts_itself)

    async def _wait_for_turn(self, call: Call) -> Lease | None:
        """None if nothing is left to do."""
        deadline = time.monotonic() + self._wait_seconds
        queued: Lease | None = None
        try:
            while not (call.abort_signal and call.abort_signal.is_set() and queued):
                admission, lease, front = await self._take_turn(call.request)
                queued = None if admission is Admission.GRANTED else lease
                if admission is Admission.GRANTED:
                    return lease
                if admission is Admission.NOTHING_TO_DO:
                    return None
                if admission is Admission.NO_SESSION:
                    await call.find_session()
                    continue
                if admission is Admission.BUSY or (admission is Admission.QUEUED and time.monotonic() >= deadline):
                    busy = SessionBusyError(call.request.key.session_id, _RETRY_AFTER_SECONDS)
                    metrics.count_if_refusal(busy, metrics.database_attributes(self.store.database))
                    raise busy
                assert lease and front
                with leases.renewed(self.store.database, lease, lambda row: None):
                    if admission is Admission.QUEUED:
                        await self._while_others_are_ahead(lease, deadline, call.abort_signal)
                    elif admission is Admission.BEHIND_ABANDONED:
                        started = time.monotonic()
                        await self.recover(front)
                        deadline += time.monotonic() - started
                    elif (claim := await self._claim(front)) and claim.lease:
                        await self._finish(claim.run, claim.lease, call.emit, call.abort_signal)
                        return None
            return None
        finally:
            if queued:
                await self._release(queued, Change.WITHDRAW)

    async def _take_turn(self, request: RunRequest) -> turns.PlaceInQueue:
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
            latest = await self.store.database.query(run_rows.LATEST, lease.key.where)
            ahead = [row for row in latest if row.number < lease.number and row.end_time is None]
            if not ahead or not all(map(run_rows.is_alive, ahead)):
                return

    async def _claim(self, run: Row) -> turns.Claim | None:
        if own := self._attempts.get(run.holder):
            # It lives in this very process. Its lease lapsed while the database could not be reached.
            await run_rows.renew(self.store.database, own.lease)
            return None
        key, holder = SessionKey.of(run), run_rows.new_holder()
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
            return run_rows.to_info(claim.run)
        try:
            await self._finish(claim.run, claim.lease, ignore)
        except Exception as error:
            logger.exception("The recovery of run %d of the %s failed.", run.number, key)
            if isinstance(error, MissingKeyError):
                raise
        afterwards = await self.store.database.query(run_rows.FIND, key.where | {"item": run.number})
        return run_rows.to_info(afterwards[0] if afterwards else claim.run)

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
            current_run.set(attempt)
            await work()

        def on_renewal(row: Row | None) -> None:
            if row is None or row.cancel_requested:
                attempt.stop(Stop.LEASE_LOST if row is None else Stop.CANCELLED)

        async def on_abort(signal: asyncio.Event) -> None:
            await signal.wait()
            if not aborts_itself:
                attempt.stop(Stop.CANCELLED)

        attempt = Attempt(self.store, lease, asyncio.ensure_future(as_the_current_attempt()), recovers)
        self._attempts[lease.holder] = attempt
        watching = asyncio.ensure_future(on_abort(abort_signal)) if abort_signal else None
        with leases.renewed(self.store.database, lease, on_renewal):
            try:
                await asyncio.wait([attempt.task])
            except asyncio.CancelledError:
                attempt.stop(Stop.SHUTDOWN)
                await asyncio.wait([attempt.task])
                raise
            finally:
                del self._attempts[lease.holder]
                if watching:
                    watching.cancel()
                change, error = attempt.end(aborted=bool(abort_signal and abort_signal.is_set()))
                if change:
                    await self._release(lease, change, error)
        if not attempt.task.cancelled():
            attempt.task.result()
        elif attempt.stopped is not Stop.CANCELLED:
            raise run_rows.lost(lease.key)

    async def _release(self, lease: Lease, change: Change, error: str | None = None) -> None:
        try:
            await self.store.database.run(
                lambda tx: states.change(tx, lease.where, change, error=error), Mode.ONE_WRITE
            )
        except StoreError as error:
            logger.warning("A run could not give its lease back, which lapses by itself: %s", error)

    async def cancel(self, key: SessionKey) -> bool:
        await self.store.prepare()
        run = await self.store.database.write(lambda tx: turns.request_cancel(tx, key))
        if run and (attempt := self._attempts.get(run.holder)):
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                attempt.task.get_loop().call_soon_threadsafe(attempt.stop, Stop.CANCELLED)
        return run is not None

    async def abandoned(self, app_name: str) -> Sequence[Row]:
        await self.store.prepare()
        await self.store.require_usable()
        lapsed = await self.store.database.query(run_rows.LAPSED, {"app": app_name})
        for dead in (run_rows.held_by(row) for row in lapsed if row.status == Status.WAITING):
            await self.store.database.write(functools.partial(states.change, held=dead, what=Change.EXPIRE))
        return [row for row in lapsed if row.status == Status.RUNNING]
