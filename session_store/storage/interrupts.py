"""Keeps `store_interrupts`, the index of interrupts, in step with the events, in the transaction that stores them."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import Row, Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.events.ids import hash_of
from session_store.events.interrupts import can_enclose, signals_of
from session_store.storage import tables
from session_store.storage.keys import SessionKey, matching
from session_store.storage.reading import all_events
from session_store.storage.records import Revision
from session_store.storage.replay import OPEN as OPEN
from session_store.storage.replay import Entry, Replay, Snapshot, asked_by, differing, entry_in, with_entry

_c = tables.interrupts.c
_THIS_ONE = matching(_c.app_name, _c.user_id, _c.session_id, _c.id_hash)
_FIND = sa.select(_c.kind, _c.node_path, _c.asked_seq, _c.answered_seq).where(_THIS_ONE)
_ANSWER = tables.interrupts.update().where(_THIS_ONE).values(answered_seq=sa.bindparam("seq"))
_DISMISS = _ANSWER.where(_c.answered_seq == OPEN)
_FORGET = tables.interrupts.delete().where(_THIS_ONE)
_END = _FORGET.where(_c.answered_seq == OPEN)
_ENTRIES = sa.select(_c.id_hash, *(_c[name] for name in Entry._fields)).where(
    matching(_c.app_name, _c.user_id, _c.session_id)
)
_FORGET_ALL = tables.interrupts.delete().where(matching(_c.app_name, _c.user_id, _c.session_id))

NumberedEvents = Sequence[tuple[int, NewEvent]]
ReplyCheck = Callable[[NewEvent], None]


class Replayed(NamedTuple):
    """A replay of a session's events up to a revision."""

    replay: Replay
    revision: Revision


# What a caller keeps from one batch of a session to the next, so that its earlier events are not read again.
# Losing it costs only time: the index is complete at each commit.
Replays = dict[SessionKey, Replayed]


def find(tx: Transaction, key: SessionKey, interrupt_id: str) -> Row | None:
    return tx.first(_FIND, key.where | {"item": hash_of(interrupt_id)})


def track(tx: Transaction, key: SessionKey, events: NumberedEvents, check_reply: ReplyCheck | None) -> None:
    """Updates the index for events that are inserted already, and of which none is a rewind."""
    for seq, event in events:
        if signals := event.signals:
            if check_reply:
                check_reply(event)
            answers = [key.where | {"item": hash_of(reply["id"]), "seq": seq} for reply in signals.replies]
            tx.execute_many(_ANSWER, answers)
            if signals.dismisses:
                tx.execute_many(_DISMISS, [key.where | {"item": hash_of(id), "seq": seq} for id in signals.ends])
            else:
                tx.execute_many(_END, [key.where | {"item": hash_of(id)} for id in signals.ends])
            for id in signals.enclosing:
                if (outer := find(tx, key, id)) and can_enclose(outer.kind, outer.node_path):
                    tx.execute(_END, key.where | {"item": hash_of(id)})
            _write(tx, key, asked_by(seq, event.row, signals))


def track_new_sessions(tx: Transaction, sessions: Mapping[SessionKey, NumberedEvents]) -> None:
    """As `track`, for the first events of many sessions, in one statement."""
    rows = []
    for key, events in sessions.items():
        replay = Replay()
        for seq, event in events:
            if event.signals:
                replay.add(seq, event.row, event.signals)
        rows += _rows(key, {id_hash: entry_in(replay.now, id_hash) for id_hash in differing({}, replay.now)})
    tx.upsert(tables.interrupts, rows, Entry._fields)


def track_with_rewinds(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    events: NumberedEvents,
    check_reply: ReplyCheck | None,
    reached: Revision,
    earlier: Replayed | None,
) -> Replayed:
    """As `track`, for any events. `reached` is the session's revision after them."""
    first_seq, _ = events[0]
    indexed: Snapshot = {}
    caught_up = _catch_up(tx, codec, key, earlier, first_seq) if earlier else None
    # The revisions differ if the earlier batch was rolled back, or the session was replaced since.
    if caught_up and caught_up.revision.after(codec, (event.row for _, event in events)) == reached:
        replay = caught_up.replay
        indexed = replay.now
    else:
        replay = _catch_up(tx, codec, key, Replayed(Replay(), Revision(0, 0)), first_seq).replay
        tx.execute(_FORGET_ALL, key.where)
    for seq, event in events:
        if check_reply and event.signals and event.signals.replies:
            answered = [hash_of(reply["id"]) for reply in event.signals.replies]
            indexed = _bring_up_to_date(tx, key, indexed, replay.now, answered)
            check_reply(event)
        replay.add(seq, event.row, event.signals)
    _write(tx, key, {id_hash: entry_in(replay.now, id_hash) for id_hash in differing(indexed, replay.now)})
    return Replayed(replay, reached)


def rebuild(tx: Transaction, codec: Codec, key: SessionKey, last_seq: int) -> bool:
    """Makes the index of a locked session agree with its events. Returns whether it had to change."""
    wanted = _catch_up(tx, codec, key, Replayed(Replay(), Revision(0, 0)), last_seq + 1).replay.now
    indexed: Snapshot = {}
    for row in tx.rows(_ENTRIES, key.where):
        indexed = with_entry(indexed, row.id_hash, Entry._make(getattr(row, name) for name in Entry._fields))
    changes = {id_hash: entry_in(wanted, id_hash) for id_hash in differing(indexed, wanted)}
    _write(tx, key, changes)
    return bool(changes)


def _catch_up(tx: Transaction, codec: Codec, key: SessionKey, replayed: Replayed, before_seq: int) -> Replayed:
    replay, revision = replayed
    stored = all_events(tx, codec, key, revision.seq, whole=False)
    for seq, row in itertools.islice(stored, max(before_seq - 1 - revision.seq, 0)):
        replay.add(seq, row, signals_of(codec.to_document(row)))
        revision = revision.after(codec, [row])
    return Replayed(replay, revision)


def _bring_up_to_date(
    tx: Transaction, key: SessionKey, indexed: Snapshot, wanted: Snapshot, id_hashes: Iterable[str]
) -> Snapshot:
    """Writes only these entries. Returns what the index then holds."""
    changes = {}
    for id_hash in id_hashes:
        if (entry := entry_in(wanted, id_hash)) != entry_in(indexed, id_hash):
            changes[id_hash] = entry
            indexed = with_entry(indexed, id_hash, entry)
    _write(tx, key, changes)
    return indexed


def _write(tx: Transaction, key: SessionKey, entries: Mapping[str, Entry | None]) -> None:
    tx.execute_many(_FORGET, [key.where | {"item": id_hash} for id_hash, entry in entries.items() if entry is None])
    tx.upsert(tables.interrupts, _rows(key, entries), Entry._fields)


def _rows(key: SessionKey, entries: Mapping[str, Entry | None]) -> list[dict[str, object]]:
    return [{**key._asdict(), "id_hash": id_hash, **entry._asdict()} for id_hash, entry in entries.items() if entry]
