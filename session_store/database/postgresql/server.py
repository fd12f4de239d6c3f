"""PostgreSQL. With asyncpg, statements go straight to the driver, past SQLAlchemy."""

import contextlib
import functools
import re
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.pool.base import ManagesConnection

from session_store.database.base import FOREIGN_KEY_IN_THE_WAY, SHORT_WAITS, TOO_MANY_CONNECTIONS, Database, Mode
from session_store.database.command_lock import JobLock
from session_store.database.postgresql import bulk, idle_connections, listening, url_options
from session_store.database.retries import Disconnected, Failure
from session_store.database.tasks.greenlets import await_, greenlet_spawn
from session_store.database.tasks.groups import Groups
from session_store.database.transaction import NO_PARAMETERS, Compiled, Parameters, Row, Statement, Transaction
from session_store.errors import DatabaseError, InvalidInputError

T = TypeVar("T")

_SHORT_LOCK_WAITS = "SET LOCAL lock_timeout = '150ms'"
_BEGIN = {
    Mode.READ: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    **dict.fromkeys((Mode.WRITE, Mode.ONE_WRITE, Mode.URGENT), "BEGIN ISOLATION LEVEL READ COMMITTED"),
    **dict.fromkeys(SHORT_WAITS, f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SHORT_LOCK_WAITS}"),
}
# psycopg gets values as text, whose form depends on these. asyncpg gets them in binary.
_EXACT_TEXT = "; SET LOCAL extra_float_digits = 3; SET LOCAL DateStyle = ISO"
_ABOUT_THE_SERVER = sa.text("""
    SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL AS has_citus,
           current_setting('default_transaction_isolation') AS isolation""")
# One connection to each worker. A read then has one snapshot of it, and a write sees all that it has written there.
_ON_CITUS = "SET LOCAL citus.multi_shard_modify_mode = 'sequential'"
# What Citus refuses statements with.
_NOT_SUPPORTED = ("0A000", "XX000")
# Citus translates no message, and gives these no code.
_SHARD_OUT_OF_REACH = re.compile(
    "failure on connection marked as essential|could not commit transaction for shard"
    "|could not find valid entry for shard|shard for the given value does not exist"
)
# Small enough that the server works on one group while the next is prepared.
_LARGEST_GROUP = 12
# The setting exists from PostgreSQL 14 on.
_NO_IDLE_TIMEOUT = sa.text("SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'")
_BLOCKERS_OF_DDL = sa.text("""
    SELECT pid, concat_ws(' as ', coalesce(nullif(application_name, ''), backend_type), usename) AS who
    FROM pg_stat_activity WHERE pid IN (
        SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity
        WHERE datname = current_database() AND strpos(query, 'INDEX CONCURRENTLY') > 0)""")
# Of another role's session, only the pid and the names show. Its age is then unknown, and it is listed.
_LOCK_HOLDERS = sa.text("""
    SELECT pid, concat_ws(' as ', coalesce(nullif(application_name, ''), backend_type), usename) AS who,
           string_agg(DISTINCT CAST(relname AS text), ', ') AS tables
    FROM pg_locks JOIN pg_stat_activity USING (pid) JOIN pg_class ON pg_class.oid = relation
         JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE granted AND datname = current_database() AND pid <> pg_backend_pid() AND relkind IN ('r', 'p')
      AND (nspname = :schema OR :schema = '' AND nspname <> 'pg_catalog' AND pg_table_is_visible(relation))
      AND coalesce(xact_start, '-infinity') < clock_timestamp() - interval '1 second'
    GROUP BY pid, who, xact_start ORDER BY xact_start, pid LIMIT 10""")
_NOTIFY = sa.select(sa.func.pg_notify(sa.bindparam("channel", type_=sa.Text), sa.bindparam("payload", type_=sa.Text)))
# Any constant would do: "store_dl" in ASCII.
_SCHEMA_LOCK = 0x73746F72655F646C
_ROLLBACK_TIMEOUT_SECONDS = 2
# A busy event loop, or the parsing of a large row, must not look like a frozen process.
_SHORTEST_STALL_SECONDS = 5
_FAILURES = {
    **dict.fromkeys(("23505", "40001", "40P01"), Failure.RACE),
    "55P03": Failure.LOCK_TIMEOUT,
    **dict.fromkeys(("57P01", "57P02", "57P05", "25P03"), Failure.DISCONNECT),
    **dict.fromkeys(("53300", "57P03"), Failure.UNAVAILABLE),
    "25006": Failure.READ_ONLY,
    "42P01": Failure.NO_TABLE,
    **dict.fromkeys(("28000", "28P01", "3D000"), Failure.DENIED),
}
# libpq reports no code for a connection that the server refuses, only its message.
_CODES_OF_REFUSALS = {
    "53300": re.compile("too many clients|too many connections|remaining connection slots"),
    "57P03": re.compile("the database system is"),
    "28P01": re.compile("password authentication failed"),
}


def _code(error: BaseException) -> str:
    by_message = (code for code, pattern in _CODES_OF_REFUSALS.items() if pattern.search(str(error)))
    return getattr(error, "sqlstate", None) or next(by_message, "")


def _raised_in(error: BaseException) -> str | None:
    """The function of the server that raised the error."""
    by_asyncpg = (getattr(each, "server_source_function", None) for each in (error, error.__cause__))
    return getattr(getattr(error, "diag", None), "source_function", None) or next(filter(None, by_asyncpg), None)


def _is_outdated_plan(error: BaseException) -> bool:
    """After an ALTER TABLE. Its code is a general one, and its message may be translated."""
    by_asyncpg = (isinstance(each, asyncpg.InvalidCachedStatementError) for each in (error, error.__cause__))
    return _raised_in(error) == "RevalidateCachedQuery" or any(by_asyncpg)


def _is_worker_out_of_reach(error: BaseException) -> bool:
    """A Citus worker is down, or a shard has just moved. Citus passes on libpq's own errors with a general code."""
    from_libpq = _code(error) == "XX000" and _raised_in(error) == "ReportResultError"
    return from_libpq or _code(error) == "08006" or bool(_SHARD_OUT_OF_REACH.search(str(error)))


class PostgresDatabase(Database):
    """Any async driver, through SQLAlchemy."""

    # Whether a statement outside a transaction runs at the isolation level that our writes are made for.
    _is_read_committed = False

    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        return url_options.for_psycopg(url, options)

    @property
    def _keeps_no_connections(self) -> bool:
        """As in SQLAlchemy's recipe for PgBouncer, where a prepared statement's name may be missing or taken."""
        return isinstance(self.engine.pool, sa.NullPool)

    @contextlib.contextmanager
    def schema_lock(self, connection: sa.Connection) -> Iterator[None]:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(_SCHEMA_LOCK, sa.BigInteger))))
        if self.schema:
            quoted = self.prefix.removesuffix(".")
            if not sa.inspect(connection).has_schema(self.schema):
                connection.exec_driver_sql(f"CREATE SCHEMA {quoted}")
            connection.exec_driver_sql(f"SET LOCAL search_path TO {quoted}")
            # The search path alone names the schema, so the DDL that runs is the very text that `--sql` prints.
            connection.execution_options(schema_translate_map=None)
        yield

    def _job_lock(self, place: str | None) -> JobLock:
        if self.engine.get_execution_options().get(url_options.BEHIND_PGBOUNCER):
            raise InvalidInputError(
                "This command holds a lock across transactions, so it needs a direct connection. "
                "Give it the server's own URL, not PgBouncer's."
            )
        job = sa.literal(zlib.crc32(f"session_store job {place}".encode()), sa.BigInteger)
        take, free = sa.select(sa.func.pg_try_advisory_lock(job)), sa.select(sa.func.pg_advisory_unlock(job))
        return JobLock(take, free, _NO_IDLE_TIMEOUT)

    async def listen(self, channel: str, on_notice: Callable[[str], None], on_listening: Callable[[], None]) -> None:
        if self.is_sharded or self.engine.get_execution_options().get(url_options.BEHIND_PGBOUNCER):
            return

        async def notify(payload: str) -> None:
            await self.run(lambda tx: tx.execute(_NOTIFY, {"channel": channel, "payload": payload}), Mode.ONE_WRITE)

        with contextlib.suppress(DatabaseError, *self._errors):
            await self._pools.run(lambda engine: listening.listen(engine, channel, notify, on_notice, on_listening))

    async def look_for_shards(self) -> None:
        [server] = await self.query(_ABOUT_THE_SERVER)
        self.is_sharded, self._is_read_committed = server.has_citus, server.isolation == "read committed"

    async def _has_become_sharded(self, error: BaseException) -> bool:
        if self.is_sharded or _code(error) not in _NOT_SUPPORTED:
            return False
        await self.look_for_shards()
        return self.is_sharded

    async def lock_holders(self) -> list[str]:
        rows = await self.query(_LOCK_HOLDERS, {"schema": self.schema or ""})
        return [f"pid {row.pid} ({row.who}, on {row.tables})" for row in rows]

    async def holding_up_ddl(self) -> list[str]:
        return [f"pid {row.pid} ({row.who})" for row in await self.query(_BLOCKERS_OF_DDL)]

    def _autocommits(self, connection: sa.Connection) -> bool:
        return bool(connection.connection.dbapi_connection.autocommit)  # type: ignore[union-attr]

    def _begin_statements(self, connection: sa.Connection, level: str, by_statement: bool) -> list[str]:
        begin = f"{'BEGIN' if by_statement else 'SET TRANSACTION'} ISOLATION LEVEL {level}"
        return [begin if self.dialect.driver == "asyncpg" else begin + _EXACT_TEXT]

    def _begin(self, connection: sa.Connection, mode: Mode, by_statement: bool) -> None:
        if self._keeps_no_connections and self.dialect.driver == "psycopg":
            connection.connection.driver_connection.prepare_threshold = None  # type: ignore[union-attr]
        super()._begin(connection, mode, by_statement)
        if mode in SHORT_WAITS:
            connection.exec_driver_sql(_SHORT_LOCK_WAITS)
        if self.is_sharded and mode in (Mode.READ, Mode.WRITE, *SHORT_WAITS):
            connection.exec_driver_sql(_ON_CITUS)

    def _classify(self, error: BaseException) -> Failure:
        if self.is_sharded and _is_worker_out_of_reach(error):
            return Failure.UNAVAILABLE
        return Failure.RACE if _is_outdated_plan(error) else _FAILURES.get(_code(error), Failure.OTHER)

    def _remedy(self, error: BaseException) -> str:
        if re.search("certificate verify failed|does not match host name", str(error)):
            return "Name the server's CA in sslrootcert. To skip the check, keep only sslmode=require in the URL."
        pooler = (
            "Behind PgBouncer in transaction mode, add ?pgbouncer=true to the URL. "
            "For your own engine, see PgBouncer in docs/deployment.md."
        )
        return {
            "42501": "Grant the role the rights that docs/deployment.md lists.",
            **dict.fromkeys(("23001", "23503"), FOREIGN_KEY_IN_THE_WAY),
            "42P05": pooler,
            "26000": pooler,
            "53300": TOO_MANY_CONNECTIONS,
        }.get(_code(error), "")


class AsyncpgDatabase(PostgresDatabase):
    driver_errors = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
    _limit_on_stalls = ""

    def __init__(self, engine: AsyncEngine, *, owned: bool, schema: str | None) -> None:
        super().__init__(engine, owned=owned, schema=schema)
        self._groups = Groups(largest=_LARGEST_GROUP, one_at_a_time=False)

    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        return url_options.for_asyncpg(url, options)

    def end_stalled_transactions_after(self, seconds: float) -> None:
        milliseconds = round(1000 * min(max(seconds, _SHORTEST_STALL_SECONDS), 3600))
        self._limit_on_stalls = f"; SET LOCAL idle_in_transaction_session_timeout = {milliseconds}"

    async def query(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        """It needs no greenlet."""
        fetch = functools.partial(_fetch, self._compiled(statement), parameters)
        return await self._retrying(lambda engine: self._with_driver(engine, fetch), Mode.STATEMENT)

    async def _run_once(self, engine: sa.Engine, work: Callable[[Transaction], T], mode: Mode) -> T:
        def transact(driver: Any) -> T:
            tx = _AsyncpgTransaction(driver, self.dialect, self._compiled, self.schema)
            tx.is_sharded = self.is_sharded
            if mode is Mode.STATEMENT or (mode in (Mode.ONE_WRITE, Mode.URGENT) and self._is_read_committed):
                return work(tx)
            on_citus = f"; {_ON_CITUS}" if self.is_sharded else ""
            await_(driver.execute(_BEGIN[mode] + self._limit_on_stalls + on_citus))
            result = work(tx)
            await_(driver.execute("COMMIT"))
            return result

        return await self._with_driver(engine, lambda driver: greenlet_spawn(transact, driver))

    async def _with_driver(self, engine: sa.Engine, work: Callable[[Any], Awaitable[T]]) -> T:
        """Returning the connection to its pool needs no I/O here, so a cancellation cannot lose it."""
        pool = engine.pool
        if self.has_default_pool and (idle := idle_connections.take(pool)):
            try:
                return await self._using(idle, work)
            finally:
                idle_connections.give_back(pool, idle)

        def borrow() -> T:
            with contextlib.closing(self._connect(engine.raw_connection)) as pooled:
                return await_(self._using(pooled, work))

        return await greenlet_spawn(borrow)

    async def _using(self, pooled: ManagesConnection, work: Callable[[Any], Awaitable[T]]) -> T:
        driver: Any = pooled.driver_connection
        try:
            return await work(_UnnamedStatements(driver) if self._keeps_no_connections else driver)
        except BaseException as error:
            if self._classify(error) is Failure.READ_ONLY:
                _discard(pooled)
                raise
            is_usable = await _roll_back(pooled)
            if not is_usable and isinstance(error, self._errors) and not isinstance(error, TimeoutError):
                raise Disconnected from error
            raise

    @property
    def writes_in_one_statement(self) -> bool:
        """Citus would commit it in two phases, which a worker's crash can leave hidden for a minute."""
        return not self.is_sharded

    async def write_in_one_statement(self, sql: str, arguments: Sequence[Any]) -> bool:
        async def attempt(engine: sa.Engine) -> bool:
            try:
                return bool(await self._committing(engine, lambda driver: driver.fetch(sql, *arguments)))
            except asyncpg.UniqueViolationError:
                return False

        return await self._retrying(attempt, Mode.WRITE)

    async def write_in_one_round_trip(self, sql: str, many: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        return await self._retrying(functools.partial(self._send_all, sql, many), Mode.WRITE)

    async def _send_all(self, sql: str, many: Sequence[Sequence[Any]], engine: sa.Engine) -> list[Any]:
        """asyncpg sends them all at once, and the server runs them as one transaction."""
        return list(await self._committing(engine, lambda driver: driver.fetchmany(sql, many)))

    def _committing(self, engine: sa.Engine, send: Callable[[Any], Awaitable[T]]) -> Awaitable[T]:
        """Under a stricter default, writers of one `user:` key would fail instead of waiting for each other."""

        async def at_read_committed(driver: Any) -> T:
            await driver.execute(_BEGIN[Mode.WRITE])
            result = await send(driver)
            await driver.execute("COMMIT")
            return result

        return self._with_driver(engine, send if self._is_read_committed else at_read_committed)

    async def share_commit_of_statement(self, alone: str, in_company: str, arguments: Sequence[Any]) -> bool:
        async def together(many: list[Sequence[Any]]) -> list[bool]:
            sql, numbered = f"{in_company} RETURNING ${len(arguments) + 1}::int", [(*e, n) for n, e in enumerate(many)]
            try:
                rows = await self._pools.run(functools.partial(self._send_all, sql, numbered))
            except self._errors as error:
                await self._has_become_sharded(error)
                raise
            written = {place for (place,) in rows}
            return [place in written for place in range(len(many))]

        return await self._groups.run(alone, arguments, lambda: self.write_in_one_statement(alone, arguments), together)


async def _fetch(compiled: Compiled, parameters: Parameters, driver: Any) -> Sequence[Row]:
    rows = await driver.fetch(compiled.sql, *compiled.arguments(parameters))
    return compiled.named(rows, rows[0].keys()) if rows else []


async def _roll_back(pooled: ManagesConnection) -> bool:
    """Returns whether the connection is usable again. If it is not, it is taken out of the pool."""
    driver: Any = pooled.driver_connection
    idle = False
    try:
        with contextlib.suppress(Exception):
            await driver.execute("ROLLBACK", timeout=_ROLLBACK_TIMEOUT_SECONDS)
            idle = True
    finally:
        if not idle:
            _discard(pooled)
    return idle


def _discard(pooled: ManagesConnection) -> None:
    pooled.driver_connection.terminate()  # type: ignore[union-attr]
    # Soft: the pool replaces it at its next use, and does no I/O now.
    pooled.invalidate(soft=True)


class _UnnamedStatements:
    """An asyncpg connection without its cache of named statements, whatever `statement_cache_size` its owner chose."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    async def fetch(self, sql: str, *arguments: Any) -> Any:
        return await (await self._driver.prepare(sql, name="")).fetch(*arguments)

    async def executemany(self, sql: str, many: Any) -> None:
        await (await self._driver.prepare(sql, name="")).executemany(many)

    async def fetchmany(self, sql: str, many: Any) -> Any:
        return await (await self._driver.prepare(sql, name="")).fetchmany(many)

    async def execute(self, sql: str) -> Any:
        return await self._driver.execute(sql)  # Without arguments, asyncpg prepares nothing.


class _AsyncpgTransaction(Transaction):
    def __init__(
        self, driver: Any, dialect: sa.Dialect, compile: Callable[[Statement], Compiled], schema: str | None
    ) -> None:
        self.dialect = dialect
        self._driver = driver
        self._compile = compile
        self._schema = schema

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        return await_(_fetch(self._compile(statement), parameters, self._driver))

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self.rows(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        if many:
            compiled = self._compile(statement)
            await_(self._driver.executemany(compiled.sql, map(compiled.arguments, many)))

    def insert(self, table: sa.Table, rows: Sequence[Parameters]) -> None:
        is_plain = not isinstance(self._driver, _UnnamedStatements)
        if not (is_plain and bulk.copy(self, self._driver, self._schema, table, rows)):
            super().insert(table, rows)

    def upsert(self, table: sa.Table, rows: Sequence[Parameters], update: tuple[str, ...]) -> None:
        if not bulk.upsert(self, table, rows, update):
            super().upsert(table, rows, update)
