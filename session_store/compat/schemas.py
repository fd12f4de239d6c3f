"""Reads the published schemas, and finds fields in them."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from session_store.bundled import bundled
from session_store.compat.overlay import Schema
from session_store.errors import InvalidInputError

KINDS = ("event", "session")
DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "07": "http://json-schema.org/draft-07/schema#",
}

Keys = tuple[str | int, ...]


def json_pointer(keys: Iterable[str | int]) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def schema_file_name(kind: str, draft: str) -> str:
    if kind not in KINDS or draft not in DRAFTS:
        raise InvalidInputError(
            f"There is no {kind!r} schema in draft {draft!r}. "
            f"Ask for {' or '.join(KINDS)}, in draft {' or '.join(DRAFTS)}."
        )
    return f"{kind}.schema.json" if draft == "2020-12" else f"{kind}.draft-{draft}.schema.json"


def schema_text(kind: str, draft: str) -> str:
    return (bundled("schemas") / schema_file_name(kind, draft)).read_text(encoding="utf-8")


def load_schema(kind: str = "event", *, draft: str = "2020-12") -> dict[str, Any]:
    """A fresh copy of the "event" or "session" schema, in draft "2020-12" or "07"."""
    return dict(json.loads(schema_text(kind, draft)))


@functools.cache
def definitions() -> dict[str, Schema]:
    """Every model's schema by name, Event and Session among them. Shared, so not to be changed."""
    session = load_schema("session")
    return {"Session": session, **session["$defs"]}


def resolved(schema: Schema) -> Schema:
    return definitions()[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def fields_of(schema: Schema) -> Schema:
    schema = resolved(schema)
    return {**schema.get("properties", {}), **schema.get("then", {}).get("properties", {})}


def event_field(keys: Keys) -> Schema | None:
    """The schema of a place in an event, or None where ADK defines nothing, as inside state."""
    schema = definitions()["Event"]
    for key in keys:
        if isinstance(key, int):
            inner = next((s["items"] for s in schema.get("anyOf", [schema]) if "items" in s), None)
        else:
            inner = fields_of(schema).get(key, schema.get("additionalProperties"))
        if inner is None:
            return None
        schema = inner
    return schema
