"""One event loop on a thread of its own, for work that must not depend on the caller's loop."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from session_store.database.tasks.forks import ForkAware, never_free

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class _Delayed:
    due: float
    work: Callable[[], Coroutine[Any, Any, None]]
    context: contextvars.Context
    started: concurrent.futures.Future[None] | None = None


class _Background(ForkAware):
    _loop: asyncio.AbstractEventLoop | None = None

    def start_afresh(self) -> None:
        if self._loop:
            never_free(self._loop)
        self._loop = None
        self._guard = threading.RLock()
        # For each delay that has a timer, the work that waits, in the order of its times.
        self._delayed: dict[float, dict[_Delayed, None]] = {}

    def is_current(self) -> bool:
        return asyncio.get_running_loop() is self._loop

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """From any thread. The background thread starts on first use."""
        with self._guard:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="session-store", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    @contextlib.contextmanager
    def started_after(self, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
        """Starts the work if the block lasts that long, and cancels it at the block's end.

        Waking the thread costs more than a query, so all blocks with one delay share a timer.
        """
        with self._guard:
            delayed = _Delayed(time.monotonic() + seconds, work, contextvars.copy_context())
            if (queue := self._delayed.get(seconds)) is None:
                queue = self._delayed[seconds] = {}
                contextvars.Context().run(self.start, self._start_when_due(seconds))
            queue[delayed] = None
        try:
            yield
        finally:
            with self._guard:
                queue.pop(delayed, None)
            if delayed.started:
                delayed.started.cancel()

    async def _start_when_due(self, seconds: float) -> None:
        pause = seconds
        while True:
            await asyncio.sleep(pause)
            with self._guard:
                queue, now = self._delayed[seconds], time.monotonic()
                while (delayed := next(iter(queue), None)) and delayed.due <= now:
                    del queue[delayed]
                    delayed.started = delayed.context.run(self.start, delayed.work())
                if delayed is None:
                    del self._delayed[seconds]
                    return
                pause = delayed.due - now

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self.is_current() else asyncio.wrap_future(self.start(work)))


background = _Background()
