"""ADK's tables on MySQL and MariaDB."""

import sqlalchemy as sa

from session_store.legacy.dialects.base import FENCE_MESSAGE, ColumnType, Dialect

_TEXT_AND_BLOB_BYTES = 2**16 - 1
_TRIGGERS = sa.text(
    "SELECT trigger_name FROM information_schema.triggers "
    "WHERE event_object_schema = DATABASE() AND event_object_table = :name"
)


class MySql(Dialect):
    name = "mysql"
    case_blind_keys = True
    open_fence = sa.text("SET @session_store_through_fence = 1")
    close_fence = sa.text("SET @session_store_through_fence = NULL")

    def _fence_trigger_body(self) -> str:
        return f"""FOR EACH ROW
            IF @session_store_through_fence IS NULL THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{FENCE_MESSAGE}';
            END IF"""

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": table}))

    def capacity(self, column: ColumnType) -> int | None:
        # The MEDIUM and LONG types are not subclasses of these two.
        return _TEXT_AND_BLOB_BYTES if isinstance(column, sa.TEXT | sa.BLOB) else super().capacity(column)

    def keeps_whole_seconds(self, column: ColumnType) -> bool:
        return not getattr(column, "fsp", None)
