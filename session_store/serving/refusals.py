"""Gives a refused message its HTTP status, also where the response would have been a stream."""

import contextlib
import contextvars
import math
from collections.abc import AsyncGenerator

from google.adk.events.event import Event
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from session_store import adk
from session_store.errors import AlreadyAnsweredError, InvalidReplyError, SessionBusyError


def response_to(error: Exception) -> JSONResponse | None:
    """None if the error is not a refusal."""
    if isinstance(error, InvalidReplyError):
        return refusal(422, "invalid_reply", error)
    if isinstance(error, AlreadyAnsweredError):
        return refusal(409, "already_answered", error, error.retry_after)
    if isinstance(error, SessionBusyError):
        return refusal(409, "session_busy", error, error.retry_after)
    return refusal(409, "stale_session", error) if adk.is_stale(error) else None


def refusal(status: int, reason: str, detail: object, retry_after: float | None = None) -> JSONResponse:
    headers = None if retry_after is None else {"Retry-After": str(max(1, math.ceil(retry_after)))}
    return JSONResponse({"detail": str(detail), "reason": reason}, status, headers)


class _Response:
    """One request's way out. It keeps a stream's status back until the stream has something to send."""

    def __init__(self, send: Send, is_stream: bool) -> None:
        self._send = send
        self._holding = is_stream
        self._held: Message | None = None
        self.has_started = False
        self.refusal: JSONResponse | None = None

    async def send(self, message: Message) -> None:
        if self.refusal:
            return  # What ADK sends now is the same error, as an event.
        if self._holding and message["type"] == "http.response.start":
            self._held = message
            return
        await self.stop_holding()
        self.has_started = True
        await self._send(message)

    async def stop_holding(self) -> None:
        held, self._held, self._holding = self._held, None, False
        if held:
            self.has_started = True
            await self._send(held)

    def note(self, error: Exception) -> None:
        if self._holding:
            self.refusal = response_to(error)


_response: contextvars.ContextVar[_Response | None] = contextvars.ContextVar("session_store_response", default=None)


class RefusalMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        response = _Response(send, is_stream=scope["path"].endswith("/run_sse"))
        token = _response.set(response)
        try:
            await self._app(scope, receive, response.send)
        except Exception as error:
            response.refusal = response.refusal or response_to(error)
            if response.has_started or not response.refusal:
                raise
        finally:
            _response.reset(token)
        if response.refusal:
            await response.refusal(scope, receive, send)


async def reporting_refusals(events: AsyncGenerator[Event, None], *, expected: bool) -> AsyncGenerator[Event, None]:
    """ADK's stream swallows a run's error, so this shows it to the middleware first.

    Where no refusal is `expected`, the stream's status goes out at once.
    """
    response = _response.get()
    async with contextlib.aclosing(events):
        if response and not expected:
            await response.stop_holding()
        try:
            async for event in events:
                response = None  # From the first event on, an error belongs in the stream.
                yield event
        except Exception as error:
            if response:
                response.note(error)
            raise
