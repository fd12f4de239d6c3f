"""Creates a session in one PostgreSQL statement."""

import functools
from typing import Any

from session_store.database.base import Database
from session_store.database.large import LARGE_BYTES
from session_store.events.codec import Codec
from session_store.events.state import Scope, StateChanges
from session_store.storage.keys import SessionKey
from session_store.storage.one_statement import SCHEMA, Sql, add_state, may_write, state_steps
from session_store.storage.records import Revision, StoredSession
from session_store.storage.state import STATE_TABLES, Delta


async def try_create(
    database: Database, codec: Codec, key: SessionKey, incarnation: int, now: float, state: StateChanges
) -> StoredSession | None:
    """None if nothing was written."""
    keys, writing = codec.keys, codec.keys.writing
    if not database.writes_in_one_statement:
        return None
    if writing and (not keys.are_listed or sum(len(e.value) for each in state.values() for e in each) >= LARGE_BYTES):
        return None
    parameters: dict[str, Any] = key.where | {"incarnation": incarnation, "now": now}
    scopes = add_state(parameters, codec, writing, key, [Delta(0, now, state)])
    sql = _sql(database.prefix, may_write(keys, writing), scopes)
    rows = await database.write_in_one_statement(sql.text, sql.arguments(parameters))
    if not any(row.scope == Scope.SESSION for row in rows):
        return None
    merged: dict[str, Any] = {}
    for scope, table in STATE_TABLES.items():
        # The statement reads the shared state as it was before its own changes.
        before = [row for row in rows if row.scope == scope and scope is not Scope.SESSION]
        merged |= codec.decode_state(table.owner_of(key), before, table.prefix)
        merged |= {table.prefix + name: value for name, value in codec.decode_entries(state.get(scope, ())).items()}
    return StoredSession(key, Revision(incarnation, 0), now, merged, [])


@functools.cache
def _sql(prefix: str, condition: str, scopes: tuple[Scope, ...]) -> Sql:
    head = f"""head AS (
        INSERT INTO {SCHEMA}store_sessions
            (app_name, user_id, id, incarnation, seq, create_time, update_time, write_time)
        SELECT $app::text, $user::text, $session::text, $incarnation::bigint, 0, $now::float8, $now, $now
        WHERE {condition} ON CONFLICT DO NOTHING RETURNING seq)"""
    columns = "name, exact_name, value::text, ordinal"
    return Sql(
        f"""WITH {", ".join([head, *state_steps(scopes)])}
        SELECT '{Scope.APP}' AS scope, {columns} FROM {SCHEMA}store_app_states WHERE app_name = $app
        UNION ALL SELECT '{Scope.USER}', {columns} FROM {SCHEMA}store_user_states
            WHERE app_name = $app AND user_id = $user
        UNION ALL SELECT '{Scope.SESSION}', NULL, NULL, NULL, seq FROM head
        ORDER BY ordinal, name""",
        prefix,
    )
