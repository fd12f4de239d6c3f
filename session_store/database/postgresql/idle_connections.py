"""Borrows an open connection past SQLAlchemy's own checkout, which would be a large part of an append's CPU time."""

import functools
import logging
import types
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry

logger = logging.getLogger("session_store")


def take(pool: Any) -> ConnectionPoolEntry | None:
    """None if it takes a checkout: to open a connection, to wait for one, or for a user's listener."""
    listeners = pool.dispatch
    if not pool.checkedin() or listeners.checkout or listeners.reset or listeners.checkin:
        return None
    return _take(pool) if _pool_is_as_expected() else None


def _take(pool: Any) -> ConnectionPoolEntry | None:
    entry: Any = pool._pool.get_nowait()
    if entry._is_hard_or_soft_invalidated():
        give_back(pool, entry)
        return None
    return entry  # type: ignore[no-any-return]


def give_back(pool: Any, entry: ConnectionPoolEntry) -> None:
    pool._do_return_conn(entry)


@functools.cache
def _pool_is_as_expected() -> bool:
    connection: Any = types.SimpleNamespace(close=lambda: None)
    try:
        pool = sa.AsyncAdaptedQueuePool(lambda: connection, reset_on_return=None)
        pool.connect().close()
        if (entry := _take(pool)) and entry.dbapi_connection is connection and pool.checkedin() == 0:
            entry.invalidate()
            give_back(pool, entry)
            if _take(pool) is None and pool.checkedin() == 1:
                return True
    except (AttributeError, TypeError, sa.exc.SQLAlchemyError):
        pass
    logger.warning("SQLAlchemy's pool has changed inside, so each call is slower. Upgrade adk-session-store.")
    return False
