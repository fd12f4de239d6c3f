"""Counts whole tables, without the lookups and the decoding that the copy and the comparison share."""

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.jsontext import loads
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import SessionKey

_links, _aside = tables.legacy_sessions.c, tables.legacy_set_aside.c
_ROWS = sa.func.count().label("total")
_COPIED = sa.select(_ROWS, sa.func.coalesce(sa.func.sum(_links.seq), 0).label("events"))
_EVENTS_SET_ASIDE = sa.select(_ROWS).where(_aside.table_name == "events")
_SESSIONS_SET_ASIDE = sa.select(_aside.row_key).where(_aside.table_name == "sessions")


def differing_totals(tx: Transaction, context: UpgradeContext) -> list[Problem]:
    """`tx` must be one snapshot."""
    old, dialect = context.old, context.layout.dialect
    if dialect.count_everything is not None:
        tx.execute(dialect.count_everything)
    [sessions] = tx.rows(sa.select(_ROWS).select_from(old.sessions))
    [events] = tx.rows(sa.select(_ROWS).select_from(old.events).where(sa.exists().where(old.event_is_of_session)))
    [copied], [events_aside] = tx.rows(_COPIED), tx.rows(_EVENTS_SET_ASIDE)
    # A session whose key we cannot store is set aside with all of its events.
    aside = (SessionKey(*loads(row.row_key)) for row in tx.rows(_SESSIONS_SET_ASIDE))
    left_out = [key for key in aside if not key.is_storable]
    events_left_out = events_aside.total + sum(map(len, old.event_ids(tx, left_out).values()))
    return [
        Problem(table, (), f"the table has {found:,} rows, but {have:,} are copied and {excused:,} set aside")
        for table, found, have, excused in (
            ("sessions", sessions.total, copied.total, len(left_out)),
            ("events", events.total, int(copied.events), events_left_out),
        )
        if not have <= found <= have + excused
    ]
