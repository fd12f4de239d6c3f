"""The fence: triggers that make an old release's writes to ADK's tables fail.

Renaming the tables would not stop it: ADK would create empty ones and carry on. The fence goes up on all tables at
once. To lift it, the triggers are first switched off and then dropped, since dropping them waits for a running backup.
"""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError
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


def has_triggers(connection: sa.Connection, prefix: str, table: str) -> bool:
    dialect = dialect_named(connection.dialect.name)
    return not dialect.existing_triggers(connection, prefix, table).isdisjoint(dialect.fence_triggers(prefix, table))


def stands(connection: sa.Connection, prefix: str) -> bool:
    on_every_table = all(has_triggers(connection, prefix, table) for table in TABLE_NAMES)
    return on_every_table and dialect_named(connection.dialect.name).fence_is_on(connection, prefix)


def flaw(connection: sa.Connection, prefix: str) -> str | None:
    """What is wrong with a fence that should be up, as a sentence."""
    dialect = dialect_named(connection.dialect.name)
    if reason := dialect.why_fence_triggers_fail(connection, prefix):
        return reason
    if dialect.can_see_triggers(connection) and statements_to_put_up(connection, prefix):
        return "The fence is switched off or lacks a trigger, so an old release can write to ADK's tables unseen."
    return None


async def is_up(database: Database) -> bool:
    return await database.connected(lambda connection: stands(connection, database.prefix), Mode.STATEMENT)


def _targets(connection: sa.Connection, prefix: str) -> list[tuple[str, str]]:
    """The tables and partitions that get triggers, each after its prefix."""
    dialect = dialect_named(connection.dialect.name)
    partitions = [("", name) for table in TABLE_NAMES for name in dialect.partitions(connection, prefix, table)]
    return [(prefix, table) for table in TABLE_NAMES] + partitions


def statements_to_put_up(connection: sa.Connection, prefix: str) -> list[str]:
    dialect, creating = dialect_named(connection.dialect.name), []
    for target in _targets(connection, prefix):
        existing = dialect.existing_triggers(connection, *target)
        creating += [create for name, create in dialect.fence_triggers(*target).items() if name not in existing]
    if not creating and dialect.fence_is_on(connection, prefix):
        return []
    return dialect.fencing(connection, prefix, TABLE_NAMES, creating)


async def put_up(database: Database) -> None:
    def run(connection: sa.Connection) -> None:
        dialect = dialect_named(connection.dialect.name)
        for statement in statements_to_put_up(connection, database.prefix):
            try:
                connection.exec_driver_sql(statement)
            except sa.exc.DBAPIError as error:
                if not dialect.fence_can_do_without(statement, error):
                    dialect.after_failed_fencing(connection)
                    raise

    await database.connected(run, Mode.YIELDING)


async def mend(database: Database) -> bool:
    """Puts the fence up anew if it has a flaw. Returns whether it had one."""

    def drop_failing_triggers(connection: sa.Connection) -> None:
        if dialect_named(connection.dialect.name).why_fence_triggers_fail(connection, database.prefix):
            for target in _targets(connection, database.prefix):
                _drop_triggers(connection, *target)

    found = await database.connected(lambda connection: flaw(connection, database.prefix), Mode.STATEMENT)
    if found is None and await is_up(database):
        return False
    await database.connected(drop_failing_triggers, Mode.YIELDING)
    await put_up(database)
    return True


def _drop_triggers(connection: sa.Connection, prefix: str, table: str) -> None:
    dialect = dialect_named(connection.dialect.name)
    for name in dialect.existing_triggers(connection, prefix, table) & dialect.fence_triggers(prefix, table).keys():
        connection.exec_driver_sql(dialect.drop_trigger(prefix, table, name))


def lift(connection: sa.Connection, prefix: str) -> None:
    """Once this transaction commits, an old release can write again. `remove` then drops the triggers."""
    fenced = [table for table in TABLE_NAMES if has_triggers(connection, prefix, table)]
    if fenced and not dialect_named(connection.dialect.name).switch_fence_off(connection, prefix):
        for table in fenced:
            _drop_triggers(connection, prefix, table)


async def remove(database: Database, *, wait: bool) -> bool:
    """Drops the triggers of a fence that is lifted. Without `wait`, it returns False if a table is in use."""
    dialect, mode = dialect_named(database.dialect.name), Mode.YIELDING if wait else Mode.ONE_TRY

    def drop(connection: sa.Connection, table: str) -> None:
        # If this command has lost the lock that keeps others out, another may have put the fence up again.
        if not stands(connection, database.prefix):
            _drop_triggers(connection, database.prefix, table)

    def clean_up(connection: sa.Connection) -> None:
        if not stands(connection, database.prefix):
            dialect.clean_up_fence(connection, database.prefix)

    try:
        for table in TABLE_NAMES:
            await database.connected(lambda connection, table=table: drop(connection, table), mode)  # type: ignore[misc]
        await database.connected(clean_up, mode)
    except DatabaseError:
        if wait:
            raise
        return False
    return True
