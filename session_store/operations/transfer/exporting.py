"""Writes a store as JSON Lines. docs/operations.md describes the format."""

import asyncio
import contextlib
import difflib
import functools
import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import IO, Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, KeyScan
from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError, StoreError, UnreadableEventError
from session_store.events.codec import Codec
from session_store.events.state import Scope
from session_store.operations import paging
from session_store.operations.transfer import lines, run_records
from session_store.operations.transfer.replacing import opened_target
from session_store.operations.transfer.spool import IN_MEMORY_BYTES
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage import backlog, tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.sessions.reading import HEADS, SESSION_KEY, all_events, app_names
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.store import Store
from session_store.storage.whole import ReadOptions, SharedState, WholeSession
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced
from session_store.terminal import printable

logger = logging.getLogger("session_store")
_OWNERS_AT_ONCE = 64
_POLL_SECONDS = 0.1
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
    visible_rows_only: bool = False,
    wait_seconds: float = 30,
    allow_unfinished: bool = False,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Writes sessions, events, state and runs as JSON Lines. Each session is read while it has no unfinished run.

    Before an upgrade has begun it reads ADK's own tables, and changes nothing in the database.

    Args:
        service: The store.
        target: A path or a binary stream. An export can hold credentials, so only its owner can read a new file.
        app_name: Only this app.
        user_id: Only this user. App state is then left out.
        legacy_timezone: For ADK's tables: the zone of the processes that wrote them, if it is in doubt.
        force_timezone: For ADK's tables: use that zone even if the rows contradict it.
        set_aside: For ADK's tables: leave out the rows that cannot be read, and log a warning that names each.
        visible_rows_only: For the store's tables: go on even if row-level security may hide rows from this role.
        wait_seconds: How long it waits, after all other sessions, for those whose runs are under way.
        allow_unfinished: Then export those too, and log a warning that names each run. In the file it is given up,
            or left out if it had not begun.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        The numbers of `sessions` and `events`. If there are any, also of the rows `set_aside` and `unfinished` runs.

    Raises:
        InvalidInputError: There is no such app, or the file cannot be written. Or it exists and is no export, or
            this one would be empty or narrower.
        StoreError: A session has an unfinished run, or row-level security may hide rows.
        EncryptionError: A key is missing, or a stored value was altered.
        UnreadableEventError: Rows of a session's events are missing, or rows of ADK's tables cannot be read.
        UpgradeError: An upgrade or a rollback is unfinished, or ADK's tables hide rows or contradict the time zone.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    if not (isinstance(wait_seconds, int | float) and wait_seconds >= 0):
        raise InvalidInputError("The seconds to wait must be 0 or more.")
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
        if not visible_rows_only:
            await store.require_every_row()
    wanted = {name: value for name, value in (("app_name", app_name), ("user_id", user_id)) if value is not None}
    with opened_target(target, app_name, None if user_id is None else [user_id]) as output:
        if old is None:
            written = await _from_our_tables(store, output, wanted, progress, wait_seconds, allow_unfinished)
        else:
            written = await _from_adk_tables(old, store.codec, output, Progress(progress), user_id is None)
        if app_name is not None and not written.total():
            await _require_app(None if old else store, app_name)
        counts.update(sessions=written["sessions"], events=written["events"])
        counts.update({"unfinished": written["unfinished"]} if written["unfinished"] else {})
        lines.write_end(output, dict(counts))
    return dict(counts)


def stored_app_names(tx: Transaction) -> set[str]:
    return {app for t in (tables.sessions, tables.user_states, tables.app_states) for app in app_names(tx, t)}


async def _require_app(store: Store | None, app_name: str) -> None:
    """For an export that came out empty. That is right for a user who has nothing in an app that exists."""
    if app_name not in (known := await store.read(stored_app_names) if store else set()):
        likely = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(app_name, known, 1))
        raise InvalidInputError(f"There is nothing to export in the app {app_name!r}. Check its name.{likely}")


async def _from_our_tables(
    store: Store,
    output: IO[bytes],
    wanted: dict[str, str],
    progress: OnProgress | None,
    wait_seconds: float,
    allow_unfinished: bool,
) -> Counter[str]:
    database, user_id = store.database, wanted.get("user_id")
    counts: Counter[str] = Counter()
    step = Progress(progress)

    async def write(scope: Scope, owners: Sequence[Owner], *, at_rest: bool = True) -> list[Row]:
        """Returns the unfinished runs. With `at_rest`, their sessions are not written."""
        unfinished = []
        for first in range(0, len(owners), _OWNERS_AT_ONCE):
            # A transaction runs again if it loses its connection, so it cannot write straight to the output.
            with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as spool:
                some = owners[first : first + _OWNERS_AT_ONCE]
                written = await database.read(
                    functools.partial(_write, codec=store.codec, scope=scope, owners=some, at_rest=at_rest, to=spool)
                )
                spool.seek(0)
                shutil.copyfileobj(spool, output)
            counts.update(written.counts)
            unfinished += written.unfinished
            step.advance(written.counts["sessions"])
        return unfinished

    async def write_busy_sessions(runs: list[Row]) -> None:
        deadline = time.monotonic() + wait_seconds
        while time.monotonic() < deadline and any(map(run_rows.is_alive, runs)):
            await asyncio.sleep(_POLL_SECONDS)
            runs = await write(Scope.SESSION, sorted(set(map(SessionKey.of, runs))))
        if runs and not allow_unfinished:
            raise _refusal(runs)
        for run in await write(Scope.SESSION, sorted(set(map(SessionKey.of, runs))), at_rest=False):
            logger.warning("Unfinished, and will not go on after an import: %s.", printable(backlog.named([run])))
            counts.update(unfinished=1)

    # Shared state is read last, so that it has every change that an exported event made.
    for scope in (Scope.SESSION, Scope.USER, Scope.APP) if user_id is None else (Scope.SESSION, Scope.USER):
        columns = SESSION_KEY if scope is Scope.SESSION else STATE_TABLES[scope].owner_columns
        conditions = [column == value for column in columns if (value := wanted.get(column.name)) is not None]
        select = sa.select(*columns).where(*conditions).distinct()
        scan = KeyScan(select, columns, database.dialect.name, few_rows=user_id is not None)
        if progress is not None and scope is Scope.SESSION:
            [found] = await database.query(sa.select(sa.func.count().label("total")).select_from(select.subquery()))
            step.begin("Exporting", found.total)
        busy = []
        async for page in database.pages(scan, _OWNERS_AT_ONCE):
            busy += await write(scope, list(map(tuple, page)))
        await write_busy_sessions(busy)
    return counts


def _refusal(runs: list[Row]) -> StoreError:
    may_end = (
        " Give those that are under way more time with --wait-seconds." if any(map(run_rows.is_alive, runs)) else ""
    )
    return StoreError(
        f"The export would lack the rest of these runs: {backlog.named(runs)}. {backlog.HOW_TO_END_RUNS}{may_end} "
        "To export their sessions as they are, add --allow-unfinished (allow_unfinished=True)."
    )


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
            state = lines.state_fields(values, [item.update_time] * len(values))
            if isinstance(item, WholeSession):
                lines.write(
                    output, lines.session_fields(item.key, item.create_time, item.update_time, len(item.events)) | state
                )
                for row in item.events:
                    lines.write(output, codec.to_document(row))
                counts.update(sessions=1, events=len(item.events))
                progress.advance(1)
            elif item.scope is Scope.USER or with_app_state:
                lines.write(output, lines.owner_fields(item.scope, item.owner) | state)
                counts.update(shared_states=1)
    return counts


class _Written(NamedTuple):
    counts: Counter[str]
    unfinished: list[Row]


def _write(
    tx: Transaction, codec: Codec, scope: Scope, owners: Sequence[Owner], at_rest: bool, to: IO[bytes]
) -> _Written:
    to.seek(0)
    to.truncate()
    table = STATE_TABLES[scope]
    entries = table.by_owner(_DATED_ENTRIES[scope].rows(tx, owners))

    def state_of(owner: Owner) -> dict[str, Any]:
        times = [entry.update_time or 0.0 for entry in entries[owner]]
        return lines.state_fields(codec.decode_state(owner, entries[owner], table.prefix), times)

    if scope is not Scope.SESSION:
        for owner in owners:
            lines.write(to, lines.owner_fields(scope, owner) | state_of(owner))
        return _Written(Counter(shared_states=len(owners)), [])
    counts: Counter[str] = Counter()
    runs, unfinished = run_records.runs_by_session(tx, owners), []
    for head in _HEADS.rows(tx, owners):
        key = SessionKey.of(head)
        unfinished += (its_own := list(filter(run_rows.will_go_on, runs[key])))
        if its_own and at_rest:
            continue
        of_runs = {"runs": run_records.to_records(tx, codec, head, runs[key])} if runs[key] else {}
        lines.write(
            to, lines.session_fields(key, head.create_time, head.update_time, head.seq) | state_of(key) | of_runs
        )
        counts.update(sessions=1, events=head.seq)
        written = 0
        for event in all_events(tx, codec, key):
            lines.write(to, codec.to_document(event.row))
            written += 1
        if written != head.seq:
            raise UnreadableEventError(
                f"The {key} has {written} rows in store_events, not {head.seq}. Restore or delete it."
            )
    return _Written(counts, unfinished)
