"""What an event does to a session's interrupts: it asks, answers, ends or rewinds."""

from typing import NamedTuple

from session_store.events.documents import Document

INPUT, CONFIRMATION, AUTH, TOOL = KINDS = ("input", "confirmation", "auth", "tool")
_KIND_BY_FUNCTION = {
    "adk_request_input": INPUT,
    "adk_request_confirmation": CONFIRMATION,
    "adk_request_credential": AUTH,
}


class Signals(NamedTuple):
    # The kind of each interrupt that the event opens, by id.
    asks: dict[str, str]
    # The user's function responses.
    replies: list[Document]
    # Ids that are closed without a reply of their own: by an error, or by a reply to a call made inside them.
    ends: list[str]
    # The invocation that a rewind goes back to the start of.
    rewinds_before: str | None


def function_calls(event: Document) -> list[Document]:
    """Only those that have an id."""
    return _parts(event, "function_call")


def function_responses(event: Document) -> list[Document]:
    """Only those that have an id."""
    return _parts(event, "function_response")


def _parts(event: Document, field: str) -> list[Document]:
    content = event.get("content")
    parts = content.get("parts") if isinstance(content, dict) else None
    return [part[field] for part in parts or () if isinstance(part, dict) and (part.get(field) or {}).get("id")]


def signals_of(event: Document) -> Signals | None:
    """None for an event that has nothing to do with interrupts, as most have not."""
    asks = dict.fromkeys(event.get("long_running_tool_ids") or (), TOOL)
    for call in function_calls(event):
        if call.get("name") in _KIND_BY_FUNCTION:
            asks[call["id"]] = _KIND_BY_FUNCTION[call["name"]]
    replies: list[Document] = []
    ends: list[str] = []
    if event.get("author") == "user":
        replies = function_responses(event)
        if replies and (branch := event.get("branch")):
            # A call made inside a tool runs on the branch `parent.tool@id of the outer call`.
            ends = [step.rpartition("@")[2] for step in branch.split(".") if "@" in step]
    elif event.get("error_code") is not None:
        ends = [response["id"] for response in function_responses(event)]
    rewinds_before = (event.get("actions") or {}).get("rewind_before_invocation_id")
    return Signals(asks, replies, ends, rewinds_before) if asks or replies or ends or rewinds_before else None
