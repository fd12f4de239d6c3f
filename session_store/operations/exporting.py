"""Writes a store as JSON Lines. docs/operations.md describes the format."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import sqlalchemy as sa

from session_store import tables
from session_store.codec import row_to_document
from session_store.errors import InvalidInputError, UnreadableEventError
from session_store.jsontext import dumps, loads
from session_store.legacy.bridge import require_settled
from session_store.operations import paging
from session_store.service import ColumnSessionService, store_of
from session_store.storage.keys import ForKeys, KeyScan
from session_store.storage.reading import all_events
from session_store.storage.records import SessionKey, exact_name
from session_store.storage.state import SCOPES
from session_store.storage.transaction import Row, Transaction
from session_store.tracing import traced

RECORD = "session_store_record"
FORMAT = 1
_OWNERS_AT_ONCE = 64
_SPOOLED_IN_MEMORY = 8 * 2**20
_sessions = tables.sessions.c
_KEY = list(tables.sessions.primary_key)
_HEADS = ForKeys(sa.select(*_KEY, _sessions.create_time, _sessions.update_time, _sessions.seq).order_by(*_KEY), *_KEY)
_DATED_ENTRIES = {
    name: ForKeys(
        scope.entries.add_columns(scope.table.c.update_time, *scope.owner_columns).order_by(*scope.in_order),
        *scope.owner_columns,
    )
    for name, scope in SCOPES.items()
}


@traced
async def export_sessions(
    service: ColumnSessionService,
    target: str | os.PathLike[str] | IO[bytes],
    *,
    app_name: str | None = None,
    user_id: str | None = None,
) -> dict[str, int]:
    """Returns the counts of `sessions` and `events`. It can hold credentials, so only its owner can read the file."""
    paging.check_ids(app_name=app_name, user_id=user_id)
    database, wanted = (await store_of(service)).database, {"app_name": app_name, "user_id": user_id}
    await database.read(require_settled)
    counts = Counter(sessions=0, events=0)
    with _opened(target) as output:
        for scope in ("app", "user", "session") if user_id is None else ("user", "session"):
            columns = _KEY if scope == "session" else SCOPES[scope].owner_columns
            conditions = [column == value for column in columns if (value := wanted.get(column.name)) is not None]
            scan = KeyScan(sa.select(*columns).where(*conditions).distinct(), columns, database.dialect.name)
            async for owners in database.pages(scan, _OWNERS_AT_ONCE):
                # Spooled, because a transaction that lost its connection runs again.
                with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
                    counts.update(await database.read(functools.partial(_write, scope=scope, owners=owners, to=spool)))
                    spool.seek(0)
                    shutil.copyfileobj(spool, output)
        _line(output, {RECORD: "end", "format": FORMAT, "state": {}, "events": [], "counts": dict(counts)})
    return dict(counts)


def _line(output: IO[bytes], record: dict[str, Any]) -> None:
    output.write(dumps(record).encode() + b"\n")


def _write(tx: Transaction, scope: str, owners: Sequence[Row], to: IO[bytes]) -> Counter[str]:
    to.seek(0)
    to.truncate()
    states: dict[tuple[str, ...], dict[str, Any]] = {tuple(owner): {"state": {}, "key_times": []} for owner in owners}
    for name, exact, value, update_time, *owner in _DATED_ENTRIES[scope].rows(tx, owners):
        states[tuple(owner)]["state"][SCOPES[scope].prefix + exact_name(name, exact)] = loads(value)
        states[tuple(owner)]["key_times"].append(update_time or 0.0)
    counts: Counter[str] = Counter()
    if scope != "session":
        for names, state in states.items():
            _line(
                to,
                {RECORD: f"{scope}_state", **dict(zip(SCOPES[scope].owner, names, strict=True)), **state, "events": []},
            )
        return counts
    for *ids, create_time, update_time, seq in _HEADS.rows(tx, owners):
        key = SessionKey(*ids)
        record = {RECORD: "session", "app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
        record |= {"create_time": create_time, "last_update_time": update_time, "event_lines": seq}
        _line(to, record | states[key] | {"events": []})
        counts.update(sessions=1, events=seq)
        written = 0
        for written, (_, row) in enumerate(all_events(tx, key), start=1):  # noqa: B007
            _line(to, row_to_document(row))
        if written != seq:
            raise UnreadableEventError(
                f"The {key} has {written} rows in store_events, not {seq}. Restore or delete it."
            )
    return counts


@contextlib.contextmanager
def _opened(target: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[bytes]]:
    """A path gets the whole export or nothing."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(target)
    if path.exists() and not (path.is_file() and _is_export_or_empty(path)):
        raise InvalidInputError(f"{path} exists and is not an earlier export. Remove it, or name another file.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as output:
                yield output
                output.flush()
                os.fsync(output.fileno())
            os.replace(output.name, path)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None


def _is_export_or_empty(path: Path) -> bool:
    with path.open("rb") as existing:
        start = existing.read(100)
    return not start or RECORD.encode() in start
