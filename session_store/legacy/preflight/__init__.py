"""Looks for what would make a command fail, lose data or surprise a team, before anything is changed."""

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.legacy.adk_tables.layouts import Layout
from session_store.legacy.dialects import Dialect
from session_store.legacy.dialects.mysql import MySql
from session_store.legacy.dialects.postgresql import Postgres
from session_store.legacy.dialects.sqlite import Sqlite
from session_store.legacy.preflight.base import PreflightChecks
from session_store.legacy.preflight.encoding import NarrowEncoding
from session_store.legacy.preflight.finding import CommandKind, Finding, warning
from session_store.legacy.preflight.mysql import MySqlChecks
from session_store.legacy.preflight.postgresql import PostgresChecks
from session_store.legacy.preflight.sqlite import SqliteChecks

__all__ = ["CommandKind", "Finding", "checks_for", "findings", "narrow_encoding"]

_CHECKS: dict[type[Dialect], type[PreflightChecks]] = {
    Postgres: PostgresChecks,
    MySql: MySqlChecks,
    Sqlite: SqliteChecks,
}


def checks_for(layout: Layout) -> type[PreflightChecks]:
    return _CHECKS[type(layout.dialect)]


async def narrow_encoding(database: Database, layout: Layout) -> NarrowEncoding | None:
    """A check of the rows' characters, if the database's encoding lacks some."""
    name = await checks_for(layout).narrow_encoding(database)
    return NarrowEncoding(database, checks_for(layout), name) if name else None


async def findings(database: Database, layout: Layout, command: CommandKind) -> list[Finding]:
    """Reads none of ADK's rows, so it is quick on a database of any size."""

    def run(connection: sa.Connection) -> list[Finding]:
        checks = checks_for(layout)(connection, database, layout, command)
        return [finding for check in checks.in_order() for finding in check()]

    found = await database.connected(run, Mode.STATEMENT)
    if holders := await database.lock_holders():
        message = f"Long transactions may keep the command waiting: {'; '.join(holders)}."
        found.append(warning("lock-holder", message, "Wait for them to end, or terminate them."))
    return found
