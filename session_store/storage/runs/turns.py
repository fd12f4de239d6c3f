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
from session_store.storage import tables
from session_store.storage.interrupts.replies import ReplyGuard
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import run_rows, states
from session_store.storage.runs.run_rows import Kind, Lease, Status
from session_store.storage.runs.states import Change
from session_store.storage.sessions.reading import ITS_EVENTS, THIS_SESSION
from session_store.storage.sessions.writing import LockedHead, lock_head

_c, _events, _interrupts = tables.runs.c, tables.events.c, tables.interrupts.c
_GIVEN = ("number", "session_origin", "kind", "status", "invocation_id", "holder", "attempts", "start_seq")
_INSERT = tables.runs.insert().values(
    {name: sa.bindparam(f"new_{name}") for name in (*SessionKey._fields, *_GIVEN)}
    | {"lease_until": run_rows.LEASE_END, "create_time": DatabaseClock(), "cancel_requested": 0}
)
_LOCK_RUN = run_rows.FIND.with_for_update()
_ASK_TO_CANCEL = tables.runs.update().where(run_rows.HELD).values(cancel_requested=1)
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


class RunRequest(NamedTuple):
    key: SessionKey
    holder: int
    kind: Kind
    lease_seconds: float
    may_wait: bool
    # The invocation to resume, for a call that brings no message.
    resumes: str | None = None
    # The function responses of its message, if replies are guarded.
    replies: Sequence[Document] = ()


class Admission(enum.Enum):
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


class PlaceInQueue(NamedTuple):
    admission: Admission
    # On the request's own row, if it has one.
    lease: Lease | None = None
    # The run at the front of the queue, if that is another one.
    front: Row | None = None


def take(tx: Transaction, codec: Codec, request: RunRequest) -> PlaceInQueue:
    key = request.key
    head = lock_head(tx, key)
    if head is None:
        return PlaceInQueue(Admission.NO_SESSION)
    latest = tx.rows(run_rows.LATEST, key.where)
    own = next((row for row in latest if row.holder == request.holder), None)
    number = own.number if own else max((row.number for row in latest), default=0) + 1
    arrived_at = own.start_seq if own else head.version.seq
    lease = Lease(
        key,
        number,
        request.holder,
        arrived_at,
        request.kind is Kind.RUN and request.resumes is None,
        request.lease_seconds,
    )
    ahead = [row for row in latest if row.number < number and row.end_time is None]
    dead_waiters = [row for row in ahead if row.status == Status.WAITING and not run_rows.is_alive(row)]
    for waiter in dead_waiters:
        states.change(tx, run_rows.held_by(waiter), Change.WITHDRAW)
    front = next((row for row in ahead if row not in dead_waiters), None)

    if front is None:
        if request.resumes is not None and _is_complete(tx, key, request.resumes):
            return PlaceInQueue(Admission.NOTHING_TO_DO, lease if own else None)
        if own:
            states.change(tx, lease.where, Change.START, seconds=request.lease_seconds)
        else:
            _insert(tx, request, number, head, Status.RUNNING)
        return PlaceInQueue(Admission.GRANTED, lease)

    # A second click is refused at once, and does not wait for the first one's run.
    repeated = ReplyGuard(tx, codec, key, lease=lease).invocation_repeated_by(request.replies)
    if run_rows.is_alive(front) and not request.may_wait:
        return PlaceInQueue(Admission.BUSY, lease if own else None, front)
    if own is None:
        _insert(tx, request, number, head, Status.WAITING)
    if run_rows.is_alive(front):
        return PlaceInQueue(Admission.QUEUED, lease, front)
    repeats = front.invocation_id is not None and front.invocation_id in (repeated, request.resumes)
    return PlaceInQueue(Admission.REPEATS_ABANDONED if repeats else Admission.BEHIND_ABANDONED, lease, front)


def _insert(tx: Transaction, request: RunRequest, number: int, head: LockedHead, status: Status) -> None:
    values: dict[str, Any] = request.key._asdict() | {
        "number": number,
        "session_origin": head.version.origin,
        "kind": request.kind.value,
        "status": status.value,
        "invocation_id": request.resumes and for_text_column(request.resumes),
        "holder": request.holder,
        "attempts": int(status is Status.RUNNING),
        "start_seq": head.version.seq,
    }
    tx.execute(_INSERT, {f"new_{name}": value for name, value in values.items()} | {"seconds": request.lease_seconds})


def _is_complete(tx: Transaction, key: SessionKey, invocation_id: str) -> bool:
    """Resuming it would only repeat the nodes that emitted no event."""
    ended = [row for row in run_rows.of_invocation(tx, key, invocation_id) if row.end_time is not None]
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
    if head is None or run is None or (run.holder != holder and run_rows.status_of(run) is not Status.ABANDONED):
        return None
    if run.holder != holder:
        # An append of the old holder may be waiting for our lock, past its check of the lease. This makes it stale.
        tx.execute(_SET_INCARNATION, key.where | {"new_incarnation": head.version.disowned().incarnation})
        if end := _reason_to_end(run, max_attempts):
            states.change(tx, run_rows.held_by(run), end[0], error=end[1])
        else:
            states.change(tx, run_rows.held_by(run), Change.TAKE_OVER, new_holder=holder, seconds=lease_seconds)
    [run] = tx.rows(_LOCK_RUN, this_run)
    return Claim(
        run, Lease(key, number, holder, head.version.seq, False, lease_seconds) if run.holder == holder else None
    )


def _reason_to_end(run: Row, max_attempts: int) -> tuple[Change, str | None] | None:
    if run.cancel_requested:
        return Change.CANCEL, None
    if run.kind != Kind.RUN:
        return Change.FAIL, f"It was cut off, and a {run.kind} call cannot be resumed"
    if run.invocation_id is None:
        return Change.FAIL, "It was cut off before it stored its message"
    if run.attempts >= max_attempts:
        return Change.GIVE_UP, f"It was cut off {run.attempts} times"
    return None


def request_cancel(tx: Transaction, key: SessionKey) -> Row | None:
    """Marks the run that holds the session, and returns it. An abandoned one ends here."""
    head = lock_head(tx, key)
    run = next(
        (row for row in (tx.rows(run_rows.LATEST, key.where) if head else ()) if row.status == Status.RUNNING), None
    )
    if run and run_rows.is_alive(run):
        tx.execute(_ASK_TO_CANCEL, run_rows.held_by(run))
    elif run:
        states.change(tx, run_rows.held_by(run), Change.CANCEL)
    return run
