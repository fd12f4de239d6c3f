"""The notes that a process of the sweep leaves behind."""

import dataclasses
import enum
from typing import Any, NamedTuple

from session_store.testing.processes.notes import Note
from session_store.testing.support.events import PlainEvent


class StepId(NamedTuple):
    """It is the same in every attempt. An arranger, such as a workflow, has one too."""

    run: int
    address: str
    # For messages.
    words: str

    def holds(self, other: "StepId") -> bool:
        return self.run == other.run and other.address.startswith(f"{self.address}/")


class Moment(enum.Enum):
    # ADK has reached the step. It then either runs, or is answered from the journal.
    REACHED = enum.auto()
    BEGAN = enum.auto()
    # An event, or a piece of an answer.
    GAVE = enum.auto()
    RETURNED = enum.auto()
    RAISED = enum.auto()
    CANCELLED = enum.auto()
    # ADK has all of its result.
    LEFT = enum.auto()


@dataclasses.dataclass(frozen=True)
class StepSeen(Note):
    step: StepId
    moment: Moment
    branch: str | None = None


@dataclasses.dataclass(frozen=True)
class KeyAsked(Note):
    step: StepId
    # What `idempotency_key` makes the key from.
    source: str


@dataclasses.dataclass(frozen=True)
class Effect(Note):
    """A call of `record_effect`."""

    name: str
    key: str | None
    arguments: dict[str, Any]
    step: StepId


@dataclasses.dataclass(frozen=True)
class WriteBegan(Note):
    number: int


@dataclasses.dataclass(frozen=True)
class WriteEnded(Note):
    number: int
    event_ids: list[str]


class PointKind(enum.Enum):
    AFTER_A_WRITE = enum.auto()
    IN_AN_EFFECT = enum.auto()
    AT_A_STEPS_END = enum.auto()
    # Only in a recovery, after a step that was answered from the journal.
    WHILE_CATCHING_UP = enum.auto()


class CrashPoint(NamedTuple):
    kind: PointKind
    # Which of the process's points of that kind, from 1.
    number: int


@dataclasses.dataclass(frozen=True)
class PointReached(Note):
    point: CrashPoint
    words: str


@dataclasses.dataclass(frozen=True)
class TurnSent(Note):
    # Whether it is one of the messages and replies that were listed, and not made by `answer`.
    is_listed: bool


@dataclasses.dataclass(frozen=True)
class TurnFailed(Note):
    description: str


@dataclasses.dataclass(frozen=True)
class Stored(Note):
    """What the database holds at the end."""

    events: list[PlainEvent]
    state: dict[str, Any]
    # The status and the error of each run.
    runs: list[tuple[str, str | None]]
    # Why a recovery has not gone on, if one has not.
    stop_reason: str | None
