"""`upgrade --sql`: the statements that an upgrade would run, for a DBA to read first."""

import asyncio
import io

import sqlalchemy as sa
from alembic import command

from session_store.database.base import Database, Mode
from session_store.database.connect import open_database
from session_store.errors import DatabaseError
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import TABLE_NAMES, Layout, find_layout
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.placing import opened_beside_adk, rights_of_adk
from session_store.legacy.dialects import dialect_named
from session_store.storage import tables
from session_store.storage.phases import Phase
from session_store.storage.schema import models, policies, revisions, rights

_TO_RUN_IT = "-- Running this does not copy or verify anything. For that, run: session-store upgrade URL"
_RIGHTS = """The new tables get the policies and the rights of the existing ones.
-- A policy that cannot be copied has `false` for its condition. Write your own there."""
_THE_COPY = """-- The copy: short transactions that read ADK's tables, lock a batch of their sessions, and write only
-- to the store_ tables. The phase is a row of store_upgrade; PostgreSQL locks that table briefly to change it."""


def statements_for(url: str, *, live: bool) -> str:
    """Reads the database to see what is there already, and changes nothing."""
    try:
        sections = asyncio.run(_for_this_database(url, live))
    except DatabaseError as error:
        sections = _for_any_database(url, str(error))
    return "\n\n".join([*filter(None, sections), _TO_RUN_IT]) + "\n"


def _revisions(url: str, current: str | None) -> str:
    if current == tables.HEAD_REVISION:
        return ""
    config = revisions.alembic_config(url=url, ddl_only=True)
    config.output_buffer = io.StringIO()
    command.upgrade(config, f"{current}:head" if current else "head", sql=True)
    return str(config.output_buffer.getvalue()).strip()


def _section(comment: str, statements: list[str]) -> str:
    return "\n".join([f"-- {comment}", *(f"{statement};" for statement in statements)]) if statements else ""


async def _for_this_database(url: str, live: bool) -> list[str]:
    if not open_database(url).exists():
        return [_revisions(url, None)]
    async with opened_beside_adk(url) as database:
        current, layout = await revisions.current_revision(database), await find_layout(database)
        record = await survey.current_record(database)
        under_way = layout is not None and not (record and record.phase is Phase.FINISHED)
        in_use = await survey.ours_holds_data(database)

        def rest(connection: sa.Connection) -> list[str]:
            missing = revisions.missing_tables(connection, database.schema)
            granting = []
            if layout and not record and not in_use:
                granting = rights_of_adk(connection, database.schema)
            elif current:
                their_models = models.among_ours(missing, missing)
                granting = policies.protection(connection, database.schema, their_models).statements
                granting += rights.statements(connection, database.schema, their_models, tables.sessions.name)
            sections = [_section(_RIGHTS, granting)]
            if layout and under_way:
                indexed = layout.indexed or bool(record and record.keys_listed)
                sections += _on_adks_tables(connection, database, layout, indexed, live)
            return sections

        place = database.engine.url.update_query_dict({"schema": database.schema} if database.schema else {})
        ddl = _revisions(place.render_as_string(hide_password=False), current)
        return [ddl, *await database.connected(rest, Mode.STATEMENT)]


def _on_adks_tables(
    connection: sa.Connection, database: Database, layout: Layout, indexed: bool, live: bool
) -> list[str]:
    dialect, prefix = layout.dialect, database.prefix
    indexing = dialect.dropping_unfinished_indexes(connection, prefix)
    indexing += [] if indexed else dialect.indexing(connection, prefix)
    when = "`session-store finish` will put up the fence." if live else "The fence, which stops the old application."
    fencing = _section(when, fence.statements_to_put_up(connection, prefix))
    return [
        _section("Makes the events of one session quick to find in ADK's tables. It blocks no writer.", indexing),
        _THE_COPY,
        _commented(fencing) if live else fencing,
    ]


def _for_any_database(url: str, reason: str) -> list[str]:
    database = open_database(url)
    dialect = dialect_named(database.dialect.name)
    triggers = [create for table in TABLE_NAMES for create in dialect.fence_triggers(database.prefix, table).values()]
    unread = f"The database could not be read, so these statements assume that it lacks the store's tables. {reason}"
    on_adks_tables = _section(
        "If it has ADK's tables, the upgrade also indexes events, copies their grants, and creates these triggers.",
        triggers,
    )
    return [_commented(unread), _revisions(url, None), _commented(on_adks_tables)]


def _commented(text: str) -> str:
    return "\n".join(line if line.startswith("--") else f"-- {line}" for line in text.splitlines())
