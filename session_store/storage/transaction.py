"""What statements run on.

Statements are module-level SQLAlchemy Core objects with named parameters. The default runs them through
SQLAlchemy; SQLite and asyncpg compile each one once and hand it straight to the driver.
"""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

Parameters = Mapping[str, Any]
Row = Sequence[Any]
Statement = Any
NO_PARAMETERS: Parameters = {}
_KEY_NAMES = ("app", "user", "session", "item")


class Transaction:
    dialect: sa.Dialect

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        raise NotImplementedError

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        raise NotImplementedError

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        raise NotImplementedError

    def first(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Row | None:
        rows = self.rows(statement, parameters)
        return rows[0] if rows else None

    def insert(self, table: sa.Table, rows: Sequence[Parameters]) -> None:
        if rows:
            self.execute_many(_insert(table), rows)

    def upsert(self, table: sa.Table, rows: Sequence[Parameters], update: tuple[str, ...]) -> None:
        """Where the key is taken, sets only the columns in `update`."""
        if rows:
            self.execute_many(_upsert(self.dialect.name, table, update), rows)


class CoreTransaction(Transaction):
    def __init__(self, connection: sa.Connection) -> None:
        self.dialect = connection.dialect
        self._connection = connection

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        return self._connection.execute(statement, parameters).all()

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self._connection.execute(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        if many:
            self._connection.execute(statement, many)


class Compiled:
    """A statement as one driver takes it. Column types convert nothing on this path."""

    def __init__(self, statement: Statement, dialect: sa.Dialect, schema: str | None) -> None:
        translate = {"schema_translate_map": {None: schema}, "render_schema_translate": True} if schema else {}
        compiled = statement.compile(dialect=dialect, **translate)
        self.sql: str = compiled.string
        self._names: list[str] = compiled.positiontup
        self._fixed = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}

    def arguments(self, parameters: Parameters) -> list[Any]:
        if self._fixed:
            parameters = self._fixed | dict(parameters)
        return [parameters[name] for name in self._names]


@functools.cache
def _insert(table: sa.Table) -> Statement:
    return table.insert()


@functools.cache
def _upsert(dialect: str, table: sa.Table, update: tuple[str, ...]) -> Statement:
    key = [column.name for column in table.primary_key]
    if dialect in ("mysql", "mariadb"):
        insert = importlib.import_module("sqlalchemy.dialects.mysql").insert(table)
        kept = {key[0]: table.c[key[0]]}
        return insert.on_duplicate_key_update({name: insert.inserted[name] for name in update} or kept)
    insert = importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    if not update:
        return insert.on_conflict_do_nothing(index_elements=key)
    return insert.on_conflict_do_update(index_elements=key, set_={name: insert.excluded[name] for name in update})


def matching(*columns: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Each column equals a parameter: `app`, `user`, `session`, then `item`."""
    return sa.and_(*(column == sa.bindparam(name) for column, name in zip(columns, _KEY_NAMES, strict=False)))


def where(key: Sequence[Any]) -> dict[str, Any]:
    """The parameters for `matching`."""
    return dict(zip(_KEY_NAMES, key, strict=False))


class DatabaseClock(sa.sql.functions.FunctionElement[float]):
    """Seconds since the epoch on the database server."""

    type = sa.Double(asdecimal=False)
    inherit_cache = True


@compiles(DatabaseClock)
def _compile_clock(element: DatabaseClock, compiler: SQLCompiler, **kw: Any) -> str:
    return {
        "postgresql": "date_part('epoch', clock_timestamp())",
        "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    }.get(compiler.dialect.name, "(UNIX_TIMESTAMP(NOW(6)) + 0e0)")
