"""What the commands return."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from session_store.legacy.ledger import Problem
from session_store.terminal import as_time, printable

MOST_NAMED = 1000
OnProgress = Callable[[str, int, int], None]


class Progress:
    """Tells a callback the step's name, how much is done and how much there is."""

    def __init__(self, callback: OnProgress | None) -> None:
        self._callback = callback
        self._step, self._done, self._total = "", 0, 0

    def begin(self, step: str, total: int = 0) -> "Progress":
        self._step, self._done, self._total = step, 0, total
        self.advance(0)
        return self

    def advance(self, sessions: int) -> None:
        self._done += sessions
        if self._callback:
            self._callback(self._step, self._done, max(self._total, self._done))


@dataclass
class Findings:
    """Counts every row, and names the first thousand."""

    count: int = 0
    rows: list[Problem] = field(default_factory=list)

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if problem not in self.rows:
                self.count += 1
                self.rows += [problem] if len(self.rows) < MOST_NAMED else []


@dataclass
class Report:
    """`counts` has what the command counted, such as `sessions`, `events` and `orphan_events`."""

    phase: str | None = None
    layout: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    unreadable: Findings = field(default_factory=Findings)
    differences: Findings = field(default_factory=Findings)
    set_aside: Findings = field(default_factory=Findings)
    paused_workflows: Findings = field(default_factory=Findings)
    added_columns: list[str] = field(default_factory=list)
    last_old_write: float | None = None
    notes: list[str] = field(default_factory=list)
    next_command: str | None = None

    @property
    def ok(self) -> bool:
        return not (self.unreadable.count or self.differences.count)

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Findings):
                return {"count": value.count, "rows": [row._asdict() for row in value.rows]}
            return value

        return {"ok": self.ok} | {each.name: plain(getattr(self, each.name)) for each in dataclasses.fields(self)}

    def lines(self) -> list[str]:
        lines = [f"Layout: {self.layout}"] if self.layout else []
        lines.append(f"Phase: {self.phase or 'no upgrade has begun'}")
        lines += [f"{name.replace('_', ' ').capitalize()}: {number:,}" for name, number in self.counts.items()]
        if self.last_old_write:
            lines.append(f"Last write by the old release: {as_time(self.last_old_write)}")
        if self.added_columns:
            lines.append(f"Your own columns, left in place and not copied: {', '.join(self.added_columns)}")
        for heading, findings in (
            ("Unreadable rows", self.unreadable),
            ("Differences", self.differences),
            ("Rows set aside, listed in store_legacy_set_aside", self.set_aside),
            ("Paused workflows that 1.x cannot resume", self.paused_workflows),
        ):
            if findings.count:
                lines += [f"{heading}: {findings.count:,}", *(f"  {row}" for row in findings.rows)]
        lines += self.notes
        lines += [f"Next: {self.next_command}"] if self.next_command else []
        return [printable(line) for line in lines]
