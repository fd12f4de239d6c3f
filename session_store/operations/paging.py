"""Keyset paging over sessions and events."""

import base64
import functools
import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa
from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store import tables
from session_store.codec import EventRow, check_id, is_storable_id
from session_store.errors import InvalidInputError
from session_store.handles import to_event, to_session
from session_store.jsontext import dumps, for_text_column, loads
from session_store.service import ColumnSessionService, store_of
from session_store.storage import reading
from session_store.storage.keys import KeyScan
from session_store.storage.records import SessionKey, StoredSession
from session_store.storage.state import SCOPES
from session_store.storage.transaction import Row, Transaction, matching
from session_store.tracing import traced

T = TypeVar("T")
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 10_000
_sessions, _events = tables.sessions.c, tables.events.c


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    # Pass it as `cursor`, with the same filters, for the next page. None on the last.
    next_cursor: str | None


class StoredEvent(NamedTuple):
    seq: int
    event: Event


def read_cursor(cursor: str | None, limit: int, *kinds: type) -> list[Any] | None:
    if not 1 <= limit <= MAX_PAGE_SIZE:
        raise InvalidInputError(f"limit must be from 1 to {MAX_PAGE_SIZE:,}. Follow next_cursor for more.")
    if cursor is None:
        return None
    try:
        values = json.loads(base64.urlsafe_b64decode(cursor))
        if tuple(map(type, values)) == kinds and all(is_storable_id(str(value)) for value in values):
            return list(values)
    except (ValueError, TypeError, RecursionError):
        pass
    raise InvalidInputError("That is not a cursor of this listing. Pass the next_cursor of the page before.")


def next_cursor(positions: Sequence[Sequence[Any]], limit: int) -> str | None:
    """`positions` has one more than `limit` if another page follows."""
    if len(positions) <= limit:
        return None
    return base64.urlsafe_b64encode(json.dumps(list(positions[limit - 1])).encode()).decode()


def check_ids(**ids: str | None) -> None:
    for field, value in ids.items():
        if value is not None:
            check_id(field, value)


def at_node(column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """The path is `node`, or passes through a node of that name. LIKE would ignore case on SQLite."""
    path = sa.literal("/").concat(column)
    step = sa.bindparam("node_step", type_=sa.Text)
    return sa.or_(column == sa.bindparam("node"), sa.func.replace(path, step, "") != path)


def node_parameters(node: str | None) -> dict[str, str]:
    return {"node": for_text_column(node or ""), "node_step": for_text_column(f"/{node}@")}


@functools.cache
def _session_scan(dialect: str, by_user: bool, descending: bool, bounds: tuple[str, ...]) -> KeyScan:
    under = [_sessions.app_name, _sessions.user_id][: 1 + by_user]
    select = reading.HEADS.where(
        matching(*under), *(getattr(operator, bound)(_sessions.update_time, sa.bindparam(bound)) for bound in bounds)
    )
    if dialect == "postgresql":
        select = select.where(tables.FOR_PAGING)
    order = (
        [_sessions.update_time, _sessions.id] if by_user else [_sessions.update_time, _sessions.user_id, _sessions.id]
    )
    return KeyScan(select, order, dialect, descending=descending)


def session_heads(
    tx: Transaction,
    app: str,
    user: str | None,
    bounds: dict[str, float],
    descending: bool,
    after: Sequence[Any] | None,
    limit: int,
) -> Sequence[Row]:
    """One app's rows of HEADS beyond `after`: an update time, an app, a user and an id."""
    within = None
    if after:
        # The cursor replaces the bound on its side, which would tempt a planner to start there.
        bounds = {name: value for name, value in bounds.items() if name != ("lt" if descending else "ge")}
        if app == after[1]:
            within = [after[0], after[3]] if user is not None else [after[0], *after[2:]]
        elif descending:
            bounds["le" if app < after[1] else "lt"] = after[0]
        else:
            bounds["ge" if app > after[1] else "gt"] = after[0]
    scan = _session_scan(tx.dialect.name, user is not None, descending, tuple(bounds))
    return scan.page(tx, within, limit, {"app": app, "user": user, **bounds})


def position_of(head: Row) -> tuple[Any, ...]:
    return head[5], *head[:3]


@traced
async def page_sessions(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    updated_after: float | None = None,
    updated_before: float | None = None,
    newest_first: bool = True,
    with_state: bool = True,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
) -> Page[Session]:
    """Sessions without their events, by last update. `updated_after` includes its moment; `updated_before` does not."""
    check_ids(app_name=app_name, user_id=user_id)
    after = read_cursor(cursor, limit, float, str, str, str)
    bounds = {name: value for name, value in (("ge", updated_after), ("lt", updated_before)) if value is not None}

    def read(tx: Transaction) -> tuple[list[StoredSession], str | None]:
        heads = [
            head
            for app in ([app_name] if app_name is not None else reading.app_names(tx, tables.sessions))
            for head in session_heads(tx, app, user_id, bounds, newest_first, after, limit + 1)
        ]
        heads.sort(key=position_of, reverse=newest_first)
        states = [
            scope.for_owners.rows(tx, list({tuple(head[: len(scope.owner)]) for head in heads[:limit]}))
            for scope in (SCOPES.values() if with_state else ())
        ]
        return reading.with_states(heads[:limit], states), next_cursor(list(map(position_of, heads)), limit)

    under = (app_name, user_id) if app_name is not None and user_id is not None else None
    sessions, following = await (await store_of(service)).read_our_side(read, under)
    return Page([to_session(session) for session in sessions], following)


@functools.cache
def _event_scan(dialect: str, descending: bool, filters: tuple[str, ...]) -> KeyScan:
    conditions = {
        "after_seq": _events.seq > sa.bindparam("after_seq"),
        "invocation_id": _events.invocation_id == sa.bindparam("invocation_id"),
        "node": at_node(_events.node_path),
        # JSON has no equality in SQL, and a route may be a list: the exact test follows in Python.
        "route": _events.route.is_not(None),
        "errors_only": sa.or_(_events.error_code.is_not(None), _events.error_message.is_not(None)),
    }
    select = sa.select(_events.seq, *reading.EVENT_COLUMNS).where(reading.ITS_EVENTS, *(conditions[f] for f in filters))
    return KeyScan(select, [_events.seq], dialect, descending=descending)


def _takes_route(row: EventRow, route: bool | int | str) -> bool:
    taken = loads(row.route or "[]")
    return dumps(route) in map(dumps, taken if isinstance(taken, list) else [taken])


@traced
async def page_events(
    service: ColumnSessionService,
    *,
    app_name: str,
    user_id: str,
    session_id: str,
    after_seq: int | None = None,
    invocation_id: str | None = None,
    node: str | None = None,
    route: bool | int | str | None = None,
    errors_only: bool = False,
    newest_first: bool = False,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
) -> Page[StoredEvent]:
    """One session's events by sequence. `node` is a whole node path, or the name of a node on it."""
    key = SessionKey(app_name, user_id, session_id)
    check_ids(**key._asdict())
    start = read_cursor(cursor, limit, int)
    given = {
        "after_seq": None if start and not newest_first else after_seq,
        "invocation_id": invocation_id and for_text_column(invocation_id),
        "node": node,
        "route": route,
        "errors_only": errors_only or None,
    }
    filters = tuple(name for name, value in given.items() if value is not None)

    def read(tx: Transaction) -> list[tuple[int, EventRow]]:
        scan, after = _event_scan(tx.dialect.name, newest_first, filters), start
        found: list[tuple[int, EventRow]] = []
        while True:
            rows = reading.numbered_events(scan.page(tx, after, limit + 1, key.where | given | node_parameters(node)))
            found += [(seq, row) for seq, row in rows if route is None or _takes_route(row, route)]
            if len(rows) <= limit or len(found) > limit:
                return found
            after = [rows[-1][0]]

    found = await (await store_of(service)).read_our_side(read, key)
    items = [StoredEvent(seq, to_event(key, seq, row)) for seq, row in found[:limit]]
    return Page(items, next_cursor([[seq] for seq, _ in found], limit))
