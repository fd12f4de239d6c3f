"""The `status` command: where an upgrade stands, the preflight, and a dry run of what is left to copy."""

import datetime
import functools
import logging
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import ForKeys, ForUniqueKeys, KeyScan
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import Keyring
from session_store.events.jsontext import dumps
from session_store.events.state import Scope
from session_store.legacy import preflight
from session_store.legacy.adk_tables import decode, fence, times
from session_store.legacy.adk_tables.layouts import find_layout, require_text_keys
from session_store.legacy.adk_tables.statements import OldEvent, as_session_key, event_key_of, in_batches, owner_of
from session_store.legacy.preflight import Command, Finding
from session_store.legacy.preflight.encoding import NarrowEncoding
from session_store.legacy.preflight.finding import CANNOT_READ, HIDDEN_ROWS, TIME_ZONE
from session_store.legacy.steps import origin, zones
from session_store.legacy.steps.batches import (
    OWNERS_AT_ONCE,
    old_sessions,
)
from session_store.legacy.steps.reports import OnProgress, Progress, Report
from session_store.legacy.steps.survey import NEXT_COMMAND, current_record, describe, identify
from session_store.legacy.sync import ledger, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext, UpgradeRecord
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.schema import revisions
from session_store.terminal import printable

logger = logging.getLogger("session_store")
_KEYS_AT_ONCE = 512
_ID = [*list(tables.events.primary_key)[:3], tables.events.c.id]
_COPIED = ForUniqueKeys(sa.select(*_ID), *_ID)
_MIRROR_ID = list(tables.legacy_mirrors.primary_key)
_MIRRORED = ForKeys(sa.select(*_MIRROR_ID), *_MIRROR_ID)
# For the estimate of disk space. A key is stored in its row and in two or three indexes, whose pages are not full.
_KEY_COPIES, _BYTES_PER_ROW = 5, 200

_COMMAND_AFTER = {Phase.FINISHED: Command.DROP_LEGACY, Phase.ROLLING_BACK: Command.ROLLBACK}
_REMOVE_BLOCKERS = "remove the blockers above, and run session-store status URL again"
_NAME_THE_ZONE = "session-store upgrade --legacy-timezone ZONE URL"


async def _findings(
    database: Database, context: UpgradeContext, command: Command, *, with_origin: bool = True
) -> list[Finding]:
    found = await preflight.findings(database, context.layout, command)
    if with_origin and command.copies and _sees_every_row(found):
        found += await origin.findings(database, context)
    return sorted(found, key=lambda finding: not finding.is_blocker)


def _sees_every_row(findings: list[Finding]) -> bool:
    return not any(finding.code in (HIDDEN_ROWS, CANNOT_READ) for finding in findings)


async def _narrow_encoding(database: Database, context: UpgradeContext) -> NarrowEncoding | None:
    checks = preflight.checks_for(context.layout)
    name = await checks.narrow_encoding(database)
    return NarrowEncoding(database, checks, name) if name else None


async def require_no_blocker(
    database: Database, context: UpgradeContext, command: Command, progress: Progress
) -> list[Finding]:
    """Returns the warnings. They are logged too, as the command's report comes only after its changes."""
    # The commands check the SDK and the zone themselves, as their options can overrule a finding.
    found = await _findings(database, context, command, with_origin=False)
    if command.copies and _sees_every_row(found) and (encoding := await _narrow_encoding(database, context)):
        record = await current_record(database)
        report = await describe(database, context, record, Report())
        await _DryRun(database, context, report, encoding, started=record is not None).run(progress)
        found += encoding.findings()
    if blockers := [printable(str(finding)) for finding in found if finding.is_blocker]:
        raise UpgradeError(" ".join(["Nothing was changed.", *blockers]))
    for finding in found:
        logger.warning("%s", printable(str(finding)))
    return found


async def report_status(database: Database, legacy_timezone: str | None, progress: OnProgress | None) -> Report:
    layout, record = await find_layout(database), await current_record(database)
    if layout is None:
        ready = await revisions.is_current(database)
        return Report(
            phase=record.phase.value if record else None,
            notes=[
                "There are no ADK tables here.",
                f"The store's tables are {'ready' if ready else 'missing, or older than this code'}.",
            ],
            next_command=None if ready else NEXT_COMMAND[None],
        )
    require_text_keys(layout)
    zone = legacy_timezone or (record.timezone if record else None)
    context = UpgradeContext(
        layout, (record or UpgradeRecord(Phase.COPYING))._replace(timezone=zone), Codec(keyring=Keyring.parse(None))
    )
    report = Report()
    if context.phase is not Phase.DROPPED:
        report.preflight = await _findings(database, context, _COMMAND_AFTER.get(context.phase, Command.UPGRADE))
    if _sees_every_row(report.preflight):
        await describe(database, context, record, report)
        await _look_ahead(database, context, record, zone, report, Progress(progress))
    else:
        await identify(database, context, record, report)
    if blockers := {finding.code for finding in report.preflight if finding.is_blocker}:
        report.next_command = _NAME_THE_ZONE if blockers == {TIME_ZONE} else _REMOVE_BLOCKERS
    return report


async def _look_ahead(
    database: Database,
    context: UpgradeContext,
    record: UpgradeRecord | None,
    zone: str | None,
    report: Report,
    progress: Progress,
) -> None:
    fenced = await fence.is_up(database)
    if record and record.phase is Phase.FINISHED and not fenced:
        report.notes.append("The fence is missing, or this role cannot see it: 1.x could still write to ADK's tables.")
        report.next_command = "session-store upgrade URL"
    if record and record.phase in (*SETTLED_PHASES, Phase.ROLLING_BACK):
        return
    if not any(finding.code == TIME_ZONE for finding in report.preflight):
        report.notes += await zones.check_zone(database, context, zone, overruled=True)
    encoding = await _narrow_encoding(database, context)
    await _DryRun(database, context, report, encoding, started=record is not None).run(progress)
    report.preflight += encoding.findings() if encoding else []
    step = "`finish`" if record and record.phase is Phase.LIVE else "An upgrade"
    report.notes.append(
        f"{step} copies what is left to the store_ tables, fences ADK's tables and verifies. No old row changes."
    )
    if fenced:
        report.notes.append("The fence is up: a finish is running or was cut off. Repeat it, or roll back.")
    if report.unreadable.count:
        report.next_command = "repair the unreadable rows, or add --set-aside to session-store upgrade URL"


class _DryRun:
    """Decodes every row that is not copied yet. Events are read in primary key order, which needs no other index."""

    def __init__(
        self,
        database: Database,
        context: UpgradeContext,
        report: Report,
        encoding: NarrowEncoding | None,
        *,
        started: bool,
    ) -> None:
        self._encoding = encoding
        self._database = database
        self._context = context
        self._report = report
        self._started = started
        report.counts |= {"sessions_to_copy": 0, "events_to_copy": 0, "bytes_needed": 0}

    async def run(self, progress: Progress) -> None:
        database, old = self._database, self._context.old
        async for keys in old_sessions(database, self._context):
            await self._read(functools.partial(self._sessions, keys=keys))
        for scope, table in old.shared.items():
            async for page in database.pages(table.scan, OWNERS_AT_ONCE):
                await self._read(
                    functools.partial(
                        self._shared, scope=scope, owners=[owner_of(row, table.owner_names) for row in page]
                    )
                )
        key = list(old.events.primary_key)
        # The event's own key orders the scan. The session's key is NULL for an event of a deleted session.
        scanned = [column.label(f"scanned_{column.name}") for column in key]
        outline = sa.select(
            *scanned, *as_session_key(old.session_key), old.events.c.id, old.events.c.timestamp, old.size
        )
        scan = KeyScan(
            outline.join_from(old.events, old.sessions, old.event_is_of_session, isouter=True),
            scanned,
            old.layout.dialect.name,
        )
        progress.begin("Reading events", self._report.counts["events"])
        async for page in database.pages(scan, _KEYS_AT_ONCE):
            events = [
                OldEvent(SessionKey.of(row), row.id, row.timestamp, row.size)
                for row in page
                if row.app_name is not None
            ]
            await self._read(functools.partial(self._events, events=events))
            progress.advance(len(events))

    async def _read(self, work: Callable[[Transaction], None]) -> None:
        await self._database.read(work)
        if self._encoding:
            await self._encoding.check_noted()

    def _unreadable(self, tx: Transaction, problems: list[Problem]) -> None:
        self._report.unreadable.add(ledger.still_blocking(tx, problems) if self._started else problems)

    def _add_bytes_needed(self, key: Sequence[str], payload: int, rows: int = 1) -> None:
        self._report.counts["bytes_needed"] += payload + rows * (_BYTES_PER_ROW + _KEY_COPIES * len("".join(key)))

    def _note_old_write(self, epochs: Sequence[float]) -> None:
        if epochs:
            self._report.last_old_write = max(epochs[0], self._report.last_old_write or 0)

    def _sessions(self, tx: Transaction, keys: list[SessionKey]) -> None:
        links = ledger.read_links(tx, keys) if self._started else {}
        problems = []
        for key, session in self._context.old.read_sessions(tx, keys, lock=False).items():
            state = states.parse_old("sessions", key, session.state)
            if isinstance(state, Problem):
                problems.append(state)
            elif key not in links:
                self._add_bytes_needed(key, len(session.state), 2 + len(state))
            if self._encoding and not isinstance(state, Problem):
                self._encoding.note("sessions", key, [dumps(state)])
            if key not in links:
                self._report.counts["sessions_to_copy"] += 1
                self._note_old_write(times.possible_epochs(session.create_time, datetime.UTC))
        self._unreadable(tx, problems)

    def _shared(self, tx: Transaction, scope: Scope, owners: list[Owner]) -> None:
        old, problems, _ = states.read_shared(tx, self._context, scope, owners, lock=False)
        for owner, state in () if self._started else old.items():
            self._add_bytes_needed(owner, len(str(state)), len(state))
        if self._encoding:
            for owner, state in old.items():
                self._encoding.note(self._context.old.shared[scope].name, owner, [dumps(state)])
        self._unreadable(tx, problems)

    def _events(self, tx: Transaction, events: list[OldEvent]) -> None:
        ids = [(*event.key, event.id) for event in events] if self._started else []
        copied, mirrored = (
            {event_key_of(row) for row in statement.rows(tx, ids)} for statement in (_COPIED, _MIRRORED)
        )
        from_old = [event for event in events if (*event.key, event.id) not in mirrored]
        # The newest is read whole, for its exact time.
        newest = sorted(from_old, key=lambda event: str(event.stored_time))[-1:]
        for old in self._context.old.rows(tx, newest).values():
            self._note_old_write(decode.possible_times(old, self._context.zone))
        problems = []
        for batch in in_batches(event for event in from_old if (*event.key, event.id) not in copied):
            for id, old in self._context.old.rows(tx, batch).items():
                try:
                    event = self._context.copy_of(
                        old, next(iter(times.possible_epochs(old["timestamp"], self._context.zone)), None)
                    )
                except ValueError as error:
                    problems.append(Problem("events", id, str(error)))
                else:
                    self._report.counts["events_to_copy"] += 1
                    self._add_bytes_needed(id, sum(map(len, event.row.texts())))
                    if self._encoding:
                        self._encoding.note("events", id, event.row.texts())
        self._unreadable(tx, problems)
