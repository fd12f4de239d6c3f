"""Writes an export to a path, so that it appears whole, and takes no backup's place with less."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO

from session_store.errors import InvalidInputError
from session_store.events.documents import Document
from session_store.events.jsontext import loads
from session_store.operations.transfer.session_files import RECORD

_REMEDY = "Remove it, or name another file"
_MARKER = f'"{RECORD}"'.encode()
_START_BYTES = 100
_Wanted = Mapping[str, Collection[str | None]]


@contextlib.contextmanager
def opened_target(
    target: str | os.PathLike[str] | IO[bytes], app_name: str | None, user_ids: Collection[str | None] | None
) -> Iterator[IO[bytes]]:
    """The export keeps to that app and those users, if any are named. None among them stands for the app's state."""
    if isinstance(target, str | os.PathLike):
        wanted = {"app_name": None if app_name is None else [app_name], "user_id": user_ids}
        with _replacing(Path(target), {name: values for name, values in wanted.items() if values}) as output:
            yield output
    else:
        yield target


@contextlib.contextmanager
def _replacing(path: Path, wanted: _Wanted) -> Iterator[IO[bytes]]:
    try:
        had_data = path.exists() and _check_earlier_export(path, wanted)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as output:
                yield output
                output.flush()
                os.fsync(output.fileno())
                output.seek(0)
                if had_data and not _has_data(output.read(_START_BYTES)):
                    raise InvalidInputError(
                        f"This export is empty, and {path} is not. Check the URL. If that is right, {_REMEDY.lower()}."
                    )
            os.replace(output.name, path)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None


def _check_earlier_export(path: Path, wanted: _Wanted) -> bool:
    """Refuses any other file, and an export that has more than what is wanted now. Returns whether it has any data."""
    another_kind = InvalidInputError(f"{path} exists and is not an earlier export. {_REMEDY}.")
    if not path.is_file():
        raise another_kind
    with path.open("rb") as existing:
        if not (start := existing.read(_START_BYTES)):
            return False
        if _MARKER not in start:
            raise another_kind
        existing.seek(0)
        for record in filter(None, map(_record_with_owner, existing if wanted else ())):
            if any(record.get(name) not in values for name, values in wanted.items()):
                whose = f"user {record['user_id']!r} in the " if "user_id" in record else ""
                raise InvalidInputError(
                    f"{path} has data of the {whose}app {record['app_name']!r}, which this export would leave out. "
                    f"Check --app and --user. If they are right, {_REMEDY.lower()}."
                )
    return _has_data(start)


def _has_data(start: bytes) -> bool:
    """An empty export has only its `end` line, which names no app."""
    return b'"app_name"' in start


def _record_with_owner(line: bytes) -> Document | None:
    if _MARKER in line[:_START_BYTES]:
        with contextlib.suppress(ValueError):  # The file was cut off here.
            record = loads(line.decode("utf-8-sig"))
            return record if isinstance(record, dict) and record.keys() >= {RECORD, "app_name"} else None
    return None
