"""Remembers the attachments of recently loaded sessions, so that the next load need not read them again.

An event names its attachments by their SHA-256, so cached bytes are never out of date. Events themselves are not
cached: the next load must show one that was changed with SQL, as when a card number is redacted.
"""

import threading
from collections import OrderedDict

from session_store.database.tasks.forks import ForkAware
from session_store.events.attachments import NO_ATTACHMENTS, Attachments
from session_store.storage.owners import Owner, SessionKey

DEFAULT_CACHE_BYTES = 64 * 2**20
# What an attachment takes besides its bytes.
_OVERHEAD_BYTES = 300


def _size_of(attachments: Attachments) -> int:
    return sum(len(data) + _OVERHEAD_BYTES for data in attachments.values())


class AttachmentCache(ForkAware):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        super().__init__()

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._by_session: OrderedDict[SessionKey, Attachments] = OrderedDict()
        self._size = 0

    def get(self, key: SessionKey) -> Attachments:
        return self._by_session.get(key, NO_ATTACHMENTS)

    def put(self, key: SessionKey, attachments: Attachments) -> None:
        with self._guard:
            self._size -= _size_of(self._by_session.pop(key, NO_ATTACHMENTS))
            if 0 < (size := _size_of(attachments)) <= self._max_bytes:
                self._by_session[key] = attachments
                self._size += size
            while self._size > self._max_bytes:
                self._size -= _size_of(self._by_session.popitem(last=False)[1])

    def forget(self, under: Owner) -> None:
        keys = [SessionKey(*under)] if len(under) == 3 else list(self._by_session)
        for key in keys:
            if key[: len(under)] == under:
                self.put(key, NO_ATTACHMENTS)
