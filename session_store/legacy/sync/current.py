"""Tells whether our copy of a session is up to date, without fetching the ids of its events."""

import functools

import sqlalchemy as sa

from session_store.database.transaction import Statement, Transaction
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import OldSession, OldTables
from session_store.legacy.sync import ledger, states
from session_store.legacy.sync.ledger import Problem, SessionLink, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching
from session_store.storage.sessions.reading import ITS_EVENTS

_FIRST_ID = sa.select(tables.events.c.id).where(ITS_EVENTS, tables.events.c.seq == sa.literal_column("1"))
_LINK = sa.select(tables.legacy_sessions, _FIRST_ID.scalar_subquery().label("first_event_id")).where(
    matching(*ledger.LINK_KEY)
)


@functools.lru_cache(maxsize=16)
def _old_outline(old: OldTables) -> Statement:
    def has(id: str) -> sa.Exists:
        return sa.exists().where(matching(*old.event_owner), old.events.c.id == sa.bindparam(id))

    both_ends = sa.and_(has("first_id"), has("last_id"))
    return sa.select(old.event_count.scalar_subquery().label("events"), both_ends.label("has_both_ends"))


def link_if_same_events(
    tx: Transaction, context: UpgradeContext, key: SessionKey, old: OldSession
) -> SessionLink | None:
    """The session's link, if ADK's tables have as many events as were copied, with the first and the last of them.

    It takes a count, because early releases leave no other trace of an append.
    """
    row = tx.first(_LINK, key.where)
    if row is None or row.old_create_time != str(old.create_time):
        return None
    [found] = tx.rows(
        _old_outline(context.old), key.where | {"first_id": row.first_event_id, "last_id": row.last_event_id}
    )
    return SessionLink.from_row(row) if found.events == row.seq and (found.has_both_ends or not row.seq) else None


def is_current(tx: Transaction, context: UpgradeContext, key: SessionKey) -> bool:
    """It takes no lock, so the transaction must read from one snapshot."""
    old = context.old.read_sessions(tx, [key], lock=False).get(key)
    if old is None:
        return not ledger.read_links(tx, [key])
    state = states.parse_old("sessions", key, old.state)
    if isinstance(state, Problem) or link_if_same_events(tx, context, key, old) is None:
        return False
    return not any(states.differing(states.read_ours(tx, context.codec, Scope.SESSION, [key])[key], state))
