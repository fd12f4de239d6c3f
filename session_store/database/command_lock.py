"""Runs one long job at a time on a database, under a lock that ends with its connection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.tasks.greenlets import greenlet_spawn
from session_store.database.transaction import Statement
from session_store.errors import DatabaseError

JOB_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0


class JobLock(NamedTuple):
    # Tries to take the lock, and says whether it did.
    take: Statement
    free: Statement
    # Keeps the server from closing the connection while it is idle.
    stay_connected: Statement


@contextlib.asynccontextmanager
async def holding(connection: sa.Connection, lock: JobLock, waiting: Callable[[], None]) -> AsyncIterator[None]:
    """Closes `connection` in the end. If it is lost before, the job is stopped: another may have begun."""
    job, ended, lost = asyncio.current_task(), asyncio.Event(), False
    assert job is not None

    async def heartbeat() -> None:
        nonlocal lost
        while not ended.is_set():
            try:
                await greenlet_spawn(connection.scalar, sa.select(1))
            except (sa.exc.SQLAlchemyError, OSError, RuntimeError):
                lost = not ended.is_set() and job.cancel()
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _HEARTBEAT_SECONDS)

    beating = None
    try:
        await greenlet_spawn(connection.execution_options, isolation_level="AUTOCOMMIT")
        await greenlet_spawn(connection.execute, lock.stay_connected)
        # Polled: a statement that waited would hold up the running job's CREATE INDEX CONCURRENTLY.
        while not await greenlet_spawn(connection.scalar, lock.take):
            waiting()
            await asyncio.sleep(JOB_POLL_SECONDS)
        beating = asyncio.ensure_future(heartbeat())
        yield
    except asyncio.CancelledError:
        if lost and job.uncancel() == 0:
            raise DatabaseError(
                "The connection that held this command's lock was lost, so the command stopped. Repeat it."
            ) from None
        raise
    finally:
        ended.set()
        if beating:
            await asyncio.wait([beating])
        with contextlib.suppress(sa.exc.SQLAlchemyError, OSError, RuntimeError):
            await greenlet_spawn(connection.execute, lock.free)
        await greenlet_spawn(connection.close)
