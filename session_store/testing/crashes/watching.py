"""All that the sweep knows of the store's insides: it watches steps and writes, and ends a dead process's lease."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.adk.steps import QUEUE_EVENT
from session_store.intercept.places import Place, Work, here, in_words
from session_store.runs import idempotency
from session_store.runs.journaled import JournaledAttempt
from session_store.runs.recovery.changes.lasting import LastingChanges
from session_store.runs.recovery.changes.state import TrackedState
from session_store.runs.recovery.history import SessionHistory
from session_store.runs.recovery.journal import Journal
from session_store.runs.recovery.outcomes import Outcomes
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.store import Store
from session_store.testing.crashes.points import start_counting
from session_store.testing.crashes.steering import Course, Mark, Steering, held_after_each_await
from session_store.testing.crashes.trail import (
    CrashPoint,
    EventGiven,
    EventPlace,
    EventSeen,
    JournalRead,
    KeyAsked,
    Moment,
    PointKind,
    StepId,
    StepSeen,
    WriteBegan,
    WriteEnded,
    is_checkpoint,
    masked,
)
from session_store.testing.processes.notes import write_note

_END_LEASES = tables.runs.update().where(run_rows.OF_SESSION, tables.runs.c.end_time.is_(None)).values(lease_until=0)
Items = AsyncGenerator[Any, None]
_NO_MORE = object()


async def end_leases(service: ColumnSessionService, app_name: str, user_id: str, session_id: str) -> None:
    """Of this one session, whose process is known to be dead."""
    where = SessionKey(app_name, user_id, session_id).where
    await (await store_of(service)).database.write(lambda tx: tx.execute(_END_LEASES, where))


def _id_of(place: Place) -> StepId:
    return StepId(place.journal.run, place.address, in_words(place.address))


def _kind_and_source(event: Event) -> tuple[str, str]:
    actions = event.actions
    kind = "checkpoint" if is_checkpoint(actions.agent_state) else "summary" if actions.compaction else "event"
    return kind, masked(f"{event.branch} {event.node_info.path or event.author}")


def _place_of(event: Event, session: Session) -> EventPlace:
    alike = _kind_and_source(event)
    return EventPlace(*alike, list(map(_kind_and_source, session.events)).count(alike))


def _current_step() -> StepId:
    place = here.get()
    return _id_of(place.step or place) if place else StepId(0, "", "code outside the run")


class Watcher:
    """It changes classes for good, as its process ends with the conversation."""

    def __init__(self, app: str, fatal: CrashPoint | None, course: Course | None) -> None:
        self._app, self._points, self._steering = app, start_counting(fatal, self._touch), Steering(course)
        self._writes = itertools.count()
        self._places: dict[str, EventPlace] = {}
        self._counts: collections.Counter[tuple[StepId, Moment]] = collections.Counter()
        # Steps that have touched nothing since their last `await`.
        self._untouched: set[StepId] = set()
        self._thread = threading.current_thread()
        self._replace(TrackedState, "_read", self._use_state)
        self._replace(TrackedState, "__setitem__", self._use_state)
        self._replace(LastingChanges, "_note_writes", self._note_lasting)
        self._replace(LastingChanges, "_note_changes_in_place", self._note_lasting)
        self._replace(SessionHistory, "note_progress", self._note_progress)
        self._replace(Journal, "perform", self._perform)
        self._replace(Journal, "arrange", self._arrange)
        self._replace(Outcomes, "_finish_again", self._finish_again)
        self._replace(ColumnSessionService, "append_event", self._append_event)
        self._replace(InvocationContext, QUEUE_EVENT, self._queue_event)
        self._replace(Store, "append", self._append)
        self._replace(journal_rows, "read_steps", self._read_journal)
        self._replace(idempotency, "key_place", self._key_place)
        if course and any(isinstance(mark.step, EventPlace) for mark in course.marks):
            # A step would wait for the journal's write, and that for an append which is being delayed.
            self._replace(JournaledAttempt, "store", lambda *_: asyncio.sleep(0))

    @staticmethod
    def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: replacement(original, *arguments, **options))

    async def _queue_event(self, original: Any, invocation: InvocationContext, event: Event) -> None:
        """The runner stores events in the order of this queue."""
        if isinstance(invocation.session_service, ColumnSessionService) and not event.partial:
            await self._steering.before_event(Mark(_place_of(event, invocation.session), Moment.BEGAN))
        await original(invocation, event)

    async def _append_event(self, original: Any, service: Any, session: Session, event: Event) -> Any:
        if session.app_name == self._app and not event.partial:
            self._places[event.id] = _place_of(event, session)
            await self._at_an_event(event.id, Moment.BEGAN)
        await original(service, session, event)
        await self._at_an_event(event.id, Moment.LEFT)  # A recovery that is still catching up writes it later.
        return event

    async def _at_an_event(self, event_id: str, moment: Moment) -> None:
        if place := self._places.pop(event_id, None) if moment is Moment.LEFT else self._places.get(event_id):
            await self._steering.before_event(mark := Mark(place, moment))
            self._steering.passed(mark)
            write_note(EventSeen(place, event_id, moment))

    async def _append(self, original: Any, store: Store, key: Any, seen: Any, events: Any, lease: Any = None) -> Any:
        if key.app_name != self._app:
            return await original(store, key, seen, events, lease)
        row = lease.page.position if lease and lease.page and lease.page.pieces else None
        write_note(write := WriteBegan(next(self._writes), [event.row.id for event in events], row))
        appended = await original(store, key, seen, events, lease)
        write_note(WriteEnded(write))
        what = "the journal"
        if events:
            what = f"event {appended.version.seq}, from {events[-1].row.node_path or events[-1].row.author},"
        for event in events:
            await self._at_an_event(event.row.id, Moment.LEFT)
        self._points.reach(PointKind.AFTER_A_WRITE, f"after {what} was stored")
        return appended

    def _read_journal(self, original: Any, *arguments: Any) -> Any:
        write_note(JournalRead(len(rows := original(*arguments))))
        return rows

    def _finish_again(self, original: Any, outcomes: Outcomes, work: Work, position: int) -> Any:
        write_note(StepSeen(_id_of(work.place), Moment.RESTORED))
        return original(outcomes, work, position)

    def _key_place(self, original: Any, step: Place | None, context: Any) -> Any:
        source = original(step, context)
        if step:
            write_note(KeyAsked(_id_of(step), repr(source)))
        return source

    def _arrange(self, original: Any, journal: Journal, place: Place, *rest: Any) -> Items:
        return self._until_left(_id_of(place), original(journal, place, *rest))

    async def _perform(self, original: Any, journal: Journal, work: Work) -> Items:
        step, has_run = _id_of(work.place), False

        def run() -> Items:
            nonlocal has_run
            has_run = True
            return self._run(step, work.run)

        write_note(StepSeen(step, Moment.REACHED, work.invocation and work.invocation.branch))
        watched = self._until_left(step, original(journal, dataclasses.replace(work, run=run)))
        async with contextlib.aclosing(watched):
            async for item in watched:
                yield item
        if not has_run:
            self._points.reach(PointKind.WHILE_CATCHING_UP, f"after the journal had answered for {step.words}")

    def _note_lasting(self, original: Any, *arguments: Any) -> Any:
        if has_noted := original(*arguments):
            write_note(StepSeen(_id_of(next(each for each in arguments if isinstance(each, Place))), Moment.LASTS))
        return has_noted

    def _note_progress(self, original: Any, history: SessionHistory, events: list[Event]) -> None:
        for event in events:
            if place := history.repeats.place_of(event):
                write_note(StepSeen(_id_of(place), Moment.LASTS))
                write_note(EventGiven(_id_of(place), masked(event.node_info.path or event.author)))
        original(history, events)

    def _use_state(self, original: Any, *arguments: Any) -> Any:
        self._touch()
        return original(*arguments)

    def _touch(self) -> StepId:
        if (step := _current_step()) in self._untouched and threading.current_thread() is self._thread:
            self._untouched.remove(step)
            self._pass(step, Moment.TOUCHED)
        return step

    def _pass(self, step: StepId, moment: Moment) -> None:
        self._steering.skip_touches_before(mark := Mark(step, moment, self._counts[step, moment]))
        self._steering.passed(mark)
        self._counts[step, moment] += 1
        write_note(StepSeen(step, moment))

    async def _run(self, step: StepId, run: Callable[[], Items]) -> Items:
        async def go_on() -> None:
            await self._steering.before_going_on(step)
            self._untouched.add(step)

        async def end(moment: Moment) -> None:
            self._steering.skip_touches_before(mark := Mark(step, Moment.RETURNED))
            await self._steering.until(mark)
            self._steering.passed(mark)
            write_note(StepSeen(step, moment))
            self._points.reach(PointKind.AT_A_STEPS_END, f"after {step.words} had ended, and before that was stored")

        await go_on()
        self._pass(step, Moment.BEGAN)
        await go_on()
        try:
            async with contextlib.aclosing(run()) as items:
                while (item := await held_after_each_await(anext(items, _NO_MORE), go_on)) is not _NO_MORE:
                    self._pass(step, Moment.GAVE)
                    yield item
                    await go_on()
        except (asyncio.CancelledError, GeneratorExit):
            write_note(StepSeen(step, Moment.CANCELLED))
            raise
        except Exception:
            await end(Moment.RAISED)
            raise
        await end(Moment.RETURNED)

    async def _until_left(self, step: StepId, items: Items) -> Items:
        async def leave() -> None:
            await self._steering.until(mark := Mark(step, Moment.LEFT))
            self._steering.passed(mark)
            write_note(StepSeen(step, Moment.LEFT))

        try:
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item
        except Exception:
            await leave()
            raise
        await leave()
