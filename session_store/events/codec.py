"""The one place where events and state become rows, and rows become events and state."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from google.adk.events.event import Event

from session_store.events.documents import Document, check_document, event_to_document
from session_store.events.flatten import DEFAULT_LIMITS, Limits, flatten_state
from session_store.events.hydrate import build_event
from session_store.events.ids import hash_of
from session_store.events.interrupts import Signals, function_calls, signals_of
from session_store.events.jsontext import canonical, dumps, for_text_column, loads
from session_store.events.stamps import has_stamps, in_any_order
from session_store.events.state import StateChanges, StateEntry, split_state, without_temp

_OUTSIDE_A_NODE = {"path": ""}


class EventRow(NamedTuple):
    """The columns of `store_events` after its key. JSON columns hold their text."""

    id: str
    invocation_id: str
    author: str
    branch: str | None
    timestamp: float
    node_info: str | None
    node_path: str | None
    output: str | None
    route: str | None
    isolation_scope: str | None
    content: str | None
    actions: str | None
    long_running_tool_ids: str | None
    error_code: str | None
    error_message: str | None
    overflow: str | None

    def texts(self) -> list[str]:
        return [value for value in self if type(value) is str]


class NewEvent(NamedTuple):
    """An event that is ready to be inserted."""

    row: EventRow
    signals: Signals | None
    # Empty for a copied or imported event: its session's state is copied too, and not replayed.
    state: StateChanges


class StateRow(Protocol):
    """A `StateEntry`, or a row of a state table."""

    @property
    def name(self) -> str: ...
    @property
    def exact_name(self) -> str | None: ...
    @property
    def value(self) -> str: ...


class Codec:
    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.limits = limits

    def encode_event(self, event: Event) -> NewEvent:
        """For an append: within the limits, with its state changes, and without `temp:` keys."""
        if event.actions and (delta := event.actions.state_delta) and len(kept := without_temp(delta)) < len(delta):
            event = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": kept})})
        document = event_to_document(event, self.limits)
        row, signals, _ = self.encode_document(document)
        self.check_size(row)
        return NewEvent(row, signals, self._state_changes(document.get("actions", {}).get("state_delta")))

    def encode_document(self, document: Document) -> NewEvent:
        """For a copy or an import. Raises InvalidInputError if it could not be loaded again."""
        check_document(document)
        return NewEvent(self.to_row(document), signals_of(document), {})

    def check_size(self, row: EventRow) -> None:
        self.limits.check_size(row.texts())

    def to_row(self, document: Document) -> EventRow:
        """Checks nothing."""
        rest = dict(document)
        actions = dict(rest.pop("actions", None) or ())
        route = actions.pop("route", None)
        node_info = rest.pop("node_info", None)
        path = node_info.get("path") if node_info else None
        return EventRow(
            id=rest.pop("id"),
            invocation_id=_take_text(rest, "invocation_id") or "",
            author=_take_text(rest, "author") or "",
            branch=_take_text(rest, "branch"),
            timestamp=float(rest.pop("timestamp")),
            node_info=None if node_info is None or node_info == _OUTSIDE_A_NODE else dumps(node_info),
            node_path=for_text_column(path) if path else None,
            output=_take_json(rest, "output"),
            route=None if route is None else dumps(route),
            isolation_scope=_take_text(rest, "isolation_scope"),
            content=_take_json(rest, "content"),
            actions=dumps(actions) if actions else None,
            long_running_tool_ids=_take_json(rest, "long_running_tool_ids"),
            error_code=_take_text(rest, "error_code"),
            error_message=_take_text(rest, "error_message"),
            overflow=dumps(rest) if rest else None,
        )

    def to_document(self, row: EventRow) -> Document:
        actions = loads(row.actions) if row.actions else {}
        document: Document = {
            "id": row.id,
            "invocation_id": row.invocation_id,
            "author": row.author,
            "timestamp": row.timestamp,
            "actions": actions,
            "node_info": loads(row.node_info) if row.node_info else {"path": ""},
        }
        if row.content is not None:
            document["content"] = loads(row.content)
        if row.output is not None:
            document["output"] = loads(row.output)
        if row.route is not None:
            actions["route"] = loads(row.route)
        if row.long_running_tool_ids is not None:
            document["long_running_tool_ids"] = loads(row.long_running_tool_ids)
        if row.branch is not None:
            document["branch"] = row.branch
        if row.isolation_scope is not None:
            document["isolation_scope"] = row.isolation_scope
        if row.error_code is not None:
            document["error_code"] = row.error_code
        if row.error_message is not None:
            document["error_message"] = row.error_message
        if row.overflow is not None:
            document.update(loads(row.overflow))
        return document

    def to_event(self, row: EventRow) -> Event:
        return build_event(self.to_document(row))

    def route_of(self, row: EventRow) -> Any:
        return None if row.route is None else loads(row.route)

    def same_event(self, one: EventRow, other: EventRow) -> bool:
        """Whether two rows hold the same data, whatever the order of its keys."""
        return one == other or self._comparable(one) == self._comparable(other)

    def _comparable(self, row: EventRow) -> str:
        document = self.to_document(row)
        if has_stamps(document.get("custom_metadata")):
            for call in function_calls(document):
                call["args"] = in_any_order(call.get("args"))
        return canonical(document)

    def encode_initial_state(self, state: dict[str, Any]) -> StateChanges:
        """For a new session: within the limits, and without `temp:` keys."""
        changes = self._state_changes(flatten_state(without_temp(state), self.limits))
        self.limits.check_size([text for entries in changes.values() for e in entries for text in (e.name, e.value)])
        return changes

    def _state_changes(self, state: Document | None) -> StateChanges:
        return {scope: self.encode_state(values) for scope, values in split_state(state).items()} if state else {}

    def encode_state(self, values: Document) -> list[StateEntry]:
        """The keys of one scope, named without its prefix. The values must be plain data."""
        return [self.encode_entry(name, value, place) for place, (name, value) in enumerate(values.items())]

    def encode_entry(self, name: str, value: Any, place: int) -> StateEntry:
        shown = for_text_column(name)
        return StateEntry(hash_of(name), shown, None if shown == name else dumps(name), dumps(value), place)

    def decode_state(self, rows: Iterable[StateRow], prefix: str = "") -> Document:
        return {prefix + self.state_name(row): loads(row.value) for row in rows}

    def state_name(self, row: StateRow) -> str:
        return row.name if row.exact_name is None else str(loads(row.exact_name))


def _take_text(rest: Document, name: str) -> str | None:
    """Removes the field from `rest`. A text that its column cannot hold exactly stays there, for the overflow."""
    value = rest.pop(name, None)
    if value is None:
        return None
    if (shown := for_text_column(value)) != value:
        rest[name] = value
    return shown


def _take_json(rest: Document, name: str) -> str | None:
    value = rest.pop(name, None)
    return None if value is None else dumps(value)
