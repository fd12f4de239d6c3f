"""Reads a user's own JSON Schema, and works out which events it was written for."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from session_store.compat.check_schema.time_limit import TookTooLong, cpu_limit
from session_store.compat.schema.overlay import Schema
from session_store.compat.schema.published import definitions, json_pointer
from session_store.compat.validate.values import describe
from session_store.errors import InvalidInputError

MAX_SCHEMA_BYTES = 2**24
_MAX_POINTER_CHARACTERS = 2**27
# Of CPU time. An ordinary schema takes a few milliseconds for an event.
_SECONDS_FOR_AN_EVENT, _SECONDS_FOR_ALL = 2.0, 15.0
_TOO_SLOW = (
    "takes too long to apply to an event. Look for a pattern that backtracks, such as (a+)+, "
    "or for $refs that each use the next several times"
)
_TOO_DEEP = "is nested too deeply, or has a $ref that leads back to itself. Flatten it"


def _objects(document: Any) -> Iterator[tuple[str, Schema]]:
    """Raises OverflowError before the pointers fill the memory."""
    unvisited, characters = [("", document)], 0
    while unvisited:
        pointer, node = unvisited.pop()
        if isinstance(node, dict):
            yield pointer, node
        if isinstance(node, dict | list):
            if (characters := characters + len(pointer) * len(node)) > _MAX_POINTER_CHARACTERS:
                raise OverflowError
            entries = node.items() if isinstance(node, dict) else enumerate(node)
            unvisited += [(pointer + json_pointer([key]), value) for key, value in entries]


class Forbidden(dict[str, Any]):
    """Replaces a property's `false` schema while checking, because jsonschema does not say where one failed."""


def _swap_property_schemas(document: Schema, swap: Callable[[Any], Any]) -> None:
    for _, node in list(_objects(document)):
        if isinstance(fields := node.get("properties"), dict):
            fields.update({name: swap(schema) for name, schema in fields.items()})


class UserSchema:
    """A user's JSON Schema of an event. After editing `document`, call `reindex` before the next `errors`."""

    def __init__(self, content: bytes, name: str, pointer: str = "") -> None:
        self.name = name
        self._pointer = pointer.removeprefix("#")
        self._seconds_left = _SECONDS_FOR_ALL
        try:
            self.document = self._parse(content)
            _swap_property_schemas(self.document, lambda s: Forbidden({"not": {}}) if s is False else s)
            self.reindex()
            self._validator = self._build_validator()
        except RecursionError:
            raise self._refusal(_TOO_DEEP) from None
        except OverflowError:
            raise self._refusal("has too many values under long or deep keys. Pass only the event's schema") from None

    def reindex(self) -> None:
        self.by_pointer = dict(_objects(self.document))
        self._pointers = {id(node): pointer for pointer, node in self.by_pointer.items()}

    def finished(self) -> Schema:
        """The document for printing, with each `Forbidden` turned back into `false`."""
        _swap_property_schemas(self.document, lambda s: False if isinstance(s, Forbidden) else s)
        return self.document

    def pointer_of(self, node: object) -> str | None:
        return self._pointers.get(id(node))

    def is_shared(self, node: Schema) -> bool:
        target = f"#{self.pointer_of(node)}"
        return sum(other.get("$ref") == target for other in self.by_pointer.values()) > 1

    def property_names(self) -> set[str]:
        lists = (node.get("properties") for node in self.by_pointer.values())
        return {name for fields in lists if isinstance(fields, dict) for name in fields}

    def casings(self) -> list[str]:
        # Only these models show the casing: ADK spells some keys of deeper models the same way in both.
        adk_keys = {key for model in ("Event", "EventActions", "Part") for key in definitions()[model]["properties"]}
        shared = adk_keys & self.property_names()
        used = {"camel": any(not key.islower() for key in shared), "snake": any("_" in key for key in shared)}
        return [casing for casing, is_used in used.items() if is_used] or ["camel"]

    def mentions_null(self) -> bool:
        types = (node.get("type") for node in self.by_pointer.values())
        return any(named == "null" or (isinstance(named, list) and "null" in named) for named in types)

    def errors(self, event: Any) -> list[ValidationError]:
        began = time.process_time()
        try:
            with cpu_limit(min(_SECONDS_FOR_AN_EVENT, max(self._seconds_left, 0.001))):
                return list(self._validator.iter_errors(event))
        except TookTooLong:
            raise self._refusal(_TOO_SLOW) from None
        except Unresolvable as error:
            raise self._refusal(
                f"has a $ref to {error.ref}, which is not in the file. Nothing is fetched: "
                "copy that schema into the file's $defs"
            ) from None
        except RecursionError:
            raise self._refusal(_TOO_DEEP) from None
        finally:
            self._seconds_left -= time.process_time() - began

    def _parse(self, content: bytes) -> Schema:
        if len(content) > MAX_SCHEMA_BYTES:
            raise self._refusal(f"is larger than {MAX_SCHEMA_BYTES >> 20} MiB. Pass only the event's schema")
        try:
            document = json.loads(content)
        except ValueError as error:
            raise self._refusal(
                f"is not JSON: {error}. Pass a JSON Schema saved as UTF-8 JSON, not as YAML, and without comments"
            ) from None
        if not isinstance(document, dict):
            raise self._refusal(f"holds {describe(document)}. Pass a JSON Schema object")
        return document

    def _build_validator(self) -> Any:
        root = self.by_pointer.get(self._pointer)
        if root is None:
            raise self._refusal(f"has no schema at {self._pointer}. Give --pointer as in /$defs/Event")
        declared = self.document.get("$schema", "")
        # Without a declaration, a `definitions` key means a draft older than 2019-09.
        if not declared and "definitions" in self.document:
            declared = "http://json-schema.org/draft-07/schema#"
        dialect = validator_for({"$schema": str(declared)}, default=Draft202012Validator)
        references = (node.get("$ref") for node in self.by_pointer.values())
        targets = {ref[1:] for ref in references if isinstance(ref, str) and ref.startswith("#/components/")}
        for pointer in sorted({"", self._pointer, *targets} & self.by_pointer.keys()):
            try:
                dialect.check_schema(self.by_pointer[pointer])
            except SchemaError as error:
                place = pointer + json_pointer(error.absolute_path)
                raise self._refusal(f"is not a valid JSON Schema at #{place}: {error.message[:200]}") from None
        self._require_event(root, set(dialect.VALIDATORS))
        # An empty registry keeps jsonschema from fetching a `$ref` over the network.
        whole = dialect(self.document, registry=Registry())
        return whole.evolve(schema={"$ref": "#" + quote(self._pointer)}) if self._pointer else whole

    def _require_event(self, root: Schema, keywords: set[str]) -> None:
        """Refuses a schema of something else, which would accept or reject events for the wrong reason."""
        if not root.keys() & keywords:
            events = [pointer for pointer in self.by_pointer if pointer.rpartition("/")[2].startswith("Event")]
            problem, inner = "has no rules at its top level", min(events, key=len, default="/$defs/Event")
        elif root.get("type") == "array":
            problem, inner = "describes an array", f"{self._pointer}/items"
        elif "events" in root.get("properties", {}):
            problem, inner = "describes a session", f"{self._pointer}/properties/events/items"
        else:
            return
        raise self._refusal(f"{problem}. Name the schema of one event, as in --pointer '{inner}'")

    def _refusal(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"{self.name} {problem}.")
