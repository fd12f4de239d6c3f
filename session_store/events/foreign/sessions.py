"""Finds sessions in what a server has answered, and their fields in any SDK's spelling."""

from collections.abc import Iterator
from typing import Any

from session_store.events.foreign.spelling import JsonObject, folded

# A field's name, by each of its folded keys. The second of a line is Vertex AI's.
_NAMES = {
    **dict.fromkeys(["state", "sessionstate"], "state"),
    **dict.fromkeys(["events", "sessionevents"], "events"),
    **dict.fromkeys(["lastupdatetime", "updatetime"], "lastUpdateTime"),
    "createtime": "createTime",
    "appname": "appName",
    "userid": "userId",
    "id": "id",
}
FIELD_NAMES = frozenset(_NAMES.values())


def holds_events(key: str) -> bool:
    return _NAMES.get(folded(key)) == "events"


def fields_of(session: JsonObject) -> JsonObject:
    """The fields that are set, in camelCase. Unknown ones keep their keys."""
    fields = {_NAMES.get(folded(key), key): value for key, value in session.items() if value is not None}
    if is_vertex_resource(session):
        # ADK takes the engine's number as the name of the app.
        *_, engine, _, id = fields.pop("name").split("/")
        fields = {"appName": engine, "id": id} | fields
    return fields


def is_vertex_resource(session: JsonObject) -> bool:
    name = session.get("name")
    return isinstance(name, str) and name.split("/")[-4::2] == ["reasoningEngines", "sessions"]


def is_session(value: Any) -> bool:
    return isinstance(value, dict) and ("appname" in map(folded, value) or is_vertex_resource(value))


def wrapped_sessions(value: Any) -> Iterator[tuple[tuple[str | int, ...], JsonObject]]:
    """Each session inside a reply, with the way to it. Agent Engine has `output`, and a listing has `sessions`."""
    if not isinstance(value, dict):
        return
    keys: tuple[str | int, ...] = ()
    if value.keys() == {"output"} and isinstance(value["output"], dict):
        keys, value = ("output",), value["output"]
        if is_session(value) and "userId" in fields_of(value):
            yield keys, value
    if value.keys() <= {"sessions", "nextPageToken"} and isinstance(listed := value.get("sessions"), list):
        for place, session in enumerate(listed):
            yield (*keys, "sessions", place), session
