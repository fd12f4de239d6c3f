"""Holds a long job to a rate, so that it leaves the database to live traffic."""

import asyncio
import time

from session_store.errors import InvalidInputError


class Pace:
    def __init__(self, per_second: float | None = None) -> None:
        if per_second is not None and not per_second > 0:
            raise InvalidInputError("The rate limit must be a positive number.")
        self._per_second = per_second
        self._free_at = time.monotonic()

    async def after(self, done: int) -> None:
        """Waits until this much more work fits the rate. Of time left unused, at most a second is made up for."""
        if self._per_second:
            self._free_at = max(self._free_at, time.monotonic() - 1) + done / self._per_second
            await asyncio.sleep(self._free_at - time.monotonic())

    def lift_limit(self) -> None:
        self._per_second = None
