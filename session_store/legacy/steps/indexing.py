"""Makes one session's old events quick to find.

ADK up to 1.27 made no index for that, and the primary key of its `events` begins with the event's id.
"""

from session_store.database.base import Database
from session_store.legacy.adk_tables.layouts import Layout, find_layout
from session_store.legacy.sync.ledger import UpgradeRecord, save_record


async def ensure(database: Database, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
    """Never holds up the old application's writers."""
    dialect = layout.dialect
    if await dialect.drop_unfinished_index(database):
        layout = await find_layout(database) or layout
    if layout.indexed or record.keys_listed:
        return record
    await dialect.index_events(database)
    return await save_record(database, record._replace(keys_listed=1)) if dialect.lists_event_keys else record


async def stop_listing_keys(database: Database, layout: Layout, record: UpgradeRecord) -> UpgradeRecord:
    """Afterwards no trigger on ADK's tables refers to a table of ours."""
    if layout.dialect.lists_event_keys:
        record = await save_record(database, record._replace(keys_listed=0))
        await layout.dialect.stop_listing_keys(database)
    return record
