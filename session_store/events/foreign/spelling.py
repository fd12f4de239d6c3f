"""Finds a field under its snake_case or its camelCase key."""

import functools
import re
from typing import Any

JsonObject = dict[str, Any]
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


@functools.cache
def camel(name: str) -> str:
    return re.sub(r"_([a-z0-9])", lambda match: match[1].upper(), name)


def snake(key: str) -> str:
    """Also for Go's names: `LongRunningToolIDs` gives `long_running_tool_ids`."""
    return _WORD_START.sub("_", key).lower()


def folded(key: str) -> str:
    """The same text for every spelling of one name."""
    return key.replace("_", "").lower()


def key_of(fields: JsonObject, name: str) -> str:
    """The key under which the field is, or would be put."""
    return camel(name) if camel(name) in fields and fields.get(name) is None else name


def get(fields: Any, name: str) -> Any:
    return fields.get(key_of(fields, name)) if isinstance(fields, dict) else None


def take(fields: JsonObject, name: str) -> Any:
    return fields.pop(key_of(fields, name), None)


def put(fields: JsonObject, name: str, value: Any) -> None:
    if value is not None:
        fields[key_of(fields, name)] = value


def rename(fields: JsonObject, old: str, new: str) -> None:
    """If both are set, both stay, and the old one counts as an unknown field."""
    if get(fields, new) is None:
        put(fields, new, take(fields, old))


def own_copy(fields: JsonObject, name: str) -> JsonObject:
    """Replaces the object in a field by a copy that may be changed. For any other value it gives a loose object."""
    if not isinstance(inner := get(fields, name), dict | None):
        return {}
    put(fields, name, copy := dict(inner or {}))
    return copy
