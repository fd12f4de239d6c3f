"""Keeps `store_interrupts` in step with the events, inside the transaction that stores them."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store import adk, pauses, tables
from session_store.codec import Document, EventRow
from session_store.errors import AlreadyAnsweredError, InvalidReplyError
from session_store.jsontext import canonical, for_text_column
from session_store.storage.reading import ITS_EVENTS, all_events, event_page
from session_store.storage.records import SessionKey, hash_of
from session_store.storage.transaction import Transaction, matching

OPEN = 0
_c = tables.interrupts.c
_OF_SESSION = matching(_c.app_name, _c.user_id, _c.session_id)
_THIS_ONE = matching(_c.app_name, _c.user_id, _c.session_id, _c.id_hash)
_FIND = sa.select(_c.kind, _c.asked_seq, _c.answered_seq).where(_THIS_ONE)
_ANSWER = tables.interrupts.update().where(_THIS_ONE).values(answered_seq=sa.bindparam("seq"))
_END = tables.interrupts.delete().where(_THIS_ONE, _c.answered_seq == OPEN)
_events = tables.events.c
_ERROR_SINCE = sa.select(_events.seq).where(
    ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.error_code.is_not(None)
)
_FORGET_ALL = tables.interrupts.delete().where(_OF_SESSION)


def track(tx: Transaction, key: SessionKey, events: Sequence[tuple[int, EventRow]]) -> None:
    """Call it after the events are inserted."""
    for seq, row in events:
        signals = pauses.signals_of(row)
        if signals and signals.rewinds_before:
            _replay_what_survives(tx, key, seq)
        elif signals:
            _apply(tx, key, seq, row, signals)


def _apply(tx: Transaction, key: SessionKey, seq: int, row: EventRow, signals: pauses.Signals) -> None:
    tx.execute_many(_ANSWER, [key.where | {"item": hash_of(id), "seq": seq} for id in signals.replies])
    tx.execute_many(_END, [key.where | {"item": hash_of(id)} for id in signals.ends])
    asked = {"node_path": row.node_path, "timestamp": row.timestamp, "asked_seq": seq, "answered_seq": OPEN}
    rows = [
        {**key._asdict(), "id_hash": hash_of(id), "id": for_text_column(id), "kind": kind, **asked}
        for id, kind in signals.asks.items()
    ]
    tx.upsert(tables.interrupts, rows, ("kind", *asked))


def _replay_what_survives(tx: Transaction, key: SessionKey, last_seq: int) -> None:
    """A rewind hides everything back to the start of an invocation, earlier rewinds included."""
    first_seq: dict[str, int] = {}
    signalling = []
    for seq, row in all_events(tx, key):
        first_seq.setdefault(row.invocation_id, seq)
        if seq <= last_seq and (signals := pauses.signals_of(row)):
            signalling.append((seq, row._replace(content=None, output=None, actions=None), signals))
    surviving = []
    hidden_from = last_seq + 1
    for seq, row, signals in reversed(signalling):
        if seq < hidden_from and signals.rewinds_before:
            hidden_from = min(seq, first_seq.get(for_text_column(signals.rewinds_before), seq))
        elif seq < hidden_from:
            surviving.append((seq, row, signals))
    tx.execute(_FORGET_ALL, key.where)
    for each in reversed(surviving):
        _apply(tx, key, *each)


def check_replies(tx: Transaction, key: SessionKey, row: EventRow, wait_seconds: float) -> None:
    """`wait_seconds` is what is left of the quiet period, after which an earlier attempt counts as over."""
    for reply in pauses.parts_of(row, "function_response") if row.author == "user" else ():
        id = reply["id"]
        kind, asked_seq, answered_seq = tx.first(_FIND, key.where | {"item": hash_of(id)}) or (None, 0, OPEN)
        if kind not in (pauses.INPUT, pauses.CONFIRMATION):
            continue
        if answered_seq != OPEN and _would_overturn(tx, key, answered_seq, reply):
            raise AlreadyAnsweredError(id, None)
        if answered_seq != OPEN and wait_seconds > 0:
            raise AlreadyAnsweredError(id, wait_seconds)
        [(_, question)] = event_page(tx, key, asked_seq - 1, 1)
        call: Any = next(call for call in pauses.parts_of(question, "function_call") if call["id"] == id)
        arguments = call.get("args") or {}
        if kind == pauses.INPUT:
            checked = "interruptId" in arguments or adk.checks_a_models_question(question.node_path)
            fault = adk.input_reply_fault(reply.get("response"), checked and arguments.get("response_schema"))
        else:
            fault = adk.confirmation_reply_fault(reply.get("response"))
        if fault:
            raise InvalidReplyError(id, fault)


def _would_overturn(tx: Transaction, key: SessionKey, answered_seq: int, reply: Document) -> bool:
    """ADK lets the last reply win. Another answer is taken only as a correction, after the first led to an error."""
    [(_, answer)] = event_page(tx, key, answered_seq - 1, 1)
    given = [each for each in pauses.parts_of(answer, "function_response") if each["id"] == reply["id"]][-1]
    if canonical(given.get("response")) == canonical(reply.get("response")):
        return False
    return tx.first(_ERROR_SINCE, key.where | {"after": answered_seq}) is None
