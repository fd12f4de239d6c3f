"""Checks parsed JSON against the published schemas.

The generator writes only a few keywords, and they are applied here directly. Unlike a general validator,
this visits only the keys that an event has, and never copies a huge value into a message.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from session_store.compat.schema.overlay import BASE64, DIGITS, RFC_3339, Schema
from session_store.compat.schema.published import JsonPath, json_pointer, resolved

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PATTERN_NAMES = {BASE64: "base64 text", DIGITS: "a string of digits", RFC_3339: "an RFC 3339 time"}
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class Violation:
    """A value that the schema does not allow. `str()` gives the pointer and the message in one line.

    Attributes:
        pointer: Where the value is, as a JSON Pointer such as `/content/parts/0/text`. Empty for the whole document.
        message: What was expected there, and what was found.
    """

    pointer: str
    message: str

    def __str__(self) -> str:
        return f"{self.pointer}: {self.message}" if self.pointer else self.message


def validate_event(event: object) -> list[Violation]:
    """Checks an event against the published event schema. Invalid input raises nothing.

    Args:
        event: Parsed JSON, with camelCase or snake_case keys. For an ADK `Event`, pass `event.model_dump(mode="json")`.

    Returns:
        One `Violation` for each value that is wrong. The list is empty if the event is valid.
    """
    return _validate(event, "Event")


def validate_session(session: object) -> list[Violation]:
    """Checks a session and its events against the published session schema. Invalid input raises nothing.

    Args:
        session: Parsed JSON, with camelCase or snake_case keys. For an ADK `Session`, pass
            `session.model_dump(mode="json")`.

    Returns:
        One `Violation` for each value that is wrong. The list is empty if the session is valid.
    """
    return _validate(session, "Session")


def _validate(value: object, model: str) -> list[Violation]:
    return list(_violations(value, {"type": "object", "$ref": f"#/$defs/{model}"}, ()))


def json_type(value: object) -> str | None:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _JSON_TYPES.get(type(value)) or next(
        (name for cls, name in _JSON_TYPES.items() if isinstance(value, cls)), None
    )


def types_of(schema: Schema) -> list[str]:
    """The types that a schema names. Empty if it takes any."""
    if "anyOf" in schema:
        return [name for branch in schema["anyOf"] for name in types_of(branch)]
    named = schema.get("type") or resolved(schema).get("type", [])
    return [named] if isinstance(named, str) else list(named)


def _has_type(value: object, schema: Schema) -> bool:
    allowed, actual = types_of(schema), json_type(value)
    return not allowed or actual in allowed or (actual == "integer" and "number" in allowed)


def _violations(value: Any, schema: Schema, keys: JsonPath) -> Iterator[Violation]:
    if not _has_type(value, schema):
        yield Violation(json_pointer(keys), f"expected {_expected(schema)}, found {describe(value)}")
        return
    if value is None:
        return
    # The branches of each `anyOf` differ in type, so only one can apply.
    branch = next(s for s in schema["anyOf"] if _has_type(value, s)) if "anyOf" in schema else resolved(schema)
    if isinstance(value, dict):
        fields = branch.get("properties", {})
        if "if" in branch and all(
            value[key] in rule["enum"] for key, rule in branch["if"]["properties"].items() if key in value
        ):
            fields = fields | branch["then"]["properties"]
        for key, member in value.items():
            if rule := fields.get(key, branch.get("additionalProperties")):
                yield from _violations(member, rule, (*keys, key))
    elif isinstance(value, list) and "items" in branch:
        for index, item in enumerate(value):
            yield from _violations(item, branch["items"], (*keys, index))
    elif "pattern" in branch and not re.fullmatch(branch["pattern"], value):
        yield Violation(json_pointer(keys), f"expected {_expected(schema)}, found {describe(value)}")


def _expected(schema: Schema) -> str:
    names = [
        _PATTERN_NAMES.get(branch.get("pattern", "")) or _with_article(name)
        for branch in schema.get("anyOf", [schema])
        for name in types_of(branch)
        if name != "null"
    ]
    return " or ".join(names)


def _with_article(type_name: str) -> str:
    return f"an {type_name}" if type_name[0] in "aio" else f"a {type_name}"


def describe(value: object) -> str:
    """Describes a value for a message, in a few words however large the value is."""
    name = json_type(value)
    if name is None:
        return f'a Python {type(value).__name__}. Pass parsed JSON, such as model_dump(mode="json")'
    if name in ("object", "array"):
        return _with_article(name)
    if isinstance(value, str):
        ellipsis = "..." if len(value) > _SHOWN_CHARACTERS else ""
        return f"the string {json.dumps(value[:_SHOWN_CHARACTERS], ensure_ascii=False)}{ellipsis}"
    if isinstance(value, int) and abs(value) >= 10**_SHOWN_CHARACTERS:
        return "a very long integer"
    return json.dumps(value)
