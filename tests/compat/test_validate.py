import io
import json
import subprocess
import sys
import tracemalloc

import pytest

from session_store.bundled import bundled
from session_store.compat.validate import cursor
from session_store.compat.validate.files import FileTotals, validate_file
from tests.compat.corpus import EVENTS, MALFORMED, REAL

GOOD = {"id": "e", "author": "é", "timestamp": 1798206155.5, "partial": False}
BAD = {"id": "e", "content": {"parts": [{"text": "a"}, {"text": 5}]}}
AT = "/content/parts/1/text"
SESSION = {"id": "s", "appName": "a", "userId": "u", "events": [GOOD, BAD], "lastUpdateTime": 1.5}
G, B = json.dumps(GOOD, ensure_ascii=False), json.dumps(BAD)

# Each form's text, its number of events, and the pointer of the one mistake.
FORMS = {
    "event": (B, 1, AT),
    "indented event": (json.dumps(BAD, indent=2), 1, AT),
    "array": (f"[{G},{B}]", 2, f"/1{AT}"),
    "indented array": (json.dumps([GOOD, BAD], indent=2), 2, f"/1{AT}"),
    "lines": (f"{G}\n{B}\n{G}\n", 3, AT),
    "output of jq": (json.dumps(GOOD, indent=2) + "\n" + json.dumps(BAD, indent=2), 2, AT),
    "session": (json.dumps(SESSION, indent=2), 2, f"/events/1{AT}"),
    "array of sessions": (json.dumps([SESSION], indent=1), 2, f"/0/events/1{AT}"),
    "sse": (f": ping\n\nid: 1\ndata: {G}\n\nevent: message\ndata:{B}\n\n", 2, AT),
    "sse without blank lines": (f"data: {G}\ndata: {B}", 2, AT),
}
SAVED_AS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n\t\n") + "\n\n",
}


def places(found):
    return [(finding["line"], finding["kind"], finding["pointer"]) for finding in found["findings"]]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_line_and_pointer(report, form, saved_as):
    text, events, pointer = FORMS[form]
    text = SAVED_AS[saved_as](text)
    found = report("validate", text)
    assert places(found) == [(text[: text.index('"text": 5')].count("\n") + 1, "invalid", pointer)]
    assert (found["ok"], found["events"], found["invalid"]) == (False, events, 1)


def test_the_result_does_not_depend_on_where_a_read_ends(monkeypatch):
    def findings(text):
        return list(validate_file(io.StringIO(text), "f", FileTotals()))

    texts = [text for text, _, _ in FORMS.values()]
    texts.append(f'{{"author": -12345.5e10, "id": "\\ud83d\\ude00", "a": -Infinity}}\n{G[:20]}\n{B}\n{G[:-1]}')
    expected = list(map(findings, texts))
    for size in range(1, 45):
        monkeypatch.setattr(cursor, "CHUNK_CHARACTERS", size)
        assert list(map(findings, texts)) == expected


def test_real_events_pass_and_malformed_ones_do_not(report):
    found = report("validate", "\n".join(map(json.dumps, REAL)))
    assert (found["ok"], found["events"], found["findings"]) == (True, len(REAL), [])
    found = report("validate", "\n".join(json.dumps(event) for event, _ in MALFORMED))
    assert places(found) == [(line, "invalid", pointer) for line, (_, pointer) in enumerate(MALFORMED, 1)]


def test_lines_may_mix_sessions_and_events(report):
    owner = {"app_name": "a", "user_id": "u"}
    lines = [
        json.dumps({"id": "s", **owner, "state": {}, "events": []}),
        json.dumps({**owner, "session_id": "s", "seq": 1, **GOOD}),
        json.dumps({**owner, "session_id": "s", **BAD}),
        '{"avg_logprobs": -1e999, "output": 1e999}',
        json.dumps({"id": "s", **owner, "events": {}}),
    ]
    found = report("validate", "\n".join(lines))
    assert (found["events"], found["sessions"]) == (3, 2)
    assert places(found) == [(3, "invalid", AT), (5, "invalid", "/events")]


def test_a_real_stream_ends_with_an_error_frame(run):
    result = run("validate", "-", stdin=(EVENTS / "py-2.17.1-run_sse.sse").read_bytes())
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "<stdin>:11: error frame: the run failed: ValueError: bad input",
        "Checked 5 events: 0 invalid, 1 error frame.",
    ]


@pytest.mark.parametrize("frame", ['data: {"error":"x"}', 'event: error\ndata: {"error":"x"}', "event: error\ndata: x"])
def test_error_frames(report, frame):
    found = report("validate", f"{frame}\n\ndata: {G}\n\n")
    assert (found["events"], found["error_frames"]) == (1, 1)
    assert found["findings"][0]["message"] == "the run failed: x"


def test_a_frame_may_span_lines(report):
    text = "".join(f"data: {line}\n" for line in json.dumps(BAD, indent=1).splitlines())
    assert places(report("validate", text)) == [(9, "invalid", AT)]


def test_broken_lines_of_a_stream_are_named(report):
    found = report("validate", f"data: {G[:20]}\n\ncurl: (18)\ndata: {G} x\n\ndata: {B}")
    assert places(found) == [
        (1, "unreadable", ""),
        (3, "unreadable", ""),
        (4, "unreadable", ""),
        (6, "invalid", AT),
    ]


def test_a_bare_infinity_is_not_json(report):
    found = report("validate", 'data: {"avgLogprobs": -Infinity, "output": [NaN, "NaN"]}\n\n')
    assert places(found) == [(1, "invalid", "/avgLogprobs"), (1, "invalid", "/output/0")]
    assert found["findings"][0]["message"].startswith("-Infinity is not JSON")


def test_a_line_cut_anywhere_is_named_and_hides_no_other_line():
    for length in range(1, len(B)):
        found = validate_file(io.StringIO(f"{G}\n{B[:length]}\n{B}\n{G}\n"), "f", FileTotals())
        assert [(finding.line, finding.kind) for finding in found] == [(2, "unreadable"), (3, "invalid")], length


def test_a_cut_first_line_says_that_it_took_the_second_with_it(report):
    [finding] = report("validate", f'{{"output":\n{B}\n{G}')["findings"]
    assert finding["message"].endswith("not closed. Lines up to 2 were not checked.")


def test_a_broken_document_says_how_much_was_not_checked(report):
    [finding] = report("validate", '[\n {"id": "a"},\n {"id" "b"},\n {"id": 1}\n]\n')["findings"]
    assert (finding["line"], finding["message"]) == (
        3,
        "cannot be read as JSON: expecting ':'. Lines up to 5 were not checked.",
    )


@pytest.mark.parametrize("text", ["", "\n\n", "[]", ": ping\n\n"])
def test_a_file_without_events_does_not_pass(report, text):
    found = report("validate", text)
    assert not found["ok"]
    assert "no event" in found["findings"][0]["message"]


def test_an_object_that_is_nothing_like_an_event_gets_a_warning(report):
    among_events = report("validate", '{"eval_cases": []}\n{"author": "a"}')
    assert (places(among_events), among_events["ok"]) == ([(1, "warning", "")], True)
    alone = report("validate", '{"eval_cases": []}')
    assert (places(alone), alone["ok"]) == ([(1, "warning", ""), (1, "unreadable", "")], False)


def test_limits(report, monkeypatch):
    def nested(depth):
        return '{"output":' + "[" * depth + "]" * depth + "}"

    monkeypatch.setattr(cursor, "MAX_VALUE_CHARACTERS", 500_000)
    lines = [
        nested(800),
        nested(200_000),
        '{"output":' + "9" * 5000 + "}",
        json.dumps({"id": "x" * 700_000}),
        B,
    ]
    found = report("validate", "\n".join(lines))["findings"]
    assert [finding["line"] for finding in found] == [2, 3, 4, 5]
    for finding, cause in zip(found, ["too deeply", "too many digits", "longer than", "a string"], strict=True):
        assert cause in finding["message"]


def test_an_event_of_64_megabytes(report):
    event = {"content": {"parts": [{"inlineData": {"data": "AAAA" * 2**24}}]}}
    assert places(report("validate", f"{json.dumps(event)}\n{B}")) == [(2, "invalid", AT)]


@pytest.mark.parametrize("layout", ["{}", "[{}]", '{{"events":[{}]}}'])
def test_memory_does_not_grow_with_the_file(tmp_path, layout):
    path = tmp_path / "large.json"
    events = [json.dumps({"output": "x" * 10_000})] * 1000
    path.write_text(layout.format(("\n" if layout == "{}" else ",").join(events)))
    totals = FileTotals()
    tracemalloc.start()
    with path.open() as stream:
        findings = list(validate_file(stream, "f", totals))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (findings, totals.events) == ([], 1000)
    assert peak < path.stat().st_size / 4


def test_several_files_and_text_that_stays_text(run, tmp_path):
    (tmp_path / "a").write_text(G, encoding="utf-8")
    (tmp_path / "b").write_text(json.dumps({"actions": {"artifactDelta": {"\x1b[2J\ud800": "v"}}}))
    result = run("validate", tmp_path / "a", tmp_path / "b")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        f"{tmp_path / 'b'}:1: invalid: /actions/artifactDelta/\\x1b[2J\\ud800: "
        'expected an integer, found the string "v"',
        "Checked 2 events: 1 invalid.",
    ]


def test_wrong_calls(run, tmp_path):
    assert [run("validate", *paths).exit_code for paths in ([], [tmp_path], [tmp_path / "none"])] == [2, 2, 2]
    result = run("validate", "-", stdin=G.encode("utf-16"))
    assert (result.exit_code, "not UTF-8" in result.output) == (2, True)


def test_schema_prints_the_published_files(run):
    assert run("schema").stdout == (bundled("schemas") / "event.schema.json").read_text()
    older = run("schema", "session", "--draft", "07").stdout
    assert older == (bundled("schemas") / "session.draft-07.schema.json").read_text()


@pytest.mark.parametrize("arguments", [["schema"], ["validate", "-"]])
def test_no_heavy_import(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "session_store", *arguments]
    imports = subprocess.run(command, input=G.encode(), capture_output=True, check=True).stderr.decode()
    assert "session_store.compat.schema.published" in imports
    assert [name for name in ("google.adk", "pydantic", "sqlalchemy", "jsonschema") if name in imports] == []


@pytest.mark.parametrize(
    "before",
    [
        'data: {"error": "x"}\nevent: error\n\n',
        "data: x\nevent: error\n\n",
        "event: error\n\n",
        'event: error\ndata: {"error": "x"}\n',
        f'data: {G}\nevent: error\ndata: {{"error": "x"}}\n',
    ],
)
def test_the_name_of_an_sse_frame_does_not_reach_the_next(report, before):
    found = report("validate", f"{before}data: {B}\n\n")
    assert (found["invalid"], found["unreadable"], found["error_frames"]) == (1, 0, int("x" in before.replace(G, "")))
