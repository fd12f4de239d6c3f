"""A session's rows outside `store_sessions`. They are found by its key, whether or not the session still exists.

They outlive it when its row is deleted with SQL, as by a cascade from a team's own table of users.
"""

import functools
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, ForUniqueKeys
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
def _lookup(table: sa.Table, kind: type[ForKeys]) -> ForKeys:
    return kind(keys_in(table), *key_columns(table))


def delete(tx: Transaction, key: SessionKey, among: Tables = tables.OF_A_SESSION) -> None:
    for statement in _deletes(among, tx.dialect.name == "postgresql"):
        tx.execute(statement, key.where)


@functools.cache
def _steps(table: sa.Table, size: int, is_first: bool) -> tuple[Statement, Statement]:
    """A SELECT of where a step ends, by the column that follows the session's key, and the DELETE up to there."""
    column = list(table.primary_key)[len(SessionKey._fields)]
    rest = [matching(*key_columns(table)), *([] if is_first else [column > sa.bindparam("after", type_=column.type)])]
    end = sa.select(column).where(*rest).order_by(column).limit(sa.literal_column("1"))
    up_to_the_end = column <= sa.bindparam("item", type_=column.type)
    return end.offset(sa.literal_column(str(size - 1))), table.delete().where(*rest, up_to_the_end)


def delete_in_steps(tx: Transaction, key: SessionKey, table: sa.Table, size: int) -> None:
    """About `size` rows in each statement. Fewer than that are left."""
    after = None
    while True:
        find_end, delete_step = _steps(table, size, after is None)
        if (end := tx.first(find_end, key.where | {"after": after})) is None:
            return
        tx.execute(delete_step, key.where | {"after": after, "item": end[0]})
        after = end[0]


def tables_with_rows(tx: Transaction, keys: Sequence[SessionKey], among: Iterable[sa.Table]) -> list[str]:
    return [table.name for table in among if _lookup(table, ForKeys).rows(tx, keys)]


def delete_leftovers(tx: Transaction, new: Sequence[SessionKey], among: Tables = tables.OF_A_SESSION) -> None:
    """For sessions whose rows in `store_sessions` this transaction has just inserted, so that they inherit nothing.

    There is rarely anything to delete, so it looks first wherever that takes fewer round trips.
    """
    if len(new) > 1:
        new = sorted({SessionKey.of(row) for table in among for row in _lookup(table, ForUniqueKeys).rows(tx, new)})
    elif new and tx.dialect.name in MYSQL_DIALECTS and not tx.rows(_any_row(among), new[0].where)[0].found:
        return
    for key in new:
        delete(tx, key, among)
