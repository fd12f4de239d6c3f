"""Reads interrupts: the questions that runs have asked a human, and their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from google.genai import types

from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, EventRow
from session_store.events.documents import Document
from session_store.events.ids import check_id, hash_of
from session_store.events.interrupts import (
    AUTH,
    CONFIRMATION,
    DEADLINE,
    INPUT,
    QUESTION_KEY,
    Sender,
    call_in,
    function_calls,
    is_dismissal,
    response_in,
    sender_of,
)
from session_store.operations import paging
from session_store.operations.approvals.outcomes import REWOUND, Answer, outcomes_of
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts import announcements
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching
from session_store.storage.sessions.reading import events_by_seq
from session_store.telemetry.tracing import traced

ANSWERED, DISMISSED = "answered", "dismissed"
_c = tables.interrupts.c
# The columns that `interrupts_of` needs.
ENTRIES = sa.select(*tables.interrupts.primary_key, _c.timestamp, _c.asked_seq, _c.answered_seq, _c.kind)
_THIS_ENTRY = ENTRIES.where(matching(*tables.interrupts.primary_key))


@dataclass(frozen=True)
class Interrupt:
    """A run's question to a human.

    Attributes:
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        id: The id of the function call that asks.
        kind: "input", "confirmation", "auth" or "tool".
        name: The name of that function.
        invocation_id: The invocation that waits.
        node_path: The node that asks, if one does.
        timestamp: When it asked, in seconds since the epoch.
        message: The text for the human.
        payload: The request's payload for "input", and the call's arguments otherwise.
        response_schema: The JSON Schema of the reply, for "input".
        status: "open", "answered" or "dismissed".
        answer: The reply's `response` as it was sent, or a dismissal's `{"error": reason}`. The reply to "auth"
            holds a credential, and is left out.
        answer_time: When it was answered or dismissed, in seconds since the epoch.
        answered_by: Who answered or dismissed it, if the caller said so. "deadline" for a deadline's answer.
        reason: Why it was dismissed, or answered by a deadline.
        outcome: What came of the answer: "rewound", or the status of its run, such as "finished" or "failed". None
            for a dismissal, and under a plain `Runner`, which records no runs.
        run: That run's number, as `retry` takes it.
        deadline: When an open one gets its deadline's answer, in seconds since the epoch.
        error: Why `on_interrupt` has not yet succeeded for an open one, or its deadline's answer was not stored.
        event_id: The event that asks. It tells apart the questions that a loop asks under one `id`.
    """

    app_name: str
    user_id: str
    session_id: str
    id: str
    kind: str
    name: str | None
    invocation_id: str
    node_path: str | None
    timestamp: float
    message: str | None
    payload: Any
    response_schema: Any
    status: str = "open"
    answer: Any = None
    answer_time: float | None = None
    answered_by: str | None = None
    reason: str | None = None
    outcome: str | None = None
    run: int | None = None
    deadline: float | None = None
    error: str | None = None
    event_id: str | None = None

    def reply(self, response: Any) -> types.Content:
        """Builds the message that answers this very question, and no later one under its id. This sends nothing.

        Args:
            response: The answer. A confirmation takes True or False.

        Returns:
            The `new_message` for `Runner.run_async`.
        """
        if not isinstance(response, dict):
            response = {"confirmed" if self.kind == CONFIRMATION or self._confirms_a_node else "result": response}
        answer = types.FunctionResponse(id=self.id, name=self.name, response=response)
        seen = None if self.event_id is None else {QUESTION_KEY: self.event_id}
        return types.Content(role="user", parts=[types.Part(function_response=answer, part_metadata=seen)])

    @property
    def _confirms_a_node(self) -> bool:
        return self.id.startswith("wf_tool_confirmation:")


def checked_sender(answered_by: str | None) -> Sender | None:
    if answered_by is None:
        return None
    check_id("answered_by", answered_by)
    if answered_by in ("", DEADLINE):
        raise InvalidInputError(f"answered_by must name a person or a system. It cannot be empty, or {DEADLINE!r}.")
    return Sender(answered_by)


@traced("get_interrupt")
async def get_interrupt(
    service: ColumnSessionService, *, app_name: str, user_id: str, session_id: str, interrupt_id: str
) -> Interrupt | None:
    """Reads one interrupt, whether it is open, answered or dismissed.

    Args:
        service: The store.
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        interrupt_id: The interrupt's id. If a loop has used it for several questions, the last one is returned.

    Returns:
        The interrupt. None if there is none, or if a rewind or an aborted run has removed it.

    Raises:
        InvalidInputError: An id cannot be used.
    """
    key = SessionKey(app_name, user_id, session_id)
    paging.check_ids(**key._asdict())
    store = await store_of(service)
    return await store.browse(lambda tx: read_interrupt(tx, store.codec, key, interrupt_id), key)


def read_interrupt(tx: Transaction, codec: Codec, key: SessionKey, interrupt_id: str) -> Interrupt | None:
    rows = tx.rows(_THIS_ENTRY, key.where | {"item": hash_of(interrupt_id)})
    return next(iter(interrupts_of(tx, codec, rows)), None)


def interrupts_of(tx: Transaction, codec: Codec, rows: Sequence[Row]) -> list[Interrupt]:
    """From rows of `store_interrupts` or `store_decisions`. It leaves out those that their events do not bear out.

    Release 0.2.0 leaves such decisions behind when it deletes a session.
    """
    places = [(SessionKey.of(row), seq) for row in rows for seq in (row.asked_seq, row.answered_seq) if seq != OPEN]
    events = events_by_seq(tx, codec, places)
    waiting, answered = {}, {}
    for place, row in enumerate(rows):
        key = SessionKey.of(row)
        question, answer = events.get((key, row.asked_seq)), events.get((key, row.answered_seq))
        if question is None or (interrupt := _asked(codec, row, question)) is None:
            continue
        if row.answered_seq == OPEN:
            waiting[place] = interrupt
        elif answer and response_in(document := codec.to_document(answer), interrupt.id):
            answered[place] = _with_answer(interrupt, document), Answer(key, row, answer.invocation_id)
    announced = announcements.of_interrupts(tx, codec, [(SessionKey.of(each), each.id) for each in waiting.values()])
    found = {
        place: replace(each, deadline=own.deadline, error=own.error) if own else each
        for (place, each), own in zip(waiting.items(), announced, strict=True)
    }
    outcomes = outcomes_of(tx, [answer for _, answer in answered.values()])
    for (place, (each, _)), (outcome, run) in zip(answered.items(), outcomes, strict=True):
        is_shown = each.status == ANSWERED or outcome == REWOUND
        found[place] = replace(each, outcome=outcome, run=run) if is_shown else each
    return [found[place] for place in sorted(found)]


def _with_answer(interrupt: Interrupt, event: Document) -> Interrupt:
    status = DISMISSED if is_dismissal(event) else ANSWERED
    is_a_credential = interrupt.kind == AUTH and status == ANSWERED
    answered_by, reason = sender_of(event)
    return replace(
        interrupt,
        status=status,
        answer=None if is_a_credential else response_in(event, interrupt.id).get("response"),
        answer_time=event["timestamp"],
        answered_by=answered_by,
        reason=event.get("error_message") if status == DISMISSED else reason,
    )


def _asked(codec: Codec, row: Row, question: EventRow) -> Interrupt | None:
    document, kind = codec.to_document(question), row.kind
    ids = [*(call["id"] for call in function_calls(document)), *(document.get("long_running_tool_ids") or ())]
    id = next((id for id in ids if hash_of(id) == row.id_hash), None)
    if id is None:
        return None
    call = call_in(document, id)
    arguments = call.get("args") or {}
    message, payload = arguments.get("message"), arguments
    if kind == INPUT:
        payload = arguments.get("payload")
    elif kind == CONFIRMATION and isinstance(confirmation := arguments.get("toolConfirmation"), dict):
        message = confirmation.get("hint")
    return Interrupt(
        app_name=row.app_name,
        user_id=row.user_id,
        session_id=row.session_id,
        id=id,
        kind=kind,
        name=call.get("name"),
        invocation_id=question.invocation_id,
        node_path=question.node_path,
        timestamp=row.timestamp,
        message=message if isinstance(message, str) else None,
        payload=payload,
        response_schema=arguments.get("response_schema") if kind == INPUT else None,
        event_id=question.id,
    )
