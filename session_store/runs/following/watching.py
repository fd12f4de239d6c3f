"""Wakes the followers of one store on one event loop: at PostgreSQL's notices, or by one poll for all of them."""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Iterator

from session_store.database.base import Mode
from session_store.errors import StoreError
from session_store.storage.owners import SessionKey
from session_store.storage.runs import news
from session_store.storage.runs.news import Stamp
from session_store.storage.sessions import notices
from session_store.storage.store import Store

_POLL_SECONDS = 0.05
# For the changes that send no notice, such as a deletion or a write of release 0.2.0.
_POLL_SECONDS_WHILE_LISTENING = 1.0
# However many followers there are, polling takes no more than this share of the time.
_SHARE_FOR_POLLING = 0.1
_SECONDS_TO_LISTEN_AGAIN = (1, 5, 30, 300)


@dataclasses.dataclass(eq=False)
class Watch:
    key: SessionKey
    run: int | None
    origin: int
    # What the follower has read last.
    stamp: Stamp | None = None
    changed: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class _Watcher:
    """It lives while it has watches."""

    def __init__(self, store: Store) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()
        self.by_origin: dict[str, set[Watch]] = collections.defaultdict(set)
        self.by_key: dict[SessionKey, set[Watch]] = collections.defaultdict(set)
        self._is_listening = False
        self.tasks = [
            self._loop.create_task(each, context=contextvars.Context()) for each in (self._poll(), self._listen())
        ]

    async def _poll(self) -> None:
        took = 0.0
        while True:
            pause = _POLL_SECONDS_WHILE_LISTENING if self._is_listening else _POLL_SECONDS
            await asyncio.sleep(max(pause, min(took / _SHARE_FOR_POLLING, _POLL_SECONDS_WHILE_LISTENING)))
            began = time.monotonic()
            await self._look()
            took = time.monotonic() - began

    async def _look(self) -> None:
        watches = [watch for each in self.by_key.values() for watch in each if not watch.changed.is_set()]
        wanted = [(watch.key, watch.run) for watch in watches]
        try:
            stamps = await self._store.database.run(lambda tx: news.stamps(tx, wanted), Mode.STATEMENT)
        except StoreError:  # Each follower then meets the error itself.
            stamps = [None] * len(watches)
        for watch, stamp in zip(watches, stamps, strict=True):
            if stamp is None or stamp != watch.stamp:
                watch.changed.set()

    async def _listen(self) -> None:
        failures = 0

        def on_notice(origin: str) -> None:
            if asyncio.get_running_loop() is not self._loop:
                self._loop.call_soon_threadsafe(on_notice, origin)
                return
            for watch in self.by_origin.get(origin, ()):
                watch.changed.set()

        def on_listening() -> None:
            nonlocal failures
            self._is_listening, failures = True, 0

        while True:
            await self._store.database.listen(notices.CHANNEL, on_notice, on_listening)
            self._is_listening = False
            await asyncio.sleep(_SECONDS_TO_LISTEN_AGAIN[failures])
            failures = min(failures + 1, len(_SECONDS_TO_LISTEN_AGAIN) - 1)


_watchers: dict[tuple[Store, asyncio.AbstractEventLoop], _Watcher] = {}


@contextlib.contextmanager
def watching(store: Store, watch: Watch) -> Iterator[None]:
    name = store, asyncio.get_running_loop()
    watcher = _watchers[name] = _watchers.get(name) or _Watcher(store)
    watcher.by_key[watch.key].add(watch)
    watcher.by_origin[origin := str(watch.origin)].add(watch)
    try:
        yield
    finally:
        for index, entry in ((watcher.by_key, watch.key), (watcher.by_origin, origin)):
            index[entry].discard(watch)  # type: ignore[index]
            if not index[entry]:  # type: ignore[index]
                del index[entry]  # type: ignore[arg-type]
        if not watcher.by_key:
            del _watchers[name]
            for task in watcher.tasks:
                task.cancel()


def wake(store: Store, key: SessionKey) -> None:
    """For a change by this event loop, which its own followers need not poll for."""
    if watcher := _watchers.get((store, asyncio.get_running_loop())):
        for watch in watcher.by_key.get(key, ()):
            watch.changed.set()
