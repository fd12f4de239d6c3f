"""Whose turn it is on a session: joining its queue of runs, and taking over an abandoned one.

Each function locks the session's row first, and is safe to repeat after a lost acknowledgement.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import DatabaseClock, Row, Transaction
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.jsontext import for_text_column
from session_store.storage import runs, tables
from session_store.storage.keys import SessionKey, matching
from session_store.storage.reading import ITS_EVENTS, THIS_SESSION
from session_store.storage.replies import ReplyGuard
from session_store.storage.runs import Kind, Lease, Status
from session_store.storage.writing import LockedHead, lock_head

_c, _events, _interrupts = tables.runs.c, tables.events.c, tables.interrupts.c
_GIVEN = ("number", "session_origin", "kind", "status", "invocation_id", "holder", "attempts", "start_seq")
_INSERT = tables.runs.insert().values(
    {name: sa.bindparam(f"new_{name}") for name in (*SessionKey._fields, *_GIVEN)}
    | {"lease_until": runs.LEASE_END, "create_time": DatabaseClock(), "cancel_requested": 0}
)
_START = (
    tables.runs.update()
    .where(runs.HELD)
    .values(status=Status.RUNNING.value, attempts=1, start_seq=sa.bindparam("seq"), lease_until=runs.LEASE_END)
)
_TAKE_OVER = (
    tables.runs.update()
    .where(runs.HELD)
    .values(holder=sa.bindparam("new_holder"), attempts=_c.attempts + 1, lease_until=runs.LEASE_END)
)
_LOCK_RUN = runs.FIND.with_for_update()
_FORGET_ALL = tables.runs.delete().where(runs.OF_SESSION)
_ASK_TO_CANCEL = tables.runs.update().where(runs.HELD).values(cancel_requested=1)
_SET_INCARNATION = tables.sessions.update().where(THIS_SESSION).values(incarnation=sa.bindparam("new_incarnation"))
_NEWS_SINCE = sa.union_all(
    sa.select(_events.seq).where(
        ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.invocation_id == sa.bindparam("invocation")
    ),
    sa.select(_interrupts.answered_seq).where(
        matching(_interrupts.app_name, _interrupts.user_id, _interrupts.session_id),
        _interrupts.answered_seq > sa.bindparam("after"),
    ),
)


class Request(NamedTuple):
    key: SessionKey
    holder: int
    kind: Kind
    lease_seconds: float
    may_wait: bool
    # The invocation to resume, for a call that brings no message.
    resumes: str | None = None
    # The function responses of its message, if replies are guarded.
    replies: Sequence[Document] = ()


class Outcome(enum.Enum):
    NO_SESSION = enum.auto()
    GRANTED = enum.auto()
    # It resumes an invocation that a finished run has taken as far as it goes.
    NOTHING_TO_DO = enum.auto()
    BUSY = enum.auto()
    QUEUED = enum.auto()
    # It is queued, and the run at the front is abandoned.
    BEHIND_ABANDONED = enum.auto()
    # As above, and it asks for the same as that run did.
    REPEATS_ABANDONED = enum.auto()


class Turn(NamedTuple):
    outcome: Outcome
    # On the request's own row, if it has one.
    lease: Lease | None = None
    # The run at the front of the queue, if that is another one.
    front: Row | None = None


def _latest(tx: Transaction, key: SessionKey, head: LockedHead) -> Sequence[Row]:
    rows = tx.rows(runs.LATEST, key.where)
    if rows and rows[0].session_origin != head.revision.origin:
        # They belong to an earlier session with this id, deleted by a release that knows of no runs.
        tx.execute(_FORGET_ALL, key.where)
        return []
    return rows


def take(tx: Transaction, codec: Codec, request: Request) -> Turn:
    key = request.key
    head = lock_head(tx, key)
    if head is None:
        return Turn(Outcome.NO_SESSION)
    latest = _latest(tx, key, head)
    own = next((row for row in latest if row.holder == request.holder), None)
    number = own.number if own else max((row.number for row in latest), default=0) + 1
    arrived_at = own.start_seq if own else head.revision.seq
    lease = Lease(
        key,
        number,
        request.holder,
        arrived_at,
        request.kind is Kind.RUN and request.resumes is None,
        request.lease_seconds,
    )
    ahead = [row for row in latest if row.number < number and row.end_time is None]
    dead_waiters = [row for row in ahead if row.status == Status.WAITING and not runs.is_alive(row)]
    tx.execute_many(runs.FORGET, list(map(runs.held_by, dead_waiters)))
    front = next((row for row in ahead if row not in dead_waiters), None)

    if front is None:
        if request.resumes is not None and _is_complete(tx, key, request.resumes):
            return Turn(Outcome.NOTHING_TO_DO, lease if own else None)
        if own:
            tx.execute(_START, lease.where | {"seq": head.revision.seq, "seconds": request.lease_seconds})
        else:
            _insert(tx, request, number, head, Status.RUNNING)
        return Turn(Outcome.GRANTED, lease)

    # A second click is refused at once, and does not wait for the first one's run.
    repeated = ReplyGuard(tx, codec, key, lease=lease).invocation_repeated_by(request.replies)
    if runs.is_alive(front) and not request.may_wait:
        return Turn(Outcome.BUSY, lease if own else None, front)
    if own is None:
        _insert(tx, request, number, head, Status.WAITING)
    if runs.is_alive(front):
        return Turn(Outcome.QUEUED, lease, front)
    repeats = front.invocation_id is not None and front.invocation_id in (repeated, request.resumes)
    return Turn(Outcome.REPEATS_ABANDONED if repeats else Outcome.BEHIND_ABANDONED, lease, front)


def _insert(tx: Transaction, request: Request, number: int, head: LockedHead, status: Status) -> None:
    values: dict[str, Any] = request.key._asdict() | {
        "number": number,
        "session_origin": head.revision.origin,
        "kind": request.kind.value,
        "status": status.value,
        "invocation_id": request.resumes and for_text_column(request.resumes),
        "holder": request.holder,
        "attempts": int(status is Status.RUNNING),
        "start_seq": head.revision.seq,
    }
    tx.execute(_INSERT, {f"new_{name}": value for name, value in values.items()} | {"seconds": request.lease_seconds})


def _is_complete(tx: Transaction, key: SessionKey, invocation_id: str) -> bool:
    """Resuming it would only repeat the nodes that emitted no event."""
    ended = [row for row in runs.of_invocation(tx, key, invocation_id) if row.end_time is not None]
    if not ended or ended[-1].status != Status.FINISHED:
        return False
    since = {"after": ended[-1].end_seq, "invocation": ended[-1].invocation_id}
    return tx.first(_NEWS_SINCE, key.where | since) is None


class Claim(NamedTuple):
    # The row after the claim.
    run: Row
    # None if the run cannot go on, and the claim has ended it.
    lease: Lease | None


def claim(
    tx: Transaction, key: SessionKey, number: int, holder: int, lease_seconds: float, max_attempts: int
) -> Claim | None:
    """Takes over an abandoned run. None if it is not abandoned, as when another replica was first."""
    head, this_run = lock_head(tx, key), key.where | {"item": number}
    run = tx.first(_LOCK_RUN, this_run)
    if run is None or (run.holder != holder and runs.status_of(run) is not Status.ABANDONED):
        return None
    if head is None or run.session_origin != head.revision.origin:
        tx.execute(_FORGET_ALL, key.where)
        return None
    if run.holder != holder:
        # An append of the old holder may be waiting for our lock, past its check of the lease. This makes it stale.
        tx.execute(_SET_INCARNATION, key.where | {"new_incarnation": head.revision.disowned().incarnation})
        if end := _reason_to_end(run, max_attempts):
            tx.execute(runs.END, {**runs.held_by(run), **end})
        else:
            tx.execute(_TAKE_OVER, {**runs.held_by(run), "new_holder": holder, "seconds": lease_seconds})
    [run] = tx.rows(_LOCK_RUN, this_run)
    return Claim(
        run, Lease(key, number, holder, head.revision.seq, False, lease_seconds) if run.holder == holder else None
    )


def _reason_to_end(run: Row, max_attempts: int) -> dict[str, Any] | None:
    if run.cancel_requested:
        return runs.ending(Status.CANCELLED)
    if run.kind != Kind.RUN:
        return runs.ending(Status.FAILED, f"It was cut off, and a {run.kind} call cannot be resumed")
    if run.invocation_id is None:
        return runs.ending(Status.FAILED, "It was cut off before it stored its message")
    if run.attempts >= max_attempts:
        return runs.ending(Status.GIVEN_UP, f"It was cut off {run.attempts} times")
    return None


def request_cancel(tx: Transaction, key: SessionKey) -> Row | None:
    """Marks the run that holds the session, and returns it. An abandoned one ends here."""
    head = lock_head(tx, key)
    run = next((row for row in (_latest(tx, key, head) if head else ()) if row.status == Status.RUNNING), None)
    if run and runs.is_alive(run):
        tx.execute(_ASK_TO_CANCEL, runs.held_by(run))
    elif run:
        tx.execute(runs.END, {**runs.held_by(run), **runs.ending(Status.CANCELLED)})
    return run
