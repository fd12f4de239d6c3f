"""The command `status`."""

from session_store.database.base import Database
from session_store.events.codec import Codec
from session_store.events.encryption import Keyring
from session_store.legacy import preflight
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import find_layout, require_text_keys
from session_store.legacy.commands.facts import origin, survey, zones
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes.dry_run import DryRun
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.preflight.finding import TIME_ZONE, CommandKind, sees_every_row
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress, Progress

_COMMAND_AFTER = {Phase.FINISHED: CommandKind.DROP_LEGACY, Phase.ROLLING_BACK: CommandKind.ROLLBACK}
_REMOVE_BLOCKERS = "remove the blockers above, or accept those that allow it"
_NAME_THE_ZONE = "session-store upgrade --legacy-timezone ZONE URL"


async def status(url: str, *, legacy_timezone: str | None = None, progress: OnProgress | None = None) -> Report:
    """Reports how far an upgrade has come, and checks that the rest can be copied. It writes nothing.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        legacy_timezone: The time zone of the processes that wrote ADK's tables, such as `Europe/Berlin`. By default
            the zone that an earlier command recorded, or UTC if the server and the rows show that.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The layout, the phase, what is left to copy, the rows that cannot be read, and the next command.

    Raises:
        InvalidInputError: The URL or the time zone is not valid.
        UpgradeError: A key column of ADK's tables is not text.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        layout, record = await find_layout(database), await survey.current_record(database)
        if layout is None:
            ready = await revisions.is_current(database)
            ours = f"The store's tables are {'ready' if ready else 'missing, or older than this code'}."
            return Report(
                phase=record.phase.value if record else None,
                notes=["There are no ADK tables here.", ours],
                next_command=None if ready else survey.NEXT_COMMAND[None],
            )
        require_text_keys(layout)
        assumed = record or UpgradeRecord(Phase.COPYING)
        assumed = assumed._replace(timezone=legacy_timezone or assumed.timezone)
        if is_back_again := assumed.phase is Phase.DROPPED:
            assumed = assumed._replace(phase=Phase.COPYING)
        context, report = UpgradeContext(layout, assumed, Codec(keyring=Keyring.parse(None))), Report()
        if is_back_again:
            report.notes.append(survey.BACK_AGAIN)
            report.next_command = survey.NEXT_COMMAND[None]
        kind = _COMMAND_AFTER.get(context.phase, CommandKind.UPGRADE)
        found = await preflight.findings(database, layout, kind)
        if kind.copies and sees_every_row(found):
            found += await origin.findings(database, context)
        report.preflight = sorted(found, key=lambda finding: not finding.is_blocker)
        if sees_every_row(report.preflight):
            await survey.describe(database, context, record, report)
            await _add_what_is_left(database, context, report, Progress(progress), begun=record is not None)
        else:
            await survey.identify(database, context, record, report)
    if blockers := {finding.code for finding in report.preflight if finding.is_blocker}:
        report.next_command = _NAME_THE_ZONE if blockers == {TIME_ZONE} else _REMOVE_BLOCKERS
    return report


async def _add_what_is_left(
    database: Database, context: UpgradeContext, report: Report, progress: Progress, *, begun: bool
) -> None:
    fenced = await fence.is_up(database)
    if context.phase is Phase.FINISHED and not fenced:
        report.notes.append("The fence is missing, or this role cannot see it: 1.x could still write to ADK's tables.")
        report.next_command = "session-store upgrade URL"
    if context.phase in (*SETTLED_PHASES, Phase.ROLLING_BACK):
        return
    if not any(finding.code == TIME_ZONE for finding in report.preflight):
        report.notes += (await zones.judge(database, context)).require(forced=True)
    encoding = await preflight.narrow_encoding(database, context.layout)
    await DryRun(database, context, report, encoding, begun=begun).run(progress)
    report.preflight += encoding.findings() if encoding else []
    step = "`finish`" if context.phase is Phase.LIVE else "An upgrade"
    report.notes.append(
        f"{step} copies what is left to the store_ tables, fences ADK's tables and verifies. No old row changes."
    )
    if fenced:
        report.notes.append(
            "The fence is up, so 1.x cannot write: `upgrade` or `finish` is running, or was interrupted. "
            "If it was, repeat it or roll back."
        )
    if report.unreadable.count:
        report.next_command = "repair the unreadable rows, or add --set-aside to session-store upgrade URL"
