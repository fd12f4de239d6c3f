"""Finds a connection pool for the caller's event loop: a connection works only on the loop that opened it."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from session_store.database.tasks.background import background
from session_store.database.tasks.forks import ForkAware, never_free
from session_store.errors import DatabaseError

T = TypeVar("T")
EngineWork = Callable[[sa.Engine], Coroutine[Any, Any, T]]

# A loop that is dropped or closed by hand gives no chance to close its connections, so only a few get a pool.
LOOPS_WITH_A_POOL = 4


class _LoopPool(NamedTuple):
    engine: AsyncEngine
    closer: AsyncGenerator[None, None]


class Pools(ForkAware):
    """The first loop uses the given engine, and the next few a copy of it each.

    The work of any further loop runs on the background loop, which has a copy too.
    """

    def __init__(self, engine: AsyncEngine, *, owned: bool) -> None:
        self._engine = engine
        self._owned = owned
        self._first_process = os.getpid()
        super().__init__()

    def start_afresh(self) -> None:
        forked = os.getpid() != self._first_process
        if forked:
            never_free((self._by_loop, self._in_background, self._engine.pool))
            if self._owned:
                self._engine.sync_engine.dispose(close=False)
        self._engine_is_free = self._owned or not forked
        self._guard = threading.Lock()
        self._by_loop: dict[asyncio.AbstractEventLoop, _LoopPool] = {}
        self._in_background: AsyncEngine | None = None

    async def run(self, work: EngineWork[T]) -> T:
        loop = asyncio.get_running_loop()
        if pool := self._by_loop.get(loop) or await self._new_pool(loop):
            return await work(pool.engine.sync_engine)
        return await background.run(work(self._background_engine().sync_engine))

    async def _new_pool(self, loop: asyncio.AbstractEventLoop) -> _LoopPool | None:
        with self._guard:
            if len(self._by_loop) >= LOOPS_WITH_A_POOL or background.is_current():
                return None
            engine = self._engine if self._engine_is_free else self._copy()
            self._engine_is_free = False
            pool = self._by_loop[loop] = _LoopPool(engine, self._close_with(loop, engine))
        await anext(pool.closer)
        return pool

    async def _close_with(self, loop: asyncio.AbstractEventLoop, engine: AsyncEngine) -> AsyncGenerator[None, None]:
        """`asyncio.run` closes unfinished async generators, which is the only way to learn that a loop is ending."""
        process = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == process and not loop.is_closed():
                with self._guard:
                    self._by_loop.pop(loop, None)
                if self._is_ours(engine):
                    await engine.dispose()
                    self._engine_is_free |= engine is self._engine

    def in_use(self) -> dict[str, sa.Pool]:
        """From any thread. The pools of the callers' loops are numbered from 1."""
        with self._guard:
            pools = {str(number): each.engine.pool for number, each in enumerate(self._by_loop.values(), 1)}
            return pools | ({"background": self._in_background.pool} if self._in_background else {})

    def _is_ours(self, engine: AsyncEngine) -> bool:
        return self._owned or engine is not self._engine

    def _background_engine(self) -> AsyncEngine:
        with self._guard:
            if self._in_background is None:
                self._in_background = self._copy()
                weakref.finalize(self, _dispose_later, self._in_background, os.getpid()).atexit = False
            return self._in_background

    def _copy(self) -> AsyncEngine:
        engine = self._engine.sync_engine
        options = engine.get_execution_options()
        pool = engine.pool.recreate()
        return AsyncEngine(sa.Engine(pool, engine.dialect, engine.url, execution_options=options, hide_parameters=True))

    async def close(self) -> None:
        """Closes the connections of this loop and of the background loop. Another loop's close when it ends."""
        pool = self._by_loop.get(asyncio.get_running_loop())
        if pool and self._is_ours(pool.engine):
            await pool.closer.aclose()
        elif self._owned and self._engine_is_free:
            await self._engine.dispose()
        if self._in_background:
            await background.run(self._in_background.dispose())


def _dispose_later(engine: AsyncEngine, process: int) -> None:
    """For a service that is dropped without `close`."""
    if os.getpid() == process:
        background.start(engine.dispose())


class SharedConnection(Pools):
    """For a SQLite database in memory. Its data lives in one connection, which aiosqlite lets all loops share."""

    _used = False

    def start_afresh(self) -> None:
        self._left_in_the_parent = self._used

    async def run(self, work: EngineWork[T]) -> T:
        if self._left_in_the_parent:
            raise DatabaseError("A SQLite database in memory does not survive a fork. Use a file.")
        self._used = True
        return await work(self._engine.sync_engine)

    def in_use(self) -> dict[str, sa.Pool]:
        return {}

    async def close(self) -> None:
        if self._owned and not self._left_in_the_parent:
            await self._engine.dispose()
