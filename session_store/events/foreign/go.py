"""Go's events."""

from typing import Any

from session_store.events.foreign.spelling import JsonObject, get, own_copy, put, rename, snake

# Before 2.2, `session.Event` is written with the names of its Go fields.
CAPITALISED = frozenset({"ID", "InvocationID", "Author", "Timestamp", "Content", "Actions"})
_REQUEST_INPUT = "adk_request_input"


def respelled(event: JsonObject) -> JsonObject:
    event = _without_zero_values(event)
    for name in "actions", "node_info", "requested_input":
        if isinstance(event.get(name), dict):
            event[name] = _without_zero_values(event[name])
    return event


def _without_zero_values(fields: JsonObject) -> JsonObject:
    """Go writes a field that is not set as "", 0 or false. Only in these two fields can that be a value."""
    return {
        snake(key): value
        for key, value in fields.items()
        if value not in ("", 0, None) or snake(key) in ("output", "payload")
    }


def from_early_server(event: JsonObject) -> JsonObject:
    """The first releases of Go's HTTP server call the time `time`, and write every unset text as ""."""
    event = {key: value for key, value in event.items() if value != ""}
    rename(event, "time", "timestamp")
    return event


def spell_out_question(event: JsonObject) -> None:
    """Python knows a question only as a function call, with its schema under `response_schema`."""
    question = get(event, "requested_input")
    if not isinstance(id := get(question, "interrupt_id"), str):
        return
    content = own_copy(event, "content")
    if not isinstance(parts := content.get("parts") or [], list):
        return
    if not any(_asks(part, id) for part in parts):
        args = {"interruptId": id} | {name: get(question, name) for name in ("message", "payload", "response_schema")}
        parts = [*parts, {"function_call": {"id": id, "name": _REQUEST_INPUT, "args": args}}]
        content.setdefault("role", "model")
    content["parts"] = [_with_pythons_arguments(part) if _asks(part, id) else part for part in parts]
    if not get(event, "long_running_tool_ids"):
        put(event, "long_running_tool_ids", [id])


def _asks(part: Any, id: str) -> bool:
    return bool(get(get(part, "function_call"), "id") == id)


def _with_pythons_arguments(part: JsonObject) -> JsonObject:
    args = own_copy(own_copy(part := dict(part), "function_call"), "args")
    if "responseSchema" in args:
        args.setdefault("response_schema", args.pop("responseSchema"))
    return part
