"""What an event does to a session's interrupts: it asks, answers, ends or rewinds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from google.adk.events.event import Event

from session_store import adk
from session_store.events.documents import Document

INPUT, CONFIRMATION, AUTH, TOOL = KINDS = ("input", "confirmation", "auth", "tool")
# In the `custom_metadata` of the event that dismisses an interrupt.
DISMISSAL_KEY = "session_store_dismissal"
# In that of a reply or a dismissal: who has sent it, and why. Only the store sets them.
SENDER_KEY = "session_store_sender"
CLAIMED_SENDER_KEY = "session_store_claimed_sender"
# In a reply's part, the id of the event that asked. In the stored event's `custom_metadata`, those ids by interrupt.
QUESTION_KEY = "session_store_question"
# The sender of the answer that a deadline gives.
DEADLINE = "deadline"
_KIND_BY_FUNCTION = {
    "adk_request_input": INPUT,
    "adk_request_confirmation": CONFIRMATION,
    "adk_request_credential": AUTH,
}


class Sender(NamedTuple):
    name: str | None = None
    reason: str | None = None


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
    answered_by: str | None = None
    # For each reply that says so, the id of the event with the question that its sender saw.
    questions_seen: Mapping[str, Any] = {}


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
    about_replies = is_dismissal(event), sender_of(event).name, _own_metadata(event, QUESTION_KEY)
    return Signals(asks, replies, ends, enclosing, rewinds_before, restored, *about_replies)


def _own_metadata(event: Document, key: str) -> Document:
    value = (event.get("custom_metadata") or {}).get(key)
    return value if isinstance(value, dict) else {}


def sender_of(event: Document) -> Sender:
    given = _own_metadata(event, SENDER_KEY)
    return Sender._make(text if isinstance(text := given.get(field), str) else None for field in Sender._fields)


def questions_seen_in(parts: list[Any]) -> dict[str, Any]:
    """From the parts of a message, before it is stored."""
    marked = (part for part in parts if part.function_response and QUESTION_KEY in (part.part_metadata or ()))
    return {part.function_response.id: part.part_metadata[QUESTION_KEY] for part in marked}


def stamp_reply(event: Event, sender: Sender | None) -> None:
    """Records who sends a user's reply, and which questions they saw. Any other event stays as it is."""
    if not (event.content and event.content.parts and event.get_function_responses()):
        return
    metadata = dict(event.custom_metadata or ())
    if metadata.get(adk.RESTORED_EVENT_KEY):
        return
    if seen := questions_seen_in(event.content.parts):
        metadata[QUESTION_KEY] = seen
        # Vertex AI's models refuse a part with metadata. The caller may send its message again, so that keeps it.
        event.content = event.content.model_copy(update={"parts": list(map(_unmarked, event.content.parts))})
    own = sender and sender._asdict()
    if metadata.get(SENDER_KEY, own) != own:  # A client can set `custom_metadata`.
        metadata[CLAIMED_SENDER_KEY] = metadata.pop(SENDER_KEY)
    if own:
        metadata[SENDER_KEY] = own
    if metadata:
        event.custom_metadata = metadata


def _unmarked(part: Any) -> Any:
    others = {name: value for name, value in (part.part_metadata or {}).items() if name != QUESTION_KEY}
    return part.model_copy(update={"part_metadata": others or None})


def call_in(question: Document, interrupt_id: str) -> Document:
    """Empty for a long-running id that has no call in its event."""
    return next((call for call in function_calls(question) if call["id"] == interrupt_id), {})


def response_in(answer: Document, interrupt_id: str) -> Document:
    """ADK lets the last one win."""
    return next((each for each in reversed(function_responses(answer)) if each["id"] == interrupt_id), {})


def is_dismissal(event: Document) -> bool:
    return event.get("author") != "user" and bool((event.get("custom_metadata") or {}).get(DISMISSAL_KEY))


def can_enclose(kind: str, node_path: str | None) -> bool:
    """Whether another question can be asked inside this interrupt. Only a tool call has anything running inside it."""
    return kind == TOOL or node_path is None
