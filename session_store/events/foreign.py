"""Events as `adk web` and the other SDKs spell them, turned into documents. Unknown keys are kept."""

import datetime
import functools
import typing
from typing import Any

from google.adk.events.event import Event
from pydantic import BaseModel

from session_store.events.documents import Document, to_actions

# As seconds this is the year 5138, and as milliseconds 1973.
_MILLISECONDS_FROM = 1e11


def to_seconds(moment: Any) -> Any:
    """TypeScript and Java count milliseconds, and Go writes RFC 3339."""
    if isinstance(moment, str):
        try:
            parsed = datetime.datetime.fromisoformat(moment)
        except ValueError:
            raise ValueError(f"the time {moment!r} is text, but not a date such as 2026-01-31T12:00:00Z") from None
        if parsed.tzinfo is None:
            raise ValueError(f"the time {moment!r} names no zone")
        return parsed.timestamp()
    if isinstance(moment, int | float) and moment >= 1000 * _MILLISECONDS_FROM:
        raise ValueError(f"the time {moment} is neither seconds nor milliseconds since 1970")
    return moment / 1000 if isinstance(moment, int | float) and moment >= _MILLISECONDS_FROM else moment


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is dict:
        return None
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


@functools.cache
def _fields(model: type[BaseModel]) -> dict[str, tuple[str, type[BaseModel] | None]]:
    """Maps the snake_case and the camelCase spelling of each field to its name and the model that it holds."""
    return {
        spelling: (name, _model_in(field.annotation))
        for name, field in model.model_fields.items()
        for spelling in (name, field.alias or name)
    }


def _snake_cased(value: Any, model: type[BaseModel] | None) -> Any:
    if model and isinstance(value, list):
        return [_snake_cased(item, model) for item in value]
    if model is None or not isinstance(value, dict):
        return value
    members = ((_fields(model).get(key, (key, None)), member) for key, member in value.items() if member is not None)
    return {name: _snake_cased(member, held) for (name, held), member in members}


def to_document(event: Any, default_id: str, default_time: float | None) -> Document:
    """The defaults are for an event that lacks an id or a time. Raises ValueError."""
    if not isinstance(event, dict):
        raise ValueError("it is not a JSON object")
    document: Document = _snake_cased(event, Event)
    document["id"] = document.get("id") or default_id
    document["timestamp"] = to_seconds(document.get("timestamp", default_time))
    if isinstance(actions := document.get("actions", {}), dict):
        document["actions"] = actions = to_actions(actions)
        if isinstance(compaction := actions.get("compaction"), dict):
            compaction |= {name: to_seconds(value) for name, value in compaction.items() if name.endswith("_timestamp")}
        for name in ("route", "routes"):
            if name in document and "route" not in actions:
                actions["route"] = document.pop(name)
    return document
