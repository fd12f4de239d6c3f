"""Turns the arguments of a runner's call into the request that is stored."""

from typing import Any

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.genai import types

from session_store.events.documents import Document
from session_store.events.flatten import DEFAULT_MAX_EVENT_BYTES, flatten
from session_store.events.ids import check_id
from session_store.events.interrupts import function_responses, questions_seen_in
from session_store.events.jsontext import dumps
from session_store.runs.options import RunOptions
from session_store.runs.recovery import values
from session_store.runs.recovery.records import LineKind
from session_store.storage.owners import SessionKey
from session_store.storage.runs.run_rows import Kind, new_holder
from session_store.storage.runs.turns import RunRequest
from session_store.storage.store import Store
from session_store.telemetry import tracing

_BASE64_GROWTH = 4 / 3


def request_for(
    store: Store,
    options: RunOptions,
    key: SessionKey,
    kind: Kind,
    arguments: dict[str, Any] | None = None,
    request_id: str | None = None,
    encoded: dict[str, Any] | None = None,
) -> RunRequest:
    """`encoded` has arguments from an earlier journal."""
    may_wait = options.when_busy == "wait"
    request = RunRequest(key, new_holder(), kind, options.lease_seconds, options.max_waiting_runs, may_wait)
    if arguments is None:
        return request
    message, delta, invocation = map(arguments.get, ("new_message", "state_delta", "invocation_id"))
    if message and not message.role:
        message.role = "user"  # As ADK does, which would make a repeat of the same object differ.
    if invocation and kind is Kind.STARTED:
        check_id("invocation_id", invocation)
    if request_id is not None:
        check_id("request_id", request_id)
        request = request._replace(request_id=request_id, digest=values.digest([message, delta or None, invocation])[0])
    given = {name: value for name, value in arguments.items() if value is not None}
    journal, codec = _first_lines(given, encoded or {}, keep_secrets=options.keep_secrets), store.codec
    if kind is Kind.STARTED:  # No caller would hear of it later.
        codec.encode_event(Event(author="user", content=message, actions=EventActions(state_delta=delta or {})))
    elif len(journal) > max(codec.limits.max_event_bytes, DEFAULT_MAX_EVENT_BYTES) * _BASE64_GROWTH:
        raise codec.limits.too_large()  # Below that, a plugin may yet move a large file out of the message.
    return request._replace(
        journal=None if kind is Kind.LIVE else journal,
        resumes=None if message or delta else invocation,
        replies=_replies_in(store, message),
        questions_seen=questions_seen_in((message and message.parts) or []),
    )


def _replies_in(store: Store, message: types.Content | None) -> list[Document]:
    parts = [part for part in (message and message.parts) or () if part.function_response]
    content = {"parts": flatten(parts, store.codec.limits)} if parts and store.guards_replies else None
    return function_responses({"content": content})


def _first_lines(arguments: dict[str, Any], encoded: dict[str, Any], *, keep_secrets: bool) -> str:
    """The beginning of a journal, from what `run_async` is given besides the session's key.

    The `encoded` arguments go first, because their parts refer to each other by number.
    """
    request = encoded | values.Encoder(keep_secrets=keep_secrets).whole(arguments)
    return dumps([LineKind.REQUEST.value, request, tracing.current_trace()]) + "\n"
