"""Lists the open interrupts, and the record of decisions."""

import datetime
import functools
import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Statement, Transaction
from session_store.errors import InvalidInputError
from session_store.events.encryption import Keyring
from session_store.events.interrupts import KINDS
from session_store.operations import paging
from session_store.operations.approvals.interrupts import ENTRIES, Interrupt, interrupts_of
from session_store.operations.approvals.outcomes import FAILURES, MAY_HAVE_FAILED
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts import decisions
from session_store.storage.interrupts.history import OPEN
from session_store.telemetry.tracing import traced

_open, _decided = tables.interrupts.c, tables.decisions.c


class _Query(NamedTuple):
    """What decides a statement's text."""

    answered: bool
    filters: tuple[str, ...]

    def conditions(self, dialect: str) -> list[Any]:
        c = _decided if self.answered else _open
        approvers = [sa.bindparam(name, type_=tables.WORD) for name in self.filters if name.startswith("approver_")]
        by_name = {
            **{name: c[name] == sa.bindparam(name) for name in ("app_name", "user_id", "session_id", "kind")},
            "node": paging.at_node(c.node_path),
            "asked_by": c.timestamp <= sa.bindparam("asked_by"),
            "since": _decided.answer_time >= sa.bindparam("since"),
            "until": _decided.answer_time < sa.bindparam("until"),
            "approver_0": sa.or_(sa.false(), *(_decided.approver == each for each in approvers)),
            "failed": MAY_HAVE_FAILED,
        }
        conditions: list[Any] = [by_name[name] for name in self.filters if name in by_name]
        if not self.answered:
            return [_open.answered_seq == OPEN, *conditions]
        # One user's decisions are found by the primary key.
        return (
            conditions if dialect != "postgresql" or "user_id" in self.filters else [tables.FOR_THE_RECORD, *conditions]
        )

    @property
    def order(self) -> list[sa.Column[Any]]:
        if not self.answered:
            return [_open.timestamp, *tables.interrupts.primary_key]
        return [_decided.answer_time, *(c for c in tables.decisions.primary_key if c.name not in self.filters)]


@functools.cache
def _scan(dialect: str, query: _Query) -> KeyScan:
    select = (sa.select(tables.decisions) if query.answered else ENTRIES).where(*query.conditions(dialect))
    return KeyScan(select, query.order, dialect, few_rows="user_id" in query.filters or "approver_0" in query.filters)


@functools.cache
def _count(dialect: str, query: _Query) -> Statement:
    table = tables.decisions if query.answered else tables.interrupts
    return sa.select(sa.func.count().label("total")).select_from(table).where(*query.conditions(dialect))


def _query(
    keyring: Keyring,
    answered: bool,
    ids: dict[str, str | None],
    node: str | None,
    kind: str | None,
    older_than: datetime.timedelta | None,
    **of_answers: Any,
) -> tuple[_Query, dict[str, Any]]:
    """Checks the filters. Returns the query, and its parameters."""
    paging.check_ids(**ids, answered_by=of_answers["answered_by"])
    if kind not in (None, *KINDS):
        raise InvalidInputError(f"kind must be one of {', '.join(KINDS)}.")
    if not answered and (named := [name for name, value in of_answers.items() if value is not None]):
        raise InvalidInputError(f"{named[0]} is for the record of decisions. Add answered=True.")
    asked_by = None if older_than is None else time.time() - older_than.total_seconds()
    given: dict[str, Any] = {
        **ids,
        "node": node,
        "kind": kind,
        "asked_by": asked_by,
        "failed": of_answers.get("failed"),
    }
    given |= {name: _epoch(name, of_answers[name]) for name in ("since", "until")}
    if (name := of_answers["answered_by"]) is not None:
        given |= {f"approver_{place}": digest for place, digest in enumerate(decisions.digests_of(keyring, name))}
    given = {name: value for name, value in given.items() if value is not None}
    return _Query(answered, tuple(given)), given | paging.node_parameters(node)


def _epoch(name: str, moment: datetime.datetime | None) -> float | None:
    if moment is not None and not (isinstance(moment, datetime.datetime) and moment.utcoffset() is not None):
        raise InvalidInputError(f"{name} must be a datetime with a time zone, such as tzinfo=datetime.UTC.")
    return moment.timestamp() if moment else None


@traced("list_interrupts")
async def list_interrupts(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    node: str | None = None,
    kind: str | None = None,
    older_than: datetime.timedelta | None = None,
    answered: bool = False,
    since: datetime.datetime | None = None,
    until: datetime.datetime | None = None,
    answered_by: str | None = None,
    failed: bool = False,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
) -> Page[Interrupt]:
    """Lists the interrupts that wait for a reply, oldest first, or the record of decisions.

    Args:
        service: The store.
        app_name: Only this app's.
        user_id: Only this user's.
        session_id: Only this session's.
        node: Only those at this node: a whole node path, or the name of a node on it.
        kind: Only "input", "confirmation", "auth" or "tool".
        older_than: Only those that were asked at least this long ago.
        answered: List each answer and dismissal instead, in the order of their times: every round of a loop, and
            those that were rewound.
        since: Only answers given at this time or later. It needs a time zone.
        until: Only answers given before this time.
        answered_by: Only this approver's answers.
        failed: Only answers whose run has failed or was given up.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of interrupts.

    Raises:
        InvalidInputError: A filter, the limit or the cursor cannot be used.
    """
    store, ids = await store_of(service), {"app_name": app_name, "user_id": user_id, "session_id": session_id}
    of_answers = {"since": since, "until": until, "answered_by": answered_by, "failed": failed or None}
    query, parameters = _query(store.codec.keyring, answered, ids, node, kind, older_than, **of_answers)
    kinds = [float, *(int if isinstance(column.type, sa.Integer) else str for column in query.order[1:])]
    after = paging.read_cursor(cursor, limit, *kinds)

    def read(tx: Transaction, after: list[Any] | None, limit: int) -> Page[Interrupt]:
        scan = _scan(tx.dialect.name, query)
        rows = scan.page(tx, after, limit + 1, parameters)
        found = [
            each for each in interrupts_of(tx, store.codec, rows[:limit]) if not failed or each.outcome in FAILURES
        ]
        return Page(found, paging.next_cursor(list(map(scan.position_of, rows)), limit))

    items: list[Interrupt] = []
    while True:  # A row may turn out not to belong on the page.
        page = await store.browse(functools.partial(read, after=after, limit=limit - len(items)))
        items += page.items
        if len(items) == limit or page.next_cursor is None:
            return Page(items, page.next_cursor)
        after = paging.read_cursor(page.next_cursor, limit, *kinds)


@traced("count_interrupts")
async def count_interrupts(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    node: str | None = None,
    kind: str | None = None,
    older_than: datetime.timedelta | None = None,
    answered: bool = False,
    since: datetime.datetime | None = None,
    until: datetime.datetime | None = None,
    answered_by: str | None = None,
) -> int:
    """Counts what `list_interrupts` would list, without reading any event.

    Args:
        service: The store.
        app_name: Count only in this app.
        user_id: Count only for this user.
        session_id: Count only in this session.
        node: Count only at this node, given by its path or its name.
        kind: Count only this kind.
        older_than: Count only those that were asked at least this long ago.
        answered: Count the answered and the dismissed ones, in place of the open ones.
        since: Count only answers given at this time or later.
        until: Count only answers given before this time.
        answered_by: Count only this approver's answers.

    Returns:
        The number of interrupts.

    Raises:
        InvalidInputError: A filter cannot be used.
    """
    store, ids = await store_of(service), {"app_name": app_name, "user_id": user_id, "session_id": session_id}
    of_answers = {"since": since, "until": until, "answered_by": answered_by}
    query, parameters = _query(store.codec.keyring, answered, ids, node, kind, older_than, **of_answers)
    [row] = await store.browse(lambda tx: tx.rows(_count(tx.dialect.name, query), parameters))
    return int(row.total)
