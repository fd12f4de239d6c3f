"""Deletes sessions and shared state inside a transaction."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.errors import StoreError
from session_store.events.state import Scope
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.runs import run_rows
from session_store.storage.sessions import owned_rows
from session_store.storage.sessions.reading import THIS_SESSION
from session_store.storage.sessions.records import SessionHead, SessionVersion
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.sessions.writing import lock_head

# No statement deletes more, so that a server's limit on the time of a statement holds for a session of any length.
EVENTS_DELETED_AT_ONCE = 2000
_PIECES_DELETED_AT_ONCE = 20
_LONG_SESSION = 200
_DELETE_SESSION = tables.sessions.delete().where(THIS_SESSION)
_FORGET_FILES = tables.files_to_delete.delete().where(matching(*tables.files_to_delete.c))


def delete_session(tx: Transaction, key: SessionKey) -> None:
    # The lock waits for an append in flight, so the deletes see what it wrote.
    head = lock_head(tx, key)
    tx.execute(_DELETE_SESSION, key.where)
    if head is None or head.version.seq <= _LONG_SESSION:
        return owned_rows.delete(tx, key)
    for table in tables.OF_A_SESSION:
        size = _PIECES_DELETED_AT_ONCE if table is tables.attachments else EVENTS_DELETED_AT_ONCE
        if not owned_rows.delete_in_steps(tx, key, table, size):
            raise StoreError(not_deleted([table.name]))


def not_deleted(table_names: Sequence[str]) -> str:
    return (
        f"Rows are still in {', '.join(table_names)} after they were deleted. Stop whatever writes them, or remove "
        "the trigger, rule or policy that keeps them, and run this again."
    )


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
        # A long session's own rows were looked for again as they were deleted.
        short = [head.key for head in deleted if head.version.seq <= _LONG_SESSION]
        others = [table for table in self.tables_with_sessions() if table not in tables.OF_A_SESSION]
        left = owned_rows.tables_with_rows(self.tx, [head.key for head in deleted], others)
        if left := left + owned_rows.tables_with_rows(self.tx, short, tables.OF_A_SESSION):
            raise StoreError(not_deleted(left))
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

    def tables_with_sessions(self) -> list[sa.Table]:
        """Ours that have a session's key. Each may have rows of a session that the others lack."""
        return [tables.sessions, *tables.OF_A_SESSION]

    def tables_with_users(self) -> list[sa.Table]:
        """Between them, they name every app in which a user has anything."""
        return [*self.tables_with_sessions(), tables.user_states, tables.files_to_delete]

    def all_tables(self) -> list[sa.Table]:
        """Those that it deletes from."""
        return [*self.tables_with_users(), tables.app_states]

    def tables_with_rows(self, under: Owner) -> list[str]:
        """The names of those that still have something of an app, or of one user in it."""
        found = []
        for table in (each for each in self.all_tables() if each.metadata is tables.metadata):
            owner = owned_rows.key_columns(table)[: len(under)]
            select = sa.select(owner[0]).where(matching(*owner)).limit(sa.literal_column("1"))
            found += [table.name] if len(owner) == len(under) and self.tx.rows(select, where(under)) else []
        return found
