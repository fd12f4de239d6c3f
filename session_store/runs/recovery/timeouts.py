"""A node's timeout. The journal says whether an earlier attempt has run into it, so only new work is timed."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

from session_store.runs.recovery.order import Order
from session_store.runs.recovery.records import LineKind


class NodeTimeout:
    def __init__(self, order: Order, address: str, seconds: float) -> None:
        self._order, self._address, self._seconds = order, address, seconds
        self._timer: asyncio.TimerHandle | None = None
        self._is_paused = False
        # Of its line in the journal, once it has expired.
        self.position: int | None = None

    async def run(self, node: Coroutine[Any, Any, None]) -> None:
        """As `asyncio.wait_for`."""
        self._node = asyncio.create_task(node)
        watching = asyncio.create_task(self._watch())
        try:
            await self._node
        except asyncio.CancelledError as cancelled:
            own = asyncio.current_task()
            if self.position is None or (own and own.cancelling()):
                raise
            raise TimeoutError from cancelled
        finally:
            watching.cancel()
            self._stop()

    async def _watch(self) -> None:
        position = self._order.position_of(LineKind.TIMEOUT, self._address)
        await self._order.until(position)
        if position is not None:
            self.position = position
            self._node.cancel()
            self._order.mark_passed(position)
        elif not (self._is_paused or self._timer):
            self._start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the node's wait before it begins. It then has its whole time, however slow the database was."""
        self._is_paused = True
        self._stop()
        yield
        self._is_paused = False
        if self._order.is_passed:
            self._start()

    def _start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        if self._node.cancel():
            self.position = self._order.add(LineKind.TIMEOUT, self._address, None)
