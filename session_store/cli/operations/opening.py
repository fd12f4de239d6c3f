"""Opens a store for the length of one command."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from session_store import ColumnSessionService

T = TypeVar("T")


def on_store(url: str, work: Callable[["ColumnSessionService", Any], Awaitable[T]], *, create: bool = False) -> T:
    """`work` gets the `operations` package too, which is slow to import. `create` sets up an empty database."""
    from session_store import ColumnSessionService, operations
    from session_store.database.connect import opened
    from session_store.events.flatten import WIDEST_LIMITS

    # The application may have raised the size limits, and a command must be able to read all that it stored.
    limits = dataclasses.asdict(WIDEST_LIMITS)

    async def run() -> T:
        async with (
            opened(url, create=create) as database,
            ColumnSessionService(
                db_engine=database.engine, schema=database.schema, create_tables=create, **limits
            ) as service,
        ):
            return await work(service, operations)

    return asyncio.run(run())
