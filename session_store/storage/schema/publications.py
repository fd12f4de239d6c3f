"""PostgreSQL's logical replication carries no DDL, so a migration would stop a subscriber, or leave it incomplete."""

import sqlalchemy as sa

from session_store.storage import tables
from session_store.storage.faults import Fault

PUBLICATION = "publication"
_OF_ALL_TABLES = sa.text("SELECT CAST(pubname AS text) FROM pg_publication WHERE puballtables")
_OF_THE_SCHEMA = sa.text("""
    SELECT CAST(pubname AS text) FROM pg_publication p JOIN pg_publication_namespace ON pnpubid = p.oid
    JOIN pg_namespace n ON n.oid = pnnspid WHERE nspname = :schema""")
_OF_TABLES = sa.text("""
    SELECT CAST(pubname AS text) FROM pg_publication_tables
    WHERE schemaname = :schema AND tablename = ANY(CAST(:names AS text[]))""")
_SCHEMA = sa.text("""
    SELECT CAST(coalesce(CAST(:schema AS text), (
        SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE pg_class.oid = to_regclass('store_sessions')), current_schema()) AS text)""")
_ACCEPT = f"run `session-store upgrade --accept {PUBLICATION} URL`"
_REFRESH = "ALTER SUBSCRIPTION ... REFRESH PUBLICATION"


def of_new_tables(connection: sa.Connection, schema: str | None) -> set[str]:
    """The publications that take in every table that is created in the schema."""
    found = set(connection.scalars(_OF_ALL_TABLES))
    if (connection.dialect.server_version_info or ()) >= (15,):
        found.update(connection.scalars(_OF_THE_SCHEMA, {"schema": schema}))
    return found


def in_the_way(connection: sa.Connection, schema: str | None) -> Fault | None:
    """For a store whose missing revisions have not been applied yet."""
    if connection.dialect.name != "postgresql":
        return None
    schema = connection.scalar(_SCHEMA, {"schema": schema})
    growing = of_new_tables(connection, schema)
    listing = set(connection.scalars(_OF_TABLES, {"schema": schema, "names": list(tables.metadata.tables)})) - growing
    if not growing and not listing:
        return None
    message = (
        f"The publication {', '.join(sorted(growing | listing))} includes the store's tables. A subscriber that lacks "
        "a table or a column that a migration adds stops applying all changes, and its slot keeps the WAL."
    )
    if not sa.inspect(connection).has_table(tables.sessions.name, schema):
        remedy = (
            f"On each subscriber: ALTER SUBSCRIPTION ... DISABLE. Then {_ACCEPT}, copy the store_ tables' definitions "
            "to the subscribers with pg_dump --schema-only, and there ENABLE and REFRESH PUBLICATION."
        )
    elif statements := _additions(connection, schema):
        adding = f" Add the new tables to {', '.join(sorted(listing))}." if listing else ""
        remedy = f"On each subscriber, run: {' '.join(statements)} Then {_ACCEPT}.{adding} Last, on each: {_REFRESH}."
    else:
        remedy = (
            "Before you deploy a new release, run its `session-store upgrade URL`, which prints the statements for the "
            f"subscribers. If that is your routine, add --accept {PUBLICATION} to `doctor`."
        )
    return Fault(PUBLICATION, "blocker", message, remedy)


def _additions(connection: sa.Connection, schema: str | None) -> list[str]:
    """Statements that add the tables, indexes and columns that this code has and the database lacks."""
    found, dialect, statements = sa.inspect(connection), connection.dialect, []
    for model in tables.metadata.tables.values():
        table = model.to_metadata(sa.MetaData(), schema=schema)  # type: ignore[arg-type]
        if not found.has_table(table.name, schema):
            statements.append(str(sa.schema.CreateTable(table, if_not_exists=True).compile(dialect=dialect)))
            indexes = (sa.schema.CreateIndex(index, if_not_exists=True) for index in table.indexes)
            statements += sorted(str(index.compile(dialect=dialect)) for index in indexes)
            continue
        present = {column["name"] for column in found.get_columns(table.name, schema)}
        adding = f"ALTER TABLE {dialect.identifier_preparer.format_table(table)} ADD COLUMN IF NOT EXISTS"
        lacking = (sa.schema.CreateColumn(column) for column in table.c if column.name not in present)
        statements += [f"{adding} {column.compile(dialect=dialect)}" for column in lacking]
    return [" ".join(statement.split()) + ";" for statement in statements]
