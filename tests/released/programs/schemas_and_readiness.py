"""docs/event-schema.md and docs/readiness.md."""

import json
from pathlib import Path

import jsonschema

from session_store.compat import Violation, load_schema, validate_event, validate_session
from tests.released.shell import command, report

GOOD, BAD = {"author": "root", "nodeInfo": {"path": "a@1"}}, {"author": "root", "nodeInfo": {"path": 5}}
GATEWAY = {"type": "object", "properties": {"author": {"type": "string"}}, "additionalProperties": False}
AGENT = """
import google.adk

async def note(ctx, event):
    ctx.session.events.append(event)
"""


def validating():
    [violation] = validate_event(event=BAD)
    assert isinstance(violation, Violation) and violation.pointer == "/nodeInfo/path"
    assert violation.message in str(violation) and validate_event(GOOD) == []
    session = {"id": "s", "appName": "shop", "userId": "u", "events": [GOOD, BAD]}
    assert [each.pointer for each in validate_session(session=session)] == ["/events/1/nodeInfo/path"]

    assert json.loads(command("schema")) == load_schema()
    assert json.loads(command("schema session --draft 07")) == load_schema(kind="session", draft="07")
    validator = jsonschema.Draft202012Validator(json.loads(command("schema event --draft 2020-12")))
    assert validator.is_valid(GOOD) and not validator.is_valid(BAD)

    Path("events.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(BAD)}\n")
    Path("run.sse").write_text(f"data: {json.dumps(GOOD)}\n\n")
    assert "events.jsonl:2: invalid: /nodeInfo/path" in command("validate events.jsonl run.sse", status=1)
    assert report("validate -", stdin=json.dumps([GOOD, GOOD]))["events"] == 2
    command("validate missing.json", status=2)


def checking_a_schema():
    Path("gateway.json").write_text(json.dumps(GATEWAY))
    assert "/nodeInfo" in command("check-schema gateway.json --casing camel --no-nulls", status=1)
    fixed = json.loads(command("check-schema gateway.json --fix"))
    assert "nodeInfo" in fixed["properties"] and fixed["additionalProperties"] is False

    Path("api.json").write_text(json.dumps({"$defs": {"Event": {"type": "object"}, "Closed": GATEWAY}}))
    options = "api.json --casing snake --nulls --typescript --pointer"
    command(f"check-schema {options} /$defs/Event")
    assert "/node_info" in json.dumps(report(f"check-schema {options} /$defs/Closed", status=1))


def scanning():
    Path("src").mkdir()
    Path("src/agent.py").write_text(AGENT)
    assert "src/agent.py:5: error [events-append]" in command("scan src/", status=1)
    Path("src/agent.py").write_text("from google.adk.agents import LoopAgent\n\nroot = LoopAgent(name='loop')\n")
    assert {finding["rule"] for finding in report("scan src/")["findings"]} == {"deprecated-agent"}


validating()
checking_a_schema()
scanning()
