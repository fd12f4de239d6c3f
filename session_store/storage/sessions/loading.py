"""Loads one session with its events and state in one statement, which is one snapshot and one round trip.

The statement is a UNION ALL. Its column `part` says what a row is, and the columns of the other parts are NULL.
"""

import functools
import logging
import operator
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import Unplanned
from session_store.database.tasks.large import building
from session_store.database.transaction import Parameters, Row, Statement, Transaction
from session_store.events.attachments import NO_ATTACHMENTS, Attachments
from session_store.events.codec import COLUMN_NAMES, Codec
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.reading import (
    EVENT_COLUMNS,
    ITS_EVENTS,
    THIS_SESSION,
    decrypted_events,
    payload_bytes,
    with_attachments,
)
from session_store.storage.sessions.records import SessionVersion, StoredSession
from session_store.storage.sessions.state import STATE_TABLES

logger = logging.getLogger("session_store")
_sessions, _events = tables.sessions.c, tables.events.c
_EVENT, _HEAD, _PHASE, *_state_parts = range(3 + len(STATE_TABLES))
_STATE_PARTS = dict(zip(_state_parts, STATE_TABLES.values(), strict=True))
_COLUMNS = ("seq", *COLUMN_NAMES, "incarnation", "update_time", "ordinal", "name", "exact_name", "value", "phase")
_LARGEST_LIMIT = 2**62


class Selection(NamedTuple):
    """Which events to load: the last `recent` of them, those from the time `since` on, or by default all."""

    recent: int | None = None
    since: float | None = None
    # As if the session ended with this event.
    up_to: int | None = None
    first_seq: int | None = None
    # For `SinceCompaction`. It is not for the statement.
    overlap_size: int | None = None


class Loaded(NamedTuple):
    phase: str | None
    session: StoredSession | None


def _part(part: int, **columns: Any) -> sa.Select[Any]:
    # PostgreSQL takes a column that is NULL in the first two parts for text.
    columns.setdefault("ordinal", sa.cast(sa.null(), sa.BigInteger))
    labelled = [columns.get(name, sa.null()).label(name) for name in _COLUMNS]
    return sa.select(sa.literal_column(str(part)).label("part"), *labelled)


def _events_to_load(recent: bool, since: bool, up_to: bool, first_seq: bool) -> sa.Select[Any]:
    events = sa.select(_events.seq, *EVENT_COLUMNS).where(ITS_EVENTS)
    if since:
        events = events.where(_events.timestamp >= sa.bindparam("since"))
    if up_to:
        events = events.where(_events.seq <= sa.bindparam("up_to"))
    if first_seq:
        # In this order only the primary key can serve it. PostgreSQL might read the whole session by its ids.
        events = events.where(_events.seq >= sa.bindparam("first_seq")).order_by(_events.seq)
    if recent:
        return events.order_by(_events.seq.desc()).limit(Unplanned(sa.bindparam("recent", type_=sa.BigInteger)))
    return events


@functools.cache
def _load_statement(recent: bool, since: bool, up_to: bool, first_seq: bool) -> Statement:
    events = _part(_EVENT, **dict(_events_to_load(recent, since, up_to, first_seq).subquery().c.items()))
    head = _part(_HEAD, seq=_sessions.seq, incarnation=_sessions.incarnation, update_time=_sessions.update_time)
    states = [
        _part(part, **{name: state.table.c[name] for name in ("ordinal", "name", "exact_name", "value")}).where(
            state.owned
        )
        for part, state in _STATE_PARTS.items()
    ]
    return sa.union_all(events, head.where(THIS_SESSION), *states, _part(_PHASE, phase=tables.upgrade.c.phase))


def load_query(key: SessionKey, selection: Selection) -> tuple[Statement, Parameters]:
    parameters = key.where | {
        "recent": min(selection.recent or 0, _LARGEST_LIMIT),
        "since": max(-sys.float_info.max, min(selection.since or 0.0, sys.float_info.max)),
        "up_to": selection.up_to,
        "first_seq": selection.first_seq,
    }
    return _load_statement(*[each is not None for each in selection[:-1]]), parameters


def parse_load(codec: Codec, key: SessionKey, rows: Sequence[Row]) -> Loaded:
    """The events lack their attachments."""
    parts: dict[int, list[Row]] = defaultdict(list)
    for row in rows:
        parts[row.part].append(row)
    phase = next((row.phase for row in parts[_PHASE]), None)
    if not parts[_HEAD]:
        return Loaded(phase, None)
    state: dict[str, Any] = {}
    for part, table in _STATE_PARTS.items():
        entries = sorted(parts[part], key=operator.attrgetter("ordinal", "name"))
        state |= codec.decode_state(table.owner_of(key), entries, table.prefix)
    [head] = parts[_HEAD]
    in_order = sorted(parts[_EVENT], key=operator.attrgetter("seq"))
    events = building(len(in_order), lambda: decrypted_events(codec, key, in_order))
    return Loaded(phase, StoredSession(key, SessionVersion.of(head), head.update_time, state, events))


def warn_of_a_gap(session: StoredSession, selection: Selection) -> None:
    """Events that are picked by their time may have gaps between them."""
    last = min(session.version.seq, _LARGEST_LIMIT if selection.up_to is None else selection.up_to)
    expected = min(
        max(last - (selection.first_seq or 1) + 1, 0), _LARGEST_LIMIT if selection.recent is None else selection.recent
    )
    events = session.events
    is_whole = len(events) == expected and (
        not events or (events[0].seq, events[-1].seq) == (last - expected + 1, last)
    )
    if selection.since is None and not is_whole:
        logger.warning(
            "The %s has a gap in its events: rows of store_events were deleted or added with SQL. It is loaded as it "
            "is. `session-store doctor URL` names the rows.",
            session.key,
        )


def load(
    tx: Transaction,
    codec: Codec,
    key: SessionKey,
    selection: Selection,
    known_attachments: Attachments = NO_ATTACHMENTS,
) -> StoredSession | None:
    rows = tx.rows(*load_query(key, selection))
    if session := tx.aside(bytes_to_decrypt(codec, rows), lambda: parse_load(codec, key, rows)).session:
        with_attachments(tx, codec, key, session.events, known_attachments)
    return session


def bytes_to_decrypt(codec: Codec, rows: Sequence[Row]) -> int:
    return payload_bytes(rows) + sum([len(row.value or "") for row in rows]) if codec.keyring.first else 0
