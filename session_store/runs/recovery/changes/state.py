"""A session's state during a run. It notes what the run found there, and what each step changes.

Events cannot tell either: they do not hold a key's earlier value, nor a change that was made in place.
"""

import dataclasses
from collections.abc import Callable, Set
from typing import Any, NamedTuple

from session_store.intercept.places import Place, here
from session_store.runs.recovery.changes.contents import Snapshot, can_change, copy_of, snapshot
from session_store.runs.recovery.changes.in_place import InPlaceChanges
from session_store.runs.recovery.values import TEMP, NotKept

ABSENT: Any = object()


@dataclasses.dataclass
class Seen:
    """A value that a step has found in a key, and how often it has then written that key before it found another."""

    value: Any
    writes: int = 0
    # In a later attempt, the slice of its last write. Until that ends, nobody else can have changed the value.
    slice_number: int | None = None


@dataclasses.dataclass
class _Access:
    """What one step has done with the state."""

    # The value of each key that it read before it wrote it.
    read: dict[str, Any] = dataclasses.field(default_factory=dict)
    written: set[str] = dataclasses.field(default_factory=set)
    # The keys that it has written since its last event.
    just_written: set[str] = dataclasses.field(default_factory=set)
    # Those that it has read since it last wrote them.
    just_read: set[str] = dataclasses.field(default_factory=set)
    # The object that each key held at first. If it holds the same in the end, that was changed in place.
    found: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For each key, the object that it has last read or written, and what its next write builds on.
    last: dict[str, tuple[Any, Seen]] = dataclasses.field(default_factory=dict)
    # The writes that do not last yet.
    news: dict[str, list[Seen]] = dataclasses.field(default_factory=dict)


class Changes(NamedTuple):
    # The keys that a step has changed, with their values now. ABSENT stands for a key that it has removed.
    values: dict[str, Any]
    # The keys of those that it has changed in place, by the value's id.
    in_place: dict[int, str]


class TrackedState(dict[str, Any]):
    def __init__(
        self, values: dict[str, Any], in_place: InPlaceChanges, seen_before: dict[str, dict[str, list[Seen]]]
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
        # The lasting writes of earlier attempts that have yet to come again, by the step's address and the key.
        self._seen_before = seen_before
        # The present values of the keys for which a step is shown earlier ones.
        self._hidden: dict[str, Any] = {}
        self._by_step: dict[Place, _Access] = {}
        # The number of the event that last set each key. Fractions stand for what comes between two events.
        self._set_at: dict[str, float] = {}
        # The position of the journal's line that last set each key.
        self._restored_at: dict[str, float] = {}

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
            if seen := self._seen_again(place, key):
                return seen.value
            access = self._by_step.setdefault(place, _Access())
            access.just_read.add(key)
            self._in_place.hold(place, key, value)
            if key not in access.last or access.last[key][0] is not value:
                content = snapshot(value)
                access.last[key] = value, Seen(copy_of(value, content))
                if key not in access.read and key not in access.written:
                    access.read[key], access.found[key] = content, value
        return value

    def _seen_again(self, step: Place, key: str) -> Seen | None:
        all_seen = self._seen_before.get(step.address, {}).get(key)
        if all_seen and not all_seen[0].writes and all_seen[0].slice_number != self._in_place.slice_number:
            del all_seen[0]
        return all_seen[0] if all_seen else None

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
            if not (value is present and isinstance(value, dict | list)):  # That only puts it back.
                access.written.add(key)
                access.just_written.add(key)
                if not self._is_new_write(place, key, value):
                    return
            self._in_place.hold(place, key, value, has_made_it=value is not present)
        self.put(key, value)

    def _is_new_write(self, step: Place, key: str, value: Any) -> bool:
        """Notes it, or passes a lasting write of an earlier attempt."""
        access, all_seen = self._by_step[step], self._seen_before.get(step.address, {}).get(key)
        if all_seen and not all_seen[0].writes:
            del all_seen[0]
        if all_seen:
            all_seen[0] = Seen(value, all_seen[0].writes - 1, self._in_place.slice_number)
            return False
        last, seen = access.last.get(key, (None, None))
        if seen is None or not (key in access.just_read or last is self.peek(key)):
            seen = Seen(self.peek(key))
        access.just_read.discard(key)
        if not seen.writes:
            access.news.setdefault(key, []).append(seen)
        seen.writes += 1
        access.last[key] = value, seen
        return True

    def note_event(self, step: Place, delta: dict[str, Any]) -> None:
        """A step may also write with `Event(state=...)`."""
        access = self._by_step.setdefault(step, _Access())
        for key in delta.keys() - access.just_written:
            if not self.is_own_object(key, delta[key]):
                access.found.setdefault(key, self.peek(key))
                self._is_new_write(step, key, delta[key])
        access.just_written.clear()

    def show_to(self, step: Place | None) -> None:
        """At the start of each slice. A step that runs again may also read the state as a whole, as with `to_dict`."""
        for key, value in list(self._hidden.items()):
            self.put(key, value)
        for key, all_seen in self._seen_before.get(step.address, {}).items() if step else ():
            if seen := next((each for each in all_seen if each.writes), None):
                present = self.peek(key)
                self.put(key, seen.value)
                self._hidden[key] = present

    def is_own_object(self, key: str, value: Any) -> bool:
        return value is self.peek(key) and can_change(value)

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
        self._hidden.pop(key, None)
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
            for key in (*access.read, *access.written)
            if key in access.written
            or (type(access.read[key]) is Snapshot and access.read[key] != snapshot(self.peek(key)))
        }
        self._count_for_outer_step(step, {key: access.found[key] for key in values})
        for other, beside in list(self._by_step.items()) if has_ended else ():
            if other not in step.lineage():  # A later attempt has these objects by the time that the other ends.
                beside.found.update({key: values[key] for key in values.keys() & beside.found.keys()})
        same = [key for key, value in values.items() if value is access.found[key] and can_change(value)]
        return Changes(values, {id(values[key]): key for key in same})

    def restore(self, step: Place | None, values: dict[str, Any], stored_events: int, position: float) -> None:
        """For values as they were when so many events were stored. Later ones may have come again already."""
        if step:
            self._count_for_outer_step(step, {key: self.peek(key) for key in values})
        self.apply({key: values[key] for key in values if self._is_newest(key, position)}, stored_events + 0.5)

    def restore_in_place(self, position: float, key: str, content: Any) -> Any:
        present = self.peek(key)
        if self._is_newest(key, position) or type(present) is not type(content):
            return self._in_place.restore(present, content)
        return present

    def _is_newest(self, key: str, position: float) -> bool:
        self._restored_at[key] = max(position, self._restored_at.get(key, position))
        return self._restored_at[key] == position

    def _count_for_outer_step(self, step: Place, found: dict[str, Any]) -> None:
        if found and step.parent and (outer := step.parent.step):
            access = self._by_step.setdefault(outer, _Access())
            access.written.update(found)
            access.found = found | access.found

    # What is needed to make changes last

    @property
    def running_steps(self) -> list[Place]:
        """Those that have used the state."""
        return list(self._by_step)

    def is_running(self, step: Place) -> bool:
        return step in self._by_step

    def keys_used_by(self, step: Place) -> Set[str]:
        return self._by_step[step].found.keys() if step in self._by_step else frozenset()

    def has_read(self, step: Place, key: str) -> bool:
        return key in self._by_step[step].read

    def has_news(self, step: Place, key: str) -> bool:
        """Whether it has made a change that does not last yet, and could."""
        access, value = self._by_step[step], self.peek(key)
        if key not in access.found or str(key).startswith(TEMP):
            return False
        if key not in access.news:
            return self._in_place.has_changed(step, value) and self._in_place.can_be_told(value)
        # When it runs again it makes another list, and may go on to change that. Not so if it copies to change.
        is_a_copy = key in access.read and can_change(access.news[key][0].value)
        may_last = not can_change(value) or value is not access.last[key][0] or is_a_copy
        return may_last and self._in_place.can_be_told(value)

    def take_writes(self, step: Place, key: str) -> list[Seen]:
        access = self._by_step[step]
        if (news := access.news.pop(key, [])) and (last := access.last[key])[1].writes:
            access.last[key] = last[0], Seen(copy_of(last[0], snapshot(last[0])))
        return news
