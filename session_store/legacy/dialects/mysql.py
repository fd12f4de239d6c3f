"""ADK's tables on MySQL and MariaDB."""

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.legacy.dialects.base import FENCE_MESSAGE, ColumnType, Dialect, ServerZone, midwinter_and_midsummer

_TEXT_AND_BLOB_BYTES = 2**16 - 1
_TRIGGERS = sa.text(
    "SELECT trigger_name FROM information_schema.triggers "
    "WHERE event_object_schema = DATABASE() AND event_object_table = :name"
)
_NARROW_COLUMNS = sa.text("""
    SELECT table_name, column_name, character_set_name FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name IN ('sessions', 'events', 'user_states', 'app_states')
      AND character_set_name <> 'utf8mb4'""")
# MySQL's latin1 is cp1252, in which it gives the five unused bytes their own code points.
_LATIN1 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_LACKING = {
    **dict.fromkeys(("utf8mb3", "utf8", "ucs2"), re.compile(r"[^\0-\uffff]")),
    "latin1": re.compile(f"[^{re.escape(_LATIN1)}]"),
    "ascii": re.compile(r"[^\0-\x7f]"),
}
_ZONES = sa.text("""
    SELECT IF(zone = 'SYSTEM', @@system_time_zone, zone),
           TIMESTAMPDIFF(SECOND, :january, CONVERT_TZ(:january, '+00:00', zone)),
           TIMESTAMPDIFF(SECOND, :july, CONVERT_TZ(:july, '+00:00', zone))
    FROM (SELECT @@global.time_zone AS zone UNION SELECT @@session.time_zone) zones""")
_NOT_NULL, _NO_SUCH_TRIGGER = 1048, 1360
# The privilege is lacking. Or GTIDs are on, as they are by default in MySQL 9, and one of the tables is not InnoDB.
_CANNOT_LOCK = (1044, 1785)
# MariaDB tells an ordinary user only that access is denied.
_DEFINER_IS_GONE = (1449, 1045, 1698)
# The trigger runs before the row is checked, and no table takes this row.
_FIRES_A_TRIGGER = "INSERT INTO sessions (app_name, user_id, id, state, create_time, update_time) VALUES ({})".format(
    ", ".join(6 * ["NULL"])
)
_SWITCHED_OFF = "SELECT 1 FROM store_upgrade WHERE through_fence = 1"


def _error_of(connection: sa.Connection, statement: str) -> tuple[int, str]:
    """The server's code and message, or 0 if the statement succeeds."""
    try:
        connection.exec_driver_sql(statement)
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated or error.orig is None:
            raise
        return error.orig.args[0], str(error.orig.args[-1])
    return 0, ""


class MySql(Dialect):
    name = "mysql"
    case_insensitive_keys = True
    open_fence = sa.text("SET @session_store_through_fence = 1")
    close_fence = sa.text("SET @session_store_through_fence = NULL")
    stored_order_settles_ties = False
    identity = sa.text("SELECT @@hostname, @@port, @@datadir, DATABASE()")
    # By default a view stops working when the account that made it is dropped.
    create_view = "CREATE SQL SECURITY INVOKER VIEW"

    def server_zones(self, connection: sa.Connection, prefix: str) -> list[ServerZone]:
        return list(map(ServerZone._make, connection.execute(_ZONES, midwinter_and_midsummer())))

    def dropping(self, prefix: str, tables: Sequence[str]) -> list[str]:
        return ["SET foreign_key_checks = 0", *super().dropping(prefix, tables), "SET foreign_key_checks = DEFAULT"]

    def _fence_trigger_body(self) -> str:
        return f"""FOR EACH ROW
            IF (CASE WHEN @session_store_through_fence IS NULL THEN NOT EXISTS ({_SWITCHED_OFF}) END)
            THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{FENCE_MESSAGE}'; END IF"""

    def fencing(self, connection: sa.Connection, prefix: str, tables: Sequence[str], creating: list[str]) -> list[str]:
        """Each CREATE TRIGGER commits by itself, so the tables stay locked until all have theirs."""
        lock = f"LOCK TABLES {', '.join(f'{table} WRITE' for table in tables)}"
        arm = "UPDATE store_upgrade SET through_fence = 0 WHERE through_fence = 1"
        return [*([lock, *creating, "UNLOCK TABLES"] if creating else []), arm]

    def fence_can_do_without(self, statement: str, error: sa.exc.DBAPIError) -> bool:
        """Without LOCK TABLES, the fence still goes up, but one table at a time."""
        return statement.startswith("LOCK TABLES") and error.orig is not None and error.orig.args[0] in _CANNOT_LOCK

    def after_failed_fencing(self, connection: sa.Connection) -> None:
        if not connection.invalidated:
            connection.exec_driver_sql("UNLOCK TABLES")

    def fence_is_on(self, connection: sa.Connection, prefix: str) -> bool:
        return not (sa.inspect(connection).has_table("store_upgrade") and connection.scalar(sa.text(_SWITCHED_OFF)))

    def why_fence_triggers_fail(self, connection: sa.Connection, prefix: str) -> str | None:
        """A trigger runs as the account that made it. Only firing one shows any user whether that still works."""
        code, message = _error_of(connection, _FIRES_A_TRIGGER)
        lacks_a_right = message.startswith("TRIGGER command denied") or (
            "denied" in message and "store_upgrade" in message
        )
        if code in _DEFINER_IS_GONE or lacks_a_right:
            return (
                "The account that made the fence's triggers is gone or has lost its rights, so no session that was "
                "copied from ADK's tables can be deleted."
            )
        return "The fence lets a write to ADK's tables through." if code == _NOT_NULL else None

    def can_see_triggers(self, connection: sa.Connection) -> bool:
        return _error_of(connection, "SHOW CREATE TRIGGER store_fence_sessions_insert")[0] in (0, _NO_SUCH_TRIGGER)

    def switch_fence_off(self, connection: sa.Connection, prefix: str) -> bool:
        connection.exec_driver_sql("UPDATE store_upgrade SET through_fence = 1")
        return True

    def _fingerprint_of_row(self, table: sa.Table) -> sa.ColumnElement[Any]:
        each = [sa.func.coalesce(sa.func.crc32(column), sa.literal_column("-1")) for column in table.c]
        return sa.func.crc32(sa.func.concat_ws(sa.literal_column("','"), *each))

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": table}))

    def narrow_columns(self, connection: sa.Connection) -> dict[tuple[str, str], str]:
        return {(table, column): name for table, column, name in connection.execute(_NARROW_COLUMNS)}

    def can_hold(self, character_set: str, text: str) -> bool:
        """True for a character set that is not known here. The server then has the last word."""
        lacking = _LACKING.get(character_set)
        return not (lacking and lacking.search(text))

    def capacity(self, column: ColumnType) -> int | None:
        # The MEDIUM and LONG types are not subclasses of these two.
        return _TEXT_AND_BLOB_BYTES if isinstance(column, sa.TEXT | sa.BLOB) else super().capacity(column)

    def keeps_whole_seconds(self, column: ColumnType) -> bool:
        return not getattr(column, "fsp", None)
