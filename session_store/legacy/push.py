"""Writes to ADK's tables in the form that an old release reads: mirrors, and deletions."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store import tables
from session_store.codec import Document, EventRow
from session_store.errors import UpgradeError
from session_store.legacy import ledger, pull, reduce, states, times
from session_store.legacy.layouts import check_fit
from session_store.legacy.ledger import Link, Move
from session_store.legacy.old_tables import OldSession
from session_store.storage import writing
from session_store.storage.reading import EVENTS_AT_ONCE, THIS_SESSION, all_events
from session_store.storage.records import SessionKey
from session_store.storage.transaction import Transaction

_CREATE_TIME = sa.select(tables.sessions.c.create_time).where(THIS_SESSION)


def _session_time(move: Move, epoch: float) -> Any:
    return times.for_column(epoch, move.layout.columns["sessions"]["create_time"], move.layout.dialect)


def create_old_session(
    tx: Transaction, move: Move, key: SessionKey, created: float, state: Document
) -> tuple[OldSession, Link]:
    row = {"app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
    check_fit(move.layout, "sessions", key, row)
    if move.old.read_sessions(tx, [key], lock=True):
        raise UpgradeError(
            f"ADK's tables already have a session that their collation takes for {key}. Delete one of the two."
        )
    # Early releases on SQLite leave the events of a deleted session behind, and they must not come back.
    move.old.delete_events(tx, key)
    when = _session_time(move, created)
    text = states.to_old_text(move, "sessions", key, reduce.tame(state))
    tx.insert(move.old.sessions, [row | {"state": text, "create_time": when, "update_time": when}])
    states.ensure_shared_row(tx, move, "app", key[:1])
    states.ensure_shared_row(tx, move, "user", key[:2])
    old = move.old.read_sessions(tx, [key], lock=True)[key]
    link = Link(str(old.create_time))
    ledger.write_links(tx, {key: link})
    return old, link


def mirror(
    tx: Transaction,
    move: Move,
    key: SessionKey,
    old: OldSession,
    link: Link,
    events: Sequence[tuple[int, EventRow]],
    state_changes: Document,
) -> None:
    """The caller holds the old session's lock."""
    rows = []
    for _, event in events:
        try:
            columns = reduce.event_columns(event, move.layout, move.adk_version, move.zone)
        except (ValueError, OverflowError) as error:
            raise UpgradeError(f"Event {event.id!r} of {key} has no form in ADK's tables: {error}.") from None
        check_fit(move.layout, "events", (*key, event.id), columns)
        rows.append(key._asdict() | columns)
    tx.insert(move.old.events, rows)
    column = move.layout.columns["sessions"]["update_time"]
    values = key.where | {"new_time": times.next_update_time(old.update_time, time.time(), column, move.layout.dialect)}
    if state_changes:
        state = states.old_or_empty(tx, "sessions", key, old.state) | reduce.tame(state_changes)
        tx.execute(move.old.update_session, values | {"new_state": states.to_old_text(move, "sessions", key, state)})
    else:
        tx.execute(move.old.touch_session, values)
    tx.insert(tables.legacy_mirrors, [key._asdict() | {"id": e.id, "adk_version": move.adk_version} for _, e in events])
    ledger.write_links(tx, {key: link.extended((seq, event.id) for seq, event in events)})


def is_ahead(position: pull.Position) -> bool:
    return position.revision is not None and (position.link is None or position.link.seq < position.revision.seq)


def push_some(tx: Transaction, move: Move, key: SessionKey) -> int:
    """Writes the next of a session's events back, and returns how many: EVENTS_AT_ONCE if more may follow."""
    position = pull.read_positions(tx, move, [key], lock=True)[key]
    if not is_ahead(position):
        return 0
    old, link, _, _ = position
    if old is None or link is None:
        ledger.forget(tx, key)
        old, link = create_old_session(tx, move, key, tx.rows(_CREATE_TIME, key.where)[0][0], {})
    events = list(itertools.islice(all_events(tx, key, link.seq), EVENTS_AT_ONCE))
    ours = states.read_ours(tx, "session", [key])[key]
    mirror(tx, move, key, old, link, events, states.not_in(states.old_or_empty(tx, "sessions", key, old.state), ours))
    return len(events)


def delete_everywhere(tx: Transaction, move: Move, key: SessionKey) -> None:
    """Ours goes between the lock and the old rows: a rollback may be writing this session back just now."""
    move.old.read_sessions(tx, [key], lock=True)
    writing.delete(tx, key)
    ledger.forget(tx, key)
    found = move.old.read_sessions(tx, [key], lock=True)
    # A row under another spelling is somebody else's session.
    if key in found or not found:
        move.old.delete_events(tx, key)
        tx.execute(move.old.delete_session, key.where)
