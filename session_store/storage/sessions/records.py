"""The values that pass between the service and the statements."""

import secrets
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from session_store.events.codec import Codec, EventRow
from session_store.storage.owners import SessionKey

CHECKSUM_BITS = 32
# The highest bits of an origin say how its session began. Releases before 0.3.0 never set the first of them, and drew
# the others and the first checksum at random.
_VERIFIABLE, _WITH_KEYS, _EMPTY, _RANDOM_BITS = 1 << 30, 1 << 29, 1 << 28, 28


class SessionVersion(NamedTuple):
    """Where a session stands. An append from a handle at another version is stale."""

    # Drawn at random when the session is created, so it differs for a session that was deleted and created again.
    origin: int
    # A running CRC of the events. It tells two histories of the same length apart, as when a failover has lost an
    # event and another has taken its place.
    checksum: int
    # The number of events.
    seq: int

    @classmethod
    def new(cls, codec: Codec, *, is_a_copy: bool = True) -> "SessionVersion":
        flags = _VERIFIABLE | _WITH_KEYS * bool(codec.keyring.first) | _EMPTY * (not is_a_copy)
        return cls(flags | secrets.randbits(_RANDOM_BITS), 0, 0).at_creation()

    def at_creation(self) -> "SessionVersion":
        """Right only if it `is_verifiable`."""
        return SessionVersion(self.origin, self.origin, 0)

    @property
    def is_verifiable(self) -> bool:
        """Whether the checksum can be worked out again from the events."""
        return bool(self.origin & _VERIFIABLE)

    @property
    def began_with_keys(self) -> bool:
        return self.is_verifiable and bool(self.origin & _WITH_KEYS)

    @property
    def began_empty(self) -> bool:
        """Whether `create_session` made it, and not an import or an upgrade."""
        return self.is_verifiable and bool(self.origin & _EMPTY)

    @classmethod
    def of(cls, row: Any) -> "SessionVersion":
        """From a row of `store_sessions`."""
        origin, checksum = divmod(row.incarnation, 1 << CHECKSUM_BITS)
        return cls(origin, checksum, row.seq)

    @staticmethod
    def origin_in(incarnation: int) -> int:
        return incarnation >> CHECKSUM_BITS

    @property
    def incarnation(self) -> int:
        """The column of that name, which holds both the origin and the checksum."""
        return self.origin << CHECKSUM_BITS | self.checksum

    def after(self, codec: Codec, rows: Iterable[EventRow]) -> "SessionVersion":
        """The version once these events are appended."""
        origin, checksum, seq = self
        for row in rows:
            checksum = zlib.crc32(codec.fingerprint(row), checksum)
            seq += 1
        return SessionVersion(origin, checksum, seq)

    def disowned(self) -> "SessionVersion":
        """The same events under another checksum, which makes every handle stale."""
        return self._replace(checksum=zlib.crc32(b"taken over", self.checksum))

    def marker(self) -> str:
        """As a handle carries it."""
        return f"store:{self.origin}:{self.checksum}:{self.seq}"

    @classmethod
    def from_marker(cls, marker: str | None) -> "SessionVersion | None":
        """None for a handle that another service has loaded."""
        owner, *numbers = (marker or "").split(":")
        return cls(*map(int, numbers)) if owner == "store" and len(numbers) == len(cls._fields) else None


class Unmarked(NamedTuple):
    """Stands in for the version of a handle that this store did not load, such as one parsed from JSON."""

    event_ids: frozenset[str]
    last_update_time: float


class NumberedRow(NamedTuple):
    seq: int
    row: EventRow


class SessionHead(NamedTuple):
    """A session's own row, without state and events."""

    key: SessionKey
    version: SessionVersion
    update_time: float

    @classmethod
    def of(cls, row: Any) -> "SessionHead":
        """From a row of `reading.HEADS`."""
        return cls(SessionKey.of(row), SessionVersion.of(row), row.update_time)


class StoredSession(NamedTuple):
    key: SessionKey
    version: SessionVersion
    update_time: float
    state: dict[str, Any]
    events: list[NumberedRow]


class Appended(NamedTuple):
    """The result of an append. The lists hold positions in its batch of events."""

    version: SessionVersion
    # The events that the handle does not have yet.
    unseen: list[int]
    # The events that were inserted now. The other unseen ones were stored by an earlier attempt.
    written: list[int]
