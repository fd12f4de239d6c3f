"""Makes a later attempt pass the journal's ordered lines in their first order, and holds new work back until then."""

import asyncio
import collections
import time
from collections.abc import Callable, Iterator
from typing import Any

from session_store.runs.recovery.records import LineKind, Pending, Recorded

# After a node has handed over its result, ADK needs a few passes of the event loop to act on it. The next line waits
# that long, or ADK would take two results for simultaneous that were not.
_PASSES_AFTER_A_NODE = 10


def addresses_above(address: str) -> Iterator[str]:
    while address := address.rpartition("/")[0]:
        yield address


class Order:
    def __init__(self, recorded: Recorded, pending: Pending, restore: Callable[[Any, int], None]) -> None:
        self.lines, self._pending, self._restore = list(recorded.ordered), pending, restore
        self._recorded = len(self.lines)
        undone = {position for [positions] in recorded.others[LineKind.UNDO] for position in positions}
        finished = {line[1] for n, line in enumerate(self.lines) if line[0] == LineKind.END and n not in undone}
        self._positions: dict[tuple[str, str], int] = {}
        # For each address, the last position of a line below it.
        self._last_below: dict[str, int] = {}
        self._passed = undone
        for position, (kind, address, *_) in enumerate(self.lines):
            above = list(addresses_above(address))
            if not finished.isdisjoint(above):  # A finished step stands for all that it has started.
                self._passed.add(position)
            elif position not in undone:
                self._positions[kind, address] = position
                self._last_below.update(dict.fromkeys(above, position))
        self._next, self._last_reached = 0, -1
        self._waiting: dict[int, list[asyncio.Future[None]]] = collections.defaultdict(list)
        self._last_line_at = time.monotonic()
        self.on_passed_all: Callable[[], None] = lambda: None

    def begin(self) -> None:
        self._advance()

    @property
    def is_passed(self) -> bool:
        """Whether all that earlier attempts have done has been gone through."""
        return self._next >= self._recorded

    def position_of(self, kind: LineKind, address: str) -> int | None:
        return self._positions.get((kind, address))

    def has_finished(self, address: str) -> bool:
        return any((LineKind.END, each) in self._positions for each in (address, *addresses_above(address)))

    def has_lines_below(self, address: str) -> bool:
        """Of those that are still to be passed."""
        return self._last_below.get(address, -1) >= self._next

    def has_reached_all_below(self, address: str) -> bool:
        return self._last_below.get(address, -1) <= self._last_reached

    def add(self, kind: LineKind, address: str, value: Any) -> int:
        now = time.monotonic()
        seconds, self._last_line_at = round(now - self._last_line_at), now
        self._pending.add(kind, address, seconds, value)
        # Only the outcome is looked at again.
        self.lines.append([kind, address, seconds, {"outcome": value["outcome"]} if kind is LineKind.END else None])
        return len(self.lines) - 1

    async def until(self, position: int | None = None) -> None:
        """Waits until all lines before the position are passed. By default all that earlier attempts have stored."""
        position = self._recorded if position is None else min(position, self._recorded)
        if self._next < position:
            turn = asyncio.get_running_loop().create_future()
            self._waiting[position].append(turn)
            await turn

    async def forever(self) -> None:
        """For a step that was cancelled in its first attempt, until the same cause cancels it again."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting[-1].append(turn)
        await turn

    def mark_passed(self, position: int) -> None:
        self._last_reached = max(self._last_reached, position if position <= self._next else -1)
        if self.lines[position][0] == LineKind.LEFT:
            self._later(_PASSES_AFTER_A_NODE, position)
        else:
            self._later(0, position)

    def _later(self, passes: int, position: int) -> None:
        if passes and position + 1 < self._recorded and self.lines[position + 1][0] != LineKind.START:
            asyncio.get_running_loop().call_soon(self._later, passes - 1, position)
        else:
            self._passed.add(position)
            self._advance()

    def _advance(self) -> None:
        was_at = self._next
        while not self.is_passed and (self._next in self._passed or self.lines[self._next][0] == LineKind.STATE):
            if self.lines[self._next][0] == LineKind.STATE:
                self._restore(self.lines[self._next][3], self._next)
            self._next += 1
        if self.is_passed:
            passed_all, self.on_passed_all = self.on_passed_all, lambda: None
            passed_all()
        for position in range(was_at + 1, self._next + 1):
            for turn in self._waiting.pop(position, ()):
                if not turn.done():
                    turn.set_result(None)

    def first_unpassed(self) -> str | None:
        """The address that the code has yet to reach."""
        left = (
            line[1]
            for n, line in enumerate(self.lines[self._next : self._recorded], self._next)
            if n not in self._passed
        )
        return next(filter(None, left), None)

    async def until_stuck(self, patience: float) -> str | None:
        """Returns the address that nothing reaches while others wait for it, or None once all is passed.

        Only this is decided by time, and it can only stop the attempt.
        """
        while not self.is_passed:
            at = self._next
            await asyncio.sleep(patience + 2 * self.lines[at][2])
            await asyncio.sleep(patience / 10)  # If the event loop was blocked, others get their turn first.
            if self._next == at and any(not turn.done() for turns in self._waiting.values() for turn in turns):
                return str(self.lines[at][1])
        return None
