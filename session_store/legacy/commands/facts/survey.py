"""Reads the phase and the row counts of a database, and fills in the parts that every report has."""

from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.events.jsontext import loads
from session_store.legacy import preflight
from session_store.legacy.commands.facts.reports import MOST_NAMED, Findings, Report
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import Problem, UpgradeContext, UpgradeRecord
from session_store.storage import tables
from session_store.storage.phases import Phase
from session_store.storage.schema import revisions

NEXT_COMMAND = {
    None: "session-store upgrade URL",
    Phase.COPYING: "session-store upgrade URL",
    Phase.LIVE: "session-store finish URL, once no 1.x process is left",
    Phase.FINISHED: "session-store drop-legacy URL, once you are sure that you will not roll back",
    Phase.ROLLING_BACK: "session-store rollback URL",
    Phase.ROLLED_BACK: "session-store upgrade URL",
}
BACK_AGAIN = "ADK's tables are there again since `drop-legacy`, and the store does not see what is in them."


async def count(database: Database, table: Any, *conditions: Any) -> int:
    [row] = await database.query(sa.select(sa.func.count().label("total")).select_from(table).where(*conditions))
    return int(row.total)


async def holds_data(database: Database, *candidates: sa.Table) -> bool:
    for table in candidates:
        if await database.query(sa.select(sa.literal_column("1").label("present")).select_from(table).limit(1)):
            return True
    return False


async def old_holds_data(database: Database, context: UpgradeContext) -> bool:
    return await holds_data(database, context.old.sessions, *(state.table for state in context.old.shared.values()))


async def old_holds_more(database: Database, context: UpgradeContext) -> bool:
    """Whether ADK's tables have a session or an event that ours lack."""
    old = context.old
    for theirs, ours, of_a_session in (
        (old.sessions, tables.sessions, []),
        (old.events, tables.events, [sa.exists().where(old.event_is_of_session)]),
    ):
        copied = sa.exists().where(*(ours.c[column.name] == column for column in theirs.primary_key))
        if await database.query(sa.select(theirs.c.id).where(~copied, *of_a_session).limit(1)):
            return True
    return False


async def ours_holds_data(database: Database) -> bool:
    exists = await revisions.current_revision(database) is not None
    return exists and await holds_data(database, tables.sessions, tables.app_states, tables.user_states)


async def current_record(database: Database) -> UpgradeRecord | None:
    """None if no upgrade has begun. The record's table comes with Alembic revision 0002."""
    has_table = (await revisions.current_revision(database) or "") >= "0002"
    return await database.read(ledger.read_record) if has_table else None


async def identify(database: Database, context: UpgradeContext, record: UpgradeRecord | None, report: Report) -> Report:
    """Fills in what is known even if this role may not read ADK's rows."""
    report.phase = record.phase.value if record else None
    report.layout = context.layout.name
    report.schema = context.layout.schema
    report.owner = await preflight.checks_for(context.layout).owner(database)
    report.added_columns = context.layout.added_columns
    return report


async def describe(database: Database, context: UpgradeContext, record: UpgradeRecord | None, report: Report) -> Report:
    """Fills in the phase, the layout, the counts and the rows set aside."""
    old = context.old
    await identify(database, context, record, report)
    report.next_command = report.next_command or NEXT_COMMAND.get(record.phase if record else None)
    events = await count(database, old.events)
    orphans = await count(database, old.events, ~sa.exists().where(old.event_is_of_session))
    found = {"sessions": await count(database, old.sessions), "events": events - orphans, "orphan_events": orphans}
    report.counts = (
        found | {state.name: await count(database, state.table) for state in old.shared.values()} | report.counts
    )
    has_key_list = (await revisions.current_revision(database) or "") >= "0003"
    if context.codec.keyring.first or (has_key_list and await holds_data(database, tables.keys)):
        report.notes.append(
            "ADK's own tables stay in clear text until `drop-legacy`. So do the mirrors that are written there."
        )
    if record:
        aside = tables.legacy_set_aside
        rows = await database.query(sa.select(aside.c.table_name, aside.c.row_key, aside.c.reason).limit(MOST_NAMED))
        named = [Problem(row.table_name, tuple(loads(row.row_key)), row.reason) for row in rows]
        report.set_aside = Findings(await count(database, aside), named)
    return report
