"""ADK's tables on MySQL and MariaDB."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.legacy.dialects.base import FENCE_MESSAGE, ColumnType, Dialect

_TEXT_AND_BLOB_BYTES = 2**16 - 1
_TRIGGERS = sa.text(
    "SELECT trigger_name FROM information_schema.triggers "
    "WHERE event_object_schema = DATABASE() AND event_object_table = :name"
)
_ACCESS_DENIED = 1044
_DISARMED = "SELECT 1 FROM store_upgrade WHERE through_fence = 1"


class MySql(Dialect):
    name = "mysql"
    case_blind_keys = True
    open_fence = sa.text("SET @session_store_through_fence = 1")
    close_fence = sa.text("SET @session_store_through_fence = NULL")

    def _fence_trigger_body(self) -> str:
        return f"""FOR EACH ROW
            IF (CASE WHEN @session_store_through_fence IS NULL THEN NOT EXISTS ({_DISARMED}) END)
            THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{FENCE_MESSAGE}'; END IF"""

    def fencing(self, connection: sa.Connection, prefix: str, tables: Sequence[str], creating: list[str]) -> list[str]:
        """Each CREATE TRIGGER commits by itself, so the tables stay locked until all have theirs."""
        lock = f"LOCK TABLES {', '.join(f'{table} WRITE' for table in tables)}"
        arm = "UPDATE store_upgrade SET through_fence = 0 WHERE through_fence = 1"
        return [*([lock, *creating, "UNLOCK TABLES"] if creating else []), arm]

    def fence_can_do_without(self, statement: str, error: sa.exc.DBAPIError) -> bool:
        """An account without the LOCK TABLES privilege fences one table after the other."""
        return statement.startswith("LOCK TABLES") and error.orig is not None and error.orig.args[0] == _ACCESS_DENIED

    def after_failed_fencing(self, connection: sa.Connection) -> None:
        if not connection.invalidated:
            connection.exec_driver_sql("UNLOCK TABLES")

    def is_armed(self, connection: sa.Connection, prefix: str) -> bool:
        return not (sa.inspect(connection).has_table("store_upgrade") and connection.scalar(sa.text(_DISARMED)))

    def disarm(self, connection: sa.Connection, prefix: str) -> bool:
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
