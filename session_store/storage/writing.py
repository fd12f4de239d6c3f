"""Statements that create, extend and delete a session."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store import tables
from session_store.adk import AlreadyExistsError, SessionNotFoundError, StaleSessionError
from session_store.codec import EventRow, same_event
from session_store.errors import DuplicateEventError
from session_store.storage import interrupts
from session_store.storage.keys import ForUniqueKeys
from session_store.storage.reading import THIS_SESSION, events_by_id
from session_store.storage.records import Appended, NewEvent, Revision, SessionKey, StateChanges, Unmarked
from session_store.storage.state import write_state
from session_store.storage.transaction import DatabaseClock, Transaction, matching

_sessions, _events = tables.sessions.c, tables.events.c
_LOCK_HEAD = (
    sa.select(_sessions.incarnation, _sessions.seq, _sessions.update_time, DatabaseClock() - _sessions.write_time)
    .where(THIS_SESSION)
    .with_for_update()
)
_ADVANCE = (
    tables.sessions.update()
    .where(THIS_SESSION)
    .values(seq=sa.bindparam("new_seq"), update_time=sa.bindparam("new_time"), write_time=DatabaseClock())
)
_ID_AT = ForUniqueKeys(sa.select(_events.id), *tables.events.primary_key)
# The session's row comes first: that waits for an append in flight, whose rows the rest then see.
_DELETES = [
    table.delete().where(matching(*list(table.primary_key)[:3]))
    for table in (tables.sessions, tables.events, tables.session_states, tables.interrupts)
]


class Head(NamedTuple):
    revision: Revision
    update_time: float
    idle_seconds: float


def new_incarnation() -> int:
    return secrets.randbits(62) + 1


def session_row(key: SessionKey, revision: Revision, create_time: float, update_time: float) -> dict[str, Any]:
    return {
        "app_name": key.app_name,
        "user_id": key.user_id,
        "id": key.session_id,
        "incarnation": revision.incarnation,
        "seq": revision.seq,
        "create_time": create_time,
        "update_time": update_time,
        "write_time": update_time,
    }


def event_rows(key: SessionKey, events: Sequence[tuple[int, EventRow]]) -> list[dict[str, Any]]:
    names = (*SessionKey._fields, "seq", *EventRow._fields)
    return [dict(zip(names, (*key, seq, *row), strict=True)) for seq, row in events]


def lock_head(tx: Transaction, key: SessionKey) -> Head | None:
    row = tx.first(_LOCK_HEAD, key.where)
    return Head(Revision(row[0], row[1]), row[2], row[3]) if row else None


def already_exists(key: SessionKey) -> Exception:
    return AlreadyExistsError(f"Session with id {key.session_id} already exists.")


def create(tx: Transaction, key: SessionKey, incarnation: int, now: float, state: StateChanges) -> None:
    """The incarnation tells a repeat of this very call, after a lost acknowledgement, from a rival."""
    tx.upsert(tables.sessions, [session_row(key, Revision(incarnation, 0), now, now)], ())
    head = lock_head(tx, key)
    if head is None or head.revision.incarnation != incarnation:
        raise already_exists(key)
    if head.revision.seq == 0:
        write_state(tx, key, [(0, now, state)])


def delete(tx: Transaction, key: SessionKey) -> None:
    for statement in _DELETES:
        tx.execute(statement, key.where)


def append(
    tx: Transaction, key: SessionKey, seen: Revision | Unmarked, events: Sequence[NewEvent], quiet_period: float | None
) -> Appended:
    """Replies to interrupts are checked unless `quiet_period` is None."""
    head = lock_head(tx, key)
    if head is None:
        raise SessionNotFoundError(f"Session {key.session_id} not found.")
    stored = list(events_by_id(tx, [(*key, event.row.id) for event in events]).values())
    revision = seen if isinstance(seen, Revision) else _revision_of(tx, key, head, seen, stored)
    appended = _place(key, head.revision, revision, events, stored) if revision else None

    def check_replies(row: EventRow) -> None:
        if quiet_period is not None:
            interrupts.check_replies(tx, key, row, quiet_period - max(head.idle_seconds, 0))

    if appended is None:
        # The loser of a double click should hear that, and not be told to reload and try again.
        check_replies(events[0].row)
        raise StaleSessionError(
            "The session has been modified in storage since it was loaded. Reload it with get_session, then append."
        )
    if appended.written:
        new = list(enumerate((events[place] for place in appended.written), start=head.revision.seq + 1))
        tx.execute(_ADVANCE, key.where | {"new_seq": appended.revision.seq, "new_time": new[-1][1].row.timestamp})
        tx.insert(tables.events, event_rows(key, [(seq, event.row) for seq, event in new]))
        for seq, event in new:
            check_replies(event.row)
            interrupts.track(tx, key, [(seq, event.row)])
        write_state(tx, key, [(seq, event.row.timestamp, event.state) for seq, event in new])
    return appended


def _revision_of(
    tx: Transaction, key: SessionKey, head: Head, seen: Unmarked, resent: list[tuple[int, EventRow]]
) -> Revision | None:
    """Where a handle without a marker stands: at the head, or just before events that it sends again."""
    seq = min((seq - 1 for seq, row in resent if row.id not in seen.event_ids), default=head.revision.seq)
    last = _ID_AT.rows(tx, [(*key, seq)])
    loaded_without_events = not seen.event_ids and seen.last_update_time >= head.update_time
    if loaded_without_events:
        return head.revision
    return head.revision._replace(seq=seq) if not last or last[0][0] in seen.event_ids else None


def _place(
    key: SessionKey,
    head: Revision,
    seen: Revision,
    events: Sequence[NewEvent],
    stored: list[tuple[int, EventRow]],
) -> Appended | None:
    """Sorts events into resent and new ones. None if the handle has missed an event that is not among them."""
    if seen.incarnation != head.incarnation:
        return None
    by_id = {row.id: (seq, row) for seq, row in stored}
    reached = seen.seq
    unseen: list[int] = []
    written: list[int] = []
    for place, event in enumerate(events):
        if event.row.id in by_id:
            seq, row = by_id[event.row.id]
            if not same_event(row, event.row):
                raise DuplicateEventError(f"A different event with the id {row.id!r} is in {key}. Use a new id.")
            if seq <= reached:
                continue
            if seq != reached + 1:
                return None
        else:
            if reached != head.seq + len(written):
                return None
            by_id[event.row.id] = reached + 1, event.row
            written.append(place)
        reached += 1
        unseen.append(place)
    return Appended(Revision(head.incarnation, reached), unseen, written)
