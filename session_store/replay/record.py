"""Cuts a stored session into turns, and works out the state before each."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session

_SHARED = ("app:", "user:")


@dataclasses.dataclass
class RecordedTurn:
    number: int
    message: Event
    # What the run added after the message.
    events: list[Event]
    # How many of the session's events came before the message.
    start: int
    # The state before it, as far as the record shows it. Later turns change this dict.
    state: dict[str, Any]
    # Keys that the session writes later, each with its first value. It may have been created with another.
    unwritten: dict[str, Any]


def _is_message(event: Event) -> bool:
    """Some releases also store a node's input as the user's event."""
    return event.author == "user" and event.content is not None and not event.node_info.path


def turns_of(session: Session) -> Iterator[RecordedTurn]:
    """Rewinds, compactions and writes from outside belong to no turn. Later turns find them in their history."""
    unwritten: dict[str, Any] = {}
    for event in reversed(session.events):
        unwritten |= event.actions.state_delta
    state = {key: value for key, value in session.state.items() if key not in unwritten}
    starts = [place for place, event in enumerate(session.events) if _is_message(event)]
    applied = 0
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=False), start=1):
        for event in session.events[applied:start]:
            state |= event.actions.state_delta
            for key in event.actions.state_delta:
                unwritten.pop(key, None)
        applied, message = start, session.events[start]
        events = [
            event
            for event in session.events[start + 1 : end]
            if event.invocation_id == message.invocation_id and not (event.partial or event.actions.compaction)
        ]
        yield RecordedTurn(number, message, events, start, state, unwritten)


class WatchedState(dict[str, Any]):
    """Notes each key that the code reads although the record cannot show what it held then."""

    def __init__(self, turn: RecordedTurn, guesses: dict[str, Any]) -> None:
        super().__init__(copy.deepcopy(turn.state | guesses))
        self._unwritten = turn.unwritten
        self._written: set[str] = set()
        self.unknown_reads: set[str] = set()

    def _note(self, key: Any) -> None:
        # Another session may have changed a shared key, and a tool that is not run may have set a temporary one.
        if key not in self._written and (key in self._unwritten or str(key).startswith((*_SHARED, "temp:"))):
            self.unknown_reads.add(key)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        self._written.add(key)
        super().__setitem__(key, value)

    def update(self, values: Any = (), /, **more: Any) -> None:  # type: ignore[override, unused-ignore]
        for key, value in dict(values, **more).items():
            self[key] = value

    def __reduce__(self) -> Any:
        """A copy is a plain dict."""
        return dict, (dict(self.items()),)


def copy_of(session: Session, events: list[Event], state: dict[str, Any]) -> Session:
    return session.model_copy(update={"events": events, "state": state})


def tools_called_by(agent_name: str, events: list[Event]) -> dict[str, bool]:
    """By name, and whether each was long-running."""
    return {
        call.name: call.id in (event.long_running_tool_ids or ())
        for event in events
        if event.author == agent_name
        for call in event.get_function_calls()
        if call.name and not call.name.startswith("adk_request_")
    }
