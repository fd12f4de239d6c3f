"""Statements that create and delete a session, and that insert its events."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.adk import AlreadyExistsError
from session_store.database.transaction import DatabaseClock, Statement, Transaction
from session_store.events.attachments import attachments_of
from session_store.events.codec import Codec, EventRow
from session_store.events.state import Scope, StateChanges
from session_store.storage import attachments, interrupts, key_list, schema, session_runs, tables
from session_store.storage.keys import Owner, SessionKey, matching, where
from session_store.storage.reading import THIS_SESSION, payload_bytes
from session_store.storage.records import Revision
from session_store.storage.state import STATE_TABLES, Delta, write_state

_sessions = tables.sessions.c
_LOCK_HEAD = (
    sa.select(
        _sessions.incarnation,
        _sessions.seq,
        _sessions.update_time,
        (DatabaseClock() - _sessions.write_time).label("idle_seconds"),
    )
    .where(THIS_SESSION)
    .with_for_update()
)
_DELETE_SESSION = tables.sessions.delete().where(THIS_SESSION)
_EVENT_COLUMN_NAMES = (*SessionKey._fields, "seq", *EventRow._fields)


class LockedHead(NamedTuple):
    revision: Revision
    update_time: float
    # Since the last append, by the database's clock.
    idle_seconds: float


def new_incarnation() -> int:
    return secrets.randbits(62) + 1


# The columns of a session's row that change with its events.
ADVANCING = ("incarnation", "seq", "update_time", "write_time")


def session_row(key: SessionKey, revision: Revision, create_time: float, update_time: float) -> dict[str, Any]:
    return {
        "app_name": key.app_name,
        "user_id": key.user_id,
        "id": key.session_id,
        "incarnation": revision.incarnation,
        "seq": revision.seq,
        "create_time": create_time,
        "update_time": update_time,
        "write_time": update_time,
    }


def lock_head(tx: Transaction, key: SessionKey) -> LockedHead | None:
    """Locks the session's row until the transaction ends. Every writer of a session starts here."""
    row = tx.first(_LOCK_HEAD, key.where)
    return LockedHead(Revision(row.incarnation, row.seq), row.update_time, row.idle_seconds) if row else None


def already_exists(key: SessionKey) -> Exception:
    return AlreadyExistsError(f"Session with id {key.session_id} already exists.")


def create(tx: Transaction, codec: Codec, key: SessionKey, incarnation: int, now: float, state: StateChanges) -> None:
    """The random incarnation shows whether an existing row is from our own retry or from a concurrent create."""
    key_list.key_to_write_with(tx, codec.keys)
    tx.upsert(tables.sessions, [session_row(key, Revision(incarnation, 0), now, now)], ())
    head = lock_head(tx, key)
    if head is None or not head.revision.is_of_same_session(Revision(incarnation, 0)):
        raise already_exists(key)
    if head.revision.seq == 0:
        write_state(tx, codec, key, [Delta(0, now, state)])


def insert_events(
    tx: Transaction,
    codec: Codec,
    events: Mapping[SessionKey, interrupts.NumberedEvents],
    check_reply: interrupts.ReplyCheck | None = None,
    replays: interrupts.Replays | None = None,
) -> None:
    """Inserts each session's numbered events and indexes their interrupts, for an append, an import or a copy.

    The caller has locked the sessions and advanced their rows, and updates their state. `check_reply` may refuse an
    event: when it is called, the index is up to date for the interrupts that the event answers.
    A caller that stores a session in several batches passes the same `replays` with each.
    """
    if any(events.values()):
        _insert_rows(tx, codec, events)
    replays = {} if replays is None else replays
    # A session's batches follow one another, so the others are complete.
    for key in replays.keys() - events.keys():
        del replays[key]
    from_the_start = {}
    for key, numbered in events.items():
        if any(event.signals and event.signals.rewinds_before for _, event in numbered):
            head, earlier = lock_head(tx, key), replays.pop(key, None)
            assert head is not None
            replays[key] = interrupts.track_with_rewinds(tx, codec, key, numbered, check_reply, head.revision, earlier)
        elif len(events) > 1 and numbered and numbered[0][0] == 1 and not check_reply:
            from_the_start[key] = numbered
        else:
            interrupts.track(tx, key, numbered, check_reply)
    interrupts.track_new_sessions(tx, from_the_start)


def _insert_rows(tx: Transaction, codec: Codec, events: Mapping[SessionKey, interrupts.NumberedEvents]) -> None:
    key = key_list.key_to_write_with(tx, codec.keys)
    for session, numbered in events.items():
        if attached := {name: data for _, e in numbered for name, data in attachments_of(e.row.content).items()}:
            key_list.require_extended(codec.keys)
            attachments.insert(tx, codec.keys, key, session, attached)

    def as_stored() -> list[dict[str, Any]]:
        return [
            dict(zip(_EVENT_COLUMN_NAMES, (*session, seq, *codec.encrypt_row(key, session, seq, e.row)), strict=True))
            for session, numbered in events.items()
            for seq, e in numbered
        ]

    to_encrypt = payload_bytes(event.row for numbered in events.values() for _, event in numbered) if key else 0
    tx.insert(tables.events, tx.aside(to_encrypt, as_stored))


@functools.cache
def _deletes_of_its_rows(extended: bool, in_one_statement: bool) -> list[Statement]:
    owned = [tables.events, tables.session_states, tables.interrupts, *[tables.runs, tables.attachments] * extended]
    first, *others = [t.delete().where(matching(t.c.app_name, t.c.user_id, t.c.session_id)) for t in owned]
    return [first.add_cte(*(other.cte() for other in others))] if in_one_statement else [first, *others]


def delete(tx: Transaction, key: SessionKey) -> None:
    # The session's row goes first. That waits for an append in flight, so the other deletes see what it wrote.
    tx.execute(_DELETE_SESSION, key.where)
    for statement in _deletes_of_its_rows(schema.is_extended(tx), tx.dialect.name == "postgresql"):
        tx.execute(statement, key.where)


def delete_the_rest(tx: Transaction, under: Owner) -> None:
    """What outlasts sessions: orphaned runs, and a user's own state, or an app's with all of its users'."""
    session_runs.delete_orphans(tx, under)
    for state in STATE_TABLES[Scope.APP], STATE_TABLES[Scope.USER]:
        if len(state.owner_columns) >= len(under):
            tx.execute(state.table.delete().where(matching(*state.owner_columns[: len(under)])), where(under))
