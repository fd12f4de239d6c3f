"""What a follower reads: a session's next events, how a run stands, and the partial events that it streams."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, ForUniqueKeys
from session_store.database.transaction import Parameters, Row, Statement, Transaction
from session_store.events.codec import Codec
from session_store.events.jsontext import for_text_column
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.runs.journal_rows import PARTIALS, JournalPage
from session_store.storage.runs.run_rows import Lease, Status
from session_store.storage.sessions import notices
from session_store.storage.sessions.reading import EVENT_COLUMNS, EVENT_OWNER, ITS_EVENTS, SESSION_KEY, THIS_SESSION
from session_store.storage.sessions.records import SessionVersion
from session_store.storage.sessions.writing import IS_FOLLOWED, lock_head

# All that a follower holds in memory.
EVENTS_AT_ONCE = 50
_PARTIAL_ROWS_AT_ONCE = 200
_sessions, _events, _runs, _journal = tables.sessions.c, tables.events.c, tables.runs.c, tables.journal.c


def _of_the_session(columns: Any) -> sa.ColumnElement[bool]:
    own = columns.app_name, columns.user_id, columns.session_id
    return sa.and_(*(column == part for column, part in zip(own, SESSION_KEY, strict=True)))


_ARE_PARTIALS = _journal.part == sa.literal_column(f"'{PARTIALS}'")


def _of_a_session(its_journal: sa.ColumnElement[bool]) -> tuple[Any, ...]:
    # It differs whenever partial events have been added.
    streamed = sa.select(sa.func.min(_journal.run - _journal.position)).where(its_journal, _ARE_PARTIALS)
    return _sessions.incarnation, _sessions.seq.label("last_seq"), streamed.scalar_subquery().label("streamed")


_OF_SESSION = _of_a_session(_of_the_session(_journal))
_OF_RUN = (_runs.status, _runs.cancel_requested, _runs.create_time, _runs.attempts, _runs.start_seq, _runs.end_seq)
_SESSIONS = ForKeys(sa.select(*SESSION_KEY[:2], _sessions.id.label("session_id"), *_OF_SESSION), *SESSION_KEY)
_RUNS = ForUniqueKeys(sa.select(*tables.runs.primary_key, *_OF_RUN), *tables.runs.primary_key)
_SEQ_OF = ForUniqueKeys(sa.select(_events.seq), *EVENT_OWNER, _events.id)
_FOLLOW = tables.sessions.update().where(THIS_SESSION).values(followed_until=run_rows.LEASE_END)
IS_IT_FOLLOWED = sa.select(_sessions.seq).where(THIS_SESSION, IS_FOLLOWED)
_ITS_PARTIALS = sa.and_(journal_rows.OF_SESSION, _ARE_PARTIALS)
_NEW_PARTIALS = (
    sa.select(_journal.run, _journal.position, _journal.data)
    .where(_ITS_PARTIALS, sa.or_(_journal.run != sa.bindparam("item"), _journal.position > sa.bindparam("after")))
    .order_by(_journal.run, _journal.position)
    .limit(sa.literal_column(str(_PARTIAL_ROWS_AT_ONCE)))
)
_DELETE_PARTIALS = tables.journal.delete().where(_ITS_PARTIALS, _journal.position < sa.bindparam("item"))
_LAST_WORDS = (
    sa.select(_events.author, _events.branch, _events.node_path, sa.func.max(_events.seq).label("seq"))
    .where(ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.content.is_not(None))
    .group_by(_events.author, _events.branch, _events.node_path)
)


class Stamp(NamedTuple):
    """There is news for a follower once this differs from what it has last read."""

    origin: int
    seq: int
    streamed: int | None
    # The columns `_OF_RUN`, if it follows a run that exists.
    run: tuple[Any, ...] | None

    @classmethod
    def of(cls, session: Row, run: Row | None) -> "Stamp":
        columns = run and run.status and tuple(getattr(run, column.name) for column in _OF_RUN)
        return cls(SessionVersion.origin_in(session.incarnation), session.last_seq, session.streamed, columns or None)


@functools.cache
def _next_events() -> Statement:
    after = sa.bindparam("after", type_=sa.BigInteger)
    is_next = sa.and_(_events.seq > after, _events.seq <= after + sa.literal_column(str(EVENTS_AT_ONCE)))
    # Each table also names the session by the parameters, so that Citus sees that all rows are on one shard.
    tables_joined = tables.sessions.outerjoin(tables.runs, sa.and_(_of_the_session(_runs), run_rows.THIS_RUN))
    tables_joined = tables_joined.outerjoin(tables.events, sa.and_(_of_the_session(_events), ITS_EVENTS, is_next))
    columns = *_of_a_session(journal_rows.OF_SESSION), *_OF_RUN, _events.seq, *EVENT_COLUMNS
    return sa.select(*columns).select_from(tables_joined).where(THIS_SESSION)


def query(key: SessionKey, run: int | None, after: int) -> tuple[Statement, Parameters]:
    """One statement, and so one snapshot. Each row has the session, the run, and one of the next events or none."""
    return _next_events(), key.where | {"item": run or 0, "after": after}


def has_begun(run: Row) -> bool:
    return bool(run.status != Status.WAITING or run.attempts)


def stamps(tx: Transaction, wanted: Sequence[tuple[SessionKey, int | None]]) -> list[Stamp | None]:
    """For each session, and perhaps one of its runs. None if the session is gone."""
    sessions = {SessionKey.of(row): row for row in _SESSIONS.rows(tx, sorted({key for key, _ in wanted}))}
    numbered = sorted({(*key, number) for key, number in wanted if number})
    runs = {(SessionKey.of(row), row.number): row for row in _RUNS.rows(tx, numbered)}
    return [Stamp.of(sessions[key], runs.get((key, run))) if key in sessions else None for key, run in wanted]


def seq_of(tx: Transaction, key: SessionKey, event_id: str) -> int | None:
    return next((row.seq for row in _SEQ_OF.rows(tx, [(*key, event_id)])), None)


def mark_as_followed(tx: Transaction, key: SessionKey, seconds: float) -> None:
    tx.execute(_FOLLOW, key.where | {"seconds": seconds})


# Who speaks in an event: its author, its branch and its node's path. One speaker streams one message at a time.
Speaker = tuple[str, str, str]


def speaker(author: str | None, branch: str | None, path: str | None) -> Speaker:
    return for_text_column(author or ""), for_text_column(branch or ""), for_text_column(path or "")


def last_words(tx: Transaction, key: SessionKey, after: int) -> dict[Speaker, int]:
    """The number of each speaker's last stored message, among those after this one."""
    rows = tx.rows(_LAST_WORDS, key.where | {"after": after})
    return {speaker(row.author, row.branch, row.node_path): row.seq for row in rows}


def write_partials(
    tx: Transaction, codec: Codec, lease: Lease, attempt: int, rows: Sequence[tuple[int, str]], keep_from: int
) -> None:
    """Each row has the number of its last partial event, and its text."""
    if lock_head(tx, lease.key) and (run := tx.first(run_rows.FIND_HELD, lease.where)):
        lease.is_cancelled = bool(run.cancel_requested)
        tx.execute(_DELETE_PARTIALS, lease.key.where | {"item": keep_from})
        for position, text in rows:
            journal_rows.write(tx, codec, lease.key, PARTIALS, attempt, JournalPage(position, [text]))
        notices.send(tx, lease.key)


def read_partials(
    tx: Transaction, codec: Codec, key: SessionKey, attempt: int, after: int
) -> tuple[list[tuple[int, str]], bool]:
    """The rows after this partial event, each with its attempt, and whether there may be more."""
    rows = tx.rows(_NEW_PARTIALS, key.where | {"item": attempt, "after": after})
    texts = [
        (row.run, journal_rows.decrypted(codec, (*key, PARTIALS, row.run, row.position), row.data)) for row in rows
    ]
    return texts, len(rows) == _PARTIAL_ROWS_AT_ONCE
