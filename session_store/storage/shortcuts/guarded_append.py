"""Appends an ordinary event on MySQL or SQLite, where one UPDATE locks the session's row and makes every check.

The conditions are those of `quick_append`. If one fails, nothing is written, and `appending` finds out why.
"""

import functools
from collections.abc import Sequence

import sqlalchemy as sa

from session_store.database.transaction import Statement, Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.storage import key_list, tables
from session_store.storage.owners import SessionKey
from session_store.storage.phases import IS_SETTLED
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.sessions.reading import ITS_EVENTS
from session_store.storage.sessions.records import SessionVersion, Unmarked
from session_store.storage.sessions.state import Delta, write_state
from session_store.storage.sessions.writing import ADVANCE, advanced_to, insert_events

_sessions, _events = tables.sessions.c, tables.events.c


def try_append(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    seen: SessionVersion | Unmarked,
    events: Sequence[NewEvent],
    lease: run_rows.Lease | None,
) -> SessionVersion | None:
    """The new version, or None if nothing was written. PostgreSQL might search the whole session for the event's id."""
    if tx.dialect.name == "postgresql" or isinstance(seen, Unmarked) or len(events) != 1:
        return None
    [event] = events
    if event.signals or (lease and lease.lacks_invocation):
        return None
    reached, encryption_key = seen.after(codec, [event.row]), codec.keyring.writing
    expected = {"seen_incarnation": seen.incarnation, "seen_seq": seen.seq, "event_id": event.row.id}
    statement = _statement(tx.dialect.name, encryption_key.id if encryption_key else None, bool(lease))
    if not tx.updates_a_row(statement, (lease or key).where | expected | advanced_to(reached, event)):
        return None
    key_list.note_as_allowed(tx, codec.keyring, encryption_key)
    if lease and lease.page:
        journal_rows.write(tx, codec, key, journal_rows.STEPS, lease.number, lease.page)
    insert_events(tx, codec, {key: [(reached.seq, event)]})
    write_state(tx, codec, key, [Delta(reached.seq, event.row.timestamp, event.state)])
    return reached


@functools.cache
def _statement(dialect: str, key_id: str | None, is_leased: bool) -> Statement:
    with_the_id = sa.select(_events.seq).where(ITS_EVENTS, _events.id == sa.bindparam("event_id"))
    may_go_on = run_rows.CANCEL_REQUESTED.scalar_subquery() == sa.literal_column("0")
    return ADVANCE.where(
        IS_SETTLED,
        key_list.is_allowed(key_id, dialect),
        _sessions.incarnation == sa.bindparam("seen_incarnation"),
        _sessions.seq == sa.bindparam("seen_seq"),
        with_the_id.scalar_subquery().is_(None),
        *[may_go_on] * is_leased,
    )
