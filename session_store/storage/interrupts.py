"""Keeps `store_interrupts`, the index of interrupts, in step with the events, in the transaction that stores them."""

from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import Row, Transaction
from session_store.events.codec import Codec, EventRow
from session_store.events.ids import hash_of
from session_store.events.interrupts import Signals, signals_of
from session_store.events.jsontext import for_text_column
from session_store.storage import tables
from session_store.storage.keys import SessionKey, matching
from session_store.storage.reading import all_events

# The `answered_seq` of an interrupt that has no reply.
OPEN = 0
_c = tables.interrupts.c
_THIS_ONE = matching(_c.app_name, _c.user_id, _c.session_id, _c.id_hash)
_FIND = sa.select(_c.kind, _c.asked_seq, _c.answered_seq).where(_THIS_ONE)
_ANSWER = tables.interrupts.update().where(_THIS_ONE).values(answered_seq=sa.bindparam("seq"))
_END = tables.interrupts.delete().where(_THIS_ONE, _c.answered_seq == OPEN)
_FORGET_ALL = tables.interrupts.delete().where(matching(_c.app_name, _c.user_id, _c.session_id))


class _Change(NamedTuple):
    """As much of an event as the index needs."""

    seq: int
    node_path: str | None
    timestamp: float
    signals: Signals


def find(tx: Transaction, key: SessionKey, interrupt_id: str) -> Row | None:
    return tx.first(_FIND, key.where | {"item": hash_of(interrupt_id)})


def track(tx: Transaction, codec: Codec, key: SessionKey, seq: int, row: EventRow, signals: Signals) -> None:
    """Updates the index for an event that is inserted already."""
    if signals.rewinds_before:
        _rebuild(tx, codec, key, seq)
    else:
        _apply(tx, key, _Change(seq, row.node_path, row.timestamp, signals))


def _apply(tx: Transaction, key: SessionKey, change: _Change) -> None:
    seq, node_path, timestamp, signals = change
    tx.execute_many(_ANSWER, [key.where | {"item": hash_of(reply["id"]), "seq": seq} for reply in signals.replies])
    tx.execute_many(_END, [key.where | {"item": hash_of(id)} for id in signals.ends])
    asked = {"node_path": node_path, "timestamp": timestamp, "asked_seq": seq, "answered_seq": OPEN}
    rows = [
        {**key._asdict(), "id_hash": hash_of(id), "id": for_text_column(id), "kind": kind, **asked}
        for id, kind in signals.asks.items()
    ]
    tx.upsert(tables.interrupts, rows, ("kind", *asked))


def _rebuild(tx: Transaction, codec: Codec, key: SessionKey, last_seq: int) -> None:
    """A rewind hides everything back to the start of an invocation, earlier rewinds included."""
    first_seq: dict[str, int] = {}
    changes = []
    for seq, row in all_events(tx, key):
        first_seq.setdefault(row.invocation_id, seq)
        if seq <= last_seq and (signals := signals_of(codec.to_document(row))):
            changes.append(_Change(seq, row.node_path, row.timestamp, signals))
    visible = []
    hidden_from = last_seq + 1
    for change in reversed(changes):
        if change.seq < hidden_from and (invocation := change.signals.rewinds_before):
            hidden_from = min(change.seq, first_seq.get(for_text_column(invocation), change.seq))
        elif change.seq < hidden_from:
            visible.append(change)
    tx.execute(_FORGET_ALL, key.where)
    for change in reversed(visible):
        _apply(tx, key, change)
