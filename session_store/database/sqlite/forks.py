"""Closes SQLite connections before a fork.

SQLite keeps one record of a file's locks for the whole process. A child inherits the record but not the locks, so
even its new connections would take none, and the parent could delete the log that the child is writing to.
"""

import asyncio
import os
import threading
import weakref
from typing import Any

import sqlalchemy as sa

_CLOSED = "session_store.closed_for_a_fork"
# Held from before a fork until after it, so that no connection is opened in between.
_forking = threading.Lock()
# Each aiosqlite connection that may be open, with the `info` of its entry in the pool.
_open: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def close_before_forks(engine: sa.Engine) -> None:
    if not sa.event.contains(engine.pool, "checkout", _on_checkout):
        sa.event.listen(engine.pool, "checkout", _on_checkout)


def _on_checkout(_: object, entry: sa.pool.ConnectionPoolEntry, __: object) -> None:
    with _forking:
        if entry.info.get(_CLOSED):
            raise sa.exc.DisconnectionError("closed for a fork")  # The pool opens a new one.
        _open[entry.driver_connection] = entry.info


async def _close(driver: Any, info: dict[Any, Any]) -> None:
    """On the connection's own thread, after what is running there. The thread stays, so that no later call hangs."""
    connection = driver._conn
    info[_CLOSED] = True
    await driver._execute(connection.close)


async def _close_all(connections: list[tuple[Any, dict[Any, Any]]]) -> None:
    # One that was closed already raises.
    await asyncio.gather(*(_close(driver, info) for driver, info in connections), return_exceptions=True)


def _before_fork() -> None:
    _forking.acquire()
    if connections := list(_open.items()):
        _open.clear()
        # The thread that forks may be running an event loop, and could then not run another.
        closing = threading.Thread(target=asyncio.run, args=(_close_all(connections),))
        closing.start()
        closing.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release)
