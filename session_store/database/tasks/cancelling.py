"""Borrows a pooled connection so that no cancellation can lose it.

SQLAlchemy loses a pool's slot for good if it is cancelled while it returns a connection, or again while it cleans up
after a first cancellation. Web frameworks do both.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from session_store.database.tasks.greenlets import greenlet_spawn

C = TypeVar("C")
T = TypeVar("T")


async def with_connection(borrow: Callable[[], C], work: Callable[[C], T], give_back: Callable[[C], None]) -> T:
    """Runs the three in a task of their own, which is cancelled at most once, and never during `give_back`."""
    giving_back = False

    def run() -> T:
        nonlocal giving_back
        connection = borrow()
        try:
            return work(connection)
        finally:
            giving_back = True
            give_back(connection)

    task = asyncio.ensure_future(greenlet_spawn(run))
    task.add_done_callback(mark_as_seen)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if not giving_back:
            task.cancel()
        await asyncio.wait([task])
        raise


def mark_as_seen(task: "asyncio.Future[T]") -> None:
    """Keeps asyncio from logging the error of a task whose caller was cancelled."""
    if not task.cancelled():
        task.exception()
