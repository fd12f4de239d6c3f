"""What the commands that change a database have in common: taking turns, the preflight, and their options."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterable

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.errors import InvalidInputError, UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import Keyring
from session_store.legacy import preflight
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.encode import WRITES_UTC_SINCE, parse_release
from session_store.legacy.adk_tables.layouts import Layout, find_layout
from session_store.legacy.commands.facts import survey, zones
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes.dry_run import DryRun
from session_store.legacy.preflight.finding import CommandKind, Finding, checked_codes, sees_every_row, with_accepted
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage import tables
from session_store.storage.phases import Phase
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress, Progress
from session_store.terminal import printable

logger = logging.getLogger("session_store")


class RunningCommand:
    def __init__(self, database: Database, progress: OnProgress | None, accept: Iterable[str] = ()) -> None:
        self.database = database
        self.accepted = checked_codes(accept)
        self.codec = Codec(keyring=Keyring.parse(None))
        self.progress = Progress(progress)
        self.warnings: list[Finding] = []
        database.on_blocked = self.progress.blocked_by

    def context(self, layout: Layout, record: UpgradeRecord) -> UpgradeContext:
        return UpgradeContext(layout, record, self.codec)

    async def begin_step(self, name: str, rows_of: sa.Table) -> Progress:
        return self.progress.begin(name, await survey.count(self.database, rows_of))

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Waits until no other command is changing this database, and keeps others waiting."""
        # The lock is named after the schema of ADK's tables, so it is the same whether the URL names that or not.
        layout = await find_layout(self.database)
        schema = layout.schema if layout else self.database.schema
        async with self.database.exclusive_job(
            schema, lambda: self.progress.begin("Waiting for another command").advance(0)
        ):
            yield

    async def require_begun(self, *, read_only: bool = False) -> tuple[Layout, UpgradeRecord]:
        """Raises unless an upgrade has begun. Applies missing Alembic revisions, or with `read_only` raises."""
        layout, record = await find_layout(self.database), await survey.current_record(self.database)
        if layout and record and record.phase is Phase.DROPPED:
            raise UpgradeError(f"{survey.BACK_AGAIN} Run `session-store upgrade URL`.")
        if layout is None:
            raise UpgradeError(f"{self.database.name} has none of ADK's tables: they were dropped, or never there.")
        if record is None:
            raise UpgradeError("No upgrade has begun in this database. Run `session-store upgrade URL`.")
        if read_only:
            await revisions.require_current(self.database)
        else:
            await revisions.upgrade_to_head(self.database, self.accepted)
        return layout, record

    async def preflight(self, layout: Layout, record: UpgradeRecord, kind: CommandKind) -> None:
        database, context = self.database, self.context(layout, record)
        found = await preflight.findings(database, layout, kind)
        if kind.copies and sees_every_row(found) and (encoding := await preflight.narrow_encoding(database, layout)):
            stored = await survey.current_record(database)
            report = await survey.describe(database, context, stored, Report())
            await DryRun(database, context, report, encoding, begun=stored is not None).run(self.progress)
            found += encoding.findings()
        self.refuse_blockers(found)

    def refuse_blockers(self, found: list[Finding]) -> None:
        """Logs the warnings at once, because the report comes only after the changes."""
        found = with_accepted(found, self.accepted)
        if blockers := [printable(str(finding)) for finding in found if finding.is_blocker]:
            raise UpgradeError(" ".join(["Nothing was changed.", *blockers]))
        for finding in found:
            logger.warning("%s", printable(str(finding)))
        self.warnings += found

    async def with_options(
        self, layout: Layout, record: UpgradeRecord, zone: str | None, adk_version: str | None
    ) -> UpgradeRecord:
        """Checks the values of --legacy-timezone and --adk-version, and returns the record with them."""
        if adk_version and parse_release(adk_version) < parse_release(layout.oldest_reader) and not layout.pickled:
            raise InvalidInputError(
                f"ADK {adk_version} cannot read tables of the layout {layout.name}. "
                f"Give --adk-version {layout.oldest_reader} or later."
            )
        begun = await survey.current_record(self.database) is not None
        if zone and layout.pickled and begun and await survey.holds_data(self.database, tables.legacy_sessions):
            zones.refuse_change(record, zone)
        return record._replace(timezone=zone or record.timezone, adk_version=adk_version or record.adk_version)

    async def with_zone_checked(
        self, layout: Layout, record: UpgradeRecord, *, forced: bool
    ) -> tuple[UpgradeRecord, list[str]]:
        """The record to copy with, and notes for the report. Raises if the time zone is in doubt, and not `forced`."""
        judged = await zones.judge(self.database, self.context(layout, record))
        return record._replace(clock=judged.clock), judged.require(forced=forced)

    async def with_mirror_zone(self, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
        """Adds the old application's time zone. It sorts events by their local time, so mirrors must use the same."""
        if record.timezone or layout.pickled or layout.epoch_times:
            return record
        if parse_release(self.context(layout, record).adk_version) >= WRITES_UTC_SINCE:
            return record
        return record._replace(timezone=await zones.zone_of_last_writer(self.database, self.context(layout, record)))

    async def drop_lifted_fence(self, report: Report) -> None:
        if not await fence.remove(self.database, wait=False):
            report.notes.append(
                "The fence is lifted: its triggers are switched off. Dropping them would have had to wait for a long "
                "transaction, such as a backup. Repeat this command later to drop them."
            )
