"""Repairs the index of interrupts."""

import asyncio
import functools
import time

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.operations import paging
from session_store.service import ColumnSessionService, store_of
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from session_store.storage.sessions import writing
from session_store.storage.sessions.reading import SESSION_KEY
from session_store.telemetry.tracing import traced

_SESSIONS_BETWEEN_PAUSES = 20


@traced("reindex_interrupts")
async def reindex_interrupts(
    service: ColumnSessionService, *, app_name: str | None = None, visible_rows_only: bool = False
) -> dict[str, int]:
    """Rebuilds `store_interrupts` from the events, one session at a time under its lock. No event changes.

    Args:
        service: The store.
        app_name: Only this app's sessions.
        visible_rows_only: Go on even if row-level security may hide rows from this role.

    Returns:
        How many `sessions` were read, and how many of them had a wrong index and were `repaired`.

    Raises:
        InvalidInputError: The app name is not a valid id.
        UpgradeError: An upgrade or a rollback is unfinished.
        StoreError: Row-level security may hide rows.
    """
    paging.check_ids(app_name=app_name)
    store = await store_of(service)
    await store.require_settled()
    if not visible_rows_only:
        await store.require_every_row()

    def rebuild(tx: Transaction, key: SessionKey) -> bool:
        head = writing.lock_head(tx, key)
        return head is not None and index.rebuild(tx, store.codec, key, head.version.seq)

    app, *within_app = SESSION_KEY
    select, order = sa.select(*SESSION_KEY), SESSION_KEY
    if app_name is not None:
        select, order = select.where(app == app_name), within_app
    counts = {"sessions": 0, "repaired": 0}
    async for page in store.database.pages(
        KeyScan(select, order, store.database.dialect.name), _SESSIONS_BETWEEN_PAUSES
    ):
        started = time.monotonic()
        for row in page:
            key = SessionKey(row.app_name, row.user_id, row.id)
            counts["repaired"] += await store.write(functools.partial(rebuild, key=key))
        counts["sessions"] += len(page)
        # On SQLite, live traffic needs the same lock. Leave it free for as long as these sessions held it.
        await asyncio.sleep(time.monotonic() - started)
    return counts
