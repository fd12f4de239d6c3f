"""Deletes old sessions.

A session's files can only be deleted after it, because it may become active until the last moment. So the transaction
that deletes it leaves a row in `store_files_to_delete`, by which the next prune finds the files if this one is killed.
"""

import asyncio
import datetime
import functools
import itertools
import operator
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import sqlalchemy as sa
from google.adk.artifacts.base_artifact_service import BaseArtifactService

from session_store.database.lookups import ForKeys, KeyScan
from session_store.database.pacing import Pace
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, InvalidInputError
from session_store.operations import paging
from session_store.operations.retention import saved_files
from session_store.operations.retention.artifacts import ArtifactFiles, Reach
from session_store.operations.retention.old_runs import prune_runs
from session_store.operations.sessions import SessionPosition, session_heads
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.sessions import owned_rows, reading
from session_store.storage.sessions.deleting import EVENTS_DELETED_AT_ONCE
from session_store.storage.sessions.records import SessionHead
from session_store.storage.store import DELETES_AT_ONCE, Store
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

_interrupts = tables.interrupts.c
_OWNER = [_interrupts.app_name, _interrupts.user_id, _interrupts.session_id]
_WAITING = ForKeys(sa.select(*_OWNER).where(_interrupts.answered_seq == OPEN), *_OWNER)
_DECIDED_IN = owned_rows.key_columns(tables.decisions)
_DECISIONS = ForKeys(sa.select(*_DECIDED_IN, sa.func.count().label("total")).group_by(*_DECIDED_IN), *_DECIDED_IN)
_COUNT_OLD = sa.select(sa.func.count().label("total")).where(
    matching(tables.sessions.c.app_name), tables.sessions.c.update_time < sa.bindparam("cutoff")
)
_EXISTING = ForKeys(reading.HEADS, *reading.SESSION_KEY)
_DELETE_ORPHANED_JOURNAL = tables.journal.delete().where(
    journal_rows.OF_SESSION, ~sa.exists().where(reading.THIS_SESSION)
)
_JOURNALS_AT_ONCE = 256


class _Batch(NamedTuple):
    old: list[SessionHead]
    # Those of them without an open interrupt.
    not_waiting: list[SessionHead]
    # Those without an unfinished run either.
    idle: list[SessionHead]


@traced("prune")
async def prune(
    service: ColumnSessionService,
    *,
    older_than: datetime.timedelta | None = None,
    runs_older_than: datetime.timedelta | None = None,
    app_name: str | None = None,
    include_waiting: bool = False,
    dry_run: bool = False,
    max_events_per_second: float | None = None,
    progress: OnProgress | None = None,
    artifact_service: BaseArtifactService | None = None,
    keep_files: bool = False,
    visible_rows_only: bool = False,
) -> dict[str, int]:
    """Deletes old sessions in short batches, with their copies in ADK's tables. User and app state stay.

    Args:
        service: The store.
        older_than: Delete the sessions whose last event is older than this.
        runs_older_than: In the sessions that stay, delete the runs that ended this long ago, with their journals.
            [Those that are still needed](operations.md#old-runs) stay.
        app_name: Only this app's sessions.
        include_waiting: Whether to delete sessions with an open interrupt too.
        dry_run: Count, and delete nothing.
        max_events_per_second: Delete no faster than this. A run, or a session without events, counts as one event.
        progress: Called with the name of the current step, how many sessions are done, and their total.
        artifact_service: Also delete every version of the deleted sessions' files there. `user:` files stay.
        keep_files: Go on without an artifact service even if old sessions have saved files.
        visible_rows_only: Go on even if row-level security may hide rows from this role.

    Returns:
        Always the same counts. `sessions`, `events`, `decisions`, `files` and old `runs` were deleted, or would be in a
        dry run. The others are old sessions that were spared: `waiting` have an open interrupt, `unfinished` have a
        run that has not ended, and `became_active` were used during the prune.

    Raises:
        InvalidInputError: No age is given or one is negative, the rate is not positive, the app name is not a
            valid id, or files would be left behind.
        EncryptionError: A key is missing, so it is not known whether files would be left behind.
        StoreError: Row-level security may hide rows. Or the artifact service failed, or deleted rows are still there:
            then call this again to finish.
    """
    paging.check_ids(app_name=app_name)
    if not (ages := [age for age in (older_than, runs_older_than) if age is not None]):
        raise InvalidInputError("Give --older-than (older_than=), --runs-older-than (runs_older_than=), or both.")
    if min(ages) < datetime.timedelta():
        raise InvalidInputError("older_than and runs_older_than must not be negative.")
    saved_files.check_choice(artifact_service, keep_files)
    pace, step, now = Pace(max_events_per_second), Progress(progress), time.time()
    store = await store_of(service)
    if not visible_rows_only:
        await store.require_every_row_to_delete()
    files = None if artifact_service is None else ArtifactFiles(store, artifact_service, Reach.SESSIONS)
    counts = dict.fromkeys(
        ["sessions", "events", "decisions", "files", "runs", "waiting", "unfinished", "became_active"], 0
    )
    if older_than is not None:
        cutoff = now - older_than.total_seconds()
        await _prune_sessions(
            store,
            counts,
            cutoff,
            app_name,
            files,
            pace,
            step,
            include_waiting=include_waiting,
            keep_files=keep_files,
            dry_run=dry_run,
            has_a_total=progress is not None,
        )
    if runs_older_than is not None:
        step.begin("Pruning runs")
        counts["runs"] = await prune_runs(store, app_name, now - runs_older_than.total_seconds(), pace, dry_run)
    if not (dry_run or visible_rows_only):
        await _delete_journals_without_a_session(store, app_name)
    if not dry_run:
        await store.database.forget_deleted_data()
    return counts


async def _prune_sessions(
    store: Store,
    counts: dict[str, int],
    cutoff: float,
    app_name: str | None,
    files: ArtifactFiles | None,
    pace: Pace,
    step: Progress,
    *,
    include_waiting: bool,
    keep_files: bool,
    dry_run: bool,
    has_a_total: bool,
) -> None:
    await store.catch_up(() if app_name is None else (app_name,), pace, step)
    apps = [app_name] if app_name is not None else await store.browse(lambda tx: reading.app_names(tx, tables.sessions))
    total = await store.browse(lambda tx: sum(_count_old(tx, app, cutoff) for app in apps)) if has_a_total else 0
    refuses_files = files is None and not keep_files
    batches = functools.partial(_old_sessions, store, apps, cutoff, include_waiting, refuses_files)
    if refuses_files:
        async for origins in _left_by_earlier_prunes(store, app_name):
            raise saved_files.refusal(f"An earlier prune has yet to delete the files of the {min(origins)}")
    if refuses_files and not dry_run:  # All are looked at first, so that a refusal deletes nothing.
        step.begin("Looking for files", total)
        async for batch in batches():
            step.advance(len(batch.old))
    step.begin("Pruning", total)
    async for old, not_waiting, idle in batches():
        deleted = idle
        decided = await store.browse(functools.partial(_DECISIONS.rows, keys=[head.key for head in idle]))
        if idle and not dry_run:
            started = time.monotonic()
            try:
                deleted = list(await store.delete_unchanged(idle, files is not None))
            except DatabaseError as error:
                app, done = old[0].key.app_name, f"{counts['sessions']:,} sessions and {counts['events']:,} events"
                raise DatabaseError(f"Pruning stopped in the app {app!r}, after deleting {done}. {error}") from error
            # On SQLite, live traffic needs the same lock. Leave it free for as long as the batch held it.
            await asyncio.sleep(time.monotonic() - started)
            await pace.after(sum(head.version.seq or 1 for head in deleted))
        if files and deleted:
            counts["files"] += await _delete_files(files, {h.key: h.version.origin for h in deleted}, dry_run)
        step.advance(len(old))
        counts["sessions"] += len(deleted)
        counts["events"] += sum(head.version.seq for head in deleted)
        gone = {head.key for head in deleted}
        counts["decisions"] += sum(row.total for row in decided if SessionKey.of(row) in gone)
        counts["waiting"] += len(old) - len(not_waiting)
        counts["unfinished"] += len(not_waiting) - len(idle)
        counts["became_active"] += len(idle) - len(deleted)
    if files:
        async for origins in _left_by_earlier_prunes(store, app_name):
            if dry_run:  # If a new session has the id, the files are either kept or counted already.
                origins = {key: origin for key, origin in origins.items() if not await files.session_exists(key)}
            counts["files"] += await _delete_files(files, origins, dry_run)


async def _old_sessions(
    store: Store, apps: list[str], cutoff: float, include_waiting: bool, refuses_files: bool
) -> AsyncIterator[_Batch]:
    def next_batch(tx: Transaction, app: str, after: SessionPosition | None) -> _Batch:
        old = session_heads(tx, app, None, {operator.lt: cutoff}, False, after, DELETES_AT_ONCE)
        sizes = itertools.accumulate(head.version.seq for head in old)
        old = old[: max(1, sum(size <= EVENTS_DELETED_AT_ONCE for size in sizes))]
        waiting = set() if include_waiting else set(map(SessionKey.of, _WAITING.rows(tx, [head.key for head in old])))
        not_waiting = [head for head in old if head.key not in waiting]
        idle = [head for head in not_waiting if not run_rows.unfinished(tx, head.key)]
        if refuses_files:
            with saved_files.asking_if_unreadable():
                saved_files.require_none(tx, store.codec, [head.key for head in idle], with_user_files=False)
        return _Batch(old, not_waiting, idle)

    for app in apps:
        after = None
        while (batch := await store.browse(functools.partial(next_batch, app=app, after=after))).old:
            yield batch
            after = SessionPosition.of(batch.old[-1])


async def _delete_files(files: ArtifactFiles, origins: dict[SessionKey, int], dry_run: bool) -> int:
    """Deletes these sessions' files, and then their rows in `store_files_to_delete`. Returns the number of files."""
    if dry_run:
        return sum([await files.count_of_session(key) for key in origins])
    deleted = sum([await files.delete_of_session(key) for key in origins])
    await files.store.forget_files(origins)
    return deleted


async def _left_by_earlier_prunes(store: Store, app_name: str | None) -> AsyncIterator[dict[SessionKey, int]]:
    table = tables.files_to_delete
    select = sa.select(table) if app_name is None else sa.select(table).where(matching(table.c.app_name))
    scan = KeyScan(select, list(table.primary_key), store.database.dialect.name)
    async for page in store.database.pages(scan, DELETES_AT_ONCE, {"app": app_name}):
        yield {SessionKey.of(row): row.session_origin for row in page}


async def _delete_journals_without_a_session(store: Store, app_name: str | None) -> None:
    """0.2.0 leaves them behind when it deletes a session, with the request and the results of its last run."""
    columns = owned_rows.key_columns(tables.journal)
    select = owned_rows.keys_in(tables.journal).where(*([] if app_name is None else [matching(columns[0])]))

    def delete(tx: Transaction, keys: list[SessionKey]) -> None:
        existing = set(map(SessionKey.of, _EXISTING.rows(tx, keys)))
        tx.execute_many(_DELETE_ORPHANED_JOURNAL, [key.where for key in keys if key not in existing])

    scan = KeyScan(select, columns, store.database.dialect.name)
    async for page in store.database.pages(scan, _JOURNALS_AT_ONCE, {"app": app_name}):
        await store.database.write(functools.partial(delete, keys=list(map(SessionKey.of, page))))


def _count_old(tx: Transaction, app: str, cutoff: float) -> int:
    [found] = tx.rows(_COUNT_OLD, {"app": app, "cutoff": cutoff})
    return int(found.total)
