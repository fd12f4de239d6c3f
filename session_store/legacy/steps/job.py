"""The order of the steps in each command, and the changes of phase between them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.pacing import Pace
from session_store.errors import InvalidInputError, StoreError, UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import Keyring
from session_store.legacy.adk_tables import fence, times
from session_store.legacy.adk_tables.encode import parse_version
from session_store.legacy.adk_tables.layouts import METADATA_TABLE, TABLE_NAMES, Layout, find_layout, require_text_keys
from session_store.legacy.preflight import Command, Finding
from session_store.legacy.steps import indexing, origin, placing, rollback, status, survey, workers, zones
from session_store.legacy.steps.batches import Crew, sessions_at_once
from session_store.legacy.steps.copy import Copier
from session_store.legacy.steps.finishing import Finishing
from session_store.legacy.steps.reports import OnProgress, Progress, Report
from session_store.legacy.steps.verify import Verifier
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage import key_list, tables
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.schema import revisions


class Job:
    """One command on one database."""

    def __init__(
        self,
        database: Database,
        progress: OnProgress | None,
        *,
        set_aside: bool = False,
        recopy: bool = False,
        force_timezone: bool = False,
        max_events_per_second: float | None = None,
        jobs: int | None = 1,
        url: str = "",
    ) -> None:
        """Worker processes connect to `url`. None for `jobs` chooses their number."""
        self._database = database
        self._codec = Codec(keyring=Keyring.parse(None))
        self._progress = Progress(progress)
        self._set_aside = set_aside
        self._recopy = recopy
        self._force_timezone = force_timezone
        self._pace = Pace(max_events_per_second)
        self._jobs = workers.checked_jobs(jobs, rate_limited=max_events_per_second is not None)
        self._url = url
        self._workers: list[workers.Worker] = []
        self._warnings: list[Finding] = []
        database.on_blocked = self._progress.blocked_by

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Waits until no other command is changing this database, and keeps others waiting."""
        # Named for the schema of ADK's tables, however the URL spells it.
        layout = await find_layout(self._database)
        place = layout.schema if layout else self._database.schema
        async with self._database.exclusive_job(
            place, lambda: self._progress.begin("Waiting for another run").advance(0)
        ):
            yield

    @contextlib.asynccontextmanager
    async def _with_workers(self, layout: Layout) -> AsyncIterator[None]:
        """Entered right after the preflight, so that they import ADK while the tables and the index are made."""
        async with workers.started(self._url, self._database, layout, self._jobs) as self._workers:
            yield

    async def _started(self, *, reading_only: bool = False) -> tuple[Layout, UpgradeRecord]:
        layout, record = await find_layout(self._database), await survey.current_record(self._database)
        if layout is None or (record and record.phase is Phase.DROPPED):
            raise UpgradeError(f"{self._database.name} has none of ADK's tables: they were dropped, or never there.")
        if record is None:
            raise UpgradeError("No upgrade has begun in this database. Run `session-store upgrade URL`.")
        await (revisions.require_current if reading_only else revisions.upgrade_to_head)(self._database)
        return layout, record

    async def _preflight(self, layout: Layout, record: UpgradeRecord, command: Command) -> None:
        context = UpgradeContext(layout, record, self._codec)
        self._warnings = await status.require_no_blocker(self._database, context, command, self._progress)

    async def _step(self, name: str, table: sa.Table) -> Progress:
        return self._progress.begin(name, await survey.count(self._database, table))

    async def upgrade(
        self, run_revisions: Callable[[], Awaitable[None]], live: bool, timezone: str | None, adk_version: str | None
    ) -> Report:
        database = self._database
        if live and self._recopy:
            raise InvalidInputError("--recopy needs the fence, so it cannot go with --live. Give it to `finish`.")
        times.zone_named(timezone)
        parse_version(adk_version or "1.0")
        if await find_layout(database) is None:
            record = await survey.current_record(database)
            if record and timezone not in (None, record.timezone or "UTC"):
                raise UpgradeError(
                    f"ADK's tables are gone, so their times cannot be read again as {timezone}. "
                    "Leave --legacy-timezone out, or upgrade a restored backup."
                )
            await run_revisions()
            return Report(
                record.phase.value if record else None,
                notes=["There are no ADK tables here.", "The store's tables are ready."],
            )
        async with self.alone(), contextlib.AsyncExitStack() as stack:
            layout, before = await find_layout(database), await survey.current_record(database)
            if layout is None or (before and before.phase in SETTLED_PHASES):
                if layout and before:
                    await self._with_options(layout, before, timezone, None)
                await run_revisions()
                return await self._already_finished(layout, before)
            record = await self._starting_record(layout, before, timezone, adk_version)
            await self._preflight(layout, record, Command.UPGRADE_LIVE if live else Command.UPGRADE)
            await stack.enter_async_context(self._with_workers(layout))
            context = UpgradeContext(layout, record, self._codec)
            overruled = self._force_timezone or zones.was_accepted(before, record.timezone)
            notes = await origin.check_writer(database, context, live=live)
            notes += await zones.check_zone(database, context, record.timezone, overruled=overruled)
            await placing.create_tables(database, run_revisions, begun=before is not None)
            if before is None and await survey.ours_holds_data(database):
                return await self._beside_a_store_in_use(layout, record, live)
            if live or record.phase is Phase.LIVE:
                record = await self._with_mirror_zone(layout, record)
            await ledger.save_record(database, record, was=before.phase if before else None)
            report = await (self._copy_live(layout, record) if live else self._finish(layout, record))
            report.notes[:0] = notes
            return report

    async def _already_finished(self, layout: Layout | None, record: UpgradeRecord | None) -> Report:
        report = Report(record.phase.value if record else None, notes=["The upgrade is already finished."])
        if layout and record and record.phase is Phase.FINISHED:
            if not await fence.is_up(self._database):
                await fence.put_up(self._database)
                report.notes.append("The fence was missing, and is up again.")
                report.next_command = "session-store verify URL, to see whether 1.x wrote meanwhile"
            await survey.describe(self._database, UpgradeContext(layout, record, self._codec), record, report)
        return report

    async def _starting_record(
        self, layout: Layout, before: UpgradeRecord | None, zone: str | None, version: str | None
    ) -> UpgradeRecord:
        require_text_keys(layout)
        if before and before.phase is Phase.ROLLING_BACK:
            raise UpgradeError("A rollback was cut off. Run `session-store rollback URL` to its end first.")
        record = await self._with_options(layout, before or UpgradeRecord(Phase.COPYING), zone, version)
        return record._replace(phase=Phase.COPYING) if record.phase is Phase.ROLLED_BACK else record

    async def _with_options(
        self, layout: Layout, record: UpgradeRecord, zone: str | None, version: str | None
    ) -> UpgradeRecord:
        if version and parse_version(version) < parse_version(layout.oldest_reader) and not layout.pickled:
            raise InvalidInputError(
                f"ADK {version} cannot read {layout.name} tables. Name {layout.oldest_reader} or later."
            )
        if zone and layout.pickled and await self._has_copies():
            zones.refuse_change(record, zone)
        zone = zone or record.timezone or ("UTC" if self._force_timezone else None)
        return record._replace(timezone=zone, adk_version=version or record.adk_version)

    async def _has_copies(self) -> bool:
        begun = await survey.current_record(self._database) is not None
        return begun and await survey.holds_data(self._database, tables.legacy_sessions)

    async def _with_mirror_zone(self, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
        """Mirrors are written in the old application's local time, so that it sorts them among its own events."""
        if record.timezone or layout.pickled:
            return record
        return record._replace(
            timezone=await zones.zone_of_last_writer(self._database, UpgradeContext(layout, record, self._codec))
        )

    async def _beside_a_store_in_use(self, layout: Layout, record: UpgradeRecord, live: bool) -> Report:
        if live or await survey.old_holds_data(self._database, UpgradeContext(layout, record, self._codec)):
            raise UpgradeError(
                "The store already has sessions of its own beside ADK's tables, and the two may clash. Run "
                "`session-store export`, `alembic -x force=true downgrade base`, the upgrade, "
                "and then `session-store import`."
            )
        await fence.put_up(self._database)
        record = await ledger.save_record(self._database, record._replace(phase=Phase.FINISHED), was=None)
        return await survey.describe(self._database, UpgradeContext(layout, record, self._codec), record, Report())

    async def _indexed(self, layout: Layout, record: UpgradeRecord) -> tuple[Layout, UpgradeRecord]:
        self._progress.begin("Indexing")
        record = await indexing.ensure(self._database, layout, record)
        return await find_layout(self._database) or layout, record

    async def _copy(self, context: UpgradeContext) -> Copier:
        if self._codec.keyring.first:
            # Listed first, or one batch could take another's encrypted rows for clear text that was there before.
            await self._database.run(lambda tx: key_list.key_to_write_with(tx, self._codec.keyring), Mode.YIELDING)
        crew = Crew(self._workers, await sessions_at_once(self._database, context))
        copier = Copier(self._database, context, set_aside=self._set_aside, pace=self._pace, crew=crew)
        await copier.everything(await self._step("Copying", context.old.sessions))
        return copier

    async def _copy_live(self, layout: Layout, record: UpgradeRecord) -> Report:
        report = Report()
        await self._lift_unless_finished(report)
        # `live` tells the team to deploy, so the index is there first.
        layout, record = await self._indexed(layout, record)
        record = await ledger.save_record(self._database, record._replace(phase=Phase.LIVE), was=record.phase)
        context = UpgradeContext(layout, record, self._codec)
        await rollback.mirror_again_for_older_release(self._database, context)
        return await self._report(context, record, await self._copy(context), report)

    async def _lift_unless_finished(self, report: Report) -> None:
        def lift(connection: sa.Connection) -> bool:
            # Read afresh: the change to FINISHED may have been committed just before an error, or by another command.
            record = ledger.lock_record(connection)
            if lifting := record is None or record.phase not in (Phase.FINISHED, Phase.ROLLING_BACK):
                fence.lift(connection, self._database.prefix)
            return lifting

        if await self._database.connected(lift, Mode.YIELDING):
            await self._remove_triggers(report)

    async def _remove_triggers(self, report: Report) -> None:
        if not await fence.remove(self._database, patiently=False):
            report.notes.append(
                "The fence is lifted. A long reader, such as a backup, kept its triggers from being dropped. They let "
                "every write through, and repeating this command drops them."
            )

    async def finish(self) -> Report:
        async with self.alone():
            layout, record = await self._started()
            if record.phase is Phase.FINISHED:
                return await self._already_finished(layout, record)
            if record.phase not in (Phase.COPYING, Phase.LIVE):
                raise UpgradeError("The upgrade was rolled back. Run `session-store upgrade URL` to begin again.")
            await self._preflight(layout, record, Command.UPGRADE)
            async with self._with_workers(layout):
                return await self._finish(layout, record)

    async def _finish(self, layout: Layout, record: UpgradeRecord) -> Report:
        database, report = self._database, Report()
        layout, record = await self._indexed(layout, record)
        context, finished = UpgradeContext(layout, record, self._codec), record._replace(phase=Phase.FINISHED)

        def finish(connection: sa.Connection) -> None:
            ledger.write_record(connection, finished, database.prefix, record.phase)
            if not fence.stands(connection, database.prefix):
                raise UpgradeError("The fence was taken down during the verification. Repeat the command.")

        try:
            copier = await self._copy(context)
            finishing = Finishing(database, context, copier, self._progress)
            if not copier.problems.count:
                await finishing.before_the_fence()
            if not copier.problems.count:
                await finishing.behind_the_fence(report, recopy=self._recopy)
            if not copier.problems.count and report.ok:
                await database.connected(finish, Mode.YIELDING)
                record = finished
                self._progress.begin("Counting")
                report.notes.append("Verified. ADK's tables are fenced: an old release can read them, but not write.")
        finally:
            await self._lift_unless_finished(report)
        return await self._report(context, record, copier, report)

    async def _report(self, context: UpgradeContext, record: UpgradeRecord, copier: Copier, report: Report) -> Report:
        report.preflight = self._warnings
        report.unreadable = copier.problems
        report.counts["events_copied"] = copier.events
        report.notes += [
            f"{owner!r} and {spelling!r} shared one row of state under the database's collation. Each now has its own."
            for owner, spelling in list(copier.sharing.items())[:100]
        ]
        if report.unreadable.count:
            report.next_command = "repair the unreadable rows and repeat this command, or add --set-aside"
        elif report.differences.count:
            report.next_command = "restore the rows that differ and repeat this command, or add --recopy"
        return await survey.describe(self._database, context, record, report)

    async def verify(self) -> Report:
        layout, record = await self._started(reading_only=True)
        context = UpgradeContext(layout, record, self._codec)
        verifier = Verifier(self._database, context, settled=record.phase in (Phase.FINISHED, Phase.ROLLING_BACK))
        await verifier.everything(await self._step("Verifying", context.old.sessions))
        await verifier.totals()
        report = Report(differences=verifier.differences)
        if report.ok:
            report.notes.append("Every event and every state in ADK's tables equals its copy.")
        elif record.phase is Phase.FINISHED:
            report.next_command = "restore the rows that differ from a backup"
        else:
            report.notes.append("What 1.x wrote since the last copy shows as a difference too.")
        return await survey.describe(self._database, context, record, report)

    async def rollback(self, adk_version: str | None, timezone: str | None) -> Report:
        database = self._database
        layout, record = await self._started()
        await self._preflight(layout, record, Command.ROLLBACK)
        record = await self._with_mirror_zone(layout, await self._with_options(layout, record, timezone, adk_version))
        context, written = UpgradeContext(layout, record, self._codec), 0
        report = Report(preflight=self._warnings)
        of_typescript = await origin.writer(database, context) is origin.Sdk.TYPESCRIPT

        async def write_back(step: str) -> int:
            if of_typescript:
                await origin.refuse_writing_back(database, context)
            # For TypeScript only shared state is left, and it waits until the service can add no event.
            if of_typescript and record.phase is Phase.FINISHED:
                return 0
            return await rollback.write_back(database, context, await self._step(step, tables.sessions))

        if record.phase is not Phase.ROLLING_BACK:
            await ledger.save_record(database, record, was=record.phase)
        # As much as can be done while the service still runs. A value that is too long stops the rollback here.
        await rollback.mirror_again_for_older_release(database, context)
        if record.phase is Phase.FINISHED:
            written += await write_back("Writing back")
            record = await ledger.save_record(database, record._replace(phase=Phase.ROLLING_BACK), was=record.phase)
        rolled_back = record._replace(phase=Phase.ROLLED_BACK)

        def hand_over(connection: sa.Connection) -> None:
            ledger.write_record(connection, rolled_back, database.prefix, record.phase)
            fence.lift(connection, database.prefix)

        try:
            if record.phase is Phase.ROLLING_BACK:
                written += await write_back("Catching up")
            await database.connected(hand_over, Mode.YIELDING)
        except BaseException:
            if record.phase is Phase.ROLLING_BACK:
                # The fence is still up, so the service can go on while the operator mends the cause.
                with contextlib.suppress(StoreError):
                    await ledger.save_record(database, record._replace(phase=Phase.FINISHED), was=record.phase)
            raise
        await self._remove_triggers(report)
        record = await indexing.stop_listing_keys(database, layout, rolled_back)
        report.counts["events_written_back"] = written
        report.paused_workflows = await rollback.paused_workflows(database)
        report.notes.append(
            f"ADK {context.adk_version} and later can use the old tables. The store keeps the 2.x fields."
        )
        return await survey.describe(database, UpgradeContext(layout, record, self._codec), record, report)

    async def before_downgrade(self, *, to_base: bool, force: bool) -> Report | None:
        """Rolls back. Refuses, unless forced, if dropping our tables would then destroy something."""
        database = self._database
        layout, record = await find_layout(database), await survey.current_record(database)
        remedy = "Export it first, then repeat with `-x force=true`."
        if layout is None or record is None or record.phase is Phase.DROPPED:
            exists = await revisions.current_revision(database) is not None
            if to_base and exists and not force and await survey.ours_holds_data(database):
                raise UpgradeError(f"The store holds data that is in no ADK table, and this would destroy it. {remedy}")
            return None
        if not to_base:
            raise UpgradeError(
                "That Alembic revision has no table for the upgrade's phase. Downgrade to base, or not at all."
            )

        async def refuse_loss() -> None:
            lost = await rollback.sessions_with_2x_data(database, UpgradeContext(layout, record, self._codec))
            if lost.count:
                raise UpgradeError(
                    f"This would destroy 2.x-only data in {lost.count} sessions, such as {lost.rows[0]}. {remedy} "
                    "`session-store rollback URL` goes back without destroying it."
                )

        if not force:
            await refuse_loss()
        report = await self.rollback(None, None)
        if not force:
            await refuse_loss()  # Again, because the service could write until the rollback.
        await fence.remove(database, patiently=True)
        await layout.dialect.drop_index(database)
        return report

    async def drop_legacy(self) -> Report:
        database = self._database
        async with self.alone():
            record = await survey.current_record(database)
            if record is None or record.phase not in SETTLED_PHASES:
                raise UpgradeError(
                    "ADK's tables can only be dropped after a finished upgrade. Run `session-store status URL`."
                )
            await revisions.upgrade_to_head(database)
            report = Report()
            if record.phase is Phase.FINISHED and (layout := await find_layout(database)):
                await self._preflight(layout, record, Command.DROP_LEGACY)
                await fence.put_up(database)  # A restore may have left the triggers out.
                report = await self.verify()
                report.preflight = self._warnings
            if report.ok:
                await database.connected(lambda connection: self._drop(connection, record), Mode.YIELDING)
                await fence.remove(database, patiently=True)
                report.phase, report.next_command = Phase.DROPPED.value, None
                report.notes.append("ADK's tables are dropped.")
            return report

    def _drop(self, connection: sa.Connection, record: UpgradeRecord) -> None:
        prefix = self._database.prefix
        ledger.write_record(connection, record._replace(phase=Phase.DROPPED, keys_listed=0), prefix, record.phase)
        # Drop only tables with the fence's triggers: one without may be the application's own, under the same name.
        fenced = [table for table in TABLE_NAMES if fence.has_triggers(connection, prefix, table)]
        for table in (METADATA_TABLE, *fenced) if fenced else ():
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {prefix}{table}")
        for records in (
            tables.legacy_sessions,
            tables.legacy_mirrors,
            tables.legacy_event_keys,
            tables.legacy_set_aside,
        ):
            connection.execute(records.delete())
