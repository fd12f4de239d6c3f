"""Reads, and changes nothing: what is in ADK's tables, and what an upgrade would make of it."""

import datetime
import functools
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store import codec, tables
from session_store.errors import UpgradeError
from session_store.jsontext import loads
from session_store.legacy import convert, fence, ledger, states, times, zones
from session_store.legacy.copying import old_sessions
from session_store.legacy.layouts import find_layout, require_text_keys
from session_store.legacy.ledger import Move, Problem, Record
from session_store.legacy.old_tables import OldEvent, in_batches
from session_store.legacy.reports import MOST_NAMED, Findings, OnProgress, Progress, Report
from session_store.storage import schema
from session_store.storage.connect import opened
from session_store.storage.database import Database
from session_store.storage.keys import ForKeys, ForUniqueKeys, KeyScan
from session_store.storage.records import SETTLED_PHASES, Phase, SessionKey
from session_store.storage.transaction import Row, Transaction

_KEYS_AT_ONCE = 512
_ID = [*list(tables.events.primary_key)[:3], tables.events.c.id]
_COPIED = ForUniqueKeys(sa.select(*_ID), *_ID)
_MIRROR_ID = list(tables.legacy_mirrors.primary_key)
_MIRRORED = ForKeys(sa.select(*_MIRROR_ID), *_MIRROR_ID)
# A key stands in its row and in two or three indexes, whose pages are not full.
_KEY_COPIES, _BYTES_PER_ROW = 5, 200
_NEXT_COMMAND = {
    None: "session-store upgrade URL",
    Phase.COPYING: "session-store upgrade URL",
    Phase.LIVE: "session-store finish URL, once no 1.x process is left",
    Phase.FINISHED: "session-store drop-legacy URL, once you no longer need the way back",
    Phase.ROLLING_BACK: "session-store rollback URL",
    Phase.ROLLED_BACK: "session-store upgrade URL",
}


async def count(database: Database, table: Any, *conditions: Any) -> int:
    return int((await database.query(sa.select(sa.func.count()).select_from(table).where(*conditions)))[0][0])


async def holds_data(database: Database, *candidates: sa.Table) -> bool:
    for table in candidates:
        if await database.query(sa.select(sa.literal_column("1")).select_from(table).limit(1)):
            return True
    return False


async def old_holds_data(database: Database, move: Move) -> bool:
    return await holds_data(database, move.old.sessions, *(state.table for state in move.old.shared.values()))


async def ours_holds_data(database: Database) -> bool:
    return await holds_data(database, tables.sessions, tables.app_states, tables.user_states)


async def current_record(database: Database) -> Record | None:
    revision = await schema.current_revision(database)
    schema.refuse_newer(database, revision)
    if revision is None or revision < "0002":
        return None
    return await database.read(ledger.read_record)


async def describe(database: Database, move: Move, record: Record | None, report: Report) -> Report:
    """Adds what every report says."""
    old = move.old
    report.phase = record.phase.value if record else None
    report.layout = move.layout.name
    report.added_columns = move.layout.added_columns
    report.next_command = report.next_command or _NEXT_COMMAND.get(record.phase if record else None)
    events = await count(database, old.events)
    orphans = await count(database, old.events, ~sa.exists().where(old.belongs))
    found = {"sessions": await count(database, old.sessions), "events": events - orphans, "orphan_events": orphans}
    report.counts = (
        found | {state.name: await count(database, state.table) for state in old.shared.values()} | report.counts
    )
    if record:
        aside = tables.legacy_set_aside
        rows = await database.query(sa.select(aside.c.table_name, aside.c.row_key, aside.c.reason).limit(MOST_NAMED))
        named = [Problem(table, tuple(loads(key)), reason) for table, key, reason in rows]
        report.set_aside = Findings(await count(database, aside), named)
    return report


async def status(url: str, *, legacy_timezone: str | None = None, progress: OnProgress | None = None) -> Report:
    """Where the database stands. It converts every row that is not copied yet, and writes nothing."""
    async with opened(url) as database:
        layout, record = await find_layout(database), await current_record(database)
        if layout is None:
            ready = await schema.current_revision(database) == tables.HEAD_REVISION
            return Report(
                phase=record.phase.value if record else None,
                notes=[
                    "There are no ADK tables here.",
                    f"The store's tables are {'ready' if ready else 'not set up'}.",
                ],
                next_command=None if ready else _NEXT_COMMAND[None],
            )
        require_text_keys(layout)
        zone = legacy_timezone or (record.timezone if record else None)
        move = Move(layout, (record or Record(Phase.COPYING))._replace(timezone=zone))
        report = await describe(database, move, record, Report())
        fenced = await fence.is_up(database)
        if record and record.phase is Phase.FINISHED and not fenced:
            report.notes.append("The fence is missing, or this role cannot see it: 1.x could write unseen.")
            report.next_command = "session-store upgrade URL"
        if record and record.phase in (*SETTLED_PHASES, Phase.ROLLING_BACK):
            return report
        try:
            report.notes += await zones.check_zone(database, move, zone)
        except UpgradeError as contradiction:
            report.notes.append(str(contradiction))
            report.next_command = "session-store upgrade --legacy-timezone ZONE URL"
        await _DryRun(database, move, report, started=record is not None).run(Progress(progress))
        step = "`finish`" if record and record.phase is Phase.LIVE else "An upgrade"
        report.notes.append(
            f"{step} copies what is left to the store_ tables, fences ADK's tables and verifies. No old row changes."
        )
        if fenced:
            report.notes.append("The fence is up: a finish is running or was cut off. Repeat it, or roll back.")
        if report.unreadable.count:
            report.next_command = "repair the unreadable rows, or add --set-aside to session-store upgrade URL"
        return report


class _DryRun:
    """Reads the events in the order of their own key, which needs no index."""

    def __init__(self, database: Database, move: Move, report: Report, *, started: bool) -> None:
        self._database = database
        self._move = move
        self._report = report
        self._started = started
        report.counts |= {"sessions_to_copy": 0, "events_to_copy": 0, "bytes_needed": 0}

    async def run(self, progress: Progress) -> None:
        database, old = self._database, self._move.old
        async for keys in old_sessions(database, self._move):
            await database.read(functools.partial(self._sessions, keys=keys))
        for scope, table in old.shared.items():
            async for page in database.pages(table.scan, states.OWNERS_AT_ONCE):
                await database.read(functools.partial(self._shared, scope=scope, page=page))
        key = list(old.events.primary_key)
        outline = sa.select(*key, *old.session_key, old.events.c.id, old.events.c.timestamp, old.size)
        scan = KeyScan(outline.join_from(old.events, old.sessions, old.belongs, isouter=True), key, old.layout.dialect)
        progress.begin("Reading events", self._report.counts["events"])
        async for page in database.pages(scan, _KEYS_AT_ONCE):
            events = [OldEvent(SessionKey(*row[4:7]), *row[7:]) for row in page if row[4] is not None]
            await database.read(functools.partial(self._events, events=events))
            progress.advance(len(events))

    def _unreadable(self, tx: Transaction, problems: list[Problem]) -> None:
        self._report.unreadable.add(ledger.still_blocking(tx, problems) if self._started else problems)

    def _room(self, key: Sequence[str], payload: int, rows: int = 1) -> None:
        self._report.counts["bytes_needed"] += payload + rows * (_BYTES_PER_ROW + _KEY_COPIES * len("".join(key)))

    def _wrote_at(self, epochs: Sequence[float]) -> None:
        if epochs:
            self._report.last_old_write = max(epochs[0], self._report.last_old_write or 0)

    def _sessions(self, tx: Transaction, keys: list[SessionKey]) -> None:
        links = ledger.read_links(tx, keys) if self._started else {}
        problems = []
        for key, session in self._move.old.read_sessions(tx, keys, lock=False).items():
            state = states.parse_old("sessions", key, session.state)
            if isinstance(state, Problem):
                problems.append(state)
            elif key not in links:
                self._room(key, len(session.state), 2 + len(state))
            if key not in links:
                self._report.counts["sessions_to_copy"] += 1
                self._wrote_at(times.readings(session.create_time, datetime.UTC))
        self._unreadable(tx, problems)

    def _shared(self, tx: Transaction, scope: str, page: Sequence[Row]) -> None:
        old, problems, _ = states.read_shared(tx, self._move, scope, [tuple(row) for row in page], lock=False)
        for owner, state in () if self._started else old.items():
            self._room(owner, len(str(state)), len(state))
        self._unreadable(tx, problems)

    def _events(self, tx: Transaction, events: list[OldEvent]) -> None:
        ids = [(*event.key, event.id) for event in events] if self._started else []
        copied, mirrored = ({tuple(row) for row in statement.rows(tx, ids)} for statement in (_COPIED, _MIRRORED))
        from_old = [event for event in events if (*event.key, event.id) not in mirrored]
        # The newest is read whole, for its exact time.
        newest = sorted(from_old, key=lambda event: str(event.stored_time))[-1:]
        for old in self._move.old.rows(tx, newest).values():
            self._wrote_at(convert.possible_times(old, self._move.zone))
        problems = []
        for batch in in_batches(event for event in from_old if (*event.key, event.id) not in copied):
            for id, old in self._move.old.rows(tx, batch).items():
                try:
                    row = convert.to_row(old, next(iter(times.readings(old["timestamp"], self._move.zone)), None))
                except ValueError as error:
                    problems.append(Problem("events", id, str(error)))
                else:
                    self._report.counts["events_to_copy"] += 1
                    self._room(id, sum(map(len, codec.texts_of(row))))
        self._unreadable(tx, problems)
