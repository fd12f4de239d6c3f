"""Remembers the rows of recently loaded sessions, so that the next load reads only what is new.

Rows are immutable text, so no caller can change them, and every load asks the database whether they still hold.
"""

import sys
import threading
from collections import OrderedDict
from typing import NamedTuple

from session_store.codec import EventRow
from session_store.storage.reading import NOTHING_KNOWN, Known
from session_store.storage.records import SessionKey, StoredSession

DEFAULT_CACHE_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000
_ROW_BYTES = 300


class Cached(NamedTuple):
    known: Known
    events: list[tuple[int, EventRow]]
    size: int


NOTHING_CACHED = Cached(NOTHING_KNOWN, [], _ENTRY_BYTES)


class RowCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._guard = threading.Lock()
        self._entries: OrderedDict[SessionKey, Cached] = OrderedDict()
        self.size = 0

    def get(self, key: SessionKey) -> Cached:
        return self._entries.get(key, NOTHING_CACHED)

    def complete(self, cached: Cached, loaded: StoredSession) -> StoredSession:
        """The whole session, from a load that was told what `cached` has."""
        first = loaded.events[0][0] if loaded.events else loaded.revision.seq + 1
        if (loaded.revision.incarnation, first - 1) != cached.known.revision:
            cached = NOTHING_CACHED  # The database did not know them, and sent everything.
        events = cached.events + loaded.events
        if self._max_bytes:
            size = cached.size + sum(
                _ROW_BYTES + sum(map(sys.getsizeof, filter(None, row))) for _, row in loaded.events
            )
            self._put(loaded.key, Cached(Known(loaded.revision, events[-1][1].id), events, size) if events else None)
        return loaded._replace(events=events)

    def forget(self, under: tuple[str, ...]) -> None:
        with self._guard:
            keys = [SessionKey(*under)] if len(under) == 3 else [k for k in self._entries if k[: len(under)] == under]
        for key in keys:
            self._put(key, None)

    def _put(self, key: SessionKey, entry: Cached | None) -> None:
        with self._guard:
            if before := self._entries.pop(key, None):
                self.size -= before.size
            if entry and entry.size <= self._max_bytes:
                self._entries[key] = entry
                self.size += entry.size
            while self.size > self._max_bytes:
                self.size -= self._entries.popitem(last=False)[1].size
