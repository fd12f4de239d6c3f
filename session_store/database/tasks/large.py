"""Work on large values runs on a thread, so that the event loop goes on serving other sessions."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# From this size on, the work takes a millisecond or more.
LARGE_BYTES = 2**20


async def aside(size: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if size >= LARGE_BYTES else work()
