"""ADK's tables on MySQL and MariaDB."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.legacy.dialects.base import FENCE_MESSAGE, ColumnType, Dialect, ServerZone, midwinter_and_midsummer

_TEXT_AND_BLOB_BYTES = 2**16 - 1
_TRIGGERS = sa.text(
    "SELECT trigger_name FROM information_schema.triggers "
    "WHERE event_object_schema = DATABASE() AND event_object_table = :name"
)
_ZONES = sa.text("""
    SELECT IF(zone = 'SYSTEM', @@system_time_zone, zone),
           TIMESTAMPDIFF(SECOND, :january, CONVERT_TZ(:january, '+00:00', zone)),
           TIMESTAMPDIFF(SECOND, :july, CONVERT_TZ(:july, '+00:00', zone))
    FROM (SELECT @@global.time_zone AS zone UNION SELECT @@session.time_zone) zones""")
_ACCESS_DENIED = 1044
_SWITCHED_OFF = "SELECT 1 FROM store_upgrade WHERE through_fence = 1"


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
        """Without the LOCK TABLES privilege, the fence still goes up, but one table at a time."""
        return statement.startswith("LOCK TABLES") and error.orig is not None and error.orig.args[0] == _ACCESS_DENIED

    def after_failed_fencing(self, connection: sa.Connection) -> None:
        if not connection.invalidated:
            connection.exec_driver_sql("UNLOCK TABLES")

    def fence_is_on(self, connection: sa.Connection, prefix: str) -> bool:
        return not (sa.inspect(connection).has_table("store_upgrade") and connection.scalar(sa.text(_SWITCHED_OFF)))

    def switch_fence_off(self, connection: sa.Connection, prefix: str) -> bool:
        connection.exec_driver_sql("UPDATE store_upgrade SET through_fence = 1")
        return True

    def _fingerprint_of_row(self, table: sa.Table) -> sa.ColumnElement[Any]:
        each = [sa.func.coalesce(sa.func.crc32(column), sa.literal_column("-1")) for column in table.c]
        return sa.func.crc32(sa.func.concat_ws(sa.literal_column("','"), *each))

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": table}))

    def capacity(self, column: ColumnType) -> int | None:
        # The MEDIUM and LONG types are not subclasses of these two.
        return _TEXT_AND_BLOB_BYTES if isinstance(column, sa.TEXT | sa.BLOB) else super().capacity(column)

    def keeps_whole_seconds(self, column: ColumnType) -> bool:
        return not getattr(column, "fsp", None)
