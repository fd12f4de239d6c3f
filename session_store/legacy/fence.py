"""Triggers that make an old release's writes fail. Renaming is no fence: ADK would create new tables and go on."""

import contextlib
import functools
from collections.abc import Iterator

import sqlalchemy as sa

from session_store import tables
from session_store.legacy.layouts import TABLE_NAMES
from session_store.storage.database import Database, Mode
from session_store.storage.transaction import Statement, Transaction

# MySQL takes 128 characters.
_MESSAGE = "These sessions moved to the store_ tables. Use ColumnSessionService, or run: session-store rollback URL"
_WRITES = ("INSERT", "UPDATE", "DELETE")


class _Fence:
    opening: Statement
    closing: Statement | None = None

    def triggers(self, prefix: str, table: str) -> dict[str, list[str]]:
        """The statements that make each trigger, by its name."""
        return {f"store_fence_{table}_{write.lower()}": [self._row_trigger(table, write)] for write in _WRITES}

    def _row_trigger(self, table: str, write: str) -> str:
        raise NotImplementedError

    def existing(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        raise NotImplementedError

    def drop(self, prefix: str, table: str, name: str) -> str:
        return f"DROP TRIGGER {name}"


class _SqliteFence(_Fence):
    opening = tables.upgrade.update().values(through_fence=sa.literal_column("1"))
    closing = tables.upgrade.update().values(through_fence=sa.literal_column("0"))

    def _row_trigger(self, table: str, write: str) -> str:
        return f"""CREATE TRIGGER store_fence_{table}_{write.lower()} BEFORE {write} ON {table}
            WHEN NOT EXISTS (SELECT 1 FROM store_upgrade WHERE through_fence)
            BEGIN SELECT RAISE(ABORT, '{_MESSAGE}'); END"""

    def existing(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        names = sa.text("SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :name")
        return set(connection.scalars(names, {"name": table}))


class _PostgresFence(_Fence):
    opening = sa.text("SELECT set_config('session_store.through_fence', 'on', true)")

    def triggers(self, prefix: str, table: str) -> dict[str, list[str]]:
        function = f"""CREATE OR REPLACE FUNCTION {prefix}store_fence() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF current_setting('session_store.through_fence', true) = 'on' THEN RETURN NULL; END IF;
            RAISE EXCEPTION '{_MESSAGE}'; END $$"""
        trigger = f"""CREATE TRIGGER store_fence BEFORE {" OR ".join(_WRITES)} OR TRUNCATE ON {prefix}{table}
            FOR EACH STATEMENT EXECUTE FUNCTION {prefix}store_fence()"""
        return {"store_fence": [function, trigger]}

    def existing(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        names = sa.text("SELECT tgname::text FROM pg_trigger WHERE tgrelid = to_regclass(:name)")
        return set(connection.scalars(names, {"name": prefix + table}))

    def drop(self, prefix: str, table: str, name: str) -> str:
        return f"DROP TRIGGER {name} ON {prefix}{table}"


class _MySqlFence(_Fence):
    opening = sa.text("SET @session_store_through_fence = 1")
    closing = sa.text("SET @session_store_through_fence = NULL")

    def _row_trigger(self, table: str, write: str) -> str:
        return f"""CREATE TRIGGER store_fence_{table}_{write.lower()} BEFORE {write} ON {table} FOR EACH ROW
            IF @session_store_through_fence IS NULL THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{_MESSAGE}';
            END IF"""

    def existing(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        names = sa.text(
            "SELECT trigger_name FROM information_schema.triggers "
            "WHERE event_object_schema = DATABASE() AND event_object_table = :name"
        )
        return set(connection.scalars(names, {"name": table}))


_FENCES = {"sqlite": _SqliteFence(), "postgresql": _PostgresFence(), "mysql": _MySqlFence(), "mariadb": _MySqlFence()}


@contextlib.contextmanager
def passing(tx: Transaction) -> Iterator[None]:
    """Lets this transaction write to the old tables, whether the fence is up or not."""
    fence = _FENCES[tx.dialect.name]
    tx.execute(fence.opening)
    try:
        yield
    finally:
        if fence.closing is not None:
            with contextlib.suppress(sa.exc.PendingRollbackError):
                tx.execute(fence.closing)


def is_fenced(connection: sa.Connection, prefix: str, table: str) -> bool:
    fence = _FENCES[connection.dialect.name]
    return not fence.existing(connection, prefix, table).isdisjoint(fence.triggers(prefix, table))


def _change(connection: sa.Connection, prefix: str, table: str, up: bool) -> None:
    fence = _FENCES[connection.dialect.name]
    existing = fence.existing(connection, prefix, table)
    for name, statements in fence.triggers(prefix, table).items():
        if up != (name in existing):
            for statement in statements if up else [fence.drop(prefix, table, name)]:
                connection.exec_driver_sql(statement)


async def _change_all(database: Database, up: bool) -> None:
    """A table at a time: holding one lock while waiting for the next would stall the application."""
    for table in TABLE_NAMES:
        await database.connected(functools.partial(_change, prefix=database.prefix, table=table, up=up), Mode.YIELDING)


async def is_up(database: Database) -> bool:
    def on_every_table(connection: sa.Connection) -> bool:
        return all(is_fenced(connection, database.prefix, table) for table in TABLE_NAMES)

    return await database.connected(on_every_table, Mode.STATEMENT)


async def put_up(database: Database) -> None:
    await _change_all(database, True)


async def lift(database: Database) -> None:
    await _change_all(database, False)
    if database.dialect.name == "postgresql":
        drop = f"DROP FUNCTION IF EXISTS {database.prefix}store_fence()"
        await database.connected(lambda connection: connection.exec_driver_sql(drop), Mode.YIELDING)
