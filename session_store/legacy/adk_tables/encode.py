"""Encodes an event or a state for ADK's tables, leaving out what an old release does not know.

One unknown field would make that release fail to load the whole session.
"""

import datetime
import functools
import json
import math
import pickle
import re
from pathlib import Path
from typing import Any

from google.adk.auth.auth_schemes import CustomAuthScheme

from session_store.errors import InvalidInputError
from session_store.events.documents import Document
from session_store.events.hydrate import build_event
from session_store.events.jsontext import for_text_column
from session_store.legacy.adk_tables import times
from session_store.legacy.adk_tables.layouts import TOOL_IDS, V0_FLAGS, V0_JSON, V0_TEXT, Layout

# An ADK release, such as (1, 16).
AdkRelease = tuple[int, int]
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/")
WRITES_UTC_SINCE = (2, 7)
_NEWEST = (3, 0)


def parse_release(release: str) -> AdkRelease:
    found = re.fullmatch(r"([12])\.(\d{1,4})(\.\d{1,4})?", release)
    if found is None:
        raise InvalidInputError(f"{release!r} is not an ADK release. Write it as 1.16 or 1.27.5.")
    return int(found[1]), int(found[2])


@functools.cache
def _models() -> dict[str, dict[str, tuple[str, str | None]]]:
    """For each model and field, a release that has the field, and what the field holds."""
    return dict(json.loads(Path(__file__).with_name("readers.json").read_bytes()))


def release_with(fields_of_actions: set[str]) -> AdkRelease:
    """The oldest release whose `EventActions` has these fields."""
    known = _models()["EventActions"]
    return max((parse_release(known[name][0]) for name in fields_of_actions & known.keys()), default=(1, 0))


def needs_later_release(event: Document, adk_version: str) -> bool:
    """Whether the event's mirror would be more complete for the newest release than for this one."""
    one, other = (_pruned(event, "Event", _readable(release)) for release in (parse_release(adk_version), _NEWEST))
    return bool(storable(one) != storable(other))


@functools.cache
def _readable(release: AdkRelease) -> dict[str, dict[str, str | None]]:
    """For each model, the fields that this release has. Each maps to the model that it holds, "bytes" or None."""
    return {
        model: {name: held for name, (since, held) in fields.items() if parse_release(since) <= release}
        for model, fields in _models().items()
    }


def storable(value: Any) -> Any:
    """Replaces NUL, half surrogate pairs and infinity, which `jsonb` or an old release's JSON parser refuses."""
    if isinstance(value, str):
        return for_text_column(value)
    if isinstance(value, dict):
        return dict(zip(map(for_text_column, value), map(storable, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(storable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def alike(one: Any, other: Any) -> bool:
    """Equality that ignores what `jsonb` changes: it reorders keys, and may turn a whole float into an integer."""
    if type(one) is str:
        return type(other) is str and one == other
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(map(alike, one.values(), map(other.get, one)))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(alike, one, other))
    if {type(one), type(other)} == {int, float}:
        return float(str(one)) == float(str(other))
    return type(one) is type(other) and one == other


def _pruned(value: Any, held: str | None, models: dict[str, dict[str, str | None]]) -> Any:
    if held is None or value is None:
        return value
    if isinstance(value, list):
        return [_pruned(item, held, models) for item in value]
    if held == "bytes":
        return value.translate(_TO_STANDARD_BASE64)
    fields = models[held]
    kept = {name: _pruned(member, fields[name], models) for name, member in value.items() if name in fields}
    return {"parts": [], **kept} if held == "Content" else kept


def event_columns(event: Document, layout: Layout, adk_version: str, zone: datetime.tzinfo) -> dict[str, Any]:
    """The event's mirror: its values for ADK's `events`, apart from the session's key."""
    release = parse_release(adk_version)
    document = _pruned(storable(event), "Event", _readable(release))
    types = layout.columns["events"]
    zone = datetime.UTC if release >= WRITES_UTC_SINCE else zone
    columns = {
        "id": event["id"],
        "invocation_id": _cut(for_text_column(event["invocation_id"]), types["invocation_id"], layout),
        "timestamp": times.for_column(event["timestamp"], types["timestamp"], layout.dialect, zone),
        "event_data": json.dumps(document) if layout.has_event_data else None,
    }
    if layout.pickled:
        columns["actions"] = _pickled(document, release)
        columns |= {name: _cut(document.get(name), types.get(name), layout) for name in V0_TEXT}
        columns |= {name: document.get(name) for name in V0_FLAGS}
        for name in (*V0_JSON, TOOL_IDS):
            value = document.get(name.removesuffix("_json"))
            columns[name] = None if value is None else json.dumps(value)
    return {name: value for name, value in columns.items() if name in types}


def _cut(text: str | None, column: Any, layout: Layout) -> str | None:
    return None if text is None else text[: layout.dialect.declared_length(column)]


def _pickled(document: Document, release: AdkRelease) -> bytes:
    """A real `EventActions` with every field present: the first releases fill in no defaults."""
    stored = document["actions"]
    actions = build_event({"id": document["id"], "actions": stored}).actions
    for call, config in actions.requested_auth_configs.items():
        if isinstance(getattr(config, "auth_scheme", None), CustomAuthScheme):
            # Most old releases lack that class, and a dict loads everywhere.
            actions.requested_auth_configs[call] = stored["requested_auth_configs"][call]
    if release < WRITES_UTC_SINCE:
        # This row's time is local. With this field, `decode` would think that ADK 2.9 wrote it, and read it as UTC.
        actions.__dict__.pop("transfer_reason", None)
    return pickle.dumps(actions, protocol=4)
