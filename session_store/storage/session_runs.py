"""Which rows of `store_runs` count for a session. The table may be missing, and is never added here.

A release that knows of no runs leaves their rows behind when it deletes a session.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from session_store.database.transaction import Row, Transaction
from session_store.storage import runs, schema, tables
from session_store.storage.keys import Owner, matching, where
from session_store.storage.records import SessionHead

_c, _sessions = tables.runs.c, tables.sessions.c
_OWNER = [_c.app_name, _c.user_id, _c.session_id]
# `Revision.origin` of the session with the run's key, or NULL.
_ORIGIN = (
    sa.select(_sessions.incarnation.op(">>")(sa.literal_column("32")))
    .where(_sessions.app_name == _c.app_name, _sessions.user_id == _c.user_id, _sessions.id == _c.session_id)
    .correlate(tables.runs)
    .scalar_subquery()
)
OF_A_STORED_SESSION = _c.session_origin == _ORIGIN


def unfinished(tx: Transaction, head: SessionHead) -> Sequence[Row]:
    """The session's runs that are running, abandoned, or waiting and alive.

    A run starts under the session's lock, so while the caller holds that, no other can appear.
    """
    latest = tx.rows(runs.LATEST, head.key.where) if schema.is_extended(tx) else ()
    own = (run for run in latest if run.session_origin == head.revision.origin)
    return [run for run in own if run.status == runs.Status.RUNNING or runs.is_alive(run)]


def delete_orphans(tx: Transaction, under: Owner) -> None:
    """Deletes an app's or a user's rows whose session is gone."""
    if schema.is_extended(tx):
        orphans = tables.runs.delete().where(matching(*_OWNER[: len(under)]), _ORIGIN.is_(None))
        tx.execute(orphans, where(under))


def tables_with_users(tx: Transaction) -> list[sa.Table]:
    """Between them, they name every app in which a user has anything."""
    return [tables.sessions, tables.user_states, *[tables.runs] * schema.is_extended(tx)]
