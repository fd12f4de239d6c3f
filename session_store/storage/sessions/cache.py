"""Remembers the rows of recently loaded sessions, so that the next load reads only what is new.

Rows are immutable, so no caller can change them, and every load asks the database whether they are still there.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

from session_store.database.tasks.forks import ForkAware
from session_store.events.attachments import NO_ATTACHMENTS, Attachments
from session_store.events.codec import COLUMN_NAMES, Codec
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions.loading import NOTHING_KNOWN, LastKnown
from session_store.storage.sessions.records import NumberedRow, StoredSession

DEFAULT_CACHE_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000
_ROW_BYTES = 300


class Cached(NamedTuple):
    last_known: LastKnown
    events: list[NumberedRow]
    attachments: Attachments
    size: int


NOTHING_CACHED = Cached(NOTHING_KNOWN, [], NO_ATTACHMENTS, _ENTRY_BYTES)


def _size_of(events: list[NumberedRow]) -> int:
    """Column by column, which is several times quicker than value by value."""
    columns = dict(zip(COLUMN_NAMES, zip(*[each.row for each in events], strict=True), strict=False))
    columns.pop("timestamp", None)
    return _ROW_BYTES * len(events) + sum(sum(map(str.__sizeof__, filter(None, each))) for each in columns.values())


class RowCache(ForkAware):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        super().__init__()

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._entries: OrderedDict[SessionKey, Cached] = OrderedDict()
        self.size = 0

    def get(self, key: SessionKey) -> Cached:
        return self._entries.get(key, NOTHING_CACHED)

    def complete(self, codec: Codec, cached: Cached, loaded: StoredSession) -> StoredSession | None:
        """Joins the cached events with a load that may have left them out, and remembers the result.

        None if the session's checksum shows that the cached events are not the ones that the load left out.
        """
        left_out = loaded.events[0].seq - 1 if loaded.events else loaded.version.seq
        if not cached.events or not left_out:
            cached = NOTHING_CACHED
        elif cached.last_known.version.after(codec, (each.row for each in loaded.events)) != loaded.version:
            return None
        events = cached.events + loaded.events
        if self._max_bytes:
            brought = (each.row.attachments.items() for each in loaded.events)
            new = {digest: data for items in brought for digest, data in items if digest not in cached.attachments}
            size = cached.size + _size_of(loaded.events) + sum(map(len, new.values()))
            last = LastKnown(loaded.version, events[-1].row.id) if events else None
            self._put(loaded.key, last and Cached(last, events, {**cached.attachments, **new}, size))
        return loaded._replace(events=events)

    def forget(self, under: Owner) -> None:
        """This only frees memory: a load never uses cached rows without checking them."""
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
