"""SQLite through aiosqlite. A whole transaction runs on the connection's thread, in one call to it."""

import asyncio
import contextlib
import functools
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store.database.base import JOB_POLL_SECONDS, Database, Failure, Mode
from session_store.database.greenlets import await_, greenlet_spawn
from session_store.database.locks import Locks
from session_store.database.transaction import NO_PARAMETERS, Compiled, Parameters, Row, Statement, Transaction
from session_store.errors import InvalidInputError

logger = logging.getLogger("session_store")
T = TypeVar("T")

BUSY_TIMEOUT_SECONDS = 30
_DATABASE_LIST = sa.text("PRAGMA database_list")
_WRITING = (Mode.WRITE, Mode.YIELDING)


def _in_memory(url: sa.URL) -> bool:
    return url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"


class SqliteDatabase(Database):
    def __init__(self, engine: AsyncEngine, *, owned: bool, schema: str | None) -> None:
        super().__init__(engine, owned=owned, schema=schema)
        self._one_connection = isinstance(engine.pool, sa.StaticPool)
        self._turns = Locks()
        if self._one_connection or _in_memory(engine.url):
            self._engines = _SameEngine(engine, owned=owned)  # type: ignore[assignment]

    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        if "timeout" not in url.query:
            options["connect_args"].setdefault("timeout", BUSY_TIMEOUT_SECONDS)
        if _in_memory(url):
            options.setdefault("poolclass", sa.StaticPool)
        # Every transaction here ends itself. The pool's rollback would be a second call to the thread.
        options.setdefault("pool_reset_on_return", None)
        return url

    def must_exist(self) -> None:
        url = self.engine.url
        if not _in_memory(url) and "uri" not in url.query and not Path(url.database or "").is_file():
            raise InvalidInputError(f"There is no SQLite file {url.database}. An absolute path takes four slashes.")

    @contextlib.asynccontextmanager
    async def exclusive_job(self, waiting: Callable[[], None]) -> AsyncIterator[None]:
        """An empty database beside the real one is a file lock that works on every system."""
        path = next(each.file for each in await self.query(_DATABASE_LIST) if each.name == "main")
        with contextlib.closing(self._connect(lambda: sqlite3.connect(f"{path}-job-lock", timeout=0))) as lock:
            while True:
                try:
                    lock.execute("BEGIN EXCLUSIVE")
                    break
                except sqlite3.OperationalError as error:
                    if not _is_busy(error):
                        raise
                waiting()
                await asyncio.sleep(JOB_POLL_SECONDS)
            yield

    def _turn(self, mode: Mode) -> contextlib.AbstractAsyncContextManager[None]:
        # SQLite waits for its lock by sleeping and trying again, so the writers of one process queue here instead.
        return self._turns.held() if mode in _WRITING or self._one_connection else contextlib.nullcontext()

    async def _run_once(self, work: Callable[[Transaction], T], mode: Mode) -> T:
        if not _can_run_on_its_thread():
            return await super()._run_once(work, mode)
        engine = (await self._engines.current()).sync_engine

        def transact(connection: sqlite3.Connection) -> T:
            try:
                if mode is not Mode.STATEMENT:
                    connection.execute("BEGIN" if mode is Mode.READ else "BEGIN IMMEDIATE")
                result = work(_SqliteTransaction(connection, self.dialect, self._compiled))
                connection.commit()
            except BaseException:
                connection.rollback()
                raise
            return result

        def borrow() -> T:
            pooled = self._connect(engine.raw_connection)
            try:
                _make_durable(pooled, mode)
                return _on_its_thread(pooled, transact)
            finally:
                pooled.close()

        async with self._turn(mode):
            return await greenlet_spawn(borrow)

    async def _connected_once(self, work: Callable[[sa.Connection], T], mode: Mode) -> T:
        async with self._turn(mode):
            return await super()._connected_once(work, mode)

    def _begin(self, connection: sa.Connection, mode: Mode) -> None:
        _make_durable(connection.connection, mode)
        connection.begin()
        # The driver begins no transaction before DDL or a read, unless the caller's engine has a hook for it.
        if not connection.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
            connection.exec_driver_sql("BEGIN IMMEDIATE" if mode in _WRITING else "BEGIN")

    def _classify(self, error: BaseException) -> Failure:
        return Failure.LOCK_TIMEOUT if _is_busy(error) else Failure.OTHER

    def _remedy(self, error: BaseException) -> str:
        return {
            "SQLITE_FULL": "Free some disk space, and try again.",
            "SQLITE_NOTADB": "Check the path in the URL.",
        }.get(getattr(error, "sqlite_errorname", ""), "")


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


@functools.cache
def _can_run_on_its_thread() -> bool:
    """aiosqlite has no public way to run a function on its thread. This looks for the private one."""
    if hasattr(aiosqlite.Connection, "_execute") and hasattr(aiosqlite.Connection, "_conn"):
        return True
    logger.warning(
        "aiosqlite %s has changed inside, so SQLite works more slowly. Upgrade adk-session-store.",
        aiosqlite.__version__,
    )
    return False


def _on_its_thread(pooled: sa.PoolProxiedConnection, work: Callable[[sqlite3.Connection], T]) -> T:
    driver: Any = pooled.driver_connection
    result: T = await_(driver._execute(lambda: work(driver._conn)))
    return result


def _make_durable(pooled: sa.PoolProxiedConnection, mode: Mode) -> None:
    """Turns on WAL and synced commits. That waits for a connection's first write, so that reading changes no file."""
    if mode in _WRITING and "session_store.durable" not in pooled.info:
        _use_synced_wal(pooled.cursor())
        pooled.info["session_store.durable"] = True


def _use_synced_wal(cursor: Any) -> None:
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            cursor.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            # When two connections switch at once, SQLite reports "busy" without waiting.
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            await_(asyncio.sleep(0.01))
    cursor.execute("PRAGMA synchronous=FULL")


class _SameEngine:
    """For a database in memory. Its data lives in one connection, which aiosqlite lets all event loops share."""

    def __init__(self, engine: AsyncEngine, *, owned: bool) -> None:
        self._engine = engine
        self._owned = owned

    async def current(self) -> AsyncEngine:
        return self._engine

    async def close(self) -> None:
        if self._owned:
            await self._engine.dispose()


class _SqliteTransaction(Transaction):
    def __init__(
        self, connection: sqlite3.Connection, dialect: sa.Dialect, compile: Callable[[Statement], Compiled]
    ) -> None:
        self.dialect = dialect
        self._connection = connection
        self._compile = compile

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        compiled = self._compile(statement)
        cursor = self._connection.execute(compiled.sql, compiled.arguments(parameters))
        rows = cursor.fetchall()
        return compiled.named(rows, (name for name, *_ in cursor.description)) if rows else []

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self.rows(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        compiled = self._compile(statement)
        self._connection.executemany(compiled.sql, map(compiled.arguments, many))
