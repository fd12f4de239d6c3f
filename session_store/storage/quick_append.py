"""An append of new events in one PostgreSQL statement. A reply to an interrupt takes one read before it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.large import LARGE_BYTES
from session_store.database.transaction import Row
from session_store.events.attachments import attachments_of
from session_store.events.codec import Codec, EventRow, NewEvent
from session_store.events.documents import Document
from session_store.events.ids import hash_of
from session_store.events.state import Scope
from session_store.storage import replies, tables
from session_store.storage.keys import SessionKey, matching
from session_store.storage.one_statement import (
    SCHEMA,
    Columns,
    Sql,
    add_state,
    arrays_of,
    insert_from_arrays,
    may_write,
    state_steps,
)
from session_store.storage.reading import EVENT_COLUMNS, ITS_EVENTS, decrypted_events, payload_bytes
from session_store.storage.records import Revision
from session_store.storage.replay import OPEN, Entry, Replay, differing, entry_in, with_entry
from session_store.storage.runs import Lease
from session_store.storage.state import Delta

_EVENT: Columns = (
    {"seq": "bigint"}
    | {column.name: "json" if column.type is tables.JSON else "text" for column in EVENT_COLUMNS}
    | {"timestamp": "float8"}
)
_INTERRUPT: Columns = {
    **dict.fromkeys(("id_hash", "id", "kind", "node_path"), "text"),
    "timestamp": "float8",
    "asked_seq": "bigint",
    "answered_seq": "bigint",
}
_events, _interrupts = tables.events.c, tables.interrupts.c
# Only the primary key can supply this order, so the rest of the session is not read.
_QUESTION = (
    sa.select(_events.seq, *(column.label(column.name) for column in EVENT_COLUMNS))
    .where(ITS_EVENTS, _events.seq >= _interrupts.asked_seq)
    .order_by(_events.seq)
    .limit(sa.literal_column("1"))
    .lateral("question")
)
_ENTRIES_WITH_QUESTIONS = (
    sa.select(_interrupts.id_hash, *(_interrupts[name].label(f"entry_{name}") for name in Entry._fields), _QUESTION)
    .select_from(tables.interrupts.join(_QUESTION, sa.true()))
    .where(matching(_interrupts.app_name, _interrupts.user_id, _interrupts.session_id))
    .where(_interrupts.id_hash == sa.any_(sa.cast(sa.bindparam("hashes"), sa.ARRAY(sa.Text))))
)
# In a shared commit nobody may wait for a lock, because the others would wait with them. They then go one by one.
_GIVES_WAY = "AND set_config('lock_timeout', '5ms', true) <> ''"


class _Shape(NamedTuple):
    """What decides the statement's text."""

    prefix: str
    may_write: str
    is_one_event: bool
    scopes: tuple[Scope, ...]
    is_leased: bool
    names_invocation: bool
    sets_interrupts: bool
    forgets_interrupts: bool


async def try_append(
    database: Database,
    codec: Codec,
    key: SessionKey,
    seen: Revision,
    events: Sequence[NewEvent],
    lease: Lease | None,
    guards_replies: bool,
) -> Revision | None:
    """The new revision, or None if nothing was written."""
    writing, rows = codec.keys.writing, [event.row for event in events]
    is_large = payload_bytes(rows) >= LARGE_BYTES
    if (writing and not codec.keys.are_listed) or (is_large and (writing or len(rows) > 1)):
        return None
    if any(attachments_of(row.content) for row in rows):
        return None
    numbered = list(enumerate(events, start=seen.seq + 1))
    changes: dict[str, Entry | None] | None = {}
    if any(event.signals for event in events):
        changes = await _changes_to_interrupts(database, codec, key, numbered, lease, guards_replies)
    if changes is None:
        return None

    reached = seen.after(codec, rows)
    parameters: dict[str, Any] = key.where | {
        "seen_incarnation": seen.incarnation,
        "seen_seq": seen.seq,
        "incarnation": reached.incarnation,
        "seq": reached.seq,
        "update_time": rows[-1].timestamp,
    }
    stored = [codec.encrypt_row(writing, key, seq, event.row) for seq, event in numbered]
    if len(stored) == 1:
        parameters.update(zip(EventRow._fields, stored[0], strict=True))
    else:
        parameters |= arrays_of(
            "event", _EVENT, [row._asdict() | {"seq": n} for n, row in enumerate(stored, seen.seq + 1)]
        )
    deltas = [Delta(seq, event.row.timestamp, event.state) for seq, event in numbered if event.state]
    scopes = add_state(parameters, codec, writing, key, deltas) if deltas else ()
    if lease:
        parameters |= {"run": lease.number, "holder": lease.holder, "invocation": rows[0].invocation_id}
    if entries := [entry._asdict() | {"id_hash": id_hash} for id_hash, entry in changes.items() if entry]:
        parameters |= arrays_of("interrupt", _INTERRUPT, entries)
    parameters["forgotten"] = forgotten = [id_hash for id_hash, entry in changes.items() if entry is None]

    allowed, names_invocation = may_write(codec.keys, writing), bool(lease and lease.lacks_invocation)
    shape = _Shape(
        database.prefix, allowed, len(rows) == 1, scopes, bool(lease), names_invocation, bool(entries), bool(forgotten)
    )
    alone, in_company = _statements(shape)
    if is_large or scopes not in ((), (Scope.SESSION,)):  # It would hold others up, or wait for rows that others share.
        written = bool(await database.write_in_one_statement(alone.text, alone.arguments(parameters)))
    else:
        written = await database.share_commit_of_statement(alone.text, in_company, alone.arguments(parameters))
    return reached if written else None


async def _changes_to_interrupts(
    database: Database,
    codec: Codec,
    key: SessionKey,
    events: Sequence[tuple[int, NewEvent]],
    lease: Lease | None,
    guards_replies: bool,
) -> dict[str, Entry | None] | None:
    """The entries to write, and None for those to delete. The result is None if a transaction must decide.

    What it reads may be out of date by the time of the write, but then so is the revision.
    """
    all_signals = [event.signals for _, event in events if event.signals]
    if any(signals.rewinds_before for signals in all_signals):
        return None
    ids = [id for each in all_signals for id in (*(reply["id"] for reply in each.replies), *each.ends, *each.enclosing)]
    found = (
        await database.query(_ENTRIES_WITH_QUESTIONS, key.where | {"hashes": list(map(hash_of, ids))}) if ids else ()
    )
    replay, questions = Replay(), {}
    for row, (seq, question) in zip(found, decrypted_events(codec, key, found), strict=True):
        replay.now = with_entry(replay.now, row.id_hash, _entry_of(row))
        questions[seq] = question
    before = replay.now

    def is_plainly_allowed(reply: Document) -> bool:
        entry = entry_in(replay.now, hash_of(reply["id"]))
        if entry is None or entry.kind not in replies.GUARDED_KINDS:
            return True
        if entry.answered_seq != OPEN or (lease and entry.asked_seq > lease.arrived_at_seq):
            return False
        question = questions.get(entry.asked_seq)
        return question is not None and not replies.fault_of(entry.kind, codec.to_document(question), reply)

    for seq, event in events:
        if guards_replies and event.signals and not all(map(is_plainly_allowed, event.signals.replies)):
            return None
        replay.add(seq, event.row, event.signals)
        questions[seq] = event.row
    return {id_hash: entry_in(replay.now, id_hash) for id_hash in sorted(differing(before, replay.now))}


def _entry_of(row: Row) -> Entry:
    return Entry._make(getattr(row, f"entry_{name}") for name in Entry._fields)


@functools.cache
def _statements(shape: _Shape) -> tuple[Sql, str]:
    """For an append by itself, and for one in a shared commit, with the same parameters."""
    return Sql(_text(shape, "") + " RETURNING 1", shape.prefix), Sql(_text(shape, _GIVES_WAY), shape.prefix).text


def _text(shape: _Shape, waiting: str) -> str:
    of_session = "app_name = $app AND user_id = $user AND session_id = $session"
    held = f"{of_session} AND number = $run AND holder = $holder"
    steps = [
        f"""head AS (
            UPDATE {SCHEMA}store_sessions
            SET incarnation = $incarnation, seq = $seq, update_time = $update_time,
                write_time = date_part('epoch', statement_timestamp())
            WHERE app_name = $app AND user_id = $user AND id = $session
              AND incarnation = $seen_incarnation AND seq = $seen_seq AND {shape.may_write} {waiting}
              {f"AND EXISTS (SELECT FROM {SCHEMA}store_runs WHERE {held})" if shape.is_leased else ""}
            RETURNING seq)""",
        *state_steps(shape.scopes),
    ]
    if_head = "EXISTS (SELECT FROM head)"
    if shape.names_invocation:
        steps.append(f"run AS (UPDATE {SCHEMA}store_runs SET invocation_id = $invocation WHERE {held} AND {if_head})")
    if shape.sets_interrupts:
        steps.append(
            f"""asked AS ({insert_from_arrays("store_interrupts", SessionKey._fields, "interrupt", _INTERRUPT)}
            ON CONFLICT (app_name, user_id, session_id, id_hash)
            DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in Entry._fields)})"""
        )
    if shape.forgets_interrupts:
        steps.append(
            f"""ended AS (DELETE FROM {SCHEMA}store_interrupts
            WHERE {of_session} AND id_hash = ANY($forgotten::text[]) AND {if_head})"""
        )
    if not shape.is_one_event:
        return f"WITH {', '.join(steps)} {insert_from_arrays('store_events', SessionKey._fields, 'event', _EVENT)}"
    return f"""WITH {", ".join(steps)}
        INSERT INTO {SCHEMA}store_events (app_name, user_id, session_id, seq, {", ".join(EventRow._fields)})
        SELECT $app, $user, $session, seq, {", ".join(f"${name}" for name in EventRow._fields)} FROM head"""
