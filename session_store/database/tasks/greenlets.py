"""Lets plain functions wait for an async driver, as SQLAlchemy's own code does."""

import sqlalchemy.util
from sqlalchemy.util import greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

__all__ = ["await_", "greenlet_spawn", "in_greenlet"]

# SQLAlchemy 2.0 has only `await_only`. 2.1 renames it to `await_`, and 2.2 deprecates the old name.
await_ = sqlalchemy.util.await_ if hasattr(sqlalchemy.util, "await_") else sqlalchemy.util.await_only
