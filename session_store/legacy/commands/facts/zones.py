"""Finds out from the rows and the server whether the time zone of pickled events is known.

ADK stored those events in the writer's local time. It stored a session's `create_time` by the server's clock, or from
1.24 on in UTC. A session's first event usually follows within seconds, so the two show how far the zones are apart.
They cannot show that the writer and the server shared a zone other than UTC: only the server can.
"""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent, as_session_key, event_key_of
from session_store.legacy.commands.facts import survey
from session_store.legacy.dialects.base import ServerZone
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage.owners import SessionKey
from session_store.storage.phases import Phase

# This many sessions by their ids, which are mostly random, and as many of the newest.
_SAMPLED_SESSIONS = 500


class _Beginning(NamedTuple):
    """A session's `create_time`, and the time of its first event: as an epoch if the row says so, or else as stored."""

    created: Any
    first_event: Any

    def gap(self, zone: datetime.tzinfo, clocks: Sequence[datetime.tzinfo]) -> float:
        began = times.first_epoch(self.first_event, zone) or 0.0
        return began - times.creation_epoch(self.created, clocks, began)


class Objection(NamedTuple):
    evidence: str
    remedy: str


class ZoneVerdict(NamedTuple):
    # The zone that most sessions' `create_time` is in.
    clock: str
    # Why the events cannot simply be read in the zone that was named, or in UTC if none was.
    objection: Objection | None = None
    read_as: str | None = None

    def require(self, *, forced: bool) -> list[str]:
        """Notes for the report. Raises if there is an objection, unless the zone is `forced`."""
        if self.objection and not forced:
            raise UpgradeError(f"{self.objection.evidence} Nothing was changed. {self.objection.remedy}")
        if self.objection:
            return [f"{self.objection.evidence} Event times are read as {self.read_as} all the same."]
        return [f"Event times are read as {self.read_as}."] if self.read_as else []


async def _beginnings(database: Database, context: UpgradeContext) -> list[_Beginning]:
    """It reads `events` once, because there may be no index by session yet."""
    old = context.old
    some = sa.select(*as_session_key(old.session_key), old.sessions.c.create_time).limit(_SAMPLED_SESSIONS)
    halves = (some.order_by(order).subquery() for order in (old.sessions.c.id, old.sessions.c.create_time.desc()))
    sample = sa.union(*map(sa.select, halves)).subquery()
    place = sa.func.row_number().over(partition_by=old.event_owner, order_by=old.events.c.timestamp).label("place")
    same = sa.and_(*(ours == theirs for ours, theirs in zip(old.event_owner, sample.c, strict=False)))
    columns = sa.select(*old.event_owner, old.events.c.id, sample.c.create_time, place)
    numbered = columns.join_from(old.events, sample, same).subquery()
    firsts = sa.select(numbered).where(numbered.c.place == sa.literal_column("1"))

    begun = await survey.current_record(database) is not None

    def read(tx: Transaction) -> list[_Beginning]:
        created = {event_key_of(row): row.create_time for row in tx.rows(firsts)}
        # What the store itself has written there says nothing about the old application.
        mirrors = ledger.mirrored_for(tx, [SessionKey(*key[:3]) for key in created]) if begun else {}
        rows = old.sampled_rows(tx, [key for key in created if key not in mirrors])
        found = [_Beginning(created[key], decode.exact_time(row) or row["timestamp"]) for key, row in rows]
        return [each for each in found if all(map(times.first_epoch, each))]

    return await database.read(read)


def _fitting(sample: list[_Beginning], zone: str, clocks: Sequence[str]) -> int:
    """How many of the sessions begin soon after their creation, if their times are in these zones."""
    writers, servers = times.zone_named(zone), list(map(times.zone_named, clocks))
    return sum(times.follows_soon(each.gap(writers, servers)) for each in sample)


def _offset(sample: list[_Beginning], zone: str, clocks: Sequence[str]) -> float | None:
    writers, servers = times.zone_named(zone), list(map(times.zone_named, clocks))
    return times.whole_offset(each.gap(writers, servers) for each in sample)


def _agree_on_utc(sample: list[_Beginning]) -> bool:
    """East of UTC no session would seem to begin soon after its creation. West of it, many would begin before."""
    gaps = [each.gap(datetime.UTC, [datetime.UTC]) for each in sample]
    soon = sum(map(times.follows_soon, gaps))
    return soon > sum(gap < 0 and not times.follows_soon(gap) for gap in gaps)


def _likely_zone(sample: list[_Beginning], clock: str) -> str:
    """Of the writers, if `create_time` is in the zone `clock`."""
    return clock if _offset(sample, clock, [clock]) is None else times.offset_name(_offset(sample, "UTC", [clock]) or 0)


def _give(zone: str) -> str:
    exact = " if that is right" if zone[0].isalpha() else ", or the name of the writers' zone if it has daylight saving"
    return f"Give --legacy-timezone {zone} (for Alembic, -x legacy-timezone={zone}){exact}."


def _about(server: ServerZone) -> str:
    winter, summer = times.offset_name(server.in_january), times.offset_name(server.in_july)
    offsets = winter if winter == summer else f"{winter} in January, {summer} in July"
    return f"The database's clock is in the zone {server.name} ({offsets})"


async def judge(database: Database, context: UpgradeContext) -> ZoneVerdict:
    layout, named, clocks = context.layout, context.record.timezone, context.clock_names
    if not layout.pickled and not layout.server_zones:
        return ZoneVerdict("UTC")
    sample, zone = await _beginnings(database, context), named or "UTC"
    # The writers' zone too, for a database that has been restored to a server in another.
    clock = max([*clocks, zone], key=lambda clock: _fitting(sample, zone, [clock]))
    if not layout.pickled:
        return ZoneVerdict(clock)
    likely, objection = _likely_zone(sample, clocks[0]), None
    if not named and layout.server_zones:
        objection = Objection(
            f"{_about(layout.server_zones[0])}, so the rows cannot show the time zone of the old events. "
            f"It is that of the processes which wrote them, probably {likely}.",
            _give(likely),
        )
    elif (error := _offset(sample, zone, clocks)) is not None:
        objection = Objection(
            f"The old event times do not fit {zone}: in that zone, sessions' first events are "
            f"{times.offset_name(error)} away from their create_time. The times fit {likely}.",
            f"{_give(likely)} If the database's clock was in another zone when they were written, this check is wrong: "
            "name the writers' zone and add --force-timezone (-x force-timezone=true).",
        )
    elif not named and sample and not _agree_on_utc(sample):
        objection = Objection(
            "Too few sessions have an event soon after their create_time, so the rows do not show the time zone of the "
            "old events. It is that of the processes which wrote them, probably UTC.",
            _give("UTC"),
        )
    return ZoneVerdict(clock, objection, zone)


def was_accepted(record: UpgradeRecord | None, zone: str | None) -> bool:
    """A recorded zone has passed the check or was forced, so a repeated command needs no --force-timezone."""
    return record is not None and zone is not None and record.timezone == zone


def refuse_change(record: UpgradeRecord, zone: str | None) -> None:
    """Once pickled events have been copied, their zone cannot change."""
    copied_as = record.timezone or "UTC"
    if zone in (None, copied_as):
        return
    # Rows written back for ADK 2.9 are always read as UTC, so the new zone will not shift the service's events.
    first = "`session-store rollback --adk-version 2.9 URL`, " if record.phase is Phase.FINISHED else ""
    raise UpgradeError(
        f"Event times were copied as {copied_as}. To read them as {zone}, stop the 2.x service, and run {first}"
        f"`alembic downgrade base` and then `session-store upgrade --legacy-timezone {zone} URL`."
    )


async def zone_of_last_writer(database: Database, context: UpgradeContext) -> str:
    """A row with `event_data` has its time there as an epoch, and in a column as local time. That gives the offset."""
    old, servers = context.old, context.layout.server_zones
    newest = sa.select(*old.event_owner, old.events.c.id).order_by(old.events.c.timestamp.desc()).limit(1)

    def read(tx: Transaction) -> list[decode.OldRow]:
        events = [OldEvent(SessionKey.of(found), found.id, None, 0) for found in tx.rows(newest)]
        return list(old.rows(tx, events).values())

    for row in await database.read(read):
        if (exact := decode.exact_time(row)) and (local := times.first_epoch(row["timestamp"])):
            # If the server's zone has that offset, it also says when daylight saving changes it.
            for name in map(times.name_of, servers):
                if any(
                    abs(each - exact) < 2 for each in times.possible_epochs(row["timestamp"], times.zone_named(name))
                ):
                    return name
            return times.offset_name(times.whole_offset([local - exact]) or 0)
    if servers:
        likely = times.name_of(servers[0])
        raise UpgradeError(
            f"{_about(servers[0])}, and no event shows the time zone of the old application, which sorts events by "
            f"its local time. It is probably {likely}. Nothing was changed. {_give(likely)}"
        )
    return "UTC"
