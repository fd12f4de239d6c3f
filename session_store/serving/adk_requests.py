"""Stands between a request to ADK's own /run or /run_sse and the runner, which ADK tells nothing about it."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator

from google.adk.events.event import Event
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from session_store.serving.refusals import Refused, checked_request_id, response_to

_DEV_UI_PAGES = ("/dev-ui/", "/dev-ui/index.html")


class Exchange:
    """One request and its response. It keeps a stream's status back until the stream has something to send."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, route = Headers(scope=scope), scope["path"].rpartition("/")[2]
        self._receive, self._send = receive, send
        self._holding = route == "run_sse"
        self._held: Message | None = None
        self._is_from_the_dev_ui = headers.get("Referer", "").partition("?")[0].endswith(_DEV_UI_PAGES)
        self._idempotency_key = headers.get("Idempotency-Key") if route in ("run", "run_sse") else None
        # Cuts the request's run off for good.
        self.abort_signal = asyncio.Event()
        self.has_run = self.has_started = False
        self.refusal: JSONResponse | None = None

    def request_id(self) -> str | None:
        try:
            return checked_request_id(self._idempotency_key)
        except Refused as error:
            self.note(error)
            raise

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and self._is_from_the_dev_ui:
            self.abort_signal.set()  # Its Stop button does no more than disconnect.
        return message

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


_exchange: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("session_store_exchange", default=None)


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = Exchange(scope, receive, send)
        token = _exchange.set(exchange)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            exchange.refusal = exchange.refusal or response_to(error)
            if exchange.has_started or not exchange.refusal:
                raise
        finally:
            _exchange.reset(token)
        if exchange.refusal:
            await exchange.refusal(scope, receive, send)


def take_exchange() -> Exchange | None:
    """Only a request's first run gets it, and not one that a node of that run starts."""
    exchange = _exchange.get()
    if exchange is None or exchange.has_run:
        return None
    exchange.has_run = True
    return exchange


async def reporting_refusals(
    events: AsyncGenerator[Event, None], exchange: Exchange | None, *, expected: bool
) -> AsyncGenerator[Event, None]:
    """ADK's stream swallows a run's error, so this shows it to the middleware first.

    Where no refusal is `expected`, the stream's status goes out at once.
    """
    async with contextlib.aclosing(events):
        if exchange and not expected:
            await exchange.stop_holding()
        try:
            async for event in events:
                exchange = None  # From the first event on, an error belongs in the stream.
                yield event
        except Exception as error:
            if exchange:
                exchange.note(error)
            raise
