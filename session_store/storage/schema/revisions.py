"""Checks which Alembic revision a database is at, and runs the revisions."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import sqlalchemy as sa

from session_store.bundled import bundled
from session_store.database.base import Database, Mode
from session_store.database.tasks.locks import Locks
from session_store.errors import SchemaError
from session_store.storage import tables
from session_store.storage.schema import models, policies, publications, rights, sharding

_VERSION = sa.Table(tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String))
TABLE_NAMES = [tables.VERSION_TABLE, *tables.metadata.tables]
CURRENT = sa.select(_VERSION.c.version_num)
# Alembic's `op` and `context` are globals of the process.
_alembic_in_use = Locks()
_OF_EVENTS = {"invocation_id", "session_id", "event_data"}
_FROM_ANOTHER_SERVICE = (
    "Write its sessions to a file with `session-store export --service MODULE:NAME URL FILE --app APP`. `replay` "
    "reads that file, and `import` stores it. For an empty store, start the service once with create_tables=True."
)


async def current_revision(database: Database) -> str | None:
    """A revision that is newer than this code counts as our head if it only adds, and raises SchemaError otherwise."""

    def read(connection: sa.Connection) -> str | None:
        found = sa.inspect(connection)
        if not found.has_table(tables.VERSION_TABLE, database.schema):
            return None
        revision: str | None = connection.scalar(CURRENT)
        if revision is None or (len(revision) == 4 and revision.isdigit() and revision <= tables.HEAD_REVISION):
            return revision
        if found.has_table(tables.revisions.name, database.schema):
            works_with = sa.select(tables.revisions.c.works_with).where(tables.revisions.c.revision == revision)
            if (oldest := connection.scalar(works_with)) and oldest <= tables.HEAD_REVISION:
                return tables.HEAD_REVISION
        raise SchemaError(
            f"The tables in {database.name} are at revision {revision!r}, which is newer than this code "
            f"({tables.HEAD_REVISION}). Upgrade the adk-session-store package."
        )

    return await database.connected(read, Mode.STATEMENT)


async def is_current(database: Database) -> bool:
    return await current_revision(database) == tables.HEAD_REVISION


async def _tables_of_another_service(database: Database) -> list[str]:
    """Those that have the columns of sessions or events. ADK's own four are for `upgrade`."""

    def read(connection: sa.Connection) -> list[str]:
        found = sa.inspect(connection).get_multi_columns(schema=database.schema)
        columns = {name: {column["name"] for column in each} for (_, name), each in found.items()}
        if {"sessions", "events", "app_states", "user_states"} <= columns.keys():
            return []
        return sorted(
            name
            for name, has in columns.items()
            if name not in tables.metadata.tables and (has & _OF_EVENTS or has >= {"app_name", "user_id"})
        )

    return await database.connected(read, Mode.STATEMENT)


async def require_current(database: Database) -> None:
    if (revision := await current_revision(database)) != tables.HEAD_REVISION:
        if revision is None and (theirs := await _tables_of_another_service(database)):
            raise SchemaError(
                f"The store's tables are missing in {database.name}. It has {', '.join(theirs[:5])}, which only your "
                f"own session service can read. {_FROM_ANOTHER_SERVICE}"
            )
        found = "are missing" if revision is None else f"are at revision {revision}, which is older than this code"
        raise SchemaError(
            f"The session tables in {database.name} {found}. Run `session-store upgrade URL` or "
            "`alembic upgrade head`. While ADK 1.x still shares the sessions, add --live (for Alembic, -x live=true)."
        )


def alembic_config(**attributes: Any) -> Any:
    from alembic.config import Config

    # The mark tells `env.py` that this is no user's command, so that it only runs the revisions.
    config = Config(attributes={**attributes, "from_session_store": True})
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


def missing_tables(connection: sa.Connection, schema: str | None) -> list[str]:
    existing = sa.inspect(connection).get_table_names(schema)
    return [name for name in TABLE_NAMES if name not in existing]


@contextlib.contextmanager
def fitting_in_new_tables(
    connection: sa.Connection, schema: str | None, accept: Collection[str] = ()
) -> Iterator[None]:
    """Tables that are added to a store meanwhile get its policies and its rights, and are sharded if it is."""
    missing = missing_tables(connection, schema)
    is_checked = missing and publications.PUBLICATION not in accept
    published = publications.in_the_way(connection, schema) if is_checked else None
    yield
    still_missing = missing_tables(connection, schema)
    added = [name for name in missing if name not in still_missing]
    if added and published:
        raise SchemaError(f"Nothing was changed. {published}")
    if tables.sessions.name in missing or not added:
        return
    their_models = models.among_ours(added, missing)
    protection = policies.protection(connection, schema, their_models)
    rights.run(connection, protection.statements)  # Even before a refusal, in case a caller of Alembic commits.
    if protection.statements and not rights.can_keep_owner(connection, models.full_name(schema, tables.sessions.name)):
        raise SchemaError(
            f"The migration adds {', '.join(added)}. This role would own them, and so pass their row-level policies. "
            "Nothing was changed. Run `session-store upgrade URL` as the owner of store_sessions."
        )
    if protection.not_copied:
        raise SchemaError(
            f"The migration adds {', '.join(added)}, and these row-level policies cannot be copied there: "
            f"{', '.join(protection.not_copied)}. {policies.WHY_NOT_COPIED} Nothing was changed. "
            "Run the script that `session-store upgrade --sql URL` prints. It has these statements, in which "
            f"you replace each `false` with your condition: {'; '.join(protection.statements)};"
        )
    rights.run(connection, rights.statements(connection, schema, their_models, tables.sessions.name))
    sharding.place_beside_the_others(connection, schema, added)


async def under_schema_lock(
    database: Database, work: Callable[[sa.Connection], None], accept: Collection[str] = ()
) -> None:
    """If a lock is not free at once, all of `work` is tried again later, so that no writer queues behind it."""

    def locked(connection: sa.Connection) -> None:
        with database.schema_lock(connection), fitting_in_new_tables(connection, database.schema, accept):
            work(connection)

    await database.look_for_shards()
    await database.connected(locked, Mode.YIELDING)


async def upgrade_to_head(database: Database, accept: Collection[str] = ()) -> None:
    """`accept` has the codes of the blockers that the operator has accepted."""
    if await is_current(database):
        return
    # Most starts have nothing to migrate, and the import would hold up their event loop.
    from alembic import command

    async with _alembic_in_use.held():
        await under_schema_lock(
            database,
            lambda connection: command.upgrade(alembic_config(connection=connection, schema=database.schema), "head"),
            accept,
        )
