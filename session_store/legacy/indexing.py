"""Makes one session's old events quick to find. Until 1.27 ADK made no index for that, and its key begins with `id`."""

import asyncio
import functools
import time

import sqlalchemy as sa

from session_store import tables
from session_store.legacy import ledger
from session_store.legacy.layouts import Layout, find_layout
from session_store.storage.database import Database, Mode
from session_store.storage.transaction import Transaction

_INDEX = "store_legacy_events_by_session"
_COLUMNS = "app_name, user_id, session_id, id"
_KEYS = tables.legacy_event_keys.name
_ROWS_AT_ONCE = 4000
_LIST_KEYS = sa.text(
    f"INSERT OR IGNORE INTO {_KEYS} SELECT {_COLUMNS} FROM events WHERE rowid > :after AND rowid <= :until"
)
_NEXT_ROWID = sa.text(f"SELECT max(r) FROM (SELECT rowid r FROM events WHERE rowid > :after LIMIT {_ROWS_AT_ONCE})")
_SAME_KEY = " AND ".join(f"{_KEYS}.{name} = {{0}}.{name}" for name in _COLUMNS.split(", "))
_TRIGGERS = {
    "store_keys_insert": f"""AFTER INSERT ON events BEGIN
        INSERT OR IGNORE INTO {_KEYS} VALUES (NEW.app_name, NEW.user_id, NEW.session_id, NEW.id); END""",
    "store_keys_delete": f"AFTER DELETE ON events BEGIN DELETE FROM {_KEYS} WHERE {_SAME_KEY.format('OLD')}; END",
}
UNLISTED_EVENTS = sa.text(
    f"SELECT {_COLUMNS} FROM events WHERE NOT EXISTS (SELECT 1 FROM {_KEYS} WHERE {_SAME_KEY.format('events')}) LIMIT 1"
)
_INVALID = sa.text("SELECT 1 FROM pg_index WHERE NOT indisvalid AND indexrelid = to_regclass(:name)")


async def _ddl(database: Database, statement: str, mode: Mode) -> None:
    await database.connected(lambda connection: connection.exec_driver_sql(statement), mode)


async def ensure(database: Database, layout: Layout, record: ledger.Record) -> ledger.Record:
    """Never holds up the old application's writers."""
    if layout.dialect == "sqlite":
        return record if layout.indexed or record.keys_listed else await _list_keys(database, record)
    # A build that was cut off leaves an index that no query uses.
    if layout.dialect == "postgresql" and await database.query(_INVALID, {"name": database.prefix + _INDEX}):
        await remove(database, layout)
        layout = await find_layout(database) or layout
    if not layout.indexed:
        how = "CONCURRENTLY" if layout.dialect == "postgresql" else ""
        await _ddl(database, f"CREATE INDEX {how} {_INDEX} ON {database.prefix}events ({_COLUMNS})", Mode.AUTOCOMMIT)
    return record


async def _list_keys(database: Database, record: ledger.Record) -> ledger.Record:
    for name, body in _TRIGGERS.items():
        await _ddl(database, f"CREATE TRIGGER IF NOT EXISTS {name} {body}", Mode.YIELDING)

    def list_some(tx: Transaction, after: int) -> int | None:
        until: int | None = tx.rows(_NEXT_ROWID, {"after": after})[0][0]
        tx.execute(_LIST_KEYS, {"after": after, "until": until})
        return until

    after: int | None = -(2**63)
    while after is not None:
        started = time.monotonic()
        after = await database.run(functools.partial(list_some, after=after), Mode.YIELDING)
        # A waiting writer polls, and gets in only if the lock is free when it looks.
        await asyncio.sleep(min(time.monotonic() - started, 0.2))
    return await ledger.save_record(database, record._replace(keys_listed=1))


async def stop_listing_keys(database: Database, record: ledger.Record) -> ledger.Record:
    """Afterwards the old application depends on none of our tables."""
    if database.dialect.name == "sqlite":
        record = await ledger.save_record(database, record._replace(keys_listed=0))
        for statement in (*(f"DROP TRIGGER IF EXISTS {name}" for name in _TRIGGERS), f"DELETE FROM {_KEYS}"):
            await _ddl(database, statement, Mode.YIELDING)
    return record


async def remove(database: Database, layout: Layout) -> None:
    if layout.dialect == "postgresql":
        await _ddl(database, f"DROP INDEX CONCURRENTLY IF EXISTS {database.prefix}{_INDEX}", Mode.AUTOCOMMIT)
