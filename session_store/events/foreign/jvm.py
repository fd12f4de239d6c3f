"""Java's and Kotlin's values. Each function returns a value of any other form as it is."""

import base64
import re
from typing import Any

from session_store.events.foreign.spelling import JsonObject, get, snake

_REMOVED = "__ADK_SENTINEL_REMOVED__"
_KOTLIN_CLASS = re.compile(r"com\.google\.adk\.[\w.]*\.(\w+Value)")
_ISO_DURATION = re.compile(r"PT(?:(\d{1,9})H)?(?:(\d{1,9})M)?(?:(\d{1,9})(\.\d+)?S)?")


def is_removed(value: Any) -> bool:
    """Whether it is Java's or Kotlin's mark for a state key that was deleted."""
    return bool(value == _REMOVED or (isinstance(value, dict) and len(value) == 1 and _REMOVED in value))


def without_removed(state: JsonObject) -> JsonObject:
    return {name: value for name, value in state.items() if not is_removed(value)}


def as_base64(data: Any) -> Any:
    """Kotlin writes bytes as a list of signed numbers."""
    if isinstance(data, list) and all(type(byte) is int and -128 <= byte < 256 for byte in data):
        return base64.urlsafe_b64encode(bytes(byte % 256 for byte in data)).decode()
    return data


def as_seconds_text(duration: Any) -> Any:
    """Kotlin writes `PT1M2.5S` where the model's API has `62.5s`."""
    if not isinstance(duration, str) or not (found := _ISO_DURATION.fullmatch(duration)):
        return duration
    hours, minutes, seconds = (int(digits or 0) for digits in found.groups()[:3])
    return f"{3600 * hours + 60 * minutes + seconds}{found[4] or ''}s"


def _kotlin_class(value: Any) -> str | None:
    found = isinstance(name := get(value, "type"), str) and _KOTLIN_CLASS.fullmatch(name)
    return found[1] if found else None


def untyped(value: Any) -> Any:
    """Kotlin wraps an agent's state, and each value in it, in an object that names its class."""
    match _kotlin_class(value), value:
        case "MapValue", {"fields": dict(fields)}:
            return {name: untyped(member) for name, member in fields.items()}
        case "ListValue", {"elements": list(elements)}:
            return list(map(untyped, elements))
        case "NullValue", _:
            return None
        case str(), {"value": plain}:
            return plain
    return value


def partial_argument(argument: Any) -> Any:
    """Kotlin has one `value` that names its class, where the model's API has a field for each type."""
    if (kind := _kotlin_class(get(argument, "value"))) is None:
        return argument
    rest = {key: member for key, member in argument.items() if key != "value"}
    return rest | {snake(kind): "NULL_VALUE" if kind == "NullValue" else untyped(argument["value"])}


def metadata_by_key(entries: Any) -> Any:
    """Java's `customMetadata` is a list of a key and a typed value each."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return entries
    by_key = {}
    for entry in entries:
        values = [value for name, value in entry.items() if name != "key" and value is not None]
        if not isinstance(key := entry.get("key"), str) or key in by_key or len(values) > 1:
            raise ValueError(
                "its customMetadata is a list, as Java writes it, but not one value for each key. "
                "Give each entry a key of its own"
            )
        texts = get(entry, "string_list_value")
        by_key[key] = texts.get("values") or [] if isinstance(texts, dict) else next(iter(values), None)
    return by_key
