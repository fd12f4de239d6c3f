"""Events that the schema must accept, and events that it must refuse."""

import json
from pathlib import Path

from session_store.compat.check_schema.report import SAMPLES

EVENTS = Path(__file__).parent / "events"


def read(pattern):
    paths = sorted([*SAMPLES.glob(pattern), *EVENTS.glob(pattern)])
    assert paths, pattern
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def auth(scheme):
    return {"actions": {"requestedAuthConfigs": {"c": {"authScheme": scheme}}}}


REAL = read("py-*.jsonl") + read("ts-*.jsonl")
# Go's and Java's shapes, and what a later release might send. No SDK wrote these.
CONSTRUCTED = [
    {},
    {"timestamp": "2026-08-01T09:30:00.123456789+07:00", "routes": ["a"], "content": None},
    {"timestamp": "2026-08-01T09:30:00Z", "actions": {"stateDelta": None, "artifactDelta": None}},
    {"requestedInput": {"interruptId": "q", "message": "ok?", "responseSchema": {}, "payload": [1]}},
    {"customMetadata": [{"key": "k", "stringValue": "v"}], "actions": {"deletedArtifactIds": ["a"]}},
    {"route": 1.5},
    {"route": [True, 1.5, "a"]},
    {"liveSessionResumptionUpdate": {"lastConsumedClientMessageIndex": "12"}},
    {
        "finishReason": "INVENTED_TOMORROW",
        "new": 1,
        "actions": {"new": 1},
        "content": {"parts": [{"new": 1}]},
    },
    {"invocation_id": "i", "nodeInfo": {"output_for": ["a"], "messageAsOutput": True}},
    {"groundingMetadata": {"groundingSupports": [{"confidenceScores": [0.5, None]}]}},
    {"usageMetadata": {"totalTokenCount": 7.0}},
    auth({"type": "ourOwn", "scopes": "read write"}),
]
MALFORMED = [(case["event"], case["pointer"]) for case in read("invalid.jsonl")] + [
    (None, ""),
    ({"timestamp": True}, "/timestamp"),
    ({"timestamp": "2026-13-01T09:30:00Z"}, "/timestamp"),
    ({"timestamp": "2026-08-01T09:30:00"}, "/timestamp"),
    ({"content": {"parts": [None]}}, "/content/parts/0"),
    ({"content": {"parts": [{"inline_data": {"data": "no!"}}]}}, "/content/parts/0/inline_data/data"),
    ({"actions": {"artifactDelta": {"a/b~": 1.5}}}, "/actions/artifactDelta/a~1b~0"),
    ({"actions": {"route": 1.5}}, "/actions/route"),
    ({"routes": "a"}, "/routes"),
    ({"requested_input": {"interruptId": 1}}, "/requested_input/interruptId"),
    (auth({"type": "oauth2", "flows": []}), "/actions/requestedAuthConfigs/c/authScheme/flows"),
    (auth({"type_": "apiKey", "in_": 1}), "/actions/requestedAuthConfigs/c/authScheme/in_"),
]
