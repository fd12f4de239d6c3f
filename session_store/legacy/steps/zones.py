"""Decides which time zone the old rows were written in."""

import datetime

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage.keys import SessionKey

_SAMPLED_SESSIONS = 1000
_SAMPLED_EVENTS = 20_000


async def _apparent_offset(database: Database, context: UpgradeContext) -> float | None:
    """By what zone offset first events differ from their sessions' creation, in a sample of the sessions."""
    old = context.old
    if old.layout.indexed:
        first = sa.select(sa.func.min(old.events.c.timestamp)).where(old.event_is_of_session).scalar_subquery()
        sample = sa.select(old.sessions.c.create_time, first.label("first_event_time"))
    else:
        # Without an index, only the start of the table is quick to read. It holds the oldest rows.
        rows = sa.select(*old.event_owner, old.events.c.timestamp).limit(_SAMPLED_EVENTS).subquery()
        same = sa.and_(*(ours == theirs for ours, theirs in zip(old.session_key, rows.c, strict=False)))
        sample = (
            sa.select(old.sessions.c.create_time, sa.func.min(rows.c.timestamp).label("first_event_time"))
            .join_from(rows, old.sessions, same)
            .group_by(*old.session_key, old.sessions.c.create_time)
        )
    sessions = await database.query(sample.limit(_SAMPLED_SESSIONS))
    return times.whole_offset(
        began - created
        for session in sessions
        for created in times.possible_epochs(session.create_time, datetime.UTC)
        for began in times.possible_epochs(session.first_event_time, context.zone)[:1]
    )


async def check_zone(database: Database, context: UpgradeContext, named: str | None) -> list[str]:
    """Notes for the report. Raises if no zone was named and the rows contradict UTC."""
    if not context.layout.pickled:
        return []
    offset = await _apparent_offset(database, context)
    evidence = f"first events lie {times.offset_name(offset or 0)} from their sessions' create_time"
    if offset and named is None:
        raise UpgradeError(
            f"The old event times are not UTC: {evidence}. Nothing was changed. Name the zone of the processes that "
            "wrote them, for example --legacy-timezone Asia/Jakarta (for Alembic, -x legacy-timezone=...). "
            "--legacy-timezone UTC overrules this check."
        )
    if offset:
        return [
            f"Event times are read as {named}, but then {evidence}. That fits only if the database kept local time."
        ]
    if named:
        return [f"Event times are read as {named}."]
    return ["Event times are assumed to be UTC. If their writers ran in another zone, name it with --legacy-timezone."]


async def zone_of_last_writer(database: Database, context: UpgradeContext) -> str:
    """Rows with `event_data` hold the time twice, exact and local, which gives the writer's offset."""
    old = context.old
    newest = sa.select(*old.event_owner, old.events.c.id).order_by(old.events.c.timestamp.desc()).limit(1)

    def offset(tx: Transaction) -> float:
        for row in old.rows(
            tx, [OldEvent(SessionKey.of(found), found.id, None, 0) for found in tx.rows(newest)]
        ).values():
            for local, exact in zip(
                times.possible_epochs(row["timestamp"], datetime.UTC),
                decode.possible_times(row, datetime.UTC),
                strict=False,
            ):
                return times.whole_offset([local - exact]) or 0
        return 0

    return times.offset_name(await database.read(offset)) if context.layout.has_event_data else "UTC"
