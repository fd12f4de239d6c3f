"""Reads the published schemas, and finds fields in them."""

import functools
import json
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from session_store.bundled import bundled
from session_store.compat.schema.overlay import Schema
from session_store.errors import InvalidInputError

# The ADK model that each kind of schema describes.
ROOT_MODELS = {"event": "Event", "session": "Session"}
DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "07": "http://json-schema.org/draft-07/schema#",
}

# The way from a document's root to a value: object keys and array indexes.
JsonPath = tuple[str | int, ...]


def json_pointer(keys: Iterable[str | int]) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def schema_file_name(kind: str, draft: str) -> str:
    if kind not in ROOT_MODELS or draft not in DRAFTS:
        raise InvalidInputError(
            f"There is no {kind!r} schema in draft {draft!r}. "
            f"Ask for {' or '.join(ROOT_MODELS)}, in draft {' or '.join(DRAFTS)}."
        )
    return f"{kind}.schema.json" if draft == "2020-12" else f"{kind}.draft-{draft}.schema.json"


def schema_text(kind: str, draft: str) -> str:
    return (bundled("schemas") / schema_file_name(kind, draft)).read_text(encoding="utf-8")


def load_schema(kind: str = "event", *, draft: str = "2020-12") -> dict[str, Any]:
    """Loads a published JSON Schema.

    Args:
        kind: `"event"`, or `"session"` for a session with its events.
        draft: The JSON Schema draft, `"2020-12"` or `"07"`.

    Returns:
        The parsed schema. Each call returns a new copy, which the caller may change.

    Raises:
        InvalidInputError: There is no schema of that kind or draft.
    """
    return dict(json.loads(schema_text(kind, draft)))


def openapi_text() -> str:
    """An OpenAPI 3.1 document with no paths, whose components are the models."""
    text = schema_text("session", "2020-12").replace('"#/$defs/', '"#/components/schemas/')
    # Only json-schema-to-typescript needs an `allOf` of one schema, and linters warn of it.
    session = json.loads(text, object_hook=lambda node: node.pop("allOf", [{}])[0] | node)
    others = session.pop("$defs")
    info = {
        "title": "ADK events and sessions",
        "version": version("adk-session-store"),
        "description": session.pop("$comment"),
    }
    del session["$schema"], session["title"]
    components = {"schemas": dict(sorted({"Session": session, **others}.items()))}
    document = {"openapi": "3.1.0", "info": info, "servers": [{"url": "/"}], "paths": {}, "components": components}
    return json.dumps(document, indent=2) + "\n"


def typescript_text() -> str:
    return (bundled("schemas") / "adk.d.ts").read_text(encoding="utf-8")


@functools.cache
def definitions() -> dict[str, Schema]:
    """Every model's schema by name, Event and Session among them. The result is cached: do not change it."""
    session = load_schema("session")
    return {"Session": session, **session["$defs"]}


def resolved(schema: Schema) -> Schema:
    """The definition that a `$ref` points to, or the schema itself if it has no `$ref`."""
    reference = schema["allOf"][0].get("$ref") if "allOf" in schema else schema.get("$ref")
    return definitions()[reference.rpartition("/")[2]] if reference else schema


def fields_of(schema: Schema) -> Schema:
    schema = resolved(schema)
    return {**schema.get("properties", {}), **schema.get("then", {}).get("properties", {})}


def event_field(keys: JsonPath) -> Schema | None:
    """The schema of a place in an event, or None where ADK defines nothing, as inside state."""
    schema = definitions()["Event"]
    for key in keys:
        if isinstance(key, int):
            inner = next((s["items"] for s in schema.get("anyOf", [schema]) if "items" in s), None)
        else:
            inner = fields_of(schema).get(key, schema.get("additionalProperties") or None)
        if inner is None:
            return None
        schema = inner
    return schema
