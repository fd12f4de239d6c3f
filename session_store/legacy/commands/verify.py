"""The commands `verify` and `drop-legacy`, which verifies before it drops anything."""

from collections.abc import Iterable

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import fence, stoppers
from session_store.legacy.adk_tables.layouts import METADATA_TABLE, TABLE_NAMES, find_layout
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes.comparing import Verifier
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.dialects import dialect_named
from session_store.legacy.preflight import CommandKind
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeRecord
from session_store.storage import tables
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress


async def verify(url: str, *, progress: OnProgress | None = None) -> Report:
    """Compares ADK's tables with the store's, event by event and state by state. It writes nothing.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report, whose `differences` names the rows that differ.

    Raises:
        InvalidInputError: The URL is not valid.
        UpgradeError: ADK's tables are missing, or no upgrade has begun.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        return await _verify(RunningCommand(database, progress))


async def _verify(command: RunningCommand) -> Report:
    layout, record = await command.require_begun(read_only=True)
    context = command.context(layout, record)
    verifier = Verifier(command.database, context, finished=record.phase in (Phase.FINISHED, Phase.ROLLING_BACK))
    await verifier.everything(await command.begin_step("Verifying", context.old.sessions))
    await verifier.totals()
    report = Report(differences=verifier.differences)
    if report.ok:
        report.notes.append("Every event and every state in ADK's tables equals its copy.")
    elif record.phase is Phase.FINISHED:
        report.next_command = "restore the rows that differ from a backup"
    else:
        report.notes.append("What 1.x wrote since the last copy shows as a difference too.")
    return await survey.describe(command.database, context, record, report)


async def drop_legacy(url: str, *, accept: Iterable[str] = (), progress: OnProgress | None = None) -> Report:
    """Verifies a finished upgrade once more, and drops ADK's tables. No rollback is possible afterwards.

    Two views take their place, so that an old process which starts later fails, and does not create them again.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        accept: The codes of the [preflight's](preflight.md) blockers whose loss you take on purpose.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report. If its `ok` is false, nothing was dropped.

    Raises:
        InvalidInputError: The URL or a code is not valid.
        UpgradeError: The upgrade is not finished, or the preflight found a blocker.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database, (command := RunningCommand(database, progress, accept)).exclusive():
        record = await survey.current_record(database)
        if record is None or record.phase not in SETTLED_PHASES:
            raise UpgradeError(
                "ADK's tables can only be dropped after a finished upgrade. Run `session-store status URL`."
            )
        await revisions.upgrade_to_head(database, command.accepted)
        report = Report()
        if layout := await find_layout(database):
            await command.require_begun()
            await command.preflight(layout, record, CommandKind.DROP_LEGACY)
            await fence.put_up(database)  # A database that was restored from a dump may lack the triggers.
            report = await _verify(command)
            report.preflight = command.warnings
        if report.ok:
            await database.connected(lambda connection: _drop(connection, database, record), Mode.YIELDING)
            await fence.remove(database, wait=True)
            report.phase, report.next_command = Phase.DROPPED.value, None
            report.notes.append("ADK's tables are dropped.")
        return report


def _drop(connection: sa.Connection, database: Database, record: UpgradeRecord) -> None:
    prefix = database.prefix
    ledger.write_record(connection, record._replace(phase=Phase.DROPPED, keys_listed=0), prefix, record.phase)
    # Drop only tables with the fence's triggers: one without may be the application's own, under the same name.
    fenced = [table for table in TABLE_NAMES if fence.has_triggers(connection, prefix, table)]
    doomed = [METADATA_TABLE, *fenced] if fenced else []
    if fenced:  # An old process may have made ADK's tables again after one of the views was dropped.
        stoppers.remove(connection, database.schema, prefix)
    for statement in dialect_named(connection.dialect.name).dropping(prefix, doomed):
        connection.exec_driver_sql(statement)
    stoppers.put_up(connection, database.schema, prefix)
    for ours in (tables.legacy_sessions, tables.legacy_mirrors, tables.legacy_event_keys, tables.legacy_set_aside):
        connection.execute(ours.delete())
