"""Finds and deletes the files that an ADK artifact service keeps for a session or a user."""

import asyncio
import contextlib
import enum
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.artifacts.in_memory_artifact_service import InMemoryArtifactService
from google.adk.errors.input_validation_error import InputValidationError

from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError, StoreError
from session_store.operations.retention.folder import ArtifactFolder, count_files
from session_store.operations.retention.saved_files import USER_PREFIX
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions import reading
from session_store.storage.store import Store

logger = logging.getLogger("session_store")
_ANY_APP = "any"


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """Names only the error's class, because the service's own message may hold a signed URL."""
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        reason = type(error).__name__ + (f": {error.strerror}" if isinstance(error, OSError) and error.errno else "")
        raise StoreError(
            f"The artifact service could not {what} ({reason}). Fix that, and run this again to finish."
        ) from error


class Reach(enum.Enum):
    """What is being deleted. A file is spared if it may also belong to a session beyond that."""

    SESSIONS = enum.auto()
    USER_IN_ONE_APP = enum.auto()
    USER = enum.auto()


class ArtifactFiles:
    """The `delete_` methods return how many files they deleted. A file with several versions counts once."""

    def __init__(self, store: Store, service: BaseArtifactService, reach: Reach) -> None:
        if not isinstance(service, BaseArtifactService):
            raise InvalidInputError("artifact_service must be one of ADK's, such as FileArtifactService(folder).")
        self.store, self.service, self.reach = store, service, reach
        self._folder = ArtifactFolder(service.root_dir) if isinstance(service, FileArtifactService) else None

    async def session_exists(self, key: SessionKey) -> bool:
        return await self.store.browse(lambda tx: tx.first(reading.THIS_HEAD, key.where), key) is not None

    async def count_of_session(self, key: SessionKey) -> int:
        names, folders = await self._of_session(key)
        return max(len(names), await asyncio.to_thread(count_files, folders))

    async def _of_session(self, key: SessionKey) -> tuple[list[str], list[Path]]:
        """Its files as the service names them, and its folders on disk."""
        with _failing_as(f"list the files of {key}"):
            own, shared = (self._folder.of_session(app, key) if self._folder else [] for app in (key.app_name, None))
            namesakes = await self._in_other_apps(key) if shared and self.reach is not Reach.USER else []
            # ADK's listing includes the user's files, and `FileArtifactService` omits the `user:` of some of those.
            listed = [
                name
                for name in await self._listed(*key)
                if not name.startswith(USER_PREFIX) and await self.service.list_versions(**key._asdict(), filename=name)
            ]
            names = [name for name in listed if not await self._may_belong_to_another(key, name, namesakes)]
        if names != listed:  # A folder holds a file that is spared.
            return names, []
        return names, own if namesakes else own + shared

    async def delete_of_session(self, key: SessionKey) -> int:
        """Stops if a new session has taken the id, unless the user is being erased."""

        async def is_taken() -> bool:
            return self.reach is Reach.SESSIONS and await self.session_exists(key)

        names, folders = await self._of_session(key)
        for deleted, name in enumerate(names):
            if await is_taken():
                return deleted
            await self._delete(*key, name, whose=str(key))
        return len(names) + (await self._remove(folders, whose=str(key)) if folders and not await is_taken() else 0)

    async def delete_of_user(self, app: str, user: str) -> int:
        whose = f"user {user!r} (app {app!r})"
        with _failing_as(f"list the files of {whose}"):
            names = {USER_PREFIX + name.removeprefix(USER_PREFIX) for name in await self._listed(app, user, None)}
            folders = [*self._folder.of_user(app, user), *self._folder.of_user(None, user)] if self._folder else []
        for name in sorted(names):
            await self._delete(app, user, None, name, whose=whose)
        return len(names) + await self._remove(folders, whose=whose)

    async def require_user_files_apart(self, app: str, user: str) -> None:
        """For an erasure in one app."""
        with _failing_as(f"list the files of user {user!r}"):
            folders = self._folder.of_user(None, user) if self._folder else []
        if count_files(folders) and (others := await self._in_other_apps((app, user))):
            raise InvalidInputError(
                f"The files in {folders[0]} were saved without an app's name, and may also be those of the app "
                f"{others[0].app_name!r}. Leave out --app to erase the user everywhere, or first move or remove them."
            )

    async def _in_other_apps(self, owner: Owner) -> list[SessionKey]:
        """For each other app, a session that has the same user, or the same user and id."""
        select = reading.HEADS.where(matching(*reading.SESSION_KEY[: len(owner)])).limit(1)

        def find(tx: Transaction) -> list[SessionKey]:
            apps = (app for app in reading.app_names(tx, tables.sessions) if app != owner[0])
            return [SessionKey.of(row) for app in apps for row in tx.rows(select, where((app, *owner[1:])))]

        return await self.store.browse(find)

    async def _remove(self, folders: list[Path], *, whose: str) -> int:
        """What the service has left on disk."""
        if not (self._folder and folders):
            return 0
        with _failing_as(f"delete a file of {whose}"):
            up_to = "sessions" if self.reach is Reach.SESSIONS else "users"
            return await asyncio.to_thread(self._folder.remove, folders, up_to)

    async def _listed(self, app: str, user: str, session: str | None) -> list[str]:
        try:
            return await self.service.list_artifact_keys(app_name=app, user_id=user, session_id=session)
        except InputValidationError as error:
            # The service cannot have saved files under such an id. Raising would stop every later prune here.
            logger.warning("The artifact service refuses an id, so no files are looked for under it: %r", str(error))
            return []

    async def _delete(self, app: str, user: str, session: str | None, name: str, *, whose: str) -> None:
        with _failing_as(f"delete a file of {whose}"):
            await self.service.delete_artifact(app_name=app, user_id=user, session_id=session, filename=name)
            if await self.service.list_versions(app_name=app, user_id=user, session_id=session, filename=name):
                raise StoreError(
                    f"The artifact service still has a file of {whose} after deleting it. "
                    "Stop whatever writes it, and run this again to finish."
                )

    async def _may_belong_to_another(self, key: SessionKey, name: str, namesakes: list[SessionKey]) -> bool:
        """Cloud Storage joins ids with slashes, so it lists the file `f` of session `a/b` as `b/f` of session `a`.

        And `namesakes`, the sessions with the same user and id in other apps, may have the very same folder.
        """
        parts, owners = "/".join([*key, name]).split("/"), [(other, name) for other in namesakes]
        for a, b, c in itertools.combinations(range(1, len(parts)), 3):
            other, its_name = SessionKey(*map("/".join, (parts[:a], parts[a:b], parts[b:c]))), "/".join(parts[c:])
            is_a_user_file = other.session_id == "user" and its_name.startswith(USER_PREFIX)
            is_deleted_too = other == key if self.reach is Reach.SESSIONS else other[:2] == key[:2]
            if not is_deleted_too and other.is_storable and (is_a_user_file or await self.session_exists(other)):
                owners.append((other, its_name))
        for other, its_name in owners:
            if (address := await self._address(key, name)) and address == await self._address(other, its_name):
                logger.warning("A file that is listed for %s is left, because it may be that of %s.", key, other)
                return True
        return False

    async def _address(self, key: SessionKey, name: str) -> str | None:
        with contextlib.suppress(InputValidationError):
            if version := await self.service.get_artifact_version(**key._asdict(), filename=name):
                return version.canonical_uri
        return None

    # ADK's interface cannot list apps or sessions, so these read the memory or the folder of the two services that
    # allow it.

    async def apps_of(self, user: str) -> set[str]:
        """Those in which the user has files, whether or not the store knows them."""
        if self._folder is None:
            return {key.app_name for key in self._in_memory(user)}
        with _failing_as(f"list the files of user {user!r}"):
            # The layout that all apps share names none, and any name reaches it.
            nameless = {_ANY_APP} if self._folder.has_in_shared_layout(user) else set()
            return nameless.union(await asyncio.to_thread(self._folder.apps_of, user))

    async def sessions_of(self, app: str, user: str) -> set[SessionKey]:
        """The same for sessions."""
        if self._folder is None:
            return {key for key in self._in_memory(user) if key.app_name == app}
        with _failing_as(f"list the files of user {user!r}"):
            found = [await asyncio.to_thread(self._folder.sessions_of, each, user) for each in (app, None)]
        return {SessionKey(app, user, id) for ids in found for id in ids}

    def _in_memory(self, user: str) -> list[SessionKey]:
        paths = self.service.artifacts if isinstance(self.service, InMemoryArtifactService) else ()
        keys = (SessionKey._make(map(unquote, path.split("/")[:3])) for path in paths)
        return [key for key in keys if key.user_id == user]
