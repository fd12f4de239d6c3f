"""Statements that read events, and that list sessions."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.lookups import ForUniqueKeys, KeyScan, Unplanned
from session_store.database.transaction import Row, Statement, Transaction
from session_store.events.attachments import NO_ATTACHMENTS, REFERENCE_START, Attachments, references_in
from session_store.events.codec import COLUMN_NAMES, SECRET_COLUMNS, Codec, EventRow
from session_store.events.state import Scope
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions import attachments
from session_store.storage.sessions.records import NumberedRow, SessionHead, StoredSession
from session_store.storage.sessions.state import STATE_TABLES

EVENTS_AT_ONCE = 200
_sessions, _events = tables.sessions.c, tables.events.c
SESSION_KEY = [_sessions.app_name, _sessions.user_id, _sessions.id]
EVENT_OWNER = [_events.app_name, _events.user_id, _events.session_id]
THIS_SESSION = matching(*SESSION_KEY)
ITS_EVENTS = matching(*EVENT_OWNER)
EVENT_COLUMNS = [_events[name] for name in COLUMN_NAMES]
# Its rows make a `SessionHead`.
HEADS = sa.select(
    _sessions.app_name,
    _sessions.user_id,
    _sessions.id.label("session_id"),
    _sessions.incarnation,
    _sessions.seq,
    _sessions.update_time,
)
THIS_HEAD = HEADS.where(THIS_SESSION)
_EVENTS_BY_ID = ForUniqueKeys(sa.select(*EVENT_OWNER, _events.seq, *EVENT_COLUMNS), *EVENT_OWNER, _events.id)
_EVENTS_BY_SEQ = ForUniqueKeys(sa.select(*EVENT_OWNER, _events.seq, *EVENT_COLUMNS), *EVENT_OWNER, _events.seq)
_EVENT_PAGE = (
    sa.select(_events.seq, *EVENT_COLUMNS)
    .where(ITS_EVENTS, _events.seq > sa.bindparam("after"))
    .order_by(_events.seq)
    .limit(Unplanned(sa.bindparam("limit", type_=sa.BigInteger)))
)
_payloads_of = operator.attrgetter(*SECRET_COLUMNS)
_event_columns_of = operator.attrgetter(*COLUMN_NAMES)


def decrypted_events(codec: Codec, key: SessionKey, rows: Iterable[Row]) -> list[NumberedRow]:
    """Every stored event is read through this. The rows have `seq` and EVENT_COLUMNS. Attachments are not read."""
    new = tuple.__new__  # Several times quicker than calling the classes, which counts in a long session.
    decrypt, unread = codec.decrypt_row, (NO_ATTACHMENTS,)
    return [
        new(NumberedRow, (row.seq, decrypt(key, row.seq, new(EventRow, _event_columns_of(row) + unread))))
        for row in rows
    ]


def attachments_needed(events: Sequence[NumberedRow]) -> dict[int, dict[str, int]]:
    """For each event that refers to attachments, by its place in the list, their sizes."""
    return {
        place: sizes
        for place, (_, row) in enumerate(events)
        if row.content and REFERENCE_START in row.content and (sizes := references_in(row.content))
    }


def with_attachments(
    tx: Transaction, codec: Codec, key: SessionKey, events: list[NumberedRow], known: Attachments = NO_ATTACHMENTS
) -> list[NumberedRow]:
    """Reads the attachments that the events refer to, unless they are `known`. Changes the list, and returns it."""
    if needed := attachments_needed(events):
        sizes = {digest: size for sizes in needed.values() for digest, size in sizes.items() if digest not in known}
        attach(events, needed, {**known, **attachments.read(tx, codec.keyring, key, sizes)})
    return events


def attach(events: list[NumberedRow], needed: dict[int, dict[str, int]], found: Attachments) -> None:
    for place, digests in needed.items():
        seq, row = events[place]
        events[place] = NumberedRow(seq, row._replace(attachments={digest: found[digest] for digest in digests}))


def whole_events(tx: Transaction, codec: Codec, key: SessionKey, rows: Iterable[Row]) -> list[NumberedRow]:
    return with_attachments(tx, codec, key, decrypted_aside(tx, codec, key, list(rows)))


def decrypted_aside(tx: Transaction, codec: Codec, key: SessionKey, rows: Sequence[Row]) -> list[NumberedRow]:
    return tx.aside(payload_bytes(rows) if codec.keyring.first else 0, lambda: decrypted_events(codec, key, rows))


def payload_bytes(rows: Iterable[Row | EventRow]) -> int:
    """Roughly, and quickly."""
    return sum(map(len, filter(None, itertools.chain.from_iterable(map(_payloads_of, rows)))))


def event_page(
    tx: Transaction, codec: Codec, key: SessionKey, after: int, limit: int, *, whole: bool = True
) -> list[NumberedRow]:
    """Unless `whole`, references stand in place of the attachments."""
    rows = tx.rows(_EVENT_PAGE, key.where | {"after": after, "limit": limit})
    return whole_events(tx, codec, key, rows) if whole else decrypted_aside(tx, codec, key, rows)


def event_at(tx: Transaction, codec: Codec, key: SessionKey, seq: int) -> EventRow:
    [found] = event_page(tx, codec, key, seq - 1, 1)
    return found.row


def _of_many_sessions(tx: Transaction, codec: Codec, rows: Sequence[Row]) -> Iterator[tuple[SessionKey, NumberedRow]]:
    for key, own in itertools.groupby(rows, SessionKey.of):
        yield from ((key, event) for event in whole_events(tx, codec, key, own))


def events_by_id(tx: Transaction, codec: Codec, ids: Sequence[Sequence[str]]) -> dict[tuple[str, ...], NumberedRow]:
    """Each id, and each key of the result, is a session's key followed by an event's id."""
    return {(*key, event.row.id): event for key, event in _of_many_sessions(tx, codec, _EVENTS_BY_ID.rows(tx, ids))}


def events_by_seq(
    tx: Transaction, codec: Codec, places: Iterable[tuple[SessionKey, int]]
) -> dict[tuple[SessionKey, int], EventRow]:
    rows = _EVENTS_BY_SEQ.rows(tx, [(*key, seq) for key, seq in places])
    return {(key, seq): row for key, (seq, row) in _of_many_sessions(tx, codec, rows)}


def all_events(
    tx: Transaction, codec: Codec, key: SessionKey, after: int = 0, *, whole: bool = True
) -> Iterator[NumberedRow]:
    """In order, with one page in memory at a time."""
    while True:
        page = event_page(tx, codec, key, after, EVENTS_AT_ONCE, whole=whole)
        yield from page
        if len(page) < EVENTS_AT_ONCE:
            return
        after = page[-1].seq


@functools.cache
def _listing_statements(key_parts: int) -> tuple[Statement, dict[Scope, Statement]]:
    """The sessions, and each scope's state, of an app (one part of the key) or of a user (two)."""
    heads = HEADS.where(matching(*SESSION_KEY[:key_parts]))
    states = {
        scope: table.entries.add_columns(*table.owner_columns)
        .where(matching(*table.owner_columns[:key_parts]))
        .order_by(*table.in_order)
        for scope, table in STATE_TABLES.items()
    }
    return heads.order_by(_sessions.update_time, _sessions.user_id, _sessions.id), states


def list_sessions(tx: Transaction, codec: Codec, app_name: str, user_id: str | None) -> list[StoredSession]:
    under: Owner = (app_name,) if user_id is None else (app_name, user_id)
    heads, states = _listing_statements(len(under))
    found = list(map(SessionHead.of, tx.rows(heads, where(under))))
    return with_states(codec, found, {scope: tx.rows(select, where(under)) for scope, select in states.items()})


def with_states(
    codec: Codec, heads: Sequence[SessionHead], states: Mapping[Scope, Sequence[Row]]
) -> list[StoredSession]:
    """Gives each session its merged state, from rows of the state tables that have their owner's columns."""
    grouped = [(STATE_TABLES[scope], STATE_TABLES[scope].by_owner(rows)) for scope, rows in states.items()]
    sessions = []
    for key, version, update_time in heads:
        state: dict[str, Any] = {}
        for table, by_owner in grouped:
            owner = table.owner_of(key)
            state |= codec.decode_state(owner, by_owner.get(owner, ()), table.prefix)
        sessions.append(StoredSession(key, version, update_time, state, []))
    return sessions


def app_names(tx: Transaction, table: sa.Table) -> list[str]:
    """Takes one index lookup for each app, where DISTINCT would read the whole index."""
    scan, names = _app_scan(table, tx.dialect.name), []
    page = scan.page(tx, None, 1)
    while page:
        names.append(page[0].app_name)
        page = scan.page(tx, names[-1:], 1)
    return names


@functools.lru_cache(maxsize=16)
def _app_scan(table: sa.Table, dialect: str) -> KeyScan:
    return KeyScan(sa.select(table.c.app_name), [table.c.app_name], dialect)


def user_state(tx: Transaction, codec: Codec, app_name: str, user_id: str) -> dict[str, Any]:
    """The keys come without their `user:` prefix."""
    owner = (app_name, user_id)
    return codec.decode_state(owner, tx.rows(STATE_TABLES[Scope.USER].select, where(owner)))
