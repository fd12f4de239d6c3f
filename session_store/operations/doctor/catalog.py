"""What the database's catalog shows: missing parts of the schema, and what stands in the next migration's way."""

from collections.abc import Iterator

import sqlalchemy as sa

from session_store.database.mysql.grants import Grants, quoted
from session_store.database.transaction import MYSQL_DIALECTS
from session_store.storage import row_security, tables
from session_store.storage.faults import Fault
from session_store.storage.schema import models, policies, publications, revisions, rights
from session_store.storage.schema.models import full_name

INCOMPLETE = "incomplete-schema"
_UPGRADE = "`session-store upgrade URL`"
_WITH_DATA = [table.name for table in row_security.WITH_DATA]
_INVALID_INDEXES = sa.text("""
    SELECT CAST(CAST(indexrelid AS regclass) AS text) FROM pg_index
    WHERE NOT indisvalid AND indrelid IN (SELECT to_regclass(name) FROM unnest(CAST(:names AS text[])) name)""")
# The roles that may write sessions, and lack a right that a service needs on another table.
_LACKING = sa.text("""
    SELECT quote_ident(rolname) AS role, name, string_agg(privilege, ', ') AS privileges
    FROM pg_roles, unnest(CAST(:names AS text[])) name, unnest(CAST(:rights AS text[])) privilege
    WHERE rolcanlogin AND has_table_privilege(pg_roles.oid, to_regclass(:sessions), 'INSERT')
      AND has_table_privilege(pg_roles.oid, to_regclass(:sessions), privilege)
      AND NOT has_table_privilege(pg_roles.oid, to_regclass(name), privilege)
    GROUP BY 1, 2 ORDER BY 1, 2""")
_MAY_MIGRATE = sa.text("""
    SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE') AS may,
        quote_ident(current_user) AS me, CAST(CAST(relowner AS regrole) AS text) AS owner,
        has_schema_privilege(relowner, relnamespace, 'CREATE') AS owner_may,
        CAST(CAST(relnamespace AS regnamespace) AS text) AS place
    FROM pg_class WHERE oid = to_regclass(:sessions)""")


def faults(connection: sa.Connection, schema: str | None, revision: str) -> list[Fault]:
    is_current = revision == tables.HEAD_REVISION
    behind = f"The tables are at revision {revision}, and this code needs {tables.HEAD_REVISION}. No row was checked."
    found = (
        list(_missing_parts(connection, schema))
        if is_current
        else [Fault("old-schema", "blocker", behind, f"Run {_UPGRADE}, once any other blocker is gone.")]
    )
    if connection.dialect.name == "postgresql" and sa.inspect(connection).has_table(tables.sessions.name, schema):
        found += _rights(connection, schema, is_current)
        found += _policies(connection, schema)
        found += filter(None, [publications.in_the_way(connection, schema)])
    elif connection.dialect.name in MYSQL_DIALECTS:
        found += _rights_on_mysql(Grants(connection), is_current)
    return found


def _missing_parts(connection: sa.Connection, schema: str | None) -> Iterator[Fault]:
    found = sa.inspect(connection)
    restore = "Restore it from a backup. `session-store upgrade --sql` prints the whole schema for an empty database."
    for table in tables.metadata.tables.values():
        if not found.has_table(table.name, schema):
            yield Fault(INCOMPLETE, "damage", f"The table {table.name} is missing. No row was checked.", restore)
            continue
        for name in sorted(set(table.c.keys()) - {column["name"] for column in found.get_columns(table.name, schema)}):
            yield Fault(INCOMPLETE, "damage", f"{table.name} lacks the column {name}. No row was checked.", restore)
        present = {index["name"] for index in found.get_indexes(table.name, schema)} if table.indexes else set()
        for index in table.to_metadata(sa.MetaData(), schema=schema).indexes:  # type: ignore[arg-type]
            if index.name not in present:
                creating = sa.schema.CreateIndex(index).compile(dialect=connection.dialect)
                yield Fault("missing-index", "damage", f"{table.name} lacks the index {index.name}.", f"{creating};")
    if connection.dialect.name == "postgresql":
        for name in connection.scalars(_INVALID_INDEXES, {"names": [full_name(schema, t) for t in _WITH_DATA]}):
            remedy = f"Unless it is being built just now: REINDEX INDEX CONCURRENTLY {name};"
            yield Fault("invalid-index", "warning", f"The index {name} is invalid, and is not used.", remedy)


def _rights(connection: sa.Connection, schema: str | None, is_current: bool) -> Iterator[Fault]:
    sessions = {"sessions": full_name(schema, tables.sessions.name)}
    read_only = [name for name in models.BOOKKEEPING if name != tables.revisions.name]
    for names, needed in ((_WITH_DATA, rights.RIGHTS), (read_only, ["SELECT"])):
        asked = {"names": [full_name(schema, name) for name in names], "rights": list(needed)}
        for role, name, lacking in connection.execute(_LACKING, sessions | asked):
            message = f"The role {role} writes sessions, but lacks {lacking} on {name}. New tables will lack it too."
            yield Fault("missing-right", "blocker", message, f"GRANT {lacking} ON {name} TO {role};")
    found = connection.execute(_MAY_MIGRATE, sessions).one()
    if not found.may:
        granting = "" if found.owner_may else f", after: GRANT CREATE ON SCHEMA {found.place} TO {found.owner};"
        yield Fault(
            "cannot-migrate",
            "warning" if is_current else "blocker",
            f"A migration must own the tables and create new ones, which the role {found.me} cannot.",
            f"Before you deploy a new release, run its {_UPGRADE} as {found.owner}{granting or '.'}",
        )


def _rights_on_mysql(grants: Grants, is_current: bool) -> Iterator[Fault]:
    """Only those of this account. Few may see the grants of others."""
    to_it = f"ON {quoted(grants.database)}.* TO {grants.account};"
    by_table = [right for right in rights.RIGHTS if grants.may(right, tables.sessions.name) and not grants.may(right)]
    if by_table:
        message = (
            f"{grants.account} has its rights table by table, so it will have none on a table that a migration adds."
        )
        yield Fault(
            "missing-right", "warning" if is_current else "blocker", message, f"GRANT {', '.join(by_table)} {to_it}"
        )
    if lacking := ", ".join(right for right in ("CREATE", "ALTER", "INDEX") if not grants.may(right)):
        yield Fault(
            "cannot-migrate",
            "warning" if is_current else "blocker",
            f"A migration needs {lacking}, which {grants.account} lacks.",
            f"Before you deploy a new release, run its {_UPGRADE} as another user, or: GRANT {lacking} {to_it}",
        )


def _policies(connection: sa.Connection, schema: str | None) -> Iterator[Fault]:
    missing = revisions.missing_tables(connection, schema)
    present = [name for name in _WITH_DATA if name not in missing]
    of_sessions = [table.name for table in (tables.sessions, *tables.OF_A_SESSION) if table.name in present]
    secured = [name for name in of_sessions if policies.any_secured(connection, schema, [name])]
    if not secured:
        return
    if unprotected := [name for name in of_sessions if name not in secured]:
        adding = policies.protection(connection, schema, dict.fromkeys(unprotected, secured))
        closed = " Replace each `false` with your condition." if adding.not_copied else ""
        yield Fault(
            "unprotected-table",
            "blocker",
            f"{', '.join(secured)} have row-level security, and {', '.join(unprotected)} have none. A role with a "
            "grant reads every session's rows there.",
            " ".join(f"{statement};" for statement in adding.statements) + closed,
        )
    if stuck := policies.not_copyable(connection, schema, secured):
        yield Fault(
            "policies-not-copied",
            "blocker",
            f"A migration cannot copy these policies to the tables that it adds, and will stop: {', '.join(stuck)}. "
            f"{policies.WHY_NOT_COPIED}",
            "Give all these tables the same policies, on those three columns. Or migrate with the script that "
            "`session-store upgrade --sql URL` prints, and add --accept policies-not-copied to `doctor`.",
        )
