"""ADK's tables on PostgreSQL."""

from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Row
from session_store.legacy.dialects.base import (
    FENCE_MESSAGE,
    INDEX_COLUMNS,
    INDEX_NAME,
    WRITES,
    ColumnType,
    Dialect,
    run_ddl,
)
from session_store.storage import tables

_TRIGGERS = sa.text("SELECT tgname::text FROM pg_trigger WHERE tgrelid = to_regclass(:name)")
_INVALID_INDEX = sa.text(
    "SELECT indisvalid FROM pg_index WHERE NOT indisvalid AND indexrelid = to_regclass(:name)"
).columns(sa.column("indisvalid"))


class Postgres(Dialect):
    name = "postgresql"
    open_fence = sa.text("SELECT set_config('session_store.through_fence', 'on', true)")

    def lock_phase(self, connection: sa.Connection, prefix: str) -> None:
        connection.exec_driver_sql(f"LOCK TABLE {prefix}{tables.upgrade.name} IN ACCESS EXCLUSIVE MODE")

    def fence_triggers(self, prefix: str, table: str) -> dict[str, list[str]]:
        function = f"""CREATE OR REPLACE FUNCTION {prefix}store_fence() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF current_setting('session_store.through_fence', true) = 'on' THEN RETURN NULL; END IF;
            RAISE EXCEPTION '{FENCE_MESSAGE}'; END $$"""
        trigger = f"""CREATE TRIGGER store_fence BEFORE {" OR ".join(WRITES)} OR TRUNCATE ON {prefix}{table}
            FOR EACH STATEMENT EXECUTE FUNCTION {prefix}store_fence()"""
        return {"store_fence": [function, trigger]}

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": prefix + table}))

    def drop_trigger(self, prefix: str, table: str, name: str) -> str:
        return f"DROP TRIGGER {name} ON {prefix}{table}"

    async def clean_up_fence(self, database: Database) -> None:
        await run_ddl(database, f"DROP FUNCTION IF EXISTS {database.prefix}store_fence()", Mode.YIELDING)

    async def index_events(self, database: Database) -> None:
        create = f"CREATE INDEX CONCURRENTLY {INDEX_NAME} ON {database.prefix}events ({INDEX_COLUMNS})"
        await run_ddl(database, create, Mode.AUTOCOMMIT)

    async def drop_unfinished_index(self, database: Database) -> bool:
        """A concurrent build that was cut off leaves an invalid index, which no query uses."""
        if invalid := await database.query(_INVALID_INDEX, {"name": database.prefix + INDEX_NAME}):
            await self.drop_index(database)
        return bool(invalid)

    async def drop_index(self, database: Database) -> None:
        await run_ddl(database, f"DROP INDEX CONCURRENTLY IF EXISTS {database.prefix}{INDEX_NAME}", Mode.AUTOCOMMIT)

    def stored_order_columns(self) -> list[sa.ColumnElement[Any]]:
        return [sa.literal_column("age(xmin)").label("transaction_age"), sa.literal_column("ctid::text").label("place")]

    def stored_order(self, row: Row) -> Any:
        """Oldest transaction first. The place on disk alone misleads: a small row fills a gap in an earlier page."""
        page, slot = row.place.strip("()").split(",")
        return -row.transaction_age, int(page), int(slot)

    def compares_with_text(self, column: ColumnType) -> bool:
        return isinstance(column, sa.String)

    def in_adk_collation(self, our_id: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return our_id.collate("default")

    def unparsed(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        # `actions` holds a pickle, which is bytes already.
        return column if column.name == "actions" else sa.cast(column, sa.Text)

    def size_of(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        return sa.func.pg_column_size(column)
