"""Keeps out of SQLite's "WAL-reset" race, which can lose committed writes.

The race needs one connection to commit just as another starts a checkpoint. SQLite starts its own checkpoints after it
has given up the write lock. So on releases that have the race we turn those off, and checkpoint under that lock.
"""

import contextlib
import os
import sqlite3

import sqlalchemy as sa

from session_store.database.transaction import Transaction

_RELEASE = sqlite3.sqlite_version_info
HAS_THE_RACE = not (_RELEASE >= (3, 51, 3) or (3, 50, 7) <= _RELEASE < (3, 51) or (3, 44, 6) <= _RELEASE < (3, 45))
# SQLite's own default: 1,000 pages.
LOG_BYTES = 4 * 2**20
# When the log starts over, its file is cut back to this size. So a larger file means that a checkpoint is due.
SETTINGS = ["PRAGMA wal_autocheckpoint=0", f"PRAGMA journal_size_limit={LOG_BYTES}"]
# Emptying the log keeps all writers out while it waits for readers, so one try waits only this long.
WAIT_SECONDS = 0.2


def empty_the_log(tx: Transaction) -> bool:
    """Returns whether it could. This kind of checkpoint takes the write lock by itself."""
    [(usual,)] = tx.rows(sa.text("PRAGMA busy_timeout"))
    tx.execute(sa.text(f"PRAGMA busy_timeout = {round(1000 * WAIT_SECONDS)}"))
    try:
        return not tx.rows(sa.text("PRAGMA wal_checkpoint(TRUNCATE)"))[0].busy
    finally:
        tx.execute(sa.text(f"PRAGMA busy_timeout = {usual}"))


class Checkpoints:
    def __init__(self) -> None:
        self._file: str | None = None
        self._size_at_the_last = 0

    def run_if_due(self, connection: sqlite3.Connection) -> None:
        """After a commit, on the connection's thread. If it fails, the next commit tries again."""
        with contextlib.suppress(OSError, sqlite3.Error):
            if self._file is None:
                self._file = connection.execute("PRAGMA database_list").fetchone()[2]
            size = os.stat(f"{self._file}-wal").st_size
            if size < self._size_at_the_last:
                self._size_at_the_last = 0
            # A long reader keeps the log from starting over. Trying again is then worth it only after more writes.
            if size > LOG_BYTES and size - self._size_at_the_last > LOG_BYTES // 8:
                self._run(connection)
                self._size_at_the_last = size

    def _run(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        try:
            # A connection cannot checkpoint inside its own transaction.
            with contextlib.closing(sqlite3.connect(str(self._file))) as other:
                other.execute("PRAGMA synchronous=FULL")
                other.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            connection.execute("ROLLBACK")
