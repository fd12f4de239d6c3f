"""The values that pass between the service and the statements."""

from typing import Any, NamedTuple

from session_store.events.codec import EventRow
from session_store.storage.keys import SessionKey


class Revision(NamedTuple):
    """Where a session stands. An append from a handle at another revision is stale."""

    # Random. It changes when a session is deleted and created again.
    incarnation: int
    # The number of events.
    seq: int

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
