"""The steps of a move, in their order. Each command can be repeated, killed, and started twice at once."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import sqlalchemy as sa

from session_store import tables
from session_store.errors import InvalidInputError, UpgradeError
from session_store.legacy import fence, indexing, ledger, returning, survey, times, zones
from session_store.legacy.copying import Copier, old_sessions
from session_store.legacy.layouts import METADATA_TABLE, TABLE_NAMES, Layout, find_layout, require_text_keys
from session_store.legacy.ledger import Move, Record
from session_store.legacy.reduce import parse_version
from session_store.legacy.reports import OnProgress, Progress, Report
from session_store.legacy.verifying import Verifier
from session_store.storage import schema
from session_store.storage.connect import opened
from session_store.storage.database import Database, Mode
from session_store.storage.records import SETTLED_PHASES, Phase, SessionKey

_NO_OLD_TABLES = "There are no ADK tables here."


async def upgrade(
    url: str,
    *,
    live: bool = False,
    legacy_timezone: str | None = None,
    adk_version: str | None = None,
    set_aside: bool = False,
    recopy: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Creates our tables and copies ADK's. Then it fences and verifies, or with `live` leaves the bridge on."""
    async with opened(url, create=True) as database:
        job = Job(database, progress, set_aside=set_aside, recopy=recopy)
        return await job.upgrade(lambda: schema.upgrade_to_head(database), live, legacy_timezone, adk_version)


async def finish(
    url: str, *, set_aside: bool = False, recopy: bool = False, progress: OnProgress | None = None
) -> Report:
    """Catches up, fences ADK's tables, verifies, and turns the bridge off. If that fails, the fence is lifted."""
    async with opened(url) as database:
        return await Job(database, progress, set_aside=set_aside, recopy=recopy).finish()


async def verify(url: str, *, progress: OnProgress | None = None) -> Report:
    """Compares ADK's tables with ours. It writes nothing."""
    async with opened(url) as database:
        return await Job(database, progress).verify()


async def rollback(
    url: str, *, adk_version: str | None = None, legacy_timezone: str | None = None, progress: OnProgress | None = None
) -> Report:
    """Writes newer events and state back for `adk_version` to read, and lifts the fence. Our tables stay."""
    async with opened(url) as database:
        job = Job(database, progress)
        async with job.alone():
            return await job.rollback(adk_version, legacy_timezone)


async def drop_legacy(url: str, *, progress: OnProgress | None = None) -> Report:
    """Verifies a finished upgrade once more, and drops ADK's tables. There is no way back from this."""
    async with opened(url) as database:
        return await Job(database, progress).drop_legacy()


class Job:
    def __init__(
        self, database: Database, progress: OnProgress | None, *, set_aside: bool = False, recopy: bool = False
    ) -> None:
        self._database = database
        self._progress = Progress(progress)
        self._set_aside = set_aside
        self._recopy = recopy

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._database.exclusive_job(lambda: self._progress.begin("Waiting for another run").advance(0)):
            yield

    async def _started(self) -> tuple[Layout, Record]:
        layout, record = await find_layout(self._database), await survey.current_record(self._database)
        if layout is None or (record and record.phase is Phase.DROPPED):
            raise UpgradeError(f"{self._database.name} has none of ADK's tables: they were dropped, or never there.")
        if record is None:
            raise UpgradeError("No upgrade has begun in this database. Run `session-store upgrade URL`.")
        return layout, record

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
            await run_revisions()
            return Report(
                record.phase.value if record else None, notes=[_NO_OLD_TABLES, "The store's tables are ready."]
            )
        async with self.alone():
            layout, before = await find_layout(database), await survey.current_record(database)
            if layout is None or (before and before.phase in SETTLED_PHASES):
                await run_revisions()
                return await self._already(layout, before)
            record = await self._settings(layout, before, timezone, adk_version)
            notes = await zones.check_zone(database, Move(layout, record), record.timezone)
            await run_revisions()
            if before is None and await survey.ours_holds_data(database):
                return await self._beside_a_store_in_use(layout, record, live)
            if live or record.phase is Phase.LIVE:
                record = await self._ready_to_mirror(layout, record._replace(phase=Phase.LIVE))
            await ledger.save_record(database, record)
            report = await (self._copy_live(layout, record) if live else self._finish(layout, record))
            report.notes[:0] = notes
            return report

    async def _already(self, layout: Layout | None, record: Record | None) -> Report:
        report = Report(record.phase.value if record else None, notes=["The upgrade is already finished."])
        if layout and record and record.phase is Phase.FINISHED:
            if not await fence.is_up(self._database):
                await fence.put_up(self._database)
                report.notes.append("The fence was missing, and is up again.")
                report.next_command = "session-store verify URL, to see whether 1.x wrote meanwhile"
            await survey.describe(self._database, Move(layout, record), record, report)
        return report

    async def _settings(self, layout: Layout, before: Record | None, zone: str | None, version: str | None) -> Record:
        require_text_keys(layout)
        if before and before.phase is Phase.ROLLING_BACK:
            raise UpgradeError("A rollback was cut off. Run `session-store rollback URL` to its end first.")
        record = await self._with_options(layout, before or Record(Phase.COPYING), zone, version)
        return record._replace(phase=Phase.COPYING) if record.phase is Phase.ROLLED_BACK else record

    async def _with_options(self, layout: Layout, record: Record, zone: str | None, version: str | None) -> Record:
        if version and parse_version(version) < parse_version(layout.oldest_reader) and not layout.pickled:
            raise InvalidInputError(
                f"ADK {version} cannot read {layout.name} tables. Name {layout.oldest_reader} or later."
            )
        copied_as = record.timezone or "UTC"
        if zone and zone != copied_as and layout.pickled and await self._has_copies():
            raise UpgradeError(
                f"Event times were copied as {copied_as}. To read them as {zone}, run `alembic downgrade base` first."
            )
        return record._replace(timezone=zone or record.timezone, adk_version=version or record.adk_version)

    async def _has_copies(self) -> bool:
        begun = await survey.current_record(self._database) is not None
        return begun and await survey.holds_data(self._database, tables.legacy_sessions)

    async def _ready_to_mirror(self, layout: Layout, record: Record) -> Record:
        if record.timezone or layout.pickled:
            return record
        return record._replace(timezone=await zones.zone_of_last_writer(self._database, Move(layout, record)))

    async def _beside_a_store_in_use(self, layout: Layout, record: Record, live: bool) -> Report:
        if live or await survey.old_holds_data(self._database, Move(layout, record)):
            raise UpgradeError(
                "The store already has sessions of its own beside ADK's tables, and the two may clash. Run "
                "`session-store export`, `alembic -x force=true downgrade base`, the upgrade, "
                "and then `session-store import`."
            )
        await fence.put_up(self._database)
        record = await ledger.save_record(self._database, record._replace(phase=Phase.FINISHED))
        return await survey.describe(self._database, Move(layout, record), record, Report())

    async def _copy(self, layout: Layout, record: Record) -> tuple[Record, Move, Copier]:
        self._progress.begin("Indexing")
        record = await indexing.ensure(self._database, layout, record)
        move = Move(await find_layout(self._database) or layout, record)  # Now with its index.
        copier = Copier(self._database, move, set_aside=self._set_aside)
        await copier.everything(await self._step("Copying", move.old.sessions))
        return record, move, copier

    async def _copy_again_what_differs(self, move: Move, copier: Copier, report: Report) -> None:
        """Only behind the fence: before it, every new write of 1.x looks like a difference."""
        verifier = Verifier(self._database, move, settled=False)
        async for keys in old_sessions(self._database, move):
            found = await self._database.read(lambda tx, keys=keys: verifier.sessions(tx, keys))  # type: ignore[misc]
            differing = sorted({SessionKey(*problem.key[:3]) for problem in found})
            await copier.some(differing, afresh=True)
            report.notes += [f"Copied afresh: {key}." for key in differing]

    async def _copy_live(self, layout: Layout, record: Record) -> Report:
        await returning.mirror_again_for_older_release(self._database, Move(layout, record))
        await fence.lift(self._database)
        record, move, copier = await self._copy(layout, record)
        return await self._report(move, record, copier, Report())

    async def finish(self) -> Report:
        async with self.alone():
            layout, record = await self._started()
            if record.phase is Phase.FINISHED:
                return await self._already(layout, record)
            if record.phase not in (Phase.COPYING, Phase.LIVE):
                raise UpgradeError("The upgrade was rolled back. Run `session-store upgrade URL` to begin again.")
            return await self._finish(layout, record)

    async def _finish(self, layout: Layout, record: Record) -> Report:
        database, report = self._database, Report()
        try:
            record, move, copier = await self._copy(layout, record)
            if not copier.problems.count:
                self._progress.begin("Fencing")
                await fence.put_up(database)
                await copier.everything(await self._step("Catching up", move.old.sessions))
            if self._recopy and not copier.problems.count:
                await self._copy_again_what_differs(move, copier, report)
            if not copier.problems.count:
                verifier = Verifier(database, move, settled=False)
                await verifier.everything(await self._step("Verifying", move.old.sessions))
                report.differences = verifier.differences
            if not copier.problems.count and report.ok:
                record = await ledger.save_record(database, record._replace(phase=Phase.FINISHED))
                report.notes.append("Verified. ADK's tables are fenced: an old release can read them, but not write.")
        finally:
            # Asked again, because an error may have come after the commit.
            latest = await database.read(ledger.read_record)
            if latest is None or latest.phase is not Phase.FINISHED:
                await fence.lift(database)
        return await self._report(move, record, copier, report)

    async def _report(self, move: Move, record: Record, copier: Copier, report: Report) -> Report:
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
        return await survey.describe(self._database, move, record, report)

    async def verify(self) -> Report:
        layout, record = await self._started()
        move = Move(layout, record)
        verifier = Verifier(self._database, move, settled=record.phase in (Phase.FINISHED, Phase.ROLLING_BACK))
        await verifier.everything(await self._step("Verifying", move.old.sessions))
        report = Report(differences=verifier.differences)
        if report.ok:
            report.notes.append("Every event and every state in ADK's tables equals its copy.")
        elif record.phase is Phase.FINISHED:
            report.next_command = "restore the rows that differ from a backup"
        else:
            report.notes.append("What 1.x wrote since the last copy shows as a difference too.")
        return await survey.describe(self._database, move, record, report)

    async def rollback(self, adk_version: str | None, timezone: str | None) -> Report:
        database = self._database
        layout, record = await self._started()
        record = await self._ready_to_mirror(layout, await self._with_options(layout, record, timezone, adk_version))
        move, written = Move(layout, record), 0
        if record.phase is Phase.FINISHED:
            # Most of it while the service still runs. What does not fit stops the rollback here.
            await ledger.save_record(database, record)
            written += await returning.write_back(database, move, await self._step("Writing back", tables.sessions))
        if record.phase in (Phase.FINISHED, Phase.ROLLING_BACK):
            await ledger.save_record(database, record._replace(phase=Phase.ROLLING_BACK))
            try:
                written += await returning.write_back(database, move, await self._step("Catching up", tables.sessions))
            except UpgradeError:
                # The fence is still up, so the service can go on while the operator sees to it.
                await ledger.save_record(database, record._replace(phase=Phase.FINISHED))
                raise
        record = await ledger.save_record(database, record._replace(phase=Phase.ROLLED_BACK))
        await returning.mirror_again_for_older_release(database, move)
        await fence.lift(database)
        record = await indexing.stop_listing_keys(database, record)
        report = Report(counts={"events_written_back": written})
        report.paused_workflows = await returning.paused_workflows(database)
        report.notes.append(f"ADK {move.adk_version} and later can use the old tables. The store keeps the 2.x fields.")
        return await survey.describe(database, Move(layout, record), record, report)

    async def before_downgrade(self, *, to_base: bool, force: bool) -> Report | None:
        """Rolls back. Refuses, unless forced, if dropping our tables would then destroy something."""
        database = self._database
        layout, record = await find_layout(database), await survey.current_record(database)
        remedy = "Export it first, then repeat with `-x force=true`."
        if layout is None or record is None or record.phase is Phase.DROPPED:
            exists = await schema.current_revision(database) is not None
            if to_base and exists and not force and await survey.ours_holds_data(database):
                raise UpgradeError(f"The store holds data that is in no ADK table, and this would destroy it. {remedy}")
            return None
        if not to_base:
            raise UpgradeError("That revision has no record of the upgrade. Downgrade to base, or not at all.")

        async def refuse_loss() -> None:
            lost = await returning.only_ours(database, Move(layout, record))
            if lost.count:
                raise UpgradeError(
                    f"This would destroy 2.x-only data in {lost.count} sessions, such as {lost.rows[0]}. {remedy} "
                    "`session-store rollback URL` goes back without destroying it."
                )

        if not force:
            await refuse_loss()
        report = await self.rollback(None, None)
        if not force:
            await refuse_loss()  # The service ran until the rollback.
        await indexing.remove(database, layout)
        return report

    async def drop_legacy(self) -> Report:
        database = self._database
        async with self.alone():
            record = await survey.current_record(database)
            if record is None or record.phase not in SETTLED_PHASES:
                raise UpgradeError(
                    "ADK's tables can only be dropped after a finished upgrade. Run `session-store status URL`."
                )
            report = Report()
            if record.phase is Phase.FINISHED and await find_layout(database):
                await fence.put_up(database)  # A restore may have left the triggers out.
                report = await self.verify()
            if report.ok:
                await database.connected(lambda connection: self._drop(connection, record), Mode.YIELDING)
                await fence.lift(database)
                report.phase, report.next_command = Phase.DROPPED.value, None
                report.notes.append("ADK's tables are dropped.")
            return report

    def _drop(self, connection: sa.Connection, record: Record) -> None:
        prefix = self._database.prefix
        ledger.write_record(connection, record._replace(phase=Phase.DROPPED, keys_listed=0), prefix)
        # Only what carries the fence: the application may have given a freed name to a table of its own.
        fenced = [table for table in TABLE_NAMES if fence.is_fenced(connection, prefix, table)]
        for table in (METADATA_TABLE, *fenced) if fenced else ():
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {prefix}{table}")
        for records in (
            tables.legacy_sessions,
            tables.legacy_mirrors,
            tables.legacy_event_keys,
            tables.legacy_set_aside,
        ):
            connection.execute(records.delete())
