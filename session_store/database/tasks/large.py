"""Work on large values, or on very many."""

import asyncio
import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# From this size on, the work takes a millisecond or more.
LARGE_BYTES = 2**20
_MANY = 200


async def aside(size: int, work: Callable[[], T]) -> T:
    """On a thread if it is large, so that the event loop goes on serving other sessions."""
    return await asyncio.to_thread(work) if size >= LARGE_BYTES else work()


def building(count: int, work: Callable[[], T]) -> T:
    """For work that builds this many events or rows, and waits for nothing.

    None of them is garbage, yet Python's collector would go through the whole heap several times meanwhile.
    """
    if count < _MANY or not gc.isenabled():
        return work()
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()
