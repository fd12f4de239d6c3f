"""Lists sessions, and the events of one session, a page at a time."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa
from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, EventRow
from session_store.events.jsontext import dumps, for_text_column
from session_store.operations.paging import (
    DEFAULT_PAGE_SIZE,
    Page,
    at_node,
    check_ids,
    next_cursor,
    node_parameters,
    read_cursor,
)
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching
from session_store.storage.sessions import reading
from session_store.storage.sessions.handles import to_event, to_session
from session_store.storage.sessions.records import NumberedRow, SessionHead, StoredSession
from session_store.storage.sessions.state import STATE_TABLES
from session_store.telemetry.tracing import traced

_sessions, _events = tables.sessions.c, tables.events.c


class StoredEvent(NamedTuple):
    """An event with its place in its session.

    Attributes:
        seq: Its number, from 1, in the order of the appends.
        event: The event.
    """

    seq: int
    event: Event


class SessionPosition(NamedTuple):
    """Sessions are listed in the order of these values."""

    update_time: float
    app_name: str
    user_id: str
    session_id: str

    @classmethod
    def of(cls, head: SessionHead) -> "SessionPosition":
        return cls(head.update_time, *head.key)


# The limits on a session's update time: each is a comparison, such as `operator.lt`, with its value.
TimeBounds = dict[Callable[[Any, Any], Any], float]


@functools.cache
def _session_scan(dialect: str, by_user: bool, descending: bool, comparisons: tuple[Any, ...]) -> KeyScan:
    under = [_sessions.app_name, _sessions.user_id][: 1 + by_user]
    bounds = [compare(_sessions.update_time, sa.bindparam(f"bound_{n}")) for n, compare in enumerate(comparisons)]
    select = reading.HEADS.where(matching(*under), *bounds)
    if dialect == "postgresql":
        select = select.where(tables.FOR_PAGING)
    order = (
        [_sessions.update_time, _sessions.id] if by_user else [_sessions.update_time, _sessions.user_id, _sessions.id]
    )
    return KeyScan(select, order, dialect, descending=descending, few_rows=by_user)


def session_heads(
    tx: Transaction,
    app: str,
    user: str | None,
    bounds: TimeBounds,
    descending: bool,
    after: SessionPosition | None,
    limit: int,
) -> list[SessionHead]:
    """One app's sessions after the position `after`. In a listing of all apps, that may belong to another app."""
    within = None
    if after:
        # The cursor makes the time filter at the listing's start needless, and the planner might scan from there.
        at_start = operator.lt if descending else operator.ge
        bounds = {compare: value for compare, value in bounds.items() if compare is not at_start}
        if app == after.app_name:
            within = [after.update_time, *([after.user_id] if user is None else []), after.session_id]
        elif descending:
            bounds[operator.le if app < after.app_name else operator.lt] = after.update_time
        else:
            bounds[operator.ge if app > after.app_name else operator.gt] = after.update_time
    scan = _session_scan(tx.dialect.name, user is not None, descending, tuple(bounds))
    parameters = {"app": app, "user": user} | {f"bound_{n}": value for n, value in enumerate(bounds.values())}
    return list(map(SessionHead.of, scan.page(tx, within, limit, parameters)))


@traced("page_sessions")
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
    """Lists sessions without their events, by the time of their last event.

    Args:
        service: The store.
        app_name: Only this app's sessions.
        user_id: Only this user's.
        updated_after: Only those updated at or after this time, in seconds since the epoch.
        updated_before: Only those updated before this time.
        newest_first: Whether to begin with the newest.
        with_state: Whether to load each session's state.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of sessions.

    Raises:
        InvalidInputError: An id, the limit or the cursor cannot be used.
    """
    check_ids(app_name=app_name, user_id=user_id)
    position = read_cursor(cursor, limit, float, str, str, str)
    after = SessionPosition(*position) if position else None
    given = {operator.ge: updated_after, operator.lt: updated_before}
    bounds: TimeBounds = {compare: value for compare, value in given.items() if value is not None}
    store = await store_of(service)

    def read(tx: Transaction) -> tuple[list[StoredSession], str | None]:
        heads = [
            head
            for app in ([app_name] if app_name is not None else reading.app_names(tx, tables.sessions))
            for head in session_heads(tx, app, user_id, bounds, newest_first, after, limit + 1)
        ]
        heads.sort(key=SessionPosition.of, reverse=newest_first)
        states = {
            scope: table.for_owners.rows(tx, list({table.owner_of(head.key) for head in heads[:limit]}))
            for scope, table in STATE_TABLES.items()
            if with_state
        }
        following = next_cursor(list(map(SessionPosition.of, heads)), limit)
        return reading.with_states(store.codec, heads[:limit], states), following

    under = (app_name, user_id) if app_name is not None and user_id is not None else None
    sessions, following = await store.browse(read, under)
    return Page([to_session(store.codec, session) for session in sessions], following)


@functools.cache
def _event_scan(dialect: str, descending: bool, filters: tuple[str, ...]) -> KeyScan:
    conditions = {
        "after_seq": _events.seq > sa.bindparam("after_seq"),
        "invocation_id": _events.invocation_id == sa.bindparam("invocation_id"),
        "node": at_node(_events.node_path),
        # SQL cannot compare JSON, and a route may be a list, so `_takes_route` does the exact test.
        "route": _events.route.is_not(None),
        "errors_only": sa.or_(_events.error_code.is_not(None), _events.error_message.is_not(None)),
    }
    select = sa.select(_events.seq, *reading.EVENT_COLUMNS).where(reading.ITS_EVENTS, *(conditions[f] for f in filters))
    return KeyScan(select, [_events.seq], dialect, descending=descending, few_rows=True)


def _takes_route(codec: Codec, row: EventRow, route: bool | int | str) -> bool:
    taken = codec.route_of(row)
    return dumps(route) in map(dumps, taken if isinstance(taken, list) else [taken])


@traced("page_events")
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
    """Lists one session's events in the order of their appends.

    Args:
        service: The store.
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        after_seq: Only events with a higher number.
        invocation_id: Only this invocation's.
        node: Only those at this node: a whole node path, or the name of a node on it.
        route: Only those that take this route, alone or in a list. The type must match too.
        errors_only: Only those with an error code or an error message.
        newest_first: Whether to begin with the newest.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of events. It is empty if there is no such session.

    Raises:
        InvalidInputError: An id, the limit or the cursor cannot be used.
        UnreadableEventError: The installed ADK cannot load a stored event.
    """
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
    store = await store_of(service)

    def read(tx: Transaction) -> list[NumberedRow]:
        scan, after = _event_scan(tx.dialect.name, newest_first, filters), start
        found: list[NumberedRow] = []
        while True:
            page = scan.page(tx, after, limit + 1, key.where | given | node_parameters(node))
            rows = reading.decrypted_aside(tx, store.codec, key, page)
            found += [each for each in rows if route is None or _takes_route(store.codec, each.row, route)]
            if len(rows) <= limit or len(found) > limit:
                return reading.with_attachments(tx, store.codec, key, found[: limit + 1])
            after = [rows[-1].seq]

    found = await store.browse(read, key)
    items = [StoredEvent(seq, to_event(store.codec, key, seq, row)) for seq, row in found[:limit]]
    return Page(items, next_cursor([[each.seq] for each in found], limit))
