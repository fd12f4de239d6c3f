"""The values that pass between the service and the statements."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from session_store.events.codec import Codec, EventRow
from session_store.storage.keys import SessionKey

_CHECKSUM_BITS = 32


class Revision(NamedTuple):
    """Where a session stands. An append from a handle at another revision is stale."""

    # Random when the session is created. Each event then changes its low bits, which are a running checksum. So two
    # histories of the same length differ here, as when a failover has lost an event and another took its place.
    incarnation: int
    # The number of events.
    seq: int

    def after(self, codec: Codec, rows: Iterable[EventRow]) -> "Revision":
        """The revision once these events are appended."""
        origin, checksum = divmod(self.incarnation, 1 << _CHECKSUM_BITS)
        seq = self.seq
        for row in rows:
            checksum = zlib.crc32(codec.fingerprint(row), checksum)
            seq += 1
        return Revision(origin << _CHECKSUM_BITS | checksum, seq)

    @property
    def origin(self) -> int:
        """The part of the incarnation that stays as long as the session does."""
        return self.incarnation >> _CHECKSUM_BITS

    def disowned(self) -> "Revision":
        """The same events under another checksum, which makes every handle stale."""
        checksum = zlib.crc32(b"taken over", self.incarnation % (1 << _CHECKSUM_BITS))
        return Revision(self.origin << _CHECKSUM_BITS | checksum, self.seq)

    def is_of_same_session(self, other: "Revision") -> bool:
        """False if the session was deleted and created again between the two."""
        return self.origin == other.origin

    def marker(self) -> str:
        """As a handle carries it."""
        return f"store:{self.incarnation}:{self.seq}"

    @classmethod
    def from_marker(cls, marker: str | None) -> "Revision | None":
        if marker is None or not marker.startswith("store:"):
            return None
        _, incarnation, seq = marker.split(":")
        return cls(int(incarnation), int(seq))


class Unmarked(NamedTuple):
    """Stands in for the revision of a handle that this store did not load, such as one parsed from JSON."""

    event_ids: frozenset[str]
    last_update_time: float


class NumberedRow(NamedTuple):
    seq: int
    row: EventRow


class SessionHead(NamedTuple):
    """A session's own row, without state and events."""

    key: SessionKey
    revision: Revision
    update_time: float

    @classmethod
    def of(cls, row: Any) -> "SessionHead":
        """From a row of `reading.HEADS`."""
        return cls(SessionKey.of(row), Revision(row.incarnation, row.seq), row.update_time)


class StoredSession(NamedTuple):
    key: SessionKey
    revision: Revision
    update_time: float
    state: dict[str, Any]
    events: list[NumberedRow]


class Appended(NamedTuple):
    """The result of an append. The lists hold positions in its batch of events."""

    revision: Revision
    # The events that the handle does not have yet.
    unseen: list[int]
    # The events that were inserted now. The other unseen ones were stored by an earlier attempt.
    written: list[int]
