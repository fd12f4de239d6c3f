"""Limits how many runs a runner carries out at once, on whichever event loops they are."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading

from session_store.database.tasks.locks import Locks


class Slots:
    """First come, first served."""

    def __init__(self, limit: int | None) -> None:
        self._free: float = limit or math.inf
        self._guard, self._line, self._waiting = threading.Lock(), Locks(), 0
        self._freed: concurrent.futures.Future[None] = concurrent.futures.Future()

    def take_if_free(self) -> bool:
        with self._guard:
            is_free = self._free >= 1 and not self._waiting
            self._free -= is_free
            return is_free

    async def take(self) -> None:
        if self.take_if_free():
            return
        with self._guard:
            self._waiting += 1
        try:
            async with self._line.held():
                while True:
                    with self._guard:
                        if self._free >= 1:
                            self._free -= 1
                            return
                        freed = self._freed = concurrent.futures.Future()
                    await asyncio.wrap_future(freed)
        finally:
            with self._guard:
                self._waiting -= 1

    def give_back(self) -> None:
        with self._guard, contextlib.suppress(concurrent.futures.InvalidStateError):
            self._free += 1
            self._freed.set_result(None)
