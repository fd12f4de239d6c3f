import enum
import json
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

import jsonschema
import pytest
from google.adk.auth.auth_tool import AuthConfig
from google.adk.events import Event
from google.adk.sessions import Session
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, create_model

from session_store import compat
from session_store.bundled import bundled
from session_store.compat import (
    Violation,
    load_schema,
    validate_event,
    validate_session,
)
from session_store.compat.schema import descriptions, generator
from session_store.compat.schema.published import definitions, fields_of, json_pointer
from session_store.compat.validate.values import types_of
from session_store.errors import InvalidInputError
from tests import node
from tests.compat.corpus import CONSTRUCTED, MALFORMED, REAL

DRAFTS = ["2020-12", "07"]


def general_validator(kind="event", draft="2020-12"):
    schema = load_schema(kind, draft=draft)
    return jsonschema.validators.validator_for(schema)(schema)


GENERAL = general_validator()


def pointers(violations):
    return [violation.pointer for violation in violations]


def general_pointers(validator, value):
    return {json_pointer(error.absolute_path) for error in validator.iter_errors(value)}


def test_the_public_names():
    assert compat.__all__ == ["Violation", "load_schema", "validate_event", "validate_session"]


def test_real_and_future_events_are_valid():
    assert [violation for event in REAL + CONSTRUCTED for violation in validate_event(event)] == []


@pytest.mark.parametrize(("event", "pointer"), MALFORMED)
def test_a_malformed_event_is_refused_at_its_pointer(event, pointer):
    assert pointers(validate_event(event)) == [pointer]


@pytest.mark.parametrize("draft", DRAFTS)
def test_jsonschema_gives_the_same_verdicts(draft):
    events, sessions = general_validator("event", draft), general_validator("session", draft)
    events.check_schema(events.schema)
    assert [event for event in REAL + CONSTRUCTED if not events.is_valid(event)] == []
    assert sessions.is_valid({"id": "s", "appName": "a", "events": REAL[::10]})
    for event, pointer in MALFORMED:
        assert general_pointers(events, event) == {pointer}
        assert general_pointers(sessions, {"events": [event]}) == {f"/events/0{pointer}"}


AJV_SCRIPT = """
const drafts = {"2020-12": require("ajv/dist/2020"), "07": require("ajv")};
const jobs = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(jobs.map(([draft, schema, values]) => {
  const validate = new drafts[draft]({strict: true}).compile(schema);
  return values.map(value => validate(value) ? null : validate.errors[0].instancePath);
})));
"""


def test_ajv_in_strict_mode_gives_the_same_verdicts(tmp_path):
    node.install(tmp_path, "ajv")
    cases = [(event, None) for event in REAL + CONSTRUCTED] + MALFORMED
    events, expected = (list(column) for column in zip(*cases, strict=True))
    values = {"event": events, "session": [{"events": [event]} for event in events]}
    jobs = [(draft, load_schema(kind, draft=draft), values[kind]) for draft in DRAFTS for kind in values]

    output = subprocess.check_output(["node", "-e", AJV_SCRIPT], cwd=tmp_path, input=json.dumps(jobs).encode())

    in_session = [None if pointer is None else f"/events/0{pointer}" for pointer in expected]
    assert json.loads(output) == [expected, in_session] * 2


def models_in(annotation, seen):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in seen:
        seen.add(annotation)
        annotation.model_rebuild()
        for field in annotation.model_fields.values():
            models_in(field.annotation, seen)
    for argument in typing.get_args(annotation):
        models_in(argument, seen)
    return seen


def fields_missing_from_the_file(*roots):
    schemes = typing.get_args(AuthConfig.model_fields["auth_scheme"].annotation)
    return sorted(
        f"{model.__name__}.{key}"
        for model in set().union(*(models_in(root, set()) for root in roots))
        for name, field in model.model_fields.items()
        for key in {name, field.alias or name}
        if key not in fields_of(definitions().get("AuthScheme" if model in schemes else model.__name__, {}))
    )


def test_the_file_has_every_field_of_the_installed_adk():
    missing = fields_missing_from_the_file(Session, AuthConfig)
    assert missing == [], "Run: python -m session_store.compat.generate"


def test_a_new_adk_field_would_be_noticed():
    next_release = create_model("Event", __base__=Event, new_field=(int, 0))
    assert fields_missing_from_the_file(next_release) == ["Event.newField", "Event.new_field"]


def schema_files(folder):
    return {path.name: path.read_text() for path in folder.glob("*.json")}


def test_the_files_are_what_the_generator_writes(tmp_path):
    """The generator runs on the releases that the files name, so the installed ones make no difference."""
    releases = re.findall(r"([\w-]+) (\d[\w.]*)", load_schema()["$comment"])
    assert [name for name, _ in releases] == ["google-adk", "google-genai", "fastapi"]
    uv_run = [sys.executable, "-m", "uv", "run", "--quiet", "--isolated", "--no-project", "--python", sys.executable]
    pins = [f"--with={name}=={version}" for name, version in releases]
    generate = ["python", "-m", "session_store.compat.generate", tmp_path]

    subprocess.run([*uv_run, *pins, *generate], cwd=Path(__file__).parents[2], check=True)

    assert schema_files(tmp_path) == schema_files(bundled("schemas"))


def test_the_generator_works_on_the_installed_adk():
    validator = jsonschema.Draft202012Validator(json.loads(generator.generate()["event.schema.json"]))
    assert all(map(validator.is_valid, REAL[::10]))
    assert not any(validator.is_valid(event) for event, _ in MALFORMED)


def test_the_files_are_smaller_than_the_one_adk_generates():
    assert max(path.stat().st_size for path in bundled("schemas").glob("*.json")) < 70_000


def test_every_description_belongs_to_a_field():
    assert descriptions.MODELS.keys() <= definitions().keys()
    for model, fields in descriptions.FIELDS.items():
        assert fields.keys() <= fields_of(definitions()[model]).keys()


def wrong_values(schema):
    """For every known field under a schema: a value with the wrong type in just that place, and the place."""
    if allowed := types_of(schema):
        yield (
            next(v for name, v in [("boolean", True), ("array", []), ("object", {})] if name not in allowed),
            "",
        )
    for key, field in fields_of(schema).items():
        # The other casing of a model refers to the same definition, so one visit is enough.
        inner = wrong_values(field)
        for value, pointer in [next(inner)] if "_" in key and types_of(field) else inner:
            yield {key: value}, f"/{key}{pointer}"
    if "items" in schema:
        yield from (([value], f"/0{pointer}") for value, pointer in wrong_values(schema["items"]))
    if "additionalProperties" in schema:
        yield from (({"k": v}, f"/k{pointer}") for v, pointer in wrong_values(schema["additionalProperties"]))


def test_every_known_field_is_checked_at_every_depth():
    cases = list(wrong_values(definitions()["Event"]))
    assert len(cases) > 900
    for event, pointer in cases:
        assert pointers(validate_event(event)) == [pointer]
        assert general_pointers(GENERAL, event) == {pointer}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def random_value(annotation, random, leaves):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return random_value(random.choice([a for a in arguments if a is not type(None)]), random, leaves)
    if origin in (list, set):
        return origin(random_value(arguments[0], random, leaves) for _ in range(random.randrange(3)))
    if origin is dict:
        return {random.choice(leaves[str]): random_value(arguments[1], random, leaves)}
    if origin is typing.Literal or isinstance(annotation, enum.EnumMeta):
        return random.choice(arguments or list(annotation))
    if annotation in leaves:
        return random.choice(leaves[annotation])
    annotation.model_rebuild()
    fields = {name: field.annotation for name, field in annotation.model_fields.items()}
    if "requested_auth_configs" in fields:
        fields["requested_auth_configs"] = dict[str, AuthConfig]
    chosen = [name for name, field in annotation.model_fields.items() if field.is_required() or random.random() < 0.5]
    # Rules between fields, such as those of CacheMetadata, do not concern the schema.
    return annotation.model_construct(**{name: random_value(fields[name], random, leaves) for name in chosen})


LEAVES = {str: st.text(), int: st.integers(), float: st.floats(), bool: st.booleans(), bytes: st.binary()}
LEAVES |= {typing.Any: JSON, object: JSON}
RANDOM_EVENTS = st.builds(
    random_value,
    st.just(Event),
    st.randoms(use_true_random=True),
    st.fixed_dictionaries({kind: st.lists(values, min_size=1, max_size=3) for kind, values in LEAVES.items()}),
)


@settings(max_examples=30)
@given(RANDOM_EVENTS)
def test_a_random_event_is_valid_in_every_spelling(event):
    for by_alias in (True, False):
        for omitted in ({}, {"exclude_none": True}, {"exclude_unset": True}):
            dumped = json.loads(event.model_dump_json(by_alias=by_alias, **omitted))
            assert validate_event(dumped) == []
            assert validate_event(event.model_dump(mode="json", by_alias=by_alias, **omitted)) == []
        assert general_pointers(GENERAL, dumped) == set()


@given(st.sampled_from(REAL), JSON, st.randoms(use_true_random=True))
def test_validation_agrees_with_jsonschema_on_damaged_events(event, replacement, random):
    damaged = parent = json.loads(json.dumps(event))
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or random.random() < 0.2:
            break
        parent = parent[key]
    parent[key] = replacement
    assert (validate_event(damaged) == []) == GENERAL.is_valid(damaged)


@pytest.mark.parametrize("by_alias", [True, False])
def test_sessions(by_alias):
    session = Session(id="s", app_name="a", user_id="u", events=[Event(author="a")])
    dumped = session.model_dump(mode="json", by_alias=by_alias) | {"new": 1}
    assert validate_session(dumped) == []
    dumped["events"][0]["author"] = dumped["state"] = 1
    assert pointers(validate_session(dumped)) == ["/state", "/events/0/author"]


def test_messages_name_what_was_expected_and_stay_short():
    assert validate_event({"timestamp": "x" * 1000, "route": ["a", {}]}) == [
        Violation("/timestamp", f'expected a number or an RFC 3339 time, found the string "{"x" * 40}"...'),
        Violation("/route/1", "expected a boolean or a number or a string, found an object"),
    ]
    assert 'model_dump(mode="json")' in str(validate_event(Event(author="a"))[0])


def test_a_loaded_schema_is_the_callers_own():
    load_schema("session")["$defs"]["Event"]["properties"].clear()
    assert pointers(validate_event({"id": 1})) == ["/id"]
    with pytest.raises(InvalidInputError, match="event or session"):
        load_schema("events")
