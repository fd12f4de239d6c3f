"""Lists the runs that a `DurableRunner` has recorded."""

import datetime
import functools
import operator

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import DatabaseClock, Transaction
from session_store.errors import InvalidInputError
from session_store.operations import paging
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.runs.run_rows import Kind, RunInfo, Status, to_info
from session_store.telemetry.tracing import traced

_c = tables.runs.c
_ORDER = [_c.create_time, _c.app_name, _c.user_id, _c.session_id, _c.number]
_position_of = operator.attrgetter(*(column.name for column in _ORDER))
# The clock is read once, so that all conditions agree, and so that a filter on age can use the index.
_CLOCK = sa.select(DatabaseClock().label("now"))
_NOW = sa.bindparam("now", type_=tables.EPOCH)
_IS_LEASED = _c.lease_until > _NOW
_IS_CANCELLED = _c.cancel_requested != sa.literal_column("0")
_SAYS = {status: _c.status == status.value for status in Status}
# What `run_rows.status_of` and `will_go_on` say of a row, in SQL. A waiting run whose caller has died has no status.
_HAS_STATUS = [
    (Status.WAITING, sa.and_(_SAYS[Status.WAITING], ~_IS_CANCELLED, sa.or_(_IS_LEASED, _c.kind == Kind.STARTED.value))),
    (Status.CANCELLED, sa.and_(_SAYS[Status.WAITING], _IS_CANCELLED)),
    (Status.RUNNING, sa.and_(_SAYS[Status.RUNNING], _IS_LEASED)),
    (Status.ABANDONED, sa.and_(_SAYS[Status.RUNNING], ~_IS_LEASED)),
    *((status, _SAYS[status]) for status in (Status.FINISHED, Status.FAILED, Status.CANCELLED, Status.GIVEN_UP)),
]
_FILTERS = {
    **{name: _c[name] == sa.bindparam(name) for name in SessionKey._fields},
    "arrived_by": _c.create_time <= sa.bindparam("arrived_by"),
    "arrived_after": _c.create_time > sa.bindparam("arrived_after"),
}
_LISTED = sa.select(tables.runs, (_c.lease_until - _NOW).label("seconds_left"))


@functools.cache
def _scans(dialect: str, filters: tuple[str, ...], status: str | None, in_one_session: bool) -> list[KeyScan]:
    """One session's runs are read by primary key. Otherwise each status needs its own scan of the index by status."""
    select = _LISTED.where(*(_FILTERS[name] for name in filters))
    statuses = [condition for each, condition in _HAS_STATUS if status in (None, each)]
    if in_one_session:
        return [KeyScan(select.where(sa.or_(*statuses)), [_c.number], dialect, descending=True, few_rows=True)]
    few_rows = "user_id" in filters
    return [KeyScan(select.where(each), _ORDER, dialect, descending=True, few_rows=few_rows) for each in statuses]


@traced("list_runs")
async def list_runs(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    status: str | None = None,
    older_than: datetime.timedelta | None = None,
    newer_than: datetime.timedelta | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
) -> Page[RunInfo]:
    """Lists the runs of `DurableRunner`s, the last to arrive first. A plain `Runner` records none.

    Args:
        service: The store.
        app_name: Only this app's.
        user_id: Only this user's.
        session_id: Only this session's.
        status: Only "waiting", "running", "abandoned", "finished", "failed", "cancelled" or "given_up".
        older_than: Only those that arrived at least this long ago.
        newer_than: Only those that arrived within this time.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of runs.

    Raises:
        InvalidInputError: An id, the status, the limit or the cursor cannot be used.
    """
    ids = {"app_name": app_name, "user_id": user_id, "session_id": session_id}
    paging.check_ids(**ids)
    if status not in (None, *Status):
        raise InvalidInputError(f"status must be one of {', '.join(Status)}.")
    position = paging.read_cursor(cursor, limit, float, str, str, str, int)
    in_one_session = None not in ids.values()
    after = position[-1:] if position and in_one_session else position
    # The cursor makes the time filter at the listing's start needless, and the planner might scan from there.
    ages = {"arrived_by": None if after else older_than, "arrived_after": newer_than}
    store = await store_of(service)

    def read(tx: Transaction) -> Page[RunInfo]:
        [clock] = tx.rows(_CLOCK)
        times = {name: clock.now - age.total_seconds() for name, age in ages.items() if age is not None}
        given = {name: value for name, value in ids.items() if value is not None} | times
        scans = _scans(tx.dialect.name, tuple(given), status, in_one_session)
        rows = [row for scan in scans for row in scan.page(tx, after, limit + 1, given | {"now": clock.now})]
        if len(scans) > 1:
            rows.sort(key=_position_of, reverse=True)
        return Page(list(map(to_info, rows[:limit])), paging.next_cursor(list(map(_position_of, rows)), limit))

    return await store.browse(read)
