"""The schema in TypeScript and OpenAPI, with the real tools and the lines of docs/event-schema.md."""

import json
import os
import re
import subprocess
import sys

import pytest

from session_store.bundled import bundled
from session_store.compat.schema.published import definitions
from tests import node
from tests.compat.corpus import CONSTRUCTED, MALFORMED, REAL
from tests.support import ROOT

PAGE = (ROOT / "docs/event-schema.md").read_text("utf-8")
JSON2TS = re.search(r"json-schema-to-typescript@[\d.]+", PAGE)[0]
# A type cannot say that a text has a pattern or that a number is whole, and an auth scheme's keys depend on its kind.
WRONG = [
    event
    for event, pointer in MALFORMED
    if not re.search(r"authScheme/|a~1b|^/actions/route$|^/timestamp$|_data/data", pointer)
    and not re.search(r'\d\.\d+}|"data": "', json.dumps(event))
]


def shell(folder, line):
    environment = os.environ | node.QUIET | {"PYTHONPATH": str(ROOT)}
    line = line.replace("session-store ", f"{sys.executable} -m session_store ").replace("npx ", "npx --no -- ")
    done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[:3000]
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder in which the page has been followed."""
    packages = JSON2TS, "typescript@5", "openapi-typescript@7", "@redocly/cli@2", "ajv@8"
    folder = node.install(tmp_path_factory.mktemp("types"), *packages)
    for language, code in re.findall(r"^```(sh|js|ts|yaml)\n(.*?)^```", PAGE, re.M | re.S):
        if language == "sh":
            shell(folder, " && ".join(code.splitlines()))
        else:
            (folder / code.split()[1]).write_text(code)
    return folder


def test_the_shipped_types_are_generated_and_have_one_name_for_each_model(project):
    shell(project, f"npx json2ts {bundled('schemas') / 'session.schema.json'} again.d.ts")
    assert (project / "again.d.ts").read_text() == (project / "adk.d.ts").read_text(), "See docs/event-schema.md"
    names = re.findall(r"^export \w+ (\w+)", (project / "adk.d.ts").read_text(), re.M)
    assert {"Event", "Session", "Part", "NodeInfo"} <= set(names) <= definitions().keys()


def test_every_real_event_compiles_and_a_wrong_one_does_not(project):
    shell(project, "session-store schema --draft 07 > older.json")
    (project / "by_ref.yaml").write_text(re.sub(r'adk.openapi[^"]*', "older.json", (project / "api.yaml").read_text()))
    shell(project, "npx openapi-typescript by_ref.yaml --output by_ref.d.ts")
    of_openapi = 'import type {{ components }} from "./{}"; type Event = components["schemas"]["Turn"][number];'.format
    assert len(WRONG) > 20
    for number, line in enumerate(['import type { Event } from "./adk";', of_openapi("api"), of_openapi("by_ref")]):
        right = [f"take({json.dumps(event)});" for event in REAL + CONSTRUCTED]
        wrong = [f"// @ts-expect-error\ntake({json.dumps(event)});" for event in WRONG]
        lines = [line, "declare function take(event: Event): void;", *right, *wrong]
        (project / f"events{number}.ts").write_text("\n".join(lines))
    shell(project, "npx tsc --strict --noEmit --lib es2020 show.ts events?.ts")


def test_the_openapi_document_passes_a_linter(project):
    report = json.loads(shell(project, "npx redocly lint adk.openapi.json --format json"))
    assert report["totals"]["errors"] == 0
    assert {problem["ruleId"] for problem in report["problems"]} <= {"info-license", "no-unused-components"}


def test_the_lines_for_ajv_run(project):
    assert shell(project, "node check.mjs") == "/nodeInfo/path\n"
