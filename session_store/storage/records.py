"""The values that pass between the service and the statements."""

import enum
import hashlib
from typing import Any, NamedTuple

from session_store.codec import Document, EventRow, document_to_row, is_storable_id
from session_store.jsontext import dumps, for_text_column, loads


class Phase(enum.StrEnum):
    """Where a move from ADK's own tables stands."""

    COPYING = "copying"
    LIVE = "live"
    FINISHED = "finished"
    ROLLING_BACK = "rolling_back"
    ROLLED_BACK = "rolled_back"
    DROPPED = "dropped"


# Our tables alone are the truth in these phases, and where there is no phase at all.
SETTLED_PHASES = (Phase.FINISHED, Phase.DROPPED)


class Unsettled(Exception):
    """Tells the caller that ADK's tables have a say. Nothing was written."""

    def __init__(self, phase: str) -> None:
        self.phase = Phase(phase)


class SessionKey(NamedTuple):
    app_name: str
    user_id: str
    session_id: str

    def __str__(self) -> str:
        return f"session {self.session_id!r} (app {self.app_name!r}, user {self.user_id!r})"

    @property
    def is_storable(self) -> bool:
        return all(map(is_storable_id, self))

    @property
    def where(self) -> dict[str, Any]:
        """The parameters of `matching`."""
        return {"app": self.app_name, "user": self.user_id, "session": self.session_id}


class Revision(NamedTuple):
    incarnation: int
    seq: int

    def marker(self) -> str:
        return f"store:{self.incarnation}:{self.seq}"

    @classmethod
    def from_marker(cls, marker: str | None) -> "Revision | None":
        if marker is None or not marker.startswith("store:"):
            return None
        _, incarnation, seq = marker.split(":")
        return cls(int(incarnation), int(seq))


class Unmarked(NamedTuple):
    """What a handle knows that this store did not load, such as one parsed from JSON."""

    event_ids: frozenset[str]
    last_update_time: float


def hash_of(text: str) -> str:
    """Stands in an index for a text of any length."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class StateEntry(NamedTuple):
    name_hash: str
    name: str
    exact_name: str | None
    value: str
    place: int


# By scope, in the order in which writers lock them. Names are without their prefix.
StateChanges = dict[str, list[StateEntry]]


def state_entry(name: str, value: Any, place: int) -> StateEntry:
    shown = for_text_column(name)
    return StateEntry(hash_of(name), shown, None if shown == name else dumps(name), dumps(value), place)


def exact_name(name: str, exact: str | None) -> str:
    return name if exact is None else str(loads(exact))


def split_state(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    scopes: dict[str, dict[str, Any]] = {"session": {}, "app": {}, "user": {}}
    for key, value in state.items():
        prefix, colon, name = key.partition(":")
        if not colon or prefix not in ("app", "user", "temp"):
            scopes["session"][key] = value
        elif prefix != "temp":
            scopes[prefix][name] = value
    return {scope: values for scope, values in scopes.items() if values}


def state_changes(state: dict[str, Any] | None) -> StateChanges:
    if not state:
        return {}
    return {
        scope: [state_entry(name, value, place) for place, (name, value) in enumerate(values.items())]
        for scope, values in split_state(state).items()
    }


class NewEvent(NamedTuple):
    row: EventRow
    state: StateChanges

    @classmethod
    def of(cls, document: Document) -> "NewEvent":
        return cls(document_to_row(document), state_changes(document.get("actions", {}).get("state_delta")))


class StoredSession(NamedTuple):
    key: SessionKey
    revision: Revision
    update_time: float
    state: dict[str, Any]
    # With the sequence number of each.
    events: list[tuple[int, EventRow]]


class Appended(NamedTuple):
    revision: Revision
    # Places in the batch of the events that the handle does not have yet, and of those that were written now.
    unseen: list[int]
    written: list[int]
