"""Lets plain functions wait for an async driver, as SQLAlchemy's own code does."""

import sqlalchemy.util
from sqlalchemy.util import greenlet_spawn

__all__ = ["await_", "greenlet_spawn"]

# SQLAlchemy 2.0 has only `await_only`. 2.1 renames it to `await_`, and 2.2 deprecates the old name.
await_ = sqlalchemy.util.await_ if hasattr(sqlalchemy.util, "await_") else sqlalchemy.util.await_only
