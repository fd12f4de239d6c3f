"""Reading by many keys, and in the order of a key, at a cost that does not depend on the rest of the table."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from session_store.storage.transaction import NO_PARAMETERS, Parameters, Row, Statement, Transaction


class ForKeys:
    """A statement for many keys at once."""

    # Few, so that each is compiled and planned once.
    _SIZES = (1, 8, 64)

    def __init__(self, statement: Statement, *columns: sa.ColumnElement[Any], indexed: bool = True) -> None:
        self._statement = statement
        self._indexed = indexed
        self._columns = columns
        self._sized = functools.cache(self._build)

    def rows(self, tx: Transaction, keys: Sequence[Sequence[Any]]) -> list[Row]:
        """The statement's order holds among the rows of one key."""
        if keys and self._indexed and tx.dialect.name == "postgresql":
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
        """Given a list, PostgreSQL reads all of a user or a session that its statistics take for small, and filters."""
        names = [f"key_{place}" for place in range(len(self._columns))]
        arrays = [sa.cast(sa.bindparam(name), sa.ARRAY(sa.Text)) for name in names]
        keys = sa.func.unnest(*arrays).table_valued(*names).render_derived("wanted")
        key = [
            sa.cast(part, sa.BigInteger) if isinstance(column.type, sa.Integer) else part
            for column, part in zip(self._columns, keys.c, strict=True)
        ]
        columns = [column.label(f"column_{place}") for place, column in enumerate(self._statement.selected_columns)]
        return self._for_each(keys, key, self._statement.with_only_columns(*columns).correlate(keys))

    def _for_each(self, keys: sa.FromClause, key: list[Any], select: Statement) -> Statement:
        # An offset keeps the planner from merging this into a join of its own choice.
        found = select.where(*map(operator.eq, self._columns, key)).offset(sa.literal_column("0")).lateral("found")
        return sa.select(found).select_from(keys.join(found, sa.true()))


class ForUniqueKeys(ForKeys):
    """For a table with a second index that begins like the key's, which PostgreSQL may take for as good."""

    def __init__(
        self, statement: Statement, *columns: sa.ColumnElement[Any], index: Sequence[str] | None = None
    ) -> None:
        """`index` names the columns in the order of their index, if that differs."""
        super().__init__(statement, *columns)
        self._index = index

    def _for_each(self, keys: sa.FromClause, key: list[Any], select: Statement) -> Statement:
        """The first row from the key on, in an order that only the right index has."""
        by_name = {column.name: (column, part) for column, part in zip(self._columns, key, strict=True)}
        columns, parts = zip(*(by_name[name] for name in self._index or by_name), strict=True)
        stored, wanted = sa.tuple_(*columns), sa.tuple_(*parts)
        first = select.add_columns((stored == wanted).label("is_wanted")).where(stored >= wanted).order_by(*columns)
        found = first.limit(sa.literal_column("1")).lateral("found")
        return sa.select(*list(found.c)[:-1]).select_from(keys.join(found, found.c.is_wanted))


class Unplanned(sa.sql.functions.FunctionElement[Any]):
    """A parameter that PostgreSQL plans without.

    It reads and sorts all the rest for each page, if the page is longer than it expects the rest to be. It expects
    a third of a table beyond an unknown bound, and takes an unknown limit for a tenth of the rest.
    """

    inherit_cache = True


@compiles(Unplanned)
def _compile_unplanned(element: Unplanned, compiler: SQLCompiler, **kw: Any) -> str:
    (parameter,) = element.clauses
    sql = compiler.process(parameter, **kw)
    return f"(SELECT {sql})" if compiler.dialect.name == "postgresql" else sql


def _keeps_to_one_user(statement: Statement) -> bool:
    """A planner expects few rows of such a statement."""
    return any(
        isinstance(part, sa.BinaryExpression) and part.operator is operator.eq and part.left.key == "user_id"
        for part in sa.sql.visitors.iterate(statement.whereclause)
    )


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
            rest = beyond(sa.tuple_(*columns), sa.tuple_(Unplanned(bounds[0]), *bounds[1:]))
        ordered = statement.order_by(*(column.desc() if descending else column for column in columns))
        limit = sa.bindparam("limit", type_=sa.BigInteger)
        self._first = ordered.limit(Unplanned(limit) if _keeps_to_one_user(statement) else limit)
        self._next = self._first.where(rest)

    def page(
        self, tx: Transaction, after: Sequence[Any] | None, limit: int, parameters: Parameters = NO_PARAMETERS
    ) -> Sequence[Row]:
        """`after` begins with the columns' values in the last row of the page before."""
        bounds = dict(zip(self._names, after or (), strict=False))
        return tx.rows(self._first if after is None else self._next, {**parameters, **bounds, "limit": limit})
