"""Opens a database so that the store's tables stand beside ADK's, with their owner and their grants."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.connect import opened
from session_store.database.urls import with_schema
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.storage import tables
from session_store.storage.schema import revisions, rights


@contextlib.asynccontextmanager
async def opened_beside_adk(url: str, *, create: bool = False) -> AsyncIterator[Database]:
    """Left to the search path, new tables would land in a DBA's personal schema."""
    async with opened(url, create=create) as database:
        layout = await find_layout(database)
        if database.schema or not layout or not layout.schema:
            yield database
            return
        dialect = layout.dialect
        ours = await database.connected(lambda c: dialect.schema_of(c, "", tables.VERSION_TABLE), Mode.STATEMENT)
        if ours not in (None, layout.schema):  # A store that exists stays where it is.
            yield database
            return
    async with opened(with_schema(url, layout.schema)) as database:
        yield database


def rights_of_adk(connection: sa.Connection, database: Database, new_tables: list[str]) -> list[str]:
    return rights.statements(connection, database.prefix, "sessions", new_tables)


async def create_tables(database: Database, run_revisions: Callable[[], Awaitable[None]], *, begun: bool) -> None:
    """Until the upgrade has begun the rights are given each time, as an earlier command may have been killed."""

    def give_rights(connection: sa.Connection) -> None:
        for statement in rights_of_adk(connection, database, revisions.TABLE_NAMES):
            connection.exec_driver_sql(statement)

    await run_revisions()
    if not begun:
        await database.connected(give_rights, Mode.YIELDING)
