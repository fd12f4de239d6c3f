"""One run of today's code on a copy of a session, with stand-ins for all that does real work."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session

from session_store.intercept import isolation, node_code
from session_store.intercept.places import Place, here
from session_store.intercept.stand_ins import StandIns, current
from session_store.operations.masking import masked
from session_store.replay.report import Finding, Verdict
from session_store.testing.support.comparing import as_plain


class Stage(StandIns):
    """Subclasses decide what each stand-in does."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        # Those that this run has stored. ADK also puts unstored ones into the session, at any place.
        self.events: list[Event] = []
        self.stopped: Finding | None = None
        self.error: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        self._events_at_the_stop = 0

    def halt(self, finding: Finding) -> BaseException:
        """From any thread. Ends the run by cancelling it, as the code under test could catch or retry an exception."""
        if self.stopped is None:
            self.stopped, self._events_at_the_stop = finding, len(self.events)
        with contextlib.suppress(RuntimeError):  # Its loop is closed.
            self._loop.call_soon_threadsafe(self._stop.set)
        return asyncio.CancelledError()

    async def stop(self, finding: Finding) -> NoReturn:
        cancelled = self.halt(finding)
        if asyncio.get_running_loop() is self._loop and not self._stop.is_set():
            await asyncio.Future()
        raise cancelled

    def cannot_stand_in(self, reason: str) -> BaseException:
        return self.halt(Finding(Verdict.NOT_JUDGED, reason))

    def has_started_others(self, node: Any, path: str) -> bool:
        """Whether the record shows that. It is asked only where the code does not."""
        raise NotImplementedError

    def arranges(self, node: Any, path: str) -> bool:
        starts_others = node_code.starts_others(node)
        return self.has_started_others(node, path) if starts_others is None else starts_others

    def is_new(self, session: Session, event: Event) -> bool:
        """Called with each event before it is stored."""
        return True

    async def play(self, events: AsyncGenerator[Event, None], root: Place | None = None) -> None:
        async def run() -> None:
            current.set(self)
            here.set(root)
            if guard := isolation.guard.get():
                isolation.guard.set(isolation.Guard(guard.allowed, lambda refused: self.halt(blocked(refused))))
            async with contextlib.aclosing(events):
                async for _ in events:
                    pass

        running, stopping = asyncio.ensure_future(run()), asyncio.ensure_future(self._stop.wait())
        try:
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            stopping.cancel()
            [outcome] = await asyncio.gather(running, return_exceptions=True)
        if self.stopped:
            del self.events[self._events_at_the_stop :]  # ADK's own record of the cancellation.
        elif isinstance(outcome, BaseException):
            self.error = root_cause(outcome)


def blocked(refused: isolation.BlockedError) -> Finding:
    return Finding(Verdict.BLOCKED, refused.cause, (masked(refused.code)[:200], refused.remedy))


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
        stage = current.get()
        if isinstance(stage, Stage) and not event.partial and stage.is_new(session, event):
            stage.events.append(_as_stored(event := await super().append_event(session, event)))
        return event

    async def create_session(self, **_: Any) -> NoReturn:
        raise _only_one_session("creates")

    async def list_sessions(self, **_: Any) -> NoReturn:
        raise _only_one_session("lists")

    async def delete_session(self, **_: Any) -> NoReturn:
        raise _only_one_session("deletes")


def _as_stored(event: Event) -> Event:
    """The code may go on changing a list that the event holds."""
    if event.output is None and not event.actions.state_delta:
        return event
    actions = event.actions.model_copy(update={"state_delta": as_plain(event.actions.state_delta)})
    return event.model_copy(update={"actions": actions, "output": as_plain(event.output)})


def _only_one_session(does: str) -> BaseException:
    stand_ins = current.get()
    assert stand_ins
    return stand_ins.cannot_stand_in(f"the code {does} sessions, and a replay has only one")
