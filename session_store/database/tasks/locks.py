"""Locks for tasks that may run on different event loops, as the turns of a sync `Runner.run` do."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from typing import Any

from session_store.database.tasks.cancelling import mark_as_seen
from session_store.database.tasks.forks import ForkAware

_CANCEL_GRACE_SECONDS = 1.0


class Locks(ForkAware):
    """One first-come, first-served lock for each key. A key takes memory only while it is held."""

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @contextlib.asynccontextmanager
    async def held(self, key: Hashable = None) -> AsyncIterator[None]:
        await self.acquire(key)
        try:
            yield
        finally:
            self.release(key)

    async def run_to_its_end(self, key: Hashable, attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs work that is safe to repeat under the lock. If it is cancelled, it gets a second to run once more.

        A cancelled write may have committed. Running it again finds that out, and updates the caller's handle.
        """
        await self.acquire(key)
        repeat = None
        try:
            await attempt()
        except asyncio.CancelledError:
            repeat = asyncio.ensure_future(attempt())
            giving_up = asyncio.get_running_loop().call_later(_CANCEL_GRACE_SECONDS, repeat.cancel)

            def ended(task: asyncio.Task[None]) -> None:
                giving_up.cancel()
                self.release(key)
                mark_as_seen(task)

            repeat.add_done_callback(ended)
            await asyncio.wait([repeat])
            raise
        finally:
            if repeat is None:
                self.release(key)

    async def acquire(self, key: Hashable) -> None:
        with self._guard:
            queue = self._waiting.get(key)
            if queue is None:
                self._waiting[key] = deque()
                return
            turn = asyncio.get_running_loop().create_future()
            queue.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            with self._guard:
                if turn in queue:
                    queue.remove(turn)
                    raise
            self.release(key)  # The lock was handed to us just as we were cancelled.
            raise

    def release(self, key: Hashable) -> None:
        with self._guard:
            queue = self._waiting.get(key)  # None in a child, if the lock was taken before the fork.
            while queue:
                turn = queue.popleft()
                with contextlib.suppress(RuntimeError):  # That waiter's loop is closed.
                    turn.get_loop().call_soon_threadsafe(_wake, turn)
                    return
            self._waiting.pop(key, None)


def _wake(turn: asyncio.Future[None]) -> None:
    if not turn.done():
        turn.set_result(None)
