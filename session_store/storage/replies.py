"""Refuses a reply to an interrupt that is malformed, or that would run its nodes a second time."""

import sqlalchemy as sa

from session_store import adk
from session_store.database.transaction import Row, Transaction
from session_store.errors import AlreadyAnsweredError, InvalidReplyError
from session_store.events.codec import Codec, NewEvent
from session_store.events.documents import Document
from session_store.events.interrupts import CONFIRMATION, INPUT, function_calls, function_responses
from session_store.events.jsontext import canonical
from session_store.storage import interrupts, tables
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import SessionKey
from session_store.storage.reading import ITS_EVENTS, event_at

_events = tables.events.c
_ERROR_SINCE = sa.select(_events.seq).where(
    ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.error_code.is_not(None)
)


class ReplyGuard:
    """For one append. `wait_seconds` is what is left of the quiet period, after which an earlier run counts as over."""

    def __init__(self, tx: Transaction, codec: Codec, key: SessionKey, wait_seconds: float) -> None:
        self._tx = tx
        self._codec = codec
        self._key = key
        self._wait_seconds = wait_seconds

    def check(self, event: NewEvent) -> None:
        for reply in event.signals.replies if event.signals else ():
            interrupt = interrupts.find(self._tx, self._key, reply["id"])
            if interrupt is None or interrupt.kind not in (INPUT, CONFIRMATION):
                continue
            if interrupt.answered_seq != OPEN and self._would_overturn(interrupt, reply):
                raise AlreadyAnsweredError(reply["id"], None)
            if interrupt.answered_seq != OPEN and self._wait_seconds > 0:
                raise AlreadyAnsweredError(reply["id"], self._wait_seconds)
            if fault := self._fault(interrupt, reply):
                raise InvalidReplyError(reply["id"], fault)

    def _event(self, seq: int) -> Document:
        return self._codec.to_document(event_at(self._tx, self._key, seq))

    def _fault(self, interrupt: Row, reply: Document) -> str | None:
        if interrupt.kind == CONFIRMATION:
            return adk.confirmation_reply_fault(reply.get("response"))
        question = self._event(interrupt.asked_seq)
        arguments = next(call for call in function_calls(question) if call["id"] == reply["id"]).get("args") or {}
        asked_by_a_node = "interruptId" in arguments
        if asked_by_a_node or adk.validates_replies_to_a_model(question["node_info"].get("path")):
            return adk.input_reply_fault(reply.get("response"), arguments.get("response_schema"))
        return None

    def _would_overturn(self, interrupt: Row, reply: Document) -> bool:
        """ADK lets the last reply win. A different one is taken only as a correction, after an error."""
        *_, given = (
            each for each in function_responses(self._event(interrupt.answered_seq)) if each["id"] == reply["id"]
        )
        if canonical(given.get("response")) == canonical(reply.get("response")):
            return False
        return self._tx.first(_ERROR_SINCE, self._key.where | {"after": interrupt.answered_seq}) is None
