"""The OpenTelemetry metrics that are read when an exporter collects: pool use, open interrupts and abandoned runs."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator

import sqlalchemy as sa
from opentelemetry.metrics import CallbackOptions, Meter, Observation

from session_store.database.tasks.background import background
from session_store.database.tasks.forks import ForkAware
from session_store.database.tasks.locks import Locks
from session_store.storage.backlog import Backlog, read_backlog
from session_store.storage.store import Store
from session_store.telemetry import metrics

logger = logging.getLogger("session_store")
# A query's time limit, and the least time between two queries. So one query serves all gauges of a collection.
QUERY_SECONDS = 5.0
# How long one collection waits for the databases, all together.
WAIT_SECONDS = 1.0


class StoreGauges(ForkAware):
    """Reports on a store while it is open. Only the service holds this object, so both are freed together."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.attributes = metrics.database_attributes(store.database)
        # The result of the last query that ended, or None if it failed.
        self.backlog: Backlog | None = None
        self._has_warned = False
        self._turn = Locks()
        _all[id(self)] = self

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._query: concurrent.futures.Future[None] | None = None
        self._started = 0.0

    def refresh(self) -> None:
        """Starts a query on the background loop, unless there is a recent one."""
        with self._guard:
            if self._query is None or time.monotonic() - self._started >= QUERY_SECONDS:
                if self._query and self._query.cancel():  # A driver can hang in its own cleanup after a timeout.
                    self.backlog = None
                self._started, self._query = time.monotonic(), background.start(self._read())

    def wait(self, at_most: float) -> None:
        if query := self._query:
            concurrent.futures.wait([query], max(0, self._started + at_most - time.monotonic()))

    async def _read(self) -> None:
        try:
            async with asyncio.timeout(QUERY_SECONDS), self._turn.held():
                self.backlog = await self.store.browse(read_backlog) if self.store.is_ready else None
            self._has_warned = False
        except Exception as error:
            self.backlog = None
            if not self._has_warned:
                cause = str(error) or f"{self.store.database.name} did not answer in {QUERY_SECONDS:g} s."
                logger.warning("The metrics of open interrupts and abandoned runs are left out for now: %s", cause)
            self._has_warned = True

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Holds queries off while the store is closed, because one would open a connection again."""
        if query := self._query:
            query.cancel()
        async with self._turn.held():
            self._query = self.backlog = None
            yield


_all: "weakref.WeakValueDictionary[int, StoreGauges]" = weakref.WeakValueDictionary()


def _of_open_stores() -> list[StoreGauges]:
    # `valuerefs` copies in one step, so another thread may make a service meanwhile.
    return [gauges for reference in _all.valuerefs() if (gauges := reference()) and gauges.store.is_ready]


def _on_an_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _backlogs(options: CallbackOptions) -> list[tuple[metrics.Attributes, Backlog]]:
    """One for each database. If a query does not end in time, the previous result is used."""
    by_database = {tuple(gauges.attributes.items()): gauges for gauges in _of_open_stores()}.values()
    for gauges in by_database:
        gauges.refresh()
    if not _on_an_event_loop():
        for gauges in by_database:
            gauges.wait(min(WAIT_SECONDS, options.timeout_millis / 2000))
    return [(gauges.attributes, backlog) for gauges in by_database if (backlog := gauges.backlog)]


def _interrupts(measure: str, options: CallbackOptions) -> Iterator[Observation]:
    for database, backlog in _backlogs(options):
        for kind, waiting in backlog.by_kind().items():
            yield Observation(getattr(waiting, measure), database | {"session_store.interrupt.kind": kind})


def _abandoned_runs(options: CallbackOptions) -> Iterator[Observation]:
    for database, backlog in _backlogs(options):
        yield Observation(backlog.abandoned_runs.total(), database)


def _pools_by_name() -> dict[str, set[sa.QueuePool]]:
    """Pools of several services on one database get the same name. A pool that keeps no connections is left out."""
    found = collections.defaultdict(set)
    for gauges in _of_open_stores():
        host, port, namespace = (
            gauges.attributes.get(n, "") for n in ("server.address", "server.port", "db.namespace")
        )
        database = f"{host}:{port}".strip(":") + f"/{namespace}" if host else namespace
        for label, pool in gauges.store.database.pools_in_use().items():
            if isinstance(pool, sa.QueuePool):
                found[f"{database}#{label}"].add(pool)
    return found


def _connections(options: CallbackOptions) -> Iterator[Observation]:
    for name, pools in _pools_by_name().items():
        for state, count in (("used", sa.QueuePool.checkedout), ("idle", sa.QueuePool.checkedin)):
            attributes = {"db.client.connection.pool.name": name, "db.client.connection.state": state}
            yield Observation(sum(map(count, pools)), attributes)


def _connection_limits(options: CallbackOptions) -> Iterator[Observation]:
    for name, pools in _pools_by_name().items():
        # SQLAlchemy has no public name for `max_overflow`, in which -1 means no limit.
        overflows = [getattr(pool, "_max_overflow", -1) for pool in pools]
        if min(overflows) >= 0:
            limit = sum(overflows) + sum(pool.size() for pool in pools)
            yield Observation(limit, {"db.client.connection.pool.name": name})


def register(meter: Meter) -> None:
    counter, gauge = meter.create_observable_up_down_counter, meter.create_observable_gauge
    counter("db.client.connection.count", [_connections], "{connection}", "Open connections, by their state.")
    counter("db.client.connection.max", [_connection_limits], "{connection}", "The most that a pool may open.")
    count, age = functools.partial(_interrupts, "open"), functools.partial(_interrupts, "oldest_age")
    gauge("session_store.interrupts.open", [count], "{interrupt}", "Interrupts that wait for a reply.")
    gauge("session_store.interrupts.oldest_age", [age], "s", "How long the oldest of them has waited.")
    gauge("session_store.runs.abandoned", [_abandoned_runs], "{run}", "Runs whose lease has lapsed.")


register(metrics.meter)
