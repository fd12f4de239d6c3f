"""Keeps a lease alive from the background thread, so that a node which blocks its event loop does not lose it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from session_store.database.base import Database
from session_store.database.tasks.background import background
from session_store.database.tasks.locks import Locks
from session_store.database.transaction import Row
from session_store.errors import DatabaseError
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Lease

logger = logging.getLogger("session_store")
# Renewals have connections of their own, because the caller's event loop may be blocked.
CONNECTIONS_FOR_RENEWALS = 2
_lanes = Locks()


async def _renew(database: Database, lease: Lease) -> Row | None:
    async with _lanes.held((id(database), lease.holder % CONNECTIONS_FOR_RENEWALS)):
        return await run_rows.renew(database, lease)


def renewed(
    database: Database, lease: Lease, every_seconds: float, on_renewal: Callable[[Row | None], Awaitable[None]]
) -> contextlib.AbstractContextManager[None]:
    """`on_renewal` runs on the background thread, and gets the run's row, or None if the lease is lost."""
    loop = asyncio.get_running_loop()

    async def keep_renewing() -> None:
        while True:
            try:
                if loop.is_running():  # Otherwise its owner has dropped the loop, and with it the run.
                    row = await asyncio.shield(_renew(database, lease))
                    await asyncio.shield(on_renewal(row))
                    if row is None:
                        return
            except DatabaseError as error:
                logger.warning("The lease on the %s was not renewed: %s", lease.key, error)
            await asyncio.sleep(every_seconds)

    return background.started_after(every_seconds, keep_renewing)
