"""Hands a run's events to its caller, who may be slow or go away without holding the run up."""

import asyncio
from collections.abc import AsyncGenerator

from google.adk.events.event import Event

from session_store.errors import StoreError


class EventStream:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self.has_listener = True

    def put(self, event: Event) -> None:
        if self.has_listener:
            self._queue.put_nowait(event)

    async def until_done(self, run: "asyncio.Task[None]") -> AsyncGenerator[Event, None]:
        """Then raises what the run raised."""
        run.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while (event := await self._queue.get()) is not None:
                yield event
        finally:
            self.has_listener = False
        if run.cancelled():
            raise StoreError("The run was stopped by a shutdown. If it had begun, recovery will finish it.")
        run.result()
