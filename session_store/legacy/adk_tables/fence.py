"""The fence: triggers that make an old release's writes to ADK's tables fail.

Renaming the tables would not stop it: ADK would create empty ones and carry on.
"""

import contextlib
import functools
from collections.abc import Iterator

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Transaction
from session_store.legacy.adk_tables.layouts import TABLE_NAMES
from session_store.legacy.dialects import dialect_named


@contextlib.contextmanager
def passing(tx: Transaction) -> Iterator[None]:
    """Lets this transaction write to ADK's tables, whether the fence is up or not."""
    dialect = dialect_named(tx.dialect.name)
    tx.execute(dialect.open_fence)
    try:
        yield
    finally:
        if dialect.close_fence is not None:
            with contextlib.suppress(sa.exc.PendingRollbackError):
                tx.execute(dialect.close_fence)


def is_fenced(connection: sa.Connection, prefix: str, table: str) -> bool:
    dialect = dialect_named(connection.dialect.name)
    return not dialect.existing_triggers(connection, prefix, table).isdisjoint(dialect.fence_triggers(prefix, table))


def _change(connection: sa.Connection, prefix: str, table: str, up: bool) -> None:
    dialect = dialect_named(connection.dialect.name)
    existing = dialect.existing_triggers(connection, prefix, table)
    for name, statements in dialect.fence_triggers(prefix, table).items():
        if up != (name in existing):
            for statement in statements if up else [dialect.drop_trigger(prefix, table, name)]:
                connection.exec_driver_sql(statement)


async def _change_all(database: Database, *, up: bool) -> None:
    """One table at a time: holding one lock while waiting for the next would stall the application."""
    for table in TABLE_NAMES:
        await database.connected(functools.partial(_change, prefix=database.prefix, table=table, up=up), Mode.YIELDING)


async def is_up(database: Database) -> bool:
    def on_every_table(connection: sa.Connection) -> bool:
        return all(is_fenced(connection, database.prefix, table) for table in TABLE_NAMES)

    return await database.connected(on_every_table, Mode.STATEMENT)


async def put_up(database: Database) -> None:
    await _change_all(database, up=True)


async def lift(database: Database) -> None:
    await _change_all(database, up=False)
    await dialect_named(database.dialect.name).clean_up_fence(database)
