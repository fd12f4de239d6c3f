"""LISTEN, with asyncpg or psycopg, on a connection that is taken out of its pool."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import sqlalchemy as sa

from session_store.database.tasks.greenlets import greenlet_spawn

# A connection that a firewall has dropped stays silent, so it must hear a notice of our own this often.
_CHECK_SECONDS = 20.0
_SECONDS_TO_HEAR = 5.0
_CHECK = "check"


async def listen(
    engine: sa.Engine,
    channel: str,
    notify: Callable[[str], Awaitable[object]],
    on_notice: Callable[[str], None],
    on_listening: Callable[[], None],
) -> None:
    """`notify` sends a notice over another connection."""
    heard, is_ready = asyncio.Event(), asyncio.Event()

    def hear(payload: str) -> None:
        if payload == _CHECK:
            heard.set()
        else:
            on_notice(payload)

    def borrow() -> Any:
        pooled = engine.raw_connection()
        driver = pooled.driver_connection
        pooled.detach()
        return pooled, driver

    async def check() -> None:
        await is_ready.wait()
        with contextlib.suppress(TimeoutError):
            while True:
                heard.clear()
                await notify(_CHECK)
                await asyncio.wait_for(heard.wait(), _SECONDS_TO_HEAR)
                on_listening()
                await asyncio.sleep(_CHECK_SECONDS)

    pooled, driver = await greenlet_spawn(borrow)
    receive = _with_asyncpg if engine.dialect.driver == "asyncpg" else _with_psycopg
    tasks = [asyncio.ensure_future(check()), asyncio.ensure_future(receive(driver, channel, is_ready, hear))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await greenlet_spawn(pooled.invalidate)


async def _with_asyncpg(driver: Any, channel: str, is_ready: asyncio.Event, hear: Callable[[str], None]) -> None:
    lost = asyncio.Event()
    driver.add_termination_listener(lambda _: lost.set())
    try:
        await driver.add_listener(channel, lambda _, __, ___, payload: hear(payload))
        is_ready.set()
        await lost.wait()
    finally:
        driver.terminate()


async def _with_psycopg(driver: Any, channel: str, is_ready: asyncio.Event, hear: Callable[[str], None]) -> None:
    await driver.set_autocommit(True)
    await driver.execute(f"LISTEN {channel}")
    is_ready.set()
    async for notice in driver.notifies():
        hear(notice.payload)
