"""Makes the parallel branches of a whole run finish in a given order.

It only delays steps and appends, so whatever comes of it is something that can happen without a crash.
"""

import asyncio
import dataclasses
from typing import NamedTuple

from session_store.testing.crashes.trail import EventPlace, StepId

# A run that cannot follow the order goes on freely after this long.
_PATIENCE_SECONDS = 3.0


class Mark(NamedTuple):
    step: StepId | EventPlace
    # False for the end of the step's own code, and True for the moment when ADK has all of its result.
    # For an event, as in `EventSeen`.
    is_leaving: bool
    # For the moment when it gives an item, and not for its end: which one, from 0.
    item: int | None = None


@dataclasses.dataclass(frozen=True)
class Course:
    marks: list[Mark]
    # Steps that start others, or that were cancelled. They begin at once. The rest run one at a time.
    begin_at_once: set[StepId]
    # The time that ADK gets to act on one result before it gets the next.
    pause_seconds: float


class Steering:
    def __init__(self, course: Course | None) -> None:
        self._course = course or Course([], set(), 0)
        self._turns = {mark: asyncio.Event() for mark in self._course.marks}
        self._passed: set[Mark] = set()
        self._next, self._is_free = 0, asyncio.Event()
        self._advance()

    async def before_item(self, step: StepId, item: int) -> None:
        """Before the step works on towards this item, or towards its end."""
        if step not in self._course.begin_at_once:
            mark = Mark(step, is_leaving=False, item=item)
            await self.until(mark if mark in self._turns else Mark(step, is_leaving=False))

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
        if mark.is_leaving and mark in self._turns and self._course.pause_seconds:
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
