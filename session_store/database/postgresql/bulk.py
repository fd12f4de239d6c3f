"""Writes many rows to PostgreSQL in one statement, which costs both sides far less than one statement for each."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from session_store.database.tasks.greenlets import await_
from session_store.database.transaction import Parameters, Statement, Transaction

_FEWEST_ROWS_FOR_ARRAYS = 16
# COPY takes two round trips more than an insert.
_FEWEST_ROWS_TO_COPY = 100
# Row-level security refuses COPY, and COPY ignores rules.
_TAKES_COPY = sa.text("""
    SELECT 1 AS found FROM pg_class WHERE NOT relrowsecurity AND NOT relhasrules AND relkind IN ('r', 'p')
      AND oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name)))""")


def _suits(tx: Transaction, table: sa.Table) -> bool:
    """ADK's tables do not: their columns may have any type, also one that asyncpg cannot send in binary."""
    return not (tx.is_sharded or any(isinstance(column.type, sa.types.NullType) for column in table.c))


def copy(tx: Transaction, driver: Any, schema: str | None, table: sa.Table, rows: Sequence[Parameters]) -> bool:
    """`driver` is the asyncpg connection of `tx`. Returns False if the caller has to insert the rows."""
    if len(rows) < _FEWEST_ROWS_TO_COPY or not _suits(tx, table):
        return False
    if not tx.first(_TAKES_COPY, {"schema": schema, "name": table.name}):
        return False
    columns = table.c.keys()
    records = map(operator.itemgetter(*columns), rows)
    await_(driver.copy_records_to_table(table.name, schema_name=schema, columns=columns, records=records))
    return True


def upsert(tx: Transaction, table: sa.Table, rows: Sequence[Parameters], update: tuple[str, ...]) -> bool:
    """Sends an array for each column. Returns False if the caller has to write the rows."""
    if len(rows) < _FEWEST_ROWS_FOR_ARRAYS or not update or not _suits(tx, table):
        return False
    # One statement cannot change a row twice.
    if len(set(map(operator.itemgetter(*table.primary_key.columns.keys()), rows))) < len(rows):
        return False
    arrays = {f"all_{column.name}": list(map(operator.itemgetter(column.name), rows)) for column in table.c}
    tx.execute(_upsert_of_arrays(table, update), arrays)
    return True


@functools.cache
def _upsert_of_arrays(table: sa.Table, update: tuple[str, ...]) -> Statement:
    names, dialect = table.c.keys(), postgresql.dialect()  # type: ignore[no-untyped-call]
    # Without length and collation: a cast to VARCHAR(n) would cut a long text off, where the insert refuses it.
    types = [re.sub(r"\(.*| COLLATE.*", "", column.type.compile(dialect)) for column in table.c]
    arrays = [sa.text(f"CAST(:all_{name} AS {kind}[])") for name, kind in zip(names, types, strict=True)]
    given = sa.func.unnest(*arrays).table_valued(*names).render_derived("given")
    insert = postgresql.insert(table).from_select(names, sa.select(given))
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_={name: insert.excluded[name] for name in update}
    )
