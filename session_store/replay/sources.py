"""Reads sessions one at a time from a store, from ADK's tables or from files, and writes to none of them."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from google.adk.sessions import Session

from session_store import operations
from session_store.database.connect import opened
from session_store.errors import InvalidInputError, UnreadableEventError, UpgradeError
from session_store.events.flatten import WIDEST_LIMITS
from session_store.legacy import reading
from session_store.replay.resumes import Waiting
from session_store.service import ColumnSessionService, store_of, unprepared_store_of
from session_store.storage.owners import SessionKey
from session_store.storage.whole import ReadOptions

Source = str | os.PathLike[str]
"""The URL of a store or of ADK's own tables. Or an export, a session file, or a folder of those."""


class Unreadable(NamedTuple):
    key: SessionKey
    reason: str


_Sessions = AsyncGenerator[Session | Unreadable, None]


@contextlib.asynccontextmanager
async def _opened(source: Source) -> AsyncIterator[ColumnSessionService]:
    """Files are imported into a temporary store, which reads and checks them as `import` does."""
    files = [] if "://" in str(source) else _files(Path(source))
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/sessions.db" if files else str(source)
        options: Any = dataclasses.asdict(WIDEST_LIMITS) | {"create_tables": bool(files), "cache_bytes": 0}
        async with (
            opened(url, create=bool(files)) as database,
            ColumnSessionService(db_engine=database.engine, schema=database.schema, **options) as service,
        ):
            for file in files:
                await operations.import_sessions(service, file)
            yield service


def _files(path: Path) -> list[Path]:
    if path.suffix in (".db", ".sqlite", ".sqlite3"):
        raise InvalidInputError(f"Name a database by its URL, as in sqlite:///{path}")
    files = sorted([*path.glob("*.json"), *path.glob("*.jsonl")]) if path.is_dir() else [path]
    if not files:
        raise InvalidInputError(f"{path} holds no .json or .jsonl file.")
    return files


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


async def conversations(source: Source, wanted: ReadOptions) -> _Sessions:
    """Of a store, the newest first."""
    async with _opened(source) as service:
        read = _of_adks_tables if await _is_in_adks_tables(service) else _of_the_store
        async with contextlib.aclosing(read(service, wanted)) as sessions:
            async for session in sessions:
                yield session


async def waiting_sessions(source: Source, wanted: ReadOptions) -> AsyncGenerator[Waiting | Unreadable, None]:
    async with _opened(source) as service:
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
        cut_off = dict.fromkeys([SessionKey.of(run) async for run in abandoned])
        for key in open_ids | cut_off:
            if isinstance(found := await _load(service, key), Session):
                yield Waiting(found, open_ids.get(key, ()), key in cut_off)
            elif found:
                yield found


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
