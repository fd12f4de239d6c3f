"""Connections, transactions, retries and the translation of driver errors."""

import asyncio
import contextlib
import enum
import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store import last_read
from session_store.database import command_lock
from session_store.database.lookups import KeyScan
from session_store.database.pools import Pools
from session_store.database.retries import (
    DEFAULT_RECONNECT_PATIENCE,
    CannotConnect,
    Conflict,
    Disconnected,
    Failure,
    Retries,
)
from session_store.database.tasks.cancelling import with_connection
from session_store.database.tasks.greenlets import greenlet_spawn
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
TOO_MANY_CONNECTIONS = "Lower pool_size, or raise the server's limit on connections."
FOREIGN_KEY_IN_THE_WAY = "Drop that foreign key, or change the rows that it is about, and try again."
_CHECK_THE_URL = "Check that the database is there and running, and the URL's address and credentials."


class Mode(enum.Enum):
    """The kind of transaction that some work needs."""

    STATEMENT = "one reading statement, which is a snapshot by itself"
    READ = "one snapshot"
    WRITE = "all or nothing"
    ONE_WRITE = "one writing statement, which is all or nothing by itself"
    URGENT = "as ONE_WRITE, but it does not queue behind this process's writers, whose event loop may be blocked"
    AUTOCOMMIT = "for DDL that refuses to run in a transaction"
    YIELDING = "a write that waits only briefly for a lock and then tries again, so that nobody queues behind it"
    ONE_TRY = "a write that waits only briefly for a lock, and then fails"


SHORT_WAITS = (Mode.YIELDING, Mode.ONE_TRY)
WRITING = (Mode.WRITE, Mode.ONE_WRITE, Mode.URGENT, *SHORT_WAITS)
_REMEDIES = {
    Failure.LOCK_TIMEOUT: "Another transaction holds a lock. End it, and try again.",
    Failure.READ_ONLY: "The server is read-only. Name the primary in the URL, or all hosts of the cluster.",
    Failure.NO_TABLE: "If it is one of the store's, run `session-store upgrade URL`.",
}


class Locked(DatabaseError):
    """A write in one of the modes SHORT_WAITS has not got its lock."""


class _Undo(Exception):
    """Rolls a transaction back."""


class Database:
    """Runs *work*, a plain function that takes a `Transaction`.

    Work must be safe to repeat even after its commit: a connection can be lost before the commit is acknowledged.
    """

    driver_errors: ClassVar[tuple[type[Exception], ...]] = ()
    # Whether tables may be spread over several servers, which rules some statements out.
    is_sharded = False
    # Whether the pool is known to wait for nothing when it lends an open connection, or takes one back.
    has_default_pool = False

    def __init__(self, engine: AsyncEngine, *, owned: bool, schema: str | None) -> None:
        self.engine = engine
        self.dialect = engine.dialect
        self.schema = schema
        # Goes before a table's name in SQL that is not built by SQLAlchemy.
        self.prefix = f"{self.dialect.identifier_preparer.quote_identifier(schema)}." if schema else ""
        self.name = shown(engine.url)
        self._owned = owned
        self.reconnect_patience = DEFAULT_RECONNECT_PATIENCE
        # Until something has worked, a failure is more likely a wrong URL than an outage.
        self._has_connected = self._has_written = False
        # Called with the holders of a lock, each time that a write in the mode YIELDING has to try again.
        self.on_blocked: Callable[[list[str]], None] = lambda holders: None
        self._pools = Pools(engine, owned=owned)
        self._errors: tuple[type[Exception], ...] = (sa.exc.SQLAlchemyError, OSError, Disconnected, CannotConnect)
        self._errors += (Conflict, self.dialect.loaded_dbapi.Error, *self.driver_errors)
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

    async def share_commit(self, work: Callable[[Transaction], T]) -> T:
        """As `write`, but on SQLite the writers that are waiting commit together. Each succeeds or fails alone."""
        return await self.write(work)

    async def run(self, work: Callable[[Transaction], T], mode: Mode) -> T:
        return await self._retrying(lambda engine: self._run_once(engine, work, mode), mode)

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
        return await self._retrying(lambda engine: self._connected_once(engine, work, mode), mode)

    async def long_read(self, work: Callable[[sa.Connection, Transaction], None]) -> None:
        """One snapshot. The connection is for results that are too large to fetch at once."""
        await self.connected(lambda connection: work(connection, self._core_transaction(connection)), Mode.READ)

    @property
    def writes_in_one_statement(self) -> bool:
        """Whether the three methods below can be used."""
        return False

    async def write_in_one_statement(self, sql: str, arguments: Sequence[Any]) -> bool:
        """Commits one statement in one round trip. False if it returned no row, or met a duplicate key."""
        raise NotImplementedError

    async def write_in_one_round_trip(self, sql: str, many: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        """Runs a statement once for each list of arguments, in one transaction, and returns all of their rows."""
        raise NotImplementedError

    async def share_commit_of_statement(self, alone: str, in_company: str, arguments: Sequence[Any]) -> bool:
        """Whether the statement wrote a row. It comes in two forms: `alone` with a RETURNING, `in_company` without."""
        raise NotImplementedError

    async def listen(self, channel: str, on_notice: Callable[[str], None], on_listening: Callable[[], None]) -> None:
        """Passes on a channel's notices, from any thread, over a connection outside the pool.

        It returns when that is lost, or at once if there can be no notices. `on_listening` is called when one has
        arrived, which it does not through a pooler in transaction mode.
        """

    async def look_for_shards(self) -> None:
        """Sets `is_sharded`."""

    async def wait_until_visible(self, write: Callable[[Transaction], object]) -> None:
        """For a committed write to a table that every Citus node has a copy of.

        Citus reports the commit even if a worker has crashed before it committed its own copy. Writing the same rows
        again waits until that worker has caught up. This second write is rolled back.
        """

        def write_and_undo(tx: Transaction) -> None:
            write(tx)
            raise _Undo

        with contextlib.suppress(_Undo):
            await self.write(write_and_undo)

    @contextlib.contextmanager
    def schema_lock(self, connection: sa.Connection) -> Iterator[None]:
        """Keeps other processes from changing our tables, and makes DDL that names no schema use ours."""
        yield

    @contextlib.asynccontextmanager
    async def exclusive_job(self, place: str | None, waiting: Callable[[], None]) -> AsyncIterator[None]:
        """Runs one long job at a time. `place` is the schema that the job is about, where there are schemas."""
        lock = self._job_lock(place)
        # A job has its `Database` to itself, so the connection is one of the caller's own loop.
        connection = await self._retrying(lambda engine: greenlet_spawn(self._connect, engine.connect), Mode.STATEMENT)
        async with command_lock.holding(connection, lock, waiting):
            yield

    def _job_lock(self, place: str | None) -> command_lock.JobLock:
        raise NotImplementedError

    async def lock_holders(self) -> list[str]:
        """Describes the long transactions of others that hold locks here, as far as this role may see them."""
        return []

    async def holding_up_ddl(self) -> list[str]:
        """Describes the transactions that a long DDL statement of ours is waiting for."""
        return await self.lock_holders()

    def end_stalled_transactions_after(self, seconds: float) -> None:
        """Has the server roll back a write of ours that sits idle, where that costs nothing.

        A process that is frozen in mid-transaction would otherwise keep its locks until it wakes.
        """

    async def forget_deleted_data(self, *, vacuum: bool = False) -> None:
        """Removes the copies of deleted rows from a SQLite file. `vacuum` rewrites it, which gets the last of them."""

    def exists(self) -> bool:
        """False if connecting would create the database. A command must not do that for a mistyped name."""
        return True

    def pools_in_use(self) -> dict[str, sa.Pool]:
        return self._pools.in_use()

    async def close(self) -> None:
        await self._pools.close()

    async def _run_once(self, engine: sa.Engine, work: Callable[[Transaction], T], mode: Mode) -> T:
        return await self._connected_once(engine, lambda connection: work(self._core_transaction(connection)), mode)

    def _core_transaction(self, connection: sa.Connection) -> Transaction:
        return CoreTransaction(connection, self.is_sharded)

    async def _connected_once(self, engine: sa.Engine, work: Callable[[sa.Connection], T], mode: Mode) -> T:
        # Set while the driver is in autocommit, and a transaction is open only because we sent BEGIN.
        ends_by_statement = False

        def transact(connection: sa.Connection) -> T:
            nonlocal ends_by_statement
            if self.schema:
                connection.execution_options(schema_translate_map={None: self.schema})
            try:
                ends_by_statement = self._needs_begin_statement(connection, mode)
                self._begin(connection, mode, ends_by_statement)
                result = work(connection)
                if ends_by_statement:
                    connection.exec_driver_sql("COMMIT")
                    ends_by_statement = False
                connection.commit()
                return result
            except Exception as error:
                failure = self._classify(original(error))
                if failure in (Failure.READ_ONLY, Failure.DISCONNECT):
                    connection.invalidate()
                if failure is Failure.DISCONNECT and not isinstance(error, self._errors):
                    raise Disconnected from error
                raise

        def give_back(connection: sa.Connection) -> None:
            try:
                if ends_by_statement and not connection.invalidated:
                    connection.exec_driver_sql("ROLLBACK")
                connection.rollback()
            except Exception:  # The error that led here is the one to report.
                connection.invalidate()
            finally:
                connection.close()

        return await with_connection(lambda: self._connect(engine.connect), transact, give_back)

    def _needs_begin_statement(self, connection: sa.Connection, mode: Mode) -> bool:
        return mode is not Mode.AUTOCOMMIT and self._autocommits(connection)

    def _autocommits(self, connection: sa.Connection) -> bool:
        """Asks the driver, because SQLAlchemy does not know of an `autocommit` in `connect_args`."""
        raise NotImplementedError

    def _begin(self, connection: sa.Connection, mode: Mode, by_statement: bool) -> None:
        """Sets what the work relies on, for this transaction only. The connection stays as its owner set it up."""
        if mode is not Mode.AUTOCOMMIT:
            level = "REPEATABLE READ" if mode is Mode.READ else "READ COMMITTED"
            for statement in self._begin_statements(connection, level, by_statement):
                connection.exec_driver_sql(statement)
        elif not self._autocommits(connection):
            connection.execution_options(isolation_level="AUTOCOMMIT")

    def _begin_statements(self, connection: sa.Connection, level: str, by_statement: bool) -> list[str]:
        raise NotImplementedError

    def _connect(self, connect: Callable[[], T]) -> T:
        try:
            connection = connect()
        except sa.exc.TimeoutError as error:
            raise DatabaseError(f"No connection to {self.name} became free in time. Raise pool_size.") from error
        except self._errors as error:
            raise CannotConnect from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"The driver refuses an option of the URL {self.name}: {error}") from None
        self._has_connected = True
        return connection

    async def _retrying(self, attempt: Callable[[sa.Engine], Coroutine[Any, Any, T]], mode: Mode) -> T:
        retries = None
        while True:
            last_read.asked_at.set(time.perf_counter())
            try:
                result = await self._pools.run(attempt)
                self._has_written |= mode in WRITING
                return result
            except self._errors as error:
                if await self._has_become_sharded(original(error)):
                    continue
                retries = retries or Retries(self.reconnect_patience, waits_for_locks=mode is Mode.YIELDING)
                failure = self._failure(error)
                is_locked = failure is Failure.LOCK_TIMEOUT and mode in SHORT_WAITS
                holders = await self.lock_holders() if is_locked else []
                if (pause := retries.pause_after(failure)) is None:
                    held_by = f" Locks are held by {'; '.join(holders)}." if holders else ""
                    raise (Locked if is_locked else DatabaseError)(self._message(error) + held_by) from error
                if holders:
                    self.on_blocked(holders)
            await asyncio.sleep(pause)

    async def _has_become_sharded(self, error: BaseException) -> bool:
        return False

    def _failure(self, error: Exception) -> Failure:
        failure = Failure.RACE if isinstance(error, Conflict) else self._classify(original(error))
        if isinstance(error, CannotConnect):
            outage = failure is Failure.UNAVAILABLE or (self._has_connected and failure is not Failure.DENIED)
            return Failure.UNAVAILABLE if outage else Failure.OTHER
        if failure is Failure.READ_ONLY:
            return Failure.UNAVAILABLE if self._has_written else failure
        lost = isinstance(error, Disconnected) or getattr(error, "connection_invalidated", False)
        return Failure.DISCONNECT if lost else failure

    def _message(self, error: Exception) -> str:
        cause = original(error)
        remedy = self._remedy(cause) or _REMEDIES.get(self._classify(cause), "")
        if not isinstance(error, CannotConnect):
            return f"{self.name}: {_first_line(cause)}. {remedy}".rstrip()
        if self._failure(error) is Failure.UNAVAILABLE:
            remedy = f"{remedy} It was tried for {self.reconnect_patience:g} s (reconnect_patience).".lstrip()
        return f"Cannot connect to {self.name}: {_first_line(cause)}. {remedy or _CHECK_THE_URL}"

    def _classify(self, error: BaseException) -> Failure:
        return Failure.OTHER

    def _remedy(self, error: BaseException) -> str:
        return ""


def original(error: BaseException) -> BaseException:
    """The driver's own error, inside ours and SQLAlchemy's."""
    if isinstance(error, Disconnected | CannotConnect) and error.__cause__:
        error = error.__cause__
    return getattr(error, "orig", None) or error


def _first_line(error: BaseException) -> str:
    """Later lines of a driver's message quote the statement and the users' data."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
