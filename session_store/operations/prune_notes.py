"""Notes by which a prune that was cut off finds the files of the sessions that it had deleted.

Files cannot go before their session, which may yet become active. Once it is gone, nothing else names them. The notes
are kept in the artifact service, so that they need no table.
"""

import json
import os
import uuid
from typing import NamedTuple

from google.genai import types

from session_store.operations.artifacts import USER_PREFIX, Files, failing_as, logger
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.records import SessionHead, SessionVersion

_APP, _USER = "session-store", "unfinished-prunes"


class Note(NamedTuple):
    name: str
    key: SessionKey
    version: SessionVersion


class Notes:
    def __init__(self, files: Files) -> None:
        self._files, self._service = files, files.service
        # Stores may share an artifact service, and to one of them all sessions of another look deleted.
        database = files.store.database
        url = database.engine.url
        name = os.path.realpath(url.database or "") if database.dialect.name == "sqlite" else url.database
        address = json.dumps([url.host, url.port, url.query.get("host"), name, database.schema])
        self._prefix = f"{USER_PREFIX}{uuid.uuid5(uuid.NAMESPACE_URL, address).hex}-"

    async def write(self, head: SessionHead) -> Note:
        note = Note(self._prefix + uuid.uuid4().hex, head.key, head.version)
        text = types.Part(text=json.dumps([note.key, note.version]))
        with failing_as(f"save the note that precedes deleting {head.key}"):
            await self._service.save_artifact(app_name=_APP, user_id=_USER, filename=note.name, artifact=text)
        return note

    async def left_over(self) -> list[Note]:
        notes = []
        with failing_as("read the notes of earlier prunes"):
            names = await self._service.list_artifact_keys(app_name=_APP, user_id=_USER)
            ours = [name for name in names if name.startswith(self._prefix)]
            for name in ours:
                # One without text was being removed.
                part = await self._service.load_artifact(app_name=_APP, user_id=_USER, filename=name)
                if text := part and (part.text or (part.inline_data and part.inline_data.data)):
                    key, version = json.loads(text)
                    notes.append(Note(name, SessionKey(*key), SessionVersion(*version)))
        if others := len(names) - len(ours):
            logger.warning(
                "The artifact service has notes on %d sessions from an unfinished prune of another database URL. "
                "Run that prune again to delete their files.",
                others,
            )
        return notes

    async def settle(self, note: Note, *, is_ours: bool) -> None:
        """Deletes the files if the session is gone, and then the note."""
        head = await self._files.head(note.key)
        if head is None:
            await self._files.delete_of_session(note.key)
        elif head.version == note.version and not is_ours:
            return  # Another prune may be about to delete it.
        await self.remove(note)

    async def remove(self, note: Note) -> None:
        with failing_as(f"delete the note on {note.key}"):
            await self._service.delete_artifact(app_name=_APP, user_id=_USER, filename=note.name)
