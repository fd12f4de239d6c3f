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

from session_store.database.lookups import ForKeys, KeyScan
from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError, UnreadableEventError
from session_store.events.codec import Codec
from session_store.events.jsontext import dumps
from session_store.events.state import Scope
from session_store.operations import paging
from session_store.progress import OnProgress, Progress
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.keys import Owner, SessionKey
from session_store.storage.reading import HEADS, SESSION_KEY, all_events
from session_store.storage.state import STATE_TABLES
from session_store.tracing import traced

RECORD = "session_store_record"
FORMAT = 1
_OWNERS_AT_ONCE = 64
_SPOOLED_IN_MEMORY = 8 * 2**20
_HEADS = ForKeys(HEADS.add_columns(tables.sessions.c.create_time).order_by(*SESSION_KEY), *SESSION_KEY)
_DATED_ENTRIES = {
    scope: ForKeys(
        state.entries.add_columns(state.table.c.update_time, *state.owner_columns).order_by(*state.in_order),
        *state.owner_columns,
    )
    for scope, state in STATE_TABLES.items()
}


@traced("export_sessions")
async def export_sessions(
    service: ColumnSessionService,
    target: str | os.PathLike[str] | IO[bytes],
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Writes sessions, events and state as JSON Lines.

    Args:
        service: The store.
        target: A path or a binary stream. An export can hold credentials, so only its owner can read a new file.
        app_name: Only this app.
        user_id: Only this user, and no app state.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        The numbers of `sessions` and `events`.

    Raises:
        InvalidInputError: The file cannot be written, or exists and is not an earlier export.
        UnreadableEventError: Rows of a session's events are missing.
        UpgradeError: An upgrade or a rollback is unfinished.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    store, wanted = await store_of(service), {"app_name": app_name, "user_id": user_id}
    await store.require_settled()
    database, counts = store.database, Counter(sessions=0, events=0)
    with _opened(target) as output:
        for scope in (Scope.APP, Scope.USER, Scope.SESSION) if user_id is None else (Scope.USER, Scope.SESSION):
            columns = SESSION_KEY if scope is Scope.SESSION else STATE_TABLES[scope].owner_columns
            conditions = [column == value for column in columns if (value := wanted.get(column.name)) is not None]
            select = sa.select(*columns).where(*conditions).distinct()
            scan = KeyScan(select, columns, database.dialect.name, few_rows=user_id is not None)
            step = Progress(progress if scope is Scope.SESSION else None)
            if progress and scope is Scope.SESSION:
                [found] = await database.query(sa.select(sa.func.count().label("total")).select_from(select.subquery()))
                step.begin("Exporting", found.total)
            async for page in database.pages(scan, _OWNERS_AT_ONCE):
                # Written to a spool first, because a transaction that loses its connection runs again.
                with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
                    owners = list(map(tuple, page))
                    write = functools.partial(_write, codec=store.codec, scope=scope, owners=owners, to=spool)
                    counts.update(await database.read(write))
                    spool.seek(0)
                    shutil.copyfileobj(spool, output)
                step.advance(len(page))
        _line(output, {RECORD: "end", "format": FORMAT, "state": {}, "events": [], "counts": dict(counts)})
    return dict(counts)


def _line(output: IO[bytes], record: dict[str, Any]) -> None:
    output.write(dumps(record).encode() + b"\n")


def _write(tx: Transaction, codec: Codec, scope: Scope, owners: Sequence[Owner], to: IO[bytes]) -> Counter[str]:
    to.seek(0)
    to.truncate()
    table = STATE_TABLES[scope]
    entries = table.by_owner(_DATED_ENTRIES[scope].rows(tx, owners))

    def state_of(owner: Owner) -> dict[str, Any]:
        times = [entry.update_time or 0.0 for entry in entries[owner]]
        # With `events`, the line is valid against the session schema.
        return {"state": codec.decode_state(entries[owner], table.prefix), "key_times": times, "events": []}

    counts: Counter[str] = Counter()
    if scope is not Scope.SESSION:
        for owner in owners:
            _line(to, {RECORD: f"{scope}_state", **dict(zip(table.owner_names, owner, strict=True)), **state_of(owner)})
        return counts
    for head in _HEADS.rows(tx, owners):
        key = SessionKey.of(head)
        record = {RECORD: "session", "app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
        record |= {"create_time": head.create_time, "last_update_time": head.update_time, "event_lines": head.seq}
        _line(to, record | state_of(key))
        counts.update(sessions=1, events=head.seq)
        written = 0
        for event in all_events(tx, key):
            _line(to, codec.to_document(event.row))
            written += 1
        if written != head.seq:
            raise UnreadableEventError(
                f"The {key} has {written} rows in store_events, not {head.seq}. Restore or delete it."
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
