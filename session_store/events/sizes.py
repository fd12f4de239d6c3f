"""Measures a value that may refer to one part many times, without writing it out."""

import collections
import dataclasses
import types
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


class Sizes:
    """Visits each part once, however often it is referred to."""

    def __init__(self) -> None:
        # By `id`. Holding the part keeps its id from being given to another object.
        self._known: dict[int, tuple[Any, int]] = {}

    def of(self, value: Any) -> int:
        """The length of the value's JSON, or less."""
        if isinstance(value, (str, bytes, bytearray)):
            return len(value) + 2
        if isinstance(value, int):
            return value.bit_length() * 3 // 10 or 1
        if value is None or type(value) is float:
            return len(to_json(value))
        if known := self._known.get(id(value)):
            return known[1]
        # A value that contains itself is refused later, unless its own serializer breaks the cycle.
        self._known[id(value)] = (value, 0)
        size = 1
        for part in _parts(value):
            size += self.of(part) + 1
        self._known[id(value)] = (value, size)
        return size


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, BaseModel):
        fields = value.__dict__ | (value.model_extra or {})
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, types.SimpleNamespace):
        fields = vars(value)
    else:
        return [value.value] if isinstance(value, Enum) else []
    declared = getattr(value, "__pydantic_fields__", {})
    return [part for name, part in fields.items() if name not in declared or not is_excluded(declared[name], part)]


def is_excluded(field: Any, value: Any) -> bool:
    """Whether Pydantic leaves this value of the field out of a dump."""
    return bool(field.exclude or (field.exclude_if and field.exclude_if(value)))
