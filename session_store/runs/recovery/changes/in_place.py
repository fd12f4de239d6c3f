"""Tells which step has changed a list or a dict of the state in place, as with `append`.

Steps that run side by side share such a value. So what one of them stores at its end can hold the change of another,
which is then cut off. When that one runs again it gets the content that it had found, and its change is not made twice.
A step runs in *slices*, from one `await` to the next, and a change belongs to the step in whose slice it appears.
"""

import copy
import dataclasses
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

from session_store.intercept.places import Place
from session_store.runs.recovery.changes.contents import Snapshot, copy_of, refill, snapshot


@dataclasses.dataclass
class _Hold:
    """A running step has read or set the value."""

    key: str
    has_made_it: bool
    # The content before each slice with a change of the step that does not last yet. None if they cannot be told.
    before_changes: list[Any] | None
    # Those changes that an earlier attempt has made, and that this one has yet to come to.
    to_pass: list[Any]
    # Whether the step has touched it from a thread, or from a task of its own.
    acts_outside_slices: bool = False


@dataclasses.dataclass
class _Shared:
    value: Any
    last_seen: Any
    # What the value was when `last_seen` was taken.
    last_copy: Any
    holds: dict[Place, _Hold] = dataclasses.field(default_factory=dict)
    # While a step is shown an earlier content: the present one.
    present: Any = None

    def see(self, content: Any) -> None:
        self.last_seen, self.last_copy = content, copy_of(self.value, content)


class InPlaceChanges:
    def __init__(self, recorded: dict[tuple[str, str], list[Any] | None]) -> None:
        """`recorded` has `before_changes` of earlier attempts, by the step's address and the key."""
        self._recorded = recorded
        # By the value's id.
        self._shared: dict[int, _Shared] = {}
        self._held_by: dict[Place, list[_Shared]] = {}
        self._in_slice: Place | None = None
        self.slice_number = 0
        self.on_switch: Callable[[Place | None], None] | None = None
        self._thread = threading.get_ident()

    def hold(self, step: Place, key: str, value: Any, *, has_made_it: bool = False) -> None:
        shared = self._shared.get(id(value))
        if shared is None:
            if type(content := snapshot(value)) is not Snapshot:
                return
            shared = self._shared[id(value)] = _Shared(value, content, copy_of(value, content))
        in_slice = self._in_slice if threading.get_ident() == self._thread else None
        if step not in shared.holds:
            self._look(shared, in_slice if in_slice in shared.holds else None)
            earlier = self._recorded.get((step.address, key)) or []
            shared.holds[step] = _Hold(key, has_made_it, [], list(earlier))
            self._held_by.setdefault(step, []).append(shared)
            if step is in_slice:
                self._show_earlier_content(shared, step)
        shared.holds[step].acts_outside_slices |= step is not in_slice

    def release(self, step: Place) -> None:
        for shared in self._held_by.pop(step, ()):
            self._look(shared, None)
            del shared.holds[step]
            if not shared.holds:
                del self._shared[id(shared.value)]

    def holders_of(self, value: Any) -> list[tuple[Place, str]]:
        """The running steps, each with the key under which it has found the value."""
        return [(step, hold.key) for step, hold in list(self._holds_on(value).items())]

    def can_be_told(self, value: Any) -> bool:
        """Whether it is known who has made each change of the value."""
        return all(hold.before_changes is not None for hold in list(self._holds_on(value).values()))

    def is_shared_by(self, step: Place, value: Any) -> bool:
        """Whether the step has found the value, and its own changes of it can be told."""
        hold = self._holds_on(value).get(step)
        return bool(hold and not hold.has_made_it and hold.before_changes is not None)

    def has_changed(self, step: Place, value: Any) -> bool:
        return bool((hold := self._holds_on(value).get(step)) and hold.before_changes)

    def take_changes(self, step: Place, value: Any) -> list[Any] | None:
        """As `recorded` takes them. Each is given once."""
        if (hold := self._holds_on(value).get(step)) is None:
            return []
        taken, hold.before_changes = hold.before_changes, None if hold.before_changes is None else []
        return taken

    def _holds_on(self, value: Any) -> dict[Place, _Hold]:
        return shared.holds if (shared := self._shared.get(id(value))) else {}

    def restore(self, value: Any, content: Any) -> Any:
        """For the content that a finished step has left. It is no change of the step whose slice this is."""
        left = self.switch(None)
        value = refill(value, content)
        if shared := self._shared.get(id(value)):
            shared.see(snapshot(value))
        self.switch(left)
        return value

    def in_slices(self, step: Place, items: AsyncGenerator[Any, None]) -> "_InSlices":
        return _InSlices(self, step, items)

    def switch(self, step: Place | None) -> Place | None:
        """Begins a slice of the step. Returns the step whose slice it interrupts."""
        left, self._in_slice = self._in_slice, step
        self.slice_number += 1
        if self.on_switch:
            self.on_switch(step)
        if self._held_by:
            for shared in list(self._held_by.get(left, ())) if left else ():
                self._end_slice(shared, left)
            for shared in list(self._held_by.get(step, ())) if step else ():
                self._look(shared, None)
                self._show_earlier_content(shared, step)
        return left

    def _show_earlier_content(self, shared: _Shared, step: Any) -> None:
        if (to_pass := shared.holds[step].to_pass) and shared.present is None:
            shared.present = copy.deepcopy(shared.value)
            shared.last_seen = snapshot(refill(shared.value, copy.deepcopy(to_pass[0])))

    def _end_slice(self, shared: _Shared, step: Any) -> None:
        if shared.present is None:
            self._look(shared, step)
            return
        if snapshot(shared.value) != shared.last_seen:
            del shared.holds[step].to_pass[:1]
        shared.see(snapshot(refill(shared.value, shared.present)))
        shared.present = None

    def _look(self, shared: _Shared, by: Place | None) -> None:
        """A change since the last look was made by this step. With None, it was made outside all slices."""
        if shared.present is not None or (now := snapshot(shared.value)) == shared.last_seen:
            return
        before, holds = shared.last_copy, dict(shared.holds)
        shared.see(now)
        unsure = [hold for hold in holds.values() if hold.acts_outside_slices]
        if by is None:
            unsure = unsure or list(holds.values())
        elif type(shared.value) not in (list, dict):  # Only these are sure to take an earlier content.
            unsure.append(holds[by])
        else:
            # A step that runs again would make the value anew, without the change of another.
            unsure += [hold for other, hold in holds.items() if hold.has_made_it and other not in by.lineage()]
            if not holds[by].has_made_it and (changes := holds[by].before_changes) is not None:
                changes.append(before)
        for hold in unsure:
            hold.before_changes = None


class _InSlices(Generator[Any, Any, Any]):
    """Iterates over a step's items, and says when each of its slices begins and ends."""

    def __init__(self, changes: InPlaceChanges, step: Place, items: AsyncGenerator[Any, None]) -> None:
        self._switch, self._step, self._items = changes.switch, step, items

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Self:
        self._inner = anext(self._items).__await__()
        return self

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def send(self, value: Any) -> Any:
        left = self._switch(self._step)
        try:
            return self._inner.send(value)
        finally:
            self._switch(left)

    def throw(self, *error: Any) -> Any:
        left = self._switch(self._step)
        try:
            return self._inner.throw(*error)
        finally:
            self._switch(left)
