"""Makes one session's old events quick to find.

ADK up to 1.27 made no index for that, and the primary key of its `events` begins with the event's id.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from session_store.database.base import Database
from session_store.legacy.adk_tables.layouts import Layout
from session_store.legacy.sync.ledger import UpgradeRecord, save_record

_LOOK_EVERY_SECONDS = 2


async def ensure(database: Database, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
    """Builds the index, or on SQLite the table of event keys, without blocking the old application's writes."""
    dialect = layout.dialect
    async with _naming_blockers(database):
        await dialect.drop_unfinished_indexes(database)
        if layout.indexed or record.keys_listed:
            return record
        await dialect.index_events(database)
    if dialect.lists_event_keys:
        return await save_record(database, record._replace(keys_listed=1), was=record.phase)
    return record


@contextlib.asynccontextmanager
async def _naming_blockers(database: Database) -> AsyncIterator[None]:
    """CREATE INDEX CONCURRENTLY silently waits for every older transaction. This tells the operator which."""

    async def watch() -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_SECONDS)
            if holders := await database.holding_up_ddl():
                database.on_blocked(holders)

    watching = asyncio.ensure_future(watch())
    try:
        yield
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)


async def stop_listing_keys(database: Database, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
    """Drops the triggers that fill SQLite's table of event keys, so that 1.x no longer depends on a table of ours."""
    if layout.dialect.lists_event_keys:
        record = await save_record(database, record._replace(keys_listed=0), was=record.phase)
        await layout.dialect.stop_listing_keys(database)
    return record
