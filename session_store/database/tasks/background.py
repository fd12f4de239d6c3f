"""One event loop on a thread of its own, for work that must not depend on the caller's loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from session_store.database.tasks.forks import ForkAware, never_free

T = TypeVar("T")


class _Background(ForkAware):
    _loop: asyncio.AbstractEventLoop | None = None

    def start_afresh(self) -> None:
        if self._loop:
            never_free(self._loop)
        self._loop = None
        self._guard = threading.Lock()

    def is_current(self) -> bool:
        return asyncio.get_running_loop() is self._loop

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """From any thread. The background thread starts on first use."""
        with self._guard:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="session-store", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self.is_current() else asyncio.wrap_future(self.start(work)))


background = _Background()
