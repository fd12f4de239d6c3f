"""Writes an export to a path, so that it appears whole, and takes no backup's place with less."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from session_store.errors import InvalidInputError
from session_store.events.jsontext import loads
from session_store.operations.transfer.session_files import RECORD

_REMEDY = "Remove it, or name another file"


@contextlib.contextmanager
def replacing(path: Path, wanted: dict[str, str], apps_written: set[str]) -> Iterator[IO[bytes]]:
    """`wanted` has the `app_name` and `user_id` that the export keeps to. The caller fills `apps_written`."""
    try:
        earlier_apps = _apps_in_earlier_export(path, wanted) if path.exists() else set()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as output:
                yield output
                output.flush()
                os.fsync(output.fileno())
            if earlier_apps and earlier_apps.isdisjoint(apps_written):
                raise InvalidInputError(
                    f"{path} has the app {min(earlier_apps)!r}, of which this export would have nothing. Check the "
                    f"URL. If that is right, {_REMEDY.lower()}."
                )
            os.replace(output.name, path)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None


def _apps_in_earlier_export(path: Path, wanted: dict[str, str]) -> set[str]:
    """Refuses any other file, and an export that has more than what is wanted now."""
    another_kind = InvalidInputError(f"{path} exists and is not an earlier export. {_REMEDY}.")
    if not path.is_file():
        raise another_kind
    apps, marker = set(), f'"{RECORD}"'.encode()
    with path.open("rb") as existing:
        if (start := existing.read(100)) and marker not in start:
            raise another_kind
        existing.seek(0)
        for line in (line for line in existing if marker in line[:100]):
            try:
                record = loads(line.decode("utf-8-sig"))
            except ValueError:
                continue  # It was cut off here.
            if not isinstance(record, dict) or RECORD not in record or "app_name" not in record:
                continue
            if any(record.get(name) != value for name, value in wanted.items()):
                whose = f"user {record['user_id']!r} in the " if "user_id" in record else ""
                raise InvalidInputError(
                    f"{path} has data of the {whose}app {record['app_name']!r}, which this export would leave out. "
                    f"Check --app and --user. If they are right, {_REMEDY.lower()}."
                )
            apps.add(str(record["app_name"]))
    return apps
