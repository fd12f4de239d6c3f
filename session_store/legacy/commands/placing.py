"""Opens a database so that the store's tables stand beside ADK's, with their owner, grants and policies."""

import contextlib
from collections.abc import AsyncIterator

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.connect import opened
from session_store.database.urls import with_schema
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.storage import tables
from session_store.storage.schema import models, policies, revisions, rights


@contextlib.asynccontextmanager
async def opened_beside_adk(url: str, *, create: bool = False) -> AsyncIterator[Database]:
    """Uses the PostgreSQL schema of ADK's tables. The search path could put ours in a DBA's personal schema."""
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


def rights_of_adk(connection: sa.Connection, schema: str | None) -> list[str]:
    """The statements that give all of our tables the policies, the grants and the owner of ADK's."""
    their_models = models.among_adks(revisions.TABLE_NAMES)
    protection = policies.protection(connection, schema, their_models)
    return [*protection.statements, *rights.statements(connection, schema, their_models, "sessions")]


async def give_rights_of_adk(database: Database) -> None:
    """For tables that are still empty, whoever made them: that command may have been killed before this step."""
    await database.connected(lambda c: rights.run(c, rights_of_adk(c, database.schema)), Mode.YIELDING)
