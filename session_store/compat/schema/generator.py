"""Builds the text of the published schemas from the installed ADK's models."""

import enum
import json
import re
import types
import typing
from importlib.metadata import version
from typing import Any

from google.adk.auth.auth_tool import AuthConfig
from google.adk.sessions import Session
from pydantic import BaseModel

from session_store.compat.schema import descriptions, overlay
from session_store.compat.schema.overlay import Schema
from session_store.compat.schema.published import DRAFTS, ROOT_MODELS, schema_file_name

_SCALARS: dict[Any, Schema] = {
    str: {"type": "string"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    # NaN and infinity are written as null, inside lists too.
    float: {"type": ["number", "null"]},
    bytes: {"type": "string", "pattern": overlay.BASE64},
    Any: {},
    object: {},
}
# Later ADK releases annotate these values as Any and parse them in a validator, so their real type is given here.
_REAL_ANNOTATIONS = {("EventActions", "requested_auth_configs"): dict[str, AuthConfig]}


def generated_from() -> str:
    # FastAPI is listed because ADK takes the models of its auth schemes from it.
    sources = ", ".join(f"{name} {version(name)}" for name in ("google-adk", "google-genai", "fastapi"))
    return f"Generated from {sources} by `python -m session_store.compat.generate`. Do not edit."


def _camel(name: str) -> str:
    return re.sub(r"_([a-z0-9])", lambda match: match[1].upper(), name)


def _snake(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: "_" + match[0].lower(), name)


def _or_null(schema: Schema) -> Schema:
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    if "anyOf" in schema:
        return {"anyOf": [*schema["anyOf"], {"type": "null"}]}
    if isinstance(schema.get("type"), str):
        return {**schema, "type": [schema["type"], "null"]}
    return schema


def _reference(name: str) -> Schema:
    # A field's definition allows null, so that it needs no `anyOf`, under which validators report errors less
    # precisely. This `type` forbids null again for items of lists and maps; `_or_null` drops it for fields.
    return {"type": "object", "$ref": f"#/$defs/{name}"}


class _Definitions:
    def __init__(self) -> None:
        self.by_name: dict[str, Schema] = {}
        self._models: dict[str, type[BaseModel]] = {}

    def translate(self, annotation: Any) -> Schema:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return self.translate(arguments[0])
        if origin in (typing.Union, types.UnionType):
            return self._union([member for member in arguments if member is not type(None)])
        if origin in (list, set):
            return {"type": "array", "items": self.translate(arguments[0])}
        if origin is dict:
            values = self.translate(arguments[1])
            return {"type": "object", "additionalProperties": values} if values else {"type": "object"}
        if origin is typing.Literal:
            return self.translate(type(arguments[0]))
        if isinstance(annotation, enum.EnumMeta):
            known = [member.value for member in typing.cast(type[enum.Enum], annotation)]
            return {**self.translate(type(known[0])), "examples": known}
        if annotation in _SCALARS:
            return _SCALARS[annotation]
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return self._model(annotation)
        raise TypeError(f"No JSON form is known for {annotation!r}. Add one to {__file__}.")

    def define(self, name: str, properties: Schema) -> None:
        properties = dict(properties)
        for field, schema in overlay.FIELDS.get(name, {}).items():
            properties |= _spellings(name, field, None, schema)
        described = {"description": descriptions.MODELS[name]} if name in descriptions.MODELS else {}
        self.by_name[name] = {**described, "type": ["object", "null"], "properties": properties}

    def _model(self, model: type[BaseModel]) -> Schema:
        name = model.__name__
        if name not in self._models:
            self._models[name] = model
            self.define(name, self._properties(model))
        elif self._models[name] is not model:
            raise TypeError(f"Two models are called {name}. Give one another name in {__file__}.")
        return _reference(name)

    def _properties(self, model: type[BaseModel]) -> Schema:
        # google-genai builds its models on first use, and until then annotations can be forward references.
        model.model_rebuild()
        properties: Schema = {}
        for name, field in model.model_fields.items():
            annotation = _REAL_ANNOTATIONS.get((model.__name__, name), field.annotation)
            if (model, name) == (AuthConfig, "auth_scheme"):
                schema = self._auth_scheme(typing.get_args(annotation))
            else:
                schema = self.translate(annotation)
            properties |= _spellings(model.__name__, name, field.alias, schema)
        return properties

    def _union(self, members: list[Any]) -> Schema:
        schemas = [self.translate(member) for member in members]
        if {} in schemas:
            return {}
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def _auth_scheme(self, schemes: tuple[type[BaseModel], ...]) -> Schema:
        """Merges all auth schemes into one object. In an `anyOf`, the custom scheme would accept any mistake."""
        merged: Schema = {}
        for scheme in schemes:
            merged |= self._properties(scheme)
        self.define("AuthScheme", {key: merged.pop(key) for key in ("type", "type_", "description")})
        standard = {"enum": overlay.STANDARD_AUTH_SCHEMES}
        self.by_name["AuthScheme"] |= {
            "if": {"properties": {"type": standard, "type_": standard}},
            "then": {"properties": merged},
        }
        return _reference("AuthScheme")


def _spellings(model: str, field: str, alias: str | None, schema: Schema) -> Schema:
    """The field's schema under its camelCase and snake_case keys. Only the first has description and examples."""
    first, *others = dict.fromkeys([alias or _camel(field), _camel(field), field, _snake(field)])
    schema = _or_null(schema)
    description = descriptions.FIELDS.get(model, {}).get(field)
    bare = {keyword: value for keyword, value in schema.items() if keyword != "examples"}
    described = {"description": description, **schema} if description else schema
    return {first: described, **dict.fromkeys(others, bare)}


def _held_by_fields(definitions: dict[str, Schema]) -> set[str]:
    """The `$ref` of each model that is the value of some field, and not only an item of lists and maps."""
    lists = (each.get("properties", {}) for model in definitions.values() for each in (model, model.get("then", {})))
    return {field["$ref"] for fields in lists for field in fields.values() if "$ref" in field}


def _published(schema: Schema, nullable: set[str]) -> Schema:
    """The same rules, in the form from which generators of TypeScript make one type for each model."""
    schema = dict(schema)
    for keyword in schema.keys() & {"items", "additionalProperties", "then"}:
        schema[keyword] = _published(schema[keyword], nullable)
    for keyword in schema.keys() & {"properties", "$defs"}:
        schema[keyword] = {name: _published(each, nullable) for name, each in schema[keyword].items()}
    if "anyOf" in schema:
        schema["anyOf"] = [_published(each, nullable) for each in schema["anyOf"]]
    if "$ref" in schema:
        reference = {"$ref": schema.pop("$ref")}
        # A keyword next to a `$ref` makes a numbered copy of the type, and draft 7 ignores it.
        return {**schema, "allOf": [reference]} if schema and reference["$ref"] in nullable else reference
    if schema.keys() == {"description"}:
        schema["allOf"] = [{}]  # Otherwise json-schema-to-typescript takes any value to be an object.
    if schema.get("type") in ("object", ["object", "null"]):
        schema.setdefault("additionalProperties", {})  # Otherwise openapi-typescript allows no further key.
    return schema


def _document(kind: str, draft: str, definitions: dict[str, Schema]) -> Schema:
    name, nullable = ROOT_MODELS[kind], _held_by_fields(definitions)
    models = {
        key: definitions[key] | ({} if f"#/$defs/{key}" in nullable else {"type": "object"})
        for key in sorted(definitions)
    }
    others = {key: model for key, model in models.items() if key not in (name, "Session")}
    head = {"$schema": DRAFTS[draft], "$comment": generated_from(), "title": name}
    document = _published({**head, **models[name], "additionalProperties": {}, "$defs": others}, nullable)
    return document if draft == "2020-12" else dict(json.loads(json.dumps(document).replace("$defs", "definitions")))


def _formatted(node: Any, indent: str = "", is_field_list: bool = False) -> str:
    """JSON with one field to a line, which keeps the file small and its diffs readable."""
    if not isinstance(node, dict) or not node:
        return json.dumps(node)
    inner = indent + "  "
    lines = [
        f"{inner}{json.dumps(key)}: "
        + (json.dumps(value) if is_field_list else _formatted(value, inner, key == "properties"))
        for key, value in node.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def generate() -> dict[str, str]:
    """The text of each schema, by file name."""
    definitions = _Definitions()
    definitions.translate(Session)
    for name in overlay.FIELDS.keys() - definitions.by_name.keys():
        definitions.define(name, {})
    return {
        schema_file_name(kind, draft): _formatted(_document(kind, draft, definitions.by_name)) + "\n"
        for kind in ROOT_MODELS
        for draft in DRAFTS
    }
