"""The command `rollback`, which `alembic downgrade` runs too before it drops the store's tables."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Row
from session_store.errors import StoreError, UpgradeError
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.encode import parse_release
from session_store.legacy.adk_tables.layouts import Layout
from session_store.legacy.commands import indexing
from session_store.legacy.commands.facts import origin, releases, survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes import writing_back
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.preflight import CommandKind
from session_store.legacy.preflight.finding import UNFINISHED_RUNS, blocker
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeRecord
from session_store.storage import backlog, tables
from session_store.storage.phases import Phase
from session_store.storage.runs import run_rows
from session_store.telemetry.progress import OnProgress
from session_store.terminal import printable

# How long it waits for a moment at which no run is under way.
_SECONDS_FOR_RUNS = 10.0


async def rollback(
    url: str,
    *,
    adk_version: str | None = None,
    legacy_timezone: str | None = None,
    accept: Iterable[str] = (),
    progress: OnProgress | None = None,
) -> Report:
    """Writes newer events and state back to ADK's tables, and lifts the fence. The store's tables stay.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        adk_version: The oldest ADK release that must be able to load what we write to ADK's tables, such as `1.16`.
            By default the release that an earlier command recorded, or the one that the newest rows show.
        legacy_timezone: The time zone of the processes that wrote ADK's tables, such as `Europe/Berlin`. By default
            the zone that the upgrade used, or that the rows show.
        accept: With `unfinished-runs`, go on although runs are unfinished. The old application does not finish them.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report, whose `paused_workflows` names what 1.x cannot resume.

    Raises:
        InvalidInputError: The URL or the time zone is not valid, or the release cannot read these tables.
        UpgradeError: ADK's tables are missing, no upgrade has begun, the release or the time zone must be named, the
            copy used another time zone, a session does not fit ADK's tables, or runs are unfinished.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database, (command := RunningCommand(database, progress, accept)).exclusive():
        plan = await _plan(command, adk_version, legacy_timezone)
        return await _roll_back(command, plan, leaves_runs=UNFINISHED_RUNS in command.accepted)


class _Plan(NamedTuple):
    layout: Layout
    record: UpgradeRecord
    # Why no event can be written back. The rollback still works if the service has stored none.
    refusal: UpgradeError | None = None


async def _plan(command: RunningCommand, adk_version: str | None, zone: str | None) -> _Plan:
    """Settles the release and the time zone to write for, or raises. It changes no row."""
    database = command.database
    layout, record = await command.require_begun()
    await command.preflight(layout, record, CommandKind.ROLLBACK)
    record = await command.with_options(layout, record, zone, adk_version)
    context = command.context(layout, record)
    if sdk := await origin.other_sdk(database, context):
        refusal = UpgradeError(
            f"{sdk.message} Sessions have changed since the upgrade, and cannot be written back. "
            "Stay on the store, or export and delete the changed sessions and repeat the command."
        )
        return await _without_events(command, _Plan(layout, record, refusal))
    if record.adk_version is None:
        judged = await releases.judge(database, context, begun=True)
        if judged.doubt:
            return await _without_events(command, _Plan(layout, record, judged.question()))
        record = record._replace(adk_version=judged.release)
    context = command.context(layout, record)
    # Rows seldom tell one 2.x release from another. That only matters for an event with a field of a later one.
    if adk_version is None and parse_release(context.adk_version) >= releases.FIRST_2X:
        for problem in (await writing_back.sessions_of_a_later_release(database, context)).rows:
            doubt = f"ADK's tables are used by ADK {context.adk_version} or later, and it matters which: {problem}."
            raise releases.ReleaseVerdict(releases.INSTALLED, doubt).question()
    return _Plan(layout, await command.with_mirror_zone(layout, record))


async def _without_events(command: RunningCommand, plan: _Plan) -> _Plan:
    """Raises the plan's refusal if there is an event to write."""
    assert plan.refusal
    async for key in writing_back.sessions_to_write_back(command.database, command.context(plan.layout, plan.record)):
        raise UpgradeError(f"{plan.refusal} The first session to write back is the {key}.")
    if await survey.holds_data(command.database, tables.legacy_mirrors):
        raise plan.refusal
    return plan


def _require_none_unfinished(runs: Iterable[Row]) -> None:
    if unfinished := list(filter(run_rows.will_go_on, runs)):
        message = f"The old application would not finish these runs: {backlog.named(unfinished)}."
        remedy = f"Stop sending messages. {backlog.HOW_TO_END_RUNS}"
        raise UpgradeError(printable(f"It is not rolled back. {blocker(UNFINISHED_RUNS, message, remedy)}"))


async def _wait_for_runs(database: Database) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_RUNS
    while runs := list(filter(run_rows.will_go_on, await database.query(backlog.NOT_ENDED))):
        if time.monotonic() >= deadline or not any(map(run_rows.is_alive, runs)):
            _require_none_unfinished(runs)
        await asyncio.sleep(0.1)


async def _roll_back(command: RunningCommand, plan: _Plan, *, leaves_runs: bool) -> Report:
    database, (layout, record, refusal) = command.database, plan
    context, written = command.context(layout, record), 0
    report = Report(preflight=command.warnings)
    needs_runs_ended = not leaves_runs and record.phase in (Phase.LIVE, Phase.FINISHED, Phase.ROLLING_BACK)

    async def write_back(step: str) -> int:
        if refusal and record.phase is Phase.FINISHED:
            return 0  # Wait until the service can add no event, and then check again.
        if refusal:
            await _without_events(command, plan)
        return await writing_back.write_back(database, context, await command.begin_step(step, tables.sessions))

    if record.phase is not Phase.ROLLING_BACK:
        await ledger.save_record(database, record, was=record.phase)
    # Do most of the work while the service still runs. Then a value that does not fit causes no downtime.
    await writing_back.mirror_again(database, context)
    if record.phase is Phase.FINISHED:
        written += await write_back("Writing back")
    if needs_runs_ended:
        await _wait_for_runs(database)
    if record.phase is Phase.FINISHED:
        record = await ledger.save_record(database, record._replace(phase=Phase.ROLLING_BACK), was=record.phase)
    rolled_back = record._replace(phase=Phase.ROLLED_BACK)

    def hand_over_to_1x(connection: sa.Connection) -> None:
        ledger.write_record(connection, rolled_back, database.prefix, record.phase)
        if needs_runs_ended:  # One may have begun just before the phase changed.
            _require_none_unfinished(connection.execute(backlog.NOT_ENDED))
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
    if not (layout.has_event_data and parse_release(context.adk_version) >= releases.FIRST_2X):
        report.paused_workflows = await writing_back.paused_workflows(database)
    if not refusal:
        report.notes.append(f"The events are written for ADK {context.adk_version}. The store keeps every field.")
    if report.paused_workflows.count and layout.has_event_data:
        report.notes.append(
            f"If ADK 2.x is to use these tables, first repeat this command with --adk-version {releases.INSTALLED}. "
            "Otherwise it would run the finished nodes of those workflows again."
        )
    return await survey.describe(database, context, record, report)


async def before_downgrade(
    command: RunningCommand, adk_version: str | None, zone: str | None, *, force: bool
) -> Report:
    """Rolls back. Refuses, unless forced, if dropping the store's tables would then destroy something."""
    database, plan = command.database, await _plan(command, adk_version, zone)

    async def refuse_loss() -> None:
        context = command.context(plan.layout, plan.record)
        if not force and (lost := await writing_back.sessions_with_2x_data(database, context)).count:
            raise UpgradeError(
                f"This would destroy 2.x-only data in {lost.count} sessions, such as {lost.rows[0]}. Export it first, "
                "then repeat with `-x force=true`. `session-store rollback URL` goes back without destroying it."
            )

    await refuse_loss()
    report = await _roll_back(command, plan, leaves_runs=force)
    await refuse_loss()  # Again, because the service could write until the rollback.
    await fence.remove(database, wait=True)
    await plan.layout.dialect.drop_index(database)
    return report
