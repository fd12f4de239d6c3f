"""Short ways to build the events that checks append."""

from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.genai import types

# Most databases keep only microseconds. Multiples of 1/64 s, like this one, are exact both there and as floats.
BASE_TIMESTAMP = 1_750_000_000.015625


PlainEvent = dict[str, Any]
"""An event as `as_plain` copies it."""


def message(text: str, role: str = "model") -> types.Content:
    return types.Content(role=role, parts=[types.Part(text=text)])


def event(text: str = "hello", *, delta: dict[str, Any] | None = None, **fields: Any) -> Event:
    defaults = {
        "author": "agent",
        "invocation_id": "invocation",
        "content": message(text),
        "actions": EventActions(state_delta=delta or {}),
    }
    return Event(**{**defaults, **fields})


def numbered_event(index: int, **fields: Any) -> Event:
    """An event whose text is its index, a quarter of a second after the one before."""
    return event(str(index), **{"timestamp": BASE_TIMESTAMP + index / 4, **fields})


def event_texts(session: Session) -> list[str | None]:
    return [e.content.parts[0].text if e.content and e.content.parts else None for e in session.events]
