"""Gives an ordinary message the turn on a free session, on PostgreSQL in one round trip.

One statement is sent twice in one transaction: first it locks the session's row, and then it writes. A single pass
would look at the runs as they were before it got the lock. If it writes nothing, `turns.take` finds out why.
"""

import functools

from session_store.database.base import Database
from session_store.database.transaction import POSTGRESQL_CLOCK
from session_store.events.codec import Codec
from session_store.storage.runs.journal_rows import PIECE_CHARACTERS, STEPS
from session_store.storage.runs.run_rows import Kind, Status
from session_store.storage.runs.turns import ARRIVED, PlaceInQueue, RunRequest, place_of
from session_store.storage.sessions.records import CHECKSUM_BITS
from session_store.storage.shortcuts.raw_sql import OF_THIS_SESSION, SCHEMA, THIS_SESSION, RawSql, may_write


async def try_take(database: Database, codec: Codec, request: RunRequest) -> PlaceInQueue | None:
    """Not with keys: an encrypted journal is bound to the run's number, which is not known yet."""
    may_repeat_another = request.request_id is not None or request.resumes is not None or request.replies
    if not database.writes_in_one_statement or codec.keyring.first or may_repeat_another:
        return None
    if request.kind is not Kind.RUN or len(request.journal or "") > PIECE_CHARACTERS // 2:
        return None
    sql, given = _statement(database.prefix), request.key.where | {"holder": request.holder}
    given["seconds"] = request.lease_seconds
    passes = [given | {"writes": False, "journal": None}, given | {"writes": True, "journal": request.journal}]
    rows = await database.write_in_one_round_trip(sql.text, list(map(sql.arguments, passes)))
    return next((place_of(request, number, seq, Status.RUNNING) for number, seq in rows if number), None)


@functools.cache
def _statement(prefix: str) -> RawSql:
    """A row's `xmax` names the transaction that has locked it. The subquery keeps one plan good for both passes."""
    text = f"""WITH locked AS (
            SELECT FROM {SCHEMA}store_sessions WHERE {THIS_SESSION} AND NOT (SELECT $writes::bool)
            FOR UPDATE SKIP LOCKED),
        head AS (
            SELECT incarnation, seq, coalesce(number, 0) + 1 AS number
            FROM {SCHEMA}store_sessions AS own LEFT JOIN (
                SELECT number, end_time FROM {SCHEMA}store_runs WHERE {OF_THIS_SESSION} ORDER BY number DESC LIMIT 1
            ) AS last ON true
            WHERE {THIS_SESSION} AND (SELECT $writes) AND own.xmax = pg_current_xact_id()::xid
              AND {may_write(None)} AND (number IS NULL OR end_time IS NOT NULL)
              AND NOT EXISTS (
                SELECT FROM {SCHEMA}store_journal WHERE {OF_THIS_SESSION} AND run > coalesce(number, 0))),
        run AS (
            INSERT INTO {SCHEMA}store_runs (app_name, user_id, session_id, number, session_origin, kind, status,
                holder, lease_until, attempts, cancel_requested, create_time, start_seq)
            SELECT $app, $user, $session, number, incarnation >> {CHECKSUM_BITS}, '{Kind.RUN}', '{Status.RUNNING}',
                $holder, {POSTGRESQL_CLOCK} + $seconds, 1, 0, {POSTGRESQL_CLOCK}, seq FROM head),
        page AS (
            INSERT INTO {SCHEMA}store_journal (app_name, user_id, session_id, part, run, position, data)
            SELECT $app, $user, $session, '{STEPS}', number, 0, '["{ARRIVED}",' || seq || ']' || chr(10) || $journal
            FROM head)
        SELECT number, seq FROM head UNION ALL SELECT NULL, NULL FROM locked"""
    return RawSql(text, prefix)
