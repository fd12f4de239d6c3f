"""An append in a transaction, which finds out whether its events are new, sent again, duplicates or stale."""

from collections.abc import Sequence

import sqlalchemy as sa

from session_store.adk import SessionNotFoundError, StaleSessionError
from session_store.database.lookups import ForUniqueKeys
from session_store.database.transaction import Transaction
from session_store.errors import DuplicateEventError
from session_store.events.codec import Codec, NewEvent
from session_store.storage import tables
from session_store.storage.interrupts import announcements
from session_store.storage.interrupts.replies import ReplyGuard
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.sessions import notices
from session_store.storage.sessions.reading import events_by_id
from session_store.storage.sessions.records import Appended, NumberedRow, SessionVersion, Unmarked
from session_store.storage.sessions.state import Delta, write_state
from session_store.storage.sessions.writing import ADVANCE, LockedHead, advanced_to, insert_events, lock_head

_ID_AT = ForUniqueKeys(sa.select(tables.events.c.id), *tables.events.primary_key)


def append(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    seen: SessionVersion | Unmarked,
    events: Sequence[NewEvent],
    quiet_period: float | None,
    lease: run_rows.Lease | None,
) -> Appended:
    """`seen` is where the caller's handle stands. Replies to interrupts are checked unless `quiet_period` is None."""
    head = lock_head(tx, key)
    if head is None:
        raise SessionNotFoundError(f"Session {key.session_id} not found.")
    if lease:
        run_rows.require_held(tx, lease, events[0].row.invocation_id if events else None)
        if lease.page:
            journal_rows.write(tx, codec, key, journal_rows.STEPS, lease.number, lease.page)
    stored = list(events_by_id(tx, codec, [(*key, event.row.id) for event in events]).values())
    position = seen if isinstance(seen, SessionVersion) else _seq_of(tx, key, head, seen, stored)
    appended = None if position is None else _sort_out(codec, key, head.version, position, events, stored)
    guard = (
        None if quiet_period is None else ReplyGuard(tx, codec, key, quiet_period - max(head.idle_seconds, 0), lease)
    )
    if appended is None:
        if guard and events:  # The second of two clicks should hear "already answered", and not "reload and try again".
            guard.check(events[0])
        raise StaleSessionError(
            "The session has been modified in storage since it was loaded. Reload it with get_session, then append."
        )
    if written := [events[place] for place in appended.written]:
        numbered = list(enumerate(written, start=head.version.seq + 1))
        tx.execute(ADVANCE, key.where | advanced_to(appended.version, written[-1]))
        insert_events(tx, codec, {key: numbered}, guard.check if guard else None)
        if lease and lease.announces:
            announcements.track(tx, codec, lease, numbered)
        write_state(tx, codec, key, [Delta(seq, event.row.timestamp, event.state) for seq, event in numbered])
        if head.is_followed:
            notices.send(tx, key)
    return appended


def _seq_of(
    tx: Transaction, key: SessionKey, head: LockedHead, seen: Unmarked, resent: list[NumberedRow]
) -> int | None:
    """Where a handle without a marker stands: at the session's end, or just before events that it sends again.

    None if it is stale.
    """
    seq = min((seq - 1 for seq, row in resent if row.id not in seen.event_ids), default=head.version.seq)
    last = _ID_AT.rows(tx, [(*key, seq)])
    loaded_without_events = not seen.event_ids and seen.last_update_time >= head.update_time
    if loaded_without_events:
        return head.version.seq
    return seq if not last or last[0].id in seen.event_ids else None


def _sort_out(
    codec: Codec,
    key: SessionKey,
    head: SessionVersion,
    seen: SessionVersion | int,
    events: Sequence[NewEvent],
    stored: list[NumberedRow],
) -> Appended | None:
    """Sorts events into resent and new ones. None if the handle is stale: it lacks an event that is not among them.

    `seen` is only a number of events if the handle has no marker. Its checksum is then not compared.
    """
    reached = seen if isinstance(seen, SessionVersion) else head._replace(seq=seen)
    if reached.origin != head.origin:
        return None
    by_id = {each.row.id: each for each in stored}
    unseen: list[int] = []
    written: list[int] = []
    for place, event in enumerate(events):
        if event.row.id in by_id:
            seq, row = by_id[event.row.id]
            if not codec.same_event(row, event.row):
                raise DuplicateEventError(f"A different event with the id {row.id!r} is in {key}. Use a new id.")
            if seq <= reached.seq:
                continue
            if seq != reached.seq + 1:
                return None
            reached = head if seq == head.seq and isinstance(seen, int) else reached.after(codec, [row])
        else:
            if not written and reached != head:
                return None
            reached = reached.after(codec, [event.row])
            by_id[event.row.id] = NumberedRow(reached.seq, event.row)
            written.append(place)
        unseen.append(place)
    return Appended(reached, unseen, written)
