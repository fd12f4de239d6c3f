"""For a team whose own Alembic project manages the database that the store is in."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from alembic import context
from alembic.util import CommandError

from session_store.storage import tables

__all__ = ["include_name", "include_object", "run_command"]

# Whole names, because a team's own table may begin with `store_` too.
_TABLES = {tables.VERSION_TABLE, *tables.metadata.tables}
# On a partitioned table, each partition's index has a number after this.
_INDEX_ON_ADK_EVENTS = "store_legacy_events_by_session"


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, str | None]) -> bool:
    """For `context.configure`: keeps autogenerate from reading the store's tables, and its index on ADK's `events`.

    Args:
        name: The name of something in the database.
        type_: Its kind, such as `table` or `index`.
        parent_names: The names of its schema and its table.

    Returns:
        False if it is the store's.
    """
    if type_ == "index":
        return not (name or "").startswith(_INDEX_ON_ADK_EVENTS)
    return type_ != "table" or name not in _TABLES


def include_object(item: Any, name: str | None, type_: str, reflected: bool, compare_to: Any) -> bool:
    """Like `include_name`, for Alembic's other hook. This one also works if your `target_metadata` is reflected.

    Args:
        item: A table, index, column or constraint.
        name: Its name.
        type_: Its kind, such as `table` or `index`.
        reflected: Whether it was read from the database.
        compare_to: Its counterpart on the other side.

    Returns:
        False if it is the store's.
    """
    return include_name(name, type_, {})


def run_command(*arguments: str, url: str | None = None) -> None:
    """Runs a `session-store` command from one of your Alembic revisions. It first commits Alembic's transaction.

    Args:
        *arguments: The command and its options, without the URL, such as `"upgrade", "--live"`.
        url: The database. By default the URL of Alembic's connection.

    Raises:
        CommandError: The command failed, Alembic only prints SQL, or `env.py` holds a transaction of its own.
    """
    migration, command = context.get_context(), " ".join(["session-store", *arguments[:1]])
    if migration.as_sql or migration.connection is None:
        raise CommandError(f"`{command}` needs the database, so this Alembic revision cannot run with --sql.")
    url = url or migration.connection.engine.url.render_as_string(hide_password=False)
    with contextlib.ExitStack() as stack:
        try:
            # The command would wait forever for the locks and the snapshot of an open transaction.
            stack.enter_context(migration.autocommit_block())
        except AssertionError:  # How Alembic refuses a transaction that it did not begin.
            raise CommandError(
                f"`{command}` would wait for the transaction that env.py began. In env.py, use engine.connect() "
                "rather than engine.begin(), and call connection.commit() before context.configure()."
            ) from None
        # In a process of its own: Alembic's `op` and `context` are globals, and the store runs Alembic too.
        done = subprocess.run(
            [sys.executable, "-m", "session_store", *arguments],
            env=os.environ | {"SESSION_STORE_URL": url},
            stdin=subprocess.DEVNULL,
        )
    if done.returncode:
        raise CommandError(f"`{command}` failed, and its output above says why. Fix that, and run Alembic again.")
