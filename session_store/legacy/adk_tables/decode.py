"""Decodes the rows of ADK's tables. An unreadable row raises ValueError, with a reason for the operator."""

import datetime
import pickle
from collections.abc import Mapping
from typing import Any

from session_store.events import foreign
from session_store.events.documents import Document, to_actions
from session_store.events.jsontext import loads
from session_store.legacy.adk_tables import times
from session_store.legacy.adk_tables.layouts import TOOL_IDS, V0_FLAGS, V0_JSON, V0_TEXT
from session_store.legacy.adk_tables.pickles import field_names, read_actions, written_since_2_9

OldRow = Mapping[str, Any]
# ADK reads both this and NULL as empty actions.
_PICKLED_NONE = pickle.dumps(None)
_FIELD_BY_JSON_COLUMN = [(name, name.removesuffix("_json")) for name in (*V0_JSON, TOOL_IDS)]


def _json(column: str, stored: Any) -> Any:
    if not isinstance(stored, (str, bytes)):
        return stored
    try:
        return loads(stored)
    except (ValueError, RecursionError):
        raise ValueError(f"its {column} is not valid JSON") from None


def _text(stored: str | bytes) -> str:
    return stored.decode() if isinstance(stored, bytes) else stored


def _object(column: str, stored: Any) -> Document:
    value = _json(column, stored)
    if not isinstance(value, dict):
        raise ValueError(f"its {column} is not a JSON object")
    return value


def to_state(stored: Any) -> Document:
    return _object("state", stored)


def is_pickled(row: OldRow) -> bool:
    return row.get("event_data") is None and "actions" in row


def _pickle_of(row: OldRow) -> bytes:
    if type(actions := row["actions"]) is bytes:
        return actions
    if actions is None:
        return _PICKLED_NONE
    if not isinstance(actions, bytes | memoryview):
        raise ValueError("its actions are not a pickle")
    return bytes(actions)


def is_from_go(row: OldRow) -> bool:
    """The Go SDK has the columns of the first layout, with JSON in place of the pickle."""
    if not is_pickled(row) or not isinstance(row["actions"], bytes | memoryview) or row["actions"][:1] != b"{":
        return False
    try:
        return bool(_object("actions", bytes(row["actions"])))
    except ValueError:
        return False


def _counts_milliseconds(document: Document) -> bool:
    moment = document.get("timestamp")
    return isinstance(moment, (int, float)) and foreign.to_seconds(moment) < moment


def is_from_typescript(row: OldRow) -> bool:
    try:
        return not is_pickled(row) and _counts_milliseconds(_object("event_data", row["event_data"]))
    except ValueError:
        return False


def field_evidence(row: OldRow) -> tuple[set[str], set[str]]:
    """The names of the fields that the row's writer stored, for the event and for its actions."""
    if is_pickled(row):
        return set(), field_names(_pickle_of(row))
    document = _object("event_data", row["event_data"])
    return set(document), set(actions) if isinstance(actions := document.get("actions"), dict) else set()


def author_and_content(row: OldRow) -> tuple[Any, Any]:
    """Quicker than `to_document`, because it reads no pickle."""
    if is_pickled(row):
        return _text(row.get("author") or ""), _json("content", row.get("content"))
    document = _object("event_data", row["event_data"])
    return document.get("author"), document.get("content")


def exact_time(row: OldRow) -> float | None:
    """The event's epoch, if the row tells it whatever its writer's zone was. It never raises."""
    try:
        if is_pickled(row):
            return times.first_epoch(row["timestamp"]) if written_since_2_9(_pickle_of(row)) else None
        exact = _object("event_data", row["event_data"]).get("timestamp")
    except ValueError:
        return None
    return times.first_epoch(exact) if isinstance(exact, int | float) else None


def possible_times(row: OldRow, zone: datetime.tzinfo) -> tuple[float, ...]:
    """The epochs that the event's time can mean. It never raises: `to_document` reports what is wrong with a row."""
    exact = None if zone is datetime.UTC and is_pickled(row) else exact_time(row)
    return times.possible_epochs(row["timestamp"], zone) if exact is None else (exact,)


def to_document(row: OldRow, epoch: float | None) -> Document:
    """`epoch` is the time to use where the row has no exact one."""
    document = _from_columns(row) if is_pickled(row) else _object("event_data", row["event_data"])
    if _counts_milliseconds(document):
        document = foreign.to_document(document, row["id"], epoch)
    document["id"] = row["id"]
    document["invocation_id"] = _text(row["invocation_id"] or "")
    if document.setdefault("timestamp", epoch) is None:
        raise ValueError("its timestamp is not a time")
    if isinstance(actions := document.get("actions"), dict):
        document["actions"] = to_actions(actions)
    return document


def _from_columns(row: OldRow) -> Document:
    actions = _pickle_of(row)
    if actions.startswith(b"{") and is_from_go(row):
        raise ValueError("its actions are JSON, as ADK's Go SDK writes them, which this package cannot read")
    document: Document = {"actions": read_actions(actions)}
    stored = row.get
    for name in V0_TEXT:
        if (value := stored(name)) is not None:
            document[name] = _text(value)
    for name in V0_FLAGS:
        if (value := stored(name)) is not None:
            document[name] = bool(value)
    for name, field in _FIELD_BY_JSON_COLUMN:
        if (value := stored(name)) and (value := _json(name, value)) is not None:
            document[field] = value
    return document
