"""Event to row and back. A *document* is the form between: the event as snake_case JSON data."""

import math
from typing import Any, NamedTuple

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions

from session_store.errors import InvalidInputError
from session_store.flatten import DEFAULT_LIMITS, Limits, flatten
from session_store.hydrate import build_event
from session_store.jsontext import canonical, dumps, for_text_column, loads
from session_store.tables import MAX_ID_BYTES

Document = dict[str, Any]
_OUTSIDE_A_NODE = {"path": ""}
_EMPTY_BY_DEFAULT = {name for name, field in EventActions.model_fields.items() if field.default_factory is dict}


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


def is_storable_id(value: object) -> bool:
    return isinstance(value, str) and for_text_column(value) == value and len(value.encode()) <= MAX_ID_BYTES


def check_id(field: str, value: object) -> None:
    if not is_storable_id(value):
        raise InvalidInputError(
            f"{field} must be text of at most {MAX_ID_BYTES} bytes in UTF-8 (128 characters of any script), "
            "without NUL or half a surrogate pair. Use a shorter or a plainer id."
        )


def event_to_document(event: Event, limits: Limits = DEFAULT_LIMITS) -> Document:
    document: Document = flatten(event, limits)
    return document


def without_defaults(actions: Document) -> Document:
    """Actions as `event_to_document` writes them. An empty `agent_state` is not a default, and stays."""
    return {
        name: value
        for name, value in actions.items()
        if value is not None and not (name in _EMPTY_BY_DEFAULT and value == {})
    }


def check_document(document: Document) -> None:
    """Refuses what could not be loaded again: ADK does not validate a field that is assigned later."""
    check_id("The event's id", document.get("id"))
    timestamp = document.get("timestamp")
    if not document["id"] or not isinstance(timestamp, int | float) or not math.isfinite(timestamp):
        raise InvalidInputError("An event needs an id, and a finite number of seconds as its timestamp.")
    try:
        build_event(document)
    except ValueError as error:
        raise InvalidInputError(f"Event {document['id']} is not a valid ADK event: {error}") from None


def document_to_row(document: Document) -> EventRow:
    rest = dict(document)
    actions = dict(rest.pop("actions", None) or ())
    route = actions.pop("route", None)
    node_info = rest.pop("node_info", None)
    path = node_info.get("path") if node_info else None
    return EventRow(
        rest.pop("id"),
        _take_text(rest, "invocation_id") or "",
        _take_text(rest, "author") or "",
        _take_text(rest, "branch"),
        float(rest.pop("timestamp")),
        None if node_info is None or node_info == _OUTSIDE_A_NODE else dumps(node_info),
        for_text_column(path) if path else None,
        _take_json(rest, "output"),
        None if route is None else dumps(route),
        _take_text(rest, "isolation_scope"),
        _take_json(rest, "content"),
        dumps(actions) if actions else None,
        _take_json(rest, "long_running_tool_ids"),
        _take_text(rest, "error_code"),
        _take_text(rest, "error_message"),
        dumps(rest) if rest else None,
    )


def _take_text(rest: Document, name: str) -> str | None:
    """A text that its column cannot hold stays behind, for the overflow."""
    value = rest.pop(name, None)
    if value is None:
        return None
    if (shown := for_text_column(value)) != value:
        rest[name] = value
    return shown


def _take_json(rest: Document, name: str) -> str | None:
    value = rest.pop(name, None)
    return None if value is None else dumps(value)


def row_to_document(row: EventRow) -> Document:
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


def row_to_event(row: EventRow) -> Event:
    return build_event(row_to_document(row))


def same_event(one: EventRow, other: EventRow) -> bool:
    return one == other or canonical(row_to_document(one)) == canonical(row_to_document(other))


def texts_of(row: EventRow) -> list[str]:
    return [value for value in row if type(value) is str]
