"""Reads any session service through ADK's contract alone, and writes nothing to it."""

import itertools
import time
from collections.abc import Awaitable
from typing import NamedTuple, TypeVar

from google.adk.sessions import BaseSessionService, Session

from session_store.errors import InvalidInputError, StoreError
from session_store.events.documents import Document
from session_store.events.flatten import WIDEST_LIMITS, flatten, flatten_state
from session_store.events.state import without_temp
from session_store.storage.owners import SessionKey

T = TypeVar("T")
_NAME_THE_USERS = "If it cannot list an app's users, name them with --user or --users-from (user_ids=)."


class ServiceSession(NamedTuple):
    # With its `user:` and `app:` keys.
    state: Document
    events: list[Document]
    # The ids of the events whose time the service does not store.
    undated_events: set[str]
    update_time: float
    # The fields that the service's subclass of `Session` adds.
    own_fields: set[str]


class ServiceReader:
    def __init__(self, service: BaseSessionService, app_name: str) -> None:
        self._service = service
        self._app_name = app_name
        # Whether the service makes up ids or times on each load. None until a session with events has shown it.
        self._makes_up: bool | None = None

    async def sessions_by_user(self, user_ids: list[str] | None) -> dict[str, list[str]]:
        """Each user is listed alone too, because a service may cut a long listing short."""
        of_the_app = await self._listed(None) if user_ids is None else []
        if user_ids is None and not (of_the_app and all(session.user_id for session in of_the_app)):
            raise InvalidInputError(
                f"The service lists no user's session in the app {self._app_name!r}. Check its name. {_NAME_THE_USERS}"
            )
        found: dict[str, set[str]] = {user: set() for user in user_ids or ()}
        for session in of_the_app:
            found.setdefault(session.user_id, set()).add(session.id)
        return {user: sorted(found[user] | await self._ids_of(user)) for user in sorted(found)}

    async def _listed(self, user_id: str | None) -> list[Session]:
        async def call() -> list[Session]:
            return (await self._service.list_sessions(app_name=self._app_name, user_id=user_id)).sessions

        if user_id is None:
            return await _asking(call(), f"list the sessions of the app {self._app_name!r}", _NAME_THE_USERS)
        return await _asking(call(), f"list the sessions of the user {user_id!r}")

    async def _ids_of(self, user_id: str) -> set[str]:
        return {session.id for session in await self._listed(user_id) if session.user_id in (user_id, "")}

    async def user_state(self, user_id: str) -> Document:
        """For a user who has no session. It is empty if the service has no way to tell."""

        async def call() -> Document:
            try:
                read = getattr(self._service, "get_user_state", None)
                state = await read(app_name=self._app_name, user_id=user_id) if read else {}
            except NotImplementedError:
                return {}
            return flatten_state({f"user:{name}": value for name, value in state.items()}, WIDEST_LIMITS)

        return await _asking(call(), f"give the state of the user {user_id!r}")

    async def session(self, key: SessionKey) -> ServiceSession | None:
        """None if it was deleted since it was listed."""
        began = time.time()
        if (session := await self._load(key)) is None:
            if key.session_id in await self._ids_of(key.user_id):
                raise StoreError(f"The service lists the {key}, but does not load it. Repair or delete it there.")
            return None
        events = session.events
        # ADK gives an event a new id and the present time where the service has stored none. Two loads show that.
        if events and (self._makes_up is not False or any(event["timestamp"] >= began for event in events)):
            again = await self._load(key) or session
            pairs = list(zip(events, again.events, strict=False))
            self._makes_up = self._makes_up or any(
                one[name] != other[name] for one, other in pairs for name in ("id", "timestamp")
            )
            for place, (one, other) in enumerate(pairs, start=1):
                if one["id"] != other["id"]:
                    one["id"] = f"imported-{place}"
            undated = [one for one, other in pairs if one["timestamp"] != other["timestamp"]]
        else:
            undated = []
        _number_repeated_ids(events)
        return session._replace(undated_events={event["id"] for event in undated})

    async def _load(self, key: SessionKey) -> ServiceSession | None:
        async def call() -> ServiceSession | None:
            if (session := await self._service.get_session(**key._asdict())) is None:
                return None
            return ServiceSession(
                flatten_state(without_temp(dict(session.state)), WIDEST_LIMITS),
                [flatten(event, WIDEST_LIMITS) for event in session.events],
                set(),
                session.last_update_time,
                {name for name, _ in session} - Session.model_fields.keys(),
            )

        return await _asking(call(), f"load the {key}")


def _number_repeated_ids(events: list[Document]) -> None:
    """The store has an id once in a session. A table without that rule may hold an event that was sent twice."""
    taken, seen = {event["id"] for event in events}, set()
    for place, event in enumerate(events, start=1):
        if event["id"] in seen:
            event["id"] = next(id for n in itertools.count(place) if (id := f"{event['id']}-{n}") not in taken)
            taken.add(event["id"])
        seen.add(event["id"])


async def _asking(call: Awaitable[T], task: str, remedy: str = "Nothing was exported.") -> T:
    try:
        return await call
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StoreError(f"The service failed to {task} ({type(error).__name__}: {reason}). {remedy}") from error
