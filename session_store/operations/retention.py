"""Removes old sessions, and all that one user has."""

import asyncio
import datetime
import functools
import operator
import time

import sqlalchemy as sa
from google.adk.artifacts.base_artifact_service import BaseArtifactService

from session_store.database.lookups import ForKeys
from session_store.database.pacing import Pace
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, InvalidInputError
from session_store.events.ids import is_storable_id
from session_store.operations import paging
from session_store.operations.artifacts import Files
from session_store.operations.paging import SessionPosition
from session_store.operations.prune_notes import Note, Notes
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching, where
from session_store.storage.runs import run_rows
from session_store.storage.sessions import reading
from session_store.storage.sessions.records import SessionHead
from session_store.storage.store import DELETES_AT_ONCE
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

_interrupts = tables.interrupts.c
_OWNER = [_interrupts.app_name, _interrupts.user_id, _interrupts.session_id]
_WAITING = ForKeys(sa.select(*_OWNER).where(_interrupts.answered_seq == OPEN), *_OWNER)
_OF_A_USER = reading.HEADS.where(matching(*reading.SESSION_KEY[:2]))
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
    artifact_service: BaseArtifactService | None = None,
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
        artifact_service: Delete each deleted session's files there too, in all versions. `user:` files stay.

    Returns:
        How many `sessions` and `events` were deleted, or would be, and how many old sessions were spared because
        they are `waiting` on an interrupt or `became_active` meanwhile. If others were spared for a run that is
        running, abandoned or waiting its turn, `unfinished` counts them. With an artifact service, `files`
        counts the files, each once however many versions it has.

    Raises:
        InvalidInputError: The age is negative, the rate is not positive, or the app name is not a valid id.
        StoreError: The artifact service failed. The same call, made again, finishes the job.
    """
    paging.check_ids(app_name=app_name)
    if older_than < datetime.timedelta():
        raise InvalidInputError("older_than must not be negative.")
    pace, step, cutoff = Pace(max_events_per_second), Progress(progress), time.time() - older_than.total_seconds()
    store = await store_of(service)
    files = None if artifact_service is None else _PrunedFiles(Files(store, artifact_service), dry_run)
    bounds: paging.TimeBounds = {operator.lt: cutoff}
    counts = {"sessions": 0, "events": 0, "waiting": 0, "became_active": 0}

    def old_and_idle(
        tx: Transaction, app: str, after: SessionPosition | None
    ) -> tuple[list[SessionHead], list[SessionHead], list[SessionHead]]:
        """A batch of old sessions, those of them that no interrupt spares, and those that no run spares either."""
        old = paging.session_heads(tx, app, None, bounds, False, after, DELETES_AT_ONCE)
        waiting = set() if include_waiting else set(map(SessionKey.of, _WAITING.rows(tx, [head.key for head in old])))
        not_waiting = [head for head in old if head.key not in waiting]
        return old, not_waiting, [head for head in not_waiting if not run_rows.unfinished(tx, head.key)]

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
            after, deleted = SessionPosition.of(old[-1]), idle
            if files:
                await files.before_deleting(idle)
            if idle and not dry_run:
                started = time.monotonic()
                try:
                    deleted = list(await store.delete_unchanged(idle))
                except DatabaseError as error:
                    done = f"{counts['sessions']:,} sessions and {counts['events']:,} events"
                    raise DatabaseError(
                        f"Pruning stopped in the app {app!r}, after deleting {done}. {error}"
                    ) from error
                took = time.monotonic() - started
                if files:
                    await files.after_deleting()
                # Pauses for as long as the batch took: on SQLite, live traffic needs the same lock.
                await asyncio.sleep(took)
                await pace.after(sum(head.version.seq or 1 for head in deleted))
            step.advance(len(old))
            counts["sessions"] += len(deleted)
            counts["events"] += sum(head.version.seq for head in deleted)
            counts["waiting"] += len(old) - len(not_waiting)
            if unfinished := len(not_waiting) - len(idle):
                counts["unfinished"] = counts.get("unfinished", 0) + unfinished
            counts["became_active"] += len(idle) - len(deleted)
    if files:
        counts["files"] = await files.finish(app_name)
    return counts


class _PrunedFiles:
    """A note for each session that has files, then the session, then its files, then the note."""

    def __init__(self, files: Files, dry_run: bool) -> None:
        self._files, self._notes, self._dry_run = files, Notes(files), dry_run
        self._written: list[Note] = []
        self._would_go = 0

    async def before_deleting(self, heads: list[SessionHead]) -> None:
        for head in heads:
            names = await self._files.of_session(head.key)
            self._would_go += len(names)
            if names and not self._dry_run:
                self._written.append(await self._notes.write(head))

    async def after_deleting(self) -> None:
        while self._written:
            await self._notes.settle(self._written.pop(), is_ours=True)

    async def finish(self, app_name: str | None) -> int:
        """Does what earlier prunes left undone. Returns the number of files in all."""
        left = [note for note in await self._notes.left_over() if app_name in (None, note.key.app_name)]
        if self._dry_run:
            gone = [key for key in {note.key for note in left} if not await self._files.head(key)]
            return self._would_go + sum([len(await self._files.of_session(key)) for key in gone])
        for note in left:
            await self._notes.settle(note, is_ours=False)
        return self._files.deleted


def _count_old(tx: Transaction, app: str, cutoff: float) -> int:
    [found] = tx.rows(_COUNT_OLD, {"app": app, "cutoff": cutoff})
    return int(found.total)


class Erased(int):
    """The number of sessions that `erase_user` deleted.

    Attributes:
        files: How many files it deleted, each counted once however many versions it had.
    """

    files: int = 0


@traced("erase_user")
async def erase_user(
    service: ColumnSessionService,
    *,
    user_id: str,
    app_name: str | None = None,
    artifact_service: BaseArtifactService | None = None,
) -> Erased:
    """Deletes a user's sessions, events, runs and user state, in ADK's old tables too.

    Args:
        service: The store.
        user_id: The user.
        app_name: Only in this app. By default in all of them.
        artifact_service: Delete the files of the user's sessions and the `user:` files there too, in all versions.

    Returns:
        The number of sessions that were deleted, as an `int` that also has the number of `files`.

    Raises:
        InvalidInputError: The user id or the app name is not a valid id.
        UpgradeError: An artifact service is given while an upgrade or a rollback keeps sessions from being listed.
        StoreError: The artifact service failed. The same call, made again, finishes the job.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    store = await store_of(service)
    apps = [app_name] if app_name is not None else list(await store.apps_with_users())
    try:
        if artifact_service is None:
            return Erased(sum([await store.erase((app, user_id)) for app in apps]))
        return await _erase_with_files(Files(store, artifact_service), user_id, apps, all_apps=app_name is None)
    except DatabaseError as error:
        raise DatabaseError(f"The user is not fully erased. {error}") from error


async def _erase_with_files(files: Files, user: str, apps: list[str], *, all_apps: bool) -> Erased:
    """Files go first: until they are gone, the rows are what tells a second call where to look."""
    store, notes, sessions = files.store, Notes(files), 0
    await store.require_usable()
    places = await files.places_of(user, apps)
    noted = [note for note in await notes.left_over() if note.key.user_id == user]
    for note in noted:
        places.setdefault(note.key.app_name, set()).add(note.key.session_id)
    if all_apps:
        with_state = await store.browse(lambda tx: reading.app_names(tx, tables.app_states))
        apps = sorted({*apps, *with_state, *filter(is_storable_id, places)})

    async def stored(app: str) -> set[SessionKey]:
        rows = await store.browse(lambda tx: tx.rows(_OF_A_USER, where((app, user))), (app, user))
        return set(map(SessionKey.of, rows))

    async def delete_files(app: str, keys: set[SessionKey]) -> None:
        for key in sorted(keys):
            await files.delete_of_session(key, whole_user=True)
        await files.delete_of_user(app, user)

    for app in apps:
        keys = await stored(app) | {SessionKey(app, user, id) for id in places.get(app, ())}
        await delete_files(app, keys)
        while late := await stored(app) - keys:
            await delete_files(app, late)
            keys |= late
        sessions += await store.erase((app, user))
        await delete_files(app, keys)  # What a run has saved in the meantime.
        for note in noted:
            if note.key.app_name == app:
                await notes.remove(note)
    erased = Erased(sessions)
    erased.files = files.deleted
    return erased
