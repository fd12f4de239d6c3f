"""Hands a run's events to its caller, who may be slow or go away without holding the run up."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.events.event import Event

from session_store.errors import StoreError


class EventStream:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self.has_listener = True

    def put(self, event: Event) -> None:
        if self.has_listener:
            self._queue.put_nowait(event if event.partial else _as_it_is_now(event))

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


def _as_it_is_now(event: Event) -> Event:
    """The next node gets the same objects, and may change them before a slow caller has read the event."""
    with contextlib.suppress(Exception):  # A value that cannot be copied is passed on as it is.
        changes = {"output": _copied(event.output), "content": _copied(event.content)}
        if delta := event.actions.state_delta:
            changes["actions"] = event.actions.model_copy(update={"state_delta": _copied(delta)})
        return event.model_copy(update=changes)
    return event


def _copied(value: Any) -> Any:
    """As `deepcopy`, which takes several times as long for plain data."""
    kind = type(value)
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    if kind is list:
        return list(map(_copied, value))
    return value if value is None or kind in (str, int, float, bool) else copy.deepcopy(value)
