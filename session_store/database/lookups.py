"""Reads rows by many keys at once, or page by page, at a cost that does not grow with the table."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from session_store.database.transaction import MYSQL_DIALECTS, NO_PARAMETERS, Parameters, Row, Statement, Transaction


class ForKeys:
    """Runs a SELECT for many values of `columns` at once. `indexed` says whether an index begins with them."""

    # A list of keys is padded to one of these lengths, so that only a few statements are compiled and planned.
    _SIZES = (1, 8, 64)

    def __init__(self, statement: Statement, *columns: sa.ColumnElement[Any], indexed: bool = True) -> None:
        self._statement = statement
        self._indexed = indexed
        self._columns = columns
        self._sized = functools.cache(self._build)

    def rows(self, tx: Transaction, keys: Sequence[Sequence[Any]]) -> list[Row]:
        """The statement's ORDER BY holds among the rows of one key, and not from key to key."""
        if keys and self._indexed and tx.is_unsharded_postgresql:
            parts = zip(*dict.fromkeys(map(tuple, keys)), strict=True)
            # `str` would give the name of a member of a `str` enum, not its value.
            texts = ([each if isinstance(each, str) else str(each) for each in part] for part in parts)
            arrays = {f"key_{place}": part for place, part in enumerate(texts)}
            return list(tx.rows(self._key_by_key, arrays))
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

    @functools.cached_property
    def _key_by_key(self) -> Statement:
        """One index lookup for each key.

        Given a plain list, PostgreSQL may read every row that shares the first columns of the key, and filter them.
        """
        names = [f"key_{place}" for place in range(len(self._columns))]
        arrays = [sa.cast(sa.bindparam(name), sa.ARRAY(sa.Text)) for name in names]
        keys = sa.func.unnest(*arrays).table_valued(*names).render_derived("wanted")
        key = [
            sa.cast(part, sa.BigInteger) if isinstance(column.type, sa.Integer) else part
            for column, part in zip(self._columns, keys.c, strict=True)
        ]
        columns = [column.label(name) for name, column in self._statement.selected_columns.items()]
        return self._for_each(keys, key, self._statement.with_only_columns(*columns).correlate(keys))

    def _for_each(self, keys: sa.FromClause, key: list[Any], select: Statement) -> Statement:
        # An offset keeps the planner from merging this into a join of its own choice.
        found = select.where(*map(operator.eq, self._columns, key)).offset(sa.literal_column("0")).lateral("found")
        return sa.select(found).select_from(keys.join(found, sa.true()))


class ForUniqueKeys(ForKeys):
    """For a table with two indexes that begin with the same columns, where PostgreSQL may choose the wrong one."""

    def __init__(
        self, statement: Statement, *columns: sa.ColumnElement[Any], index: Sequence[str] | None = None
    ) -> None:
        """`index` names the columns in the order of their index, if that differs."""
        super().__init__(statement, *columns)
        self._index = index

    def _for_each(self, keys: sa.FromClause, key: list[Any], select: Statement) -> Statement:
        """Asks for the first row at or after the key, in an order that only the right index can supply."""
        by_name = {column.name: (column, part) for column, part in zip(self._columns, key, strict=True)}
        columns, parts = zip(*(by_name[name] for name in self._index or by_name), strict=True)
        stored, wanted = sa.tuple_(*columns), sa.tuple_(*parts)
        first = select.add_columns((stored == wanted).label("is_wanted")).where(stored >= wanted).order_by(*columns)
        found = first.limit(sa.literal_column("1")).lateral("found")
        return sa.select(*list(found.c)[:-1]).select_from(keys.join(found, found.c.is_wanted))


class Unplanned(sa.sql.functions.FunctionElement[Any]):
    """A parameter wrapped in a subquery, so that PostgreSQL plans without its value and walks the index.

    If it knows the value and expects fewer rows than a page holds, it reads and sorts all of them for every page.
    """

    inherit_cache = True


@compiles(Unplanned)
def _compile_unplanned(element: Unplanned, compiler: SQLCompiler, **kw: Any) -> str:
    (parameter,) = element.clauses
    sql = compiler.process(parameter, **kw)
    return f"(SELECT {sql})" if compiler.dialect.name == "postgresql" else sql


class KeyScan:
    """Reads a SELECT in the order of `columns`, a page at a time. Any page costs as much as the first.

    `few_rows` says that PostgreSQL expects few rows of the statement, as when it keeps to one user. There may still
    be many, so the page's length is then hidden from the planner.
    """

    def __init__(
        self,
        statement: Statement,
        columns: Sequence[sa.ColumnElement[Any]],
        dialect: str,
        *,
        descending: bool = False,
        few_rows: bool = False,
    ) -> None:
        self._column_names = [column.name for column in columns]
        self._names = [f"after_{place}" for place in range(len(columns))]
        bounds = [sa.bindparam(name, type_=column.type) for name, column in zip(self._names, columns, strict=True)]
        beyond = operator.lt if descending else operator.gt
        if dialect in MYSQL_DIALECTS:
            # MySQL uses no index for `(a, b) > (x, y)`, so the comparison is spelled out.
            ties = [column == bound for column, bound in zip(columns, bounds, strict=True)]
            rest = plain_rest = sa.or_(
                *(sa.and_(*ties[:n], beyond(columns[n], bounds[n])) for n in range(len(columns)))
            )
        else:
            rest = beyond(sa.tuple_(*columns), sa.tuple_(Unplanned(bounds[0]), *bounds[1:]))
            plain_rest = beyond(sa.tuple_(*columns), sa.tuple_(*bounds))
        ordered = statement.order_by(*(column.desc() if descending else column for column in columns))
        limit = sa.bindparam("limit", type_=sa.BigInteger)
        first = ordered.limit(Unplanned(limit) if few_rows else limit)
        # The first page and the next ones. Citus takes no subquery there, and plans each statement afresh anyway.
        self._by_sharding = {
            False: (first, first.where(rest)),
            True: (ordered.limit(limit), ordered.limit(limit).where(plain_rest)),
        }

    def position_of(self, row: Row) -> list[Any]:
        """The `after` of the page that follows this row. The statement must select the columns under their names."""
        return [getattr(row, name) for name in self._column_names]

    def page(
        self, tx: Transaction, after: Sequence[Any] | None, limit: int, parameters: Parameters = NO_PARAMETERS
    ) -> Sequence[Row]:
        """`after` holds the columns' values in the last row of the page before, or is None for the first page."""
        bounds = dict(zip(self._names, after or (), strict=False))
        first, following = self._by_sharding[tx.is_sharded]
        return tx.rows(first if after is None else following, {**parameters, **bounds, "limit": limit})

    def all_rows(
        self, tx: Transaction, after: Sequence[Any] | None, size: int, parameters: Parameters
    ) -> Iterator[Row]:
        """With one page in memory at a time."""
        while True:
            yield from (page := self.page(tx, after, size, parameters))
            if len(page) < size:
                return
            after = self.position_of(page[-1])
