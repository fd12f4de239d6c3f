"""Tells apart the questions that were asked under one interrupt's id, as in a loop."""

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec
from session_store.events.ids import hash_of, is_storable_id
from session_store.events.interrupts import call_in
from session_store.events.jsontext import canonical, loads
from session_store.storage import tables
from session_store.storage.interrupts import decisions
from session_store.storage.interrupts.history import Entry
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.reading import ITS_EVENTS, event_at

_events = tables.events.c
_SEQ_OF = sa.select(_events.seq).where(ITS_EVENTS, _events.id == sa.bindparam("item"))
_ASKING = (
    sa.select(_events.seq, _events.long_running_tool_ids)
    .where(ITS_EVENTS, _events.seq <= sa.bindparam("item"), _events.long_running_tool_ids.is_not(None))
    .order_by(_events.seq)
)


def seq_of(tx: Transaction, key: SessionKey, event_id: object) -> int | None:
    row = tx.first(_SEQ_OF, key.where | {"item": event_id}) if is_storable_id(event_id) else None
    return row and row.seq


def asked_at(tx: Transaction, key: SessionKey, interrupt_id: str, up_to_seq: int) -> list[int]:
    """The events that have asked under this id, in order."""
    rows = tx.rows(_ASKING, key.where | {"item": up_to_seq})
    return [row.seq for row in rows if interrupt_id in loads(row.long_running_tool_ids)]


def was_answered_since(tx: Transaction, key: SessionKey, interrupt_id: str, seq: int, now: Entry) -> bool:
    """Whether an earlier question than that of `now` has had an answer after this event."""
    following = decisions.next_after(tx, key, hash_of(interrupt_id), seq)
    return following is not None and following[0] < now.asked_seq


def is_same(tx: Transaction, codec: Codec, key: SessionKey, interrupt_id: str, seq: int, now: Entry) -> bool:
    """Whether the event at `seq` asked what `now` asks. ADK repeats an open question when a run resumes beside it."""
    if seq == now.asked_seq:
        return True
    if seq > now.asked_seq or was_answered_since(tx, key, interrupt_id, seq, now):
        return False
    calls = (call_in(codec.to_document(event_at(tx, codec, key, each)), interrupt_id) for each in (seq, now.asked_seq))
    return len(set(map(canonical, calls))) == 1
