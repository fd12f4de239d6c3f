"""Appends ordinary events, or creates a session, on PostgreSQL in one statement, and so in one round trip.

The statement begins with a step named `head`, which writes the session's row if all is as expected. Every other
step depends on it. If `head` is empty, nothing is written, and the caller finds out why in a transaction.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.tasks.large import LARGE_BYTES, aside
from session_store.database.transaction import POSTGRESQL_CLOCK
from session_store.events.codec import COLUMN_NAMES, Codec, NewEvent
from session_store.events.state import Scope, StateChanges
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.phases import SETTLED_PHASES, Phase
from session_store.storage.runs import journal_rows
from session_store.storage.runs.journal_rows import STEPS
from session_store.storage.runs.run_rows import Lease
from session_store.storage.sessions.notices import NOTICE
from session_store.storage.sessions.reading import EVENT_COLUMNS, payload_bytes
from session_store.storage.sessions.records import SessionVersion, StoredSession
from session_store.storage.sessions.state import STATE_TABLES, Delta, changed_rows, later_time
from session_store.storage.shortcuts.raw_sql import OF_THIS_SESSION, SCHEMA, THIS_SESSION, RawSql, may_write

# The PostgreSQL type of each column, by its name.
_Types = Mapping[str, str]
_EVENT: _Types = (
    {"seq": "bigint"}
    | {column.name: "json" if column.type is tables.JSON else "text" for column in EVENT_COLUMNS}
    | {"timestamp": "float8"}
)
_STATE: _Types = {
    **dict.fromkeys(("name_hash", "name", "exact_name"), "text"),
    "value": "json",
    "ordinal": "bigint",
    "update_time": "float8",
}
_NEW_TIME: sa.ColumnElement[float] = sa.literal_column("excluded.update_time")
_OWNER = ("$app", "$user", "$session")
_SETTLED = ", ".join(f"'{phase}'" for phase in SETTLED_PHASES)
# In a shared commit nobody may wait for a lock, because the others would wait with them. They then go one by one.
_GIVES_WAY = "AND set_config('lock_timeout', '5ms', true) <> ''"


class _Variant(NamedTuple):
    """What decides the statement's text."""

    prefix: str
    # The id of the encryption key, or None for clear text.
    key_id: str | None
    # 2 stands for any more than one.
    events: int
    scopes: tuple[Scope, ...]
    is_leased: bool
    names_invocation: bool
    has_page: bool


class _StoredEntry(NamedTuple):
    ordinal: int
    name: str
    exact_name: str | None
    value: str


async def try_append(
    database: Database,
    codec: Codec,
    key: SessionKey,
    seen: SessionVersion,
    events: Sequence[NewEvent],
    lease: Lease | None,
) -> SessionVersion | None:
    """The new version, or None if nothing was written.

    An event that has attachments, or that asks, answers or rewinds, is left to a transaction.
    """
    encryption_key, rows = codec.keyring.writing, [event.row for event in events]
    is_large = payload_bytes(rows) >= LARGE_BYTES
    if (is_large and (encryption_key or len(rows) > 1)) or any(e.signals or e.row.attachments for e in events):
        return None
    page = lease and lease.page
    if (page and len(page.pieces) > 1) or not (events or page):
        return None
    numbered, reached = list(enumerate(events, start=seen.seq + 1)), seen.after(codec, rows)
    parameters: dict[str, Any] = key.where | {
        "seen_incarnation": seen.incarnation,
        "seen_seq": seen.seq,
        "incarnation": reached.incarnation,
        "seq": reached.seq,
        "update_time": rows[-1].timestamp if rows else None,
    }
    stored = [codec.encrypt_row(encryption_key, key, n, event.row) for n, event in numbered] if encryption_key else rows
    if len(stored) == 1:
        parameters.update(zip(COLUMN_NAMES, stored[0], strict=False))
    elif stored:
        parameters |= _arrays("event", _EVENT, [r._asdict() | {"seq": n} for n, r in enumerate(stored, seen.seq + 1)])
    deltas = [Delta(seq, event.row.timestamp, event.state) for seq, event in numbered if event.state]
    state = changed_rows(key, deltas) if deltas else {}
    for scope, entries in state.items():
        parameters |= _arrays(scope, _STATE, STATE_TABLES[scope].encrypted(codec, encryption_key, entries))
    if lease:
        parameters |= {"run": lease.number, "holder": lease.holder, "invocation": rows and rows[0].invocation_id}
    if lease and page:
        piece = journal_rows.encrypted(encryption_key, (*key, STEPS, lease.number, page.position), page.pieces[0])
        parameters |= {"position": page.position, "piece": piece}

    key_id = encryption_key.id if encryption_key else None
    of_the_run = bool(lease), bool(rows and lease and lease.lacks_invocation), bool(page)
    variant = _Variant(database.prefix, key_id, min(len(rows), 2), tuple(state), *of_the_run)
    alone, in_company = _statements(variant)
    if is_large or state.keys() - {Scope.SESSION}:  # In a group it would hold the others up.
        written = await database.write_in_one_statement(alone.text, alone.arguments(parameters))
    else:
        written = await database.share_commit_of_statement(alone.text, in_company, alone.arguments(parameters))
    return reached if written else None


async def try_create(
    database: Database, codec: Codec, key: SessionKey, first: SessionVersion, now: float, changes: StateChanges
) -> StoredSession | None:
    """None if nothing was written: the id is taken, an earlier session has left rows, or ADK's tables remain."""
    encryption_key, state = codec.keyring.writing, changed_rows(key, [Delta(0, now, changes)])
    parameters = key.where | {"incarnation": first.incarnation, "now": now}
    for scope, entries in state.items():
        parameters |= _arrays(scope, _STATE, STATE_TABLES[scope].encrypted(codec, encryption_key, entries))
    sql = _creating(database.prefix, encryption_key.id if encryption_key else None, tuple(state))
    rows = await database.write_in_one_round_trip(sql.text, [sql.arguments(parameters)])
    if not rows:
        return None
    to_decrypt = sum([len(row[-1] or "") for row in rows]) if codec.keyring.first else 0
    return StoredSession(key, first, now, await aside(to_decrypt, lambda: _merged(codec, key, rows, changes)), [])


def _merged(codec: Codec, key: SessionKey, rows: Sequence[Sequence[Any]], changes: StateChanges) -> dict[str, Any]:
    """The shared state that the statement has found, with its own writes, which it does not see."""
    merged: dict[str, Any] = {}
    for scope, table in STATE_TABLES.items():
        found = sorted((_StoredEntry(*row[1:]) for row in rows if row[0] == scope), key=lambda each: each[:2])
        values = codec.decode_state(table.owner_of(key), found) | codec.decode_entries(changes.get(scope, ()))
        merged |= {table.prefix + name: value for name, value in values.items()}
    return merged


@functools.cache
def _creating(prefix: str, key_id: str | None, scopes: tuple[Scope, ...]) -> RawSql:
    leftovers = " OR ".join(
        f"EXISTS (SELECT FROM {SCHEMA}{each.name} WHERE {OF_THIS_SESSION})" for each in tables.OF_A_SESSION
    )
    head = f"""head AS (
        INSERT INTO {SCHEMA}store_sessions
            (app_name, user_id, id, incarnation, seq, create_time, update_time, write_time)
        SELECT $app::text, $user::text, $session::text, $incarnation, 0, $now::float8, $now, $now
        WHERE NOT EXISTS (SELECT FROM {SCHEMA}store_upgrade WHERE phase <> '{Phase.DROPPED}')
          AND {may_write(key_id)} AND NOT ({leftovers})
        ON CONFLICT (app_name, user_id, id) DO NOTHING RETURNING 1)"""
    results = f"""SELECT NULL::text, NULL::bigint, NULL::text, NULL::text, NULL::text FROM head
        UNION ALL SELECT '{Scope.APP}', ordinal, name, exact_name, value::text FROM head, {SCHEMA}store_app_states
            WHERE app_name = $app
        UNION ALL SELECT '{Scope.USER}', ordinal, name, exact_name, value::text FROM head, {SCHEMA}store_user_states
            WHERE app_name = $app AND user_id = $user"""
    return RawSql(f"WITH {', '.join([head, *_state_steps(scopes)])} {results}", prefix)


def _state_steps(scopes: tuple[Scope, ...]) -> Iterator[str]:
    previous = "head"
    for scope in scopes:
        table, owner = STATE_TABLES[scope].table.name, STATE_TABLES[scope].owner_names
        when = _NEW_TIME if scope is Scope.SESSION else later_time(sa.literal_column(f"{table}.update_time"), _NEW_TIME)
        yield f"""{scope}_state AS ({_insert_from_arrays(table, owner, scope, _STATE, previous)}
            ON CONFLICT ({", ".join(owner)}, name_hash)
            DO UPDATE SET value = excluded.value, update_time = {when} RETURNING 1)"""
        previous = f"{scope}_state"


def _arrays(name: str, columns: _Types, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """The parameters for `_insert_from_arrays`. All are text: for any other array, asyncpg first asks the server."""
    return {
        f"{name}_{column}": [row[column] if kind in ("text", "json") else repr(row[column]) for row in rows]
        for column, kind in columns.items()
    }


def _insert_from_arrays(table: str, owner: Sequence[str], name: str, columns: _Types, after: str = "head") -> str:
    """Counting the rows of the step `after` makes that step finish first, so all writers lock in the same order."""
    names = ", ".join(f'"{column}"' for column in columns)
    values = ", ".join(f'entry."{column}"::{kind}' for column, kind in columns.items())
    arrays = ", ".join(f"${name}_{column}::text[]" for column in columns)
    return f"""INSERT INTO {SCHEMA}{table} ({", ".join(owner)}, {names})
        SELECT {", ".join(_OWNER[: len(owner)])}, {values} FROM unnest({arrays}) AS entry ({names})
        WHERE (SELECT count(*) FROM {after}) > 0"""


@functools.cache
def _statements(variant: _Variant) -> tuple[RawSql, str]:
    """For an append by itself, and for one in a shared commit, with the same parameters."""
    alone = RawSql(_text(variant, "") + " RETURNING 1", variant.prefix)
    return alone, RawSql(_text(variant, _GIVES_WAY), variant.prefix).text


def _text(variant: _Variant, waiting: str) -> str:
    held = f"{OF_THIS_SESSION} AND number = $run AND holder = $holder"
    may_go_on = f"AND EXISTS (SELECT FROM {SCHEMA}store_runs WHERE {held} AND cancel_requested = 0)"
    steps = [
        f"""head AS (
            UPDATE {SCHEMA}store_sessions
            SET incarnation = $incarnation, seq = $seq, update_time = coalesce($update_time, update_time),
                write_time = {POSTGRESQL_CLOCK}
            WHERE {THIS_SESSION} AND incarnation = $seen_incarnation AND seq = $seen_seq
              AND NOT EXISTS (SELECT FROM {SCHEMA}store_upgrade WHERE phase NOT IN ({_SETTLED}))
              AND {may_write(variant.key_id)} {waiting}
              {may_go_on if variant.is_leased else ""}
            RETURNING seq, CASE WHEN followed_until > write_time THEN {NOTICE} END)"""
    ]
    steps += _state_steps(variant.scopes)
    if variant.names_invocation:
        steps.append(
            f"""run AS (UPDATE {SCHEMA}store_runs SET invocation_id = $invocation
            WHERE {held} AND EXISTS (SELECT FROM head))"""
        )
    if variant.has_page:
        page = f"""INSERT INTO {SCHEMA}store_journal (app_name, user_id, session_id, part, run, position, data)
            SELECT $app, $user, $session, '{STEPS}', $run, $position, $piece FROM head
            ON CONFLICT (app_name, user_id, session_id, part, run, position) DO UPDATE SET data = excluded.data"""
        if not variant.events:
            return f"WITH {', '.join(steps)} {page}"
        steps.append(f"page AS ({page})")
    if variant.events > 1:
        return f"WITH {', '.join(steps)} {_insert_from_arrays('store_events', SessionKey._fields, 'event', _EVENT)}"
    return f"""WITH {", ".join(steps)}
        INSERT INTO {SCHEMA}store_events (app_name, user_id, session_id, seq, {", ".join(COLUMN_NAMES)})
        SELECT $app, $user, $session, seq, {", ".join(f"${name}" for name in COLUMN_NAMES)} FROM head"""
