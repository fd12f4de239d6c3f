"""Looks for an app's runs that no process holds, and has them carried out."""

import asyncio
import contextvars
import logging
import random
import time
from collections.abc import AsyncIterator

from session_store.database.transaction import Row
from session_store.errors import StoreError
from session_store.events.encryption import MissingKeyError
from session_store.runs.scheduler import Outcome, Scheduler
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import RunInfo

logger = logging.getLogger("session_store")


class Sweeper:
    def __init__(self, scheduler: Scheduler, app_name: str) -> None:
        self._scheduler, self._store, self._app_name = scheduler, scheduler.store, app_name
        self._task: asyncio.Task[None] | None = None

    async def recover(self) -> list[RunInfo]:
        runs = await self._lapsed()
        claimed: list[RunInfo] = []
        for run, task in [pair async for pair in self._taking_over(runs)]:
            if outcome := await asyncio.shield(task):
                if isinstance(outcome.error, MissingKeyError):
                    raise outcome.error
                where = SessionKey.of(run).where | {"item": run.number}
                claimed += map(run_rows.to_info, await self._store.database.query(run_rows.FIND, where))
        return claimed

    async def _lapsed(self) -> list[Row]:
        await self._store.prepare()
        await self._store.require_usable()
        return list(await self._store.database.query(run_rows.LAPSED, {"app": self._app_name}))

    async def _taking_over(self, runs: list[Row]) -> AsyncIterator[tuple[Row, "asyncio.Task[Outcome | None]"]]:
        """A run that was cut off twice may be what kills its host. Each such run gets a moment to show that."""
        suspects = [run for run in runs if run.attempts > 1]
        others = [run for run in runs if run.attempts <= 1]
        for run in [*others, *random.sample(suspects, len(suspects))]:
            if not self._scheduler.is_taken_over(run):
                yield run, (task := self._scheduler.take_over(run))
                if run.attempts > 1:
                    await asyncio.wait([task], timeout=self._scheduler.options.renewal_seconds / 10)

    def keep_recovering(self, every_seconds: float | None) -> None:
        if self._task is None or self._task.done():
            sweeping = self._sweep(every_seconds or self._scheduler.options.renewal_seconds)
            self._task = asyncio.get_running_loop().create_task(sweeping, context=contextvars.Context())

    async def _sweep(self, every_seconds: float) -> None:
        grace, was_away = self._scheduler.options.renewal_seconds, False
        while True:
            began, pause = time.monotonic(), random.uniform(0.5, 1) * every_seconds
            try:
                runs = await self._lapsed()
                if runs and (was_away or time.monotonic() - began > grace):
                    # Every lease lapses in an outage. Holders get a moment to renew theirs, or to store a cancel.
                    await asyncio.sleep(grace)
                    runs = await self._lapsed()
                was_away = False
                async for _, task in self._taking_over(runs):
                    task.add_done_callback(_log_refusal)
            except StoreError as error:
                was_away = True
                logger.warning("Abandoned runs could not be looked for: %s", error)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            self._task.cancel()
            await asyncio.wait([self._task])


def _log_refusal(task: "asyncio.Task[Outcome | None]") -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.warning("An abandoned run could not be claimed: %s", error)
