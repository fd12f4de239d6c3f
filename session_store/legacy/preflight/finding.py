"""The commands that the preflight checks for, and its findings."""

import enum
from typing import Literal, NamedTuple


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
        severity: A `blocker` stops the command before any change. A `warning` does not.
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
        return f"{self.severity.capitalize()} [{self.code}]: {self.message} Remedy: {self.remedy}"


def blocker_if(is_blocker: bool, code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "blocker" if is_blocker else "warning", message, remedy)


def blocker(code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "blocker", message, remedy)


def warning(code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "warning", message, remedy)


TIME_ZONE = "time-zone"
HIDDEN_ROWS, CANNOT_READ = "hidden-rows", "cannot-read"


def sees_every_row(findings: list[Finding]) -> bool:
    """If not, counting or decoding ADK's rows would fail or mislead."""
    return not any(finding.code in (HIDDEN_ROWS, CANNOT_READ) for finding in findings)
