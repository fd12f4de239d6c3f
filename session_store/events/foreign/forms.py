"""Rewrites the forms that other SDKs write into those that Python's ADK reads.

A value that is no SDK's form is left as it is, so that the schema or ADK finds the fault. The input is not changed.
"""

from collections.abc import Callable
from typing import Any

from session_store.events.foreign import go, jvm, times, vertex
from session_store.events.foreign.spelling import JsonObject, get, key_of, own_copy, put, rename, take

_Convert = Callable[[Any], Any]


def in_python_form(event: JsonObject) -> JsonObject:
    """Keys stay camelCase or snake_case. Raises ValueError, which names a form that Python's ADK cannot hold."""
    if vertex.is_resource(event):
        event = vertex.unwrapped(event)
    elif not go.CAPITALISED.isdisjoint(event):
        event = go.respelled(event)
    elif type(event.get("time")) is int and "timestamp" not in event:
        event = go.from_early_server(event)
    # Only Python writes a fraction of a second, and from Python a list in place of bytes is a fault.
    is_pythons = isinstance(moment := event.get("timestamp"), float) and not moment.is_integer()
    event = dict(_event(event))
    if not is_pythons:
        put(event, "content", _content(event.get("content")))
    go.spell_out_question(event)
    _spell_out_compaction(event)
    return event


def _object(renamed: dict[str, str] | None = None, **converters: _Convert) -> _Convert:
    """A converter for an object, from the new names of some of its fields and the converters of others."""

    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = dict(value)
        for old, new in (renamed or {}).items():
            rename(value, old, new)
        for name, converter in converters.items():
            if (key := key_of(value, name)) in value:
                value[key] = converter(value[key])
        return value

    return convert


def _items(convert: _Convert) -> _Convert:
    return lambda value: list(map(convert, value)) if isinstance(value, list) else value


def _members(convert: _Convert) -> _Convert:
    return lambda value: {key: convert(each) for key, each in value.items()} if isinstance(value, dict) else value


def _without_nulls(value: Any) -> Any:
    return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value


def _artifact_version(version: Any) -> Any:
    if isinstance(version, dict):
        raise ValueError(
            "its artifactDelta holds a file, as Java wrote it before 0.6, where ADK has a version's number. "
            "Save the file with an artifact service, and put its version there"
        )
    return version


def _seconds(moment: Any) -> Any:
    return times.to_seconds(moment) if type(moment) in (int, float) else moment


_blob = _object(data=jvm.as_base64)
_part = _object(
    inline_data=_blob,
    thought_signature=jvm.as_base64,
    function_call=_object(partial_args=_items(jvm.partial_argument)),
    function_response=_object(parts=_items(_object(inline_data=_blob))),
    video_metadata=_object(start_offset=jvm.as_seconds_text, end_offset=jvm.as_seconds_text),
)
_content = _object(parts=_items(_part))
_actions = _object(
    {"end_invocation": "end_of_agent", "transfer_agent": "transfer_to_agent"},
    # Python has no way to delete a key, and sets it to None.
    state_delta=_members(lambda value: None if jvm.is_removed(value) else value),
    artifact_delta=_members(_artifact_version),
    requested_tool_confirmations=_members(_without_nulls),
    agent_state=jvm.untyped,
    compaction=_object(start_timestamp=_seconds, end_timestamp=_seconds, compacted_content=_content),
)
_event = _object(
    {"avg_log_probs": "avg_logprobs"},
    timestamp=times.from_protobuf,
    actions=_actions,
    custom_metadata=jvm.metadata_by_key,
    citation_metadata=_object({"citation_sources": "citations"}),
    cache_metadata=_object(expire_time=_seconds, created_at=_seconds),
)


def _spell_out_compaction(event: JsonObject) -> None:
    """TypeScript has a summary's text and span in fields of the event, and Python in its actions."""
    if get(event, "is_compacted") is not True or get(event.get("actions"), "compaction") is not None:
        return
    match [get(event, name) for name in ("start_time", "end_time", "compacted_content")]:
        case [int() | float() as start, int() | float() as end, str(text)]:
            for name in "is_compacted", "start_time", "end_time", "compacted_content":
                take(event, name)
            span = {"start_timestamp": _seconds(start), "end_timestamp": _seconds(end)}
            summary = {"role": "model", "parts": [{"text": text}]}
            put(own_copy(event, "actions"), "compaction", span | {"compacted_content": summary})
