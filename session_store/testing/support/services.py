"""Opening and closing the service under test, and keeping its password out of reports."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import inspect
import os
import pickle
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session

from session_store.errors import InvalidInputError

OpenService = Callable[[], BaseSessionService | Awaitable[BaseSessionService]]
"""A callable without arguments, plain or async, that opens a new service on the same storage each time.

It is sent to other processes, so it must be picklable, as `functools.partial(MyService, url)` is.
"""

T = TypeVar("T")
_ONE_AT_A_TIME = threading.Lock()
_PASSWORD_PATTERNS = (
    re.compile(r"://[^:/\s]*:(\S+)@"),
    re.compile(r"(?:password|passwd|pwd|secret|token)=([^&;\s]+)", re.IGNORECASE),
)


class KitUsageError(InvalidInputError):
    """The kit was called wrongly. An error of the service under test is reported as a failed check instead."""


@functools.cache
def _runner(process_id: int) -> asyncio.Runner:
    # Unlike asyncio.run, a loop factory leaves alone the current loop, which a pytest plugin may own.
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    atexit.register(runner.close)
    return runner


def run_on_own_loop(call: Coroutine[Any, Any, T]) -> T:
    """Always the same loop, as in a server: a service may have one client for the process, bound to its first loop."""
    with _ONE_AT_A_TIME:
        return _runner(os.getpid()).run(call, context=contextvars.copy_context())


async def awaited(value: Any) -> Any:
    """The value, or its result if it is awaitable."""
    return await value if inspect.isawaitable(value) else value


async def new_service(open_service: OpenService) -> BaseSessionService:
    service = await awaited(open_service()) if callable(open_service) else None
    if not isinstance(service, BaseSessionService):
        raise KitUsageError(
            "the kit needs a callable that returns a new BaseSessionService, such as functools.partial(MyService, url)"
        )
    return service


async def close_service(service: BaseSessionService) -> None:
    await service.flush()
    # BaseSessionService has no close(), but most services with connections do.
    if hasattr(service, "close"):
        await awaited(service.close())


@contextlib.asynccontextmanager
async def opened_service(open_service: OpenService) -> AsyncIterator[BaseSessionService]:
    service = await new_service(open_service)
    try:
        yield service
    finally:
        await close_service(service)


def without_passwords(text: str, open_service: OpenService) -> str:
    sources, open_service = [text], inspect.unwrap(open_service)
    if isinstance(open_service, functools.partial):
        sources += [value for value in open_service.args if isinstance(value, str)]
        sources += [f"{key}={value}" for key, value in open_service.keywords.items() if value]
    found = {word for source in sources for pattern in _PASSWORD_PATTERNS for word in pattern.findall(source)}
    found |= {unquote(word) for word in found}
    for password in sorted(found, key=len, reverse=True):
        text = text.replace(password, "***")
    return text


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


class SavedMemoryService(InMemorySessionService):
    """ADK's in-memory service, saved to a file between processes. A scenario that fails on it is ADK's fault."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        if path.exists():
            self.sessions, self.user_state, self.app_state = pickle.loads(path.read_bytes())

    async def create_session(self, **arguments: Any) -> Session:
        session = await super().create_session(**arguments)
        self._save()
        return session

    async def append_event(self, session: Session, event: Event) -> Event:
        event = await super().append_event(session, event)
        self._save()
        return event

    async def delete_session(self, **key: str) -> None:
        await super().delete_session(**key)
        self._save()

    def _save(self) -> None:
        self.path.write_bytes(pickle.dumps((self.sessions, self.user_state, self.app_state)))
