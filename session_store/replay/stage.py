"""One run of today's code on a copy of a session, with stand-ins for all that does real work."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Collection
from typing import Any, NoReturn

from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import BaseSessionService, Session

from session_store.operations.masking import masked
from session_store.replay.report import Finding

current: contextvars.ContextVar["Stage | None"] = contextvars.ContextVar("session_store_stage", default=None)


class Stage:
    """Subclasses decide what each stand-in does. `hooks` asks them."""

    run_tools = False
    run_models = False

    def __init__(self, session: Session) -> None:
        self.session = session
        # Those that this run has stored. ADK also puts unstored ones into the session, at any place.
        self.events: list[Event] = []
        self.stopped: Finding | None = None
        self.error: BaseException | None = None
        self._stop = asyncio.Event()
        # Nodes as `name@run`, that ADK has taken from the history in place of running them.
        self.replayed: set[str] = set()
        # The paths of the nodes that ADK has started.
        self.entered: set[str] = set()
        # How many of the user's own nodes are running for real, and may be waiting for something.
        self.busy = 0
        # The context of each model request on its way to the stand-in, by the request's id.
        self.askers: dict[int, Any] = {}

    async def stop(self, finding: Finding) -> NoReturn:
        """Ends the run by cancelling it. An exception could be caught or retried by the code under test."""
        self.stopped = self.stopped or finding
        self._stop.set()
        await asyncio.Future()
        raise AssertionError

    async def perform(self, start: Awaitable[AsyncGenerator[Event, None] | None]) -> None:
        async def run() -> None:
            current.set(self)
            if events := await start:
                async with contextlib.aclosing(events):
                    async for _ in events:
                        pass

        running, stopping = asyncio.ensure_future(run()), asyncio.ensure_future(self._stop.wait())
        try:
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            before_the_end = len(self.events)
            running.cancel()
            stopping.cancel()
            [outcome] = await asyncio.gather(running, return_exceptions=True)
        if self.stopped:
            del self.events[before_the_end:]  # ADK's own record of the cancellation.
        elif isinstance(outcome, BaseException):
            self.error = outcome

    async def model_answer(self, context: Any, tool_names: Collection[str]) -> LlmResponse:
        raise NotImplementedError

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> Any:
        raise NotImplementedError

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        """The tools that the record shows this agent to have, and whether each is long-running."""
        raise NotImplementedError

    def runs_for_real(self, node: Any, context: Any) -> bool:
        """For an agent, or a node that does work of its own."""
        raise NotImplementedError

    def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        raise NotImplementedError

    def remote_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        raise NotImplementedError


def root_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def error_lines(error: BaseException) -> tuple[str, ...]:
    return tuple(line[:200] for line in masked(str(error)).splitlines()[:6])


class StageService(BaseSessionService):
    """Holds only the session of the current stage. It makes no copies, which makes it quicker than ADK's in memory."""

    async def get_session(self, **_: Any) -> Session | None:
        stage = current.get()
        return stage.session if stage else None

    async def append_event(self, session: Session, event: Event) -> Event:
        event = await super().append_event(session, event)
        if (stage := current.get()) and not event.partial:
            stage.events.append(event)
        return event

    async def create_session(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay has one session, and cannot create another.")

    async def list_sessions(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay has one session, and cannot list others.")

    async def delete_session(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay cannot delete its session.")
