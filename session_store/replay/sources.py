"""Reads sessions from a store, from ADK's tables or from files, and writes to none of them."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from google.adk.sessions import Session

from session_store import operations
from session_store.database.connect import opened
from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError, UnreadableEventError, UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import Altered
from session_store.events.flatten import WIDEST_LIMITS
from session_store.legacy import reading
from session_store.replay.record import SHARED, StoredConversation
from session_store.replay.recoveries import CutOffRun
from session_store.replay.report import Overrun
from session_store.runs.recovery.records import LineKind, Recorded
from session_store.service import ColumnSessionService, store_of, unprepared_store_of
from session_store.storage.owners import SessionKey, where
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.whole import ReadOptions

_SQLITE_HEADER = b"SQLite format 3\0"
_WRITE_TIMES = [
    (each, sa.select(each.table.c.name, each.table.c.update_time).where(each.owned, each.table.c.update_time > 0))
    for each in STATE_TABLES.values()
    if each.prefix
]
Source = str | os.PathLike[str]
"""The URL or SQLite file of a store or of ADK's own tables. Or an export, a session file, or a folder of those."""


class Unreadable(NamedTuple):
    key: SessionKey
    reason: str


class Waiting(NamedTuple):
    session: Session
    interrupt_ids: Collection[str]
    # A run that recovery will take up; or why the abandoned one cannot be judged.
    run: CutOffRun | str | None = None


_Sessions = AsyncGenerator[Session | Unreadable, None]


@contextlib.asynccontextmanager
async def opened_source(source: Source) -> AsyncIterator[ColumnSessionService]:
    """Files are imported into a temporary store, which reads and checks them as `import` does."""
    url: Any = str(source)
    files = []
    if "://" not in url and _is_sqlite(Path(source)):
        url = sa.URL.create("sqlite", database=str(Path(source).resolve()))
    elif "://" not in url:
        files = _files(Path(source))
    with tempfile.TemporaryDirectory() as folder:
        options: Any = dataclasses.asdict(WIDEST_LIMITS) | {"create_tables": bool(files), "cache_bytes": 0}
        async with (
            opened(f"sqlite:///{folder}/sessions.db" if files else url, create=bool(files)) as database,
            ColumnSessionService(db_engine=database.engine, schema=database.schema, **options) as service,
        ):
            for file in files:
                await _import(service, file)
            yield service


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def _files(path: Path) -> list[Path]:
    files = sorted([*path.glob("*.json"), *path.glob("*.jsonl")]) if path.is_dir() else [path]
    if not files:
        raise InvalidInputError(f"{path} holds no .json or .jsonl file.")
    return files


async def _import(service: ColumnSessionService, file: Path) -> None:
    """A recording may have nothing but events, as those of ADK's samples do. A replay needs no true ids."""
    try:
        await operations.import_sessions(service, file)
    except InvalidInputError:
        session = None
        with contextlib.suppress(OSError, ValueError, RecursionError):
            session = json.loads(file.read_bytes()) if file.suffix == ".json" else None
        if not (isinstance(session, dict) and isinstance(session.get("events"), list)):
            raise
        spellings = {("id",): file.name.removesuffix(".json"), ("appName", "app_name"): "app"}
        spellings["userId", "user_id"] = "user"
        lacking = {names[0]: value for names, value in spellings.items() if not any(map(session.get, names))}
        if not lacking:
            raise
        given = {name: value for name, value in session.items() if value}
        try:
            await operations.import_sessions(service, io.BytesIO(json.dumps({"events": []} | given | lacking).encode()))
        except InvalidInputError as error:
            raise InvalidInputError(f"{file}: {error}") from None


async def _pages(list_page: Callable[..., Awaitable[operations.Page[Any]]]) -> AsyncIterator[Any]:
    page = await list_page(cursor=None)
    while True:
        for item in page.items:
            yield item
        if page.next_cursor is None:
            return
        page = await list_page(cursor=page.next_cursor)


async def _is_in_adks_tables(service: ColumnSessionService) -> bool:
    if await reading.is_not_upgraded(unprepared_store_of(service).database):
        return True
    try:
        await (await store_of(service)).require_settled()
    except UpgradeError as error:
        raise UpgradeError(f"{error} Until then, loading a session could write to the database.") from None
    return False


async def _of_adks_tables(service: ColumnSessionService, wanted: ReadOptions) -> _Sessions:
    rows: list[str] = []
    options = dataclasses.replace(wanted, on_unreadable=rows.append)
    async with contextlib.aclosing(reading.read_sessions(unprepared_store_of(service).database, options)) as found:
        async for session in found:
            # It may lack a row that was named since the session before.
            key = SessionKey(session.app_name, session.user_id, session.id)
            yield Unreadable(key, rows[0]) if rows else session
            rows.clear()
    if rows:
        yield Unreadable(SessionKey("", "", ""), rows[0])


async def _of_the_store(service: ColumnSessionService, wanted: ReadOptions) -> _Sessions:
    filters: Any = {"app_name": wanted.app_name, "user_id": wanted.user_id, "with_state": False}
    async for listed in _pages(functools.partial(operations.page_sessions, service, **filters)):
        key = SessionKey(listed.app_name, listed.user_id, listed.id)
        if wanted.session_id in (None, listed.id) and (found := await _load(service, key)):
            yield found


async def _load(service: ColumnSessionService, key: SessionKey) -> Session | Unreadable | None:
    try:
        return await service.get_session(**key._asdict())
    except UnreadableEventError as error:
        return Unreadable(key, str(error))


async def conversations(
    service: ColumnSessionService, wanted: ReadOptions
) -> AsyncGenerator[StoredConversation | Unreadable, None]:
    """Of a store, the newest first."""
    is_adks = await _is_in_adks_tables(service)
    async with contextlib.aclosing((_of_adks_tables if is_adks else _of_the_store)(service, wanted)) as sessions:
        async for each in sessions:
            if isinstance(each, Unreadable):
                yield each
            elif is_adks or not any(key.startswith(SHARED) for key in each.state):
                yield StoredConversation(each, {})
            else:  # Read after the session, so that a key which was written in between counts as new.
                read = functools.partial(_write_times, key=SessionKey(each.app_name, each.user_id, each.id))
                yield StoredConversation(each, await (await store_of(service)).database.read(read))


def _write_times(tx: Transaction, key: SessionKey) -> dict[str, float]:
    return {
        table.prefix + row.name: row.update_time
        for table, statement in _WRITE_TIMES
        for row in tx.rows(statement, where(table.owner_of(key)))
    }


async def was_cut_off(service: ColumnSessionService, key: SessionKey, turn: Overrun) -> bool | None:
    """None if no `DurableRunner` has carried the turn out."""
    if await _is_in_adks_tables(service):
        return None
    database = (await store_of(service)).database
    runs = await database.read(lambda tx: run_rows.of_invocation(tx, key, turn.invocation_id))
    last = max((run for run in runs if run.start_seq <= turn.start), key=lambda run: run.number, default=None)
    return None if last is None else last.status != run_rows.Status.FINISHED


async def waiting_sessions(
    service: ColumnSessionService, wanted: ReadOptions
) -> AsyncGenerator[Waiting | Unreadable, None]:
    if await _is_in_adks_tables(service):
        async with contextlib.aclosing(_of_adks_tables(service, wanted)) as sessions:
            async for session in sessions:
                if isinstance(session, Unreadable):
                    yield session
                elif ids := _unanswered(session):
                    yield Waiting(session, ids)
        return
    # Only ids are gathered first, so that a session with several interrupts is loaded once.
    filters: Any = {"app_name": wanted.app_name, "user_id": wanted.user_id, "session_id": wanted.session_id}
    open_ids: dict[SessionKey, list[str]] = {}
    async for interrupt in _pages(functools.partial(operations.list_interrupts, service, **filters)):
        open_ids.setdefault(SessionKey.of(interrupt), []).append(interrupt.id)
    abandoned = _pages(functools.partial(operations.list_runs, service, status="abandoned", **filters))
    cut_off = {SessionKey.of(run): run.number async for run in abandoned}
    for key in dict.fromkeys([*open_ids, *cut_off]):
        run = await _cut_off_run(service, key, cut_off[key]) if key in cut_off else None
        found = await _load(service, key)
        if run and run != await _cut_off_run(service, key, cut_off[key]):
            run = "its cut-off run was taken up while it was read"
        if isinstance(found, Session):
            yield Waiting(found, open_ids.get(key, ()), run)
        elif found:
            yield found


async def _cut_off_run(service: ColumnSessionService, key: SessionKey, number: int) -> CutOffRun | str:
    store = await store_of(service)
    try:
        return await store.database.read(lambda tx: _read_run(tx, store.codec, key, number))
    except Altered:
        return "the journal of its cut-off run was altered, so no code recovers it"


def _read_run(tx: Transaction, codec: Codec, key: SessionKey, number: int) -> CutOffRun | str:
    row = run_rows.find(tx, key, number)
    if row is None or run_rows.status_of(row) != run_rows.Status.ABANDONED:
        return "its cut-off run was taken up while it was read"
    if row.cancel_requested:
        return "its cut-off run is being cancelled, so no code recovers it"
    journal = Recorded.parse(journal_rows.read_steps(tx, codec, row))
    if not journal.rows:
        return "its cut-off run has no journal, so no code recovers it"
    found = journal.last(LineKind.FOUND)
    memory = journal_rows.find(tx, codec, key, journal_rows.of_invocation(found[1])) if found else None
    return CutOffRun(number, journal, memory[1] if memory else None)


def _unanswered(session: Session) -> list[str]:
    """ADK's tables have no index of interrupts."""
    asked: dict[str, int] = {}
    first_of_invocation: dict[str, int] = {}
    for place, event in enumerate(session.events):
        first_of_invocation.setdefault(event.invocation_id, place)
        asked |= dict.fromkeys(event.long_running_tool_ids or (), place)
        answered = {each.id for each in event.get_function_responses()} if event.author == "user" else set()
        rewound_to = first_of_invocation.get(event.actions.rewind_before_invocation_id or "?", place + 1)
        if answered or rewound_to <= place:
            asked = {id: at for id, at in asked.items() if id not in answered and at < rewound_to}
    return list(asked)
