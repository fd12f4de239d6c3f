"""Turns any SDK's event into a document, by the models of the installed ADK. Unknown keys are kept."""

import functools
import typing
from collections.abc import Iterator
from typing import Any

from google.adk.events.event import Event
from pydantic import BaseModel

from session_store.events.documents import Document, to_actions
from session_store.events.flatten import flatten
from session_store.events.foreign.forms import in_python_form
from session_store.events.foreign.spelling import camel, get, own_copy, take
from session_store.events.foreign.times import to_seconds

# Python's `Event` has no place for these fields, so they load under this key of `custom_metadata`.
OTHER_SDK = "other_sdk"
_ONLY_ELSEWHERE = (
    *("is_node_error", "error_type", "attempt_count", "is_scratchpad"),
    *("requested_input", "session_resumption_handle"),
)
_ACTIONS_ONLY_ELSEWHERE = ("deleted_artifact_ids", "custom_metadata")


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is dict:
        return None
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


@functools.cache
def _fields(model: type[BaseModel]) -> dict[str, tuple[str, type[BaseModel] | None]]:
    """Maps the snake_case and the camelCase spelling of each field to its name and the model that it holds."""
    model.model_rebuild()  # Until google-genai has used a model, its annotations can be forward references.
    return {
        spelling: (name, _model_in(field.annotation))
        for name, field in model.model_fields.items()
        for spelling in (name, camel(name), field.alias or name)
    }


def _snake_cased(value: Any, model: type[BaseModel] | None) -> Any:
    if model and isinstance(value, list):
        return [_snake_cased(item, model) for item in value]
    if model is None or not isinstance(value, dict):
        return value
    fields: Document = {}
    for key, member in value.items():
        name, held = _fields(model).get(key, (key, None))
        if member is not None and fields.setdefault(name, cased := _snake_cased(member, held)) not in (cased,):
            raise ValueError(f"it has {name} in two spellings, with different values. Keep one")
    return fields


def unknown_fields(value: Any, model: type[BaseModel] | None = Event) -> Iterator[str]:
    """The fields of a document that a loaded event goes without, such as `actions.tenant`."""
    if model and isinstance(value, list):
        yield from (name for item in value for name in unknown_fields(item, model))
    elif model and isinstance(value, dict):
        for key, member in value.items():
            if key in _fields(model):
                yield from (f"{key}.{name}" for name in unknown_fields(member, _fields(model)[key][1]))
            else:
                yield key


def to_document(event: Any) -> Document:
    """The id and the time are absent if the event has none. Raises ValueError."""
    if not isinstance(event, dict):
        raise ValueError("it is not a JSON object")
    document: Document = _snake_cased(in_python_form(event), Event)
    moment = to_seconds(document.pop("timestamp", None))
    # Go writes a time that is not set as the year 1.
    if moment is not None and not (isinstance(moment, float) and moment < 0):
        document["timestamp"] = moment
    actions = own_copy(document, "actions")
    _spell_out_shorthands(document, actions)
    if isinstance(document.get("custom_metadata", {}), dict) and (others := _take_others(document, actions)):
        own_copy(document, "custom_metadata")[OTHER_SDK] = others
    if isinstance(document["actions"], dict):
        document["actions"] = to_actions(actions)
    return document


def _take_others(document: Document, actions: Document) -> Document:
    found = {name: take(document, name) for name in _ONLY_ELSEWHERE}
    found |= {name: take(actions, name) for name in _ACTIONS_ONLY_ELSEWHERE}
    return {name: value for name, value in found.items() if value not in (None, "", [], {})}


def _spell_out_shorthands(document: Document, actions: Document) -> None:
    """ADK also loads `message`, `state`, `route` and `node_path`, which stand for other fields. Go has `routes`."""
    if "message" in document:
        if "content" in document:
            raise ValueError("it has both a message and content; keep one")
        document["content"] = flatten(Event.model_validate({"message": document.pop("message")}))["content"]
    if "state" in document:
        actions["state_delta"] = document.pop("state")
    if get(document, "node_path") is not None:
        own_copy(document, "node_info")["path"] = take(document, "node_path")
    for name in ("route", "routes"):
        if name in document and "route" not in actions:
            actions["route"] = document.pop(name)
    routes = route if isinstance(route := actions.get("route"), list) else [route]
    if any(isinstance(each, float) and not each.is_integer() for each in routes):
        raise ValueError("its route is a fraction, which TypeScript allows and Python's ADK does not. Make it text")
