import copy
import json
import socket

import jsonschema
import pytest

from session_store.compat import load_schema
from tests.compat.corpus import EVENTS, MALFORMED, read

# Event.model_json_schema() of ADK 1.27.5, without its titles and descriptions.
ADK_1_27_5 = EVENTS / "adk-1.27.5.schema.json"
TEXT, OBJECT = {"type": "string"}, {"type": "object"}
CAMEL = read("py-2.17.1-camel.jsonl")


def strict(**changes):
    """A gateway's schema that lists all the samples' fields but nodeInfo."""
    fields = {key: {} for event in read("py-2*-camel.jsonl") for key in event if key != "nodeInfo"}
    return {"type": "object", "properties": fields | changes, "additionalProperties": False}


def accepts(schema, event):
    return jsonschema.validators.validator_for(schema)(schema).is_valid(event)


def named(found, section="rejections"):
    return {rejection["field"]: rejection["schema_pointer"] for rejection in found[section]}


@pytest.fixture
def fix(report):
    return lambda schema, *options: report("check-schema", json.dumps(schema), "--fix", *options)


def test_the_schema_of_adk_1_27_5(run, fix):
    theirs = json.loads(ADK_1_27_5.read_text())
    found = fix(theirs)
    assert (found["ok"], found["casings"], found["nulls"]) == (True, ["camel"], True)
    assert found["rejected_events"] == found["events"] == len(read("py-2*-camel.jsonl"))
    assert (
        named(found).items()
        >= {
            "/nodeInfo": "#/additionalProperties",
            "/output": "#/additionalProperties",
            "/isolationScope": "#/additionalProperties",
            "/actions/route": "#/$defs/EventActions/additionalProperties",
            "/content/parts/*/speechMetadata": "#/$defs/Part/additionalProperties",
        }.items()
    )

    fixed = found["fixed_schema"]
    assert all(accepts(fixed, event) for event in read("py-2*-camel.jsonl"))
    assert not any(accepts(fixed, event) for event, at in MALFORMED if not at.startswith("/nodeInfo/"))
    for rejection in found["rejections"]:
        model = rejection["schema_pointer"].split("/")[-2]
        del (fixed if model == "#" else fixed["$defs"][model])["properties"][rejection["field"].split("/")[-1]]
    assert fixed == theirs


def test_text_output_and_exit_codes(run):
    theirs = json.dumps(strict())
    checked = run("check-schema", "-", stdin=theirs)
    assert checked.exit_code == 1
    assert checked.stdout.startswith("/nodeInfo: unknown field (82 events)\n    at #/additionalProperties\n")
    fixed = run("check-schema", "-", "--fix", stdin=theirs)
    assert (fixed.exit_code, json.loads(fixed.stdout)) == (0, strict(nodeInfo=OBJECT))
    assert "/nodeInfo" in fixed.stderr
    assert run("check-schema", "-", stdin=fixed.stdout).exit_code == 0


def test_our_own_schema_passes_unchanged(fix):
    found = fix(load_schema(draft="07"), "--typescript")
    assert (found["casings"], found["events"]) == (["camel", "snake"], len(read("*-2.*.jsonl")))
    assert (found["rejections"], found["fixed_schema"]) == ([], load_schema(draft="07"))


def test_the_casing_and_nulls_follow_the_schema(fix):
    theirs = {"properties": {"invocation_id": TEXT, "branch": TEXT}, "additionalProperties": False}
    found = fix(theirs)
    assert (found["casings"], found["nulls"]) == (["snake"], False)
    assert {"/node_info", "/isolation_scope"} <= named(found).keys()
    assert "/nodeInfo" in named(fix(theirs, "--casing", "camel"))
    assert fix(theirs, "--nulls")["fixed_schema"]["properties"]["branch"] == {"type": ["string", "null"]}
    theirs["properties"]["id"] = {"type": ["string", "null"]}
    assert not fix(theirs)["nulls"]


def without(keyword, schema):
    return {key: value for key, value in schema.items() if key != keyword}


OPEN = without("additionalProperties", strict())
CLOSED = {
    "unevaluated": {"allOf": [OPEN], "unevaluatedProperties": False},
    "one of": {"oneOf": [{"required": ["error"], "properties": {"error": TEXT}}, strict()]},
    "names": {**OPEN, "propertyNames": {"enum": list(OPEN["properties"])}},
    "others are text": {**OPEN, "additionalProperties": TEXT},
    "patterns": {**strict(), "patternProperties": {"^x-": TEXT}},
    "draft 4": {"$schema": "http://json-schema.org/draft-04/schema#", **strict()},
    "reference": {"$ref": "#/definitions/e", "definitions": {"e": strict()}},
}


@pytest.mark.parametrize("style", CLOSED)
def test_a_closed_schema_gains_one_field_and_stays_closed(fix, style):
    found = fix(CLOSED[style])
    assert (found["ok"], list(named(found))) == (True, ["/nodeInfo"])
    assert all(accepts(found["fixed_schema"], event) for event in CAMEL)
    assert not accepts(found["fixed_schema"], CAMEL[0] | {"stranger": 1})


def test_types_enums_and_required_fields_give_way_no_more_than_needed(fix):
    theirs = {
        "required": ["id", "content"],
        "properties": {"finishReason": {"enum": ["STOP"]}, "actions": {"properties": {"route": TEXT}}},
    }
    expected = copy.deepcopy(theirs) | {"required": ["id"]}
    expected["properties"]["finishReason"]["enum"].append("SAFETY")
    expected["properties"]["actions"]["properties"]["route"] = {"type": ["string", "array", "boolean", "integer"]}
    assert fix(theirs)["fixed_schema"] == expected


def test_rules_about_the_application_are_kept_and_not_counted(fix):
    closed_state = {"properties": {"stateDelta": {"additionalProperties": False}}}
    theirs = {"required": ["tenant"], "properties": {"author": {"enum": ["user"]}, "actions": closed_state}}
    found = fix(theirs)
    assert (found["ok"], found["rejections"], found["fixed_schema"]) == (True, [], theirs)
    assert {"/author", "/tenant", "/actions/stateDelta/k"} <= named(found, "application_rules").keys()


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"branch": {"pattern": "^[a-z.]+$"}}, "#/properties/branch/pattern"),
        ({"output": {"$ref": "#/$defs/text"}, "id": {"$ref": "#/$defs/text"}}, "#/$defs/text/type"),
        ({"output": False}, "#/properties/output"),
    ],
)
def test_a_rule_that_no_addition_satisfies_is_left_to_its_owner(fix, fields, place):
    theirs = {"properties": fields, "$defs": {"text": TEXT}}
    found = fix(theirs)
    assert (found["ok"], found["fixed_schema"]) == (False, theirs)
    assert named(found) == {f"/{next(iter(fields))}": place}


def test_a_schema_inside_a_larger_document(fix):
    schemas = {"Event": {"$ref": "#/components/schemas/Body"}, "Body": strict()}
    found = fix({"openapi": "3.1.0", "components": {"schemas": schemas}}, "--pointer", "/components/schemas/Event")
    assert named(found) == {"/nodeInfo": "#/components/schemas/Body/additionalProperties"}
    assert found["fixed_schema"]["components"]["schemas"]["Body"] == strict(nodeInfo=OBJECT)


def test_a_bom_and_crlf_change_nothing(report):
    text = json.dumps(strict(), indent=2)
    assert report("check-schema", "\ufeff" + text.replace("\n", "\r\n")) == report("check-schema", text)


def test_a_remote_reference_is_not_fetched(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/content.json"
        result = run("check-schema", "-", stdin=json.dumps({"properties": {"content": {"$ref": url}}}))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (result.exit_code, url in result.output) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("type: object", "is not JSON"),
        ("[]", "holds an array"),
        ('{"type": "text"}', "not a valid JSON Schema at #/type"),
        ('{"properties": {"id": {"pattern": "("}}}', "#/properties/id/pattern"),
        ('{"$ref": "#"}', "leads back to itself"),
        ('{"$ref": "#/$defs/gone"}', "not in the file"),
        pytest.param('{"not":' * 5000 + "{}" + "}" * 5000, "too deeply", id="deep"),
        ('{"components": {"schemas": {"Event": {}}}}', "--pointer '/components/schemas/Event'"),
        ('{"type": "array", "items": {}}', "--pointer '/items'"),
        ('{"properties": {"events": {}}}', "describes a session"),
    ],
)
def test_what_is_not_an_event_schema_is_a_wrong_call(run, text, cause):
    result = run("check-schema", "-", stdin=text)
    assert (result.exit_code, cause in result.output) == (2, True), result.output


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(30)} | {"d30": {"type": "object"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"$ref": "#/$defs/d0", "$defs": DOUBLING}), "takes too long"),
        (json.dumps({"properties": {"id": {"pattern": "^([a-z0-9]+-?)+_$"}}}), "takes too long"),
        (
            '{"type":"object","default":' + f'{{"{"k" * 1000}":' * 100 + "[" + "{}," * 10**5 + "{}]" + "}" * 101,
            "too many",
        ),
    ],
    ids=["references", "pattern", "wide and deep"],
)
def test_a_schema_that_would_take_for_ever_is_refused(run, monkeypatch, text, cause):
    monkeypatch.setattr("session_store.compat.check_schema.user_schema._SECONDS_FOR_AN_EVENT", 0.2)
    result = run("check-schema", "-", stdin=text)
    assert (result.exit_code, cause in result.output) == (2, True)
