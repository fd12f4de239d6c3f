"""Export and import."""

import datetime
import io
import json
import os
import re
import time

import pytest
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from session_store import ColumnSessionService
from session_store.errors import InvalidInputError
from session_store.operations import export_sessions, import_sessions, list_interrupts, prune
from tests.compat import corpus
from tests.servers import sql
from tests.support import KEY, approval_runner, asks, cli, cli_json, exactly, reply_to, run_turn, said

HARD = {"z\0": "\ud800\u2028", "a": [1e23, -0.0, 10**40, float("inf"), True], "user:k": None, "app:k": {"b": 1, "a": 2}}


@pytest.fixture
async def source(tmp_path):
    async with ColumnSessionService(f"sqlite:///{tmp_path}/source.db") as service:
        session = await service.create_session(**KEY, state={"first": 1})
        await service.append_event(session, said("a\0", author="\0", state=dict(HARD), timestamp=2e12))
        await service.append_event(session, Event(message=types.Part.from_bytes(data=b"\xfb\xff", mime_type="a/b")))
        await run_turn(approval_runner(service), KEY, "1200")
        long = await service.create_session(**KEY | {"session_id": "long"})
        await service.append_events(long, [said(str(n)) for n in range(450)])
        await service.create_session(app_name="bank", user_id="gone", session_id="s", state={"user:kept": 1})
        await service.delete_session(app_name="bank", user_id="gone", session_id="s")
        yield service


async def exported(service):
    output = io.BytesIO()
    await export_sessions(service, output)
    return output.getvalue()


async def test_a_store_moves_to_another_database_whole(source, url, service, tmp_path):
    source_url, file = str(source.db_engine.url), tmp_path / "export.jsonl"
    await sql(source_url, "UPDATE store_events SET overflow = :later WHERE seq = 2", later='{"later_field":1}')
    assert "credentials" in (await cli("export", source_url, file)).output
    assert os.name == "nt" or file.stat().st_mode & 0o777 == 0o600
    assert (await cli("validate", file)).exit_code == 0
    assert await cli_json("import", url, file) == {"sessions": 2, "events": 455}
    assert await cli_json("import", file, env={"SESSION_STORE_URL": url}) == {"sessions": 0, "events": 0}
    assert (await cli("export", url, "-")).stdout_bytes == file.read_bytes()
    assert b"later_field" in file.read_bytes()

    before, after = await source.get_session(**KEY), await service.get_session(**KEY)
    assert (after.events, exactly(after.state)) == (before.events, exactly(before.state))
    assert await service.get_user_state(app_name="bank", user_id="gone") == {"kept": 1}
    [interrupt] = (await list_interrupts(service)).items
    assert (await run_turn(approval_runner(service), KEY, interrupt.reply({"approved": True})))[-1].output["paid"]


async def test_a_later_export_adds_and_an_earlier_one_undoes_nothing(source, service):
    earlier = await exported(source)
    await import_sessions(service, io.BytesIO(earlier))
    await source.append_event(await source.get_session(**KEY), Event(state={"first": 2, "user:k": 2}, timestamp=3e12))
    assert await import_sessions(service, io.BytesIO(await exported(source))) == {"sessions": 0, "events": 1}
    await import_sessions(service, io.BytesIO(earlier))
    assert await exported(service) == await exported(source)


async def test_a_bad_file_changes_nothing(source, service):
    whole = await exported(source)
    lines = whole.splitlines(keepends=True)
    empty = await exported(service)
    for damaged, cause in [
        (b"", r"^[^,]*: the file is empty"),
        (b"".join(lines[:-1]), "cut off"),
        (b"".join(lines[:9] + lines[-1:]), "cut off"),
        (whole[:-20], r"line \d+.*not valid JSON"),
        (whole.replace(b'"route":"large"', b'"route":{}'), r"line \d+.*actions\.route"),
        (whole.replace(b'"format":1', b'"format":2'), "later release"),
        (whole.decode().encode("utf-16"), "not UTF-8"),
        (b'{"author": "a"}', "neither"),
        (b'\n{\n"appName": "shop",\n"id": "s",\n?}', "line 5: not valid JSON"),
        (b'{"appName": "a", "userId": "u", "id": "s", "lastUpdateTime": "12.5"}', "'12.5' is text, but not a date"),
        (b"[" + b",".join(lines) + b"]", "an export inside a JSON array"),
        (whole.replace(b'"event_lines":450', b'"event_lines":450.0'), "event_lines is not a count"),
        (b"[" * 100_000, "not valid JSON"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            await import_sessions(service, io.BytesIO(damaged))
        assert await exported(service) == empty
    await service.append_event(await service.create_session(**KEY), said("another history"))
    before = await exported(service)
    with pytest.raises(InvalidInputError, match="event 1 differs"):
        await import_sessions(service, io.BytesIO(whole))
    assert await exported(service) == before


async def test_a_file_as_windows_saves_it(source, service):
    whole = await exported(source)
    await import_sessions(service, io.BytesIO(b"\xef\xbb\xbf\r\n" + whole.replace(b"\n", b"\r\n\r\n")))
    assert await exported(service) == whole


async def test_export_does_not_overwrite_another_kind_of_file(source):
    with pytest.raises(InvalidInputError, match="not an earlier export"):
        await export_sessions(source, source.db_engine.url.database)
    assert await source.get_session(**KEY)


async def test_a_session_file_of_adk_web_resumes(service):
    async with ColumnSessionService("sqlite://") as elsewhere:
        await elsewhere.create_session(**KEY, state={"user:camelKey": {"innerKey": None}})
        await run_turn(approval_runner(elsewhere), KEY, "1200")
        original = await elsewhere.get_session(**KEY)
    for _ in range(2):
        await import_sessions(service, io.BytesIO(original.model_dump_json(by_alias=True, indent=2).encode()))
    loaded = await service.get_session(**KEY)
    assert (loaded.events, loaded.state) == (original.events, original.state)
    [interrupt] = (await list_interrupts(service)).items
    assert (await run_turn(approval_runner(service), KEY, interrupt.reply({"approved": True})))[-1].output["paid"]


async def test_times_and_routes_of_other_sdks_are_converted(service):
    events = [event for event in corpus.read("ts-2.0.0-camel.jsonl") if not isinstance(event.get("route"), float)]
    events.append(
        {
            "id": "go",
            "timestamp": "2027-01-01T00:00:00.5Z",
            "routes": ["a"],
            "content": said("go").content.to_json_dict(),
        }
    )
    file = {"appName": "shop", "userId": "alice", "id": "s1", "events": events, "lastUpdateTime": 1798761600500}
    await import_sessions(service, io.BytesIO(json.dumps(file).encode()))
    session = await service.get_session(**KEY)
    assert [e.timestamp for e in session.events] == [*(e["timestamp"] / 1000 for e in events[:-1]), 1798761600.5]
    assert [e.actions.route for e in session.events] == [e.get("route", e.get("routes")) for e in events]
    assert session.last_update_time == 1798761600.5


def session_file(*events, **fields):
    return {"appName": "shop", "userId": "alice", "id": "s1", "events": list(events), "lastUpdateTime": 5, **fields}


async def imported(service, value):
    await import_sessions(service, io.BytesIO(json.dumps(value).encode()))
    return await service.get_session(**KEY)


async def test_a_session_file_may_break_its_first_line_after_a_brace(service):
    file = b'{"appName":"shop","userId":"alice","id":"s1","events":[{"id":"1","timestamp":5}\n]}\n'
    assert await import_sessions(service, io.BytesIO(file)) == {"sessions": 1, "events": 1}


async def test_an_event_without_a_time_takes_its_sessions(service):
    for updated in (5, 5, 6):
        file = session_file({"author": "user"}, {"timestamp": 1e9}, lastUpdateTime=updated)
        assert [event.timestamp for event in (await imported(service, file)).events] == [5, 1e9]


@pytest.mark.parametrize("unset", [None, 0, "0001-01-01T00:00:00Z"])
async def test_a_session_without_times_is_dated_by_its_import(service, unset):
    events = {"none": [], "undated": [{"author": "user"}], "unset": [{"timestamp": unset}]}
    file, began = [session_file(*each, id=id, lastUpdateTime=unset) for id, each in events.items()], time.time()
    await imported(service, file)
    first = await exported(service)
    assert (await prune(service, older_than=datetime.timedelta(hours=1)))["sessions"] == 0
    [event] = (await service.get_session(**KEY | {"session_id": "undated"})).events
    assert began <= event.timestamp <= time.time()
    await imported(service, file)
    assert await exported(service) == first


async def test_a_recording_without_times_loads_as_in_adk_and_can_be_imported_again(sqlite_url, tmp_path):
    events = [
        {"id": "e-1", "author": "user", "invocationId": "i-1", "nodeInfo": {"path": ""}, "message": "go"},
        {"id": "e-2", "state": {"camelKey": 1}, "route": "a", "node_path": "w@1", "actions": {"escalate": True}},
        {"id": "e-3", "output": 0, "finishReason": "STOP", "nodeInfo": {"path": "w@1", "outputFor": ["w@1"]}},
    ]
    recording = {"appName": "shop", "userId": "alice", "id": "s1", "events": events}
    (file := tmp_path / "go.json").write_text(json.dumps(recording, indent=2))
    assert await cli_json("import", sqlite_url, file) == {"sessions": 1, "events": 3}
    assert await cli_json("import", sqlite_url, file) == {"sessions": 0, "events": 0}
    async with ColumnSessionService(sqlite_url) as service:
        ours, adks = await service.get_session(**KEY), Session.model_validate(recording)
    assert [e.model_dump(exclude={"timestamp"}) for e in ours.events] == [
        e.model_dump(exclude={"timestamp"}) for e in adks.events
    ]


async def test_a_file_without_any_time_does_not_undo_later_state(service):
    file = session_file(lastUpdateTime=None, state={"user:plan": "free"})
    await service.append_event(await imported(service, file), Event(state={"user:plan": "paid"}))
    assert (await imported(service, file)).state == {"user:plan": "paid"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": None}, "the session's id is missing"),
        ({"id": ""}, "the session's id is missing"),
        ({"userId": None}, "the session's userId is missing"),
        ({"appName": None}, "the session's appName is missing"),
        ({"userId": 7}, "user_id must be text .* It is int"),
        ({"state": 7}, "state is not a JSON object"),
        ({"events": {"id": "e"}}, "events is not a JSON array"),
        ({"events": [{"id": 7}]}, "event 1 of the session: The event's id must be text .* It is int"),
        ({"events": [{"timestamp": "noon"}]}, "event 1 of the session: the time 'noon'"),
        ({"events": [{"message": "a", "content": {}}]}, "event 1 of the session: it has both a message and content"),
    ],
)
async def test_a_faulty_session_file_gets_its_cause_once(sqlite_url, fields, cause):
    result = await cli("import", sqlite_url, "-", input=json.dumps(session_file(**fields)))
    assert result.exit_code == 2
    assert re.match(f"Error: The input, line 1: {cause}", result.output)
    assert result.output.count("Nothing was imported") == 1


async def test_an_old_file_leaves_migrated_state_in_place(url, service):
    await service.create_session(**KEY, state={"app:limit": 5})
    await sql(url, "UPDATE store_app_states SET update_time = NULL")
    loaded = await imported(service, session_file({}, state={"theirs": 2, "app:limit": 999, "app:new": 3}))
    assert loaded.state == {"theirs": 2, "app:limit": 5, "app:new": 3}


async def test_a_session_that_stands_twice_is_refused_before_any_write(service):
    with pytest.raises(InvalidInputError, match="twice"):
        await imported(service, [session_file({"author": "a"}), session_file({"author": "b"})])
    assert await service.get_session(**KEY) is None


async def test_milliseconds_in_a_compaction_are_converted(service):
    compaction = {"startTimestamp": 1790000000000, "endTimestamp": 1790000001500, "compactedContent": {"parts": []}}
    [event] = (await imported(service, session_file({"actions": {"compaction": compaction}}))).events
    assert event.actions.compaction.end_timestamp == 1790000001.5


async def test_the_command_takes_what_a_store_with_raised_limits_exported(sqlite_url):
    deep = json.loads('{"a":' * 390 + "1" + "}" * 390)
    async with ColumnSessionService("sqlite://", max_depth=400) as source:
        events = [Event(output=deep, state={"user:deep": deep}), question := asks("q")]
        events.append(Event(author="user", content=reply_to(question)))
        events[-1].content.parts[0].function_response.response = deep
        await source.append_events(await source.create_session(**KEY), events)
        assert await cli_json("import", sqlite_url, "-", input=await exported(source)) == {"sessions": 1, "events": 3}
