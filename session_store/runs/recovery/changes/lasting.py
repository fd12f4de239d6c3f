"""Makes the changes of a running step last, once something that is stored holds them or has built on them.

Other changes of a step that is cut off are undone, and it makes them anew. A lasting one stays in the state: the step
then finds what it found the first time, and its change is left out.
"""

from collections.abc import Callable, Iterable
from typing import Any

from session_store.intercept.places import Place
from session_store.runs.recovery.changes.contents import unpacked
from session_store.runs.recovery.changes.in_place import InPlaceChanges
from session_store.runs.recovery.changes.state import ABSENT, Changes, Seen, TrackedState
from session_store.runs.recovery.order import Order
from session_store.runs.recovery.records import LineKind, Pending, Recorded
from session_store.runs.recovery.values import TEMP


class LastingChanges:
    def __init__(self, recorded: Recorded, pending: Pending, order: Order, encode: Callable[..., Any]) -> None:
        self._recorded, self._pending, self._order, self._encode = recorded, pending, order, encode
        # By the step's address and the key.
        self._changed: dict[tuple[str, str], list[Any] | None] = {}
        for address, key, more in recorded.others[LineKind.CHANGED]:
            if more is None:
                self._changed[address, key] = None
            elif (before_changes := self._changed.setdefault((address, key), [])) is not None:
                before_changes += more
        self._seen: dict[str, dict[str, list[Seen]]] = {}
        self.in_place = InPlaceChanges(self._changed)

    def begin(self, state: TrackedState, decode: Callable[[Any], Any]) -> None:
        for before_changes in filter(None, self._changed.values()):
            before_changes[:] = map(decode, before_changes)
        for address, key, *value, writes in self._recorded.others[LineKind.SAW]:
            seen = Seen(decode(value[0]) if value else ABSENT, writes)
            self._seen.setdefault(address, {}).setdefault(key, []).append(seen)
            self.in_place.on_switch = state.show_to

    def tracked(self, state: dict[str, Any]) -> TrackedState:
        return TrackedState(state, self.in_place, self._seen)

    def key_in_doubt(self) -> str | None:
        """One whose value may or may not hold the change of a step that was cut off."""
        in_doubt = (name for name, before_changes in self._changed.items() if before_changes is None)
        return next((key for address, key in in_doubt if not self._order.has_finished(address)), None)

    def note_in_values(self, state: TrackedState, step: Place, values: dict[str, Any]) -> None:
        """For the values that a step stores at its end. They can hold the changes of steps that are still running."""
        lineage = list(step.lineage())
        for key, value in values.items():
            for other in state.running_steps:
                if other not in lineage and state.has_read(other, key):
                    self._note_writes(state, other, key)
            for other, its_key in self.in_place.holders_of(value):
                if other not in lineage:
                    self._note_changes_in_place(other, its_key, value)

    def note_in_state(self, state: TrackedState, place: Place, keys: Iterable[str]) -> None:
        """For the place's own changes, for those of others to these keys, and for all that those rest on.

        The steps above the place need none: they run again before the journal goes on inside them. For an event
        of the run itself those are not known, so all are left out that are beside no other.
        """
        above, used = list(place.lineage())[1:], {*keys, *state.keys_used_by(place)}
        values, in_place = {}, {}
        others = [each for each in state.running_steps if each not in above and (above or each.is_beside_others)]
        while due := [each for each in others if any(state.has_news(each, key) for key in used)]:
            for step in due:
                used |= state.keys_used_by(step)
                for key in [key for key in state.keys_used_by(step) if state.has_news(step, key)]:
                    values[key] = value = state.peek(key)
                    if not self._note_writes(state, step, key):
                        in_place[id(value)] = key
                    self._note_changes_in_place(step, key, value)
        self.note(Changes(values, in_place), state.stored_events())

    def note(self, changes: Changes, stored_events: int) -> None:
        """A later attempt gets these values at this point."""
        if changes.values:
            kept = {key: value for key, value in changes.values.items() if value is not ABSENT}
            removed = [key for key in changes.values if key not in kept]
            self._order.add(LineKind.STATE, "", [self._encode(kept, changes.in_place), removed, stored_events])

    def _note_writes(self, state: TrackedState, step: Place, key: str) -> bool:
        for seen in (all_seen := [] if key.startswith(TEMP) else state.take_writes(step, key)):
            value = [] if seen.value is ABSENT else [self._encode(unpacked(seen.value))]
            self._pending.add(LineKind.SAW, step.address, key, *value, seen.writes)
        return bool(all_seen)

    def _note_changes_in_place(self, step: Place, key: str, value: Any) -> bool:
        before_changes = [] if key.startswith(TEMP) else self.in_place.take_changes(step, value)
        if before_changes != []:
            encoded = before_changes and [self._encode(unpacked(each)) for each in before_changes]
            self._pending.add(LineKind.CHANGED, step.address, key, encoded)
        return before_changes != []
