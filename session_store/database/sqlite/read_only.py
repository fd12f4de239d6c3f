"""Reads a SQLite file that this process may not write to, and leaves nothing beside it.

A reader of a file in WAL mode needs two more files beside it. While a writer has it open they are there. Otherwise
they cannot be created, or not removed again. SQLite does without them if it is told that the file will not change.
"""

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa


def path_of(url: sa.URL) -> Path:
    name = url.database or ""
    return Path(unquote(urlsplit(name).path) if name.startswith("file:") else name).resolve()


def file_of(url: sa.URL) -> Path | None:
    """The file, if it, its folder or the URL forbids writing."""
    path = path_of(url)
    writable = url.query.get("mode") != "ro" and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return path if path.is_file() and not writable else None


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
