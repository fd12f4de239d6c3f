"""The run's handle on its session. A later attempt begins on the session as the run found it, and catches up."""

from collections.abc import Callable, Sequence, Set
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.events.codec import NewEvent
from session_store.events.flatten import flatten_state
from session_store.events.jsontext import canonical
from session_store.events.state import without_temp
from session_store.intercept.places import Place, here
from session_store.runs.recovery.changes.lasting import LastingChanges
from session_store.runs.recovery.changes.state import ABSENT, Changes, TrackedState
from session_store.runs.recovery.order import Order, addresses_above
from session_store.runs.recovery.records import LineKind, Pending, Recorded
from session_store.runs.recovery.repeats import KeepTime, Repeats
from session_store.runs.recovery.values import TEMP
from session_store.storage.sessions.handles import version_of
from session_store.storage.sessions.records import SessionVersion


class SessionHistory:
    def __init__(
        self,
        recorded: Recorded,
        pending: Pending,
        order: Order,
        encode: Callable[..., Any],
        decode: Callable[..., Any],
        keep_time: KeepTime,
    ) -> None:
        self._recorded, self._pending, self._order = recorded, pending, order
        self._encode, self._decode, self._keep_time = encode, decode, keep_time
        self.session: Session | None = None
        self.lasting = LastingChanges(recorded, pending, order, encode)
        self.in_place, self.tracked = self.lasting.in_place, self.lasting.tracked
        self._state = self.tracked({})
        # The number of the session's events when the run first loaded it.
        self.found_seq: int | None = found[0] if (found := recorded.last(LineKind.FOUND)) else None
        self.repeats = Repeats((), (), keep_time, self.in_place)
        self._stored: Sequence[tuple[int, Event]] = ()
        # New events of steps that had finished. They are stored only once the whole journal has been found to fit.
        self.held_back: list[NewEvent] = []
        # For each address, the inputs of the agents below it: their ids, and where they were in the handle's events.
        self._inputs: dict[str, dict[str, int]] = {}

    def is_own(self, session: Session) -> bool:
        """Early releases of ADK 2 give an agent in a workflow a shallow copy of the run's handle."""
        return self.session is not None and session.events is self.session.events

    @property
    def seq(self) -> int:
        """The number of the session's events, as far as the run knows."""
        version = self.session and version_of(self.session)
        return version.seq if isinstance(version, SessionVersion) else 0

    def take_stored(self, events: Sequence[tuple[int, Event]]) -> list[Event]:
        """`events` are all after `found_seq`. Returns those that are not the run's own."""
        self.repeats, self._stored = (
            Repeats(self._recorded.others[LineKind.EVENT], events, self._keep_time, self.in_place),
            events,
        )
        return [event for _, event in events if event.id not in self.repeats.own_ids]

    def begin(self, session: Session) -> TrackedState:
        """`session` has the events that the run found, and the state as it is now."""
        now, state = session.state, self.tracked(session.state)
        found = {key: self._decode(was[0]) if was else ABSENT for key, *was in self._recorded.others[LineKind.WAS]}
        for key, value in found.items():
            state.put(key, value)
        state.touched.update(found)
        state.on_first_touch, state.stored_events = self._note_first_touch, lambda: self.seq
        self.lasting.begin(state, self._decode)
        self.session, self._state = session, state
        session.state = state

        expected = found | {
            key: value
            for _, event in self._stored
            if event.id in self.repeats.own_ids
            for key, value in event.actions.state_delta.items()
        }
        changed = {key: now.get(key, ABSENT) for key, value in expected.items() if _differ(now.get(key, ABSENT), value)}
        last_seq = self._stored[-1][0] if self._stored else self.found_seq or 0
        self._order.on_passed_all = lambda: self.take_outside(changed, last_seq)
        self._order.begin()
        return state

    def let_go(self) -> None:
        """The journal's parts refer to each other, and would hold the session until Python looks for such cycles."""
        self.session, self._stored, self._state = None, (), self.tracked({})

    def _note_first_touch(self, key: str, value: Any) -> None:
        if isinstance(key, str) and not key.startswith(TEMP):
            self._pending.add(LineKind.WAS, key, *([] if value is ABSENT else [self._encode(value)]))

    def note_end(self, state: TrackedState, step: Place, used: Set[str], changes: dict[str, Any]) -> None:
        """What the step stores may hold, or rest on, the changes of steps that are still running."""
        if state is self._state:
            self.lasting.note_in_state(state, step, used)
        self.lasting.note_in_values(state, step, changes)

    def note_progress(self, events: Sequence[Event]) -> None:
        """Before their write. If their step is cut off, a sibling may run first, and must find what they hold."""
        for number, event in enumerate(events, len(self.held_back) + 1):
            place = self.repeats.place_of(event)
            # ADK stores what a node has changed after its last event by itself, from no step's place.
            if place and (place.is_beside_others or not place.parent):
                delta = event.actions.state_delta if event.actions else {}
                shared = [key for key, value in delta.items() if self._state.is_own_object(key, value)]
                self.lasting.note_in_state(self._state, place, shared)
                if self._state.is_running(place):
                    self.lasting.note(
                        Changes({k: v for k, v in without_temp(delta).items() if k not in shared}, {}),
                        self.seq + number,
                    )

    def without_repeats(self, session: Session, events: list[Event], root: Place) -> list[Event]:
        """Before an append. Gives the handle the events that an earlier attempt has stored, and returns the others."""
        if session is not self.session:
            return events
        new, place = [], here.get()
        for event in events:
            self.repeats.see(event, place if place and place.journal is root.journal else root)
            if self.repeats.is_repeat(event):
                self.repeats.put_in_its_place(session, event)
                event.actions.state_delta = without_temp(event.actions.state_delta)
            else:
                new.append(event)
        self.before_append(new)
        return new

    def before_append(self, events: Sequence[Event]) -> None:
        for event in events:
            for key, value in event.actions.state_delta.items() if event.actions else ():
                self._state.touch(key)
                if self._state.is_own_object(key, value):
                    self.repeats.note_shared(event, key)

    def after_append(self, events: Sequence[Event], seq: float) -> None:
        for event in events:
            self._state.apply(event.actions.state_delta, seq)

    def take_outside(self, changes: dict[str, Any], seq: int) -> None:
        """For state that others have changed, up to this event."""
        if changes:
            self._state.apply(changes, seq + 0.5)
            self.lasting.note(Changes(changes, {}), seq)

    def restore(self, line: Any, position: int) -> None:
        data, removed, stored_events = line
        values = self._decode(data, self._state, position) | dict.fromkeys(removed, ABSENT)
        self._state.restore(None, values, stored_events, position)

    def see_again(self, event: Event, place: Place) -> None:
        """For an event that a finished step gives again. The events of its parts that came before it go first."""
        self.repeats.see(event, place)
        if self.session and self.repeats.is_repeat(event):
            self.repeats.adopt(self.session, place.address, before=event)

    def adopt(self, place: Place) -> None:
        if self.session:
            self.repeats.adopt(self.session, place.address)

    def note_input(self, place: Place, index: int) -> None:
        assert self.session
        self.repeats.inputs[self.session.events[index].id] = place.address
        for address in addresses_above(place.address):
            self._inputs.setdefault(address, {}).setdefault(self.session.events[index].id, index)

    def inputs_left_below(self, step: Place) -> list[tuple[float, Event]]:
        """Early releases of ADK 2 leave them in the handle. Each comes with the time of the event before it."""
        if not (self.session and (inputs := self._inputs.pop(step.address, None))):
            return []
        events = self.session.events
        later = range(max(1, min(inputs.values())), len(events))
        return [(events[n - 1].timestamp, events[n]) for n in later if events[n].id in inputs]

    def put_input_back(self, step: Place, time_before: float, event: Event) -> None:
        assert self.session
        events = self.session.events
        index = next((n + 1 for n in reversed(range(len(events))) if events[n].timestamp == time_before), len(events))
        events.insert(index, event)
        self.note_input(step, index)


def _differ(stored: Any, other: Any) -> bool:
    if stored is ABSENT or other is ABSENT:
        return stored is not other
    return canonical(stored) != canonical(flatten_state({"": other})[""])
