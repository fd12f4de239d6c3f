"""MySQL and MariaDB, through aiomysql or asyncmy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.base import FOREIGN_KEY_IN_THE_WAY, SHORT_WAITS, TOO_MANY_CONNECTIONS, Database, Mode
from session_store.database.command_lock import JobLock
from session_store.database.mysql import url_options
from session_store.database.mysql.literals import send_values_as_data
from session_store.database.retries import Failure
from session_store.database.transaction import NO_PARAMETERS, CoreTransaction, Parameters, Statement, Transaction
from session_store.errors import DatabaseError, InvalidInputError

_SCHEMA_LOCK_SECONDS = 300
# What the SQL around the values may take.
_STATEMENT_BYTES = 2048
_SMALLEST_PACKET_IN_USE = 2**20
_FAILURES = {
    **dict.fromkeys((1062, 1213), Failure.RACE),
    1205: Failure.LOCK_TIMEOUT,
    **dict.fromkeys((1040, 1053, 1203, 1226), Failure.UNAVAILABLE),
    **dict.fromkeys((1792, 1836), Failure.READ_ONLY),
    **dict.fromkeys((1044, 1045, 1049), Failure.DENIED),
    1146: Failure.NO_TABLE,
    1927: Failure.DISCONNECT,
}
_LONG_TRANSACTIONS = sa.text("""
    SELECT p.id AS id, p.user AS user
    FROM information_schema.innodb_trx t JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
    WHERE p.id <> connection_id() AND coalesce(p.db, DATABASE()) = DATABASE() AND t.trx_started < NOW()
    ORDER BY t.trx_started LIMIT 10""")
_TOO_MANY_CONNECTIONS = (1040, 1203, 1226)


def _lock_name(purpose: str) -> Any:
    """Named locks are shared by all databases of a server, and a name holds only 64 characters."""
    return sa.func.sha2(sa.func.concat(f"session_store {purpose} ", sa.func.database()), 256)


def _code(error: BaseException) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


class MySqlDatabase(Database):
    @classmethod
    def configure(cls, url: sa.URL, options: dict[str, Any]) -> sa.URL:
        return url_options.configure(url, options)

    @contextlib.contextmanager
    def schema_lock(self, connection: sa.Connection) -> Iterator[None]:
        if not connection.scalar(sa.select(sa.func.get_lock(_lock_name("schema"), _SCHEMA_LOCK_SECONDS))):
            raise DatabaseError(f"Another process has been changing the tables of {self.name} for minutes. Try again.")
        try:
            yield
            # The new revision's row must be visible to whoever gets the lock next.
            connection.exec_driver_sql("COMMIT")
        finally:
            if not connection.invalidated:
                connection.execute(sa.select(sa.func.release_lock(_lock_name("schema"))))

    def _job_lock(self, place: str | None) -> JobLock:
        take, free = sa.func.get_lock(_lock_name("job"), 0), sa.func.release_lock(_lock_name("job"))
        return JobLock(sa.select(take), sa.select(free), sa.text("SET wait_timeout = 2000000"))

    async def lock_holders(self) -> list[str]:
        try:
            rows = await self.query(_LONG_TRANSACTIONS)
        except DatabaseError:  # It needs the PROCESS privilege.
            return []
        return [f"connection {row.id} (a long transaction of {row.user})" for row in rows]

    def _autocommits(self, connection: sa.Connection) -> bool:
        return bool(connection.connection.driver_connection.get_autocommit())  # type: ignore[union-attr]

    def _begin_statements(self, connection: sa.Connection, level: str, by_statement: bool) -> list[str]:
        # Our own engine sets its level on each new connection.
        is_set = self._owned and "isolation_level" not in connection.get_execution_options()
        if is_set and level == connection.default_isolation_level and not by_statement:
            return []
        return [f"SET TRANSACTION ISOLATION LEVEL {level}", *["START TRANSACTION"] * by_statement]

    def _begin(self, connection: sa.Connection, mode: Mode, by_statement: bool) -> None:
        super()._begin(connection, mode, by_statement)
        # These settings stay on the connection, so they are sent only when the mode differs from the last one.
        if connection.info.get("session_store.yielding", False) != (yielding := mode in SHORT_WAITS):
            wait = 1 if yielding else "DEFAULT"
            connection.exec_driver_sql(f"SET innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}")
            connection.info["session_store.yielding"] = yielding

    def _core_transaction(self, connection: sa.Connection) -> Transaction:
        send_values_as_data(connection)
        return _MySqlTransaction(connection)

    def _classify(self, error: BaseException) -> Failure:
        if isinstance(error, RuntimeError) and "the handler is closed" in str(error):
            return Failure.DISCONNECT  # uvloop's error for a socket that the server has closed.
        if _code(error) == 1290 and "read-only" in str(error):  # Other server options give this code too.
            return Failure.READ_ONLY
        return _FAILURES.get(_code(error), Failure.OTHER)

    def _remedy(self, error: BaseException) -> str:
        if "certificate verify failed" in str(error):
            return "Name the server's CA in ssl_ca. To encrypt without checking who answers, use ssl-mode=REQUIRED."
        if _code(error) in _TOO_MANY_CONNECTIONS:
            return TOO_MANY_CONNECTIONS
        if _code(error) in (1217, 1451, 1452):
            return FOREIGN_KEY_IN_THE_WAY
        if _code(error) == 1449 or (_code(error) == 1142 and "TRIGGER" in str(error)):
            return (
                "The fence is made of triggers, which run as the account that made them. Run `session-store upgrade "
                "URL` as a user with the TRIGGER privilege, which makes them anew."
            )
        if _code(error) in (1267, 1366, 3988):
            return "If that is one of ADK's own tables, its character set lacks a character. Convert them to utf8mb4."
        if _code(error) == 2061:
            return (
                "The server's caching_sha2_password wants TLS for this login. Add ssl-mode=REQUIRED or ssl_ca=FILE to "
                "the URL. On a network that you trust, allow_public_key_retrieval=true does without."
            )
        if _code(error) == 1419:
            return "With binary logging on, the fence's triggers need SUPER, or log_bin_trust_function_creators=1."
        return "Grant the user the rights that docs/deployment.md lists." if _code(error) in (1044, 1142) else ""


class _MySqlTransaction(CoreTransaction):
    """The server answers an oversized statement by closing the connection, which would name no cause."""

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self._check_size(parameters)
        super().execute(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        for parameters in many:
            self._check_size(parameters)
        super().execute_many(statement, many)

    def _check_size(self, parameters: Parameters) -> None:
        values = [value for value in parameters.values() if isinstance(value, str | bytes)]
        if 4 * sum(map(len, values)) + _STATEMENT_BYTES < _SMALLEST_PACKET_IN_USE:
            return
        needed = _STATEMENT_BYTES + sum(map(_escaped_size, values))
        allowed = self._connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
        if needed > allowed:
            raise InvalidInputError(
                f"This row needs {needed:,} bytes, but the server's max_allowed_packet is {allowed:,}. "
                "Raise that setting, or keep large data in an artifact."
            )


def _escaped_size(value: str | bytes) -> int:
    if isinstance(value, bytes):
        return 2 * len(value)
    return len(value.encode()) + sum(map(value.count, "\\\"'\n\r"))
