"""The changes of a run's state. Every one of them is made here, and docs/runs.md draws them."""

import enum
import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import NO_PARAMETERS, DatabaseClock, Parameters, Statement, Transaction
from session_store.storage import tables
from session_store.storage.runs.run_rows import HAS_LAPSED, HELD, LEASE_END, Status
from session_store.storage.sessions.reading import THIS_SESSION

_c = tables.runs.c
_SESSION_SEQ = sa.select(tables.sessions.c.seq).where(THIS_SESSION).scalar_subquery()
_ENDING = {"error": sa.bindparam("new_error"), "holder": 0, "end_time": DatabaseClock(), "end_seq": _SESSION_SEQ}


class Change(enum.Enum):
    START = enum.auto()
    TAKE_OVER = enum.auto()
    # At a shutdown. That is no fault of the run, so it does not count as an attempt.
    HAND_BACK = enum.auto()
    FINISH = enum.auto()
    FAIL = enum.auto()
    CANCEL = enum.auto()
    GIVE_UP = enum.auto()
    # The run has stored nothing, and its row is deleted.
    WITHDRAW = enum.auto()
    # As above, for a waiting run whose caller has died.
    EXPIRE = enum.auto()


class Transition(NamedTuple):
    before: tuple[Status, ...]
    # None deletes the row.
    after: Status | None
    columns: Parameters = NO_PARAMETERS
    only_if: tuple[sa.ColumnElement[bool], ...] = ()


_BEGUN = (Status.RUNNING, Status.ABANDONED)
TRANSITIONS = {
    Change.START: Transition(
        (Status.WAITING,), Status.RUNNING, {"attempts": 1, "start_seq": _SESSION_SEQ, "lease_until": LEASE_END}
    ),
    Change.TAKE_OVER: Transition(
        (Status.ABANDONED,),
        Status.RUNNING,
        {"holder": sa.bindparam("new_holder"), "attempts": _c.attempts + 1, "lease_until": LEASE_END},
    ),
    Change.HAND_BACK: Transition(
        (Status.RUNNING,), Status.ABANDONED, {"holder": 0, "lease_until": 0.0, "attempts": _c.attempts - 1}
    ),
    Change.FINISH: Transition((Status.RUNNING,), Status.FINISHED, _ENDING),
    Change.FAIL: Transition(_BEGUN, Status.FAILED, _ENDING),
    Change.CANCEL: Transition(_BEGUN, Status.CANCELLED, _ENDING),
    Change.GIVE_UP: Transition((Status.ABANDONED,), Status.GIVEN_UP, _ENDING),
    Change.WITHDRAW: Transition((Status.WAITING, Status.RUNNING), None),
    Change.EXPIRE: Transition((Status.WAITING,), None, only_if=(HAS_LAPSED,)),
}


def change(tx: Transaction, held: Parameters, what: Change, *, error: str | None = None, **values: Any) -> None:
    """Does nothing unless the row still has the holder that `held` names, and is in a state that allows the change."""
    tx.execute(_statement(what), {**held, "new_error": error, **values})


def _stored(status: Status) -> str:
    return (Status.RUNNING if status is Status.ABANDONED else status).value


@functools.cache
def _statement(what: Change) -> Statement:
    before, after, columns, only_if = TRANSITIONS[what]
    conditions = [HELD, sa.or_(*(_c.status == _stored(status) for status in before)), *only_if]
    if after is None:
        return tables.runs.delete().where(*conditions)
    return tables.runs.update().where(*conditions).values(status=_stored(after), **columns)
