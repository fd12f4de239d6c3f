"""What an event does to a session's interrupts: it asks, answers, ends or rewinds."""

from typing import NamedTuple

from session_store import adk
from session_store.events.documents import Document

INPUT, CONFIRMATION, AUTH, TOOL = KINDS = ("input", "confirmation", "auth", "tool")
# In the `custom_metadata` of the event that dismisses an interrupt.
DISMISSAL_KEY = "session_store_dismissal"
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
    # Ids that an error closes without a reply.
    ends: list[str]
    # Ids on a reply's branch. They may be of tool calls inside which the question was asked, which the reply closes.
    enclosing: list[str]
    # The invocation that a rewind goes back to the start of.
    rewinds_before: str | None
    # Whether ADK is storing it again as part of a saved history.
    restored: bool
    # Whether `ends` are dismissed. They then stay in the index, so that a late reply can be refused.
    dismisses: bool = False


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
    enclosing: list[str] = []
    if event.get("author") == "user":
        replies = function_responses(event)
        if replies and (branch := event.get("branch")):
            # A step is `tool@id of the call` or `node@id of its run`. Runs of nodes are numbered unless given ids.
            ids = (step.rpartition("@")[2] for step in branch.split(".") if "@" in step)
            enclosing = [id for id in ids if not id.isdigit()]
    elif event.get("error_code") is not None:
        ends = [response["id"] for response in function_responses(event)]
    rewinds_before = (event.get("actions") or {}).get("rewind_before_invocation_id")
    if not (asks or replies or ends or rewinds_before):
        return None
    restored = bool((event.get("custom_metadata") or {}).get(adk.RESTORED_EVENT_KEY))
    return Signals(asks, replies, ends, enclosing, rewinds_before, restored, is_dismissal(event))


def is_dismissal(event: Document) -> bool:
    return event.get("author") != "user" and bool((event.get("custom_metadata") or {}).get(DISMISSAL_KEY))


def can_enclose(kind: str, node_path: str | None) -> bool:
    """Whether another question can be asked inside this interrupt. Only a tool call has anything running inside it."""
    return kind == TOOL or node_path is None
