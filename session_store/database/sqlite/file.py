"""SQLite through aiosqlite. A whole transaction runs on the connection's thread, in one call to it."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store.database.base import WRITING, Database, Mode
from session_store.database.command_lock import JOB_POLL_SECONDS
from session_store.database.pools import SharedConnection
from session_store.database.retries import Disconnected, Failure
from session_store.database.sqlite import checkpoints, read_only
from session_store.database.sqlite.forks import close_before_forks
from session_store.database.tasks.cancelling import with_connection
from session_store.database.tasks.greenlets import await_, greenlet_spawn
from session_store.database.tasks.groups import Groups
from session_store.database.tasks.locks import Locks
from session_store.database.transaction import NO_PARAMETERS, Compiled, Parameters, Row, Statement, Transaction
from session_store.errors import DatabaseError

logger = logging.getLogger("session_store")
T = TypeVar("T")

BUSY_TIMEOUT_SECONDS = 30
_LARGEST_GROUP = 64
_CHANGING_THE_FILE = (*WRITING, Mode.AUTOCOMMIT)
# `secure_delete` wipes a row where it is now, and not the copies that were left when it moved between pages.
_VACUUM = sa.text("VACUUM")
_DATABASE_LIST = sa.text("PRAGMA database_list")


def _in_memory(url: sa.URL) -> bool:
    return url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"


class SqliteDatabase(Database):
    def __init__(self, engine: AsyncEngine, *, owned: bool, schema: str | None) -> None:
        super().__init__(engine, owned=owned, schema=schema)
        self._one_connection = isinstance(engine.pool, sa.StaticPool)
        self._turns = Locks()
        self._checkpoints = checkpoints.Checkpoints()
        self._groups = Groups(largest=_LARGEST_GROUP, one_at_a_time=True)
        if self._one_connection or _in_memory(engine.url):
            self._pools = SharedConnection(engine, owned=owned)
        elif _can_run_on_its_thread():
            close_before_forks(engine.sync_engine)
        # The commands hand an engine that was set up here to a service, which then does not own it.
        set_up_here = owned or isinstance(engine.pool, sa.NullPool)
        self._read_only_file = read_only.file_of(engine.url) if set_up_here else None
        if self._read_only_file and owned:
            read_only.open_read_only(engine.sync_engine, self._read_only_file)

    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        if "timeout" not in url.query:
            options["connect_args"].setdefault("timeout", BUSY_TIMEOUT_SECONDS)
        if _in_memory(url):
            options.setdefault("poolclass", sa.StaticPool)
        elif read_only.file_of(url):
            for name in ("pool_size", "max_overflow", "pool_timeout", "pool_use_lifo"):
                options.pop(name, None)
            options["poolclass"] = sa.NullPool
        if "mode" in url.query and "uri" not in url.query and not _in_memory(url):
            # SQLAlchemy would ignore `mode=ro` here, and open the file for writing.
            url = url.set(database=Path(url.database or "").absolute().as_uri()).update_query_dict({"uri": "true"})
        # Every transaction here ends itself. The pool's rollback would be a second call to the thread.
        options.setdefault("pool_reset_on_return", None)
        return url

    def exists(self) -> bool:
        url = self.engine.url
        return _in_memory(url) or "uri" in url.query or Path(url.database or "").is_file()

    @contextlib.asynccontextmanager
    async def exclusive_job(self, place: str | None, waiting: Callable[[], None]) -> AsyncIterator[None]:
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

    async def share_commit(self, work: Callable[[Transaction], T]) -> T:
        async def together(works: list[Callable[[Transaction], T]]) -> list[T | Exception]:
            def each(tx: Transaction) -> list[T | Exception]:
                assert isinstance(tx, _SqliteTransaction)
                return list(map(tx.alone_in_failing, works))

            return await self._pools.run(lambda engine: self._run_once(engine, each, Mode.WRITE))

        if not _can_run_on_its_thread():
            return await self.write(work)
        return await self._groups.run(None, work, lambda: self.write(work), together)

    async def forget_deleted_data(self, *, vacuum: bool = False) -> None:
        """Until a checkpoint, the file has the old pages. Until the log is emptied, that may have them too."""
        if vacuum:
            await self.run(lambda tx: tx.execute(_VACUUM), Mode.AUTOCOMMIT)
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while not await self.run(checkpoints.empty_the_log, Mode.AUTOCOMMIT):
            if time.monotonic() > deadline:
                raise DatabaseError(
                    f"The old text is still in the files of {self.name}, because another connection is in a long "
                    "transaction. End that, and run this again."
                )
            await asyncio.sleep(checkpoints.WAIT_SECONDS)

    def _connect(self, connect: Callable[[], T]) -> T:
        if not self._has_connected:
            _create_privately(self.engine.url)
        return super()._connect(connect)

    def _turn(self, mode: Mode) -> contextlib.AbstractAsyncContextManager[None]:
        # SQLite waits for its lock by sleeping and trying again, so the writers of one process queue here instead.
        queues = self._one_connection or (mode in _CHANGING_THE_FILE and mode is not Mode.URGENT)
        return self._turns.held() if queues else contextlib.nullcontext()

    async def _run_once(self, engine: sa.Engine, work: Callable[[Transaction], T], mode: Mode) -> T:
        if not _can_run_on_its_thread():
            return await super()._run_once(engine, work, mode)

        def transact(connection: sqlite3.Connection) -> T:
            try:
                if mode not in (Mode.STATEMENT, Mode.AUTOCOMMIT):
                    connection.execute("BEGIN" if mode is Mode.READ else "BEGIN IMMEDIATE")
                result = work(_SqliteTransaction(connection, self.dialect, self._compiled))
                # As statements, because the driver's own methods do nothing when it is set to autocommit.
                if connection.in_transaction:
                    connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            if checkpoints.HAS_THE_RACE and mode in WRITING:
                self._checkpoints.run_if_due(connection)
            return result

        def borrow() -> sa.PoolProxiedConnection:
            return self._connect(engine.raw_connection)

        def use(pooled: sa.PoolProxiedConnection) -> T:
            with self._on_an_unchanged_file():
                _make_durable(pooled, mode)
                return _on_its_thread(pooled, transact)

        def directly() -> T:
            with contextlib.closing(borrow()) as pooled:
                return use(pooled)

        async with self._turn(mode):
            if self._owned and not self._read_only_file:  # Then returning a connection needs no I/O.
                return await greenlet_spawn(directly)
            return await with_connection(borrow, use, lambda pooled: pooled.close())

    async def long_read(self, work: Callable[[sa.Connection, Transaction], None]) -> None:
        def checked(connection: sa.Connection, tx: Transaction) -> None:
            with self._on_an_unchanged_file():
                work(connection, tx)

        await super().long_read(checked)

    @contextlib.contextmanager
    def _on_an_unchanged_file(self) -> Iterator[None]:
        before = self._read_only_file and read_only.version_of(self._read_only_file)
        try:
            yield
        finally:
            if self._read_only_file and read_only.version_of(self._read_only_file) != before:
                raise Disconnected from OSError("the file keeps changing while it is read")

    async def _connected_once(self, engine: sa.Engine, work: Callable[[sa.Connection], T], mode: Mode) -> T:
        async with self._turn(mode):
            return await super()._connected_once(engine, work, mode)

    def _needs_begin_statement(self, connection: sa.Connection, mode: Mode) -> bool:
        _make_durable(connection.connection, mode)
        connection.begin()
        # The driver begins no transaction before DDL or a read, unless the caller's engine has a hook for it.
        driver: Any = connection.connection.driver_connection
        return mode is not Mode.AUTOCOMMIT and not driver.in_transaction

    def _begin(self, connection: sa.Connection, mode: Mode, by_statement: bool) -> None:
        if by_statement:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if mode in WRITING else "BEGIN")

    def _classify(self, error: BaseException) -> Failure:
        if isinstance(error, sqlite3.ProgrammingError) and "closed database" in str(error):
            return Failure.DISCONNECT  # It was closed for a fork.
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CANTOPEN"):
            return Failure.DENIED
        if str(error).startswith("no such table"):
            return Failure.NO_TABLE
        return Failure.LOCK_TIMEOUT if _is_busy(error) else Failure.OTHER

    def _remedy(self, error: BaseException) -> str:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_READONLY"):
            return "Writing needs the right to write to the file and its folder, and a URL without mode=ro."
        return {
            "SQLITE_FULL": "Free some disk space, and try again.",
            "SQLITE_NOTADB": "Check the path in the URL.",
        }.get(name, "")


def _create_privately(url: sa.URL) -> None:
    """SQLite would let every user of the machine read a new file. Its log gets the same mode as the file."""
    if not _in_memory(url) and url.query.get("mode", "rwc") == "rwc":
        with contextlib.suppress(OSError):  # It exists, or connecting will say what is wrong.
            read_only.path_of(url).touch(0o600, exist_ok=False)


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


@functools.cache
def _can_run_on_its_thread() -> bool:
    """aiosqlite has no public way to run a function on its thread. This looks for the private one."""
    if hasattr(aiosqlite.Connection, "_execute") and hasattr(aiosqlite.Connection, "_conn"):
        return True
    logger.warning(
        "aiosqlite %s has changed inside, so SQLite works more slowly, and the service must be closed before a fork. "
        "Upgrade adk-session-store.",
        aiosqlite.__version__,
    )
    return False


def _on_its_thread(pooled: sa.PoolProxiedConnection, work: Callable[[sqlite3.Connection], T]) -> T:
    driver: Any = pooled.driver_connection
    result: T = await_(driver._execute(contextvars.copy_context().run, work, driver._conn))
    return result


def _make_durable(pooled: sa.PoolProxiedConnection, mode: Mode) -> None:
    """Turns on WAL and synced commits. That waits for a connection's first write, so that reading changes no file."""
    if mode in _CHANGING_THE_FILE and "session_store.durable" not in pooled.info:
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
    # Otherwise what is deleted or encrypted stays readable in the file's free pages.
    cursor.execute("PRAGMA secure_delete=ON")
    if checkpoints.HAS_THE_RACE and _can_run_on_its_thread():
        for setting in checkpoints.SETTINGS:
            cursor.execute(setting)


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

    def updates_a_row(self, update: Statement, parameters: Parameters) -> bool:
        compiled = self._compile(update)
        return bool(self._connection.execute(compiled.sql, compiled.arguments(parameters)).rowcount)

    def alone_in_failing(self, work: Callable[[Transaction], T]) -> T | Exception:
        """Undoes only this work if it raises. After an error of SQLite's, the whole transaction may be gone."""
        self._connection.execute("SAVEPOINT member")
        result: T | Exception
        try:
            result = work(self)
        except sqlite3.Error:
            raise
        except Exception as error:
            self._connection.execute("ROLLBACK TO member")
            self.remembered.clear()
            result = error
        self._connection.execute("RELEASE member")
        return result

    def aside(self, size: int, work: Callable[[], T]) -> T:
        return work()  # This is the connection's thread already.
