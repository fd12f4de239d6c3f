"""Checks which Alembic revision a database is at, and runs the revisions."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from session_store.bundled import bundled
from session_store.database.base import Database, Mode
from session_store.database.locks import Locks
from session_store.errors import SchemaError
from session_store.storage import tables

_VERSION = sa.Table(tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String))
# Alembic's `op` and `context` are globals of the process.
_alembic_in_use = Locks()


async def current_revision(database: Database) -> str | None:
    def read(connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(tables.VERSION_TABLE, database.schema):
            return None
        revision: str | None = connection.scalar(sa.select(_VERSION.c.version_num))
        return revision

    return await database.connected(read, Mode.STATEMENT)


def refuse_newer(database: Database, revision: str | None) -> None:
    if revision is not None and not (len(revision) == 4 and revision.isdigit() and revision <= tables.HEAD_REVISION):
        raise SchemaError(
            f"The tables in {database.name} are at revision {revision!r}, which is newer than this code "
            f"({tables.HEAD_REVISION}). Upgrade the adk-session-store package."
        )


def require_head(database: Database, revision: str | None) -> None:
    refuse_newer(database, revision)
    if revision != tables.HEAD_REVISION:
        found = "are missing" if revision is None else f"are at revision {revision}, which is older than this code"
        raise SchemaError(
            f"The session tables in {database.name} {found}. Run `session-store upgrade URL` or `alembic upgrade head`."
        )


async def is_unfinished_setup(database: Database, revision: str | None) -> bool:
    """Where DDL cannot be rolled back, a first start that was cut off leaves empty tables at an early revision."""
    if revision is None:
        return True
    if database.transactional_ddl or revision >= tables.HEAD_REVISION:
        return False
    return not await database.query(sa.select(tables.sessions.c.seq).limit(1), {})


def alembic_config(**attributes: Any) -> Any:
    from alembic.config import Config

    config = Config(attributes=attributes)
    config.set_main_option("script_location", str(bundled("alembic")).replace("%", "%%"))
    return config


def run_revisions(context: Any, schema: str | None, **options: Any) -> None:
    """The core of Alembic's `env.py`, for the service, the commands and the `alembic` program alike."""
    context.configure(
        target_metadata=tables.metadata,
        version_table=tables.VERSION_TABLE,
        version_table_schema=schema,
        include_name=lambda name, kind, parents: kind != "table" or name.startswith("store_"),
        **options,
    )
    with context.begin_transaction():
        if schema and context.is_offline_mode():
            quoted = context.get_context().dialect.identifier_preparer.quote_identifier(schema)
            context.get_context().impl.static_output(f"SET LOCAL search_path TO {quoted};")
        context.run_migrations()


async def under_schema_lock(database: Database, work: Callable[[sa.Connection], None]) -> None:
    def locked(connection: sa.Connection) -> None:
        with database.schema_lock(connection):
            work(connection)

    await database.connected(locked, Mode.WRITE)


async def upgrade_to_head(database: Database) -> None:
    from alembic import command

    async with _alembic_in_use.held():
        await under_schema_lock(
            database,
            lambda connection: command.upgrade(alembic_config(connection=connection, schema=database.schema), "head"),
        )
