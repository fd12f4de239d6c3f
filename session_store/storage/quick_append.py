"""An ordinary append as one PostgreSQL statement: one new event that has nothing to do with interrupts."""

import functools
from typing import Any

from session_store.database.base import Database
from session_store.database.large import LARGE_BYTES
from session_store.events.attachments import attachments_of
from session_store.events.codec import Codec, EventRow, NewEvent
from session_store.events.state import Scope
from session_store.storage import tables
from session_store.storage.keys import SessionKey
from session_store.storage.loading import payload_bytes
from session_store.storage.phases import SETTLED_PHASES
from session_store.storage.records import Revision
from session_store.storage.runs import Lease
from session_store.storage.state import STATE_TABLES, first_ordinal


async def try_append(
    database: Database, codec: Codec, key: SessionKey, revision: Revision, event: NewEvent, lease: Lease | None
) -> Revision | None:
    """The new revision, or None if nothing was written. The caller then finds out why in a transaction."""
    keys, row = codec.keys, event.row
    writing = keys.writing
    if event.signals or not database.writes_in_one_statement or attachments_of(row.content):
        return None
    if writing and (not keys.are_listed or payload_bytes([row]) >= LARGE_BYTES):
        return None
    reached = revision.after(codec, [row])
    arguments: list[Any] = [*key, *revision, reached.incarnation, *codec.encrypt_row(writing, key, reached.seq, row)]
    for scope, entries in event.state.items():
        if writing:
            owner = STATE_TABLES[scope].owner_of(key)
            entries = [
                e._replace(value=codec.encrypt_value(writing, owner, e.name, e.exact_name, e.value)) for e in entries
            ]
        *texts, places = zip(*sorted(entries), strict=True)
        # Numbers go as text too: for any other array, asyncpg first asks the server about its type.
        arguments += [first_ordinal(scope, reached.seq), *texts, list(map(str, places))]
    arguments += [lease.number, lease.holder] if lease else []
    may_write = _may_write(database.prefix, keys.are_listed, writing.id if writing else None)
    sql = _sql(database.prefix, may_write, tuple(event.state), bool(lease), bool(lease and lease.lacks_invocation))
    written = await database.write_in_one_statement(sql, arguments)
    return reached if written else None


def _may_write(prefix: str, keys_are_listed: bool, key_id: str | None) -> str:
    if key_id:
        return f"EXISTS (SELECT FROM {prefix}store_keys WHERE id = '{key_id}' AND retired = 0)"
    if keys_are_listed:
        return f"NOT EXISTS (SELECT FROM {prefix}store_keys)"
    return f"NOT EXISTS (SELECT FROM {prefix}{tables.VERSION_TABLE} WHERE version_num >= '{tables.EXTENDED_REVISION}')"


@functools.cache
def _sql(prefix: str, may_write: str, scopes: tuple[Scope, ...], leased: bool, names_invocation: bool) -> str:
    """Every write depends on `head`, which is empty if the handle is stale, the lease lost or an upgrade under way."""
    columns = {name: f"${number}" for number, name in enumerate(EventRow._fields, start=7)}
    settled = ", ".join(f"'{phase}'" for phase in SETTLED_PHASES)
    last = 6 + len(columns) + 6 * len(scopes)
    held = f"app_name = $1 AND user_id = $2 AND session_id = $3 AND number = ${last + 1} AND holder = ${last + 2}"
    if_held = f"AND EXISTS (SELECT FROM {prefix}store_runs WHERE {held})" if leased else ""
    steps = [
        f"""head AS (
            UPDATE {prefix}store_sessions
            SET incarnation = $6, seq = seq + 1, update_time = {columns["timestamp"]},
                write_time = date_part('epoch', clock_timestamp())
            WHERE app_name = $1 AND user_id = $2 AND id = $3 AND incarnation = $4 AND seq = $5
              AND NOT EXISTS (SELECT FROM {prefix}store_upgrade WHERE phase NOT IN ({settled})) {if_held}
              AND {may_write}
            RETURNING seq)"""
    ]
    if names_invocation:
        steps.append(
            f"""run AS (UPDATE {prefix}store_runs SET invocation_id = {columns["invocation_id"]}
            WHERE {held} AND EXISTS (SELECT FROM head))"""
        )
    number, previous = 7 + len(columns), "head"
    for scope in scopes:
        table, owner = STATE_TABLES[scope].table.name, STATE_TABLES[scope].owner_names
        arrays = ", ".join(f"${number + place}::text[]" for place in range(1, 6))
        # Counting the rows of the step before makes that step finish first, so all writers lock in the same order.
        steps.append(
            f"""{scope}_state AS (
            INSERT INTO {prefix}{table} ({", ".join(owner)}, name_hash, name, exact_name, value, ordinal, update_time)
            SELECT {", ".join(f"${place + 1}" for place in range(len(owner)))}, name_hash, name, exact_name,
                   value::json, ${number}::bigint + place::bigint, {columns["timestamp"]}
            FROM unnest({arrays}) AS entry (name_hash, name, exact_name, value, place)
            WHERE (SELECT count(*) FROM {previous}) > 0
            ON CONFLICT ({", ".join(owner)}, name_hash)
            DO UPDATE SET value = excluded.value, update_time = excluded.update_time
            RETURNING 1)"""
        )
        number, previous = number + 6, f"{scope}_state"
    names = ", ".join(f'"{name}"' for name in columns)
    return f"""WITH {", ".join(steps)}
        INSERT INTO {prefix}store_events (app_name, user_id, session_id, seq, {names})
        SELECT $1, $2, $3, seq, {", ".join(columns.values())} FROM head"""
