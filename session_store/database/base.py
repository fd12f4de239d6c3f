"""Connections, transactions, retries and the translation of driver errors."""

import asyncio
import contextlib
import enum
import functools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store.database.engines import LoopEngines
from session_store.database.greenlets import greenlet_spawn
from session_store.database.lookups import KeyScan
from session_store.database.transaction import (
    NO_PARAMETERS,
    Compiled,
    CoreTransaction,
    Parameters,
    Row,
    Statement,
    Transaction,
)
from session_store.database.urls import shown
from session_store.errors import DatabaseError, InvalidInputError

T = TypeVar("T")

CONNECT_TIMEOUT_SECONDS = 10
JOB_POLL_SECONDS = 0.2
# After a restart of the server every pooled connection is dead, and each one costs an attempt.
_MAX_ATTEMPTS = 40
_LOCK_PATIENCE_SECONDS = 300
_CHECK_THE_URL = "Check that the database is there and running, and the URL's address and credentials."


class Mode(enum.Enum):
    """The kind of transaction that some work needs."""

    STATEMENT = "one reading statement, which is a snapshot by itself"
    READ = "one snapshot"
    WRITE = "all or nothing"
    AUTOCOMMIT = "for DDL that refuses to run in a transaction"
    YIELDING = "a write that waits only briefly for a lock and then tries again, so that nobody queues behind it"


class Failure(enum.Enum):
    DISCONNECT = enum.auto()
    # A deadlock, or a key that a concurrent writer inserted first. The next attempt sees what that writer did.
    RACE = enum.auto()
    LOCK_TIMEOUT = enum.auto()
    OTHER = enum.auto()


class Disconnected(Exception):
    """Raised from a driver's error when the connection died under it."""


class Database:
    """Runs *work*, a plain function that takes a `Transaction`.

    Work must be safe to repeat even after its commit: a connection can be lost before the commit is acknowledged.
    """

    driver_errors: ClassVar[tuple[type[Exception], ...]] = ()
    transactional_ddl: ClassVar[bool] = True
    # Whether `write_in_one_statement` is available.
    writes_in_one_statement: ClassVar[bool] = False

    def __init__(self, engine: AsyncEngine, *, owned: bool, schema: str | None) -> None:
        self.engine = engine
        self.dialect = engine.dialect
        self.schema = schema
        # Goes before a table's name in SQL that is not built by SQLAlchemy.
        self.prefix = f"{self.dialect.identifier_preparer.quote_identifier(schema)}." if schema else ""
        self.name = shown(engine.url)
        self._owned = owned
        self._engines = LoopEngines(engine, owned=owned)
        self._errors: tuple[type[Exception], ...] = (sa.exc.SQLAlchemyError, OSError, Disconnected)
        self._errors += (self.dialect.loaded_dbapi.Error, *self.driver_errors)
        self._compiled = functools.lru_cache(maxsize=512)(
            functools.partial(Compiled, dialect=engine.dialect, schema=schema)
        )

    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        """Fills in this database's defaults for `create_async_engine`."""
        return url

    async def query(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        return await self.run(lambda tx: tx.rows(statement, parameters), Mode.STATEMENT)

    async def read(self, work: Callable[[Transaction], T]) -> T:
        return await self.run(work, Mode.READ)

    async def write(self, work: Callable[[Transaction], T]) -> T:
        return await self.run(work, Mode.WRITE)

    async def run(self, work: Callable[[Transaction], T], mode: Mode) -> T:
        return await self._retrying(lambda: self._run_once(work, mode), mode)

    async def pages(
        self, scan: KeyScan, size: int, parameters: Parameters = NO_PARAMETERS
    ) -> AsyncIterator[Sequence[Row]]:
        """Reads each page in a transaction of its own."""
        after = None
        while True:
            read = functools.partial(scan.page, after=after, limit=size, parameters=parameters)
            if page := await self.run(read, Mode.STATEMENT):
                yield page
            if len(page) < size:
                return
            after = scan.position_of(page[-1])

    async def connected(self, work: Callable[[sa.Connection], T], mode: Mode) -> T:
        """For DDL and reflection, which need SQLAlchemy's own connection."""
        return await self._retrying(lambda: self._connected_once(work, mode), mode)

    async def write_in_one_statement(self, sql: str, arguments: Sequence[Any]) -> int:
        """Commits one statement in one round trip. Returns the number of rows, which is 0 after a duplicate key."""
        raise NotImplementedError

    @contextlib.contextmanager
    def schema_lock(self, connection: sa.Connection) -> Iterator[None]:
        """Keeps other processes from changing our tables, and makes DDL that names no schema use ours."""
        yield

    @contextlib.asynccontextmanager
    async def exclusive_job(self, waiting: Callable[[], None]) -> AsyncIterator[None]:
        """Runs one long job at a time. The lock ends with its connection, so a killed job frees it."""
        lock, unlock = self._job_lock()
        engine = await self._engines.current()
        connection = await greenlet_spawn(self._connect, engine.sync_engine.connect)
        try:
            await greenlet_spawn(connection.execution_options, isolation_level="AUTOCOMMIT")
            # Polled: a statement that waited would hold up the running job's CREATE INDEX CONCURRENTLY.
            while not await greenlet_spawn(connection.scalar, lock):
                waiting()
                await asyncio.sleep(JOB_POLL_SECONDS)
            yield
        finally:
            with contextlib.suppress(*self._errors):
                await greenlet_spawn(connection.execute, unlock)
            await greenlet_spawn(connection.close)

    def _job_lock(self) -> tuple[Statement, Statement]:
        """One statement that tries to take the lock and says whether it did, and one that frees it."""
        raise NotImplementedError

    def must_exist(self) -> None:
        """Raises if connecting would create the database. A command must not do that for a mistyped name."""

    async def close(self) -> None:
        await self._engines.close()

    async def _run_once(self, work: Callable[[Transaction], T], mode: Mode) -> T:
        return await self._connected_once(lambda connection: work(self._core_transaction(connection)), mode)

    def _core_transaction(self, connection: sa.Connection) -> Transaction:
        return CoreTransaction(connection)

    async def _connected_once(self, work: Callable[[sa.Connection], T], mode: Mode) -> T:
        engine = (await self._engines.current()).sync_engine

        def transact() -> T:
            with self._connect(engine.connect) as connection:
                if self.schema:
                    connection.execution_options(schema_translate_map={None: self.schema})
                self._begin(connection, mode)
                result = work(connection)
                connection.commit()
                return result

        return await greenlet_spawn(transact)

    def _begin(self, connection: sa.Connection, mode: Mode) -> None:
        level = {Mode.READ: "REPEATABLE READ", Mode.AUTOCOMMIT: "AUTOCOMMIT"}.get(mode, "READ COMMITTED")
        if not self._owned or level != connection.default_isolation_level:
            connection.execution_options(isolation_level=level)

    def _connect(self, connect: Callable[[], T]) -> T:
        try:
            return connect()
        except sa.exc.TimeoutError as error:
            raise DatabaseError(f"No connection to {self.name} became free in time. Raise pool_size.") from error
        except self._errors as error:
            raise DatabaseError(
                f"Cannot connect to {self.name}: {_cause_of(error)}. {self._remedy(_original(error)) or _CHECK_THE_URL}"
            ) from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"The driver refuses an option of the URL {self.name}: {error}") from None

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], mode: Mode) -> T:
        attempts = 0
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            try:
                return await attempt()
            except self._errors as error:
                attempts += 1
                lost = isinstance(error, Disconnected) or getattr(error, "connection_invalidated", False)
                failure = Failure.DISCONNECT if lost else self._classify(_original(error))
                if failure is Failure.LOCK_TIMEOUT and mode is Mode.YIELDING and time.monotonic() < deadline:
                    await asyncio.sleep(random.uniform(0.5, 1) * min(0.2 * attempts, 2))
                elif failure in (Failure.DISCONNECT, Failure.RACE) and attempts < _MAX_ATTEMPTS:
                    await asyncio.sleep(random.uniform(0, 0.002 * attempts))
                else:
                    remedy = self._remedy(_original(error))
                    if failure is Failure.LOCK_TIMEOUT:
                        remedy = "Another transaction holds a lock. End it, and try again."
                    raise DatabaseError(f"{self.name}: {_cause_of(error)}. {remedy}".rstrip()) from error

    def _classify(self, error: BaseException) -> Failure:
        return Failure.OTHER

    def _remedy(self, error: BaseException) -> str:
        return ""


def _original(error: BaseException) -> BaseException:
    return getattr(error, "orig", None) or (isinstance(error, Disconnected) and error.__cause__) or error


def _cause_of(error: BaseException) -> str:
    """The first line of the driver's message. Later ones quote the statement and the users' data."""
    original = _original(error)
    if isinstance(original, TimeoutError):
        return "no answer in time"
    return str(original).partition("\n")[0].rstrip(".") or type(original).__name__
