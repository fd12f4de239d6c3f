"""The object through which a check uses the service under test."""

import contextlib
import uuid
from typing import Any, TypedDict

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store.testing.support.comparing import as_plain
from session_store.testing.support.expectations import CheckFailed, expect
from session_store.testing.support.services import OpenService, close_service, new_service
from session_store.testing.support.users import KitUsers, users_of

APP_PREFIX = "session_store_check_"
USER = KitUsers().first


class SessionIds(TypedDict):
    app_name: str
    user_id: str
    session_id: str


def key_of(session: Session) -> SessionIds:
    return {"app_name": session.app_name, "user_id": session.user_id, "session_id": session.id}


def new_app_name() -> str:
    return APP_PREFIX + uuid.uuid4().hex[:12]


class Probe:
    """Gives one check the service under test and two unused app names, and lists its sessions for clean-up."""

    def __init__(self, open_service: OpenService, app: str) -> None:
        self.open_service = open_service
        self.app = app
        self.other_app = f"{app}_other"
        self.user, self.second_user, self.stranger = users = users_of(open_service)
        self.can_invent_users = users == KitUsers()
        self.created: list[SessionIds] = []
        self._services: dict[str, BaseSessionService] = {}

    async def service(self, role: str = "writer") -> BaseSessionService:
        """The service object with this label, opened on first use. All of them share one storage."""
        if role not in self._services:
            self._services[role] = await new_service(self.open_service)
        return self._services[role]

    async def create(self, **arguments: Any) -> Session:
        service = await self.service()
        session = await service.create_session(**{"app_name": self.app, "user_id": self.user, **arguments})
        self.created.append(key_of(session))
        return session

    async def append(self, session: Session, *events: Event) -> None:
        service = await self.service()
        for event in events:
            await service.append_event(session, event)

    async def find(self, key: SessionIds, **config: Any) -> Session | None:
        """Reads through a second service object, so that the writer's cache cannot hide a loss."""
        await (await self.service()).flush()
        reader = await self.service("reader")
        return await reader.get_session(**key, config=GetSessionConfig(**config) if config else None)

    async def reload(self, session: Session, **config: Any) -> Session:
        loaded = await self.find(key_of(session), **config)
        if loaded is None:
            raise CheckFailed("a second service object does not find the session")
        return loaded

    async def stored(self, *events: Event) -> Session:
        """Appends the events to a new session, and returns that session as it loads again."""
        session = await self.create()
        await self.append(session, *events)
        return await self.reload(session)

    async def expect_round_trip(self, *events: Event) -> Session:
        sent = as_plain(events)
        loaded = await self.stored(*events)
        expect("the number of events", len(loaded.events), len(sent))
        expect("events", loaded.events, sent)
        return loaded

    async def close(self) -> None:
        services, self._services = self._services, {}
        async with contextlib.AsyncExitStack() as closing:
            for service in services.values():
                closing.push_async_callback(close_service, service)
