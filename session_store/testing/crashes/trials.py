"""One conversation, with or without crashes, as the notes of its processes tell it."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from session_store.testing.crashes.conversation import Conversation, converse, warm_up
from session_store.testing.crashes.steering import Course, Mark
from session_store.testing.crashes.trail import (
    CrashPoint,
    Effect,
    EventGiven,
    EventPlace,
    EventSeen,
    JournalRead,
    Moment,
    PointReached,
    StepId,
    StepSeen,
    Stored,
    TurnSent,
    WriteBegan,
    WriteEnded,
)
from session_store.testing.processes.launcher import run_in_new_processes
from session_store.testing.processes.notes import KilledItself, Note, Notes, NoteT

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True

ENDINGS = (Moment.RETURNED, Moment.RAISED, Moment.CANCELLED)
ON_THE_WAY = (Moment.BEGAN, Moment.TOUCHED, Moment.GAVE)


@dataclasses.dataclass
class Trial:
    app: str
    processes: list[Notes] = dataclasses.field(default_factory=list)
    # Why the last process has failed, if it has.
    error: str | None = None

    def run(self, conversation: Conversation, points: Sequence[CrashPoint] = (), course: Course | None = None) -> None:
        """Each process is killed at the next of the points, if it gets there."""
        for fatal in (*points, None):
            call = functools.partial(converse, conversation, self.app, self.all(TurnSent), fatal, course)
            # As in production, a recovery goes through a set in another order than the process before it.
            [result] = run_in_new_processes(call, prepare=warm_up, hash_seed=1 + len(self.processes) % 2)
            if self.processes:
                _complete_last_write(self.processes[-1], result.notes)
            self.processes.append(result.notes)
            self.error = result.error
            if not result.notes.last(KilledItself):
                return

    def all(self, kind: type[NoteT]) -> list[NoteT]:
        return [note for notes in self.processes for note in notes.all(kind)]

    @property
    def stored(self) -> Stored:
        return self.all(Stored)[-1]

    @property
    def crashes(self) -> list[str]:
        return [notes.all(PointReached)[-1].words for notes in self.processes[:-1]]

    @functools.cached_property
    def steps(self) -> list[StepId]:
        """Those that have run, in order."""
        return list(dict.fromkeys(seen.step for seen in self.all(StepSeen) if seen.moment is Moment.BEGAN))

    @functools.cached_property
    def outer_steps(self) -> set[StepId]:
        """Those that have started others."""
        places = {seen.step for seen in self.all(StepSeen)}
        return {step for step in self.steps if any(map(step.holds, places))}

    @functools.cached_property
    def effects(self) -> list[Effect]:
        """Without the repeats that a key has made harmless."""
        each = {(e.step, e.name, n if e.key is None else e.key): e for n, e in enumerate(self.all(Effect))}
        return list(each.values())

    @functools.cached_property
    def cut_off_sources(self) -> set[str]:
        """Of the steps that have run again after they had stored an event."""
        given: list[EventGiven] = []
        sources = set()
        for notes in self.processes:
            began = {seen.step for seen in notes.all(StepSeen) if seen.moment is Moment.BEGAN}
            sources |= {each.source for each in given if each.step in began}
            given += Notes(before_the_last_write(notes)).all(EventGiven)
        return sources

    def racing_branches(self) -> Iterator[tuple[str | None, str | None]]:
        return ((one.branch, other.branch) for one, other in self._races())

    def _races(self) -> Iterator[tuple[StepSeen, StepSeen]]:
        """Each two steps that were under way at once."""
        for notes in self.processes:
            under_way: dict[StepId, StepSeen] = {}
            for seen in notes.all(StepSeen):
                if seen.moment is Moment.REACHED:
                    yield from ((seen, other) for step, other in under_way.items() if not step.holds(seen.step))
                    under_way[seen.step] = seen
                elif seen.moment in (Moment.LEFT, Moment.CANCELLED):
                    under_way.pop(seen.step, None)

    @functools.cached_property
    def _marks(self) -> dict[Mark, int]:
        """In the order in which they count, each with the number of the process that has passed it for good."""
        marks: dict[Mark, int] = {}
        lasting: set[Mark] = set()
        for number, notes in enumerate(self.processes):
            stored = notes if notes is self.processes[-1] else before_the_last_write(notes)
            for position, mark in _marks_in(notes):
                if mark not in lasting:
                    marks.pop(mark, None)
                    marks[mark] = number
                    if any(_makes_last(note, mark.step) for note in stored[position:]):
                        lasting.add(mark)
        return marks

    def course(self, pause_seconds: float, moments: Collection[Moment] = ()) -> Course:
        """The order in which its steps have finished for good, and have come to these `moments` on their way."""
        marks = [mark for mark in self._marks if mark.moment in (Moment.RETURNED, Moment.LEFT, *moments)]
        cancelled = {step for step in self.steps if Mark(step, Moment.RETURNED) not in self._marks}
        # The others begin when their first mark is due.
        needed = [mark for mark in marks if mark.moment is not Moment.BEGAN or mark.step in cancelled]
        return Course(needed, set() if moments else cancelled, pause_seconds)

    def course_with_appends(self, *, with_checkpoints: bool) -> Course:
        """Steps that share a value see when another's event is stored, and so does an agent that reads the events."""
        course = self.course(0, ON_THE_WAY)
        kinds = {"event", "summary", *["checkpoint"] * with_checkpoints}
        positions = {mark: position for position, mark in enumerate(course.marks)}
        after: dict[int, list[Mark]] = collections.defaultdict(list)
        for number, notes in enumerate(self.processes):
            stored = stored_ids(notes)
            lasting = len(notes if notes is self.processes[-1] else before_the_last_write(notes))
            reached = max(after, default=-1)  # No event is stored before one of an earlier attempt.
            seen = {position: mark for position, mark in _marks_in(notes, Moment.RESTORED) if position < lasting}
            for position, note in enumerate(notes):
                if position in seen and self._marks.get(seen[position], 0) <= number:
                    reached = max(reached, positions.get(seen[position], -1))
                elif isinstance(note, EventSeen) and note.event_id in stored and note.place.kind in kinds:
                    after[reached].append(Mark(note.place, note.moment))
        marks = [each for position, mark in enumerate(course.marks) for each in (mark, *after[position])]
        return dataclasses.replace(course, marks=list(dict.fromkeys([*after[-1], *marks])))

    def courses_with_a_swap(self, pause_seconds: float) -> Iterator[Course]:
        """Of two steps that end at nearly the same moment, ADK may act on the second one's result first."""
        course = self.course(pause_seconds)
        racing = {frozenset((one.step, other.step)) for one, other in self._races()}
        leaving = [mark for mark in course.marks if mark.moment is Moment.LEFT]
        for distance in (1, 2):
            for first, second in zip(leaving, leaving[distance:], strict=False):
                if frozenset((first.step, second.step)) in racing:
                    place = course.marks.index(first)
                    rest = sorted(course.marks[place:], key=lambda mark: mark.step != second.step)
                    yield dataclasses.replace(course, marks=[*course.marks[:place], *rest])


def _makes_last(note: Note, step: StepId | EventPlace) -> bool:
    """Whether what the step has done before this note is stored with it."""
    if not (isinstance(note, StepSeen) and isinstance(step, StepId) and (step == note.step or step.holds(note.step))):
        return False
    return note.moment in (*ENDINGS, Moment.LEFT, Moment.LASTS)


def _marks_in(notes: Notes, *more_ends: Moment) -> Iterator[tuple[int, Mark]]:
    counts: collections.Counter[StepSeen] = collections.Counter()
    for position, seen in enumerate(notes):
        if isinstance(seen, StepSeen) and seen.moment in (*ON_THE_WAY, Moment.LEFT):
            yield position, Mark(seen.step, seen.moment, counts[seen])
            counts[seen] += seen.moment is not Moment.LEFT
        elif isinstance(seen, StepSeen) and seen.moment in (Moment.RETURNED, Moment.RAISED, *more_ends):
            yield position, Mark(seen.step, Moment.RETURNED)


def _complete_last_write(killed: Notes, recovery: Notes) -> None:
    """The database may commit a write whose process is killed before it hears of that. The journal then has its row."""
    write, found = killed.last(WriteBegan), recovery.all(JournalRead)
    is_stored = write and found and write.journal_row is not None and write.journal_row < found[0].rows
    if write and is_stored and WriteEnded(write) not in killed:
        events = [seen for seen in killed.all(EventSeen) if seen.event_id in write.event_ids]
        killed += [WriteEnded(write), *(dataclasses.replace(seen, moment=Moment.LEFT) for seen in events)]


def stored_ids(notes: Notes) -> set[str]:
    """Of the events that this process has stored."""
    return {id for ended in notes.all(WriteEnded) for id in ended.write.event_ids}


def before_the_last_write(notes: Notes) -> list[Note]:
    """What happened before the beginning of the last write that was completed."""
    last = notes.last(WriteEnded)
    return notes[: notes.index(last.write)] if last else []
