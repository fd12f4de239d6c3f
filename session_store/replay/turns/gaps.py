"""Follows what the record lacks through a replay, so that a gap excuses only the differences that it can cause.

A *gap* is a state key whose value at the time is unknown, or a result of which the record has only a later form. A
step *depends* on the gaps that it has read, and so do the keys that it then writes.
"""

import collections
import copy
import dataclasses
import inspect
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent
from google.adk.events import Event

from session_store.intercept.isolation import is_of_a_library
from session_store.intercept.places import Place, PlaceKind, here
from session_store.replay.record import RecordedTurn, is_answer
from session_store.replay.turns.comparing import UNSET, Aspect, Difference
from session_store.testing.support.comparing import as_plain
from session_store.testing.support.turns import without_ids

_ADKS_OWN = ("temp:adk_", "temp:_", "_code_execut")
_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Gap(NamedTuple):
    reason: str
    # If it is a state key's value before the turn.
    key: str | None = None

    @classmethod
    def of_key(cls, key: str) -> "Gap":
        return cls(f"the code reads the state key {key!r}, whose value at that time is not in the record", key)


@dataclasses.dataclass
class Reader:
    """A place that has read state."""

    gaps: set[Gap] = dataclasses.field(default_factory=set)
    keys: set[str] = dataclasses.field(default_factory=set)
    # How many events were stored when it first read a gap.
    since: int = 0
    # Whether its last read was of a key that the session certainly lacked.
    has_just_missed: bool = False
    # Copies of the lists and dicts that it has read, since it may change them in place.
    containers: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The user's code, if it is of a step. A prompt, or ADK binding a stand-in's parameters, can only fail.
    is_code: bool = False
    # Whether it has answered for an agent, a model or a tool, or has transferred, other than the record shows.
    has_steered: bool = False
    # Whether it has started a node that is not in the record before it read a gap. A missing one was then renamed.
    has_started_a_stranger: bool = False


class WatchedState(dict[str, Any]):
    def __init__(self, turn: RecordedTurn, guesses: dict[str, Any], events: list[Event]) -> None:
        values = turn.state | guesses
        super().__init__(copy.deepcopy({key: value for key, value in values.items() if value is not UNSET}))
        self._turn, self._events = turn, events
        self.readers: dict[Place, Reader] = collections.defaultdict(Reader)
        # The gaps that each key depends on, once the run has written it.
        self._written: dict[str, set[Gap]] = {}
        # Keys that a step has written, and whose event is still to come.
        self._pending: set[str] = set()
        # Unknown keys that a step has read, and then written or changed in place.
        self.written_from_themselves: set[str] = set()
        # For each unknown key that was read, the constants in the user's code that read it.
        self.constants: dict[str, list[Any]] = {}

    def gaps_of(self, key: str) -> set[Gap]:
        if key in self._written:
            return self._written[key]
        return {Gap.of_key(key)} if self._turn.is_unknown(key) else set()

    def set_gaps(self, key: str, gaps: Collection[Gap]) -> None:
        if key not in self._written and Gap.of_key(key) in gaps:
            self.written_from_themselves.add(key)
        self._written[key] = set(gaps)
        self._pending.add(key)

    def depend(self, place: Place, gaps: Collection[Gap]) -> Reader:
        reader = self.readers[place]
        if gaps and not reader.gaps:
            reader.since = len(self._events)
        reader.gaps.update(gaps)
        return reader

    def _note_read(self, key: Any) -> None:
        place = here.get()
        if place is None or not isinstance(key, str):
            return
        if key.startswith(_ADKS_OWN):
            return
        reader = self.depend(place, gaps := self.gaps_of(key))
        value = super().get(key, UNSET)
        reader.keys.add(key)
        reader.has_just_missed = value is UNSET and not gaps
        if place.is_step and isinstance(value, dict | list) and key not in reader.containers:
            reader.containers[key] = as_plain(value)
        for gap in gaps:
            if gap.key is not None:
                self.constants.setdefault(gap.key, []).extend(_constants_of_the_caller() if place.is_step else ())

    def __contains__(self, key: object) -> bool:
        self._note_read(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._note_read(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note_read(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        """Whoever copies or lists the state may look at any key."""
        for key in {*super().keys(), *self._turn.unwritten}:
            self._note_read(key)
        return super().__iter__()

    def keys(self) -> Any:
        iter(self)
        return super().keys()

    def items(self) -> Any:
        iter(self)
        return super().items()

    def __setitem__(self, key: str, value: Any) -> None:
        if (place := here.get()) and place.is_step:
            self.set_gaps(key, self.readers[place].gaps)
        elif key in self._pending:  # ADK applies an event.
            self._pending.discard(key)
        elif not (isinstance(value, dict | list) and value is super().get(key)):
            self._written[key] = set()
        super().__setitem__(key, value)

    def update(self, values: Any = (), /, **more: Any) -> None:  # type: ignore[override, unused-ignore]
        for key, value in dict(values, **more).items():
            self[key] = value

    def note_end_of(self, step: Place) -> None:
        if (reader := self.readers.get(step)) and reader.is_code and reader.gaps:
            for key, before in reader.containers.items():
                if as_plain(super().get(key)) != before:
                    self.set_gaps(key, self.gaps_of(key) | reader.gaps)

    def __reduce__(self) -> Any:
        """A copy is a plain dict."""
        return dict, (dict(super().items()),)


def _constants_of_the_caller() -> list[Any]:
    frame: Any = inspect.currentframe()
    while frame and is_of_a_library(frame.f_code.co_filename):
        frame = frame.f_back
    found = frame.f_code.co_consts if frame else ()
    return [each for value in found for each in (value if isinstance(value, tuple | frozenset) else [value])]


class Excuses:
    """Says which gap can have caused a difference. The keys in `closed` have been worked out, and excuse nothing."""

    def __init__(self, state: WatchedState, turn: RecordedTurn, replayed: list[Event], closed: Collection[str]) -> None:
        self._state, self._turn, self._replayed, self._closed = state, turn, replayed, closed
        self._code = [
            (place, reader, gap)
            for place, reader in state.readers.items()
            if reader.is_code and (gap := self._first_open(reader.gaps))
        ]

    def _first_open(self, gaps: Collection[Gap]) -> Gap | None:
        return min((gap for gap in gaps if gap.key not in self._closed), key=lambda gap: gap.reason, default=None)

    def for_error(self, error: BaseException, place: Place | None) -> Gap | None:
        reader = self._state.readers.get(place) if place else None
        if reader and isinstance(error, _DATA_ERRORS) and not (reader.has_just_missed and isinstance(error, KeyError)):
            return self._first_open(reader.gaps)
        return None

    def for_state(self, difference: Difference) -> Gap | None:
        key = difference.key
        writers = [event for event in self._turn.events if key in event.actions.state_delta]
        writes = sum(key in event.actions.state_delta for event in self._replayed)
        if writes and (gap := self._first_open(self._state.gaps_of(key))):
            return gap
        if writes < len(writers):  # A step may write it only for some values.
            for place, _, gap in self._code:
                if any(_may_have_written(place, event, key) for event in writers):
                    return gap
        return None

    def for_steps(self, difference: Difference) -> Iterator[tuple[Gap, int]]:
        """Each gap that can have caused it, with the number of events that came before that gap was read."""
        for place, reader, gap in self._code:
            if reader.has_steered or self._chooses(place, difference) or self._may_have_steered_then(place, difference):
                yield gap, reader.since

    def _chooses(self, step: Place, difference: Difference) -> bool:
        """Whether the difference is in what code that arranges steps gives, or in which of them it starts."""
        if difference.aspect is Aspect.STEPS and self._state.readers[step].has_started_a_stranger:
            return False
        if step.kind is PlaceKind.CODE:
            agent: BaseAgent = step.subject
            return not agent.sub_agents or any(agent.find_agent(author) for _, author in difference.places)
        if step.kind is not PlaceKind.NODE:
            return False
        path = without_ids(step.subject.node_path)
        was, now = (
            [_child_of(path, without_ids(event.node_info.path)) for event in side]
            for side in (self._turn.events, self._replayed)
        )
        children = {_child_of(path, place) for place, _ in difference.places} - {None}
        return len(children) > 1 or any(each == "" or each not in was or each not in now for each in children)

    def _may_have_steered_then(self, step: Place, difference: Difference) -> bool:
        """Whether the record has an event by which this step may have turned the run, and the replay lacks it."""
        author = _author_of(step)
        was, now = ([each for each in side if _is_of(step, each)] for side in (self._turn.events, self._replayed))
        if sum(map(steers, was)) > sum(map(steers, now)):
            return True
        if step.kind is PlaceKind.TOOL:  # ADK asks a function whether a call needs confirmation.
            return any(event.actions.requested_tool_confirmations for event in was) and not difference.only_lacks
        said = [event for event in was if event.content]
        if step.kind is not PlaceKind.CALLBACK or not any(map(_may_be_a_callbacks_answer, said)):
            return False
        is_its_own = any(each == author for _, each in difference.places)
        if step.name == "after_agent_callback":
            # Its text is a step of its own only after an agent's sub-agents.
            is_a_step = bool(step.parent and getattr(step.parent.subject, "sub_agents", None))
            may_show = difference.aspect is Aspect.VALUE or is_a_step
            return is_its_own and may_show and _may_be_a_callbacks_answer(said[-1])
        return is_its_own and not difference.only_lacks and _may_be_a_callbacks_answer(said[0])


def steers(event: Event) -> bool:
    return bool(event.actions.escalate or event.actions.transfer_to_agent)


def _author_of(step: Place) -> str:
    return next((each.name for each in step.lineage() if each.kind is PlaceKind.AGENT), "")


def _is_of(step: Place, event: Event) -> bool:
    if step.kind is PlaceKind.NODE:
        return without_ids(event.node_info.path) == without_ids(step.subject.node_path)
    return event.author == _author_of(step)


def _child_of(outer: str, path: str) -> str | None:
    """The part of the path right below `outer`: "" if it is that itself, and None if it lies elsewhere."""
    return f"{path}/".removeprefix(f"{outer}/").partition("/")[0] if f"{path}/".startswith(f"{outer}/") else None


def _may_be_a_callbacks_answer(event: Event) -> bool:
    is_a_models = event.usage_metadata or event.finish_reason or event.model_version or event.get_function_calls()
    return is_answer(event) and not is_a_models


def _may_have_written(step: Place, event: Event, key: str) -> bool:
    if not _is_of(step, event) or _is_the_answer(event, event.actions.state_delta[key]):
        return False
    if step.kind is PlaceKind.TOOL:
        return bool(event.get_function_responses())
    if step.kind is PlaceKind.MODEL:
        return is_answer(event)
    return step.kind is not PlaceKind.CALLBACK or event.content is None or _may_be_a_callbacks_answer(event)


def _is_the_answer(event: Event, value: Any) -> bool:
    """As ADK writes it to an `output_key`."""
    text = "".join(part.text or "" for part in (event.content and event.content.parts) or () if not part.thought)
    try:
        return bool(text) and (value == text or value == json.loads(text))
    except (ValueError, RecursionError):
        return False
