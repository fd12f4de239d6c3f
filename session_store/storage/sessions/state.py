"""The tables of session, user and app state: one row for each key."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from session_store.database.lookups import ForKeys
from session_store.database.transaction import MYSQL_DIALECTS, Row, Statement, Transaction
from session_store.events.codec import Codec
from session_store.events.encryption import EncryptionKey
from session_store.events.state import Scope, StateChanges, StateEntry
from session_store.storage import key_list, tables
from session_store.storage.owners import Owner, matching

_KEYS_PER_EVENT = 2**24


class StateTable:
    """The statements on one scope's table."""

    def __init__(self, scope: Scope, table: sa.Table) -> None:
        self.prefix = scope.prefix
        self.table = table
        self.owner_columns = [column for column in table.primary_key if column is not table.c.name_hash]
        self.owner_names = [column.name for column in self.owner_columns]
        self.owned = matching(*self.owner_columns)
        self.entries = sa.select(table.c.name, table.c.exact_name, table.c.value)
        self.in_order = (table.c.ordinal, table.c.name_hash)
        self.select = self.entries.where(self.owned).order_by(*self.in_order)
        self.delete_entry = table.delete().where(self.owned, table.c.name_hash == sa.bindparam("item"))
        self.for_owners = ForKeys(
            self.entries.add_columns(*self.owner_columns).order_by(*self.in_order), *self.owner_columns
        )

    def owner_of(self, key: Sequence[str]) -> Owner:
        """The part of a session's key that owns this scope."""
        return tuple(key[: len(self.owner_names)])

    def by_owner(self, rows: Iterable[Row]) -> dict[Owner, list[Row]]:
        """Groups rows that have the owner's columns. An owner without rows gives an empty list."""
        grouped: dict[Owner, list[Row]] = defaultdict(list)
        for row in rows:
            grouped[tuple([getattr(row, name) for name in self.owner_names])].append(row)
        return grouped

    def rows(
        self, key: Sequence[str], entries: Iterable[StateEntry], first_ordinal: int, update_time: float | None
    ) -> list[dict[str, Any]]:
        """Rows for `store`. They are sorted, so that two writers lock the same keys in the same order."""
        owner = dict(zip(self.owner_names, key, strict=False))
        return [
            {
                **owner,
                "name_hash": entry.name_hash,
                "name": entry.name,
                "exact_name": entry.exact_name,
                "value": entry.value,
                "ordinal": first_ordinal + entry.place,
                "update_time": update_time,
            }
            for entry in sorted(entries)
        ]

    def store(self, tx: Transaction, codec: Codec, rows: list[dict[str, Any]]) -> None:
        tx.upsert(self.table, self.as_stored(tx, codec, rows), ("value", "update_time"))

    def as_stored(self, tx: Transaction, codec: Codec, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        key = key_list.key_to_write_with(tx, codec.keyring) if rows else None
        size = sum(len(row["value"]) for row in rows) if key else 0
        return tx.aside(size, lambda: self.encrypted(codec, key, rows))

    def encrypted(self, codec: Codec, key: EncryptionKey | None, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Encrypts the rows' values in place, and returns the rows. All state is written through this."""
        for row in rows if key else ():
            owner = [row[name] for name in self.owner_names]
            row["value"] = codec.encrypt_value(key, owner, row["name"], row["exact_name"], row["value"])
        return rows


# In the order of `Scope`.
STATE_TABLES = {
    Scope.SESSION: StateTable(Scope.SESSION, tables.session_states),
    Scope.APP: StateTable(Scope.APP, tables.app_states),
    Scope.USER: StateTable(Scope.USER, tables.user_states),
}


class Delta(NamedTuple):
    """State changes, with the number and the time of the event that makes them."""

    seq: int
    timestamp: float
    changes: StateChanges


def first_ordinal(scope: Scope, seq: int) -> int:
    """Keys come back in the order of their first write: by event for a session, and by the clock for shared state."""
    return seq * _KEYS_PER_EVENT if scope is Scope.SESSION else time.time_ns()


def changed_rows(key: Sequence[str], deltas: Sequence[Delta]) -> dict[Scope, list[dict[str, Any]]]:
    """Each key once, with its last value and its first ordinal. Only the scopes that change, in their order."""
    by_scope = {}
    for scope, table in STATE_TABLES.items():
        latest: dict[str, dict[str, Any]] = {}
        for seq, timestamp, changes in deltas:
            if scope in changes:
                when = timestamp if scope is Scope.SESSION else time.time()
                for row in table.rows(key, changes[scope], first_ordinal(scope, seq), when):
                    row["ordinal"] = latest.get(row["name_hash"], row)["ordinal"]
                    latest[row["name_hash"]] = row
        if latest:
            by_scope[scope] = [latest[name_hash] for name_hash in sorted(latest)]
    return by_scope


def write_state(tx: Transaction, codec: Codec, key: Sequence[str], deltas: Sequence[Delta]) -> None:
    for scope, rows in changed_rows(key, deltas).items():
        state = STATE_TABLES[scope]
        if scope is Scope.SESSION:
            state.store(tx, codec, rows)
        else:
            tx.execute_many(_upsert_as_later(tx.dialect.name, state.table), state.as_stored(tx, codec, rows))


def later_time(stored: sa.ColumnElement[Any], new: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """The `update_time` of a shared key that is overwritten. An import goes by it to tell the newer value.

    It is the time of the write, and rises with each one even if the writers' clocks disagree.
    """
    return sa.case((stored >= new, stored * sa.literal_column("1.000000000000001")), else_=new)


@functools.cache
def _upsert_as_later(dialect: str, table: sa.Table) -> Statement:
    def values(new: Any) -> dict[str, Any]:
        return {"value": new["value"], "update_time": later_time(table.c.update_time, new["update_time"])}

    if dialect in MYSQL_DIALECTS:
        for_mysql = mysql.insert(table)
        return for_mysql.on_duplicate_key_update(values(for_mysql.inserted))
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values(insert.excluded))
