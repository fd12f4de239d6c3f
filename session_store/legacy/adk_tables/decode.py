"""Decodes the rows of ADK's tables. An unreadable row raises ValueError, with a reason for the operator."""

import contextlib
import datetime
import enum
import pickle
from collections.abc import Mapping
from typing import Any

from google.adk.events.event import Event

from session_store.events.documents import Document, to_actions
from session_store.events.foreign import documents, jvm
from session_store.events.foreign.times import to_seconds
from session_store.events.jsontext import loads
from session_store.legacy.adk_tables import times
from session_store.legacy.adk_tables.layouts import TOOL_IDS, V0_FLAGS, V0_JSON, V0_TEXT
from session_store.legacy.adk_tables.pickles import field_names, read_actions, written_since_2_9

OldRow = Mapping[str, Any]
# ADK reads both this and NULL as empty actions.
_PICKLED_NONE = pickle.dumps(None)
_FIELD_BY_JSON_COLUMN = [(name, name.removesuffix("_json")) for name in (*V0_JSON, TOOL_IDS)]


class Writer(enum.Enum):
    """What a row shows of the service that wrote it."""

    PYTHON = enum.auto()
    TYPESCRIPT = enum.auto()
    CAMEL_CASE = enum.auto()
    JSON_ACTIONS = enum.auto()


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
    return jvm.without_removed(_object("state", stored))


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


def has_json_actions(row: OldRow) -> bool:
    """Go's SDK, and some services for Java, have the columns of the first layout with JSON in place of the pickle."""
    actions = row["actions"] if is_pickled(row) else None
    if isinstance(actions, bytes | memoryview):
        actions = bytes(actions) if actions[:1] == b"{" else None
    try:
        return isinstance(_json("actions", actions), dict)
    except ValueError:
        return False


def _counts_milliseconds(document: Document) -> bool:
    moment = document.get("timestamp")
    return isinstance(moment, (int, float)) and to_seconds(moment) < moment


def _has_capitals(document: Document) -> bool:
    actions = document.get("actions")
    keys = "".join([*document, *(actions if isinstance(actions, dict) else ())])
    return keys != keys.lower()


def writer_of(row: OldRow) -> Writer:
    if is_pickled(row):
        return Writer.JSON_ACTIONS if has_json_actions(row) else Writer.PYTHON
    with contextlib.suppress(ValueError):
        document = _object("event_data", row["event_data"])
        if _has_capitals(document):
            return Writer.CAMEL_CASE
        if _counts_milliseconds(document):
            return Writer.TYPESCRIPT
    return Writer.PYTHON


def _is_pythons(document: Document) -> bool:
    """Whether it is as ADK's own service stores it, and so is a document already."""
    has_seconds = isinstance(document.get("timestamp"), int | float) and not _counts_milliseconds(document)
    return has_seconds and "invocation_id" in document and not _has_capitals(document)


def fields_that_adk_loads(row: OldRow) -> set[str]:
    """The fields to which ADK's own service gives a value, if the row needs converting. It uses none of our reading."""
    if not is_pickled(row) and not _is_pythons(document := _object("event_data", row["event_data"])):
        with contextlib.suppress(ValueError):
            return fields_with_values(Event.model_validate(document | {"timestamp": 0}))
    return set()


def fields_with_values(event: Event) -> set[str]:
    named = [*event, *((f"actions.{name}", value) for name, value in event.actions)]
    return {name for name, value in named if value} - {"invocation_id"}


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
    if is_pickled(row):
        document = _from_columns(row)
    elif not _is_pythons(document := _object("event_data", row["event_data"])):
        document = documents.to_document(document)
    document["id"] = row["id"]
    document["invocation_id"] = _text(row["invocation_id"] or document.get("invocation_id") or "")
    if document.setdefault("timestamp", epoch) is None:
        raise ValueError("its timestamp is not a time")
    if isinstance(actions := document.get("actions"), dict):
        document["actions"] = to_actions(actions)
    return document


def _from_columns(row: OldRow) -> Document:
    if has_json_actions(row):
        raise ValueError("its actions are JSON, as ADK's Go SDK and some services for Java write them, not a pickle")
    document: Document = {"actions": read_actions(_pickle_of(row))}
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
