"""Compares a session in a file with the stored one of the same id.

They agree if one history begins with the other, and their states differ only in keys that the further events set.
The stored one may have an unfinished run only if the file adds no event.
"""

from collections.abc import Iterable, Iterator

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, EventRow, NewEvent
from session_store.events.documents import Document
from session_store.events.flatten import WIDEST_LIMITS, flatten
from session_store.events.jsontext import canonical, loads
from session_store.operations.transfer.session_files import FileSession
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.sessions import reading
from session_store.storage.sessions.state import STATE_TABLES

_KEYS_NAMED = 5


class SessionDiffers(Exception):
    """Its text says how."""


def differing_keys(one: Document, other: Document) -> set[str]:
    return {
        name
        for name in one.keys() | other.keys()
        if name not in one or name not in other or canonical(one[name]) != canonical(other[name])
    }


def require_agreement(
    tx: Transaction, codec: Codec, session: FileSession, events: Iterable[NewEvent], stored_length: int
) -> set[str]:
    """Returns the keys in which the two states differ."""
    key, state = session.key, STATE_TABLES[session.state.scope]
    stored = reading.all_events(tx, codec, key)
    set_later: set[str] = set()
    length = 0
    for length, event in enumerate(events, start=1):
        if length > stored_length:
            set_later.update(_keys_set_by(event.row))
        elif (found := next(stored, None)) is None or found.seq != length:
            raise SessionDiffers(f"its event {length} is missing from store_events")
        elif differing_fields(codec, found.row, event.row, session):
            raise SessionDiffers(f"its event {length} differs from the file's")
    if length > stored_length and (runs := run_rows.unfinished(tx, key)):
        raise SessionDiffers(f"its run {runs[0].number} is unfinished, and could not go on after the file's events")
    ours = codec.decode_state(key, tx.rows(state.select, key.where))
    differing = differing_keys(ours, session.state.values)
    # Unless the store is ahead, a key that it lacks is simply added.
    unexplained = (differing if length < stored_length else differing & ours.keys()) - set_later
    if unexplained and length < stored_length:
        unexplained -= set(_keys_set_after(tx, codec, key, length))
    if unexplained:
        names = ", ".join(map(repr, sorted(unexplained)[:_KEYS_NAMED]))
        raise SessionDiffers(f"its state differs from the file's in {names}, and no event accounts for that")
    return differing


def differing_fields(codec: Codec, stored: EventRow, given: EventRow, session: FileSession) -> set[str]:
    """Of the events that the two rows load as. A file from `adk web` spells default values out, and a row does not."""
    if given.id in session.undated_events:
        given = given._replace(timestamp=stored.timestamp)
    return set() if codec.same_event(stored, given) else differing_keys(_loaded(codec, stored), _loaded(codec, given))


def _loaded(codec: Codec, row: EventRow) -> Document:
    event = codec.to_event(row)
    return {**flatten(event, WIDEST_LIMITS), "long_running_tool_ids": sorted(event.long_running_tool_ids or ())}


def _keys_set_by(row: EventRow) -> Iterable[str]:
    return loads(row.actions or "{}").get("state_delta") or ()


def _keys_set_after(tx: Transaction, codec: Codec, key: SessionKey, seq: int) -> Iterator[str]:
    for event in reading.all_events(tx, codec, key, seq, whole=False):
        yield from _keys_set_by(event.row)
