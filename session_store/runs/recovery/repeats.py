"""Recognises the events that an earlier attempt has stored, so that the stored one takes its repeat's place."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.events.flatten import flatten_state
from session_store.events.jsontext import canonical
from session_store.intercept.places import Place, PlaceKind
from session_store.runs.recovery.changes.contents import can_change
from session_store.runs.recovery.changes.in_place import InPlaceChanges
from session_store.runs.recovery.changes.state import TrackedState
from session_store.runs.recovery.order import addresses_above
from session_store.runs.recovery.records import Line, LineKind
from session_store.runs.recovery.values import TEMP, digest

KeepTime = Callable[[Place, Event, str], None]


class _Stored(NamedTuple):
    seq: int
    event: Event
    address: str
    # The keys for which it held the state's own object. The ends of steps give that its content, and not this event.
    shared: list[str]


@dataclasses.dataclass
class _New:
    likeness: str
    place: Place
    shared: list[str] = dataclasses.field(default_factory=list)
    is_edited: bool = False


def likeness(event: Event, place: Place, in_place: InPlaceChanges) -> str:
    """What an event has in common with its repeat.

    Events that ADK makes come again in the same order, so their kind is enough. A step that was cut off may say
    something else the second time, so its own events must be equal, apart from ids that it draws at random,
    and from lists and dicts that it shares with steps beside it.
    """
    parts = (event.content and event.content.parts) or ()
    calls = [(part.function_call or part.function_response) for part in parts]
    actions = event.actions
    # ADK fills the path in after an agent has given the event, but a streamed answer shares it with its pieces.
    path = None if place.kind is PlaceKind.AGENT else event.node_info.path
    alike: list[Any] = [place.address, event.author, event.branch, path, event.error_code]
    alike += [actions.agent_state, actions.end_of_agent, bool(actions.compaction), [c.name for c in calls if c]]
    if place.is_step:
        said = [part for part, call in zip(parts, calls, strict=True) if not call]
        asked = [_without_ids(call, event) for call in event.get_function_calls()]
        delta = actions.state_delta
        if place.is_beside_others:
            delta = {key: value for key, value in delta.items() if not in_place.is_shared_by(place, value)}
        alike += [said, asked, event.output, actions.route, delta]
    return digest(alike)[0]


def _without_ids(call: Any, event: Event) -> Any:
    if call.name == "adk_request_credential":  # Its arguments hold a random `state` for OAuth.
        return None
    return {name: value for name, value in (call.args or {}).items() if value != call.id}


class Repeats:
    """`keep_time` gets each event of an inner run, with its likeness."""

    def __init__(
        self, lines: Iterable[Line], stored: Sequence[tuple[int, Event]], keep_time: KeepTime, in_place: InPlaceChanges
    ) -> None:
        self._keep_time, self._in_place = keep_time, in_place
        by_id = {event.id: (seq, event) for seq, event in stored}
        # Stored events that have not come again yet: by id, by likeness, and by each address at or above their own.
        self._awaited: dict[str, _Stored] = {}
        self._alike: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        self._below: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        for id, alike, address, *shared in lines:
            if id in by_id:
                self._awaited[id] = _Stored(*by_id[id], address, shared)
                self._alike[alike].append(id)
                for each in (address, *addresses_above(address)):
                    self._below[each].append(id)
        self._seqs = {id: stored.seq for id, stored in self._awaited.items()}
        self.own_ids = self._seqs.keys()
        # Events on their way to the session: the repeats, and the new ones.
        self._repeats: dict[str, _Stored] = {}
        self._new: dict[str, _New] = {}
        # The handle has the agents' inputs too, which are never stored. For each one's id, the address that it is for.
        self.inputs: dict[str, str] = {}

    def see(self, event: Event, place: Place, *, keeps_its_id: bool = False) -> None:
        """The innermost place sees an event first. A repeat gets the stored one's ids there, before ADK uses them.

        An event `keeps_its_id` if it is stored only after its step's end, from which it then comes again.
        """
        if event.partial or event.id in self._new or event.id in self._repeats:
            return
        stored = self._awaited.pop(event.id, None)
        if stored is None:
            alike = "" if keeps_its_id else likeness(event, place, self._in_place)
            candidates = self._alike.get(alike) if alike else None
            while candidates and stored is None:
                stored = self._awaited.pop(candidates.popleft(), None)
            if stored is None:
                self._new[event.id] = _New(alike, place)
                if alike and place.is_in_an_inner_run:
                    self._keep_time(place, event, alike)
                return
        event.id, event.timestamp = stored.event.id, stored.event.timestamp
        if (event.long_running_tool_ids or None) != (stored.event.long_running_tool_ids or None):
            event.content = copy.deepcopy(stored.event.content)
            event.long_running_tool_ids = copy.copy(stored.event.long_running_tool_ids)
        self._repeats[event.id] = stored

    def is_repeat(self, event: Event) -> bool:
        return event.id in self._repeats

    def likeness_of(self, event: Event) -> str | None:
        return self._new[event.id].likeness if event.id in self._new else None

    def place_of(self, event: Event) -> Place | None:
        return self._new[event.id].place if event.id in self._new else None

    def is_from_below(self, event: Event, address: str) -> bool:
        return event.id in self._new and self._new[event.id].place.address.startswith(f"{address}/")

    def note_edited(self, event: Event) -> None:
        """A plugin has changed its values in place, and is not shown its repeat."""
        if new := self._new.get(event.id):
            new.is_edited = True

    def note_shared(self, event: Event, key: str) -> None:
        if (new := self._new.get(event.id)) and not new.is_edited:
            new.shared.append(key)

    def lines_for(self, ids: Iterable[str]) -> list[Line]:
        known = ((id, self._new[id]) for id in ids if id in self._new)
        return [[str(LineKind.EVENT), id, new.likeness, new.place.address, *new.shared] for id, new in known]

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._new.pop(id, None)

    def put_in_its_place(self, session: Session, event: Event) -> None:
        """Gives the handle what appending the repeat would have given it."""
        stored, live = self._repeats.pop(event.id), event.actions.state_delta
        first, shared = stored.event.actions.state_delta, stored.shared
        delta = {key: _as_first_given(live.get(key, value), value) for key, value in first.items()}
        delta |= _present(session, shared)
        delta |= {key: value for key, value in live.items() if key.startswith(TEMP) or key in shared}
        self._add(session, stored, delta)

    def adopt(self, session: Session, address: str, before: Event | None = None) -> None:
        """Adds the events from this place that will not come again to the handle: all, or those before one."""
        limit = self._repeats[before.id].seq if before and before.id in self._repeats else None
        ids = self._below.get(address)
        while ids:
            stored = self._awaited.get(ids[0])
            if stored and limit is not None and stored.seq > limit:
                return
            if self._awaited.pop(ids.popleft(), None) and stored:
                delta = copy.deepcopy(stored.event.actions.state_delta) | _present(session, stored.shared)
                self._add(session, stored, delta)

    def _add(self, session: Session, stored: _Stored, delta: dict[str, Any]) -> None:
        """Branches may come back in another order than the stored one, which prompts and summaries go by."""
        place, seq = len(session.events), stored.seq
        above = {stored.address, *addresses_above(stored.address)}
        for before in reversed(range(place)):
            other = session.events[before].id
            if self._seqs.get(other, seq) < seq or self.inputs.get(other) in above:
                break
            if other in self._seqs or other in self._new:
                place = before
        session.events.insert(place, stored.event)
        if isinstance(session.state, TrackedState):
            session.state.apply(delta, seq)
        else:
            session.state.update(delta)


def _present(session: Session, keys: list[str]) -> dict[str, Any]:
    return {key: value for key in keys if can_change(value := dict.get(session.state, key))}


def _as_first_given(live: Any, stored: Any) -> Any:
    """The first attempt went on with the value itself, and not with its JSON form. But a plugin may have changed it."""
    is_same = digest(live)[1] is not None or canonical(flatten_state({"": live})[""]) == canonical(stored)
    return live if is_same else copy.deepcopy(stored)
