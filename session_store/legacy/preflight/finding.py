"""The commands that the preflight checks for, and its findings."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from session_store.errors import InvalidInputError

TIME_ZONE, UNFINISHED_RUNS = "time-zone", "unfinished-runs"
HIDDEN_ROWS, CANNOT_READ = "hidden-rows", "cannot-read"
# The codes of what a command would leave behind. Each blocks it, unless the operator accepts that loss.
LOSSES = (
    "added-column",
    "outgoing-foreign-key",
    "own-constraint",
    "own-foreign-key",
    "own-trigger",
    "own-view",
    "partitioned",
    "policies-not-copied",
    "publication",
    "publication-left-behind",
    "set-aside",
    "state-conflict",
    UNFINISHED_RUNS,
    "unseen-view",
)


class CommandKind(enum.Enum):
    """What is about to run. The same fact may block one command, and not matter to another."""

    UPGRADE = "upgrade, or finish"
    UPGRADE_LIVE = "upgrade --live"
    ROLLBACK = "rollback"
    DROP_LEGACY = "drop-legacy"

    @property
    def copies(self) -> bool:
        return self in (CommandKind.UPGRADE, CommandKind.UPGRADE_LIVE)


class Finding(NamedTuple):
    """Something that the preflight found.

    Attributes:
        code: Its kind, such as `hidden-rows`.
        severity: A `blocker` stops the command before any change. A `warning` does not: it costs only time or room,
            or it was accepted.
        message: What was found, and what would follow from it.
        remedy: What to do about it.
    """

    code: str
    severity: Literal["blocker", "warning"]
    message: str
    remedy: str

    @property
    def is_blocker(self) -> bool:
        """Whether it stops the command."""
        return self.severity == "blocker"

    def __str__(self) -> str:
        can_accept = self.is_blocker and self.code in LOSSES
        other_way = f" Or go on all the same with --accept {self.code}." if can_accept else ""
        return f"{self.severity.capitalize()} [{self.code}]: {self.message} Remedy: {self.remedy}{other_way}"


def blocker_if(is_blocker: bool, code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "blocker" if is_blocker else "warning", message, remedy)


def blocker(code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "blocker", message, remedy)


def warning(code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "warning", message, remedy)


def checked_codes(accept: str | Iterable[str]) -> frozenset[str]:
    codes = frozenset([accept] if isinstance(accept, str) else accept)
    if unknown := sorted(map(repr, codes.difference(LOSSES))):
        raise InvalidInputError(f"--accept does not take {', '.join(unknown)}. It takes: {', '.join(LOSSES)}.")
    return codes


def with_accepted(findings: Iterable[Finding], codes: frozenset[str]) -> list[Finding]:
    return [each._replace(severity="warning") if each.code in codes else each for each in findings]


def sees_every_row(findings: list[Finding]) -> bool:
    """If not, counting or decoding ADK's rows would fail or mislead."""
    return not any(finding.code in (HIDDEN_ROWS, CANNOT_READ) for finding in findings)
