"""The commands `upgrade` and `finish`. Each can be repeated, killed, and started twice at once."""

from collections.abc import Awaitable, Callable

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.pacing import Pace
from session_store.errors import InvalidInputError, UpgradeError
from session_store.legacy.adk_tables import fence, times
from session_store.legacy.adk_tables.encode import parse_release
from session_store.legacy.adk_tables.layouts import Layout, find_layout, require_text_keys
from session_store.legacy.commands import indexing, placing
from session_store.legacy.commands.facts import origin, survey, zones
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes import batches, workers, writing_back
from session_store.legacy.commands.passes.copying import Copier
from session_store.legacy.commands.passes.finishing import Finisher
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.preflight import CommandKind
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage import key_list
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress


async def upgrade(
    url: str,
    *,
    live: bool = False,
    legacy_timezone: str | None = None,
    force_timezone: bool = False,
    adk_version: str | None = None,
    set_aside: bool = False,
    recopy: bool = False,
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Creates the store's tables, copies ADK's into them, and then does what `finish` does.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        live: Turn the bridge on and stop after the copy, so that 1.x and 2.x share the sessions until `finish`.
        legacy_timezone: The time zone of the processes that wrote ADK's tables, such as `Europe/Berlin`. By default
            the zone that an earlier command recorded, or else UTC.
        force_timezone: Use that zone even if the stored times suggest another.
        adk_version: The oldest ADK release that must be able to load what we write to ADK's tables, such as `1.16`.
            By default the release that an earlier command recorded, or else the oldest that the tables allow.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Replace a session's copy if it differs from ADK's tables. It loses the fields that only 2.x has.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: Slows down the copy and the verification. Once the fence is up, they run at full speed.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), but only one for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, it names the rows that keep the upgrade from finishing.

    Raises:
        InvalidInputError: The URL, the time zone, the release or `jobs` is not valid, `recopy` is given with `live`,
            or several jobs with a rate limit.
        UpgradeError: The preflight found a blocker, the time zone does not fit the rows or an earlier copy, a key
            column is not text, a rollback is unfinished, the store has sessions already, or the SDK is not supported.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with placing.opened_beside_adk(url, create=True) as database:
        command = UpgradeCommand(database, progress, url, set_aside, recopy, max_events_per_second, jobs)
        return await command.upgrade(
            lambda: revisions.upgrade_to_head(database), live, legacy_timezone, force_timezone, adk_version
        )


async def finish(
    url: str,
    *,
    set_aside: bool = False,
    recopy: bool = False,
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Copies what is left, puts up the fence that stops 1.x from writing, verifies, and turns the bridge off.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Replace a session's copy if it differs from ADK's tables. It loses the fields that only 2.x has.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: Slows down the copy and the verification. Once the fence is up, they run at full speed.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), but only one for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, the phase is unchanged and the fence is lifted.

    Raises:
        InvalidInputError: The URL or `jobs` is not valid, or several jobs are given with a rate limit.
        UpgradeError: ADK's tables are missing, or the upgrade has not begun or was rolled back.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with placing.opened_beside_adk(url) as database:
        return await UpgradeCommand(database, progress, url, set_aside, recopy, max_events_per_second, jobs).finish()


class UpgradeCommand(RunningCommand):
    def __init__(
        self,
        database: Database,
        progress: OnProgress | None,
        url: str,
        set_aside: bool,
        recopy: bool,
        max_events_per_second: float | None,
        jobs: int | None,
    ) -> None:
        super().__init__(database, progress)
        self._url = url
        self._set_aside = set_aside
        self._recopy = recopy
        self._pace = Pace(max_events_per_second)
        self._jobs = workers.checked_jobs(jobs, rate_limited=max_events_per_second is not None)
        self._workers: list[workers.Worker] = []

    async def upgrade(
        self,
        run_revisions: Callable[[], Awaitable[None]],
        live: bool,
        zone: str | None,
        force_zone: bool,
        adk_version: str | None,
    ) -> Report:
        """`run_revisions` creates the store's tables. It is an argument because the `alembic` program has its own."""
        database = self.database
        if live and self._recopy:
            raise InvalidInputError(
                "--recopy only works once 1.x has stopped writing. Give it to `finish`, not --live."
            )
        times.zone_named(zone)
        parse_release(adk_version or "1.0")
        if await find_layout(database) is None:
            record = await survey.current_record(database)
            if record and zone not in (None, record.timezone or "UTC"):
                raise UpgradeError(
                    f"ADK's tables are gone, so their times cannot be read again as {zone}. "
                    "Leave --legacy-timezone out, or upgrade a restored backup."
                )
            await run_revisions()
            notes = ["There are no ADK tables here.", "The store's tables are ready."]
            return Report(record.phase.value if record else None, notes=notes)
        async with self.exclusive():
            layout, before = await find_layout(database), await survey.current_record(database)
            if layout is None or (before and before.phase in SETTLED_PHASES):
                if layout and before:
                    await self.with_options(layout, before, zone, None)  # Refuses another zone than the copy's.
                await run_revisions()
                return await self._already_finished(layout, before)
            require_text_keys(layout)
            if before and before.phase is Phase.ROLLING_BACK:
                raise UpgradeError("A rollback is unfinished. Run `session-store rollback URL` to complete it first.")
            record = await self.with_options(layout, before or UpgradeRecord(Phase.COPYING), zone, adk_version)
            record = record._replace(
                phase=Phase.COPYING if record.phase is Phase.ROLLED_BACK else record.phase,
                timezone=record.timezone or ("UTC" if force_zone else None),
            )
            await self.preflight(layout, record, CommandKind.UPGRADE_LIVE if live else CommandKind.UPGRADE)
            # Started this early, the workers import ADK while the tables and the index are being made.
            async with workers.started(self._url, database, layout, self._jobs) as self._workers:
                context = self.context(layout, record)
                forced = force_zone or zones.was_accepted(before, record.timezone)
                notes = await origin.check_sdk(database, context, live=live)
                notes += await zones.check_zone(database, context, record.timezone, forced=forced)
                await placing.create_tables(database, run_revisions, begun=before is not None)
                if before is None and await survey.ours_holds_data(database):
                    return await self._finish_without_a_copy(context, live)
                if live or record.phase is Phase.LIVE:
                    record = await self.with_mirror_zone(layout, record)
                await ledger.save_record(database, record, was=before.phase if before else None)
                report = await (self._copy_live(layout, record) if live else self._finish(layout, record))
                report.notes[:0] = notes
                return report

    async def finish(self) -> Report:
        async with self.exclusive():
            layout, record = await self.require_begun()
            if record.phase is Phase.FINISHED:
                return await self._already_finished(layout, record)
            if record.phase not in (Phase.COPYING, Phase.LIVE):
                raise UpgradeError("The upgrade was rolled back. Run `session-store upgrade URL` to begin again.")
            await self.preflight(layout, record, CommandKind.UPGRADE)
            async with workers.started(self._url, self.database, layout, self._jobs) as self._workers:
                return await self._finish(layout, record)

    async def _already_finished(self, layout: Layout | None, record: UpgradeRecord | None) -> Report:
        report = Report(record.phase.value if record else None, notes=["The upgrade is already finished."])
        if layout and record and record.phase is Phase.FINISHED:
            if not await fence.is_up(self.database):
                await fence.put_up(self.database)
                report.notes.append("The fence was missing, and is up again.")
                report.next_command = "session-store verify URL, to see whether 1.x wrote meanwhile"
            await survey.describe(self.database, self.context(layout, record), record, report)
        return report

    async def _finish_without_a_copy(self, context: UpgradeContext, live: bool) -> Report:
        """The store was in use before any upgrade. That is only safe if ADK's tables are empty, and stay so."""
        if live or await survey.old_holds_data(self.database, context):
            raise UpgradeError(
                "The store already has sessions, and the copy could overwrite them. Save them with "
                "`session-store export`, drop the store's tables with `alembic -x force=true downgrade base`, "
                "upgrade, and bring them back with `session-store import`."
            )
        await fence.put_up(self.database)
        record = await ledger.save_record(self.database, context.record._replace(phase=Phase.FINISHED), was=None)
        return await survey.describe(self.database, context, record, Report())

    async def _copy_live(self, layout: Layout, record: UpgradeRecord) -> Report:
        report = Report()
        await self._lift_fence_unless_finished(report)
        # The team deploys 2.x as soon as the phase is `live`, and the bridge is slow without the index.
        layout, record = await self._index(layout, record)
        record = await ledger.save_record(self.database, record._replace(phase=Phase.LIVE), was=record.phase)
        context = self.context(layout, record)
        await writing_back.mirror_again_for_older_release(self.database, context)
        return await self._report(context, record, await self._copy(context), report)

    async def _finish(self, layout: Layout, record: UpgradeRecord) -> Report:
        database, report = self.database, Report()
        layout, record = await self._index(layout, record)
        context, finished = self.context(layout, record), record._replace(phase=Phase.FINISHED)

        def record_as_finished(connection: sa.Connection) -> None:
            ledger.write_record(connection, finished, database.prefix, record.phase)
            if not fence.stands(connection, database.prefix):
                raise UpgradeError("The fence was taken down during the verification. Repeat the command.")

        try:
            copier = await self._copy(context)
            finisher = Finisher(copier, self.progress)
            if not copier.unreadable.count:
                await finisher.before_the_fence()
            if not copier.unreadable.count:
                await finisher.behind_the_fence(report, recopy=self._recopy)
            if not copier.unreadable.count and report.ok:
                await database.connected(record_as_finished, Mode.YIELDING)
                record = finished
                self.progress.begin("Counting")
                report.notes.append("Verified. ADK's tables are fenced: an old release can read them, but not write.")
        finally:
            await self._lift_fence_unless_finished(report)
        return await self._report(context, record, copier, report)

    async def _index(self, layout: Layout, record: UpgradeRecord) -> tuple[Layout, UpgradeRecord]:
        self.progress.begin("Indexing")
        record = await indexing.ensure(self.database, layout, record)
        return await find_layout(self.database) or layout, record

    async def _copy(self, context: UpgradeContext) -> Copier:
        database, keyring = self.database, self.codec.keyring
        if keyring.first:
            # Register the encryption key before any batch runs. Registering notes whether the store holds clear text,
            # and a batch that did so later would take the rows of another batch for that.
            await database.run(lambda tx: key_list.key_to_write_with(tx, keyring), Mode.YIELDING)
        batching = batches.Batching(self._workers, await batches.sessions_at_once(database, context), self._pace)
        copier = Copier(database, context, batching, set_aside=self._set_aside)
        await copier.everything(await self.begin_step("Copying", context.old.sessions))
        return copier

    async def _lift_fence_unless_finished(self, report: Report) -> None:
        def lift(connection: sa.Connection) -> bool:
            # Read the phase again: `finished` may have been committed just before an error, or by another command.
            record = ledger.lock_record(connection)
            if lifting := record is None or record.phase not in (Phase.FINISHED, Phase.ROLLING_BACK):
                fence.lift(connection, self.database.prefix)
            return lifting

        if await self.database.connected(lift, Mode.YIELDING):
            await self.drop_lifted_fence(report)

    async def _report(self, context: UpgradeContext, record: UpgradeRecord, copier: Copier, report: Report) -> Report:
        report.preflight = self.warnings
        report.unreadable = copier.unreadable
        report.counts["events_copied"] = copier.events
        report.notes += [
            f"{owner!r} and {spelling!r} shared one row of state, because the database compares them as equal. "
            "Each now has its own copy."
            for owner, spelling in list(copier.other_spellings.items())[:100]
        ]
        if report.unreadable.count:
            report.next_command = "repair the unreadable rows and repeat this command, or add --set-aside"
        elif report.differences.count:
            report.next_command = "restore the rows that differ and repeat this command, or add --recopy"
        return await survey.describe(self.database, context, record, report)
