"""What a check is, and the handle on the service that it is given."""

import contextlib
import dataclasses
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypedDict

from google.adk.events import Event, EventActions
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from session_store.testing._services import OpenService, close_service, described, new_service
from session_store.testing._values import differences, plain, summary

Level = Literal["required", "advisable"]

APP_PREFIX = "session_store_check_"
USER = "user"
# Every sum of this and sixty-fourths fits in microseconds, which is all that most databases keep.
SOME_TIME = 1_750_000_000.015625


class CheckFailed(Exception):
    """The message says what came back wrong."""


class CheckSkipped(Exception):
    """The message says why the check cannot apply."""


class SessionKey(TypedDict):
    app_name: str
    user_id: str
    session_id: str


def key_of(session: Session) -> SessionKey:
    return {"app_name": session.app_name, "user_id": session.user_id, "session_id": session.id}


def new_app_name() -> str:
    return APP_PREFIX + uuid.uuid4().hex[:12]


class Probe:
    """The service under test, within two app names that nothing else uses."""

    def __init__(self, open_service: OpenService, app: str) -> None:
        self.open_service = open_service
        self.app = app
        self.other_app = f"{app}_other"
        self.created: list[SessionKey] = []
        self._services: dict[str, BaseSessionService] = {}

    async def service(self, role: str = "writer") -> BaseSessionService:
        """One service object for each role."""
        if role not in self._services:
            self._services[role] = await new_service(self.open_service)
        return self._services[role]

    async def create(self, **arguments: Any) -> Session:
        service = await self.service()
        session = await service.create_session(**{"app_name": self.app, "user_id": USER, **arguments})
        self.created.append(key_of(session))
        return session

    async def append(self, session: Session, *events: Event) -> None:
        service = await self.service()
        for event in events:
            await service.append_event(session, event)

    async def find(self, key: SessionKey, **config: Any) -> Session | None:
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
        """A new session as it loads after these events."""
        session = await self.create()
        await self.append(session, *events)
        return await self.reload(session)

    async def expect_round_trip(self, *events: Event) -> Session:
        sent = plain(events)
        loaded = await self.stored(*events)
        expect("the number of events", len(loaded.events), len(sent))
        expect("events", loaded.events, sent)
        return loaded

    async def close(self) -> None:
        services, self._services = self._services, {}
        async with contextlib.AsyncExitStack() as closing:
            for service in services.values():
                closing.push_async_callback(close_service, service)


Body = Callable[[Probe], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    level: Level
    effect: str
    """What users would see if it fails."""
    body: Body
    own_process: bool = False
    """For checks that may leave a faulty service hanging."""


class Group(list[Check]):
    """Checks that share the first part of their name. Its decorators add to it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def required(self, effect: str) -> Callable[[Body], Body]:
        return self._adder("required", effect, own_process=False)

    def advisable(self, effect: str, *, own_process: bool = False) -> Callable[[Body], Body]:
        return self._adder("advisable", effect, own_process)

    def _adder(self, level: Level, effect: str, own_process: bool) -> Callable[[Body], Body]:
        def add(body: Body) -> Body:
            self.append(Check(f"{self.name}.{body.__name__}", level, effect, body, own_process))
            return body

        return add


def expect(what: str, actual: Any, expected: Any) -> None:
    if problems := list(differences(plain(expected), plain(actual), what)):
        raise CheckFailed(summary(problems))


@contextlib.contextmanager
def expect_error(what: str, error_class: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_class:
        return
    except Exception as error:
        raise CheckFailed(f"{what} raised {described(error)}, not {error_class.__name__}") from error
    raise CheckFailed(f"{what} did not raise {error_class.__name__}")


def from_adk(owner: object, name: str) -> Any:
    """Something that only later ADK releases have. Without it the check is skipped."""
    if not hasattr(owner, name):
        raise CheckSkipped(f"this ADK release has no {name}")
    return getattr(owner, name)


def message(text: str, role: str = "model") -> types.Content:
    return types.Content(role=role, parts=[types.Part(text=text)])


def event(text: str = "hello", *, delta: dict[str, Any] | None = None, **fields: Any) -> Event:
    defaults = {
        "author": "agent",
        "invocation_id": "invocation",
        "content": message(text),
        "actions": EventActions(state_delta=delta or {}),
    }
    return Event(**{**defaults, **fields})


def timed(index: int, **fields: Any) -> Event:
    """An event whose text is its index, a quarter of a second after the one before."""
    return event(str(index), **{"timestamp": SOME_TIME + index / 4, **fields})


def texts(session: Session) -> list[str | None]:
    return [e.content.parts[0].text if e.content and e.content.parts else None for e in session.events]
