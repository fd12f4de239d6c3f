"""The changes of a run's state. Every one of them is made here, and docs/runs.md draws them."""

import enum
import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import NO_PARAMETERS, DatabaseClock, Parameters, Statement, Transaction
from session_store.storage import tables
from session_store.storage.runs import journal_rows
from session_store.storage.runs.journal_rows import CLOSING, PARTIALS, STEPS
from session_store.storage.runs.run_rows import HAS_LAPSED, HELD, LEASE_END, Kind, Status
from session_store.storage.sessions import notices
from session_store.storage.sessions.reading import THIS_SESSION

_c, _journal = tables.runs.c, tables.journal.c
_SESSION_SEQ = sa.select(tables.sessions.c.seq).where(THIS_SESSION).scalar_subquery()
_ERROR: dict[str, Any] = {"error": sa.bindparam("new_error")}
_ENDING = _ERROR | {"holder": 0, "end_time": DatabaseClock(), "end_seq": _SESSION_SEQ}
# Until a run has begun, `start_seq` says when it arrived.
_OWN_START = sa.case((_c.attempts > sa.literal_column("0"), _c.start_seq), else_=_SESSION_SEQ)
_NEW_HOLDER: dict[str, Any] = {"holder": sa.bindparam("new_holder"), "lease_until": LEASE_END}
_NO_HOLDER: dict[str, Any] = {"holder": 0, "lease_until": 0.0}
_ANOTHER_ATTEMPT: dict[str, Any] = {"attempts": _c.attempts + 1, "error": sa.null()}

_THIS_RUN = sa.bindparam("item", type_=sa.BigInteger)
_STEPS, _CLOSING, _PARTIALS = (sa.literal_column(f"'{part}'", sa.Text) for part in (STEPS, CLOSING, PARTIALS))
_OF_AN_ATTEMPT = _journal.part.in_([_CLOSING, _PARTIALS])
_OF_A_RUN = _journal.part.in_([_CLOSING, _PARTIALS, _STEPS])
_UP_TO_THIS_RUN = sa.and_(_OF_A_RUN, sa.or_(_journal.part != _STEPS, _journal.run <= _THIS_RUN))
# Only the last run of a session can be tried again.
_OF_EARLIER_RUNS = sa.and_(_OF_A_RUN, sa.or_(_journal.part != _STEPS, _journal.run < _THIS_RUN))
_ALL_OF_THIS_RUN = _journal.run == _THIS_RUN


class Change(enum.Enum):
    START = enum.auto()
    TAKE_OVER = enum.auto()
    # At a shutdown, or by code that does not fit. That is no fault of the run, so it does not count as an attempt.
    HAND_BACK = enum.auto()
    # Another process, or for now none, waits for the run's turn.
    PASS_ON = enum.auto()
    FINISH = enum.auto()
    FAIL = enum.auto()
    CANCEL = enum.auto()
    # A run that was cancelled while it waited, once it is at the front.
    SKIP = enum.auto()
    GIVE_UP = enum.auto()
    RETRY = enum.auto()
    # The run has stored no event, and its row is deleted.
    WITHDRAW = enum.auto()
    # As above, for a waiting run whose caller has died.
    EXPIRE = enum.auto()


class Transition(NamedTuple):
    before: tuple[Status, ...]
    # None deletes the row.
    after: Status | None
    columns: Parameters = NO_PARAMETERS
    # The rows of the session's journal that are deleted with the change.
    discards: sa.ColumnElement[bool] | None = None
    only_if: tuple[sa.ColumnElement[bool], ...] = ()


_BEGUN = (Status.RUNNING, Status.ABANDONED)
TRANSITIONS = {
    Change.START: Transition(
        (Status.WAITING,), Status.RUNNING, _NEW_HOLDER | _ANOTHER_ATTEMPT | {"start_seq": sa.bindparam("new_seq")}
    ),
    Change.TAKE_OVER: Transition((Status.ABANDONED,), Status.RUNNING, _NEW_HOLDER | _ANOTHER_ATTEMPT, _OF_AN_ATTEMPT),
    Change.HAND_BACK: Transition(
        (Status.RUNNING,), Status.ABANDONED, _NO_HOLDER | _ERROR | {"attempts": _c.attempts - 1}
    ),
    Change.PASS_ON: Transition((Status.WAITING,), Status.WAITING, _NEW_HOLDER),
    Change.FINISH: Transition((Status.RUNNING,), Status.FINISHED, _ENDING, _UP_TO_THIS_RUN),
    Change.FAIL: Transition(_BEGUN, Status.FAILED, _ENDING, _OF_EARLIER_RUNS),
    Change.CANCEL: Transition(_BEGUN, Status.CANCELLED, _ENDING, _UP_TO_THIS_RUN),
    Change.SKIP: Transition((Status.WAITING,), Status.CANCELLED, _ENDING | {"start_seq": _OWN_START}, _UP_TO_THIS_RUN),
    Change.GIVE_UP: Transition((Status.ABANDONED,), Status.GIVEN_UP, _ENDING, _OF_EARLIER_RUNS),
    Change.RETRY: Transition(
        (Status.FAILED, Status.GIVEN_UP),
        Status.WAITING,
        _NEW_HOLDER | dict.fromkeys(("end_time", "end_seq"), sa.null()) | {"kind": Kind.STARTED.value},
    ),
    Change.WITHDRAW: Transition((Status.WAITING, Status.RUNNING), None, discards=_ALL_OF_THIS_RUN),
    Change.EXPIRE: Transition((Status.WAITING,), None, discards=_ALL_OF_THIS_RUN, only_if=(HAS_LAPSED,)),
}


def change(tx: Transaction, held: Parameters, what: Change, *, error: str | None = None, **values: Any) -> None:
    """Does nothing unless the row still has the holder that `held` names, and is in a state that allows the change."""
    parameters = {**held, "new_error": error, **values}
    lock, statements = _statements(what, tx.dialect.name == "postgresql", tx.is_unsharded_postgresql)
    if lock is None or tx.rows(lock, parameters):
        for statement in statements:
            tx.execute(statement, parameters)


def _stored(status: Status) -> str:
    return (Status.RUNNING if status is Status.ABANDONED else status).value


@functools.cache
def _statements(what: Change, as_one: bool, notifies: bool) -> tuple[Statement | None, list[Statement]]:
    """A SELECT that must find the row first, if one is needed, and the statements that write."""
    before, after, columns, discards, only_if = TRANSITIONS[what]
    conditions = [HELD, sa.or_(*(_c.status == _stored(status) for status in before)), *only_if]
    update: Any = tables.runs.update().values(status=_stored(after), **columns) if after else tables.runs.delete()
    update = update.where(*conditions)
    discard = None if discards is None else tables.journal.delete().where(journal_rows.OF_SESSION, discards)
    if as_one:
        changed = update.returning(_c.number).cte("changed")
        discard = None if discard is None else discard.where(sa.exists(changed.select()))
        if notifies:
            return None, [notices.IF_FOLLOWED.add_cte(changed if discard is None else discard.cte("discarded"))]
        return None, [update if discard is None else discard]
    if discard is None:
        return None, [update]
    return sa.select(_c.number).where(*conditions).with_for_update(), [update, discard]
