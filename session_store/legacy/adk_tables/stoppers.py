"""Views that take the place of two of ADK's tables once those are dropped.

Without them, an old process that starts would create empty tables, and store sessions where nobody looks. ADK creates
no table whose name is taken. Every release reads `app_states` before it stores a session, and from 1.22 on it reads
`adk_internal_metadata` as it starts. Both reads now fail. The names `sessions` and `events` stay free for the team.
"""

import sqlalchemy as sa

from session_store.legacy.adk_tables.layouts import METADATA_TABLE
from session_store.legacy.dialects import dialect_named

NAMES = ("app_states", METADATA_TABLE)
_COLUMN = "moved_to_the_store_tables"
_NOTE = "This view stops ADK from creating its tables again. Use ColumnSessionService."


def put_up(connection: sa.Connection, schema: str | None, prefix: str) -> None:
    create, found = dialect_named(connection.dialect.name).create_view, sa.inspect(connection)
    for name in NAMES:
        if not found.has_table(name, schema):
            connection.exec_driver_sql(f"{create} {prefix}{name} AS SELECT '{_NOTE}' AS {_COLUMN}")


def remove(connection: sa.Connection, schema: str | None, prefix: str) -> None:
    found = sa.inspect(connection)
    for name in NAMES:
        if found.has_table(name, schema) and [each["name"] for each in found.get_columns(name, schema)] == [_COLUMN]:
            connection.exec_driver_sql(f"DROP VIEW {prefix}{name}")
