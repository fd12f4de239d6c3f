"""A session's state during a run. It notes what the run found there, and what each step changes.

Events cannot tell either: they do not hold a key's earlier value, nor a change that was made in place.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from session_store.intercept.places import Place, here
from session_store.runs.recovery.changes.in_place import InPlaceChanges, Snapshot, can_change, snapshot
from session_store.runs.recovery.values import NotKept

ABSENT: Any = object()


@dataclasses.dataclass
class _Access:
    """What one step has done with the state."""

    # The value of each key that it read before it wrote it.
    read: dict[str, Any] = dataclasses.field(default_factory=dict)
    writes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The object that each key held at first. If it holds the same in the end, that was changed in place.
    found: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class SeenBefore:
    """For a step that runs again, and a key that it has written already."""

    # What it read in its first attempt, and from then on what it writes.
    value: Any
    # How many of its writes are part of the state, and have yet to come again.
    writes: int
    # The slice of the last of them. Until that ends, nobody else can have changed the value.
    slice_number: int | None = None


class Changes(NamedTuple):
    # The keys that a step has changed, with their values now. ABSENT stands for a key that it has removed.
    values: dict[str, Any]
    # The keys of those that it has changed in place, by the value's id.
    in_place: dict[int, str]


class TrackedState(dict[str, Any]):
    def __init__(
        self, values: dict[str, Any], in_place: InPlaceChanges, seen_before: dict[tuple[str, str], SeenBefore]
    ) -> None:
        super().__init__(values)
        self._in_place = in_place
        # Called with each key and its value before it is first read or written.
        self.on_first_touch: Callable[[str, Any], None] = lambda key, value: None
        # Called when ADK itself reads a value that was not kept, as for an instruction. It returns what to use.
        self.on_lost_value: Callable[[Place, NotKept], Any] = lambda place, value: value
        # Gives the number of the session's stored events. That stays 0 for the session of an inner run.
        self.stored_events: Callable[[], int] = lambda: 0
        self.touched: set[str] = set()
        # By the step's address and the key.
        self._seen_before = seen_before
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
            seen = self._seen_before.get((place.address, key))
            if seen and (seen.writes or seen.slice_number == self._in_place.slice_number):
                return seen.value
            access = self._by_step.setdefault(place, _Access())
            self._in_place.hold(place, key, value)
            if key not in access.read and key not in access.writes:
                access.read[key], access.found[key] = snapshot(value), value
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
            access, present = self._by_step.setdefault(place, _Access()), super().get(key, ABSENT)
            access.found.setdefault(key, present)
            is_put_back = value is present and isinstance(value, dict | list)
            access.writes[key] += not is_put_back
            if not is_put_back and (seen := self._seen_before.get((place.address, key))):
                if seen.writes:
                    seen.value, seen.writes, seen.slice_number = value, seen.writes - 1, self._in_place.slice_number
                    return
                seen.slice_number = None
            self._in_place.hold(place, key, value, has_made_it=value is not present)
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

    def peek(self, key: str) -> Any:
        """Past all tracking."""
        return super().get(key, ABSENT)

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

    def changes_of(self, step: Place, *, has_ended: bool) -> Changes:
        access = self._by_step.pop(step, None) if has_ended else self._by_step.get(step)
        if access is None:
            return Changes({}, {})
        values = {
            key: self.peek(key)
            for key in (*access.read, *access.writes)
            if key in access.writes
            or (type(access.read[key]) is Snapshot and access.read[key] != snapshot(self.peek(key)))
        }
        self._count_for_outer_step(step, {key: access.found[key] for key in values})
        for other, beside in list(self._by_step.items()) if has_ended else ():
            if other not in step.lineage():  # A later attempt has these objects by the time that the other ends.
                beside.found.update({key: values[key] for key in values.keys() & beside.found.keys()})
        same = [key for key, value in values.items() if value is access.found[key] and can_change(value)]
        return Changes(values, {id(values[key]): key for key in same})

    def restore(self, step: Place, values: dict[str, Any], stored_events: int) -> None:
        """For what a step had changed when so many events were stored. A later event may have come again already."""
        self._count_for_outer_step(step, {key: self.peek(key) for key in values})
        for key, value in values.items():
            if int(self._set_at.get(key, 0)) <= stored_events:
                self.put(key, value)

    def restore_in_place(self, key: str, content: Any) -> Any:
        return self._in_place.restore(self.peek(key), content)

    def _count_for_outer_step(self, step: Place, found: dict[str, Any]) -> None:
        if found and step.parent and (outer := step.parent.step):
            access = self._by_step.setdefault(outer, _Access())
            access.writes.update(dict.fromkeys(found, 0))
            access.found = found | access.found

    def built_on(self, step: Place, changes: dict[str, Any]) -> list[tuple[str, str, Any, int]]:
        """Steps beside this one that have read and then written one of these keys, as with a counter.

        If such a step is cut off, its write is stored as part of this step's. So when it runs again it must read what
        it read the first time. Each is given by its address, the key, that value, and its number of writes.
        """
        return self._counting(changes, but_for=list(step.lineage()))

    def counted_so_far(self, address: str | None, delta: dict[str, Any]) -> list[tuple[str, str, Any, int]]:
        """As `built_on`, for an event of a step that goes on beside others. That step itself is among them."""
        step = next((each for each in self._by_step if each.address == address), None)
        if step is None or not any(each.has_run_several for each in step.lineage()):
            return []
        own = self._by_step[step]
        counted = [key for key in delta if key in own.read and own.writes[key] and not can_change(delta[key])]
        return self._counting(dict.fromkeys(counted), but_for=list(step.lineage())[1:])

    def _counting(self, changes: dict[str, Any], but_for: list[Place]) -> list[tuple[str, str, Any, int]]:
        return [
            (
                other.address,
                key,
                from_json(seen) if type(seen := access.read[key]) is Snapshot else seen,
                access.writes[key],
            )
            for other, access in self._by_step.items()
            for key in changes.keys() & access.read.keys()
            if access.writes[key] and other not in but_for
        ]
