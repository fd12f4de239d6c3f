"""Measures a store's size and backlog. The database adds the sizes up, so no value is fetched or decrypted."""

import functools
import operator
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa

from session_store.database.sizes import table_bytes, value_bytes
from session_store.database.transaction import Statement, Transaction
from session_store.errors import InvalidInputError
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.backlog import Backlog, read_backlog
from session_store.storage.owners import SessionKey
from session_store.storage.schema import revisions
from session_store.telemetry.tracing import traced

MAX_LARGEST = 10_000
_SIZES = ("events", "bytes", "attachment_bytes")
_OF_AN_APP = ("sessions", *_SIZES, "open_interrupts", "abandoned_runs")
_ZERO: sa.ColumnElement[int] = sa.literal_column("0")
_SESSIONS_BY_APP = sa.select(tables.sessions.c.app_name, sa.func.count().label("sessions")).group_by(
    tables.sessions.c.app_name
)


@traced("stats")
async def stats(service: ColumnSessionService, *, largest: int = 10, visible_rows_only: bool = False) -> dict[str, Any]:
    """Measures the store. It needs no encryption key and only the right to read, and it reads every row.

    Args:
        service: The store.
        largest: How many of the largest sessions to list, at most 10,000. With 0 the rows are read once, not twice.
        visible_rows_only: Go on even if row-level security may hide rows from this role.

    Returns:
        Plain data. `tables` has the bytes on disk by name, `apps` and `largest_sessions` are lists with the largest
        first, `interrupts` has `open` and `oldest_age` in seconds by kind, and `abandoned_runs` is a number.

    Raises:
        InvalidInputError: `largest` is out of range.
        StoreError: Row-level security may hide rows.
    """
    if type(largest) is not int or not 0 <= largest <= MAX_LARGEST:
        raise InvalidInputError(f"largest must be a whole number from 0 to {MAX_LARGEST:,}.")
    store = await store_of(service)
    if not visible_rows_only:
        await store.require_every_row()

    def read(tx: Transaction) -> dict[str, Any]:
        of_sessions = [tables.events, tables.session_states, tables.attachments, tables.journal]
        on_disk = table_bytes(tx, store.database.schema, revisions.TABLE_NAMES)
        backlog = read_backlog(tx)
        return {
            "tables": dict(Counter(on_disk).most_common()),
            "apps": _apps(tx, [*of_sessions, tables.user_states, tables.app_states], backlog),
            "largest_sessions": _largest_sessions(tx, of_sessions, largest) if largest else [],
            "interrupts": {kind: waiting._asdict() for kind, waiting in backlog.by_kind().items()},
            "abandoned_runs": backlog.abandoned_runs.total(),
        }

    return await store.browse(read)


def _sizes_by(dialect: str, table: sa.Table, *owner: str) -> Statement:
    """Adds up the text and binary columns of each owner's rows, leaving out the primary key."""
    values = [c for c in table.c if not c.primary_key and isinstance(c.type, sa.String | sa.LargeBinary)]
    size = sa.func.sum(functools.reduce(operator.add, (value_bytes(dialect, column) for column in values)))
    key = [table.c[name] for name in owner]
    return sa.select(
        *key,
        (sa.func.count() if table is tables.events else _ZERO).label("events"),
        size.label("bytes"),
        (size if table is tables.attachments else _ZERO).label("attachment_bytes"),
    ).group_by(*key)


def _apps(tx: Transaction, with_values: list[sa.Table], backlog: Backlog) -> list[dict[str, Any]]:
    apps: dict[str, Counter[str]] = defaultdict(Counter)
    for row in tx.rows(_SESSIONS_BY_APP):
        apps[row.app_name]["sessions"] = int(row.sessions)
    for table in with_values:
        for row in tx.rows(_sizes_by(tx.dialect.name, table, "app_name")):
            apps[row.app_name].update({name: int(getattr(row, name)) for name in _SIZES})
    for row in backlog.open_interrupts:
        apps[row.app_name]["open_interrupts"] += int(row.total)
    for app_name, runs in backlog.abandoned_runs.items():
        apps[app_name]["abandoned_runs"] = runs
    in_order = sorted(apps, key=lambda app_name: (-apps[app_name]["bytes"], app_name))
    return [{"app_name": app_name} | {name: apps[app_name][name] for name in _OF_AN_APP} for app_name in in_order]


def _largest_sessions(tx: Transaction, with_values: list[sa.Table], limit: int) -> list[dict[str, Any]]:
    """Groups by session and uses no join, so that on Citus each shard can find its own largest sessions."""
    parts = sa.union_all(*(_sizes_by(tx.dialect.name, t, *SessionKey._fields) for t in with_values)).subquery()
    key = [parts.c[name] for name in SessionKey._fields]
    sums = {name: sa.func.sum(parts.c[name]).label(name) for name in _SIZES}
    select = sa.select(*key, *sums.values()).group_by(*key).order_by(sums["bytes"].desc(), *key)
    rows = tx.rows(select.limit(sa.literal_column(str(limit))))
    return [SessionKey.of(row)._asdict() | {name: int(getattr(row, name)) for name in _SIZES} for row in rows]
