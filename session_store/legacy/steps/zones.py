"""Decides which time zone the old rows were written in."""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.transaction import Row, Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage.owners import SessionKey
from session_store.storage.phases import Phase

UTC_IS_ASSUMED = (
    "Event times are assumed to be UTC. If their writers ran in another zone, name it with --legacy-timezone."
)
_SAMPLED_SESSIONS = 1000
_SAMPLED_EVENTS = 20_000


async def _first_events(database: Database, context: UpgradeContext) -> Sequence[Row]:
    """`create_time` and `first_event_time` of a sample of the sessions."""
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
    return await database.query(sample.limit(_SAMPLED_SESSIONS))


def _apparent_offset(sample: Sequence[Row], zone: datetime.tzinfo) -> float | None:
    """By what zone offset first events, read in `zone`, differ from their sessions' creation."""
    return times.whole_offset(
        began - created
        for session in sample
        for created in times.possible_epochs(session.create_time, datetime.UTC)
        for began in times.possible_epochs(session.first_event_time, zone)[:1]
    )


class Contradiction(NamedTuple):
    evidence: str
    remedy: str


async def contradiction(database: Database, context: UpgradeContext) -> Contradiction | None:
    """What speaks against the context's zone, in a sample of the sessions."""
    sample = await _first_events(database, context) if context.layout.pickled else ()
    if (error := _apparent_offset(sample, context.zone)) is None:
        return None
    measured = times.offset_name(_apparent_offset(sample, datetime.UTC) or 0)
    return Contradiction(
        f"The old event times do not fit {context.zone}: read so, first events lie {times.offset_name(error)} from "
        f"their sessions' create_time. The rows fit {measured}.",
        f"Give --legacy-timezone {measured} (for Alembic, -x legacy-timezone={measured}), or the name of the writers' "
        "zone if it has daylight saving. If create_time misleads, because the database's clock was not in UTC, "
        "name the writers' zone and add --force-timezone (-x force-timezone=true).",
    )


async def check_zone(
    database: Database, context: UpgradeContext, named: str | None, *, overruled: bool = False
) -> list[str]:
    """Notes for the report. Raises if the rows contradict the zone, unless that is `overruled`."""
    if not context.layout.pickled:
        return []
    if found := await contradiction(database, context):
        if not overruled:
            raise UpgradeError(f"{found.evidence} Nothing was changed. {found.remedy}")
        return [f"{found.evidence} That was overruled, and they are read as {context.zone}."]
    return [f"Event times are read as {named}." if named else UTC_IS_ASSUMED]


def was_accepted(record: UpgradeRecord | None, zone: str | None) -> bool:
    """A zone is recorded only once it has passed the check or overruled it, so a repeat need not overrule again."""
    return record is not None and zone is not None and record.timezone == zone


def refuse_change(record: UpgradeRecord, zone: str | None) -> None:
    """For pickled events that are copied already."""
    copied_as = record.timezone or "UTC"
    if zone in (None, copied_as):
        return
    # A row written for 2.9 is recognised as UTC whatever the zone, so the service's own events are not shifted.
    first = "`session-store rollback --adk-version 2.9 URL`, " if record.phase is Phase.FINISHED else ""
    raise UpgradeError(
        f"Event times were copied as {copied_as}. To read them as {zone}, stop the 2.x service, and run {first}"
        f"`alembic downgrade base` and then `session-store upgrade --legacy-timezone {zone} URL`."
    )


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
