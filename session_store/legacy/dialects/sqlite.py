"""ADK's tables on SQLite.

Building an index would hold the only write lock until it is done. So the events' keys are copied to a table of
ours in small batches, and two triggers keep that table current.
"""

import asyncio
import datetime
import functools
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import KeyScan
from session_store.database.transaction import Row, Transaction
from session_store.legacy.dialects.base import FENCE_MESSAGE, INDEX_COLUMNS, ColumnType, Dialect, run_ddl
from session_store.storage import tables

_TRIGGERS = sa.text("SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :name")
_WRITES_SEEN = sa.text("SELECT data_version, total_changes() FROM pragma_data_version")
_KEYS = tables.legacy_event_keys.name
_KEY_NAMES = INDEX_COLUMNS.split(", ")
_ROWS_AT_ONCE = 4000
_LONGEST_REST_SECONDS = 0.2


def _same_key_as(row: str) -> str:
    return " AND ".join(f"{_KEYS}.{name} = {row}.{name}" for name in _KEY_NAMES)


_END_OF_BATCH = sa.text(
    f"SELECT max(r) AS last_rowid FROM (SELECT rowid r FROM events WHERE rowid > :after LIMIT {_ROWS_AT_ONCE})"
).columns(sa.column("last_rowid"))
_LIST_KEYS = sa.text(
    f"INSERT OR IGNORE INTO {_KEYS} SELECT {INDEX_COLUMNS} FROM events WHERE rowid > :after AND rowid <= :until"
)
_KEY_TRIGGERS = {
    "store_keys_insert": f"""AFTER INSERT ON events BEGIN
        INSERT OR IGNORE INTO {_KEYS} VALUES (NEW.app_name, NEW.user_id, NEW.session_id, NEW.id); END""",
    "store_keys_delete": f"AFTER DELETE ON events BEGIN DELETE FROM {_KEYS} WHERE {_same_key_as('OLD')}; END",
}
_CREATE_KEY_TRIGGERS = [f"CREATE TRIGGER IF NOT EXISTS {name} {body}" for name, body in _KEY_TRIGGERS.items()]
_UNLISTED_EVENT = sa.text(
    f"SELECT {INDEX_COLUMNS} FROM events "
    f"WHERE NOT EXISTS (SELECT 1 FROM {_KEYS} WHERE {_same_key_as('events')}) LIMIT 1"
).columns(*map(sa.column, _KEY_NAMES))


def _list_batch(tx: Transaction, after: int) -> int | None:
    """Returns the last rowid that it listed, or None at the end of the table."""
    [batch] = tx.rows(_END_OF_BATCH, {"after": after})
    until: int | None = batch.last_rowid
    tx.execute(_LIST_KEYS, {"after": after, "until": until})
    return until


class Sqlite(Dialect):
    name = "sqlite"
    batches_at_once = 1
    # More would hold the only write lock nearly all the time, and starve the old application.
    most_jobs_by_default = 2
    lists_event_keys = True
    # Here a fingerprint is a whole row, which may be large.
    fingerprints_at_once = 200
    stored_order_is_exact = True
    stores_invalid_text = True
    open_fence = tables.upgrade.update().values(through_fence=sa.literal_column("1"))
    close_fence = tables.upgrade.update().values(through_fence=sa.literal_column("0"))
    identity = sa.text("SELECT file FROM pragma_database_list WHERE name = 'main' AND file <> ''")

    def has_uncommitted_writes(self, connection: sa.Connection) -> bool:
        driver: Any = connection.connection.driver_connection
        return bool(driver.in_transaction and connection.scalar(sa.text("SELECT total_changes()")))

    def _fence_trigger_body(self) -> str:
        return f"""WHEN NOT EXISTS (SELECT 1 FROM store_upgrade WHERE through_fence)
            BEGIN SELECT RAISE(ABORT, '{FENCE_MESSAGE}'); END"""

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        return set(connection.scalars(_TRIGGERS, {"name": table}))

    def indexing(self, connection: sa.Connection, prefix: str) -> list[str]:
        return _CREATE_KEY_TRIGGERS

    async def index_events(self, database: Database) -> None:
        for statement in _CREATE_KEY_TRIGGERS:
            await run_ddl(database, statement, Mode.YIELDING)
        after: int | None = -(2**63)
        while after is not None:
            started = time.monotonic()
            after = await database.run(functools.partial(_list_batch, after=after), Mode.YIELDING)
            # Leave the lock free for a while: a waiting writer polls for it, and would miss a short gap.
            await asyncio.sleep(min(time.monotonic() - started, _LONGEST_REST_SECONDS))

    async def stop_listing_keys(self, database: Database) -> None:
        for statement in (*(f"DROP TRIGGER IF EXISTS {name}" for name in _KEY_TRIGGERS), f"DELETE FROM {_KEYS}"):
            await run_ddl(database, statement, Mode.YIELDING)

    async def unlisted_events(self, database: Database) -> Sequence[Row]:
        return await database.query(_UNLISTED_EVENT)

    def stored_order_columns(self) -> list[sa.ColumnElement[Any]]:
        return [sa.literal_column("events.rowid").label("place")]

    def stored_order(self, row: Row) -> Any:
        return row.place

    def fingerprints(self, source: Any, table: sa.Table, owner: list[sa.Label[Any]]) -> KeyScan:
        """SQLite has neither row versions nor a hash function, so this returns whole rows for Python to hash."""
        place: sa.Label[Any] = sa.literal_column(f"{table.name}.rowid").label("place")
        values = [self.unparsed(column).label(f"value_{number}") for number, column in enumerate(table.c)]
        return KeyScan(sa.select(*owner, place, *values).select_from(source), [place], self.name)

    def write_mark(self, connection: sa.Connection) -> object:
        """`data_version` changes when another connection commits, and `total_changes` when this one writes."""
        return connection.connection.driver_connection, tuple(connection.execute(_WRITES_SEEN).one())

    def unparsed(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        return sa.cast(column, sa.LargeBinary)

    def declared_length(self, column: ColumnType) -> int | None:
        return None

    def time_value(self, moment: datetime.datetime, column: ColumnType) -> Any:
        return moment.replace(tzinfo=None).isoformat(" ", "microseconds")
