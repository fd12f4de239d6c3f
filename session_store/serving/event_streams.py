"""Sends what a follower gives as server-sent events, in the form with which a browser's `EventSource` rejoins."""

import asyncio
import contextlib
import json
import logging
import signal
import time
import urllib.parse
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from google.adk.events.event import Event
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from session_store import adk
from session_store.errors import DatabaseError, StoreError
from session_store.runs.following.follower import Follower

logger = logging.getLogger("session_store")
_REJOIN_MILLISECONDS = 1000
_KEEP_ALIVE_SECONDS = 15.0
# Then the client rejoins, which checks its login again. This also bounds a shutdown that is not noticed.
_LONGEST_SECONDS = 300.0
_SECONDS_BETWEEN_LOOKS = 1.0
# Follows the last event's id in the id of `end`. In an event's own id, a slash is percent-encoded.
_AFTER_THE_END = "/end"
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class EventStreamResponse(StreamingResponse):
    media_type = "text/event-stream"
    body_iterator: AsyncGenerator[str, None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.body_iterator):  # Starlette leaves it open when the client goes.
            await super().__call__(scope, receive, send)


async def event_stream(
    follow: Callable[[str | None], Awaitable[Follower]],
    after: str | None,
    last_event_id: str | None,
    ended_run: Callable[[], Awaitable[dict[str, Any] | None]] | None = None,
) -> Response:
    """The header wins over `after`, because a browser rejoins with its first URL."""
    after, has_seen_the_end = after or None, False
    if last_event_id:
        has_seen_the_end = last_event_id.endswith(_AFTER_THE_END)
        after = urllib.parse.unquote(last_event_id.removesuffix(_AFTER_THE_END)) or None
    try:
        follower = await follow(after)
    except DatabaseError as error:  # At the status 503, a browser would give up for good.
        return EventStreamResponse(_only(_unavailable(error)), headers=_HEADERS)
    if has_seen_the_end and follower.is_at_the_end:
        return Response(status_code=204, headers=_HEADERS)

    async def produce(frames: asyncio.Queue[str]) -> None:
        position = _quoted(after or "")
        try:
            async with contextlib.aclosing(follower.events()) as events:
                async for event in events:
                    await frames.put(_frame_of(event, position := _quoted(event.id)))
            if ended_run and (run := await ended_run()):
                await frames.put(_frame(run, event="end", id=position + _AFTER_THE_END))
        except StoreError as error:
            await frames.put(_unavailable(error))

    return EventStreamResponse(_kept_alive(produce), headers=_HEADERS)


def _quoted(event_id: str) -> str:
    """An event's id may hold a line break, or letters that a header cannot."""
    return urllib.parse.quote(event_id, safe="")


def _frame_of(event: Event, position: str) -> str:
    try:
        return _frame(adk.client_view()(event), id=position)
    except ValueError:  # As with half a surrogate pair in a key. The client would come back to it for ever.
        body = {"detail": f"ADK cannot write the event {event.id!r} as JSON.", "reason": "skipped"}
        return _frame(body, event="skipped", id=position)


def _frame(data: object, **fields: object) -> str:
    try:
        text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    except ValueError:  # A browser cannot parse NaN or infinity.
        return _frame(json.loads(json.dumps(data), parse_constant=lambda _: None), **fields)
    return "".join(f"{name}: {value}\n" for name, value in fields.items()) + f"data: {text}\n\n"


def _unavailable(error: StoreError) -> str:
    logger.warning("A stream of events was broken off, and its client will rejoin: %s", error)
    body = {"detail": f"{type(error).__name__}: see the server's log.", "reason": "unavailable"}
    return _frame(body, event="unavailable", retry=5 * _REJOIN_MILLISECONDS)


async def _only(frame: str) -> AsyncGenerator[str, None]:
    yield frame


async def _kept_alive(produce: Callable[[asyncio.Queue[str]], Awaitable[None]]) -> AsyncGenerator[str, None]:
    """Only one frame waits, so a slow client takes no memory."""
    frames: asyncio.Queue[str] = asyncio.Queue(1)
    began = sent_at = time.monotonic()
    producing, getting = asyncio.ensure_future(produce(frames)), asyncio.ensure_future(frames.get())
    try:
        yield f"retry: {_REJOIN_MILLISECONDS}\n\n"
        while time.monotonic() - began < _LONGEST_SECONDS and not _server_is_stopping():
            await asyncio.wait([producing, getting], timeout=_SECONDS_BETWEEN_LOOKS, return_when="FIRST_COMPLETED")
            if getting.done():
                yield getting.result()
                getting, sent_at = asyncio.ensure_future(frames.get()), time.monotonic()
            elif producing.done() and frames.empty():
                producing.result()
                return
            elif time.monotonic() - sent_at >= _KEEP_ALIVE_SECONDS:
                yield ": keep-alive\n\n"
                sent_at = time.monotonic()
    finally:
        producing.cancel()
        getting.cancel()


def _server_is_stopping() -> bool:
    """Uvicorn tells an app only once all responses have ended. Its signal handler leads to its own flag."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return getattr(server, "should_exit", False) is True
