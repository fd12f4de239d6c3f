"""Deletes all that one user has."""

import functools

import sqlalchemy as sa
from google.adk.artifacts.base_artifact_service import BaseArtifactService

from session_store.database.transaction import Statement, Transaction
from session_store.errors import DatabaseError
from session_store.events.ids import is_storable_id
from session_store.operations import paging
from session_store.operations.retention import saved_files
from session_store.operations.retention.artifacts import ArtifactFiles, Reach
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions import owned_rows, reading
from session_store.storage.store import Store
from session_store.telemetry.tracing import traced


@traced("erase_user")
async def erase_user(
    service: ColumnSessionService,
    *,
    user_id: str,
    app_name: str | None = None,
    artifact_service: BaseArtifactService | None = None,
    keep_files: bool = False,
    visible_rows_only: bool = False,
    vacuum: bool = True,
) -> dict[str, int]:
    """Deletes a user's sessions, events, runs and user state, in ADK's old tables too, and checks that none is left.

    Args:
        service: The store.
        user_id: The user.
        app_name: Only in this app. By default in all of them.
        artifact_service: Also delete every version of the user's files there, `user:` files included.
        keep_files: Go on without an artifact service even if the user's sessions have saved files.
        visible_rows_only: Go on even if row-level security may hide rows from this role.
        vacuum: Whether to rewrite a SQLite file at the end, while writers wait. Otherwise fragments of text can stay.

    Returns:
        How many `sessions` and `files` were deleted. `files` is 0 without an artifact service.

    Raises:
        InvalidInputError: An id is not valid, or files would be left behind. Nothing was deleted.
        EncryptionError: A key is missing, so it is not known whether files would be left behind.
        UpgradeError: An upgrade or a rollback keeps sessions from being read, and `keep_files` is not set.
        StoreError: Row-level security may hide rows. Or the artifact service failed, or something is still there
            afterwards: then call this again to finish.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    saved_files.check_choice(artifact_service, keep_files)
    store = await store_of(service)
    if not visible_rows_only:
        await store.require_every_row_to_delete()
    apps = [app_name] if app_name is not None else list(await store.apps_with_users())
    try:
        if artifact_service is not None:
            files = ArtifactFiles(store, artifact_service, Reach.USER if app_name is None else Reach.USER_IN_ONE_APP)
            counts = await _erase_with_files(files, user_id, apps)
        else:
            owners = [(app, user_id) for app in apps]
            for owner in () if keep_files else owners:
                with saved_files.asking_if_unreadable():
                    await store.browse(functools.partial(_require_no_files, store=store, owner=owner), owner)
            counts = {"sessions": sum([await store.erase(owner) for owner in owners]), "files": 0}
        await store.database.forget_deleted_data(vacuum=vacuum)
    except DatabaseError as error:
        raise DatabaseError(f"The user is not fully erased. {error}") from error
    return counts


@functools.cache
def _of_a_user(table: sa.Table) -> Statement:
    return owned_rows.keys_in(table).where(matching(table.c.app_name, table.c.user_id))


def _sessions_in(tx: Transaction, owner: Owner, *among: sa.Table) -> set[SessionKey]:
    return {SessionKey._make(row) for table in among for row in tx.rows(_of_a_user(table), where(owner))}


def _require_no_files(tx: Transaction, store: Store, owner: Owner) -> None:
    if pruned := _sessions_in(tx, owner, tables.files_to_delete):
        raise saved_files.refusal(f"An earlier prune has yet to delete the files of the {min(pruned)}")
    saved_files.require_none(tx, store.codec, sorted(_sessions_in(tx, owner, tables.events)), with_user_files=True)


async def _erase_with_files(files: ArtifactFiles, user: str, apps: list[str]) -> dict[str, int]:
    """Deletes the files before the rows. If this is cut off, the rows tell the next call where to look for files."""
    store, counts = files.store, {"sessions": 0, "files": 0}
    await store.require_usable()
    if files.reach is Reach.USER:
        with_state = await store.browse(lambda tx: reading.app_names(tx, tables.app_states))
        apps = sorted({*apps, *with_state, *filter(is_storable_id, await files.apps_of(user))})
    else:
        await files.require_user_files_apart(apps[0], user)

    async def known_sessions(app: str) -> set[SessionKey]:
        """Includes those that a prune has deleted without getting to their files."""
        among = tables.sessions, *tables.OF_A_SESSION, tables.files_to_delete
        return await store.browse(lambda tx: _sessions_in(tx, (app, user), *among), (app, user))

    async def delete_files(app: str, keys: set[SessionKey]) -> None:
        for key in sorted(keys):
            counts["files"] += await files.delete_of_session(key)
        counts["files"] += await files.delete_of_user(app, user)

    for app in apps:
        keys = await known_sessions(app) | await files.sessions_of(app, user)
        await delete_files(app, keys)
        while created_meanwhile := await known_sessions(app) - keys:
            await delete_files(app, created_meanwhile)
            keys |= created_meanwhile
        counts["sessions"] += await store.erase((app, user))
        await delete_files(app, keys)  # A run may have saved more in the meantime.
    return counts
