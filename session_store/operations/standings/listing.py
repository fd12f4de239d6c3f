"""Lists sessions or runs with where each stands. No index holds that, so a filter reads on until its page is full."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError
from session_store.operations import paging
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.operations.runs import list_runs
from session_store.operations.sessions import page_sessions
from session_store.operations.standings.judging import SessionJudge, Standing, StandingKind
from session_store.service import ColumnSessionService, store_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs.run_rows import RunInfo
from session_store.storage.sessions import reading
from session_store.storage.sessions.records import SessionHead
from session_store.storage.store import Store
from session_store.telemetry.tracing import traced

ASKS_TWICE = "asks_twice"


@traced("explain_session")
async def explain_session(
    service: ColumnSessionService, *, app_name: str, user_id: str, session_id: str
) -> Standing | None:
    """Says where one session stands.

    Args:
        service: The store.
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.

    Returns:
        Its standing, or None if there is no such session.

    Raises:
        InvalidInputError: An id cannot be used.
    """
    key = SessionKey(app_name, user_id, session_id)
    paging.check_ids(**key._asdict())
    store = await store_of(service)
    return await store.browse(lambda tx: _judge(tx, store, key, None), key)


@traced("explain_sessions")
async def explain_sessions(
    service: ColumnSessionService,
    *,
    outcome: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
    **filters: Any,
) -> Page[Standing]:
    """Lists where sessions stand, in the order of `page_sessions`.

    Args:
        service: The store.
        outcome: Only those with this outcome, or with "asks_twice" those in which a node has several open approvals.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.
        **filters: Those of `page_sessions`, except `with_state`.

    Returns:
        A page of standings.

    Raises:
        InvalidInputError: An id, the outcome, the limit or the cursor cannot be used.
    """
    read = functools.partial(page_sessions, service, with_state=False, **filters)
    return await _page(service, read, outcome, limit, cursor)


@traced("explain_runs")
async def explain_runs(
    service: ColumnSessionService,
    *,
    outcome: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
    **filters: Any,
) -> Page[Standing]:
    """Lists what has come of runs, in the order of `list_runs`.

    Args:
        service: The store.
        outcome: Only those with this outcome.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.
        **filters: Those of `list_runs`.

    Returns:
        A page of standings, each with its `run`.

    Raises:
        InvalidInputError: An id, the status, the outcome, the limit or the cursor cannot be used.
    """
    return await _page(service, functools.partial(list_runs, service, **filters), outcome, limit, cursor)


def _judge(tx: Transaction, store: Store, key: SessionKey, run: RunInfo | None) -> Standing | None:
    if (head := tx.first(reading.THIS_HEAD, key.where)) is None:
        return None
    judge = SessionJudge(tx, store.codec, SessionHead.of(head))
    return judge.of_run(run) if run else judge.of_the_session()


def _position(item: Any) -> tuple[Any, ...]:
    """Of a session or a run in its listing. The session's key is the second to the fourth part."""
    if isinstance(item, RunInfo):
        return item.create_time, item.app_name, item.user_id, item.session_id, item.number
    return item.last_update_time, item.app_name, item.user_id, item.id


async def _page(
    service: ColumnSessionService,
    read: Callable[..., Awaitable[Page[Any]]],
    outcome: str | None,
    limit: int,
    cursor: str | None,
) -> Page[Standing]:
    if outcome not in (None, ASKS_TWICE, *StandingKind):
        raise InvalidInputError(f"outcome must be one of {', '.join([*StandingKind, ASKS_TWICE])}.")
    paging.read_cursor(None, limit)
    store = await store_of(service)
    found: list[Standing] = []
    positions: list[tuple[Any, ...]] = []

    def judge(tx: Transaction, items: Sequence[Any]) -> list[Standing | None]:
        return [_judge(tx, store, SessionKey(*_position(i)[1:4]), i if isinstance(i, RunInfo) else None) for i in items]

    while True:
        page = await read(
            limit=DEFAULT_PAGE_SIZE if outcome else min(limit - len(found), DEFAULT_PAGE_SIZE), cursor=cursor
        )
        for item, each in zip(page.items, await store.browse(functools.partial(judge, items=page.items)), strict=True):
            if each and (each.asks_twice if outcome == ASKS_TWICE else outcome in (None, each.outcome)):
                found.append(each)
                positions.append(_position(item))
        if (cursor := page.next_cursor) is None or len(found) >= limit:
            return Page(found[:limit], paging.next_cursor(positions, limit) or cursor)
