"""Deletes all that one user has."""

import sqlalchemy as sa
from google.adk.artifacts.base_artifact_service import BaseArtifactService

from session_store.errors import DatabaseError
from session_store.events.ids import is_storable_id
from session_store.operations import paging
from session_store.operations.retention.artifacts import ArtifactFiles
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching, where
from session_store.storage.sessions import reading
from session_store.telemetry.tracing import traced

_SESSIONS_OF_A_USER = reading.HEADS.where(matching(*reading.SESSION_KEY[:2]))
_pruned = tables.files_to_delete.c
_PRUNED_OF_A_USER = sa.select(*_pruned).where(matching(_pruned.app_name, _pruned.user_id))


@traced("erase_user")
async def erase_user(
    service: ColumnSessionService,
    *,
    user_id: str,
    app_name: str | None = None,
    artifact_service: BaseArtifactService | None = None,
) -> dict[str, int]:
    """Deletes a user's sessions, events, runs and user state, in ADK's old tables too.

    Args:
        service: The store.
        user_id: The user.
        app_name: Only in this app. By default in all of them.
        artifact_service: Also delete every version of the user's files there, `user:` files included.

    Returns:
        How many `sessions` and `files` were deleted. `files` is 0 without an artifact service.

    Raises:
        InvalidInputError: The user id or the app name is not a valid id.
        UpgradeError: An artifact service is given while an upgrade or a rollback keeps sessions from being listed.
        StoreError: The artifact service failed. Call this again to finish.
    """
    paging.check_ids(app_name=app_name, user_id=user_id)
    store = await store_of(service)
    apps = [app_name] if app_name is not None else list(await store.apps_with_users())
    try:
        if artifact_service is None:
            return {"sessions": sum([await store.erase((app, user_id)) for app in apps]), "files": 0}
        return await _erase_with_files(ArtifactFiles(store, artifact_service), user_id, apps, all_apps=app_name is None)
    except DatabaseError as error:
        raise DatabaseError(f"The user is not fully erased. {error}") from error


async def _erase_with_files(files: ArtifactFiles, user: str, apps: list[str], *, all_apps: bool) -> dict[str, int]:
    """Deletes the files before the rows. If this is cut off, the rows tell the next call where to look for files."""
    store, counts = files.store, {"sessions": 0, "files": 0}
    await store.require_usable()
    places = await files.places_of(user, apps)
    if all_apps:
        with_state = await store.browse(lambda tx: reading.app_names(tx, tables.app_states))
        apps = sorted({*apps, *with_state, *filter(is_storable_id, places)})

    async def known_sessions(app: str) -> set[SessionKey]:
        """Includes those that a prune has deleted without getting to their files."""
        selects, owner = (_SESSIONS_OF_A_USER, _PRUNED_OF_A_USER), (app, user)
        rows = await store.browse(lambda tx: [row for each in selects for row in tx.rows(each, where(owner))], owner)
        return set(map(SessionKey.of, rows))

    async def delete_files(app: str, keys: set[SessionKey]) -> None:
        for key in sorted(keys):
            counts["files"] += await files.delete_of_session(key, whole_user=True)
        counts["files"] += await files.delete_of_user(app, user)

    for app in apps:
        keys = await known_sessions(app) | {SessionKey(app, user, id) for id in places.get(app, ())}
        await delete_files(app, keys)
        while created_meanwhile := await known_sessions(app) - keys:
            await delete_files(app, created_meanwhile)
            keys |= created_meanwhile
        counts["sessions"] += await store.erase((app, user))
        await delete_files(app, keys)  # A run may have saved more in the meantime.
    return counts
