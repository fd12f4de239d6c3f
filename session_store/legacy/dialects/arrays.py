"""Writes many rows to PostgreSQL in one statement, with an array for each column.

Unlike COPY, this can update rows that exist, obeys row-level security, and is the same with every driver.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from session_store.database.transaction import NO_PARAMETERS, Parameters, Row, Statement, Transaction

T = TypeVar("T")
_FEWEST_ROWS = 8


class ArrayWrites(Transaction):
    """Upserts that follow one another are sent together, so `flush` must be called before the commit."""

    def __init__(self, tx: Transaction) -> None:
        self.dialect = tx.dialect
        self.remembered = tx.remembered
        self._tx = tx
        self._target: tuple[sa.Table, tuple[str, ...]] | None = None
        self._waiting: dict[Any, Parameters] = {}

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        self.flush()
        return self._tx.rows(statement, parameters)

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self.flush()
        self._tx.execute(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        if many:
            self.flush()
            self._tx.execute_many(statement, many)

    def aside(self, size: int, work: Callable[[], T]) -> T:
        return self._tx.aside(size, work)

    def insert(self, table: sa.Table, rows: Sequence[Parameters]) -> None:
        self.flush()
        if len(rows) < _FEWEST_ROWS:
            self._tx.insert(table, rows)
        else:
            self._tx.execute(_from_arrays(table, None), _arrays(table, rows))

    def upsert(self, table: sa.Table, rows: Sequence[Parameters], update: tuple[str, ...]) -> None:
        if rows and self._target != (table, update):
            self.flush()
            self._target = table, update
        for row, key in zip(rows, map(_key_getter(table), rows), strict=True):
            if key in self._waiting:  # One statement cannot write a row twice.
                self.flush()
            self._waiting[key] = row

    def flush(self) -> None:
        if self._target and self._waiting:
            (table, update), rows, self._waiting = self._target, list(self._waiting.values()), {}
            if len(rows) < _FEWEST_ROWS:
                self._tx.upsert(table, rows, update)
            else:
                self._tx.execute(_from_arrays(table, update), _arrays(table, rows))


@functools.cache
def _key_getter(table: sa.Table) -> Callable[[Parameters], Any]:
    return operator.itemgetter(*(column.name for column in table.primary_key))


def _arrays(table: sa.Table, rows: Sequence[Parameters]) -> Parameters:
    return {f"all_{name}": list(map(operator.itemgetter(name), rows)) for name in table.c.keys()}  # noqa: SIM118


@functools.cache
def _from_arrays(table: sa.Table, update: tuple[str, ...] | None) -> Statement:
    def array(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        as_is = isinstance(column.type, sa.Integer | sa.Double | sa.LargeBinary)
        return sa.cast(sa.bindparam(f"all_{column.name}"), sa.ARRAY(column.type if as_is else sa.Text))

    def value(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        is_json = column.type.compile(postgresql.dialect()) == "JSON"  # type: ignore[no-untyped-call]
        return sa.cast(given.c[column.name], sa.JSON) if is_json else given.c[column.name]

    names = table.c.keys()
    given = sa.func.unnest(*map(array, table.c)).table_valued(*names).render_derived("given")
    insert = postgresql.insert(table).from_select(names, sa.select(*map(value, table.c)))
    if update is None:
        return insert
    key = list(table.primary_key)
    if not update:
        return insert.on_conflict_do_nothing(index_elements=key)
    return insert.on_conflict_do_update(index_elements=key, set_={name: insert.excluded[name] for name in update})
