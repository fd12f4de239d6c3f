"""Builds an `Event` from a stored document.

Validation is most of the cost of loading a session, because genai runs Python hooks for every part. A document
whose values already have their fields' types is therefore assembled directly. All else goes to Pydantic.
"""

import binascii
import contextlib
import copy
import functools
import logging
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any

import pydantic
from google.adk.events.event import Event
from pydantic import BaseModel, ValidationError

from session_store.adk import INERT_MODEL_HOOKS

logger = logging.getLogger("session_store")

_Reader = Callable[[Any], Any]
# Pydantic's private fields of an instance. `model_construct` fills the same ones, at several times the cost.
_SLOTS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_MODEL_ATTRIBUTES = ("__pydantic_decorators__", "__pydantic_custom_init__", "__pydantic_post_init__")
_SCALARS = (str, bool, int, float)
_FREE_FORM = (dict, (str, Any))
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


class _NeedsValidation(Exception):
    """Direct assembly gives up on this document."""


def build_event(document: dict[str, Any]) -> Event:
    """Raises ValueError, naming fields but no values. The event may share parts of `document`."""
    try:
        event: Event = _event_reader()(document)
    except (_NeedsValidation, KeyError, ValueError):
        return _validated(document)
    return event


@functools.cache
def _event_reader() -> _Reader:
    """Direct assembly skips ADK's hooks, so it is used only if it builds a sample just as Pydantic does."""
    parts = [{"text": "text"}, {"function_call": {"id": "call", "name": "tool", "args": {"a": 1}}}]
    sample = {"id": "id", "timestamp": 1.0, "author": "author", "content": {"role": "model", "parts": parts}}
    sample |= {"actions": {"state_delta": {"key": 1}}, "node_info": {"path": "node@1"}, "output": 0}
    with contextlib.suppress(_NeedsValidation):
        if _model_reader(Event)(copy.deepcopy(sample)) == Event.model_validate(sample):
            return _model_reader(Event)
        logger.warning("ADK builds its events in a new way, so sessions load more slowly. Upgrade adk-session-store.")
    return _refuse


def _validated(document: dict[str, Any]) -> Event:
    known = {name: value for name, value in document.items() if name in Event.model_fields}
    for name in document.keys() - known.keys():
        _warn_of_unknown(name)
    while True:
        try:
            return Event.model_validate(known)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)
        unknown = [fault["loc"] for fault in faults if fault["type"] == "extra_forbidden"]
        if not unknown:
            raise ValueError("; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in faults[:3]))
        for path in unknown:
            known = _without(known, path)
            _warn_of_unknown(".".join(step for step in path if isinstance(step, str)))


def _without(value: Any, path: tuple[int | str, ...]) -> Any:
    value = copy.copy(value)
    try:
        if len(path) == 1:
            del value[path[0]]
        else:
            value[path[0]] = _without(value[path[0]], path[1:])
    except (LookupError, TypeError):
        raise ValueError(f"{path[-1]}: not a field here") from None
    return value


@functools.lru_cache(maxsize=1024)
def _warn_of_unknown(field: str) -> None:
    logger.warning("The installed ADK has no event field %r. Rows keep it; loaded events go without.", field)


def _refuse(value: Any) -> Any:
    raise _NeedsValidation


def _read_bytes(value: Any) -> bytes:
    if type(value) is bytes:
        return value
    if type(value) is not str:
        raise _NeedsValidation
    return binascii.a2b_base64(value.encode().translate(_TO_STANDARD_BASE64), strict_mode=True)


def _alternatives(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return list(typing.get_args(annotation))
    return [annotation]


def _reading(annotation: Any) -> tuple[frozenset[type], _Reader]:
    """The types that a field takes as they are, and the reader for any other value."""
    choices = _alternatives(annotation)
    if Any in choices:
        return frozenset({*_SCALARS, type(None), list, dict}), _refuse
    free_form = [choice for choice in choices if (typing.get_origin(choice), typing.get_args(choice)) == _FREE_FORM]
    as_is = [choice for choice in choices if choice in _SCALARS or choice is type(None)]
    others = [choice for choice in choices if choice not in (*as_is, *free_form)]
    return frozenset(as_is + [dict] * len(free_form)), _reader(others[0]) if len(others) == 1 else _refuse


def _reader(annotation: Any) -> _Reader:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bytes:
        return _read_bytes
    if origin in (list, set):
        as_is, read = _reading(arguments[0])

        def read_items(value: Any) -> Any:
            if type(value) is not list:
                raise _NeedsValidation
            items = [item if type(item) in as_is else read(item) for item in value]
            return items if origin is list else set(items)

        return read_items
    if origin is dict and arguments[0] is str:
        as_is, read = _reading(arguments[1])

        def read_members(value: Any) -> Any:
            if type(value) is not dict:
                raise _NeedsValidation
            return {name: member if type(member) in as_is else read(member) for name, member in value.items()}

        return read_members
    if origin is None and isinstance(annotation, type):
        if issubclass(annotation, BaseModel):
            return lambda value: _model_reader(annotation)(value)
        if issubclass(annotation, Enum):
            members = {member.value: member for member in annotation}
            return lambda value: members[value] if type(value) is str else _refuse(value)
    return _refuse


@functools.cache
def _pydantic_is_as_expected() -> bool:
    """Whether Pydantic still has the private names that direct assembly uses, and no further field to fill."""
    if set(BaseModel.__slots__) == set(_SLOTS) and all(hasattr(Event, name) for name in _MODEL_ATTRIBUTES):
        return True
    logger.warning(
        "Pydantic %s builds its models in a new way, so sessions load more slowly. Upgrade adk-session-store.",
        pydantic.VERSION,
    )
    return False


def _has_active_hooks(model: type[BaseModel]) -> bool:
    """Whether validation could change a well-typed document or add to it. A hook that we do not know could."""
    declared = model.__pydantic_decorators__
    validators: list[Any] = [*declared.model_validators.values(), *declared.field_validators.values()]
    hooks = [validator.func for validator in validators]
    hooks += [model.__init__] if model.__pydantic_custom_init__ else []
    hooks += [model.model_post_init] if model.__pydantic_post_init__ else []
    holds_more_than_fields = model.model_config.get("extra") == "allow" or bool(model.__private_attributes__)
    return holds_more_than_fields or any(h.__qualname__ not in INERT_MODEL_HOOKS for h in hooks)


@functools.cache
def _model_reader(model: type[BaseModel]) -> _Reader:
    model.model_rebuild()
    fields = model.model_fields
    if not _pydantic_is_as_expected():
        return _refuse
    if _has_active_hooks(model) or any(field.metadata for field in fields.values()):
        return model.model_validate
    readings = {name: _reading(field.annotation) for name, field in fields.items()}
    if "requested_auth_configs" in readings:
        # Typed as Any in newer releases, and parsed by a hook.
        readings["requested_auth_configs"] = (
            frozenset(),
            lambda value: {} if value == {} else _refuse(value),
        )
    as_is = {name: kinds for name, (kinds, _) in readings.items()}
    readers = {name: reader for name, (_, reader) in readings.items()}
    defaults = {name: field.default for name, field in fields.items()}
    # A field that is required, or whose default must be copied, leaves the model to Pydantic.
    factories: list[tuple[str, Any]] = [
        (name, field.default_factory or functools.partial(_refuse, None))
        for name, field in fields.items()
        if field.default is not None and type(field.default) not in _SCALARS
    ]
    new = object.__new__
    set_values, set_given, set_extra, set_private = (vars(BaseModel)[slot].__set__ for slot in _SLOTS)

    def read_model(data: Any) -> BaseModel:
        if type(data) is not dict:
            raise _NeedsValidation
        values = defaults | data
        for name, value in data.items():
            if type(value) not in as_is[name]:
                values[name] = readers[name](value)
        for name, factory in factories:
            if name not in data:
                values[name] = factory()
        instance = new(model)
        set_values(instance, values)
        set_given(instance, set(data))
        set_extra(instance, None)
        set_private(instance, None)
        return instance

    return read_model
