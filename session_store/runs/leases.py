"""Keeps a lease alive from the background thread, so that a node which blocks its event loop does not lose it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from session_store.database.base import Database
from session_store.database.tasks.background import background
from session_store.database.tasks.locks import Locks
from session_store.database.transaction import Row
from session_store.errors import DatabaseError
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Lease

logger = logging.getLogger("session_store")
# So that two renewals in a row can fail before the lease lapses.
_RENEWALS_PER_LEASE = 3
# Renewals have connections of their own, because the caller's event loop may be blocked.
CONNECTIONS_FOR_RENEWALS = 2
_lanes = Locks()


async def _renew(database: Database, lease: Lease) -> Row | None:
    async with _lanes.held((id(database), lease.holder % CONNECTIONS_FOR_RENEWALS)):
        return await run_rows.renew(database, lease)


@contextlib.contextmanager
def renewed(database: Database, lease: Lease, on_renewal: Callable[[Row | None], None]) -> Iterator[None]:
    """`on_renewal` runs on the caller's loop, and gets the run's row, or None if the lease is lost."""
    loop = asyncio.get_running_loop()

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(lease.seconds / _RENEWALS_PER_LEASE)
            if not loop.is_running():  # Its owner has dropped the loop, and with it the run.
                continue
            try:
                row = await asyncio.shield(_renew(database, lease))
            except DatabaseError as error:
                logger.warning("The lease on the %s was not renewed: %s", lease.key, error)
                continue
            loop.call_soon_threadsafe(on_renewal, row)
            if row is None:
                return

    renewing = background.start(keep_renewing())
    try:
        yield
    finally:
        renewing.cancel()
