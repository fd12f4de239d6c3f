"""Keeps a lease alive from the background thread, so that a node which blocks its event loop does not lose it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from session_store.database.background import background
from session_store.database.base import Database, Mode
from session_store.database.transaction import Row, Transaction
from session_store.errors import DatabaseError
from session_store.storage import runs
from session_store.storage.runs import Lease

logger = logging.getLogger("session_store")
# So that two renewals in a row can fail before the lease lapses.
_RENEWALS_PER_LEASE = 3


@contextlib.contextmanager
def renewed(
    database: Database, lease: Lease, seconds: float, on_renewal: Callable[[Row | None], None]
) -> Iterator[None]:
    """`on_renewal` runs on the caller's loop, and gets the run's row, or None if the lease is lost."""
    loop = asyncio.get_running_loop()

    def renew(tx: Transaction) -> Row | None:
        tx.execute(runs.RENEW, lease.where | {"seconds": seconds})
        return tx.first(runs.FIND_HELD, lease.where)

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS_PER_LEASE)
            if not loop.is_running():  # Its owner has dropped the loop, and with it the run.
                continue
            try:
                # Not as a write: on SQLite those queue in this process, maybe behind a task on the blocked loop.
                row = await asyncio.shield(database.run(renew, Mode.STATEMENT))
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
