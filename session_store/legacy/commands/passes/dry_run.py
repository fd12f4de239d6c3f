"""Reads and decodes every row that is not copied yet, to report what a copy would meet. It writes nothing."""

import functools
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import ForKeys, ForUniqueKeys, KeyScan
from session_store.database.transaction import Transaction
from session_store.events.jsontext import dumps
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent, as_session_key, event_key_of, in_batches, owner_of
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes.batches import OWNERS_AT_ONCE, old_sessions
from session_store.legacy.preflight.encoding import NarrowEncoding
from session_store.legacy.sync import ledger, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.telemetry.progress import Progress

_KEYS_AT_ONCE = 512
_ID = [*list(tables.events.primary_key)[:3], tables.events.c.id]
_COPIED = ForUniqueKeys(sa.select(*_ID), *_ID)
_MIRROR_ID = list(tables.legacy_mirrors.primary_key)
_MIRRORED = ForKeys(sa.select(*_MIRROR_ID), *_MIRROR_ID)
# To estimate disk space. A key is stored in its row and in two or three indexes, whose pages are not full.
_KEY_COPIES, _BYTES_PER_ROW = 5, 200


class DryRun:
    """Adds its counts and the unreadable rows to `report`. Unless an upgrade has `begun`, our tables may not exist."""

    def __init__(
        self,
        database: Database,
        context: UpgradeContext,
        report: Report,
        encoding: NarrowEncoding | None,
        *,
        begun: bool,
    ) -> None:
        self._encoding = encoding
        self._database = database
        self._context = context
        self._report = report
        self._begun = begun
        report.counts |= {"sessions_to_copy": 0, "events_to_copy": 0, "bytes_needed": 0}

    async def run(self, progress: Progress) -> None:
        database, old = self._database, self._context.old
        async for keys in old_sessions(database, self._context):
            await self._read(functools.partial(self._sessions, keys=keys))
        for scope, table in old.shared.items():
            async for page in database.pages(table.scan, OWNERS_AT_ONCE):
                owners = [owner_of(row, table.owner_names) for row in page]
                await self._read(functools.partial(self._shared, scope=scope, owners=owners))
        # Events are read in the order of their primary key, because the index by session may not exist yet.
        scanned = [column.label(f"scanned_{column.name}") for column in old.events.primary_key]
        select = sa.select(
            *scanned, *as_session_key(old.session_key), old.events.c.id, old.events.c.timestamp, old.size
        )
        select = select.join_from(old.events, old.sessions, old.event_is_of_session, isouter=True)
        scan = KeyScan(select, scanned, old.layout.dialect.name)
        progress.begin("Reading events", self._report.counts["events"])
        async for page in database.pages(scan, _KEYS_AT_ONCE):
            with_a_session = [row for row in page if row.app_name is not None]
            events = [OldEvent(SessionKey.of(row), row.id, row.timestamp, row.size) for row in with_a_session]
            await self._read(functools.partial(self._events, events=events))
            progress.advance(len(events))

    async def _read(self, work: Callable[[Transaction], None]) -> None:
        await self._database.read(work)
        if self._encoding:
            await self._encoding.check_noted()

    def _unreadable(self, tx: Transaction, problems: list[Problem]) -> None:
        self._report.unreadable.add(ledger.still_blocking(tx, problems) if self._begun else problems)

    def _add_bytes_needed(self, key: Sequence[str], payload: int, rows: int = 1) -> None:
        self._report.counts["bytes_needed"] += payload + rows * (_BYTES_PER_ROW + _KEY_COPIES * len("".join(key)))

    def _note_old_write(self, epochs: Sequence[float]) -> None:
        if epochs:
            self._report.last_old_write = max(epochs[0], self._report.last_old_write or 0)

    def _sessions(self, tx: Transaction, keys: list[SessionKey]) -> None:
        links = ledger.read_links(tx, keys) if self._begun else {}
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
                self._note_old_write([times.creation_epoch(session.create_time, self._context.clocks)])
        self._unreadable(tx, problems)

    def _shared(self, tx: Transaction, scope: Scope, owners: list[Owner]) -> None:
        old, problems, _ = states.read_shared(tx, self._context, scope, owners, lock=False)
        for owner, state in () if self._begun else old.items():
            self._add_bytes_needed(owner, len(str(state)), len(state))
        if self._encoding:
            for owner, state in old.items():
                self._encoding.note(self._context.old.shared[scope].name, owner, [dumps(state)])
        self._unreadable(tx, problems)

    def _events(self, tx: Transaction, events: list[OldEvent]) -> None:
        ids = [(*event.key, event.id) for event in events] if self._begun else []
        copied, mirrored = (
            {event_key_of(row) for row in statement.rows(tx, ids)} for statement in (_COPIED, _MIRRORED)
        )
        from_old = [event for event in events if (*event.key, event.id) not in mirrored]
        # The exact time of the newest event is in its payload, so that row is read even if it is copied already.
        newest = sorted(from_old, key=lambda event: str(event.stored_time))[-1:]
        for old in self._context.old.rows(tx, newest).values():
            self._note_old_write(decode.possible_times(old, self._context.zone))
        problems = []
        for batch in in_batches(event for event in from_old if (*event.key, event.id) not in copied):
            for id, old in self._context.old.rows(tx, batch).items():
                try:
                    event = self._context.copy_of(old, times.first_epoch(old["timestamp"], self._context.zone))
                except ValueError as error:
                    problems.append(Problem("events", id, str(error)))
                else:
                    self._report.counts["events_to_copy"] += 1
                    self._add_bytes_needed(id, sum(map(len, event.row.texts())))
                    if self._encoding:
                        self._encoding.note("events", id, event.row.texts())
        self._unreadable(tx, problems)
