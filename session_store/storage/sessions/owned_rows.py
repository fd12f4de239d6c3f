"""A session's rows outside `store_sessions`. They are found by its key, whether or not the session still exists.

They outlive it when its row is deleted with SQL, as by a cascade from a team's own table of users.
"""

import functools
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, ForUniqueKeys, Unplanned
from session_store.database.transaction import MYSQL_DIALECTS, Statement, Transaction
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching

Tables = tuple[sa.Table, ...]


def key_columns(table: sa.Table) -> list[sa.Column[str]]:
    """The app, the user and the session, as far as the table has them."""
    session = "id" if table is tables.sessions else "session_id"
    return [table.c[name] for name in ("app_name", "user_id", session) if name in table.c]


def keys_in(table: sa.Table) -> Statement:
    return sa.select(*key_columns(table)).distinct()


@functools.cache
def _deletes(among: Tables, in_one_statement: bool) -> list[Statement]:
    first, *others = [table.delete().where(matching(*key_columns(table))) for table in among]
    return [first.add_cte(*(other.cte() for other in others))] if in_one_statement else [first, *others]


@functools.cache
def _any_row(among: Tables) -> Statement:
    found = (sa.exists().where(matching(*key_columns(table))) for table in among)
    return sa.select(sa.or_(*found).label("found"))


@functools.cache
def _lookup(table: sa.Table, by_first_row: bool = False) -> ForKeys:
    """`by_first_row` is for PostgreSQL alone. With DISTINCT it would sort all later rows to find that one."""
    columns = key_columns(table)
    return ForUniqueKeys(sa.select(*columns), *columns) if by_first_row else ForKeys(keys_in(table), *columns)


def delete(tx: Transaction, key: SessionKey, among: Tables = tables.OF_A_SESSION) -> None:
    for statement in _deletes(among, tx.dialect.name == "postgresql"):
        tx.execute(statement, key.where)


@functools.cache
def _step(table: sa.Table, size: int, is_first: bool, by_address: bool) -> tuple[Statement, Statement]:
    """A SELECT of the next rows, by the column that follows the session's key, and a DELETE up to a value of that."""
    column = list(table.primary_key)[len(SessionKey._fields)]
    rest = [matching(*key_columns(table)), *([] if is_first else [column > sa.bindparam("after", type_=column.type)])]
    limit: Statement = sa.literal_column(str(size))
    following = sa.select(column).where(*rest).order_by(column).limit(Unplanned(limit) if by_address else limit)
    doomed = [*rest, column <= sa.bindparam("item", type_=column.type)]
    if by_address:  # PostgreSQL may take the wrong index for a range, and read the whole session in each step.
        address: Statement = sa.literal_column("ctid")
        found = following.with_only_columns(address).select_from(table).correlate(None)
        doomed = [address == sa.any_(sa.func.array(found.scalar_subquery()))]
    return following, table.delete().where(*doomed)


def delete_in_steps(tx: Transaction, key: SessionKey, table: sa.Table, size: int) -> bool:
    """About `size` rows in each statement, none of which reads more. Returns whether they are all gone."""
    after, by_address = None, table is tables.events and tx.is_unsharded_postgresql
    while True:
        following, delete_them = _step(table, size, after is None, by_address)
        parameters = key.where | {"after": after}
        if not (values := [value for (value,) in tx.rows(following, parameters)]):
            return True
        tx.execute(delete_them, parameters | {"item": (after := values[-1])})
        if (left := tx.first(following, parameters)) and left[0] in values:
            return False


def tables_with_rows(tx: Transaction, keys: Sequence[SessionKey], among: Iterable[sa.Table]) -> list[str]:
    return [table.name for table in among if _lookup(table).rows(tx, keys)]


def delete_leftovers(tx: Transaction, new: Sequence[SessionKey], among: Tables = tables.OF_A_SESSION) -> None:
    """For sessions whose rows in `store_sessions` this transaction has just inserted, so that they inherit nothing.

    There is rarely anything to delete, so it looks first wherever that takes fewer round trips.
    """
    if len(new) > 1:
        by_first_row = tx.is_unsharded_postgresql
        new = sorted({SessionKey.of(row) for table in among for row in _lookup(table, by_first_row).rows(tx, new)})
    elif new and tx.dialect.name in MYSQL_DIALECTS and not tx.rows(_any_row(among), new[0].where)[0].found:
        return
    for key in new:
        delete(tx, key, among)
