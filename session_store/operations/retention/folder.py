"""The folder of a `FileArtifactService`, which holds more than the service lists.

Each release of ADK sees only one of two layouts: `apps/APP/users/USER`, or the earlier `users/USER`, which all apps
share. None sees a save that was cut off, or removes the folders that are named after a user and a session.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from session_store.storage.owners import SessionKey


def _is_plain(id: str) -> bool:
    """Whether the id, used as a path, stays inside its folder, and is not another spelling of some other id."""
    parts = PureWindowsPath(id).parts
    return bool(parts) and "/".join(parts) == id and not PureWindowsPath(id).anchor and ".." not in parts


def count_files(folders: Iterable[Path]) -> int:
    """A file is a folder with its numbered `versions` in it."""
    walked = (step for folder in folders for step in os.walk(folder))
    return sum(os.path.basename(path) == "versions" and any(map(str.isdigit, inside)) for path, inside, _ in walked)


class ArtifactFolder:
    """Its methods return only folders that exist. An `app` of None stands for the layout that all apps share."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def _within_home(self, app: str | None, user: str, *parts: str) -> list[Path]:
        parts = (*(() if app is None else ("apps", app)), "users", user, *parts)
        path = self._root.joinpath(*parts)
        return [path] if all(map(_is_plain, parts)) and path.is_dir() else []

    def of_session(self, app: str | None, key: SessionKey) -> list[Path]:
        return self._within_home(app, key.user_id, "sessions", key.session_id, "artifacts")

    def of_user(self, app: str | None, user: str) -> list[Path]:
        """Where the `user:` files are."""
        return self._within_home(app, user, "artifacts")

    def has_in_shared_layout(self, user: str) -> bool:
        return bool(self._within_home(None, user))

    def apps_of(self, user: str) -> list[str]:
        return [folder.name for folder in self._root.glob("apps/*") if self._within_home(folder.name, user)]

    def sessions_of(self, app: str | None, user: str) -> set[str]:
        found = (
            each.parent.relative_to(sessions)
            for sessions in self._within_home(app, user, "sessions")
            for each in sessions.glob("**/artifacts")
        )
        return {path.as_posix() for path in found if path.parts and "artifacts" not in path.parts[1:]}

    def remove(self, folders: list[Path], up_to: str) -> int:
        """Returns how many files they held. Parents that are now empty go too, up to one with the name `up_to`."""
        files = count_files(folders)
        for folder in folders:
            if folder.exists():
                shutil.rmtree(folder)
            with contextlib.suppress(OSError):  # It is not empty.
                while (folder := folder.parent).name != up_to and folder != self._root:
                    folder.rmdir()
        return files
