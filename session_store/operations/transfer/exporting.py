"""Writes a store as JSON Lines. docs/operations.md describes the format."""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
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
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions.reading import HEADS, SESSION_KEY, all_events
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.store import Store
from session_store.storage.whole import ReadOptions, SharedState, WholeSession
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced
from session_store.terminal import printable

logger = logging.getLogger("session_store")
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
    legacy_timezone: str | None = None,
    force_timezone: bool = False,
    set_aside: bool = False,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Writes sessions, events and state as JSON Lines.

    Before an upgrade has begun it reads ADK's own tables, and changes nothing in the database.

    Args:
        service: The store.
        target: A path or a binary stream. An export can hold credentials, so only its owner can read a new file.
        app_name: Only this app.
        user_id: Only this user. App state is then left out.
        legacy_timezone: For ADK's tables: the zone of the processes that wrote them, if it is in doubt.
        force_timezone: For ADK's tables: use that zone even if the rows contradict it.
        set_aside: For ADK's tables: leave out the rows that cannot be read, and log a warning that names each.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        The numbers of `sessions` and `events`, and of the rows `set_aside` if there are any.

    Raises:
        InvalidInputError: The file cannot be written, or exists and is not an earlier export.
        UnreadableEventError: Rows of a session's events are missing, or rows of ADK's tables cannot be read.
        UpgradeError: An upgrade or a rollback is unfinished, or ADK's tables hide rows or contradict the time zone.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    store, counts = unprepared_store_of(service), Counter(sessions=0, events=0)

    def leave_out(row: str) -> None:
        logger.warning("Left out: %s", printable(row))
        counts.update(set_aside=1)

    options = ReadOptions(
        app_name=app_name,
        user_id=user_id,
        legacy_timezone=legacy_timezone,
        force_timezone=force_timezone,
        on_unreadable=leave_out if set_aside else None,
    )
    if (old := await store.not_upgraded(options)) is None:
        await store.prepare()
        await store.require_settled()
        if legacy_timezone or force_timezone or set_aside:
            raise InvalidInputError(
                "--legacy-timezone, --force-timezone and --set-aside are for ADK's own tables, but these sessions "
                "are in the store's. Leave them out."
            )
    with _opened(target) as output:
        if old is None:
            counts.update(await _from_our_tables(store, output, app_name, user_id, progress))
        else:
            counts.update(
                await _from_adk_tables(old, store.codec, output, Progress(progress), with_app_state=user_id is None)
            )
        _line(output, {RECORD: "end", "format": FORMAT, "state": {}, "events": [], "counts": dict(counts)})
    return dict(counts)


async def _from_our_tables(
    store: Store, output: IO[bytes], app_name: str | None, user_id: str | None, progress: OnProgress | None
) -> Counter[str]:
    database, wanted = store.database, {"app_name": app_name, "user_id": user_id}
    counts: Counter[str] = Counter()
    for scope in (Scope.APP, Scope.USER, Scope.SESSION) if user_id is None else (Scope.USER, Scope.SESSION):
        columns = SESSION_KEY if scope is Scope.SESSION else STATE_TABLES[scope].owner_columns
        conditions = [column == value for column in columns if (value := wanted.get(column.name)) is not None]
        select = sa.select(*columns).where(*conditions).distinct()
        scan = KeyScan(select, columns, database.dialect.name, few_rows=user_id is not None)
        step = Progress(progress if scope is Scope.SESSION else None)
        if progress is not None and scope is Scope.SESSION:
            [found] = await database.query(sa.select(sa.func.count().label("total")).select_from(select.subquery()))
            step.begin("Exporting", found.total)
        async for page in database.pages(scan, _OWNERS_AT_ONCE):
            # A transaction runs again if it loses its connection, so it cannot write straight to the output.
            with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
                owners = list(map(tuple, page))
                write = functools.partial(_write, codec=store.codec, scope=scope, owners=owners, to=spool)
                counts.update(await database.read(write))
                spool.seek(0)
                shutil.copyfileobj(spool, output)
            step.advance(len(page))
    return counts


async def _from_adk_tables(
    items: AsyncGenerator[SharedState | WholeSession, None],
    codec: Codec,
    output: IO[bytes],
    progress: Progress,
    with_app_state: bool,
) -> Counter[str]:
    counts: Counter[str] = Counter()
    progress.begin("Exporting")
    async with contextlib.aclosing(items):
        async for item in items:
            prefix = STATE_TABLES[item.scope].prefix if isinstance(item, SharedState) else ""
            # ADK's tables have one update time for a whole state, so every key gets that time.
            values = {prefix + name: value for name, value in item.state.items()}
            state = _state_fields(values, [item.update_time] * len(values))
            if isinstance(item, WholeSession):
                _line(output, _session_fields(item.key, item.create_time, item.update_time, len(item.events)) | state)
                for row in item.events:
                    _line(output, codec.to_document(row))
                counts.update(sessions=1, events=len(item.events))
                progress.advance(1)
            elif item.scope is Scope.USER or with_app_state:
                _line(output, _owner_fields(item.scope, item.owner) | state)
    return counts


def _state_fields(state: dict[str, Any], key_times: list[float]) -> dict[str, Any]:
    # The empty `events` makes `session-store validate` read the line as a session.
    return {"state": state, "key_times": key_times, "events": []}


def _owner_fields(scope: Scope, owner: Owner) -> dict[str, Any]:
    return {RECORD: f"{scope}_state", **dict(zip(STATE_TABLES[scope].owner_names, owner, strict=True))}


def _session_fields(key: SessionKey, created: float, updated: float, events: int) -> dict[str, Any]:
    record = {RECORD: "session", "app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
    return {**record, "create_time": created, "last_update_time": updated, "event_lines": events}


def _line(output: IO[bytes], record: dict[str, Any]) -> None:
    output.write(dumps(record).encode() + b"\n")


def _write(tx: Transaction, codec: Codec, scope: Scope, owners: Sequence[Owner], to: IO[bytes]) -> Counter[str]:
    to.seek(0)
    to.truncate()
    table = STATE_TABLES[scope]
    entries = table.by_owner(_DATED_ENTRIES[scope].rows(tx, owners))

    def state_of(owner: Owner) -> dict[str, Any]:
        times = [entry.update_time or 0.0 for entry in entries[owner]]
        return _state_fields(codec.decode_state(owner, entries[owner], table.prefix), times)

    counts: Counter[str] = Counter()
    if scope is not Scope.SESSION:
        for owner in owners:
            _line(to, _owner_fields(scope, owner) | state_of(owner))
        return counts
    for head in _HEADS.rows(tx, owners):
        key = SessionKey.of(head)
        _line(to, _session_fields(key, head.create_time, head.update_time, head.seq) | state_of(key))
        counts.update(sessions=1, events=head.seq)
        written = 0
        for event in all_events(tx, codec, key):
            _line(to, codec.to_document(event.row))
            written += 1
        if written != head.seq:
            raise UnreadableEventError(
                f"The {key} has {written} rows in store_events, not {head.seq}. Restore or delete it."
            )
    return counts


@contextlib.contextmanager
def _opened(target: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[bytes]]:
    """A path is written under a temporary name, so that a failed export leaves no partial file."""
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
