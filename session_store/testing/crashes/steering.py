"""Makes the parallel branches of a whole run finish in a given order.

It only delays steps and appends, so whatever comes of it is something that can happen without a crash.
"""

import asyncio
import dataclasses
import itertools
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, NamedTuple

from session_store.testing.crashes.trail import EventPlace, Moment, StepId

# A run that cannot follow the order goes on freely after this long.
_PATIENCE_SECONDS = 3.0


class Mark(NamedTuple):
    step: StepId | EventPlace
    # For a step: BEGAN, TOUCHED, GAVE, RETURNED however its code ends, or LEFT. For an event, as in `EventSeen`.
    moment: Moment
    # How often the step has come to such a moment before.
    number: int = 0


@dataclasses.dataclass(frozen=True)
class Course:
    marks: list[Mark]
    # They have no mark, and go on at once.
    unsteered: set[StepId]
    # The time that ADK gets to act on one result before it gets the next.
    pause_seconds: float


class Steering:
    def __init__(self, course: Course | None) -> None:
        self._course = course or Course([], set(), 0)
        self._turns = {mark: asyncio.Event() for mark in self._course.marks}
        self._passed: set[Mark] = set()
        self._next, self._is_free = 0, asyncio.Event()
        self._advance()

    async def before_going_on(self, step: StepId) -> None:
        """After each `await` of the step. It waits for its next mark, unless it has others to start first."""
        for mark in self._still_to_come():
            if mark.step == step:
                return await self.until(mark)
            if isinstance(mark.step, StepId) and step.holds(mark.step):
                return None
        if step not in self._course.unsteered:
            await self.until(Mark(step, Moment.RETURNED))

    def _still_to_come(self) -> Iterator[Mark]:
        return (mark for mark in self._course.marks[self._next :] if mark not in self._passed)

    def skip_touches_before(self, reached: Mark) -> None:
        """A step may need the state less often this time."""
        if reached in self._turns and reached not in self._passed:
            for mark in itertools.takewhile(lambda each: each != reached, self._still_to_come()):
                if mark[:2] == (reached.step, Moment.TOUCHED):
                    self.passed(mark)

    async def before_event(self, mark: Mark) -> None:
        if mark in self._turns:
            await self.until(mark)

    async def until(self, mark: Mark) -> None:
        """What is not on the course waits until that is over, so that a step which was cancelled is cancelled again."""
        turn = self._turns.get(mark, self._is_free)
        while not turn.is_set():
            was_at = self._next
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await turn.wait()
            except TimeoutError:
                if self._next == was_at:
                    self._passed.update(self._turns)
                    self._advance()

    def passed(self, mark: Mark) -> None:
        self._passed.add(mark)
        if mark.moment is Moment.LEFT and mark in self._turns and self._course.pause_seconds:
            asyncio.get_running_loop().call_later(self._course.pause_seconds, self._advance)
        else:
            self._advance()

    def _advance(self) -> None:
        for mark in self._course.marks[self._next :]:
            self._turns[mark].set()
            if mark not in self._passed:
                return
            self._next += 1
        self._is_free.set()


@types.coroutine
def held_after_each_await(work: Awaitable[Any], hold: Callable[[], Awaitable[None]]) -> Generator[Any, Any, Any]:
    """Awaits the work. Each time that it could go on, `hold` is awaited first."""
    inner = work.__await__()
    try:
        waits_for = inner.send(None)
        while True:
            try:
                yield waits_for
                yield from hold().__await__()
            except BaseException as error:
                waits_for = inner.throw(error)
            else:
                waits_for = inner.send(None)
    except StopIteration as end:
        return end.value
