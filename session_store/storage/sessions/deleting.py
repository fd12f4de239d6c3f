"""Deletes sessions and shared state inside a transaction."""

import functools
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from session_store.database.transaction import Statement, Transaction
from session_store.events.state import Scope
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.runs import run_rows
from session_store.storage.sessions.reading import THIS_SESSION
from session_store.storage.sessions.records import SessionHead, SessionVersion
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.sessions.writing import lock_head

_DELETE_SESSION = tables.sessions.delete().where(THIS_SESSION)
_FORGET_FILES = tables.files_to_delete.delete().where(matching(*tables.files_to_delete.c))


@functools.cache
def _deletes_of_its_rows(in_one_statement: bool) -> list[Statement]:
    first, *others = [
        t.delete().where(matching(t.c.app_name, t.c.user_id, t.c.session_id)) for t in tables.OF_A_SESSION
    ]
    return [first.add_cte(*(other.cte() for other in others))] if in_one_statement else [first, *others]


def delete_session(tx: Transaction, key: SessionKey) -> None:
    # The session's row goes first. That waits for an append in flight, so the other deletes see what it wrote.
    tx.execute(_DELETE_SESSION, key.where)
    for statement in _deletes_of_its_rows(tx.dialect.name == "postgresql"):
        tx.execute(statement, key.where)


class Eraser:
    """Deletes from our tables. After an upgrade, a subclass deletes the copies in ADK's tables too."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx

    def delete(self, keys: Sequence[SessionKey]) -> None:
        for key in keys:
            delete_session(self.tx, key)

    def delete_unchanged(self, heads: Sequence[SessionHead], with_files: bool) -> list[SessionHead]:
        """Deletes the sessions that are still at the given version and have no unfinished run, and returns them."""
        deleted = []
        for head in heads:
            if self.lock_version(head.key) == head.version and not run_rows.unfinished(self.tx, head.key):
                self.delete([head.key])
                deleted.append(head)
        if with_files:
            rows = [head.key._asdict() | {"session_origin": head.version.origin} for head in deleted]
            self.tx.upsert(tables.files_to_delete, rows, ("session_origin",))
        return deleted

    def forget_files(self, origins: Mapping[SessionKey, int]) -> None:
        self.tx.execute_many(_FORGET_FILES, [where((*key, origin)) for key, origin in origins.items()])

    def lock_version(self, key: SessionKey) -> SessionVersion | None:
        head = lock_head(self.tx, key)
        return head.version if head else None

    def delete_the_rest(self, under: Owner) -> int:
        """Deletes what outlasts sessions: the state of a user or of a whole app, and their `store_files_to_delete`.

        Returns how many more sessions went with it.
        """
        for state in STATE_TABLES[Scope.APP], STATE_TABLES[Scope.USER]:
            if len(state.owner_columns) >= len(under):
                self.tx.execute(state.table.delete().where(matching(*state.owner_columns[: len(under)])), where(under))
        owner = list(tables.files_to_delete.primary_key)[: len(under)]
        self.tx.execute(tables.files_to_delete.delete().where(matching(*owner)), where(under))
        return 0

    def tables_with_users(self) -> list[sa.Table]:
        """Between them, they name every app in which a user has anything."""
        return [tables.sessions, tables.user_states, tables.files_to_delete]
