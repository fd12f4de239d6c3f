"""Takes a request: into its session's queue, or to the run that an earlier one has begun."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Awaitable, Callable

from google.adk.events.event import Event

from session_store import adk
from session_store.database.base import Locked, Mode
from session_store.database.tasks.locks import Locks
from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError, QueueFullError, ReplyRefusedError, RunFailedError, RunNotFoundError
from session_store.runs.following.follower import Follower
from session_store.runs.scheduler import LostItsPlace, Outcome, Scheduler, Turn, Work
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows, turns
from session_store.storage.runs.run_rows import RunInfo, Status
from session_store.storage.runs.turns import Admission, PlaceInQueue, RunRequest
from session_store.storage.shortcuts import quick_turn
from session_store.telemetry import metrics

# Even a caller that does not wait for other runs waits this long for the session's row.
_LEAST_SECONDS_FOR_THE_ROW = 2.0


@dataclasses.dataclass(frozen=True)
class Call:
    """What one call of the runner wants to do in its turn."""

    request: RunRequest
    # Gets the number of rows that the beginning of the journal has taken.
    work: Callable[[int], Work]
    # Loads or creates the session, or raises ADK's error for a missing one.
    find_session: Callable[[], Awaitable[object]]
    # Gets the stored events of a run that the call joins.
    on_joined_event: Callable[[Event], None] = lambda event: None
    abort_signal: asyncio.Event | None = None
    # Whether the work watches that signal itself.
    aborts_itself: bool = False


class Admissions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._store, self._options = scheduler, scheduler.store, scheduler.options
        # One request for each session at a time, so that a locked row cannot take up the pool.
        self._at_the_row = Locks()

    async def run(self, call: Call) -> None:
        """Returns when the call's run has ended."""
        key, deadline = call.request.key, time.monotonic() + self._options.wait_seconds
        while True:
            place = await self._admit(call, deadline)
            if place.admission is Admission.NOTHING_TO_DO:
                return
            if place.joined:
                if await self._join(call, place.joined, self._retrying(place)):
                    return
                continue
            assert place.lease
            turn = self._turn(call, place)
            turn.has_caller, turn.deadline = True, deadline
            turn.abort_signal, turn.aborts_itself = call.abort_signal, call.aborts_itself
            try:
                return await self._scheduler.carry_out(turn)
            except LostItsPlace:
                if (run := await self._find(key, place.lease.number)) and run.cancel_requested:
                    return

    async def start(self, call: Call) -> RunInfo:
        await self._store.prepare()
        await self._store.require_usable()
        place = await self._admit(call, time.monotonic() + self._options.wait_seconds)
        if place.lease and not self._retrying(place):
            self._scheduler.unattended(self._turn(call, place))
        elif place.joined and not place.lease and _is_nobodys(place.joined):
            self._scheduler.take_over(place.joined)
        return _info(place)

    async def retry(self, key: SessionKey, number: int | None) -> RunInfo:
        holder, seconds = run_rows.new_holder(), self._options.lease_seconds
        deadline = time.monotonic() + self._options.wait_seconds

        def retry(tx: Transaction) -> PlaceInQueue:
            return turns.retry(tx, self._store.codec, key, number, holder, seconds)

        place = await self._write(key, deadline, lambda: self._store.database.run(retry, Mode.ONE_TRY))
        if place.admission is Admission.NO_SESSION:
            raise adk.SessionNotFoundError(f"Session not found: {key.session_id}")
        if self._retrying(place) is None:
            if number is not None and not (place.joined and place.joined.number == number):
                raise InvalidInputError(f"Run {number} is not the last of the {key}, so it cannot be tried again.")
            last = place.joined and f"The last run of the {key} is {run_rows.status_of(place.joined)}"
            if place.joined and place.joined.status in (Status.FAILED, Status.GIVEN_UP):
                raise InvalidInputError(f"{last}, and has no journal. Resume it by its invocation id.")
            raise InvalidInputError(
                f"{last or f'The {key} has no run'}. Only a last run that failed or was given up can be tried again."
            )
        return _info(place)

    def _turn(self, call: Call, place: PlaceInQueue) -> Turn:
        assert place.lease
        is_granted = place.admission is Admission.GRANTED
        return Turn(place.lease, call.work(place.journal_rows), is_granted, call.request.resumes)

    def _retrying(self, place: PlaceInQueue) -> "asyncio.Task[Outcome | None] | None":
        if place.admission is not Admission.RETRIED:
            return None
        assert place.lease
        return self._scheduler.unattended(Turn(place.lease, self._scheduler.from_the_journal))

    async def _admit(self, call: Call, deadline: float) -> PlaceInQueue:
        """If the turn is granted, the caller has a slot."""
        request, slots, place = call.request, self._scheduler.slots, None
        while True:
            has_slot = slots.take_if_free()
            try:
                place = await self._write(request.key, deadline, functools.partial(self._take, request, has_slot))
            except ReplyRefusedError as error:
                metrics.count_if_refusal(error, metrics.database_attributes(self._store.database))
                raise
            finally:
                if has_slot and not (place and place.admission is Admission.GRANTED):
                    slots.give_back()
            if place.admission is Admission.FULL:
                cause = f"{request.max_waiting} runs are waiting (max_waiting_runs)"
                raise self._scheduler.busy(request.key, cause, QueueFullError)
            if place.admission is Admission.BUSY:
                raise self._scheduler.busy(request.key)
            if place.admission is not Admission.NO_SESSION:
                return place
            await call.find_session()

    async def _take(self, request: RunRequest, may_start: bool) -> PlaceInQueue:
        database, codec = self._store.database, self._store.codec
        if may_start and (place := await quick_turn.try_take(database, codec, request)):
            return place
        return await database.run(lambda tx: turns.take(tx, codec, request, may_start=may_start), Mode.ONE_TRY)

    async def _write(
        self, key: SessionKey, deadline: float, one_try: Callable[[], Awaitable[PlaceInQueue]]
    ) -> PlaceInQueue:
        await self._store.prepare()
        deadline = max(deadline, time.monotonic() + _LEAST_SECONDS_FOR_THE_ROW)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
                await self._at_the_row.acquire(key)
            try:
                while True:
                    with contextlib.suppress(Locked):
                        return await one_try()
                    if time.monotonic() >= deadline:
                        break
            finally:
                self._at_the_row.release(key)
        raise self._scheduler.busy(key, "its row in the database stays locked")

    async def _find(self, key: SessionKey, number: int) -> Row | None:
        return await self._store.database.run(lambda tx: run_rows.find(tx, key, number), Mode.STATEMENT)

    async def _join(self, call: Call, run: Row, retrying: "asyncio.Task[Outcome | None] | None") -> bool:
        """Gives the caller the run's events, and its error. False if the run is withdrawn before it has begun."""
        key = call.request.key
        seeing_through = asyncio.ensure_future(self._see_through(run, retrying))
        aborting = asyncio.ensure_future(self._cancel_at(call.abort_signal, run)) if call.abort_signal else None

        async def relay() -> None:
            # After a retry, the events of the failed attempt are no news.
            with contextlib.suppress(RunNotFoundError):
                follower = await Follower(self._store, key, run.number).begin(run.end_seq if retrying else None)
                async with contextlib.aclosing(follower.events()) as events:
                    async for event in events:
                        call.on_joined_event(event)

        relaying = asyncio.ensure_future(relay())
        try:
            await asyncio.wait([relaying, seeing_through], return_when=asyncio.FIRST_EXCEPTION)
            (relaying if relaying.done() else seeing_through).result()
            ended, error = seeing_through.result()
        finally:
            for task in filter(None, (relaying, seeing_through, aborting)):
                task.cancel()
        if ended and ended.status in (Status.FAILED, Status.GIVEN_UP):
            raise error or RunFailedError(f"Run {ended.number} of the {key} is {ended.status}: {ended.error}.")
        return ended is not None

    async def _see_through(
        self, run: Row, carrying: "asyncio.Task[Outcome | None] | None"
    ) -> tuple[Row | None, Exception | None]:
        """Takes the run over whenever nobody holds it. Returns its last row, and its error if it has failed here."""
        pause = 0.01
        while True:
            outcome = await asyncio.shield(carrying) if carrying else None
            now = await self._find(SessionKey.of(run), run.number)
            if now is None or now.create_time != run.create_time:
                return None, None
            if run_rows.has_ended(now):
                return now, outcome and outcome.error
            if carrying or run_rows.is_alive(now):
                await asyncio.sleep(self._options.renewal_seconds if outcome and outcome.error else pause)
                carrying, pause = None, min(1.5 * pause, 0.25)
            else:
                carrying = self._scheduler.take_over(now)

    async def _cancel_at(self, signal: asyncio.Event, run: Row) -> None:
        await signal.wait()
        await self._scheduler.cancel(SessionKey.of(run), run.number)


def _is_nobodys(run: Row) -> bool:
    return run.end_time is None and not run_rows.is_alive(run)


def _info(place: PlaceInQueue) -> RunInfo:
    assert place.run
    return run_rows.to_info(place.run)
