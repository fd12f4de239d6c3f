"""Reads sessions from ADK's own tables as they are. It creates nothing there, and needs only the right to read.

`events` may have no index by session. So its rows are read once, in any order, and sorted in a temporary file.
"""

import asyncio
import contextlib
import copy
import functools
import logging
import operator
import pickle
import sqlite3
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from google.adk.sessions.session import Session

from session_store.database.base import Database
from session_store.database.transaction import Row, Transaction
from session_store.errors import DatabaseError, InvalidInputError, UnreadableEventError, UpgradeError
from session_store.events.codec import Codec, EventRow
from session_store.events.documents import Document
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, ordering, times
from session_store.legacy.adk_tables.layouts import SESSION_KEY, find_layout, require_text_keys
from session_store.legacy.adk_tables.statements import owner_of
from session_store.legacy.commands.facts import origin, survey, zones
from session_store.legacy.commands.facts.reports import Findings
from session_store.legacy.sync import states
from session_store.legacy.sync.ledger import Problem, UpgradeContext, UpgradeRecord
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.phases import Phase
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.whole import ReadOptions, SharedState, WholeSession

logger = logging.getLogger("session_store")
_ROWS_AT_ONCE = 100
_NAMED_IN_AN_ERROR = 20


async def is_not_upgraded(database: Database) -> bool:
    """Whether ADK's tables are the place to read: they are there, no upgrade has begun, and ours hold nothing."""
    if await find_layout(database) is None or await survey.current_record(database):
        return False
    return not await survey.ours_holds_data(database)


async def read_sessions(database: Database, options: ReadOptions) -> AsyncGenerator[Session, None]:
    """Each session as ADK would load it, with the app's and the user's state. It raises as `read_everything` does."""
    codec = Codec()
    shared: dict[Owner, Document] = {}
    async with contextlib.aclosing(read_everything(database, options)) as items:
        async for item in items:
            if isinstance(item, SharedState):
                shared = {owner: state for owner, state in shared.items() if owner == item.owner[:1]}
                shared[item.owner] = {STATE_TABLES[item.scope].prefix + k: v for k, v in item.state.items()}
                continue
            yield Session(
                app_name=item.key.app_name,
                user_id=item.key.user_id,
                id=item.key.session_id,
                state=item.state | copy.deepcopy(shared.get(item.key[:1], {}) | shared.get(item.key[:2], {})),
                events=list(map(codec.to_event, item.events)),
                last_update_time=item.update_time,
            )


async def read_everything(database: Database, options: ReadOptions) -> AsyncGenerator[SharedState | WholeSession, None]:
    """Yields each app's state, then for each of its users their state and sessions, all from one snapshot.

    One session at a time is in memory.

    Raises:
        UnreadableEventError: At the end, naming the rows that cannot be read. Their sessions were not yielded.
        UpgradeError: ADK's tables are missing, hide rows from this role, or do not settle the time zone.
    """
    layout = await find_layout(database)
    if layout is None:
        raise UpgradeError(f"{database.name} has none of ADK's tables.")
    require_text_keys(layout)
    record = UpgradeRecord(Phase.COPYING, options.legacy_timezone)
    await origin.check_sdk(database, UpgradeContext(layout, record, Codec()), live=False)
    judged = await zones.judge(database, UpgradeContext(layout, record, Codec()))
    judged.require(forced=options.force_timezone)
    context = UpgradeContext(layout, record._replace(clock=judged.clock), Codec())
    with contextlib.closing(_SortingFile()) as file:
        try:
            await database.long_read(functools.partial(_take_snapshot, context=context, options=options, file=file))
        except DatabaseError as error:
            if "row-level security" not in str(error):
                raise
            raise UpgradeError(
                f"Row-level security may hide some of ADK's rows in {database.name} from this role. "
                "Read them as a role with BYPASSRLS."
            ) from error
        decoder = _SnapshotDecoder(context, options, file)
        for item in decoder.everything():
            yield item
            await asyncio.sleep(0)  # Decoding has no I/O, and would keep the event loop to itself.
    if found := decoder.unreadable.rows[:_NAMED_IN_AN_ERROR]:
        raise UnreadableEventError(
            f"{decoder.unreadable.count:,} of ADK's rows cannot be read: {'; '.join(map(str, found))}. "
            "Repair them, or add --set-aside to go on without them."
        )


class _SortingFile:
    """Rows as the driver gave them, in a SQLite file that has no name and goes when it is closed.

    Only what this class has pickled is unpickled. A pickle from ADK's tables stays a bytes value inside that.
    """

    def __init__(self) -> None:
        self._file = sqlite3.connect("", check_same_thread=False)

    def close(self) -> None:
        self._file.close()

    def start(self) -> None:
        """Empties the file, because the whole read is repeated if it loses its connection."""
        self._file.executescript("""
            DROP TABLE IF EXISTS owners; CREATE TABLE owners (owner TEXT PRIMARY KEY, row BLOB);
            DROP TABLE IF EXISTS events; CREATE TABLE events (owner TEXT, row BLOB);
            CREATE INDEX by_session ON events (owner);""")

    @staticmethod
    def _sortable(owner: Owner) -> str:
        """An app sorts directly before its users, and a user before their sessions."""
        return " ".join(map(ascii, owner))

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._file.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise InvalidInputError(f"Cannot write a temporary file: {error}. Set TMPDIR to a larger disk.") from None

    def add_owner(self, owner: Owner, row: dict[str, Any]) -> None:
        self._run("INSERT OR IGNORE INTO owners VALUES (?, ?)", self._sortable(owner), pickle.dumps((owner, row)))

    def add_event(self, owner: Owner, order: Any, row: dict[str, Any]) -> None:
        self._run("INSERT INTO events VALUES (?, ?)", self._sortable(owner), pickle.dumps((order, row)))

    def owners(self) -> Iterator[tuple[Owner, dict[str, Any]]]:
        return (pickle.loads(row) for (row,) in self._run("SELECT row FROM owners ORDER BY owner"))

    def events(self, owner: Owner) -> list[dict[str, Any]]:
        found = self._run("SELECT row FROM events WHERE owner = ?", self._sortable(owner))
        return [row for _, row in sorted((pickle.loads(row) for (row,) in found), key=operator.itemgetter(0))]


def _take_snapshot(
    connection: sa.Connection, tx: Transaction, context: UpgradeContext, options: ReadOptions, file: _SortingFile
) -> None:
    old, dialect = context.old, context.layout.dialect
    wanted = {name: value for name in SESSION_KEY if (value := getattr(options, name)) is not None}

    def matching(columns: Iterable[Any]) -> list[Any]:
        return [column == wanted[name] for name, column in zip(SESSION_KEY, columns, strict=False) if name in wanted]

    def stream(select: Any, key_names: Sequence[str] = SESSION_KEY) -> Iterator[tuple[Owner, Row]]:
        select = select.where(*matching(select.selected_columns[name] for name in key_names))
        with connection.execute(select.execution_options(yield_per=_ROWS_AT_ONCE)) as rows:
            for row in rows:
                owner = owner_of(row, key_names)
                # A case-insensitive collation also finds other spellings, which belong to somebody else.
                if all(wanted.get(name, part) == part for name, part in zip(key_names, owner, strict=True)):
                    yield owner, row

    file.start()
    if dialect.see_every_row is not None:
        tx.execute(dialect.see_every_row)
    for shared in old.shared.values():
        table, names = shared.table, shared.owner_names
        values = dialect.unparsed(table.c.state).label("state"), table.c.update_time
        selects = [] if options.session_id else [sa.select(*table.primary_key, *values)]
        if options.session_id or dialect.case_insensitive_keys:
            # Find the state through the sessions, so that `Alice` gets it too if she shares the row of `alice`.
            of_session = sa.and_(*(old.sessions.c[name] == table.c[name] for name in names))
            joined = sa.select(*(old.sessions.c[name] for name in names), *values)
            selects.append(joined.join_from(old.sessions, table, of_session).where(*matching(old.session_key)))
        for select in selects:
            for owner, row in stream(select, names):
                file.add_owner(owner, row._asdict())
    for owner, row in stream(old.whole_sessions):
        file.add_owner(owner, row._asdict())
    for owner, row in stream(old.whole_events.add_columns(*dialect.stored_order_columns())):
        file.add_event(owner, dialect.stored_order(row), row._asdict())
    orphaned = ~sa.exists().where(old.event_is_of_session)
    count = sa.select(sa.func.count()).select_from(old.events).where(orphaned, *matching(old.event_owner))
    if orphans := connection.scalar(count):
        logger.warning("%s events of deleted sessions are still in ADK's tables, and are left out.", orphans)


class _SnapshotDecoder:
    def __init__(self, context: UpgradeContext, options: ReadOptions, file: _SortingFile) -> None:
        self._context = context
        self._on_unreadable = options.on_unreadable
        self._sorted = file
        self.unreadable = Findings()

    def everything(self) -> Iterator[SharedState | WholeSession]:
        scopes = {len(table.owner_names): scope for scope, table in self._context.old.shared.items()}
        for owner, row in self._sorted.owners():
            if len(owner) in scopes:
                yield from self._shared(scopes[len(owner)], owner, row)
            else:
                yield from self._session(SessionKey(*owner), row)

    def _name(self, problem: Problem) -> None:
        if self._on_unreadable:
            self._on_unreadable(str(problem))
        else:
            self.unreadable.add([problem])

    def _shared(self, scope: Scope, owner: Owner, row: dict[str, Any]) -> Iterator[SharedState]:
        state = states.parse_old(self._context.old.shared[scope].name, owner, row["state"])
        if isinstance(state, Problem):
            self._name(state)
        elif state:
            clock = self._context.clocks[0]
            yield SharedState(scope, owner, state, times.first_epoch(row["update_time"], clock) or 0.0)

    def _session(self, key: SessionKey, row: dict[str, Any]) -> Iterator[WholeSession]:
        unreadable_before = self.unreadable.count
        state = states.parse_old("sessions", key, row["state"])
        if isinstance(state, Problem):
            self._name(state)
            state = {}
        if not key.is_storable:
            return
        rows = self._sorted.events(key)
        possible = [decode.possible_times(each, self._context.zone) for each in rows]
        created = times.creation_epoch(row["create_time"], self._context.clocks, times.earliest(possible))
        events = list(self._events(key, rows, possible, created))
        if self.unreadable.count == unreadable_before:
            yield WholeSession(key, created, events[-1].timestamp if events else created, state, events)

    def _events(
        self, key: SessionKey, rows: list[dict[str, Any]], possible: list[tuple[float, ...]], created: float
    ) -> Iterator[EventRow]:
        """In the order, and with the times, that an upgrade gives them."""
        dialect, epochs = self._context.layout.dialect, times.resolve(possible, created)
        places: Iterable[int] = range(len(rows))
        if not dialect.stored_order_is_exact:
            gists = list(map(ordering.gist_of, rows)) if ordering.is_in_doubt(possible) else []
            places = ordering.order(epochs, possible, gists, keep_ties=dialect.stored_order_settles_ties)
        for place in places:
            try:
                yield self._context.copy_of(rows[place], epochs[place]).row
            except ValueError as error:
                self._name(Problem("events", (*key, rows[place]["id"]), str(error)))
