"""Turns events and state into plain JSON data, within limits of size and nesting.

Pydantic's own dump cannot leave out ADK's unset fields and still keep a `None` in the user's model,
and it fails on binary data in such a model and on half a surrogate pair.
"""

import base64
import contextlib
import functools
import logging
import math
import typing
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from google.adk.events.event import Event
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from session_store.errors import InvalidInputError
from session_store.events.sizes import Sizes, fields_of, without_excluded, written_size
from session_store.events.stamps import has_stamps

logger = logging.getLogger("session_store")

DEFAULT_MAX_EVENT_BYTES = 256 * 2**20
DEFAULT_MAX_DEPTH = 200
# Reading and writing recurse, and have to stay inside Python's default stack.
DEEPEST = 400
# Python refuses to parse a longer integer.
_INTEGER_BOUND = 10**4299
_COLLECTIONS = (list, tuple, set, frozenset)
_LONG_INTEGER = 2**64
# A value may refer to one part many times. Parts of this size are remembered, so that each is flattened only once.
# Smaller parts are sampled, one each time that the result has grown by this much, which finds the frequent ones.
_LARGE_PART = 2048
_MOST_BYTES_FOR_ONE = len("-1.2345678901234567e-308")
# A row holds neither the names nor the empty values of the fields that have a column.
_FIELD_NAME_BYTES = 1024
_MASK = "**********"


@dataclass(frozen=True)
class Limits:
    max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES
    max_depth: int = DEFAULT_MAX_DEPTH

    def __post_init__(self) -> None:
        if self.max_event_bytes < 1 or not 1 <= self.max_depth <= DEEPEST:
            raise InvalidInputError(f"max_event_bytes must be positive, and max_depth from 1 to {DEEPEST}.")

    def too_large(self) -> InvalidInputError:
        return InvalidInputError(
            f"The event or state is larger than max_event_bytes ({self.max_event_bytes:,}). "
            "Keep large data in an artifact, or raise the limit."
        )

    def too_deep(self) -> InvalidInputError:
        return InvalidInputError(
            f"The event or state is nested deeper than max_depth ({self.max_depth}), or contains itself. "
            "Flatten the value, or raise the limit."
        )

    def check_size(self, texts: list[str], other_bytes: int = 0) -> None:
        limit = self.max_event_bytes - other_bytes
        if 4 * sum(map(len, texts)) > limit and sum(len(text.encode()) for text in texts) > limit:
            raise self.too_large()


DEFAULT_LIMITS = Limits()
# For reading what is stored already, whatever the limits were then. No supported database holds a larger value.
WIDEST_LIMITS = Limits(2**30, DEEPEST)


class _Style(NamedTuple):
    """How values without a JSON form are written. Each follows ADK's own service for the same place."""

    as_state: bool = False
    unknown_as_text: bool = False
    # Exactly as Pydantic dumps it, which is what a stamp covers.
    as_stamped: bool = False


_PLAIN = _Style()
_STATE = _Style(as_state=True, unknown_as_text=True)
_STYLE_BY_FIELD = {"state_delta": _STATE, "agent_state": _Style(unknown_as_text=True)}
_STYLE_BY_STAMPED_FIELD = _STYLE_BY_FIELD | {"args": _Style(as_stamped=True)}


def flatten(value: Any, limits: Limits = DEFAULT_LIMITS, simplify: Callable[[Any], Any] | None = None) -> Any:
    """`simplify` is called first for each value that is not plain data. It returns a simpler one, or the same."""
    stamped = isinstance(value, Event) and has_stamps(value.custom_metadata)
    return _Flattener(limits, simplify, stamped).run(value, _PLAIN)


def flatten_state(state: dict[str, Any], limits: Limits = DEFAULT_LIMITS) -> dict[str, Any]:
    flat: dict[str, Any] = _Flattener(limits).run(state, _STATE)
    return flat


class _Shape(NamedTuple):
    """How the fields of one of ADK's models are written."""

    kept_when_none: frozenset[str]
    dropped_when_empty: frozenset[str]
    renamed: dict[str, str]
    has_exclusions: bool


@functools.lru_cache(maxsize=1024)
def _shape_of(model: type[BaseModel]) -> _Shape | None:
    """None for an application's own model."""
    if not issubclass(model, Event) and not model.__module__.startswith(
        ("google.adk.", "google.genai.", "fastapi.openapi.")
    ):
        return None
    fields = model.model_fields
    return _Shape(
        frozenset(name for name, field in fields.items() if field.default is not None),
        frozenset(name for name, field in fields.items() if field.default_factory is dict),
        # An auth scheme is only recognised again by `type` and `in`, not by `type_` and `in_`.
        {name: field.alias for name, field in fields.items() if name.endswith("_") and field.alias},
        any(field.exclude or field.exclude_if for field in fields.values()),
    )


class _Part(NamedTuple):
    """A part that has been flattened."""

    # Holding it keeps its id from being given to another object.
    value: Any
    levels: int
    style: _Style
    flat: Any


class _Flattener:
    def __init__(self, limits: Limits, simplify: Callable[[Any], Any] | None = None, stamped: bool = False) -> None:
        self._limits = limits
        self._simplify = simplify
        self._style_by_field = _STYLE_BY_STAMPED_FIELD if stamped else _STYLE_BY_FIELD
        self._room = limits.max_event_bytes
        self._remember_below = self._room - _LARGE_PART
        self._parts: dict[int, _Part] = {}
        self._sizes = Sizes()

    def run(self, value: Any, style: _Style) -> Any:
        try:
            flat = self._value(value, self._limits.max_depth, style)
        except RecursionError:
            raise self._limits.too_deep() from None
        self._take_room(0)
        # So far each character and each number has counted as one byte. Written out, it can take many more.
        limit = self._limits.max_event_bytes
        if (limit - self._room) * _MOST_BYTES_FOR_ONE > limit and written_size(flat) > limit + _FIELD_NAME_BYTES:
            raise self._limits.too_large()
        return flat

    def _value(self, value: Any, levels: int, style: _Style) -> Any:
        kind = type(value)
        if kind is str:
            self._room -= len(value)
            return value
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            if abs(value) > _LONG_INTEGER:
                if abs(value) > _INTEGER_BOUND:
                    raise InvalidInputError("An integer has 4,300 digits or more. Store it as text.")
                self._take_room(self._sizes.of(value))
            return value
        room = self._room
        if self._parts and (part := self._parts.get(id(value))) and part.levels <= levels and part.style is style:
            self._take_room(self._sizes.of(part.flat))
            return part.flat
        flat: Any
        if isinstance(value, dict):
            self._enter(len(value), levels)
            flat = {}
            for key, member in value.items():
                name = key if type(key) is str else self._key(key)
                self._room -= len(name)
                if type(member) is str:
                    self._room -= len(member)
                    flat[name] = member
                else:
                    flat[name] = self._value(member, levels - 1, style)
            if len(flat) < len(value):
                raise InvalidInputError("Two keys of one dict, such as 1 and '1', are the same in JSON. Rename one.")
        elif isinstance(value, _COLLECTIONS):
            self._enter(len(value), levels)
            flat = []
            for item in value:
                flat.append(self._value(item, levels - 1, style))
            if not isinstance(value, (list, tuple)) and not style.as_stamped:
                flat = _in_stable_order(flat)
        elif (
            isinstance(value, BaseModel)
            and not (style.as_state or style.as_stamped)
            and (shape := _shape_of(value.__class__))
        ):
            flat = self._adk_model(value, shape, levels, style)
        else:
            flat = self._value(self._simpler(value, style), levels, style)
        if self._room < self._remember_below or room - self._room > _LARGE_PART:
            self._remember_below = self._room - _LARGE_PART
            self._parts[id(value)] = _Part(value, levels, style, flat)
        return flat

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise self._limits.too_large()

    def _enter(self, length: int, levels: int) -> None:
        self._room -= length + 1
        if self._room < 0:
            raise self._limits.too_large()
        if levels < 1:
            raise self._limits.too_deep()

    def _adk_model(self, model: BaseModel, shape: _Shape, levels: int, style: _Style) -> dict[str, Any]:
        self._enter(0, levels)
        kept_when_none, dropped_when_empty, renamed, has_exclusions = shape
        values = model.__dict__ | extra if (extra := model.__pydantic_extra__) else model.__dict__
        fields = {name: value for name, value in values.items() if value is not None or name in kept_when_none}
        if has_exclusions:
            fields = without_excluded(fields, model.__class__)
        for name in dropped_when_empty:
            if not fields.get(name, True):
                del fields[name]
        for name, value in fields.items():
            if type(value) is str:
                self._room -= len(value)
            else:
                fields[name] = self._value(value, levels - 1, self._style_by_field.get(name, style))
        return {renamed.get(name, name): value for name, value in fields.items()} if renamed else fields

    def _key(self, key: Any) -> str:
        if self._simplify:
            key = self._simplify(key)
        if isinstance(key, str):
            return str.__str__(key)
        try:
            return typing.cast(str, next(iter(to_jsonable_python({key: None}, bytes_mode="base64"))))
        except (TypeError, ValueError):
            raise InvalidInputError(f"A dict key of type {type(key).__name__} has no JSON form. Use text.") from None

    def _simpler(self, value: Any, style: _Style) -> Any:
        if self._simplify and (simpler := self._simplify(value)) is not value:
            return simpler
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray):
            return self._bytes(value, style)
        # Pydantic and `str` write every occurrence of a shared part out, and cannot be stopped halfway.
        sizes = Sizes()
        if sizes.of(value) > self._room:
            raise self._limits.too_large()
        # Pydantic would read a stream to its end, and write stars for a secret.
        if not sizes.met_a_stream:
            with contextlib.suppress(TypeError, ValueError):
                dumped = _dumped(value, style)
                if not (sizes.met_a_secret and _MASK in str(dumped)):
                    return dumped
        if (sizes.met_a_stream or sizes.met_a_secret) and (fields := fields_of(value)) is not None:
            return fields
        if not style.unknown_as_text:
            raise InvalidInputError(
                f"A value of type {type(value).__name__} has no JSON form. Use plain data or a Pydantic model. "
                "Give a secret or a stream to the next step under a temp: key of the state."
            )
        logger.warning("A state value of type %s has no JSON form, and was stored as text.", type(value).__name__)
        return str(value)

    def _bytes(self, data: bytes | bytearray, style: _Style) -> str:
        if len(data) > self._room:
            raise self._limits.too_large()
        if not style.as_state:
            return base64.urlsafe_b64encode(data).decode()
        try:
            return data.decode()
        except UnicodeDecodeError:
            return base64.b64encode(data).decode()


def _dumped(value: Any, style: _Style) -> Any:
    """A model gives its own JSON form, which it can load again. If it has none, it gives its Python values."""
    if isinstance(value, BaseModel):
        with contextlib.suppress(TypeError, ValueError):
            in_python = value.model_dump(by_alias=style.as_state or None)
            with contextlib.suppress(TypeError, ValueError):
                return _with_floats(value.model_dump(mode="json", by_alias=style.as_state or None), in_python)
            return in_python
    return to_jsonable_python(value, by_alias=style.as_state, bytes_mode="base64")


def _with_floats(in_json: Any, in_python: Any) -> Any:
    """Pydantic writes null for infinity and NaN in a field of type Any."""
    if isinstance(in_json, dict) and isinstance(in_python, dict) and len(in_json) == len(in_python):
        return dict(zip(in_json, map(_with_floats, in_json.values(), in_python.values()), strict=True))
    if isinstance(in_json, list) and isinstance(in_python, list | tuple) and len(in_json) == len(in_python):
        return list(map(_with_floats, in_json, in_python))
    lost = in_json is None and isinstance(in_python, float) and not math.isfinite(in_python)
    return in_python if lost else in_json


def _in_stable_order(items: list[Any]) -> list[Any]:
    """A set's order changes from process to process, and a resent event must give the same row."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)
