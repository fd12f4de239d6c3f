"""What statements run on.

Statements are module-level SQLAlchemy Core objects with named parameters. The default runs them through
SQLAlchemy; SQLite and asyncpg compile each one once and hand it straight to the driver.
"""

import functools
import importlib
import itertools
import operator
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


class ForKeys:
    """A statement for many keys at once. It comes in a few sizes, so that each is compiled and planned once."""

    _SIZES = (1, 8, 64)

    def __init__(self, statement: Statement, *columns: sa.ColumnElement[Any]) -> None:
        self._statement = statement
        self._columns = columns
        self._sized = functools.cache(self._build)

    def rows(self, tx: Transaction, keys: Sequence[Sequence[Any]]) -> list[Row]:
        found: list[Row] = []
        unrelated: list[Sequence[Any]] = []
        # Keys that differ only in their last part are a list for one index scan, which is several times cheaper.
        for start, run in itertools.groupby(keys, lambda key: tuple(key[:-1])):
            siblings = list(run)
            if len(siblings) < self._SIZES[1]:
                unrelated += siblings
            else:
                found += self._run(tx, (), unrelated) + self._run(tx, start, [key[-1:] for key in siblings])
                unrelated = []
        return found + self._run(tx, (), unrelated)

    def _run(self, tx: Transaction, start: Sequence[Any], ends: list[Sequence[Any]]) -> list[Row]:
        found: list[Row] = []
        for first in range(0, len(ends), self._SIZES[-1]):
            chunk = ends[first : first + self._SIZES[-1]]
            size = next(size for size in self._SIZES if size >= len(chunk))
            values = [*start, *itertools.chain(*chunk, *chunk[-1:] * (size - len(chunk)))]
            statement, names = self._sized(len(start), size)
            found += tx.rows(statement, dict(zip(names, values, strict=True)))
        return found

    def _build(self, shared: int, size: int) -> tuple[Statement, list[str]]:
        names: list[str] = []

        def parameter(column: sa.ColumnElement[Any]) -> sa.BindParameter[Any]:
            names.append(f"key_{len(names)}")
            return sa.bindparam(names[-1], type_=column.type)

        conditions = [column == parameter(column) for column in self._columns[:shared]]
        rest = self._columns[shared:]
        if len(rest) == 1 and size > 1:
            conditions.append(rest[0].in_([parameter(rest[0]) for _ in range(size)]))
        else:
            conditions.append(sa.or_(*(sa.and_(*(c == parameter(c) for c in rest)) for _ in range(size))))
        return self._statement.where(*conditions), names


class ProbedKeys(ForKeys):
    """One index probe for each key, whose row may come back more than once.

    Given a list, PostgreSQL reads a whole session and filters it, if its statistics take the session for short.
    """

    def _build(self, shared: int, size: int) -> tuple[Statement, list[str]]:
        own = len(self._columns) - shared
        names = [f"key_{place}" for place in range(shared + size * own)]
        probes = [
            self._statement.where(
                *(
                    column == sa.bindparam(name)
                    for column, name in zip(self._columns, names[:shared] + names[first : first + own], strict=True)
                )
            )
            for first in range(shared, len(names), own)
        ]
        return sa.union_all(*probes) if size > 1 else probes[0], names


class KeyScan:
    """Reads a statement in the order of `columns`, a page at a time. Any page costs as much as the first."""

    def __init__(
        self, statement: Statement, columns: Sequence[sa.ColumnElement[Any]], dialect: str, *, descending: bool = False
    ) -> None:
        self._names = [f"after_{place}" for place in range(len(columns))]
        bounds = [sa.bindparam(name, type_=column.type) for name, column in zip(self._names, columns, strict=True)]
        beyond = operator.lt if descending else operator.gt
        if dialect in ("mysql", "mariadb"):
            # These use no index for a comparison of rows.
            ties = [column == bound for column, bound in zip(columns, bounds, strict=True)]
            rest = sa.or_(*(sa.and_(*ties[:n], beyond(columns[n], bounds[n])) for n in range(len(columns))))
        else:
            rest = beyond(sa.tuple_(*columns), sa.tuple_(*bounds))
        ordered = statement.order_by(*(column.desc() if descending else column for column in columns))
        self._first = ordered.limit(sa.bindparam("limit", type_=sa.BigInteger))
        self._next = self._first.where(rest)

    def page(
        self, tx: Transaction, after: Sequence[Any] | None, limit: int, parameters: Parameters = NO_PARAMETERS
    ) -> Sequence[Row]:
        """`after` begins with the columns' values in the last row of the page before."""
        bounds = dict(zip(self._names, after or (), strict=False))
        return tx.rows(self._first if after is None else self._next, {**parameters, **bounds, "limit": limit})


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
