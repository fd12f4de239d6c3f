"""One connection pool for each event loop: a connection only works on the loop that opened it."""

import asyncio
import threading
from collections.abc import AsyncGenerator

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine


class LoopEngines:
    """The first loop uses the given engine. Each further loop gets a copy with a pool of its own."""

    def __init__(self, engine: AsyncEngine, *, owned: bool) -> None:
        self._engine = engine
        self._owned = owned
        self._engine_is_free = True
        self._guard = threading.Lock()
        self._leases: dict[asyncio.AbstractEventLoop, tuple[AsyncEngine, AsyncGenerator[None, None]]] = {}

    async def current(self) -> AsyncEngine:
        loop = asyncio.get_running_loop()
        if known := self._leases.get(loop):
            return known[0]
        with self._guard:
            for closed in [other for other in self._leases if other.is_closed()]:
                del self._leases[closed]
            engine = self._engine if self._engine_is_free else self._twin()
            self._engine_is_free = False
            lease = self._lease(loop, engine)
            self._leases[loop] = engine, lease
        await anext(lease)
        return engine

    async def _lease(self, loop: asyncio.AbstractEventLoop, engine: AsyncEngine) -> AsyncGenerator[None, None]:
        """`asyncio.run` closes unfinished async generators: the one hook for the end of a loop that still runs."""
        try:
            yield
        finally:
            with self._guard:
                self._leases.pop(loop, None)
            if (self._owned or engine is not self._engine) and not loop.is_closed():
                await engine.dispose()
                if engine is self._engine:
                    self._engine_is_free = True

    def _twin(self) -> AsyncEngine:
        engine = self._engine.sync_engine
        options = engine.get_execution_options()
        pool = engine.pool.recreate()
        return AsyncEngine(sa.Engine(pool, engine.dialect, engine.url, execution_options=options, hide_parameters=True))

    async def close(self) -> None:
        """Closes this loop's connections. Those of another loop close when that loop ends."""
        known = self._leases.get(asyncio.get_running_loop())
        if known and (self._owned or known[0] is not self._engine):
            await known[1].aclose()
        elif self._owned and self._engine_is_free:
            await self._engine.dispose()
