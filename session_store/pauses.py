"""What an event does to a session's interrupts: asks, answers, ends or rewinds. No I/O."""

from typing import NamedTuple

from session_store.codec import Document, EventRow
from session_store.jsontext import loads

INPUT, CONFIRMATION, AUTH, TOOL = KINDS = ("input", "confirmation", "auth", "tool")
_KIND_BY_FUNCTION = {
    "adk_request_input": INPUT,
    "adk_request_confirmation": CONFIRMATION,
    "adk_request_credential": AUTH,
}


class Signals(NamedTuple):
    # The kind of each interrupt, by id.
    asks: dict[str, str]
    # The ids that the user answers.
    replies: list[str]
    # Closed without a reply of their own: by an error, or by a reply to something that they called.
    ends: list[str]
    rewinds_before: str | None


def parts_of(row: EventRow, kind: str) -> list[Document]:
    """The event's `function_call` or `function_response` parts that have an id."""
    if row.content is None or f'"{kind}"' not in row.content:
        return []
    return [part[kind] for part in loads(row.content).get("parts") or () if (part.get(kind) or {}).get("id")]


def signals_of(row: EventRow) -> Signals | None:
    """None for most events, and found without parsing them."""
    asks = dict.fromkeys(loads(row.long_running_tool_ids), TOOL) if row.long_running_tool_ids else {}
    if row.content and "adk_request_" in row.content:
        for call in parts_of(row, "function_call"):
            if call.get("name") in _KIND_BY_FUNCTION:
                asks[call["id"]] = _KIND_BY_FUNCTION[call["name"]]
    replies: list[str] = []
    ends: list[str] = []
    if row.author == "user":
        replies = [reply["id"] for reply in parts_of(row, "function_response")]
        if replies and row.branch:
            ends = [step.rpartition("@")[2] for step in row.branch.split(".") if "@" in step]
    elif row.error_code is not None:
        ends = [response["id"] for response in parts_of(row, "function_response")]
    rewinds_before = None
    if row.actions and "rewind_before_invocation_id" in row.actions:
        rewinds_before = loads(row.actions).get("rewind_before_invocation_id")
    return Signals(asks, replies, ends, rewinds_before) if asks or replies or ends or rewinds_before else None
