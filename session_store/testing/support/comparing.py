"""Comparing what was stored with what came back, more strictly than `==`."""

import enum
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_SHOWN_CHARACTERS = 160


def as_plain(value: Any) -> Any:
    """A copy made of built-in types. It reads fields directly, so no serialiser can hide a loss."""
    if isinstance(value, BaseModel):
        return {name: as_plain(field) for name, field in value}
    if isinstance(value, enum.Enum):
        return as_plain(value.value)
    if isinstance(value, Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_plain(item) for item in value), key=repr)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    return to_jsonable_python(value, serialize_unknown=True)


def without_keys(value: Any, keys: Collection[str]) -> Any:
    """A copy of a plain value without these dict keys, at any depth."""
    if isinstance(value, dict):
        return {name: without_keys(part, keys) for name, part in value.items() if name not in keys}
    return [without_keys(part, keys) for part in value] if isinstance(value, list) else value


def short_repr(value: Any) -> str:
    # repr spells out half a surrogate pair, which a terminal or a JUnit file could not hold.
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}... ({len(text)} in all)"


def differences(expected: Any, actual: Any, path: str) -> Iterator[str]:
    """Each place where two plain values differ. `1`, `1.0` and `True` are three values."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            place = f"{path}.{key}" if key.isidentifier() else f"{path}[{short_repr(key)}]"
            if key not in actual:
                yield f"{place} is missing"
            elif key not in expected:
                yield f"{place} should not be there"
            else:
                yield from differences(expected[key], actual[key], place)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(expected) is not type(actual) or (
        repr(expected) != repr(actual) if isinstance(expected, float) else expected != actual
    ):
        yield f"{path} is {short_repr(actual)}, not {short_repr(expected)}"


def join_problems(problems: list[str], limit: int = 5) -> str:
    more = f"; and {len(problems) - limit} more" if len(problems) > limit else ""
    return "; ".join(problems[:limit]) + more
