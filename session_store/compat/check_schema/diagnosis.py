"""Turns a validator's errors into the fields at fault, each with the smallest edit that accepts it."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jsonschema import ValidationError

from session_store.compat.check_schema.user_schema import Forbidden, UserSchema
from session_store.compat.schema.overlay import Schema
from session_store.compat.schema.published import JsonPath, event_field, fields_of, json_pointer
from session_store.compat.validate.values import describe, json_type, types_of

# The application chooses these values, so a rule that refuses the values in our samples is no conflict with ADK.
_NAMED_BY_APPLICATION = {
    *("author", "name", "text", "route", "output"),
    *("transferToAgent", "transfer_to_agent", "modelVersion", "model_version"),
}


@dataclass(frozen=True)
class Cause:
    """Why the user's schema rejects one value. `edit`, if there is one, changes the schema to accept it."""

    keys: JsonPath
    schema_pointer: str
    reason: str
    edit: Callable[[], None] | None = None
    about_application: bool = False
    is_about_null: bool = False

    @property
    def field(self) -> str:
        """A pointer into the event, with `*` for array positions and for the keys of ADK's maps."""
        return json_pointer(
            "*" if isinstance(key, int) or (event_field(self.keys[:i]) or {}).get("additionalProperties") else key
            for i, key in enumerate(self.keys)
        )


def _is_wrong_type(error: ValidationError) -> bool:
    return error.validator == "type" or (bool(error.context) and all(map(_branch_has_wrong_type, _branches(error))))


def _branch_has_wrong_type(errors: list[ValidationError]) -> bool:
    return any(not error.relative_path and _is_wrong_type(error) for error in errors)


def _branches(error: ValidationError) -> list[list[ValidationError]]:
    by_branch: dict[object, list[ValidationError]] = {}
    for inner in error.context or []:
        by_branch.setdefault(next(iter(inner.relative_schema_path), None), []).append(inner)
    return list(by_branch.values())


def _innermost_errors(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    """For a failed `anyOf` or `oneOf`, keeps only the errors of the branch that comes closest to the value."""
    for error in errors:
        candidates = [list(_innermost_errors(b)) for b in _branches(error) if not _branch_has_wrong_type(b)]
        if candidates:
            yield from min(
                candidates,
                key=lambda b: (sum(e.validator in ("const", "enum", "required") for e in b), len(b)),
            )
        else:
            yield error


def _is_adk_field(keys: JsonPath) -> bool:
    return bool(keys) and keys[-1] in fields_of(event_field(keys[:-1]) or {})


def _types_only(published: Schema, nulls: bool) -> Schema:
    """The published schema of a field, cut down to its types."""
    if "anyOf" in published:
        return {
            "anyOf": [_types_only(branch, True) for branch in published["anyOf"] if nulls or branch["type"] != "null"]
        }
    types = [name for name in types_of(published) if nulls or name != "null"]
    if not types:
        return {}
    items = {"items": _types_only(published["items"], False)} if "items" in published else {}
    return {"type": types[0] if len(types) == 1 else types, **items}


def _add_property(node: Schema, key: str, schema: Schema) -> None:
    node.setdefault("properties", {}).setdefault(key, schema)


def _add_choice(node: Schema, keyword: str, choice: Any) -> None:
    choices = node[keyword] if isinstance(node[keyword], list) else [node[keyword]]
    if choice not in choices:
        node[keyword] = [*choices, choice]


def _make_optional(node: Schema, key: str) -> None:
    node["required"] = [name for name in node.get("required", []) if name != key]
    if not node["required"]:
        del node["required"]


class Diagnosis:
    """Finds the causes for which a user's schema rejects an event."""

    def __init__(self, user_schema: UserSchema, nulls: bool) -> None:
        self._user_schema, self._nulls = user_schema, nulls

    def causes(self, event: Any) -> Iterator[Cause]:
        errors = list(_innermost_errors(self._user_schema.errors(event)))
        for error in errors:
            keys, node = tuple(error.absolute_path), error.schema
            pointer = self._user_schema.pointer_of(node)
            if pointer is None or not isinstance(node, dict):
                # A `false` schema cannot be located by `id()`. Use the validator's path, which follows `$ref`s.
                yield Cause(keys, json_pointer(error.absolute_schema_path), "a `false` schema forbids a value")
                continue
            place = f"{pointer}/{error.validator}"
            if isinstance(node, Forbidden):
                yield Cause(keys, pointer, "the field is forbidden", None, not _is_adk_field(keys))
            elif error.validator in ("additionalProperties", "unevaluatedProperties"):
                for key in self._unlisted_keys(error, node, errors):
                    yield self._unknown_field((*keys, key), node, place)
            elif pointer.endswith("/additionalProperties") and _is_adk_field(keys):
                yield self._unknown_field(keys, self._user_schema.by_pointer[pointer.rpartition("/")[0]], place)
            elif "propertyNames" in error.absolute_schema_path:
                field = (*keys, str(error.instance))
                edit = partial(_add_choice, node, "enum", field[-1]) if error.validator == "enum" else None
                yield Cause(field, place, "the name is not allowed", edit, not _is_adk_field(field))
            elif error.validator == "required" and isinstance(error.instance, dict):
                for key in (name for name in node["required"] if name not in error.instance):
                    field, edit = (*keys, key), partial(_make_optional, node, key)
                    yield Cause(field, place, "required, but can be absent", edit, not _is_adk_field(field))
            else:
                yield self._refused_value(error, keys, node, place)

    def _unlisted_keys(self, error: ValidationError, node: Schema, errors: list[ValidationError]) -> list[str]:
        """The keys that an `additionalProperties` or `unevaluatedProperties` error is about."""
        instance: Any = error.instance
        if error.validator == "additionalProperties":
            patterns = node.get("patternProperties", {})
            keys = [key for key in instance if key not in node.get("properties", {})]
            return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]
        # jsonschema names the unevaluated keys only in its message.
        keys = [key for key in instance if repr(key) in error.message]
        # A subschema that fails for another reason leaves even the keys that it lists unevaluated.
        listed = self._user_schema.property_names() if len(errors) > 1 else set()
        return [key for key in keys if key not in listed]

    def _unknown_field(self, keys: JsonPath, node: Schema, place: str) -> Cause:
        edit = partial(_add_property, node, str(keys[-1]), _types_only(event_field(keys) or {}, self._nulls))
        return Cause(keys, place, "unknown field", edit, not _is_adk_field(keys))

    def _refused_value(self, error: ValidationError, keys: JsonPath, node: Schema, place: str) -> Cause:
        published, keyword, value = event_field(keys), str(error.validator), error.instance
        name = next((key for key in reversed(keys) if isinstance(key, str)), "")
        edit = None
        if _is_wrong_type(error):
            actual = json_type(value)
            edit = partial(_add_choice, node, keyword, actual if keyword == "type" else {"type": actual})
            reason, about_application = f"can be of type {actual}", published is None
            # Widening a definition that other fields use would loosen their rule as well.
            if self._user_schema.is_shared(node):
                edit = None
        else:
            is_enum = name == "role" or any("examples" in s for s in self._spellings(keys))
            if keyword == "enum" and (is_enum or value is None):
                edit = partial(_add_choice, node, keyword, value)
            reason = f"`{keyword}` refuses {describe(value)}"
            about_application = published is None or (name in _NAMED_BY_APPLICATION and value is not None)
        return Cause(keys, place, reason, edit, about_application, value is None)

    @staticmethod
    def _spellings(keys: JsonPath) -> list[Schema]:
        """A field's published schemas in both casings. Only one of them lists an enum's known values."""
        if not _is_adk_field(keys):
            return [event_field(keys) or {}]
        letters = str(keys[-1]).replace("_", "").lower()
        siblings = fields_of(event_field(keys[:-1]) or {})
        return [schema for key, schema in siblings.items() if key.lower() == letters]
