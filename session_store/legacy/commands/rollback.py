"""The command `rollback`, and the checks before `alembic downgrade` drops the store's tables."""

import contextlib

import sqlalchemy as sa

from session_store.database.base import Mode
from session_store.errors import StoreError, UpgradeError
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.legacy.commands import indexing
from session_store.legacy.commands.facts import origin, survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes import writing_back
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.preflight import CommandKind
from session_store.legacy.sync import ledger
from session_store.storage import tables
from session_store.storage.phases import Phase
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress


async def rollback(
    url: str, *, adk_version: str | None = None, legacy_timezone: str | None = None, progress: OnProgress | None = None
) -> Report:
    """Writes newer events and state back to ADK's tables, and lifts the fence. The store's tables stay.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        adk_version: The oldest ADK release that must be able to load what we write to ADK's tables, such as `1.16`.
            By default the release that an earlier command recorded, or else the oldest that the tables allow.
        legacy_timezone: The time zone of the processes that wrote ADK's tables, such as `Europe/Berlin`. By default
            the zone that an earlier command recorded, or else UTC.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report, whose `paused_workflows` names what 1.x cannot resume.

    Raises:
        InvalidInputError: The URL or the time zone is not valid, or the release cannot read these tables.
        UpgradeError: ADK's tables are missing, no upgrade has begun, the copy used another time zone, or a
            session does not fit ADK's tables.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database, (command := RunningCommand(database, progress)).exclusive():
        return await _roll_back(command, adk_version, legacy_timezone)


async def _roll_back(command: RunningCommand, adk_version: str | None, zone: str | None) -> Report:
    database = command.database
    layout, record = await command.require_begun()
    await command.preflight(layout, record, CommandKind.ROLLBACK)
    record = await command.with_mirror_zone(layout, await command.with_options(layout, record, zone, adk_version))
    context, written = command.context(layout, record), 0
    report = Report(preflight=command.warnings)
    of_typescript = await origin.sdk_of_tables(database, context) is origin.Sdk.TYPESCRIPT

    async def write_back(step: str) -> int:
        if of_typescript:
            async for key in writing_back.sessions_to_write_back(database, context):
                raise UpgradeError(
                    f"{origin.TYPESCRIPT.message} The {key} has changed since the upgrade, and cannot be written back. "
                    "Stay on the store, or export and delete the changed sessions and repeat the command."
                )
            if record.phase is Phase.FINISHED:
                return 0  # Write app and user state only after the second check, when the service can add no event.
        return await writing_back.write_back(database, context, await command.begin_step(step, tables.sessions))

    if record.phase is not Phase.ROLLING_BACK:
        await ledger.save_record(database, record, was=record.phase)
    # Do most of the work while the service still runs. Then a value that does not fit causes no downtime.
    await writing_back.mirror_again_for_older_release(database, context)
    if record.phase is Phase.FINISHED:
        written += await write_back("Writing back")
        record = await ledger.save_record(database, record._replace(phase=Phase.ROLLING_BACK), was=record.phase)
    rolled_back = record._replace(phase=Phase.ROLLED_BACK)

    def hand_over_to_1x(connection: sa.Connection) -> None:
        ledger.write_record(connection, rolled_back, database.prefix, record.phase)
        fence.lift(connection, database.prefix)

    try:
        if record.phase is Phase.ROLLING_BACK:
            written += await write_back("Catching up")
        await database.connected(hand_over_to_1x, Mode.YIELDING)
    except BaseException:
        if record.phase is Phase.ROLLING_BACK:
            # The fence is still up, so the service can go on while the operator fixes the cause.
            with contextlib.suppress(StoreError):
                await ledger.save_record(database, record._replace(phase=Phase.FINISHED), was=record.phase)
        raise
    await command.drop_lifted_fence(report)
    record = await indexing.stop_listing_keys(database, layout, rolled_back)
    report.counts["events_written_back"] = written
    report.paused_workflows = await writing_back.paused_workflows(database)
    report.notes.append(f"ADK {context.adk_version} and later can use the old tables. The store keeps the 2.x fields.")
    return await survey.describe(database, context, record, report)


async def before_downgrade(command: RunningCommand, *, to_base: bool, force: bool) -> Report | None:
    """Rolls back. Refuses, unless forced, if dropping the store's tables would then destroy something."""
    database = command.database
    layout, record = await find_layout(database), await survey.current_record(database)
    remedy = "Export it first, then repeat with `-x force=true`."
    if layout is None or record is None or record.phase is Phase.DROPPED:
        exists = await revisions.current_revision(database) is not None
        if to_base and exists and not force and await survey.ours_holds_data(database):
            raise UpgradeError(f"The store holds data that is in no ADK table, and this would destroy it. {remedy}")
        return None
    if not to_base:
        raise UpgradeError("That Alembic revision has no table for the upgrade's phase. Downgrade to base instead.")

    async def refuse_loss() -> None:
        if not force and (lost := await writing_back.sessions_with_2x_data(database, context)).count:
            raise UpgradeError(
                f"This would destroy 2.x-only data in {lost.count} sessions, such as {lost.rows[0]}. {remedy} "
                "`session-store rollback URL` goes back without destroying it."
            )

    context = command.context(layout, record)
    await refuse_loss()
    report = await _roll_back(command, None, None)
    await refuse_loss()  # Again, because the service could write until the rollback.
    await fence.remove(database, wait=True)
    await layout.dialect.drop_index(database)
    return report
