"""A session's state during a run. It notes what the run found there, and what each step changes.

Events cannot tell either: they do not hold a key's earlier value, nor a change that was made in place.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json, to_json

from session_store.intercept.places import Place, here
from session_store.runs.recovery.values import NotKept

ABSENT: Any = object()
_IMMUTABLE = (str, int, float, bool, type(None), bytes, NotKept)


class _Json(bytes):
    """A snapshot of a value that may be changed in place."""


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict | list | set) or (hasattr(value, "__dict__") and not isinstance(value, _IMMUTABLE)):
        with contextlib.suppress(ValueError, TypeError):
            return _Json(to_json(value, bytes_mode="base64", fallback=lambda part: id(part)))
    return value


@dataclasses.dataclass
class _Access:
    """What one step has done with the state."""

    # The value of each key that it read before it wrote it.
    read: dict[str, Any] = dataclasses.field(default_factory=dict)
    writes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class TrackedState(dict[str, Any]):
    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        # Called with each key and its value before it is first read or written.
        self.on_first_touch: Callable[[str, Any], None] = lambda key, value: None
        # Called when ADK itself reads a value that was not kept, as for an instruction. It returns what to use.
        self.on_lost_value: Callable[[Place, NotKept], Any] = lambda place, value: value
        self.touched: set[str] = set()
        # For a step that runs again, by its address and a key: the value that it read in its first attempt, and how
        # many of its writes are part of the state already.
        self.seen_before: dict[tuple[str, str], list[Any]] = {}
        self._by_step: dict[Place, _Access] = {}
        # The number of the event that last set each key. Fractions stand for what comes between two events.
        self._set_at: dict[str, float] = {}

    def touch(self, key: str) -> None:
        if key not in self.touched:
            self.touched.add(key)
            self.on_first_touch(key, super().get(key, ABSENT))

    def _read(self, key: str) -> Any:
        self.touch(key)
        value, place = super().get(key, ABSENT), here.get()
        if place is None or place.journal.is_over:
            return value
        if type(value) is NotKept:
            return value.use() if place.is_step else self.on_lost_value(place, value)
        if place.is_step:
            if (seen := self.seen_before.get((place.address, key))) and seen[1]:
                return seen[0]
            access = self._by_step.setdefault(place, _Access())
            if key not in access.read and key not in access.writes:
                access.read[key] = _snapshot(value)
        return value

    def __getitem__(self, key: str) -> Any:
        if (value := self._read(key)) is ABSENT:
            raise KeyError(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self._read(key)) is ABSENT else value

    def __contains__(self, key: Any) -> bool:
        return type(super().get(key)) is NotKept or self._read(key) is not ABSENT

    def __setitem__(self, key: str, value: Any) -> None:
        self.touch(key)
        if (place := here.get()) and place.is_step:
            self._by_step.setdefault(place, _Access()).writes[key] += 1
            if (seen := self.seen_before.get((place.address, key))) and seen[1]:
                seen[:] = value, seen[1] - 1
                return
        self.put(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str, default: Any = ABSENT) -> Any:
        value = self[key] if default is ABSENT else self.get(key, default)
        self[key] = ABSENT
        return value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, values: Any = (), /, **more: Any) -> None:  # type: ignore[override, unused-ignore]
        for key, value in dict(values, **more).items():
            self[key] = value

    def __reduce__(self) -> Any:
        """A copy is a plain dict."""
        return dict, (dict(self),)

    def put(self, key: str, value: Any) -> None:
        """Past all tracking."""
        if value is ABSENT:
            super().pop(key, None)
        else:
            super().__setitem__(key, value)

    def apply(self, delta: dict[str, Any], seq: float) -> None:
        """For an event's changes. A key that a later event has set stays as it is."""
        for key, value in delta.items():
            self.touch(key)
            if seq >= self._set_at.get(key, 0):
                self._set_at[key] = seq
                self.put(key, value)

    def changes_of(self, step: Place, *, has_ended: bool) -> dict[str, Any]:
        """The keys that the step has changed, with their values now. ABSENT stands for a key that it has removed."""
        access = self._by_step.pop(step, None) if has_ended else self._by_step.get(step)
        if access is None:
            return {}
        now = {key: super(TrackedState, self).get(key, ABSENT) for key in (*access.read, *access.writes)}
        changes = {
            key: value
            for key, value in now.items()
            if key in access.writes or (type(access.read[key]) is _Json and access.read[key] != _snapshot(value))
        }
        self.count_for_outer_step(step, changes)
        return changes

    def count_for_outer_step(self, step: Place, changes: dict[str, Any]) -> None:
        if changes and step.parent and (outer := step.parent.step):
            self._by_step.setdefault(outer, _Access()).writes.update(dict.fromkeys(changes, 0))

    def built_on(self, step: Place, changes: dict[str, Any]) -> list[tuple[str, str, Any, int]]:
        """Steps beside this one that have read and then written one of these keys, as with a counter.

        If such a step is cut off, its write is stored as part of this step's. So when it runs again it must read what
        it read the first time. Each is given by its address, the key, that value, and its number of writes.
        """
        return [
            (
                other.address,
                key,
                from_json(seen) if type(seen := access.read[key]) is _Json else seen,
                access.writes[key],
            )
            for other, access in self._by_step.items()
            for key in changes.keys() & access.read.keys()
            if access.writes[key] and other not in step.lineage()
        ]
