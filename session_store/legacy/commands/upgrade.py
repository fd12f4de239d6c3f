"""The commands `upgrade` and `finish`. Each can be repeated, killed, and started twice at once."""

from collections.abc import Awaitable, Callable, Iterable

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.pacing import Pace
from session_store.errors import InvalidInputError, UpgradeError
from session_store.legacy.adk_tables import fence, times
from session_store.legacy.adk_tables.encode import parse_release
from session_store.legacy.adk_tables.layouts import Layout, find_layout, require_text_keys
from session_store.legacy.commands import indexing, placing
from session_store.legacy.commands.facts import origin, releases, survey, zones
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes import batches, merging, workers, writing_back
from session_store.legacy.commands.passes.comparing import Verifier
from session_store.legacy.commands.passes.copying import Copier
from session_store.legacy.commands.passes.finishing import Finisher
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.preflight import CommandKind
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage import key_list
from session_store.storage.phases import Phase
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
    accept: Iterable[str] = (),
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Creates the store's tables, copies ADK's into them, and then does what `finish` does.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        live: Turn the bridge on and stop after the copy, so that 1.x and 2.x share the sessions until `finish`.
        legacy_timezone: The time zone of the processes that wrote ADK's tables, such as `Europe/Berlin`. By default
            the zone that an earlier command recorded, or UTC if the server and the rows show that.
        force_timezone: Use that zone even if the stored times suggest another.
        adk_version: The oldest ADK release that must be able to load what we write to ADK's tables, such as `1.16`.
            By default the release that an earlier command recorded, or the one that the newest rows show.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Replace a session's copy if it differs from ADK's tables. It loses the fields that only 2.x has.
        accept: The codes of the [preflight's](preflight.md) blockers whose loss you take on purpose.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: Slows down the copy and the verification. Once the fence is up, they run at full speed.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), but only one for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, it names the rows that keep the upgrade from finishing.

    Raises:
        InvalidInputError: The URL, the time zone, the release, a code or `jobs` is not valid, `recopy` is given with
            `live`, or several jobs with a rate limit.
        UpgradeError: The preflight found a blocker, the time zone or the release must be named, the zone does not
            fit the rows or an earlier copy, a key column is not text, a rollback is unfinished, the store's sessions
            conflict with ADK's, or the SDK is not supported.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with placing.opened_beside_adk(url, create=True) as database:
        command = UpgradeCommand(database, progress, url, set_aside, recopy, accept, max_events_per_second, jobs)
        return await command.upgrade(
            lambda: revisions.upgrade_to_head(database, command.accepted),
            live,
            legacy_timezone,
            force_timezone,
            adk_version,
        )


async def finish(
    url: str,
    *,
    set_aside: bool = False,
    recopy: bool = False,
    accept: Iterable[str] = (),
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Copies what is left, puts up the fence that stops 1.x from writing, verifies, and turns the bridge off.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Replace a session's copy if it differs from ADK's tables. It loses the fields that only 2.x has.
        accept: The codes of the [preflight's](preflight.md) blockers whose loss you take on purpose.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: Slows down the copy and the verification. Once the fence is up, they run at full speed.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), but only one for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, the phase is unchanged and the fence is lifted.

    Raises:
        InvalidInputError: The URL, a code or `jobs` is not valid, or several jobs are given with a rate limit.
        UpgradeError: The preflight found a blocker, the time zone is in doubt, ADK's tables are missing, or the upgrade
            has not begun or was rolled back.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with placing.opened_beside_adk(url) as database:
        return await UpgradeCommand(
            database, progress, url, set_aside, recopy, accept, max_events_per_second, jobs
        ).finish()


class UpgradeCommand(RunningCommand):
    def __init__(
        self,
        database: Database,
        progress: OnProgress | None,
        url: str,
        set_aside: bool,
        recopy: bool,
        accept: Iterable[str],
        max_events_per_second: float | None,
        jobs: int | None,
    ) -> None:
        super().__init__(database, progress, accept)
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
            if layout is None or (before and before.phase is Phase.FINISHED):
                if layout and before:
                    await self.with_options(layout, before, zone, None)  # Refuses another zone than the copy's.
                await run_revisions()
                return await self._already_finished(layout, before)
            require_text_keys(layout)
            if before and before.phase is Phase.ROLLING_BACK:
                raise UpgradeError("A rollback is unfinished. Run `session-store rollback URL` to complete it first.")
            record = before or UpgradeRecord(Phase.COPYING)
            if record.phase in (Phase.ROLLED_BACK, Phase.DROPPED):
                # The old application may have moved to another release since one was recorded.
                record = record._replace(phase=Phase.COPYING, adk_version=None)
            record = await self.with_options(layout, record, zone, adk_version)
            record = record._replace(timezone=record.timezone or ("UTC" if force_zone else None))
            await self.preflight(layout, record, CommandKind.UPGRADE_LIVE if live else CommandKind.UPGRADE)
            # Started this early, the workers import ADK while the tables and the index are being made.
            async with workers.started(self._url, database, layout, self._jobs) as self._workers:
                notes = await origin.check_sdk(database, self.context(layout, record), live=live)
                forced = force_zone or zones.was_accepted(before, record.timezone)
                record, about_the_zone = await self.with_zone_checked(layout, record, forced=forced)
                if live:
                    record = await self._for_mirrors(layout, record, begun=before is not None)
                await run_revisions()
                if before.phase is Phase.DROPPED if before else await survey.ours_holds_data(database):
                    report = await self._merge(layout, record, before, live)
                else:
                    if before is None:
                        await placing.give_rights_of_adk(database)
                    await ledger.save_record(database, record, was=before.phase if before else None)
                    report = await (self._copy_live(layout, record) if live else self._finish(layout, record))
                report.notes[:0] = [*notes, *about_the_zone]
                return report

    async def _for_mirrors(self, layout: Layout, record: UpgradeRecord, *, begun: bool) -> UpgradeRecord:
        if record.adk_version is None:
            judged = await releases.judge(self.database, self.context(layout, record), begun=begun)
            if judged.doubt:
                raise judged.question()
            record = record._replace(adk_version=judged.release)
        return await self.with_mirror_zone(layout, record)

    async def finish(self) -> Report:
        async with self.exclusive():
            layout, record = await self.require_begun()
            if record.phase is Phase.FINISHED:
                return await self._already_finished(layout, record)
            if record.phase not in (Phase.COPYING, Phase.LIVE):
                raise UpgradeError("The upgrade was rolled back. Run `session-store upgrade URL` to begin again.")
            await self.preflight(layout, record, CommandKind.UPGRADE)
            async with workers.started(self._url, self.database, layout, self._jobs) as self._workers:
                record, _ = await self.with_zone_checked(layout, record, forced=record.timezone is not None)
                return await self._finish(layout, record)

    async def _already_finished(self, layout: Layout | None, record: UpgradeRecord | None) -> Report:
        report = Report(record.phase.value if record else None, notes=["The upgrade is already finished."])
        if layout and record and record.phase is Phase.FINISHED:
            if await fence.mend(self.database):
                report.notes.append("The fence was missing or broken, and is up again.")
                await self._verify_beside_the_service(self.context(layout, record), report)
                if not report.ok:
                    report.next_command = "session-store verify URL, once the rows that differ are restored"
            await survey.describe(self.database, self.context(layout, record), record, report)
        return report

    async def _verify_beside_the_service(self, context: UpgradeContext, report: Report) -> None:
        verifier = Verifier(self.database, context, finished=True)
        await verifier.everything(await self.begin_step("Verifying", context.old.sessions))
        await verifier.totals()
        report.differences = verifier.differences

    async def _merge(self, layout: Layout, record: UpgradeRecord, before: UpgradeRecord | None, live: bool) -> Report:
        """For a store that was in use before any upgrade, or whose ADK tables have come back after `drop-legacy`."""
        database, report = self.database, Report()
        if live:
            raise UpgradeError("The store already has sessions of its own, which 1.x cannot share. Leave --live out.")
        self.refuse_blockers(await merging.conflicts(database, self.context(layout, record)))
        # In this phase the service goes on by itself, and `drop-legacy` refuses to touch ADK's tables.
        record = await ledger.save_record(database, record._replace(phase=Phase.DROPPED), was=before and before.phase)
        layout, record = await self._index(layout, record)
        context = self.context(layout, record)
        merger = merging.Merger(database, context, set_aside=self._set_aside)
        try:
            await fence.put_up(database)
            await merger.everything(await self.begin_step("Copying", context.old.sessions))
            if not merger.unreadable.count:
                await self._verify_beside_the_service(context, report)
            if not merger.unreadable.count and report.ok:
                record = await self._record_as_finished(record, report)
        finally:
            await self._lift_fence_unless_finished(report)
        return await self._report(context, record, merger, report)

    async def _copy_live(self, layout: Layout, record: UpgradeRecord) -> Report:
        report = Report()
        await self._lift_fence_unless_finished(report)
        # The team deploys 2.x as soon as the phase is `live`, and the bridge is slow without the index.
        layout, record = await self._index(layout, record)
        record = await ledger.save_record(self.database, record._replace(phase=Phase.LIVE), was=record.phase)
        context = self.context(layout, record)
        await writing_back.mirror_again(self.database, context)
        report.notes.append(f"The service's events are mirrored for ADK {context.adk_version}.")
        return await self._report(context, record, await self._copy(context), report)

    async def _finish(self, layout: Layout, record: UpgradeRecord) -> Report:
        report = Report()
        layout, record = await self._index(layout, record)
        context = self.context(layout, record)
        try:
            copier = await self._copy(context)
            finisher = Finisher(copier, self.progress)
            if not copier.unreadable.count:
                await finisher.before_the_fence()
            if not copier.unreadable.count:
                await finisher.behind_the_fence(report, recopy=self._recopy)
            if not copier.unreadable.count and report.ok:
                record = await self._record_as_finished(record, report)
        finally:
            await self._lift_fence_unless_finished(report)
        return await self._report(context, record, copier, report)

    async def _record_as_finished(self, record: UpgradeRecord, report: Report) -> UpgradeRecord:
        prefix, finished = self.database.prefix, record._replace(phase=Phase.FINISHED)

        def write(connection: sa.Connection) -> None:
            ledger.write_record(connection, finished, prefix, record.phase)
            if not fence.stands(connection, prefix):
                raise UpgradeError("The fence was taken down during the verification. Repeat the command.")

        await self.database.connected(write, Mode.YIELDING)
        self.progress.begin("Counting")
        report.notes.append("Verified. ADK's tables are fenced: an old release can read them, but not write.")
        return finished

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
