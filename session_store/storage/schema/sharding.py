"""Spreads our tables over a Citus cluster, so that all rows of one session are on one worker."""

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Row
from session_store.errors import SchemaError
from session_store.storage import tables
from session_store.storage.phases import Phase
from session_store.storage.schema.models import full_name

SHARDED_BY = {tables.sessions.name: "id"} | {
    t.name: "session_id" for t in (*tables.OF_A_SESSION, tables.files_to_delete)
}
ON_EVERY_NODE = [
    *(table.name for table in (tables.user_states, tables.app_states, tables.upgrade, tables.keys, tables.revisions)),
    tables.VERSION_TABLE,
]
_HAS_CITUS = sa.text("SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL")
_WORKERS = sa.text("SELECT nodeid FROM pg_dist_node WHERE groupid > 0 AND isactive AND shouldhaveshards")
_PLACED = sa.text("""
    SELECT name, citus_table_type AS kind, distribution_column AS by, colocation_id AS together_with
    FROM unnest(CAST(:names AS text[])) AS name JOIN citus_tables ON table_name = to_regclass(:prefix || name)
    WHERE citus_table_type <> 'local'""")


async def steps(database: Database) -> list[list[str]]:
    """The statements that are left to run, by transaction. Raises SchemaError if the store cannot be distributed."""
    await _require_no_adk_tables(database)
    # In the order in which writers lock them.
    names = list(dict.fromkeys([tables.upgrade.name, *SHARDED_BY, *ON_EVERY_NODE]))
    prefix = full_name(database.schema, "")
    placed = {row.name: row for row in await database.query(_PLACED, {"names": names, "prefix": prefix})}
    _require_our_layout(placed)
    placing = _placing(prefix, [name for name in names if name not in placed])
    locking = [
        f"LOCK TABLE {', '.join(prefix + name for name in names)} IN EXCLUSIVE MODE",
        "SET LOCAL lock_timeout = 0",
        "SET LOCAL statement_timeout = 0",
    ]
    emptying = [[_emptying(prefix + table)] for table in names]
    return [locking + placing, *emptying] if placing else emptying


def place_beside_the_others(connection: sa.Connection, schema: str | None, new_tables: list[str]) -> None:
    """For the tables that a migration has added. It does nothing unless the store is spread already."""
    prefix = full_name(schema, "")
    has_citus = connection.dialect.name == "postgresql" and connection.scalar(_HAS_CITUS)
    if has_citus and connection.execute(_PLACED, {"names": [tables.sessions.name], "prefix": prefix}).first():
        for statement in _placing(prefix, new_tables) + [_emptying(prefix + name) for name in new_tables]:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _emptying(table: str) -> str:
    """Citus leaves the coordinator's copy in place, where no delete or erasure would ever reach it."""
    return f"SELECT truncate_local_data_after_distributing_table({_literal(table)})"


def _placing(prefix: str, names: list[str]) -> list[str]:
    def sharding(table: str, column: str) -> str:
        beside = "'none'" if table == tables.sessions.name else _literal(prefix + tables.sessions.name)
        return f"SELECT create_distributed_table({_literal(prefix + table)}, '{column}', colocate_with => {beside})"

    copying = [f"SELECT create_reference_table({_literal(prefix + name)})" for name in ON_EVERY_NODE if name in names]
    return copying + [sharding(table, column) for table, column in SHARDED_BY.items() if table in names]


async def run(database: Database, transactions: list[list[str]]) -> None:
    for statements in transactions:

        def execute(connection: sa.Connection, statements: list[str] = statements) -> None:
            for statement in statements:
                connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

        await database.connected(execute, Mode.YIELDING)


def _literal(text: str) -> str:
    """Means the same under either setting of `standard_conforming_strings`."""
    quoted = "'" + text.replace("'", "''") + "'"
    return "E" + quoted.replace("\\", "\\\\") if "\\" in text else quoted


async def require_cluster(database: Database) -> None:
    await database.look_for_shards()
    if not database.is_sharded:
        raise SchemaError(
            f"{database.name} is not a Citus database. On a PostgreSQL server that has Citus, run "
            "CREATE EXTENSION citus, add the workers, and try again."
        )
    if not await database.query(_WORKERS):
        raise SchemaError(f"The cluster of {database.name} has no worker. Add one with citus_add_node, and try again.")


async def _require_no_adk_tables(database: Database) -> None:
    for row in await database.query(sa.select(tables.upgrade.c.phase)):
        if row.phase != Phase.DROPPED:
            raise SchemaError(
                f"ADK's own tables are still in {database.name}, and a sharded store cannot be kept in step with "
                "them. Run `session-store finish URL` and `session-store drop-legacy URL` first."
            )


def _require_our_layout(placed: dict[str, Row]) -> None:
    sessions = placed.get(tables.sessions.name)
    for name, row in placed.items():
        if name in SHARDED_BY:
            is_right = row.by == SHARDED_BY[name] and sessions and row.together_with == sessions.together_with
        else:
            is_right = row.kind == "reference"
        if not is_right:
            raise SchemaError(
                f"The table {name} is already spread over the cluster in another way than the store needs. "
                f"Run SELECT undistribute_table('{name}'), and try again."
            )
