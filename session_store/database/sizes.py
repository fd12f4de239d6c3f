"""How many bytes a table or a value takes, which each database tells in its own way."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.transaction import Transaction

_THE_TABLE = "to_regclass(concat_ws('.', quote_ident(:schema), CAST(:name AS text)))"
_IN_POSTGRESQL = sa.text(f"SELECT pg_total_relation_size({_THE_TABLE}) AS bytes")
# Citus refuses to measure a table that it does not manage.
_IN_CITUS = sa.text(
    f"SELECT citus_total_relation_size(logicalrelid) AS bytes FROM pg_dist_partition WHERE logicalrelid = {_THE_TABLE}"
)
_IN_MYSQL = sa.text("""
    SELECT data_length + index_length AS bytes FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name = :name""")
_SQLITE_CAN_TELL = sa.text("SELECT sqlite_compileoption_used('ENABLE_DBSTAT_VTAB') AS found")
_IN_SQLITE = sa.text("""
    SELECT sum((SELECT pgsize FROM dbstat WHERE dbstat.name = part.name AND aggregate = 1)) AS bytes
    FROM sqlite_master part WHERE tbl_name = :name""")


def table_bytes(tx: Transaction, schema: str | None, names: Sequence[str]) -> dict[str, int]:
    """With indexes and free space, for those of the tables that exist. Empty if SQLite was built without `dbstat`."""
    if tx.dialect.name == "sqlite" and not tx.rows(_SQLITE_CAN_TELL)[0].found:
        return {}
    statement = {"sqlite": _IN_SQLITE, "postgresql": _IN_POSTGRESQL}.get(tx.dialect.name, _IN_MYSQL)
    sizes = {}
    for name in names:
        table = {"schema": schema, "name": name}
        row = (tx.is_sharded and tx.first(_IN_CITUS, table)) or tx.first(statement, table)
        if row and row.bytes is not None:
            sizes[name] = int(row.bytes)
    return sizes


def value_bytes(dialect: str, column: sa.Column[Any]) -> sa.ColumnElement[int]:
    """0 for NULL. PostgreSQL gives the size after compression, for which it need not fetch a large value."""
    if dialect == "postgresql":
        size = sa.cast(sa.func.pg_column_size(column), sa.BigInteger)
        return sa.func.coalesce(size, sa.literal_column("0"))
    # SQLite counts the characters of a text, and the bytes of a blob.
    is_sqlite_text = dialect == "sqlite" and isinstance(column.type, sa.String)
    value = sa.cast(column, sa.LargeBinary) if is_sqlite_text else column
    return sa.func.coalesce(sa.func.length(value), sa.literal_column("0"))
