"""The notes that a process of the sweep leaves behind."""

import dataclasses
import enum
import re
from typing import Any, NamedTuple

from session_store.testing.processes.notes import Note
from session_store.testing.support.events import PlainEvent

# A UUID, or an idempotency key.
RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


def is_checkpoint(agent_state: dict[str, Any] | None) -> bool:
    return "nodes" in (agent_state or ())


def masked(text: str | None) -> str:
    return RANDOM_ID.sub("<id>", text or "")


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
    # It has used the state or had an effect, for the first time since its last `await`.
    TOUCHED = enum.auto()
    # An event, or a piece of an answer.
    GAVE = enum.auto()
    # What it has done so far is in the next write, and is not undone if the step is cut off.
    LASTS = enum.auto()
    RETURNED = enum.auto()
    RAISED = enum.auto()
    CANCELLED = enum.auto()
    # The journal has given back what it had changed.
    RESTORED = enum.auto()
    # ADK has all of its result.
    LEFT = enum.auto()


@dataclasses.dataclass(frozen=True)
class StepSeen(Note):
    step: StepId
    moment: Moment
    branch: str | None = None


class EventPlace(NamedTuple):
    """Unlike its id, it is the same in every conversation."""

    # "event", "summary" or "checkpoint".
    kind: str
    source: str
    # How many events of that kind and source have come before it.
    number: int


@dataclasses.dataclass(frozen=True)
class EventSeen(Note):
    place: EventPlace
    event_id: str
    # BEGAN when its content is copied, and LEFT when its changes reach the state.
    moment: Moment


@dataclasses.dataclass(frozen=True)
class EventGiven(Note):
    step: StepId
    # The event's node, or else its author.
    source: str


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
    event_ids: list[str]
    # The first of the journal's rows that it writes, if any.
    journal_row: int | None


@dataclasses.dataclass(frozen=True)
class WriteEnded(Note):
    write: WriteBegan


@dataclasses.dataclass(frozen=True)
class JournalRead(Note):
    rows: int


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
