"""The journal's format: lines of JSON, each a list that begins with its kind. Lines are only ever added.

A `position` counts the lines of the ordered kinds, which a later attempt passes in the same order.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

from session_store.events.jsontext import dumps, loads
from session_store.storage.runs import journal_rows, turns
from session_store.storage.runs.journal_rows import JournalPage

Line = list[Any]


class LineKind(enum.StrEnum):
    # The number of the session's events when the request arrived.
    ARRIVED = turns.ARRIVED
    # The call's arguments, and its trace.
    REQUEST = "request"
    # The number of the session's events when the run loaded it, the invocation's id, the code's outline, the trace.
    FOUND = "found"
    # Ordered. Each has an address, the seconds since the ordered line before it, and one value.
    START = "start"  # The digest of the place's input.
    END = "end"  # The step's items, its effects and its outcome.
    # As END, for a step whose code must run again all the same, because ADK keeps track of what it has started.
    OUTCOME = "outcome"
    LEFT = "left"  # A node has handed its result to what started it.
    TIMEOUT = "timeout"  # A node is cancelled, because its time is up.
    STATE = "state"  # Values that others have changed, or that hold the lasting changes of running steps.
    # A state key, and its value before the run first touched it. The value is left out if the key was not set.
    WAS = "was"
    # Lasting writes of a running step: its address, the key, the value that it had found if any, and their number.
    SAW = "saw"
    # The same for a value that it has changed in place: the content before each change, or null if that is not known.
    CHANGED = "changed"
    # A stored event: its id, what a repeat of it is recognised by, the address that it came from, and the keys for
    # which it held the state's own list or dict.
    EVENT = journal_rows.EVENT
    # The result of a call inside a step.
    NOTE = "note"
    # The step that an idempotency key of the short form belongs to.
    CLAIM = "claim"
    # The positions that a retry passes over, because they are the run's failure.
    UNDO = "undo"
    # When an attempt first found that its code does not fit, and the number of ordered lines at that time.
    UNFIT = "unfit"


ORDERED = (LineKind.START, LineKind.END, LineKind.OUTCOME, LineKind.LEFT, LineKind.TIMEOUT, LineKind.STATE)


@dataclasses.dataclass
class Recorded:
    """What earlier attempts have stored."""

    # How many rows that takes.
    rows: int = 0
    ordered: list[Line] = dataclasses.field(default_factory=list)
    others: dict[str, list[Line]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    @classmethod
    def parse(cls, pieces: list[str]) -> "Recorded":
        recorded = cls(len(pieces))
        for line in map(loads, "".join(pieces).split("\n")[:-1]):
            if line[0] in ORDERED:
                recorded.ordered.append(line)
            else:
                recorded.others[line[0]].append(line[1:])
        return recorded

    def last(self, kind: LineKind) -> Line | None:
        return self.others[kind][-1] if self.others[kind] else None


def to_page(lines: Iterable[Line], position: int) -> JournalPage:
    return JournalPage.of("".join([dumps(line) + "\n" for line in lines]), position)


class Pending:
    """The lines that are not stored yet. They go with the run's next write."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._lines: list[Line] = []
        # Whether no step may start before they are stored; and whether no step but a model call may.
        self.holds_up_steps = self.holds_up_effects = False

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    def add(self, kind: LineKind, *values: Any) -> None:
        self._lines.append([str(kind), *values])

    def page(self, more: Iterable[Line] = ()) -> tuple[JournalPage, int]:
        """With the number of lines to give to `stored`. A page that is sent again replaces the first."""
        return to_page([*self._lines, *more], self.rows), len(self._lines)

    def stored(self, page: JournalPage, count: int) -> None:
        self.rows += len(page.pieces)
        del self._lines[:count]
        if not self._lines:
            self.holds_up_steps = self.holds_up_effects = False
        else:
            self.holds_up_steps &= any(
                line[0] in (LineKind.END, LineKind.OUTCOME, LineKind.NOTE) for line in self._lines
            )
