"""Statements that read sessions."""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store import tables
from session_store.codec import EventRow
from session_store.storage.keys import ForUniqueKeys, KeyScan, Unplanned
from session_store.storage.records import SETTLED_PHASES, Revision, SessionKey, StoredSession, Unsettled
from session_store.storage.state import SCOPES
from session_store.storage.transaction import Parameters, Row, Statement, Transaction, matching

_sessions, _events = tables.sessions.c, tables.events.c
THIS_SESSION = matching(_sessions.app_name, _sessions.user_id, _sessions.id)
ITS_EVENTS = matching(_events.app_name, _events.user_id, _events.session_id)
EVENT_COLUMNS = [_events[name] for name in EventRow._fields]
HEADS = sa.select(
    _sessions.app_name,
    _sessions.user_id,
    _sessions.id,
    _sessions.incarnation,
    _sessions.seq,
    _sessions.update_time,
)
_PHASE = sa.select(tables.upgrade.c.phase)


def held(select: sa.Select[Any]) -> sa.Select[Any]:
    """For the phase. Elsewhere than on MySQL, its writer waits for readers by a table lock or as the only writer."""
    return select.suffix_with("LOCK IN SHARE MODE", dialect="mysql").suffix_with(
        "LOCK IN SHARE MODE", dialect="mariadb"
    )


_PHASE_HELD = held(_PHASE)
_OWNER = [_events.app_name, _events.user_id, _events.session_id]
_EVENTS_BY_ID = ForUniqueKeys(sa.select(*_OWNER, _events.seq, *EVENT_COLUMNS), *_OWNER, _events.id)
_EVENT_PAGE = (
    sa.select(_events.seq, *EVENT_COLUMNS)
    .where(ITS_EVENTS, _events.seq > sa.bindparam("after"))
    .order_by(_events.seq)
    .limit(Unplanned(sa.bindparam("limit", type_=sa.BigInteger)))
)

# What a row of a load is: these, or the place of a scope in SCOPES.
_EVENT, _HEAD, _PHASE_ROW = -1, -2, -3
_LARGEST_LIMIT = 2**62
EVENTS_AT_ONCE = 200


class Selection(NamedTuple):
    """Which events to load."""

    recent: int | None = None
    since: float | None = None


class Known(NamedTuple):
    """The caller has every event up to this one."""

    revision: Revision
    event_id: str


NOTHING_KNOWN = Known(Revision(0, 0), "")


def read_phase(tx: Transaction, *, hold: bool = False) -> str | None:
    """With `hold`, the phase cannot change before the transaction ends."""
    row = tx.first(_PHASE_HELD if hold else _PHASE)
    return row[0] if row else None


def require_settled(phase: str | None) -> None:
    if phase is not None and phase not in SETTLED_PHASES:
        raise Unsettled(phase)


def numbered_events(rows: Sequence[Row]) -> list[tuple[int, EventRow]]:
    return [(row[0], EventRow._make(row[1:])) for row in rows]


def event_page(tx: Transaction, key: SessionKey, after: int, limit: int) -> list[tuple[int, EventRow]]:
    return numbered_events(tx.rows(_EVENT_PAGE, key.where | {"after": after, "limit": limit}))


def events_by_id(tx: Transaction, ids: Sequence[Row]) -> dict[tuple[str, ...], tuple[int, EventRow]]:
    """Each id is a session's key followed by an event's id. The events come with their sequence numbers."""
    return {(*row[:3], row[4]): (row[3], EventRow._make(row[4:])) for row in _EVENTS_BY_ID.rows(tx, ids)}


def all_events(tx: Transaction, key: SessionKey, after: int = 0) -> Iterator[tuple[int, EventRow]]:
    """In order, with a page in memory at a time."""
    while True:
        page = event_page(tx, key, after, EVENTS_AT_ONCE)
        yield from page
        if len(page) < EVENTS_AT_ONCE:
            return
        after = page[-1][0]


def _shaped_like_events(kind: int, number: Any, **columns: Any) -> sa.Select[Any]:
    padded = [columns.get(name, sa.null()) for name in EventRow._fields]
    return sa.select(sa.literal_column(str(kind)), number, *padded)


@functools.cache
def _load_statement(recent: bool, since: bool) -> Statement:
    """One statement, so that it is one snapshot and one round trip."""
    events = sa.select(sa.literal_column(str(_EVENT)).label("kind"), _events.seq, *EVENT_COLUMNS).where(ITS_EVENTS)
    if since:
        events = events.where(_events.timestamp >= sa.bindparam("since"))
    if recent:
        count = Unplanned(sa.bindparam("recent", type_=sa.BigInteger))
        events = sa.select(*events.order_by(_events.seq.desc()).limit(count).subquery().c)
    elif not since:
        # The id too: after a restore from a backup, the same number may belong to another event.
        known = tables.events.alias("known").c
        still_there = sa.select(known.seq).where(
            matching(known.app_name, known.user_id, known.session_id, known.id),
            known.seq == sa.bindparam("known_seq"),
            sa.exists().where(THIS_SESSION, _sessions.incarnation == sa.bindparam("known_incarnation")),
        )
        events = events.where(_events.seq > sa.func.coalesce(still_there.scalar_subquery(), sa.literal_column("0")))
        # The order keeps PostgreSQL off the index by id, with which it would read the known events too.
        events = sa.select(*events.order_by(_events.seq).subquery().c)
    states = [
        _shaped_like_events(kind, c.ordinal, invocation_id=c.name, author=c.exact_name, output=c.value).where(owned)
        for kind, (c, owned) in enumerate((scope.table.c, scope.owned) for scope in SCOPES.values())
    ]
    head = _shaped_like_events(
        _HEAD, _sessions.seq, author=sa.cast(_sessions.incarnation, sa.Text), timestamp=_sessions.update_time
    ).where(THIS_SESSION)
    phase = _shaped_like_events(_PHASE_ROW, sa.null(), author=tables.upgrade.c.phase)
    return sa.union_all(events, *states, head, phase)


def load_query(key: SessionKey, selection: Selection, known: Known = NOTHING_KNOWN) -> tuple[Statement, Parameters]:
    parameters = key.where | {
        "recent": min(selection.recent or 0, _LARGEST_LIMIT),
        "since": max(-sys.float_info.max, min(selection.since or 0.0, sys.float_info.max)),
        "item": known.event_id,
        "known_seq": known.revision.seq,
        "known_incarnation": known.revision.incarnation,
    }
    return _load_statement(selection.recent is not None, selection.since is not None), parameters


def parse_load(key: SessionKey, rows: Sequence[Row]) -> tuple[str | None, StoredSession | None]:
    """The phase and the session."""
    by_kind: dict[int, list[tuple[int, EventRow]]] = defaultdict(list)
    for row in rows:
        by_kind[row[0]].append((row[1], tuple.__new__(EventRow, row[2:])))
    phase = next((row.author for _, row in by_kind[_PHASE_ROW]), None)
    if not by_kind[_HEAD]:
        return phase, None
    state: dict[str, Any] = {}
    for kind, scope in enumerate(SCOPES.values()):
        entries = sorted(by_kind[kind], key=lambda entry: (entry[0], entry[1].invocation_id))
        state |= scope.parse((row.invocation_id, row.author, row.output) for _, row in entries)
    seq, head = by_kind[_HEAD][0]
    return phase, StoredSession(key, Revision(int(head.author), seq), head.timestamp, state, sorted(by_kind[_EVENT]))


def load(tx: Transaction, key: SessionKey, selection: Selection) -> StoredSession | None:
    return parse_load(key, tx.rows(*load_query(key, selection)))[1]


@functools.cache
def _listing_statements(depth: int) -> list[Statement]:
    """Sessions and each scope's state, under an app (depth 1) or a user (2)."""
    heads = HEADS.where(matching(*[_sessions.app_name, _sessions.user_id][:depth]))
    return [
        heads.order_by(_sessions.update_time, _sessions.user_id, _sessions.id),
        *(
            scope.entries.add_columns(*scope.owner_columns)
            .where(matching(*scope.owner_columns[:depth]))
            .order_by(*scope.in_order)
            for scope in SCOPES.values()
        ),
    ]


def list_sessions(tx: Transaction, app_name: str, user_id: str | None) -> list[StoredSession]:
    parameters = {"app": app_name, "user": user_id}
    heads, *states = [tx.rows(each, parameters) for each in _listing_statements(1 if user_id is None else 2)]
    return with_states(heads, states)


def with_states(heads: Sequence[Row], states: Sequence[Sequence[Row]]) -> list[StoredSession]:
    """Joins rows of HEADS with each scope's entries, which end in their owner."""
    by_owner: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for entries in states:
        for entry in entries:
            by_owner[tuple(entry[3:])].append(entry)
    sessions = []
    for head in heads:
        key = SessionKey(*head[:3])
        state: dict[str, Any] = {}
        for scope in SCOPES.values():
            state |= scope.parse(by_owner.get(key[: len(scope.owner)], ()))
        sessions.append(StoredSession(key, Revision(head[3], head[4]), head[5], state, []))
    return sessions


def app_names(tx: Transaction, table: sa.Table) -> list[str]:
    """One step in the key's index for each app, where DISTINCT would read all of it."""
    scan, names = _app_scan(table, tx.dialect.name), []
    page = scan.page(tx, None, 1)
    while page:
        names.append(page[0][0])
        page = scan.page(tx, page[0], 1)
    return names


@functools.lru_cache(maxsize=16)
def _app_scan(table: sa.Table, dialect: str) -> KeyScan:
    return KeyScan(sa.select(table.c.app_name), [table.c.app_name], dialect)


def user_state(tx: Transaction, app_name: str, user_id: str) -> dict[str, Any]:
    scope = SCOPES["user"]
    state = scope.parse(tx.rows(scope.select, {"app": app_name, "user": user_id}))
    return {key.removeprefix(scope.prefix): value for key, value in state.items()}
