"""One run of today's code on a copy of a session, with stand-ins for all that does real work."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session

from session_store.intercept.stand_ins import StandIns, current
from session_store.operations.masking import masked
from session_store.replay.report import Finding, Verdict


class Stage(StandIns):
    """Subclasses decide what each stand-in does."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        # Those that this run has stored. ADK also puts unstored ones into the session, at any place.
        self.events: list[Event] = []
        self.stopped: Finding | None = None
        self.error: BaseException | None = None
        self._stop = asyncio.Event()

    async def stop(self, finding: Finding) -> NoReturn:
        """Ends the run by cancelling it. An exception could be caught or retried by the code under test."""
        self.stopped = self.stopped or finding
        self._stop.set()
        await asyncio.Future()
        raise AssertionError

    async def cannot_stand_in(self, reason: str) -> NoReturn:
        await self.stop(Finding(Verdict.NOT_JUDGED, reason))

    async def perform(self, events: AsyncGenerator[Event, None]) -> None:
        async def run() -> None:
            current.set(self)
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
        return stage.session if isinstance(stage, Stage) else None

    async def append_event(self, session: Session, event: Event) -> Event:
        event = await super().append_event(session, event)
        if isinstance(stage := current.get(), Stage) and not event.partial:
            stage.events.append(event)
        return event

    async def create_session(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay has one session, and cannot create another.")

    async def list_sessions(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay has one session, and cannot list others.")

    async def delete_session(self, **_: Any) -> NoReturn:
        raise NotImplementedError("A replay cannot delete its session.")
