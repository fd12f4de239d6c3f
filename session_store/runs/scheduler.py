"""Gives the runs of this process their turns, and takes over those that no process holds."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import logging
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple, TypeVar

from session_store.database.base import Mode
from session_store.database.tasks.cancelling import mark_as_seen
from session_store.database.transaction import Row, Transaction
from session_store.errors import DatabaseError, RunFailedError, SessionBusyError, StoreError
from session_store.runs import leases
from session_store.runs.attempts import Attempt, Stop
from session_store.runs.following import watching
from session_store.runs.options import RunOptions
from session_store.runs.slots import Slots
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows, states, takeovers, turns
from session_store.storage.runs.run_rows import Lease, Status
from session_store.storage.runs.states import Change
from session_store.storage.runs.turns import Admission
from session_store.storage.store import Store
from session_store.telemetry import metrics

logger = logging.getLogger("session_store")
T = TypeVar("T")
Work = Callable[[Attempt], Awaitable[None]]
_LONGEST_POLL_SECONDS = 0.25
# A run's lease says nothing of how long it will take, so a busy session is worth asking about again soon.
_RETRY_AFTER_SECONDS = 1.0
# Each is awaited with a run's session and number, once this process has taken the run over and is done with it.
AFTER_TAKEOVER: list[Callable[[Store, SessionKey, int], Awaitable[None]]] = []


@dataclasses.dataclass
class Turn:
    """A run whose row this process holds."""

    lease: Lease
    work: Work
    # Whether its row says "running". It then has a slot too.
    is_granted: bool = False
    # The invocation to resume, for a call that brings no message.
    resumes: str | None = None
    # Whether its caller waits for it. It then runs in that caller's context, and waits only until the deadline.
    has_caller: bool = False
    deadline: float = math.inf
    abort_signal: asyncio.Event | None = None
    # Whether the work watches that signal itself.
    aborts_itself: bool = False


class Outcome(NamedTuple):
    """Of a run that this process has carried out for no caller."""

    error: Exception | None


class LostItsPlace(Exception):
    """A waiting run's row is gone, or has another holder."""


class Scheduler:
    def __init__(self, store: Store, options: RunOptions, from_the_journal: Work) -> None:
        self.store, self.options, self.from_the_journal = store, options, from_the_journal
        self.slots = Slots(options.max_concurrent_runs)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._attempts: dict[int, Attempt] = {}
        self._unattended: dict[tuple[SessionKey, int], asyncio.Task[Outcome | None]] = {}
        # For each session, the number of this process's last run, and a future that is done when that has ended.
        self._last_here: dict[SessionKey, tuple[int, concurrent.futures.Future[None]]] = {}
        self._guard = threading.Lock()
        self._closing: set[asyncio.AbstractEventLoop] = set()
        # Gets the ids of the interrupts that a run has just stored, if the runner announces them.
        self.on_asked: Callable[[SessionKey, list[str]], None] | None = None

    def detached(self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> "asyncio.Task[T]":
        """It goes on without its caller, until `close`."""
        task = asyncio.get_running_loop().create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(mark_as_seen)
        return task

    async def close(self) -> None:
        loop, ends_at = asyncio.get_running_loop(), time.monotonic() + self.options.shutdown_seconds
        self._closing.add(loop)
        try:
            while tasks := {task for task in list(self._tasks) if task.get_loop() is loop and not task.done()}:
                try:
                    await asyncio.wait(tasks, timeout=max(0, ends_at - time.monotonic()))
                finally:
                    for task in tasks:
                        task.cancel()
                await asyncio.wait(tasks)
        finally:
            self._closing.discard(loop)

    def busy(
        self, key: SessionKey, cause: str | None = None, kind: type[SessionBusyError] = SessionBusyError
    ) -> SessionBusyError:
        error = kind(key.session_id, _RETRY_AFTER_SECONDS, cause)
        metrics.count_if_refusal(error, metrics.database_attributes(self.store.database))
        return error

    # A turn

    async def carry_out(self, turn: Turn) -> None:
        """Waits for the turn, and does its work under the lease."""
        with self._in_line(turn.lease) as ahead_here:
            try:
                if not turn.is_granted:
                    await self._wait(turn, ahead_here)
                if turn.is_granted:
                    await self._attempt(turn)
            finally:
                if turn.is_granted:
                    self.slots.give_back()

    @contextlib.contextmanager
    def _in_line(self, lease: Lease) -> Iterator[concurrent.futures.Future[None] | None]:
        """Yields the end of the run before it in this process. Until then it need not poll."""
        ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        ended.set_running_or_notify_cancel()
        with self._guard:
            ahead = self._last_here.get(lease.key)
            if is_last := ahead is None or ahead[0] <= lease.number:
                self._last_here[lease.key] = lease.number, ended
        try:
            yield ahead[1] if ahead and is_last and ahead[0] < lease.number else None
        finally:
            with self._guard:
                if self._last_here.get(lease.key) == (lease.number, ended):
                    del self._last_here[lease.key]
            ended.set_result(None)

    async def _wait(self, turn: Turn, ahead_here: concurrent.futures.Future[None] | None) -> None:
        """Grants the turn, unless it is aborted or has nothing to do. Its row is then given up."""
        lease, database, loop = turn.lease, self.store.database, asyncio.get_running_loop()
        waiting, is_lost, admission = loop.create_task(self._until_granted(turn, ahead_here)), False, None

        async def on_renewal(row: Row | None) -> None:
            nonlocal is_lost
            if is_lost := row is None:
                loop.call_soon_threadsafe(waiting.cancel)

        aborted = [loop.create_task(turn.abort_signal.wait())] if turn.abort_signal else []
        try:
            with leases.renewed(database, lease, self.options.renewal_seconds, on_renewal):
                await asyncio.wait([waiting, *aborted], return_when=asyncio.FIRST_COMPLETED)
            if is_lost:
                raise LostItsPlace
            admission = waiting.result() if waiting.done() else None
        finally:
            for task in (waiting, *aborted):
                task.cancel()
            await asyncio.wait([waiting])
            if admission is not Admission.GRANTED:
                await self._leave(turn, has_nothing_to_do=admission is Admission.NOTHING_TO_DO)

    async def _leave(self, turn: Turn, *, has_nothing_to_do: bool) -> None:
        if turn.is_granted:
            turn.is_granted = False
            self.slots.give_back()
        if turn.has_caller:
            changes = [Change.WITHDRAW]
        else:  # Its start may have been stored just now.
            changes = [Change.SKIP] if has_nothing_to_do else [Change.PASS_ON, Change.HAND_BACK]

        def leave(tx: Transaction) -> None:
            for change in changes:
                states.change(tx, turn.lease.where, change, new_holder=0, seconds=0)

        try:
            await self.store.database.write(leave)
        except StoreError as error:
            logger.warning("A run could not give its place back, which lapses by itself: %s", error)

    async def _until_granted(self, turn: Turn, ahead_here: concurrent.futures.Future[None] | None) -> Admission:
        admission = Admission.QUEUED
        while admission is Admission.QUEUED:
            await self._until_at_the_front(turn, ahead_here)
            try:
                async with asyncio.timeout(_seconds_until(turn.deadline)):
                    await self.slots.take()
            except TimeoutError:
                raise self.busy(turn.lease.key, "this runner is at its max_concurrent_runs") from None
            try:
                renewed_at = time.monotonic()
                admission = await self.store.database.write(lambda tx: turns.start(tx, turn.lease, turn.resumes))
                turn.lease.renewed_at = renewed_at
            finally:
                if admission is not Admission.GRANTED:
                    self.slots.give_back()
        if admission is Admission.GONE:
            raise LostItsPlace
        turn.is_granted = admission is Admission.GRANTED
        return admission

    async def _until_at_the_front(self, turn: Turn, ahead_here: concurrent.futures.Future[None] | None) -> None:
        """Each run looks only at the one before it, and steps in if nobody holds that. It holds no connection."""
        key, database, options = turn.lease.key, self.store.database, self.options
        pause, next_help, where = 0.01, 0.0, key.where | {"item": turn.lease.number}
        may_wait = options.when_busy == "wait" or not turn.has_caller
        local_end = asyncio.wrap_future(ahead_here) if ahead_here else None
        while True:
            if may_wait and local_end and not local_end.done():
                longest = min(options.lease_seconds, turn.deadline - time.monotonic())
                await asyncio.wait([local_end], timeout=max(0, longest))
            ahead = next(iter(await database.query(run_rows.AHEAD, where)), None)
            if ahead is None or ahead.end_time is not None:
                return
            if not run_rows.is_alive(ahead) and (began := time.monotonic()) >= next_help:
                helping = self.take_over(ahead)
                if not (ahead.status == Status.WAITING and run_rows.will_go_on(ahead)):
                    outcome = await asyncio.shield(helping)
                    turn.deadline += time.monotonic() - began
                    # If this code does not fit the run, it is no use to try again at once.
                    next_help = time.monotonic() + (options.renewal_seconds if outcome and outcome.error else 0)
                    if outcome or ahead.status == Status.WAITING:
                        continue
            elif time.monotonic() >= turn.deadline or not (
                may_wait or await database.read(functools.partial(turns.is_closing, run=ahead))
            ):
                raise self.busy(key)
            await asyncio.sleep(max(0, min(random.uniform(0.5, 1) * pause, turn.deadline - time.monotonic())))
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)

    async def _attempt(self, turn: Turn) -> None:
        holder = turn.lease.holder
        attempt = self._attempts[holder] = Attempt(self.store, turn.lease, self.options, has_caller=turn.has_caller)
        if self.on_asked:
            turn.lease.announces, attempt.on_asked = True, functools.partial(self.on_asked, turn.lease.key)
        context = contextvars.copy_context() if turn.has_caller else contextvars.Context()
        try:
            await attempt.run(turn.work, context, turn.abort_signal, aborts_itself=turn.aborts_itself)
        finally:
            watching.wake(self.store, turn.lease.key)
            if attempt.stopped is Stop.CANCELLED and not attempt.is_settled:
                self.detached(self._store_cancel(attempt))
            else:
                del self._attempts[holder]

    async def _store_cancel(self, attempt: Attempt) -> None:
        """As soon as the database is back. The run would otherwise be recovered."""
        try:
            while not attempt.is_settled:
                with contextlib.suppress(DatabaseError):
                    await attempt.settle(Mode.ONE_WRITE)
                await asyncio.sleep(0 if attempt.is_settled else _LONGEST_POLL_SECONDS)
        finally:
            del self._attempts[attempt.lease.holder]

    # Runs without a caller

    def unattended(self, turn: Turn) -> "asyncio.Task[Outcome | None]":
        return self._once(turn.lease.key, turn.lease.number, self._logging_errors(turn), replace=True)

    def take_over(self, run: Row) -> "asyncio.Task[Outcome | None]":
        """For a run whose lease has lapsed. The result is None if another replica was first."""
        return self._once(SessionKey.of(run), run.number, self._take_over(run), replace=False)

    async def _take_over(self, run: Row) -> Outcome | None:
        if outcome := await self._claim_and_carry_out(run):
            for tell in AFTER_TAKEOVER:
                await tell(self.store, SessionKey.of(run), run.number)
        return outcome

    def is_taken_over(self, run: Row) -> bool:
        return (SessionKey.of(run), run.number) in self._unattended

    def _once(
        self, key: SessionKey, number: int, work: Coroutine[Any, Any, Outcome | None], *, replace: bool
    ) -> "asyncio.Task[Outcome | None]":
        name = key, number
        task = self._unattended.get(name)
        if task and not (replace or task.done()) and task.get_loop() is asyncio.get_running_loop():
            work.close()
            return task
        task = self._unattended[name] = self.detached(work, contextvars.Context())
        task.add_done_callback(lambda done: self._unattended.get(name) is done and self._unattended.pop(name))
        return task

    async def _claim_and_carry_out(self, run: Row) -> Outcome | None:
        database, options, key, holder = self.store.database, self.options, SessionKey.of(run), run_rows.new_holder()
        if own := self._attempts.get(run.holder):
            # It lives in this very process. Its lease has lapsed while the database could not be reached.
            await run_rows.renew(database, own.lease)
            return None

        def claim(tx: Transaction) -> takeovers.Claim | None:
            codec = self.store.codec
            return takeovers.claim(tx, codec, key, run.number, holder, options.lease_seconds, options.max_attempts)

        claimed, needs_slot = None, run.status == Status.RUNNING
        if needs_slot:
            await self.slots.take()
        try:
            if asyncio.get_running_loop() not in self._closing:
                claimed = await database.write(claim)
        finally:
            is_granted = bool(claimed and claimed.lease and claimed.run.status == Status.RUNNING)
            if needs_slot and not is_granted:
                self.slots.give_back()
        if claimed is None:
            return None
        if claimed.lease is None:
            if claimed.run.error:
                logger.error("Run %d of the %s is %s. %s.", run.number, key, claimed.run.status, claimed.run.error)
            return Outcome(None)
        if is_granted and not needs_slot:
            await self.slots.take()
        return await self._logging_errors(Turn(claimed.lease, self.from_the_journal, is_granted))

    async def _logging_errors(self, turn: Turn) -> Outcome:
        try:
            await self.carry_out(turn)
        except LostItsPlace:
            pass
        except RunFailedError as error:
            logger.error("%s", error)
            return Outcome(error)
        except Exception as error:
            logger.exception("Run %d of the %s has failed.", turn.lease.number, turn.lease.key)
            return Outcome(error)
        return Outcome(None)

    async def cancel(self, key: SessionKey, number: int | None) -> bool:
        """An attempt of this process is stopped first, so that it stops even if the database is away."""

        def stop(holds: Callable[[Lease], bool]) -> bool:
            own = [each for each in list(self._attempts.values()) if holds(each.lease) and not each.is_over]
            for attempt in own:
                attempt.stop(Stop.CANCELLED)
            return bool(own)

        await self.store.prepare()
        stopped = [a.lease for a in list(self._attempts.values()) if a.lease.key == key and not a.stopped]
        if number is None and stopped:
            number = stopped[0].number
        was_here = stop(lambda lease: (lease.key, lease.number) == (key, number))
        try:
            run = await self.store.database.write(
                lambda tx: takeovers.request_cancel(tx, self.store.codec, key, number)
            )
        except DatabaseError:
            if was_here:
                return True
            raise
        if run:
            stop(lambda lease: lease.holder == run.holder)
        return was_here or run is not None


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(0, deadline - time.monotonic())
