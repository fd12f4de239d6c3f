"""Statements that create a session, and that insert its events."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.adk import AlreadyExistsError
from session_store.database.transaction import DatabaseClock, Transaction
from session_store.events.codec import COLUMN_NAMES, Codec, NewEvent
from session_store.events.state import StateChanges
from session_store.storage import key_list, tables
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from session_store.storage.phases import Phase
from session_store.storage.sessions import attachments, owned_rows
from session_store.storage.sessions.reading import THIS_SESSION, payload_bytes
from session_store.storage.sessions.records import SessionVersion
from session_store.storage.sessions.state import Delta, write_state

_sessions = tables.sessions.c
IS_FOLLOWED = _sessions.followed_until > DatabaseClock()
_LOCK_HEAD = (
    sa.select(
        _sessions.incarnation,
        _sessions.seq,
        _sessions.update_time,
        (DatabaseClock() - _sessions.write_time).label("idle_seconds"),
        IS_FOLLOWED.label("is_followed"),
    )
    .where(THIS_SESSION)
    .with_for_update()
)
ADVANCE = (
    tables.sessions.update()
    .where(THIS_SESSION)
    .values(
        incarnation=sa.bindparam("new_incarnation"),
        seq=sa.bindparam("new_seq"),
        update_time=sa.bindparam("new_time"),
        write_time=DatabaseClock(),
    )
)
_EVENT_COLUMN_NAMES = (*SessionKey._fields, "seq", *COLUMN_NAMES)


class LockedHead(NamedTuple):
    version: SessionVersion
    update_time: float
    # Since the last append, by the database's clock.
    idle_seconds: float
    is_followed: bool


# The columns of a session's row that change with its events.
ADVANCING = ("incarnation", "seq", "update_time", "write_time")


def session_row(key: SessionKey, version: SessionVersion, create_time: float, update_time: float) -> dict[str, Any]:
    return {
        "app_name": key.app_name,
        "user_id": key.user_id,
        "id": key.session_id,
        "incarnation": version.incarnation,
        "seq": version.seq,
        "create_time": create_time,
        "update_time": update_time,
        "write_time": update_time,
        "followed_until": None,
    }


def lock_head(tx: Transaction, key: SessionKey) -> LockedHead | None:
    """Locks the session's row until the transaction ends. Every writer of a session starts here."""
    row = tx.first(_LOCK_HEAD, key.where)
    return LockedHead(SessionVersion.of(row), row.update_time, row.idle_seconds, bool(row.is_followed)) if row else None


def advanced_to(version: SessionVersion, last: NewEvent) -> dict[str, Any]:
    """The parameters for ADVANCE, besides the session's key."""
    return {"new_incarnation": version.incarnation, "new_seq": version.seq, "new_time": last.row.timestamp}


def already_exists(key: SessionKey) -> Exception:
    return AlreadyExistsError(f"Session with id {key.session_id} already exists.")


def insert_session(
    tx: Transaction, key: SessionKey, first: SessionVersion, create_time: float, update_time: float, phase: str | None
) -> None:
    """The caller has found no such session. If another writer is quicker, the transaction runs again."""
    tx.insert(tables.sessions, [session_row(key, first, create_time, update_time)])
    # A rollback must not take the new session for the one that ADK's tables still have under this id.
    links = tables.OF_A_COPY if phase == Phase.FINISHED else ()
    owned_rows.delete_leftovers(tx, [key], (*tables.OF_A_SESSION, *links))


def create(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    first: SessionVersion,
    now: float,
    state: StateChanges,
    phase: str | None = None,
) -> None:
    """If the row exists, its origin shows whether it is from an earlier try of this call or from another caller."""
    key_list.key_to_write_with(tx, codec.keyring)
    if (head := lock_head(tx, key)) is None:
        insert_session(tx, key, first, now, now, phase)
        write_state(tx, codec, key, [Delta(0, now, state)])
    elif head.version.origin != first.origin:
        raise already_exists(key)


def insert_events(
    tx: Transaction,
    codec: Codec,
    events: Mapping[SessionKey, index.NumberedEvents],
    check_reply: index.ReplyCheck | None = None,
    histories: index.Histories | None = None,
) -> None:
    """Inserts each session's numbered events and indexes their interrupts, for an append, an import or a copy.

    The caller has locked the sessions and advanced their rows, and updates their state. `check_reply` may refuse an
    event: when it is called, the index is up to date for the interrupts that the event answers.
    A caller that stores a session in several batches passes the same `histories` with each.
    """
    if any(events.values()):
        _insert_rows(tx, codec, events)
    histories = {} if histories is None else histories
    # A session's batches follow one another, so the others are complete.
    for key in histories.keys() - events.keys():
        del histories[key]
    from_the_start = {}
    for key, numbered in events.items():
        if any(event.signals and event.signals.rewinds_before for _, event in numbered):
            head, earlier = lock_head(tx, key), histories.pop(key, None)
            assert head is not None
            histories[key] = index.track_with_rewinds(tx, codec, key, numbered, check_reply, head.version, earlier)
        elif len(events) > 1 and numbered and numbered[0][0] == 1 and not check_reply:
            from_the_start[key] = numbered
        else:
            index.track(tx, codec, key, numbered, check_reply)
    index.track_new_sessions(tx, codec, from_the_start)


def _insert_rows(tx: Transaction, codec: Codec, events: Mapping[SessionKey, index.NumberedEvents]) -> None:
    key = key_list.key_to_write_with(tx, codec.keyring)
    for session, numbered in events.items():
        if attached := {name: data for _, e in numbered for name, data in e.row.attachments.items()}:
            attachments.insert(tx, codec.keyring, key, session, attached)

    def as_stored() -> list[dict[str, Any]]:
        return [
            dict(zip(_EVENT_COLUMN_NAMES, (*session, seq, *codec.encrypt_row(key, session, seq, e.row)), strict=False))
            for session, numbered in events.items()
            for seq, e in numbered
        ]

    to_encrypt = payload_bytes(event.row for numbered in events.values() for _, event in numbered) if key else 0
    tx.insert(tables.events, tx.aside(to_encrypt, as_stored))
