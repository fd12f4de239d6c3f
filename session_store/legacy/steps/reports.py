"""What the commands return."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from session_store.legacy.preflight import Finding
from session_store.legacy.sync.ledger import Problem
from session_store.telemetry.progress import OnProgress as OnProgress
from session_store.telemetry.progress import Progress as Progress
from session_store.terminal import as_time, printable

MOST_NAMED = 1000


@dataclass
class Findings:
    """Rows of one kind that a command found.

    Attributes:
        count: How many there are.
        rows: The first thousand of them.
    """

    count: int = 0
    rows: list[Problem] = field(default_factory=list)

    def add(self, problems: Iterable[Problem]) -> None:
        """Counts rows that are not named here yet.

        Args:
            problems: The rows.
        """
        for problem in problems:
            if problem not in self.rows:
                self.count += 1
                self.rows += [problem] if len(self.rows) < MOST_NAMED else []


@dataclass
class Report:
    """What a command found and did.

    Attributes:
        phase: `copying`, `live`, `finished`, `rolling_back`, `rolled_back` or `dropped`. None before any upgrade.
        layout: Which of ADK's layouts the old tables have, such as `v0-18` or `v1`. None without such tables.
        counts: The `sessions`, `events`, `orphan_events`, `app_states` and `user_states` in ADK's tables. `status`
            adds `sessions_to_copy`, `events_to_copy` and `bytes_needed` while a copy lies ahead, a copy adds
            `events_copied`, and `rollback` adds `events_written_back`.
        unreadable: Rows of ADK's tables that cannot be decoded, and have not been set aside.
        differences: Rows that differ from their copies.
        set_aside: Unreadable rows that an operator chose to go on without.
        paused_workflows: After a rollback, the open interrupts of workflows that 1.x cannot resume.
        added_columns: Columns that your team added to ADK's tables, as `table.column`. They are not copied.
        last_old_write: From `status`, when the old release last wrote, in seconds since the epoch.
        notes: Remarks for the operator.
        next_command: What to do next, if anything.
        schema: On PostgreSQL, the schema of ADK's tables.
        owner: On PostgreSQL, the role that owns them.
        preflight: What the [preflight](preflight.md) found. Each has a `code`, a `severity` (`blocker` or
            `warning`), a `message` and a `remedy`.
    """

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
    schema: str | None = None
    owner: str | None = None
    preflight: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no unreadable row, no difference and no blocker."""
        return not (self.unreadable.count or self.differences.count or any(f.is_blocker for f in self.preflight))

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it.

        Returns:
            The attributes and `ok`, as plain data.
        """

        def plain(value: Any) -> Any:
            if isinstance(value, Findings):
                return {"count": value.count, "rows": [row._asdict() for row in value.rows]}
            return value

        fields = {each.name: plain(getattr(self, each.name)) for each in dataclasses.fields(self)}
        return {"ok": self.ok} | fields | {"preflight": [finding._asdict() for finding in self.preflight]}

    def lines(self) -> list[str]:
        """The report as the commands print it.

        Returns:
            Its lines, with control characters escaped.
        """
        lines = [f"Layout: {self.layout}"] if self.layout else []
        lines += [f"Schema: {self.schema}"] if self.schema else []
        lines += [f"Owner: {self.owner}"] if self.owner else []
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
        lines += map(str, self.preflight)
        lines += self.notes
        lines += [f"Next: {self.next_command}"] if self.next_command else []
        return [printable(line) for line in lines]
