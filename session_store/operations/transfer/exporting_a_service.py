"""Writes an export from any session service."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any

from google.adk.sessions import BaseSessionService

from session_store.errors import InvalidInputError
from session_store.events.documents import Document
from session_store.events.ids import check_id
from session_store.events.jsontext import canonical
from session_store.events.state import Scope, split_state
from session_store.operations.transfer import lines
from session_store.operations.transfer.any_service import ServiceReader, ServiceSession
from session_store.operations.transfer.replacing import opened_target
from session_store.storage.owners import Owner, SessionKey
from session_store.telemetry.progress import OnProgress, Progress

logger = logging.getLogger("session_store")
_NAMED = 10


async def export_service(
    service: BaseSessionService,
    target: str | os.PathLike[str] | IO[bytes],
    *,
    app_name: str,
    user_ids: Iterable[str] | None = None,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Exports one app of any session service, with its `user:` and `app:` state, for `import_sessions`.

    Args:
        service: The service. It is only read, one session at a time.
        target: A path or a binary stream. An export can hold credentials, so only its owner can read a new file.
        app_name: The app.
        user_ids: The users, for a service that cannot list them. By default all who have a session.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        The numbers of `sessions` and `events`.

    Raises:
        InvalidInputError: There is nothing to export, or the file cannot be written. Or it exists and is no export,
            or this one would be narrower.
        StoreError: The service raised an error, or does not load a session that it lists.
    """
    if isinstance(user_ids, str) or (users := None if user_ids is None else list(user_ids)) == []:
        raise InvalidInputError("The users must be a list of one or more ids.")
    check_id("app_name", app_name)
    for user in users or ():
        check_id("user_id", user)
    reader, counts, own_fields = ServiceReader(service, app_name), Counter(sessions=0, events=0), set()
    with opened_target(target, app_name, users and {*users, None}) as output:
        by_user = await reader.sessions_by_user(users)
        step = Progress(progress).begin("Exporting", sum(map(len, by_user.values())))
        of_app, has_state, without_anything = _SharedState(Scope.APP, (app_name,)), False, []
        for user, session_ids in by_user.items():
            of_user = _SharedState(Scope.USER, (app_name, user))
            for key in (SessionKey(app_name, user, id) for id in session_ids):
                if session := await reader.session(key):
                    times = _times_of_keys(session)
                    _write_session(output, key, session, times)
                    for shared in of_user, of_app:
                        shared.add(session.state, times)
                    counts.update(sessions=1, events=len(session.events))
                    own_fields |= session.own_fields
                step.advance(1)
            if not session_ids:
                of_user.add(await reader.user_state(user), {})
            has_state |= (written := of_user.write(output))
            without_anything += [] if session_ids or written else [user]
        of_app.write(output)
        if not counts["sessions"] and not has_state:
            raise InvalidInputError(f"These users have nothing to export in the app {app_name!r}. Check the names.")
        lines.write_end(output, dict(counts))
    if without_anything:
        logger.warning("%s of the users have nothing, such as %s.", len(without_anything), _some(without_anything))
    if own_fields:
        logger.warning(
            "The store has no place for these fields of sessions, so they are left out: %s.", _some(own_fields)
        )
    return dict(counts)


def _some(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:_NAMED]))


def _times_of_keys(session: ServiceSession) -> dict[str, float]:
    """When an event last set each key. Not the time of the export, or a late one would undo newer writes."""
    dated = (event for event in session.events if event["id"] not in session.undated_events)
    return {name: event["timestamp"] for event in dated for name in event["actions"].get("state_delta", ())}


def _write_session(output: IO[bytes], key: SessionKey, session: ServiceSession, key_times: dict[str, float]) -> None:
    times = [moment for moment in (*(e["timestamp"] for e in session.events), session.update_time) if moment > 0]
    times = times or [time.time()]
    state = split_state(session.state).get(Scope.SESSION, {})
    record = lines.session_fields(key, min(times), max(times), len(session.events))
    record |= {"undated_events": sorted(session.undated_events)} if session.undated_events else {}
    lines.write(output, record | lines.state_fields(state, [key_times.get(name, 0.0) for name in state]))
    for event in session.events:
        lines.write(output, event)


class _SharedState:
    """A user's or an app's keys, gathered from sessions. Where those disagree, the one that set a key last is right."""

    def __init__(self, scope: Scope, owner: Owner) -> None:
        self._scope, self._owner = scope, owner
        self._values: dict[str, Any] = {}
        self._times: dict[str, float] = {}
        self._in_dispute: set[str] = set()

    def add(self, state: Document, key_times: dict[str, float]) -> None:
        for name in (name for name in state if name.startswith(self._scope.prefix)):
            if name in self._values and canonical(self._values[name]) != canonical(state[name]):
                self._in_dispute.add(name)
            if (moment := key_times.get(name, 0.0)) >= self._times.get(name, 0.0):
                self._values[name], self._times[name] = state[name], moment

    def write(self, output: IO[bytes]) -> bool:
        """Returns whether there is any."""
        if self._in_dispute:
            logger.warning(
                "The sessions of %s disagree on %s, and the value that was set last is exported. Either the service "
                "is being written to, or it keeps such a key for each session, where the store shares it.",
                *(" in ".join(map(repr, reversed(self._owner))), _some(self._in_dispute)),
            )
        if self._values:
            state = lines.state_fields(self._values, list(self._times.values()))
            lines.write(output, lines.owner_fields(self._scope, self._owner) | state)
        return bool(self._values)
