"""Checks a value as `import` reads it, and points at each fault as the file spells it."""

from typing import Any

from session_store.compat.schema.published import JsonPath, json_pointer
from session_store.compat.validate.values import Violation, validate_event, validate_session
from session_store.events.foreign import sessions, vertex
from session_store.events.foreign.forms import in_python_form
from session_store.events.foreign.spelling import folded, key_of
from session_store.events.foreign.times import from_protobuf


def event_violations(event: Any, at: JsonPath = ()) -> list[Violation]:
    """`at` is the way to the event."""
    try:
        found = validate_event(in_python_form(event) if isinstance(event, dict) else event)
    except (ValueError, RecursionError) as refusal:
        found = validate_event(event) or [Violation("", str(refusal))]
    return [Violation(json_pointer(at) + _as_spelled(event, each.pointer), each.message) for each in found]


def session_violations(session: Any, at: JsonPath) -> list[Violation]:
    if not isinstance(session, dict):
        return [Violation(json_pointer(at), each.message) for each in validate_session(session)]
    found = []
    for key, value in session.items():
        if sessions.holds_events(key) and isinstance(value, list):
            found += [each for place, event in enumerate(value) for each in event_violations(event, (*at, key, place))]
        else:
            faults = validate_session(sessions.fields_of({key: from_protobuf(value)}))
            found += [Violation(json_pointer((*at, key)), each.message) for each in faults]
    return found


def _as_spelled(event: Any, pointer: str) -> str:
    """The place in the event that comes closest to a pointer into its converted form."""
    steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
    envelopes = [key_of(event, name) for name in vertex.ENVELOPES] if isinstance(event, dict) else []
    starts: list[list[str]] = [[], *([key] for key in envelopes if key in event)]
    followed = [(start, _follow(event, [*start, *steps])) for start in starts]
    return json_pointer(max(followed, key=lambda pair: len(pair[1]) - len(pair[0]))[1])


def _follow(value: Any, steps: list[str]) -> list[str]:
    """As many of the steps as the value has, in its own spelling."""
    way = []
    for step in steps:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict):
            alike = (key for key in value if folded(key) == folded(step))
            if (step := step if step in value else next(alike, step)) not in value:
                break
            value = value[step]
        else:
            break
        way.append(step)
    return way
