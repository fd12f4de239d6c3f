"""Further processes that copy and verify batches of sessions beside the command's own, each on its own connection.

They are plain subprocesses: `multiprocessing` would run the caller's script again, or fork its threads. The URL goes
through a pipe, and the keys in the environment that they inherit. Only our own messages are pickled here.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.errors import InvalidInputError, StoreError, UpgradeError
from session_store.events.state import Scope
from session_store.legacy.adk_tables.layouts import Layout
from session_store.legacy.steps import survey
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage.owners import Owner

logger = logging.getLogger("session_store")

# What a worker prints before its first message. An import may have printed something else.
GREETING = b"session-store worker\n"
MOST_JOBS = 64
# The collector would walk the heap of ADK's import, and each batch of rows, again and again.
_PROGRAM = "import gc; gc.set_threshold(50_000); from session_store.legacy.steps.worker import main; main()"
# A smaller copy is over before a worker has imported ADK.
_FEWEST_EVENTS = 20_000
_EVENTS: sa.Select[Any] = sa.select(sa.literal_column("1")).select_from(sa.Table("events", sa.MetaData()))


class Request(NamedTuple):
    """Work for a worker. `keys` are those of sessions, or of the owners of state in `scope`."""

    task: Literal["copy", "verify", "look"]
    keys: Sequence[Any] = ()
    scope: Scope = Scope.SESSION
    set_aside: bool = False


class Outcome(NamedTuple):
    """What came of one batch."""

    problems: list[Problem]
    events: int = 0
    sharing: Mapping[Owner, Owner] = {}


class Worker:
    def __init__(self, url: str, database: Database) -> None:
        self._database = database
        # It imports what this process would, and nothing else from the current folder.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the command, which then ends its workers.
        )
        self._thread = ThreadPoolExecutor(1, "session-store-worker")
        self._started = asyncio.ensure_future(self._start(url))

    async def _start(self, url: str) -> bool:
        assert self._process.stdout
        lines = self._process.stdout
        try:
            if not await asyncio.wrap_future(self._thread.submit(any, (line.endswith(GREETING) for line in lines))):
                raise UpgradeError("It ended while it was loading its modules.")
            await self._ask((url, self._database.schema))
        except StoreError as error:
            logger.warning("A worker process did not start, so the upgrade goes on without it. %s", error)
            return False
        return True

    async def is_usable(self) -> bool:
        """Waits until it has started, or failed to."""
        return await asyncio.shield(self._started)

    @property
    def has_started(self) -> bool:
        return self._started.done() and self._started.result()

    async def run(self, context: UpgradeContext, request: Request) -> Any:
        """One at a time. Returns an `Outcome`, or the buckets of a look."""
        return await self._ask((request, context.record, context.codec.keyring.accept_clear))

    async def _ask(self, message: object) -> Any:
        kind, value = await asyncio.wrap_future(self._thread.submit(self._exchange, message))
        while kind in ("blocked", "log"):
            if kind == "blocked":
                self._database.on_blocked(value)
            else:
                logger.log(value[0], "%s", value[1])
            kind, value = await asyncio.wrap_future(self._thread.submit(self._exchange, None))
        if kind == "error":
            raise value
        return value

    def _exchange(self, message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            if message is not None:
                pickle.dump(message, self._process.stdin)
                self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            raise UpgradeError(
                f"A worker process ended with status {self._process.wait()}. What was copied is kept. "
                "Repeat the command, with a lower --jobs if memory is short."
            ) from None

    def kill(self) -> None:
        """Its transaction, if it has one, is rolled back."""
        self._started.cancel()
        self._process.kill()
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError), self._process:  # Closes the pipes, and waits.
            pass
        self._process.wait()


def checked_jobs(jobs: int | None, *, rate_limited: bool) -> int | None:
    if jobs is not None and not (type(jobs) is int and 1 <= jobs <= MOST_JOBS):
        raise InvalidInputError(f"--jobs takes a whole number from 1 to {MOST_JOBS}.")
    if rate_limited and jobs not in (None, 1):
        raise InvalidInputError("--max-events-per-second works in one process. Leave it or --jobs out.")
    return 1 if rate_limited else jobs


async def _default_jobs(database: Database, layout: Layout) -> int:
    if await survey.count(database, _EVENTS.limit(_FEWEST_EVENTS).subquery()) < _FEWEST_EVENTS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, layout.dialect.most_jobs_by_default)


@contextlib.asynccontextmanager
async def started(url: str, database: Database, layout: Layout, jobs: int | None) -> AsyncIterator[list[Worker]]:
    """`jobs` counts the command's own process. It does not wait for the workers: each joins in when it is ready."""
    jobs = jobs or await _default_jobs(database, layout)
    workers: list[Worker] = []
    with contextlib.ExitStack() as stack:
        try:
            # In a frozen application, `sys.executable` is the application itself.
            while len(workers) < jobs - 1 and sys.executable and not getattr(sys, "frozen", False):
                workers.append(Worker(url, database))
                stack.callback(workers[-1].kill)
        except OSError as error:
            logger.warning("A worker process did not start, so the upgrade goes on without it. %s", error)
        yield workers
