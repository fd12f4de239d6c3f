"""ADK's tables on PostgreSQL."""

from collections.abc import Callable, Sequence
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
    ServerZone,
    midwinter_and_midsummer,
)
from session_store.storage import tables
from session_store.storage.schema import rights

_TRIGGERS = sa.text("SELECT tgname::text FROM pg_trigger WHERE tgrelid = to_regclass(:name)")
_SCHEMA_OF = sa.text(
    "SELECT CAST(nspname AS text) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
    "WHERE pg_class.oid = to_regclass(:name)"
)
_FENCE_IS_ON = sa.text("SELECT prosrc LIKE '%RAISE%' FROM pg_proc WHERE oid = to_regproc(:name)")
_DISABLED_ON = sa.text("""
    SELECT string_agg(CAST(CAST(tgrelid AS regclass) AS text), ', ') FROM pg_trigger
    WHERE tgfoid = to_regproc(:name) AND tgenabled IN ('D', 'R')""")
_DEADLOCK_MILLISECONDS = sa.text("SELECT CAST(setting AS int) FROM pg_settings WHERE name = 'deadlock_timeout'")
_PARTITIONS = sa.text("""
    SELECT CAST(relid AS text) FROM pg_partition_tree(to_regclass(:name)) JOIN pg_class ON pg_class.oid = relid
    WHERE level > 0 AND relkind IN ('r', 'p') ORDER BY 1""")
# The table itself, or each of its partitions: a partitioned table cannot be indexed concurrently.
_PARTS = """SELECT c.oid, c.relnamespace, c.relispartition FROM pg_class c WHERE c.relkind = 'r'
    AND (c.oid = to_regclass(:name) OR c.oid IN (SELECT relid FROM pg_partition_tree(to_regclass(:name))))"""
_UNINDEXED_PARTS = sa.text(f"""
    SELECT part.oid AS id, CAST(CAST(part.oid AS regclass) AS text) AS name, relispartition FROM ({_PARTS}) part
    WHERE NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = part.oid AND indisvalid AND indpred IS NULL AND 3 = (
            SELECT count(*) FROM pg_attribute WHERE attrelid = part.oid AND attnum IN (indkey[0], indkey[1], indkey[2])
                AND attname IN ('app_name', 'user_id', 'session_id')))
    ORDER BY 2""")
_OUR_INDEXES = sa.text(f"""
    SELECT CAST(CAST(indexrelid AS regclass) AS text) AS name, indisvalid
    FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid JOIN ({_PARTS}) part ON part.oid = indrelid
    WHERE starts_with(relname, '{INDEX_NAME}') ORDER BY 1""")
# This connection's zone, and those that are set for the database or for a role that writes sessions. If this client or
# role has a zone of its own, that hides the server's. `initdb` gives the log the same zone, so that stands in.
_ZONES = sa.text("""
    SELECT zone,
        CAST(extract(epoch FROM timezone(zone, timezone('UTC', january)) - january) AS int),
        CAST(extract(epoch FROM timezone(zone, timezone('UTC', july)) - july) AS int)
    FROM CAST(:january AS timestamp) january, CAST(:july AS timestamp) july, (
        SELECT 1, substr(setting, length('TimeZone=') + 1) FROM pg_db_role_setting, unnest(setconfig) setting
        WHERE setting ILIKE 'TimeZone=%'
            AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
            AND CASE setrole WHEN 0 THEN true ELSE has_table_privilege(setrole, to_regclass(:name), 'INSERT') END
        UNION SELECT 2, reset_val FROM pg_settings WHERE name = 'TimeZone'
        UNION SELECT 3, current_setting('log_timezone') FROM pg_settings
        WHERE name = 'TimeZone' AND source IN ('user', 'database user', 'client', 'session')) zones (place, zone)
    ORDER BY place, zone""")
_NO_TIMEOUTS = "SELECT set_config('statement_timeout', '0', {0}), set_config('lock_timeout', '0', {0})"


def _fence_function(prefix: str, body: str) -> str:
    return f"""CREATE OR REPLACE FUNCTION {prefix}store_fence() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            {body} END $$"""


async def _without_timeouts(database: Database, ddl: Callable[[sa.Connection, str], list[str]]) -> None:
    """`ddl` gives the statements for a connection. A role's timeouts are meant for queries, not for a long build."""

    def run(connection: sa.Connection) -> None:
        if statements := ddl(connection, database.prefix):
            for statement in (
                _NO_TIMEOUTS.format("false"),
                *statements,
                "RESET statement_timeout",
                "RESET lock_timeout",
            ):
                connection.exec_driver_sql(statement)

    await database.connected(run, Mode.AUTOCOMMIT)


class Postgres(Dialect):
    name = "postgresql"
    open_fence = sa.text("SELECT set_config('session_store.through_fence', 'on', true)")
    see_every_row = sa.text(f"{_NO_TIMEOUTS.format('true')}, set_config('row_security', 'off', true) AS unfiltered")

    identity = sa.text("SELECT CAST(extract(epoch FROM pg_postmaster_start_time()) AS text), current_database()")

    def server_zones(self, connection: sa.Connection, prefix: str) -> list[ServerZone]:
        rows = connection.execute(_ZONES, {"name": f"{prefix}sessions", **midwinter_and_midsummer()})
        return list(map(ServerZone._make, rows))

    def has_uncommitted_writes(self, connection: sa.Connection) -> bool:
        return connection.scalar(sa.text("SELECT txid_current_if_assigned()")) is not None

    def usual_schema(self, connection: sa.Connection) -> str | None:
        found = (self.schema_of(connection, "", table) for table in (tables.VERSION_TABLE, "app_states"))
        return next(filter(None, found), None) or connection.scalar(sa.text("SELECT CAST(current_schema() AS text)"))

    def dropping(self, prefix: str, tables: Sequence[str]) -> list[str]:
        return [f"{statement} CASCADE" for statement in super().dropping(prefix, tables)]

    def schema_of(self, connection: sa.Connection, prefix: str, table: str) -> str | None:
        schema: str | None = connection.scalar(_SCHEMA_OF, {"name": prefix + table})
        return schema

    def lock_phase(self, connection: sa.Connection, prefix: str) -> None:
        connection.exec_driver_sql(f"LOCK TABLE {prefix}{tables.upgrade.name} IN ACCESS EXCLUSIVE MODE")

    def fence_triggers(self, prefix: str, table: str) -> dict[str, str]:
        trigger = f"""CREATE TRIGGER store_fence BEFORE {" OR ".join(WRITES)} OR TRUNCATE ON {prefix}{table}
            FOR EACH STATEMENT EXECUTE FUNCTION {prefix}store_fence()"""
        return {"store_fence": trigger}

    def partitions(self, connection: sa.Connection, prefix: str, table: str) -> list[str]:
        return list(connection.scalars(_PARTITIONS, {"name": prefix + table}))

    def fencing(self, connection: sa.Connection, prefix: str, tables: Sequence[str], creating: list[str]) -> list[str]:
        every_table = ", ".join(prefix + table for table in tables)
        refuse = f"""IF current_setting('session_store.through_fence', true) = 'on' THEN RETURN NULL; END IF;
            RAISE EXCEPTION '{FENCE_MESSAGE}';"""
        owner = rights.owner_to_give(connection, f"{prefix}events")
        return [
            # Autovacuum stops only for a lock that has waited for deadlock_timeout. So first wait that long for a weak
            # lock, which blocks no writer, and then only briefly for the strong ones.
            f"SET LOCAL lock_timeout = {connection.scalar(_DEADLOCK_MILLISECONDS) + 1000}",
            "SET LOCAL statement_timeout = 0",
            f"LOCK TABLE {every_table} IN SHARE UPDATE EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = 150",
            # Most writers lock their session's row first. Waiting for them there avoids deadlocks on the other tables.
            f"LOCK TABLE {prefix}sessions IN EXCLUSIVE MODE",
            f"LOCK TABLE {every_table} IN SHARE ROW EXCLUSIVE MODE",
            _fence_function(prefix, refuse),
            *([f"ALTER FUNCTION {prefix}store_fence() OWNER TO {owner}"] if owner else []),
            *creating,
        ]

    def fence_is_on(self, connection: sa.Connection, prefix: str) -> bool:
        return bool(connection.scalar(_FENCE_IS_ON, {"name": f"{prefix}store_fence"}))

    def why_fence_triggers_fail(self, connection: sa.Connection, prefix: str) -> str | None:
        disabled = connection.scalar(_DISABLED_ON, {"name": f"{prefix}store_fence"})
        return disabled and f"The fence's trigger is disabled on {disabled}, so an old release can write there unseen."

    def switch_fence_off(self, connection: sa.Connection, prefix: str) -> bool:
        connection.exec_driver_sql(_fence_function(prefix, "RETURN NULL;"))
        return True

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": prefix + table}))

    def drop_trigger(self, prefix: str, table: str, name: str) -> str:
        return f"DROP TRIGGER {name} ON {prefix}{table}"

    def clean_up_fence(self, connection: sa.Connection, prefix: str) -> None:
        """The triggers on partitions go with their function, even where a partition has been detached since."""
        connection.exec_driver_sql(f"DROP FUNCTION IF EXISTS {prefix}store_fence() CASCADE")

    def is_indexed(self, connection: sa.Connection, prefix: str) -> bool:
        return not self.indexing(connection, prefix)

    def indexing(self, connection: sa.Connection, prefix: str) -> list[str]:
        return [
            f"CREATE INDEX CONCURRENTLY {INDEX_NAME}{f'_{part.id}' if part.relispartition else ''} "
            f"ON {part.name if part.relispartition else prefix + 'events'} ({INDEX_COLUMNS})"
            for part in connection.execute(_UNINDEXED_PARTS, {"name": f"{prefix}events"})
        ]

    def dropping_unfinished_indexes(self, connection: sa.Connection, prefix: str) -> list[str]:
        """A concurrent build that was cut off leaves an invalid index, which no query uses."""
        return self._dropping_indexes(connection, prefix, valid_too=False)

    def _dropping_indexes(self, connection: sa.Connection, prefix: str, valid_too: bool = True) -> list[str]:
        ours = connection.execute(_OUR_INDEXES, {"name": f"{prefix}events"})
        return [f"DROP INDEX CONCURRENTLY {index.name}" for index in ours if valid_too or not index.indisvalid]

    async def index_events(self, database: Database) -> None:
        await _without_timeouts(database, self.indexing)

    async def drop_unfinished_indexes(self, database: Database) -> None:
        await _without_timeouts(database, self.dropping_unfinished_indexes)

    async def drop_index(self, database: Database) -> None:
        await _without_timeouts(database, self._dropping_indexes)

    def _fingerprint_of_row(self, table: sa.Table) -> sa.ColumnElement[Any]:
        """Every insert and update stamps a row with the id of its transaction, which only grows."""
        return sa.literal_column("CAST(CAST(xmin AS text) AS bigint)")

    def stored_order_columns(self) -> list[sa.ColumnElement[Any]]:
        return [sa.literal_column("age(xmin)").label("transaction_age"), sa.literal_column("ctid::text").label("place")]

    def stored_order(self, row: Row) -> Any:
        """By transaction, then by place on disk. The place alone misleads, as a new row can fill an earlier gap."""
        page, slot = row.place.strip("()").split(",")
        return -row.transaction_age, int(page), int(slot)

    def compares_with_text(self, column: ColumnType) -> bool:
        return isinstance(column, sa.String)

    def unparsed(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        # `actions` holds a pickle, which is bytes already.
        return column if column.name == "actions" else sa.cast(column, sa.Text)

    def size_of(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        return sa.func.pg_column_size(column)
