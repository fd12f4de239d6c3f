"""One reading of other SDKs, through `import`, `validate` and `upgrade`.

These inputs are constructed from each SDK's source. No SDK wrote them; test_typescript.py runs a real one.
"""

import copy
import json
import logging

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from session_store.events.foreign import documents
from session_store.operations import list_interrupts
from tests.compat.corpus import REAL
from tests.legacy.support import WITH_JSON, key_of, kind_of, restore, table_names
from tests.servers import sql
from tests.support import KEY, cli, cli_json

MS, SECONDS, TEXT = 1735689601500, 1735689601.5, "2025-01-01T01:00:01.500000000+01:00"
HI = {"role": "model", "parts": [{"text": "hi"}]}
NAME = "projects/p/locations/l/reasoningEngines/7/sessions/s1"
TYPED = "com.google.adk.kt.agents.TypedData."
SUMMARY = {"start_timestamp": SECONDS - 1, "end_timestamp": SECONDS, "compacted_content": HI}
QUESTION = {"interruptId": "q", "message": "ok?", "responseSchema": {"type": "object"}}


def parts(*each):
    return {"role": "model", "parts": list(each)}


def asking(**args):
    return parts({"functionCall": {"id": "q", "name": "adk_request_input", "args": {"interruptId": "q", **args}}})


# What the SDK writes, and the fields of the event that must load. Each also has the id "e" and the author "bot".
FORMS = {
    "go capitals": (
        {
            **{"ID": "e", "Author": "bot", "Timestamp": TEXT, "InvocationID": "i", "Content": HI, "Output": 0},
            **{"Branch": "", "ErrorCode": "", "FinishReason": "", "AvgLogprobs": 0, "Partial": False},
            **{"LongRunningToolIDs": ["c"], "Routes": ["a"], "NodeInfo": {"path": "w/n@1"}, "UsageMetadata": None},
            "Actions": {"StateDelta": {"MyKey": ""}, "TransferToAgent": "", "Escalate": True, "ArtifactDelta": None},
        },
        {"invocation_id": "i", "content": HI, "output": 0, "long_running_tool_ids": {"c"}, "node_path": "w/n@1"}
        | {"actions": {"state_delta": {"MyKey": ""}, "escalate": True, "route": ["a"]}},
    ),
    "go's early server": (
        {"id": "e", "author": "bot", "time": 1735689601, "branch": "", "errorCode": "", "invocationId": "i"},
        {"timestamp": 1735689601, "invocation_id": "i"},
    ),
    "go's question": (
        {"timestamp": TEXT, "requestedInput": QUESTION, "content": asking(responseSchema={"type": "object"})},
        {"content": asking(response_schema={"type": "object"}), "long_running_tool_ids": {"q"}}
        | {"custom_metadata": {"other_sdk": {"requested_input": QUESTION}}},
    ),
    "go's question without a call": (
        {"timestamp": TEXT, "requestedInput": QUESTION},
        {"content": asking(message="ok?", payload=None, response_schema={"type": "object"})}
        | {"long_running_tool_ids": {"q"}, "custom_metadata": {"other_sdk": {"requested_input": QUESTION}}},
    ),
    "java": (
        {
            "customMetadata": [
                {"key": "a", "stringValue": "x"},
                {"key": "b", "numericValue": 0},
                {"key": "c", "stringListValue": {"values": ["y"]}},
            ],
            "usageMetadata": {"totalTokenCount": 9},
            "actions": {
                "stateDelta": {"gone": "__ADK_SENTINEL_REMOVED__"},
                "endInvocation": True,
                "deletedArtifactIds": ["f"],
                "requestedToolConfirmations": {"c": {"hint": None, "confirmed": False, "payload": None}},
                "compaction": {"startTimestamp": MS - 1000, "endTimestamp": MS, "compactedContent": HI},
            },
        },
        {
            "custom_metadata": {"a": "x", "b": 0, "c": ["y"], "other_sdk": {"deleted_artifact_ids": ["f"]}},
            "usage_metadata": {"total_token_count": 9},
            "actions": {"state_delta": {"gone": None}, "end_of_agent": True, "compaction": SUMMARY}
            | {"requested_tool_confirmations": {"c": {}}},
        },
    ),
    "kotlin": (
        {
            "content": parts(
                {"inlineData": {"mimeType": "image/png", "data": [-119, 80, -1]}, "thoughtSignature": [10, -3]},
                {"text": "t", "videoMetadata": {"startOffset": "PT1M2.5S"}},
            ),
            "avgLogProbs": -0.5,
            "citationMetadata": {"citationSources": [{"title": "t"}]},
            "cacheMetadata": {"fingerprint": "f", "contentsCount": 1, "createdAt": MS},
            "actions": {
                "stateDelta": {"gone": {"__ADK_SENTINEL_REMOVED__": True}, "numbers": [1, -2]},
                "agentState": {
                    "type": TYPED + "MapValue",
                    "fields": {
                        "n": {"type": TYPED + "IntValue", "value": 2},
                        "l": {"type": TYPED + "ListValue", "elements": [{"type": TYPED + "NullValue"}]},
                    },
                },
            },
        },
        {
            "content": parts(
                {"inline_data": {"mime_type": "image/png", "data": b"\x89P\xff"}, "thought_signature": b"\n\xfd"},
                {"text": "t", "video_metadata": {"start_offset": "62.5s"}},
            ),
            "avg_logprobs": -0.5,
            "citation_metadata": {"citations": [{"title": "t"}]},
            "cache_metadata": {"fingerprint": "f", "contents_count": 1, "created_at": SECONDS},
            "actions": {"state_delta": {"gone": None, "numbers": [1, -2]}, "agent_state": {"n": 2, "l": [None]}},
        },
    ),
    "typescript's summary": (
        {"isCompacted": True, "startTime": MS - 1000, "endTime": MS, "compactedContent": "hi"},
        {"actions": {"compaction": SUMMARY}},
    ),
    "typescript's node error": (
        {"is_node_error": True, "error_type": "TypeError", "attempt_count": 2, "custom_metadata": {"k": 1}},
        {
            "custom_metadata": {
                "k": 1,
                "other_sdk": {"is_node_error": True, "error_type": "TypeError", "attempt_count": 2},
            }
        },
    ),
    "vertex in parts": (
        {
            **{"name": NAME + "/events/e", "author": "bot", "invocationId": "i", "timestamp": TEXT, "content": HI},
            "actions": {"transferAgent": "desk", "stateDelta": {"k": 1}},
            "eventMetadata": {
                **{"branch": "b", "longRunningToolIds": ["c"]},
                "customMetadata": {"k": 1, "_compaction": SUMMARY, "_usage_metadata": {"total_token_count": 9}},
            },
        },
        {"invocation_id": "i", "content": HI, "branch": "b", "long_running_tool_ids": {"c"}}
        | {"custom_metadata": {"k": 1}, "usage_metadata": {"total_token_count": 9}}
        | {"actions": {"transfer_to_agent": "desk", "state_delta": {"k": 1}, "compaction": SUMMARY}},
    ),
    "vertex from typescript": (
        {
            **{"name": NAME + "/events/e", "author": "bot", "timestamp": {"seconds": 1735689601, "nanos": 500000000}},
            "eventMetadata": {
                "customMetadata": {
                    "_compaction": {"startTime": MS - 1000, "endTime": MS, "compactedContent": "hi"},
                    "_workflow": {"output": False, "route": "a", "nodeInfo": {"path": "w.n"}, "endOfAgent": True},
                }
            },
        },
        {"output": False, "node_path": "w.n", "actions": {"route": "a", "end_of_agent": True, "compaction": SUMMARY}},
    ),
    "vertex with the whole event": (
        {"name": NAME + "/events/123", "author": "bot", "invocationId": "i", "timestamp": TEXT, "content": HI}
        | {"rawEvent": {"id": "e", "invocationId": "i", "timestamp": 5.5, "content": HI, "output": [1]}},
        {"invocation_id": "i", "content": HI, "output": [1]},
    ),
}
REFUSED = {
    "a key of its own": {"customMetadata": [{"key": "a", "stringValue": "x"}, {"key": "a", "stringValue": "y"}]},
    "as Java wrote it before 0.6": {"actions": {"artifactDelta": {"f": {"text": "x"}}}},
    "route is a fraction": {"route": 1.5},
    "in two spellings": {"invocationId": "a", "invocation_id": "b"},
    "would load blank: it has 'event_data'": {"id": "e", "event_data": {"author": "bot"}},
}


def written(form):
    event = FORMS[form][0]
    return event if event.keys() & {"ID", "name", "time"} else {"id": "e", "author": "bot", "timestamp": MS} | event


def expected(form):
    return Event.model_validate({"id": "e", "author": "bot", "timestamp": SECONDS} | FORMS[form][1])


def session_of(*events, **fields):
    return {"appName": "shop", "userId": "alice", "id": "s1", "events": list(events), **fields}


async def loaded(url, **key):
    async with ColumnSessionService(url) as service:
        return await service.get_session(**KEY | key)


@pytest.mark.parametrize("form", FORMS)
async def test_a_form_is_valid_and_loads_whole(sqlite_url, form):
    file = json.dumps(session_of(written(form)))
    assert (await cli_json("validate", "-", input=file))["findings"] == []
    assert (await cli_json("validate", "-", input=json.dumps(written(form))))["findings"] == []
    await cli_json("import", sqlite_url, "-", input=file)
    assert (await loaded(sqlite_url)).events == [expected(form)]
    assert (await cli_json("import", "--compare", sqlite_url, "-", input=file))["same_sessions"] == 1


def test_reading_changes_no_input_and_leaves_no_field_unloaded():
    for event in [*map(written, FORMS), *(each for each in REAL if "timestamp" in each and each["timestamp"] > 1e11)]:
        before = copy.deepcopy(event)
        assert (list(documents.unknown_fields(documents.to_document(event))), event) == ([], before)


async def test_a_question_from_go_is_listed(sqlite_url):
    await cli_json("import", sqlite_url, "-", input=json.dumps(session_of(written("go's question without a call"))))
    async with ColumnSessionService(sqlite_url) as service:
        [interrupt] = (await list_interrupts(service)).items
    assert (interrupt.message, interrupt.response_schema) == ("ok?", {"type": "object"})


@pytest.mark.parametrize("cause", REFUSED)
async def test_what_python_cannot_hold_is_refused_by_name(sqlite_url, cause):
    result = await cli("import", sqlite_url, "-", input=json.dumps(session_of(written("java"), REFUSED[cause])))
    assert (result.exit_code, "event 2" in result.output, cause in result.output) == (2, True, True), result.output
    assert await loaded(sqlite_url) is None


VERTEX_SESSION = {"name": NAME, "userId": "alice", "sessionState": {"k": 1}, "updateTime": TEXT}
REPLIES = {
    "/output/events": lambda events: {"output": session_of(*events, state={"k": 1})},
    "/output/sessions/0/events": lambda events: {"output": {"sessions": [session_of(*events, state={"k": 1})]}},
    "/sessionEvents": lambda events: VERTEX_SESSION | {"appName": "shop", "sessionEvents": events},
    "/Events": lambda events: {"ID": "s1", "AppName": "shop", "UserID": "alice", "State": {"k": 1}, "Events": events},
    "/events": lambda events: session_of(*events, state={"k": 1, "gone": "__ADK_SENTINEL_REMOVED__"}),
}
FAULTY = {
    "/Content/parts/0/text": {"ID": "e", "Content": parts({"text": 5})},
    "/eventMetadata/longRunningToolIds": {"name": NAME + "/events/e", "eventMetadata": {"longRunningToolIds": "c"}},
    "/rawEvent/nodeInfo/path": {"rawEvent": {"nodeInfo": {"path": 5}}},
    "/content/parts/0/thoughtSignature": {"content": parts({"thoughtSignature": [300]})},
}


@pytest.mark.parametrize("place", REPLIES)
async def test_a_session_is_found_in_each_reply_and_its_faults_where_the_file_has_them(sqlite_url, place):
    await cli_json("import", sqlite_url, "-", input=json.dumps(REPLIES[place]([written("java")]), indent=1))
    session = await loaded(sqlite_url)
    assert (session.events, session.state) == ([expected("java")], {"k": 1})
    found = await cli_json("validate", "-", input=json.dumps(REPLIES[place](list(FAULTY.values())), indent=1), status=1)
    assert (found["sessions"], found["events"]) == (1, len(FAULTY))
    assert [each["pointer"] for each in found["findings"]] == [f"{place}/{n}{at}" for n, at in enumerate(FAULTY)]


@pytest.mark.parametrize(
    "reply",
    [VERTEX_SESSION, VERTEX_SESSION | {"sessionEvents": [], "nextPageToken": "2"}, {"sessions": [session_of()]}],
)
async def test_a_reply_that_lacks_events_is_refused(sqlite_url, reply):
    result = await cli("import", sqlite_url, "-", input=json.dumps(reply))
    assert (result.exit_code, "export --service" in result.output) == (2, True)


async def test_an_import_names_the_fields_that_it_did_not_keep(sqlite_url, caplog):
    event = {"author": "bot", "nodeInfo": {"shard": 1}, "tenant": "t"}
    with caplog.at_level(logging.WARNING):
        await cli_json("import", sqlite_url, "-", input=json.dumps(session_of(event, title="x", state={"temp:a": 1})))
    assert "did not keep them: 'state.temp:a', 'title'." in caplog.text
    assert "only rows and exports have them: 'node_info.shard', 'tenant'." in caplog.text


async def with_rows(url, events):
    key = key_of((await restore(WITH_JSON[kind_of(url)], url))["sessions"][0])
    await sql(url, "DELETE FROM events")
    for number, event in enumerate(events):
        await sql(
            url,
            "INSERT INTO events (id, app_name, user_id, session_id, invocation_id, timestamp, event_data) "
            "VALUES (:id, :app_name, :user_id, :session_id, '', '2025-01-01 00:00:01.5', :data)",
            **key,
            id=str(number),
            data=json.dumps(event),
        )
    return key


async def test_an_upgrade_reads_the_same_forms_and_never_writes_for_such_a_service(url):
    only_in_columns = {"author": "bot", "longRunningToolIds": ["q"], "content": asking()}
    key = await with_rows(url, [*map(written, FORMS), only_in_columns])
    before = await table_names(url)
    with pytest.raises(UpgradeError, match="would misread"):
        await legacy.upgrade(url, live=True, legacy_timezone="UTC")
    assert await table_names(url) == before
    assert (await legacy.upgrade(url, legacy_timezone="UTC")).ok
    wanted = [*map(expected, FORMS), Event.model_validate(only_in_columns | {"timestamp": SECONDS})]
    found = sorted((await loaded(url, **key)).events, key=lambda event: int(event.id))
    assert found == [event.model_copy(update={"id": str(number)}) for number, event in enumerate(wanted)]


async def test_verification_notices_a_field_that_the_reading_has_lost(sqlite_url, monkeypatch):
    await with_rows(sqlite_url, [{"author": "bot", "usageMetadata": {"totalTokenCount": 9}}])
    monkeypatch.setattr(documents, "to_document", lambda event: {"author": event["author"]})
    result = await cli("upgrade", "--legacy-timezone", "UTC", sqlite_url)
    assert (result.exit_code, "loads without usage_metadata" in result.output) == (1, True), result.output


async def test_json_in_the_actions_column_is_named_and_not_offered_for_setting_aside(postgresql_url):
    await restore("1.17.0-postgresql", postgresql_url)
    await sql(postgresql_url, """ALTER TABLE events ALTER actions TYPE jsonb USING '{"stateDelta": {}}'""")
    for command in ["status"], ["upgrade"], ["upgrade", "--set-aside"], ["export", "--set-aside"]:
        result = await cli(*command, postgresql_url, *["-"] * (command[0] == "export"))
        assert (result.exit_code, "holds JSON" in result.output) == (command != ["status"], True), result.output
        assert "set-aside" not in result.output


@pytest.mark.parametrize("indent", [None, 2])
async def test_files_that_windows_saved_and_cat_joined(sqlite_url, indent):
    texts = [json.dumps(session_of(written("java"), id=id), indent=indent) + "\n\n" for id in ("s0", "s1")]
    joined = b"".join(text.replace("\n", "\r\n").encode("utf-8-sig") for text in texts)
    assert (await cli_json("validate", "-", input=joined))["sessions"] == 2
    assert await cli_json("import", sqlite_url, "-", input=joined) == {"sessions": 2, "events": 2}
    assert (await loaded(sqlite_url)).events == [expected("java")]
