"""Finds and deletes the files that an ADK artifact service keeps for a session or a user."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.artifacts.in_memory_artifact_service import InMemoryArtifactService
from google.adk.errors.input_validation_error import InputValidationError

from session_store.errors import InvalidInputError, StoreError
from session_store.storage.owners import SessionKey
from session_store.storage.sessions import reading
from session_store.storage.store import Store

logger = logging.getLogger("session_store")
_USER_PREFIX = "user:"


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


class ArtifactFiles:
    """The `delete_` methods return how many files they deleted. A file with several versions counts once."""

    def __init__(self, store: Store, service: BaseArtifactService) -> None:
        if not isinstance(service, BaseArtifactService):
            raise InvalidInputError("artifact_service must be one of ADK's, such as FileArtifactService(folder).")
        self.store, self.service = store, service

    async def session_exists(self, key: SessionKey) -> bool:
        return await self.store.browse(lambda tx: tx.first(reading.THIS_HEAD, key.where), key) is not None

    async def of_session(self, key: SessionKey, *, whole_user: bool = False) -> list[str]:
        """ADK's listing includes the user's files, and `FileArtifactService` omits the `user:` of some of those."""
        with _failing_as(f"list the files of {key}"):
            return [
                name
                for name in await self._listed(*key)
                if not name.startswith(_USER_PREFIX)
                and await self.service.list_versions(**key._asdict(), filename=name)
                and not await self._may_belong_to_another(key, name, whole_user)
            ]

    async def delete_of_session(self, key: SessionKey, *, whole_user: bool = False) -> int:
        """Stops if a new session has taken the id, unless the whole user is being erased."""
        names = await self.of_session(key, whole_user=whole_user)
        for deleted, name in enumerate(names):
            if not whole_user and await self.session_exists(key):
                return deleted
            await self._delete(*key, name, whose=str(key))
        return len(names)

    async def delete_of_user(self, app: str, user: str) -> int:
        whose = f"user {user!r} (app {app!r})"
        with _failing_as(f"list the files of {whose}"):
            names = {_USER_PREFIX + name.removeprefix(_USER_PREFIX) for name in await self._listed(app, user, None)}
        for name in sorted(names):
            await self._delete(app, user, None, name, whose=whose)
        return len(names)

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

    async def _may_belong_to_another(self, key: SessionKey, name: str, whole_user: bool) -> bool:
        """Cloud Storage joins ids with slashes, so it lists the file `f` of session `a/b` as `b/f` of session `a`."""
        parts = "/".join([*key, name]).split("/")
        for a, b, c in itertools.combinations(range(1, len(parts)), 3):
            other, its_name = SessionKey(*map("/".join, (parts[:a], parts[a:b], parts[b:c]))), "/".join(parts[c:])
            is_a_user_file = other.session_id == "user" and its_name.startswith(_USER_PREFIX)
            is_deleted_too = other[:2] == key[:2] if whole_user else other == key
            if is_deleted_too or not other.is_storable or not (is_a_user_file or await self.session_exists(other)):
                continue
            if (address := await self._address(key, name)) and address == await self._address(other, its_name):
                logger.warning("A file that is listed for %s is left, because it may be that of %s.", key, other)
                return True
        return False

    async def _address(self, key: SessionKey, name: str) -> str | None:
        with contextlib.suppress(InputValidationError):
            if version := await self.service.get_artifact_version(**key._asdict(), filename=name):
                return version.canonical_uri
        return None

    async def places_of(self, user: str, apps: list[str]) -> dict[str, set[str]]:
        """The apps and session ids under which the user may have files, whether or not the store knows them.

        ADK's interface cannot list those, so this reads the memory or the folder of the two services that allow it.
        """
        places: dict[str, set[str]] = {}
        if isinstance(self.service, InMemoryArtifactService):
            for path in self.service.artifacts:
                app, owner, session, *_ = map(unquote, path.split("/"))
                if owner == user:
                    places.setdefault(app, set()).add(session)
        elif isinstance(self.service, FileArtifactService) and ".." not in Path(user).parts and not Path(user).anchor:
            with _failing_as(f"list the files of user {user!r}"):
                places = await asyncio.to_thread(_places_on_disk, self.service.root_dir, user, apps)
        return places


def _places_on_disk(root: Path, user: str, apps: list[str]) -> dict[str, set[str]]:
    # Earlier releases of ADK have one folder of users for all apps.
    folders = [(app, root) for app in apps] + [(folder.name, folder) for folder in root.glob("apps/*")]
    places: dict[str, set[str]] = {}
    for app, folder in folders:
        if (home := folder / "users" / user).is_dir():
            found = (each.parent.relative_to(home / "sessions") for each in home.glob("sessions/**/artifacts"))
            ids = (path.as_posix() for path in found if path.parts and "artifacts" not in path.parts[1:])
            places.setdefault(app, set()).update(ids)
    return places
