"""Tells a session's followers that it has changed. Only PostgreSQL can, and not once it is sharded.

Any role may listen, so a notice holds nothing but the session's `SessionVersion.origin`, which is a random number.
"""

import sqlalchemy as sa

from session_store.database.transaction import Statement, Transaction
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.reading import THIS_SESSION
from session_store.storage.sessions.writing import IS_FOLLOWED

CHANNEL = "session_store"
# For a row of `store_sessions`.
NOTICE = f"pg_notify('{CHANNEL}', CAST(incarnation >> 32 AS text))"
IF_FOLLOWED: Statement = sa.select(sa.literal_column(NOTICE).label("sent")).where(THIS_SESSION, IS_FOLLOWED)


def send(tx: Transaction, key: SessionKey) -> None:
    """At the commit."""
    if tx.is_unsharded_postgresql:
        tx.execute(IF_FOLLOWED, key.where)
