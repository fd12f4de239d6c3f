"""Measures a value that may refer to one part many times, without writing it out."""

import collections
import dataclasses
import functools
import json
import types
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_json

_PIECE = 2**20
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap)


class Sizes:
    """Visits each part once, however often it is referred to."""

    def __init__(self) -> None:
        # By `id`. Holding the part keeps its id from being given to another object.
        self._known: dict[int, tuple[Any, int]] = {}
        self.met_a_stream = self.met_a_secret = False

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
        self.met_a_stream |= isinstance(value, Iterator)
        self.met_a_secret |= isinstance(value, Secret | SecretStr | SecretBytes)
        size = 1
        for part in _parts(value):
            size += len(part) + 3 if type(part) is str else self.of(part) + 1
        self._known[id(value)] = (value, size)
        return size


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, _MAPPINGS):
        return [*value, *value.values()]
    if (fields := fields_of(value)) is not None:
        return fields.values()
    return [value.value] if isinstance(value, Enum) else []


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a model, a dataclass or a namespace. None for any other value."""
    if isinstance(value, BaseModel):
        fields = value.__dict__ | extra if (extra := value.model_extra) else value.__dict__
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, types.SimpleNamespace):
        fields = vars(value)
    else:
        return None
    return without_excluded(fields, value.__class__)


def written_size(value: Any, known: dict[int, int] | None = None) -> int:
    """The bytes of plain data as JSON, escapes included. No large text is written out, and no part measured twice."""
    known = {} if known is None else known
    if not isinstance(value, (str, list, dict)):
        return len(repr(value))
    if id(value) not in known:
        if isinstance(value, str):
            pieces = (value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
            size = 2 + sum(len(json.dumps(each, ensure_ascii=False).encode(errors="replace")) - 2 for each in pieces)
        else:
            size = 1
            for part in _parts(value):
                size += written_size(part, known) + 1
        known[id(value)] = size
    return known[id(value)]


def without_excluded(fields: dict[str, Any], owner: type) -> dict[str, Any]:
    """Leaves out the fields of a model or a dataclass that Pydantic leaves out of a dump."""
    if not (excludable := _excludable(owner)):
        return fields
    return {
        name: value
        for name, value in fields.items()
        if not ((field := excludable.get(name)) and (field.exclude or field.exclude_if(value)))
    }


@functools.lru_cache(maxsize=1024)
def _excludable(owner: type) -> dict[str, Any]:
    declared = getattr(owner, "__pydantic_fields__", {})
    return {name: field for name, field in declared.items() if field.exclude or field.exclude_if}
