"""Reads a SQLite file in a folder that this process cannot write to.

A reader of a file in WAL mode needs two more files beside it. While a writer has it open they are there. Otherwise
they cannot be created, and SQLite opens the file only if it is told that the file will not change.
"""

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa


def file_in_a_read_only_folder(url: sa.URL) -> Path | None:
    name = url.database or ""
    path = Path(unquote(urlsplit(name).path) if name.startswith("file:") else name).resolve()
    return path if path.is_file() and not os.access(path.parent, os.W_OK) else None


def open_read_only(engine: sa.Engine, path: Path) -> None:
    """Decides for each new connection, as a writer with more rights may come and go. The engine must not pool."""

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: object, entry: object, arguments: list[Any], options: dict[str, Any]) -> Any:
        unchanging = "" if Path(f"{path}-wal").exists() else "&immutable=1"
        return engine.dialect.connect(f"{path.as_uri()}?mode=ro{unchanging}", **options | {"uri": True})


def version_of(path: Path) -> tuple[int, int]:
    """A read is repeated if this differs afterwards: a writer has changed the file that SQLite took for unchanging."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size
