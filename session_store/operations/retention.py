"""Removes old sessions, and all that one user has."""

import asyncio
import datetime
import functools
import operator
import time

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, InvalidInputError
from session_store.operations import paging
from session_store.operations.paging import SessionPosition
from session_store.pacing import Pace
from session_store.progress import OnProgress, Progress
from session_store.service import ColumnSessionService, store_of
from session_store.storage import reading, session_runs, tables
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import SessionKey, matching
from session_store.storage.records import SessionHead
from session_store.storage.store import DELETES_AT_ONCE
from session_store.tracing import traced

_interrupts = tables.interrupts.c
_OWNER = [_interrupts.app_name, _interrupts.user_id, _interrupts.session_id]
_WAITING = ForKeys(sa.select(*_OWNER).where(_interrupts.answered_seq == OPEN), *_OWNER)
_COUNT_OLD = sa.select(sa.func.count().label("total")).where(
    matching(tables.sessions.c.app_name), tables.sessions.c.update_time < sa.bindparam("cutoff")
)


@traced("prune")
async def prune(
    service: ColumnSessionService,
    *,
    older_than: datetime.timedelta,
    app_name: str | None = None,
    include_waiting: bool = False,
    dry_run: bool = False,
    max_events_per_second: float | None = None,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Deletes old sessions in short batches, with their copies in ADK's tables. User and app state stay.

    Args:
        service: The store.
        older_than: The least age of a session's last event.
        app_name: Only this app's sessions.
        include_waiting: Whether to delete sessions with an open interrupt too.
        dry_run: Count, and delete nothing.
        max_events_per_second: A limit on the deletions, in which an empty session counts as one event.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        How many `sessions` and `events` were deleted, or would be, and how many old sessions were spared because
        they are `waiting` on an interrupt or `became_active` meanwhile. If others were spared for a run that is
        running, abandoned or waiting its turn, `unfinished` counts them.

    Raises:
        InvalidInputError: The age is negative, the rate is not positive, or the app name is not a valid id.
    """
    paging.check_ids(app_name=app_name)
    if older_than < datetime.timedelta():
        raise InvalidInputError("older_than must not be negative.")
    pace, step, cutoff = Pace(max_events_per_second), Progress(progress), time.time() - older_than.total_seconds()
    store = await store_of(service)
    bounds: paging.TimeBounds = {operator.lt: cutoff}
    counts = {"sessions": 0, "events": 0, "waiting": 0, "became_active": 0}

    def old_and_idle(
        tx: Transaction, app: str, after: SessionPosition | None
    ) -> tuple[list[SessionHead], list[SessionHead], list[SessionHead]]:
        """A batch of old sessions, those of them that no interrupt spares, and those that no run spares either."""
        old = paging.session_heads(tx, app, None, bounds, False, after, DELETES_AT_ONCE)
        waiting = set() if include_waiting else set(map(SessionKey.of, _WAITING.rows(tx, [head.key for head in old])))
        not_waiting = [head for head in old if head.key not in waiting]
        return old, not_waiting, [head for head in not_waiting if not session_runs.unfinished(tx, head)]

    await store.catch_up(() if app_name is None else (app_name,), pace, step)
    apps = [app_name] if app_name is not None else await store.browse(lambda tx: reading.app_names(tx, tables.sessions))
    if progress:
        step.begin("Pruning", await store.browse(lambda tx: sum(_count_old(tx, app, cutoff) for app in apps)))
    for app in apps:
        after = None
        while True:
            old, not_waiting, idle = await store.browse(functools.partial(old_and_idle, app=app, after=after))
            if not old:
                break
            after, started, deleted = SessionPosition.of(old[-1]), time.monotonic(), idle
            if idle and not dry_run:
                try:
                    deleted = list(await store.delete_unchanged(idle))
                except DatabaseError as error:
                    done = f"{counts['sessions']:,} sessions and {counts['events']:,} events"
                    raise DatabaseError(
                        f"Pruning stopped in the app {app!r}, after deleting {done}. {error}"
                    ) from error
                # Pauses for as long as the batch took: on SQLite, live traffic needs the same lock.
                await asyncio.sleep(time.monotonic() - started)
                await pace.after(sum(head.revision.seq or 1 for head in deleted))
            step.advance(len(old))
            counts["sessions"] += len(deleted)
            counts["events"] += sum(head.revision.seq for head in deleted)
            counts["waiting"] += len(old) - len(not_waiting)
            if unfinished := len(not_waiting) - len(idle):
                counts["unfinished"] = counts.get("unfinished", 0) + unfinished
            counts["became_active"] += len(idle) - len(deleted)
    return counts


def _count_old(tx: Transaction, app: str, cutoff: float) -> int:
    [found] = tx.rows(_COUNT_OLD, {"app": app, "cutoff": cutoff})
    return int(found.total)


@traced("erase_user")
async def erase_user(service: ColumnSessionService, *, user_id: str, app_name: str | None = None) -> int:
    """Deletes a user's sessions, events, runs and user state, in ADK's old tables too.

    Args:
        service: The store.
        user_id: The user.
        app_name: Only in this app. By default in all of them.

    Returns:
        The number of sessions that were deleted.

    Raises:
        InvalidInputError: The user id or the app name is not a valid id.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    store = await store_of(service)
    apps = [app_name] if app_name is not None else await store.apps_with_users()
    try:
        return sum([await store.erase((app, user_id)) for app in apps])
    except DatabaseError as error:
        raise DatabaseError(f"The user is not fully erased. {error}") from error
