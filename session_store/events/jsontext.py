"""JSON text that every supported database accepts, and that reads back exactly."""

import json
import re
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from session_store.events.infinity import NAN, finite

_NOT_FOR_TEXT_COLUMNS = re.compile("[\0\ud800-\udfff]")


def dumps(value: Any) -> str:
    """Takes plain data."""
    try:
        text = to_json(value).decode()
    except (PydanticSerializationError, UnicodeEncodeError):
        # Half a surrogate pair, or deep nesting: only the slower standard library writes those.
        text = json.dumps(value, separators=(",", ":"))
    return finite(text, NAN)


def loads(text: str | bytes) -> Any:
    text = text.replace(NAN, "NaN") if isinstance(text, str) else text.replace(NAN.encode(), b"NaN")
    try:
        return from_json(text)
    except ValueError:
        return json.loads(text)


def canonical(value: Any) -> str:
    """Text for comparing two values: it ignores the order of keys and, unlike `==`, keeps 1 and true apart.

    NaN counts as null, which is what a copy in ADK's tables or in another program's file holds in its place.
    """
    return finite(json.dumps(value, sort_keys=True))


def for_text_column(text: str) -> str:
    """The text with U+FFFD for NUL and half surrogate pairs, which SQL text cannot hold."""
    if text.isascii() and "\0" not in text:
        return text
    return _NOT_FOR_TEXT_COLUMNS.sub("\ufffd", text)
