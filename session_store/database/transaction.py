"""A transaction, on which statements run, and SQL that each database spells in its own way.

Statements are module-level SQLAlchemy Core objects with named parameters. The default runs them through
SQLAlchemy; SQLite and asyncpg compile each one once and hand it straight to the driver.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from session_store.database.tasks.greenlets import await_
from session_store.database.tasks.large import LARGE_BYTES, aside

T = TypeVar("T")
Parameters = Mapping[str, Any]
# A named tuple: each selected column is an attribute.
Row = Any
Statement = Any
NO_PARAMETERS: Parameters = {}
MYSQL_DIALECTS = ("mysql", "mariadb")


class Transaction:
    dialect: sa.Dialect
    is_sharded = False

    @property
    def is_unsharded_postgresql(self) -> bool:
        return self.dialect.name == "postgresql" and not self.is_sharded

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        raise NotImplementedError

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        raise NotImplementedError

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        raise NotImplementedError

    def updates_a_row(self, update: Statement, parameters: Parameters) -> bool:
        raise NotImplementedError

    @functools.cached_property
    def remembered(self) -> dict[Any, Any]:
        """For what is looked up only once in a transaction."""
        return {}

    def aside(self, size: int, work: Callable[[], T]) -> T:
        """Runs work on this many bytes, which must not use the transaction, without holding up the event loop."""
        return await_(aside(size, work)) if size >= LARGE_BYTES else work()

    def first(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Row | None:
        rows = self.rows(statement, parameters)
        return rows[0] if rows else None

    def insert(self, table: sa.Table, rows: Sequence[Parameters]) -> None:
        if rows:
            self.execute_many(_insert(table), rows)

    def upsert(self, table: sa.Table, rows: Sequence[Parameters], update: tuple[str, ...]) -> None:
        """Inserts the rows. Where the primary key exists already, sets only the columns in `update`."""
        if rows:
            self.execute_many(_upsert(self.dialect.name, table, update), rows)


class CoreTransaction(Transaction):
    """Runs statements through SQLAlchemy, with any driver."""

    def __init__(self, connection: sa.Connection, is_sharded: bool = False) -> None:
        self.dialect = connection.dialect
        self.is_sharded = is_sharded
        self._connection = connection

    def rows(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> Sequence[Row]:
        return self._connection.execute(statement, parameters).all()

    def execute(self, statement: Statement, parameters: Parameters = NO_PARAMETERS) -> None:
        self._connection.execute(statement, parameters)

    def execute_many(self, statement: Statement, many: Sequence[Parameters]) -> None:
        if many:
            self._connection.execute(statement, many)

    def updates_a_row(self, update: Statement, parameters: Parameters) -> bool:
        return bool(self._connection.execute(update, parameters).rowcount)


class Compiled:
    """A statement as SQL for one driver. Values go to the driver as they are, past SQLAlchemy's column types."""

    def __init__(self, statement: Statement, dialect: sa.Dialect, schema: str | None) -> None:
        translate = {"schema_translate_map": {None: schema}, "render_schema_translate": True} if schema else {}
        compiled = statement.compile(dialect=dialect, **translate)
        self.sql: str = compiled.string
        self._names: list[str] = compiled.positiontup
        self._fixed = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        self._make_row: Callable[[Any], Row] | None = None

    def arguments(self, parameters: Parameters) -> list[Any]:
        if self._fixed:
            parameters = self._fixed | dict(parameters)
        return [parameters[name] for name in self._names]

    def named(self, rows: Iterable[Any], column_names: Iterable[str]) -> list[Row]:
        """The driver's rows as named tuples. `column_names` is read only the first time."""
        if self._make_row is None:
            row_type = collections.namedtuple("Row", column_names, rename=True)  # type: ignore[misc]
            self._make_row = functools.partial(tuple.__new__, row_type)
        return list(map(self._make_row, rows))


@functools.cache
def _insert(table: sa.Table) -> Statement:
    return table.insert()


@functools.cache
def _upsert(dialect: str, table: sa.Table, update: tuple[str, ...]) -> Statement:
    key = [column.name for column in table.primary_key]
    if dialect in MYSQL_DIALECTS:
        for_mysql = mysql.insert(table)
        # MySQL has no "do nothing", so a key column is set to itself.
        unchanged = {key[0]: table.c[key[0]]}
        return for_mysql.on_duplicate_key_update({name: for_mysql.inserted[name] for name in update} or unchanged)
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    if not update:
        return insert.on_conflict_do_nothing(index_elements=key)
    return insert.on_conflict_do_update(index_elements=key, set_={name: insert.excluded[name] for name in update})


def share_locked(select: Statement) -> Statement:
    """Keeps the selected rows from changing until the transaction ends.

    Only MySQL needs a clause. On PostgreSQL the writer must lock the whole table, and SQLite has one writer at a time.
    """
    for dialect in MYSQL_DIALECTS:
        select = select.suffix_with("LOCK IN SHARE MODE", dialect=dialect)
    return select


class _LockTable(sa.Executable, sa.ClauseElement):
    inherit_cache = False

    def __init__(self, table: sa.Table) -> None:
        self.table = table


@compiles(_LockTable)
def _compile_lock(element: _LockTable, compiler: SQLCompiler, **kw: Any) -> str:
    return f"LOCK TABLE {compiler.preparer.format_table(element.table)} IN ACCESS EXCLUSIVE MODE"


def lock_out_readers(tx: Transaction, table: sa.Table) -> None:
    """Waits for every write that has read the table with `share_locked`, and keeps later ones waiting."""
    tx.execute(_LockTable(table) if tx.dialect.name == "postgresql" else sa.select(table).with_for_update())


POSTGRESQL_CLOCK = "date_part('epoch', statement_timestamp())"


class DatabaseClock(sa.sql.functions.FunctionElement[float]):
    """Seconds since the epoch on the database server, when the statement began. No time zone has a part in it."""

    type = sa.Double(asdecimal=False)
    inherit_cache = True


@compiles(DatabaseClock)
def _compile_clock(element: DatabaseClock, compiler: SQLCompiler, **kw: Any) -> str:
    return {
        "postgresql": POSTGRESQL_CLOCK,
        "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    }.get(compiler.dialect.name, "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)")
