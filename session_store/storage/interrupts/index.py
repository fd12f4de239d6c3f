"""Keeps `store_interrupts` and `store_decisions` in step with the events, in the transaction that stores them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.events.ids import hash_of
from session_store.events.interrupts import response_in, signals_of
from session_store.storage import tables
from session_store.storage.interrupts import decisions
from session_store.storage.interrupts.history import (
    Changes,
    Decision,
    Entry,
    History,
    Snapshot,
    changes_by,
    decisions_by,
    differing,
    digest_of,
    entry_in,
    with_entry,
)
from session_store.storage.owners import SessionKey, matching
from session_store.storage.sessions.reading import all_events, event_at
from session_store.storage.sessions.records import SessionVersion

_c = tables.interrupts.c
_THIS_ONE = matching(_c.app_name, _c.user_id, _c.session_id, _c.id_hash)
_FIND = sa.select(*(_c[name] for name in Entry._fields)).where(_THIS_ONE)
_FORGET = tables.interrupts.delete().where(_THIS_ONE)
_ENTRIES = sa.select(_c.id_hash, *(_c[name] for name in Entry._fields)).where(
    matching(_c.app_name, _c.user_id, _c.session_id)
)
_FORGET_ALL = tables.interrupts.delete().where(matching(_c.app_name, _c.user_id, _c.session_id))

NumberedEvents = Sequence[tuple[int, NewEvent]]
ReplyCheck = Callable[[NewEvent], None]


class HistoryAt(NamedTuple):
    """A session's history up to a version."""

    history: History
    version: SessionVersion


# What a caller keeps from one batch of a session to the next, so that its earlier events are not read again.
# Losing it costs only time: the index is complete at each commit.
Histories = dict[SessionKey, HistoryAt]


def find(tx: Transaction, key: SessionKey, interrupt_id: str) -> Entry | None:
    return _find_by_hash(tx, key, hash_of(interrupt_id))


def _find_by_hash(tx: Transaction, key: SessionKey, id_hash: str) -> Entry | None:
    row = tx.first(_FIND, key.where | {"item": id_hash})
    return Entry._make(row) if row else None


def track(tx: Transaction, codec: Codec, key: SessionKey, events: NumberedEvents, check: ReplyCheck | None) -> None:
    """Updates the index for events that are inserted already, and of which none is a rewind."""

    def answer_to(entry: Entry, id: str) -> str:
        return digest_of(response_in(codec.to_document(event_at(tx, codec, key, entry.answered_seq)), id))

    for seq, event in events:
        if signals := event.signals:
            if check:
                check(event)
            before = functools.cache(functools.partial(_find_by_hash, tx, key))
            decisions.write(tx, codec, {key: decisions_by(seq, event.row, signals, before, answer_to)})
            _write(tx, key, changes_by(seq, event.row, signals, before))


def track_new_sessions(tx: Transaction, codec: Codec, sessions: Mapping[SessionKey, NumberedEvents]) -> None:
    """As `track`, for the first events of many sessions, in one statement for each table."""
    rows, decided = [], {}
    for key, events in sessions.items():
        history = History()
        for seq, event in events:
            if event.signals:
                history.add(seq, event.row, event.signals)
        rows += _rows(key, {id_hash: entry_in(history.now, id_hash) for id_hash in differing({}, history.now)})
        decided[key] = history.decisions.values()
    tx.upsert(tables.interrupts, rows, Entry._fields)
    decisions.write(tx, codec, decided)


def track_with_rewinds(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    events: NumberedEvents,
    check_reply: ReplyCheck | None,
    reached: SessionVersion,
    earlier: HistoryAt | None,
) -> HistoryAt:
    """As `track`, for any events. `reached` is the session's version after them."""
    first_seq, _ = events[0]
    indexed: Snapshot = {}
    caught_up = _catch_up(tx, codec, key, earlier, first_seq) if earlier else None
    # The versions differ if the earlier batch was rolled back, or the session was replaced since.
    if caught_up and caught_up.version.after(codec, (event.row for _, event in events)) == reached:
        history = caught_up.history
        indexed, unwritten = history.now, []
    else:
        history = _catch_up(tx, codec, key, HistoryAt(History(), SessionVersion(0, 0, 0)), first_seq).history
        unwritten = list(history.decisions)
        tx.execute(_FORGET_ALL, key.where)
    standing = history.standing
    for seq, event in events:
        if check_reply and event.signals and event.signals.replies:
            answered = [hash_of(reply["id"]) for reply in event.signals.replies]
            indexed = _bring_up_to_date(tx, key, indexed, history.now, answered)
            check_reply(event)
        unwritten += history.add(seq, event.row, event.signals)
    decisions.write(tx, codec, {key: history.decisions_now({*unwritten, *differing(standing, history.standing)})})
    _write(tx, key, {id_hash: entry_in(history.now, id_hash) for id_hash in differing(indexed, history.now)})
    return HistoryAt(history, reached)


class Repairs(NamedTuple):
    """What it takes to make a session's derived rows agree with its events."""

    entries: Changes
    decisions_to_write: list[Decision]
    decisions_to_forget: list[Decision]


def repairs_for(tx: Transaction, codec: Codec, key: SessionKey, history: History) -> Repairs:
    """Only reads. `history` has had all of the session's events."""
    indexed: Snapshot = {}
    for row in tx.rows(_ENTRIES, key.where):
        indexed = with_entry(indexed, row.id_hash, Entry._make(getattr(row, name) for name in Entry._fields))
    entries = {id_hash: entry_in(history.now, id_hash) for id_hash in differing(indexed, history.now)}
    return Repairs(entries, *decisions.differences(tx, codec, key, history.decisions_now(history.decisions)))


def rebuild(tx: Transaction, codec: Codec, key: SessionKey, last_seq: int) -> bool:
    """Makes the derived rows of a locked session agree with its events. Returns whether they had to change."""
    history = _catch_up(tx, codec, key, HistoryAt(History(), SessionVersion(0, 0, 0)), last_seq + 1).history
    repairs = repairs_for(tx, codec, key, history)
    _write(tx, key, repairs.entries)
    decisions.write(tx, codec, {key: repairs.decisions_to_write})
    decisions.forget(tx, key, repairs.decisions_to_forget)
    return any(repairs)


def _catch_up(tx: Transaction, codec: Codec, key: SessionKey, so_far: HistoryAt, before_seq: int) -> HistoryAt:
    history, version = so_far
    stored = all_events(tx, codec, key, version.seq, whole=False)
    for seq, row in itertools.islice(stored, max(before_seq - 1 - version.seq, 0)):
        history.add(seq, row, signals_of(codec.to_document(row)))
        version = version.after(codec, [row])
    return HistoryAt(history, version)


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
