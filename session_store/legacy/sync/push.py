"""Writes to ADK's tables in the form that an old release reads."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.events.codec import EventRow
from session_store.events.documents import Document
from session_store.events.state import Scope
from session_store.legacy.adk_tables import encode, times
from session_store.legacy.adk_tables.layouts import check_fit
from session_store.legacy.adk_tables.statements import OldSession
from session_store.legacy.sync import ledger, pull, states
from session_store.legacy.sync.ledger import SessionLink, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.reading import EVENTS_AT_ONCE, THIS_SESSION, all_events

_CREATE_TIME = sa.select(tables.sessions.c.create_time).where(THIS_SESSION)


def _session_time(context: UpgradeContext, epoch: float) -> Any:
    return times.for_column(epoch, context.layout.columns["sessions"]["create_time"], context.layout.dialect)


def create_old_session(
    tx: Transaction, context: UpgradeContext, key: SessionKey, created: float, state: Document
) -> tuple[OldSession, SessionLink]:
    row = {"app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
    check_fit(context.layout, "sessions", key, row)
    if context.old.read_sessions(tx, [key], lock=True):
        raise UpgradeError(
            f"ADK's tables already have a session that their collation takes for {key}. Delete one of the two."
        )
    # Early releases on SQLite leave the events of a deleted session behind, and they must not come back.
    context.old.delete_events(tx, key)
    when = _session_time(context, created)
    text = states.to_old_text(context, "sessions", key, encode.storable(state))
    tx.insert(context.old.sessions, [row | {"state": text, "create_time": when, "update_time": when}])
    states.ensure_shared_row(tx, context, Scope.APP, key[:1])
    states.ensure_shared_row(tx, context, Scope.USER, key[:2])
    old = context.old.read_sessions(tx, [key], lock=True)[key]
    link = SessionLink(str(old.create_time))
    ledger.write_links(tx, {key: link})
    return old, link


def mirror(
    tx: Transaction,
    context: UpgradeContext,
    key: SessionKey,
    old: OldSession,
    link: SessionLink,
    events: Sequence[tuple[int, EventRow]],
    state_changes: Document,
) -> None:
    """Writes events and session state to ADK's tables. The caller must hold the lock on the old session's row."""
    rows = []
    for _, event in events:
        try:
            columns = context.mirror_of(event, context.adk_version)
        except (ValueError, OverflowError) as error:
            raise UpgradeError(f"Event {event.id!r} of {key} cannot be written to ADK's tables: {error}.") from None
        check_fit(context.layout, "events", (*key, event.id), columns)
        rows.append(key._asdict() | columns)
    tx.insert(context.old.events, rows)
    column = context.layout.columns["sessions"]["update_time"]
    values = key.where | {
        "new_time": times.next_update_time(old.update_time, time.time(), column, context.layout.dialect)
    }
    if state_changes:
        state = states.old_or_empty(tx, "sessions", key, old.state) | encode.storable(state_changes)
        tx.execute(
            context.old.update_session, values | {"new_state": states.to_old_text(context, "sessions", key, state)}
        )
    else:
        tx.execute(context.old.touch_session, values)
    tx.insert(
        tables.legacy_mirrors, [key._asdict() | {"id": e.id, "adk_version": context.adk_version} for _, e in events]
    )
    ledger.write_links(tx, {key: link.extended((seq, event.id) for seq, event in events)})


def is_ahead(pair: pull.SessionPair) -> bool:
    """Whether our side has a session or events that ADK's tables lack."""
    return pair.version is not None and (pair.link is None or pair.link.seq < pair.version.seq)


def push_some(tx: Transaction, context: UpgradeContext, key: SessionKey) -> int:
    """Writes the next of a session's events back, and returns how many: EVENTS_AT_ONCE if more may follow."""
    pair = pull.read_pairs(tx, context, [key], lock=True)[key]
    if not is_ahead(pair):
        return 0
    old, link = pair.old, pair.link
    if old is None or link is None:
        ledger.forget(tx, key)
        [session] = tx.rows(_CREATE_TIME, key.where)
        old, link = create_old_session(tx, context, key, session.create_time, {})
    events = list(itertools.islice(all_events(tx, context.codec, key, link.seq), EVENTS_AT_ONCE))
    ours = states.read_ours(tx, context.codec, Scope.SESSION, [key])[key]
    mirror(
        tx,
        context,
        key,
        old,
        link,
        events,
        states.missing_from(states.old_or_empty(tx, "sessions", key, old.state), ours),
    )
    return len(events)
