"""The results of calls that are no steps, such as a tool's own question to a model. A later attempt gets them again."""

import collections
from collections.abc import Callable
from typing import Any

from google.adk.events.event import Event

from session_store.intercept.places import Place
from session_store.runs.recovery.records import LineKind, Pending, Recorded
from session_store.runs.recovery.values import digest


class NotedCalls:
    """`what` tells a call from the others at its place. Equal calls get their results in the first order."""

    def __init__(
        self, recorded: Recorded, pending: Pending, encode: Callable[[Any], Any], decode: Callable[[Any], Any]
    ) -> None:
        self._pending, self._encode, self._decode = pending, encode, decode
        self._results: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)
        for name, value in recorded.others[LineKind.NOTE]:
            self._results[name].append(value)

    def recall(self, place: Place, what: Any) -> list[Any]:
        found = self._results.get(_name_of(place, what)) if self._results else None
        return [self._decode(found.popleft())] if found else []

    def remember(self, place: Place, what: Any, result: Any) -> None:
        self._pending.add(LineKind.NOTE, _name_of(place, what), self._encode(result))
        self._pending.holds_up_steps = True

    def as_in_the_first_attempt(self, place: Place, what: str, value: Any) -> Any:
        """No step waits for this line. If it is lost, so are all later ones."""
        if recalled := self.recall(place, what):
            return recalled[0]
        self._pending.add(LineKind.NOTE, _name_of(place, what), value)
        return value

    def keep_time_of(self, place: Place, event: Event, likeness: str = "") -> None:
        """For an event that is never stored. Compaction goes by its time."""
        event.timestamp = self.as_in_the_first_attempt(place, f"time{likeness}", event.timestamp)


def _name_of(place: Place, what: Any) -> str:
    return digest([place.address, what])[0]
