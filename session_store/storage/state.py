"""Session, user and app state: one row for each key."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from session_store import tables
from session_store.jsontext import loads
from session_store.storage.keys import ForKeys
from session_store.storage.records import StateChanges, StateEntry, exact_name
from session_store.storage.transaction import Row, Transaction, matching

_KEYS_PER_EVENT = 2**24


class Scope:
    def __init__(self, prefix: str, table: sa.Table) -> None:
        self.prefix = prefix
        self.table = table
        self.owner = [column.name for column in table.primary_key][:-1]
        self.owner_columns = [table.c[name] for name in self.owner]
        self.owned = matching(*self.owner_columns)
        self.entries = sa.select(table.c.name, table.c.exact_name, table.c.value)
        self.in_order = (table.c.ordinal, table.c.name_hash)
        self.select = self.entries.where(self.owned).order_by(*self.in_order)
        self.delete_entry = table.delete().where(self.owned, table.c.name_hash == sa.bindparam("item"))
        self.for_owners = ForKeys(
            self.entries.add_columns(*self.owner_columns).order_by(*self.in_order), *self.owner_columns
        )

    def parse(self, entries: Iterable[Row]) -> dict[str, Any]:
        """From rows that begin with name, exact name and value."""
        return {self.prefix + exact_name(row[0], row[1]): loads(row[2]) for row in entries}

    def rows(
        self, key: Sequence[str], entries: Iterable[StateEntry], first: int, update_time: float | None
    ) -> list[dict[str, Any]]:
        """Sorted, so that two writers lock the same keys in the same order."""
        owner = dict(zip(self.owner, key, strict=False))
        return [
            {
                **owner,
                "name_hash": entry.name_hash,
                "name": entry.name,
                "exact_name": entry.exact_name,
                "value": entry.value,
                "ordinal": first + entry.place,
                "update_time": update_time,
            }
            for entry in sorted(entries)
        ]

    def store(self, tx: Transaction, rows: list[dict[str, Any]]) -> None:
        tx.upsert(self.table, rows, ("value", "update_time"))


# In the order of a merged state's keys, which is also the order of locks.
SCOPES = {
    "session": Scope("", tables.session_states),
    "app": Scope("app:", tables.app_states),
    "user": Scope("user:", tables.user_states),
}


def first_ordinal(scope: str, seq: int) -> int:
    """Keys come back in the order of their first write. Shared state has no sequence to go by."""
    return seq * _KEYS_PER_EVENT if scope == "session" else time.time_ns()


def write_state(tx: Transaction, key: Sequence[str], changes: Sequence[tuple[int, float, StateChanges]]) -> None:
    """Applies deltas, each with its event's sequence number and time."""
    for name, scope in SCOPES.items():
        latest: dict[str, dict[str, Any]] = {}
        for seq, timestamp, delta in changes:
            if name in delta:
                for row in scope.rows(key, delta[name], first_ordinal(name, seq), timestamp):
                    row["ordinal"] = latest.get(row["name_hash"], row)["ordinal"]
                    latest[row["name_hash"]] = row
        scope.store(tx, [latest[name_hash] for name_hash in sorted(latest)])
