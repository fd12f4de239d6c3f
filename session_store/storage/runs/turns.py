"""Joining a session's queue of runs.

Each function locks the session's row first, and is safe to repeat after a lost acknowledgement.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import DatabaseClock, Row, Transaction
from session_store.errors import RequestIdReusedError
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.jsontext import dumps, for_text_column
from session_store.storage import key_list, tables
from session_store.storage.interrupts.replies import ReplyGuard
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import journal_rows, run_rows, states
from session_store.storage.runs.journal_rows import JournalPage
from session_store.storage.runs.run_rows import JOURNALED, Kind, Lease, Status
from session_store.storage.runs.states import Change
from session_store.storage.sessions.reading import ITS_EVENTS, THIS_SESSION
from session_store.storage.sessions.writing import LockedHead, lock_head

_c, _sessions, _events, _interrupts = tables.runs.c, tables.sessions.c, tables.events.c, tables.interrupts.c
_GIVEN = ("number", "session_origin", "kind", "status", "invocation_id", "holder", "attempts", "start_seq")
_INSERT = tables.runs.insert().values(
    {name: sa.bindparam(f"new_{name}") for name in (*SessionKey._fields, *_GIVEN)}
    | {"lease_until": run_rows.LEASE_END, "create_time": DatabaseClock(), "cancel_requested": 0}
)
# 0.2.0 deletes runs but not their journal, and their numbers are then given out again.
_DELETE_LEFTOVERS = tables.journal.delete().where(
    journal_rows.OF_SESSION, tables.journal.c.run >= sa.bindparam("new_number")
)
_BOTH_IN_ONE = _INSERT.add_cte(_DELETE_LEFTOVERS.cte())
_NEWS_SINCE = sa.union_all(
    sa.select(_events.seq).where(
        ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.invocation_id == sa.bindparam("invocation")
    ),
    sa.select(_interrupts.answered_seq).where(
        matching(_interrupts.app_name, _interrupts.user_id, _interrupts.session_id),
        _interrupts.answered_seq > sa.bindparam("after"),
    ),
)
_WAITING = sa.select(sa.func.count().label("waiting")).where(run_rows.OF_SESSION, _c.status == Status.WAITING.value)
_LAST_EVENT = sa.select(_events.author, (DatabaseClock() - _sessions.write_time).label("idle_seconds")).where(
    THIS_SESSION,
    ITS_EVENTS,
    _events.seq == _sessions.seq,
    _events.app_name == _sessions.app_name,
    _events.user_id == _sessions.user_id,
    _events.session_id == _sessions.id,
)
# From a run's last event until it ends, or until it says that it is compacting.
_SECONDS_TO_CLOSE = 0.5
# The first line of a journal: the number of the session's events when the run arrived.
ARRIVED = "arrived"


class RunRequest(NamedTuple):
    key: SessionKey
    holder: int
    kind: Kind
    lease_seconds: float
    max_waiting: int
    may_wait: bool
    # The beginning of its journal. None for a call that cannot be continued.
    journal: str | None = None
    # The invocation to resume, for a call that brings no message.
    resumes: str | None = None
    # The function responses of its message, if replies are guarded.
    replies: Sequence[Document] = ()
    questions_seen: Mapping[str, Any] = {}
    request_id: str | None = None
    # Of what it asks for. A repeat of the request id must have the same.
    digest: str = ""


class Admission(enum.Enum):
    NO_SESSION = enum.auto()
    GRANTED = enum.auto()
    QUEUED = enum.auto()
    BUSY = enum.auto()
    FULL = enum.auto()
    # Its row has been deleted, or has another holder.
    GONE = enum.auto()
    # It resumes an invocation that a finished run has taken as far as it goes.
    NOTHING_TO_DO = enum.auto()
    # It asks for what an earlier request has asked for.
    JOINED = enum.auto()
    # As above, and that request's run had failed. It is queued again.
    RETRIED = enum.auto()


class PlaceInQueue(NamedTuple):
    admission: Admission
    # On the row that the request now holds, if it holds one.
    lease: Lease | None = None
    # The earlier request's run, as it was found.
    joined: Row | None = None
    # How many rows the beginning of its journal has taken.
    journal_rows: int = 0
    # For a call that returns at once: its own or the joined run, as it is now.
    run: Row | None = None


def take(tx: Transaction, codec: Codec, request: RunRequest, *, may_start: bool) -> PlaceInQueue:
    place = _take(tx, codec, request, may_start)
    return _with_its_run(tx, request.key, place) if request.kind is Kind.STARTED else place


def _with_its_run(tx: Transaction, key: SessionKey, place: PlaceInQueue) -> PlaceInQueue:
    return place._replace(run=run_rows.find(tx, key, place.lease.number) if place.lease else place.joined)


def _take(tx: Transaction, codec: Codec, request: RunRequest, may_start: bool) -> PlaceInQueue:
    key = request.key
    head = lock_head(tx, key)
    if head is None:
        return PlaceInQueue(Admission.NO_SESSION)
    last = run_rows.last(tx, key)
    is_free = last is None or last.end_time is not None
    if own := _row_of_an_earlier_try(tx, request, last):
        return place_of(request, own.number, own.start_seq, Status(own.status), own)
    number = last.number + 1 if last else 1
    status = Status.RUNNING if is_free and may_start else Status.WAITING
    place = place_of(request, number, head.version.seq, status)

    if request.request_id is not None and (same := _run_with_request_id(tx, codec, request)):
        return PlaceInQueue(Admission.JOINED, joined=same)
    if last and (same := _run_of_the_same_invocation(tx, codec, request, place.lease, last)):
        if run_rows.will_go_on(same):
            return PlaceInQueue(Admission.JOINED, joined=same)
        if same.number == last.number and can_be_retried(tx, same):
            return PlaceInQueue(Admission.RETRIED, _reopen(tx, same, request.holder, request.lease_seconds), same)
    if is_free and request.resumes is not None and _is_complete(tx, key, request.resumes):
        return PlaceInQueue(Admission.NOTHING_TO_DO, joined=run_rows.of_invocation(tx, key, request.resumes)[-1])
    if last and run_rows.is_alive(last) and not (request.may_wait or is_closing(tx, last)):
        return PlaceInQueue(Admission.BUSY)
    if not is_free and _is_full(tx, key, number, request.max_waiting):
        return PlaceInQueue(Admission.FULL)
    _insert(tx, codec, request, number, head, status)
    return place


def _row_of_an_earlier_try(tx: Transaction, request: RunRequest, last: Row | None) -> Row | None:
    if last is None or last.end_time is not None:
        return None
    return tx.first(run_rows.OF_HOLDER, request.key.where | {"holding": request.holder, "item": last.number})


def place_of(request: RunRequest, number: int, seq: int, status: Status, own: Row | None = None) -> PlaceInQueue:
    lacks_invocation = request.kind in JOURNALED and (own.invocation_id if own else request.resumes) is None
    lease = Lease(request.key, number, request.holder, seq, lacks_invocation, request.lease_seconds)
    if own and status is Status.WAITING and own.attempts:
        return PlaceInQueue(Admission.RETRIED, lease, own)
    admission = Admission.GRANTED if status is Status.RUNNING else Admission.QUEUED
    return PlaceInQueue(admission, lease, journal_rows=len(_first_page(request, seq).pieces))


def _first_page(request: RunRequest, seq: int) -> JournalPage:
    return JournalPage.of(f"{dumps([ARRIVED, seq])}\n{request.journal}" if request.journal else "")


def _run_with_request_id(tx: Transaction, codec: Codec, request: RunRequest) -> Row | None:
    assert request.request_id is not None
    part = journal_rows.of_request(request.request_id)
    if (found := journal_rows.find(tx, codec, request.key, part)) is None:
        return None
    run = run_rows.find(tx, request.key, found[0])
    if run is None or run.kind not in (*JOURNALED, request.kind):  # 0.2.0 has deleted the request's run.
        journal_rows.delete(tx, request.key, part, found[0])
        return None
    if found[1] != request.digest:
        raise RequestIdReusedError(
            f"The request id {request.request_id!r} has been used for another message in this session. "
            "Give each message an id of its own."
        )
    if run_rows.status_of(run) is Status.WAITING and not run_rows.will_go_on(run):
        states.change(tx, run_rows.held_by(run), Change.WITHDRAW)  # Its caller has died, and this one takes over.
        return None
    return run


def _run_of_the_same_invocation(
    tx: Transaction, codec: Codec, request: RunRequest, lease: Lease | None, last: Row
) -> Row | None:
    """The run whose reply this request repeats, or whose invocation it resumes."""
    same = None
    if request.replies and (last.status != Status.FINISHED or request.kind is Kind.STARTED or request.questions_seen):
        # A second click is refused at once, and does not wait for the first one's run.
        same = ReplyGuard(tx, codec, request.key, lease=lease).run_repeated_by(request.replies, request.questions_seen)
    elif request.resumes is not None and last.status != Status.FINISHED:
        runs = run_rows.of_invocation(tx, request.key, request.resumes)
        same = next(filter(run_rows.will_go_on, runs), runs[-1] if runs else None)
    return same if same and same.kind in JOURNALED else None


def _is_full(tx: Transaction, key: SessionKey, number: int, max_waiting: int) -> bool:
    """The queue is counted only if it reaches far enough back."""
    far_ahead = run_rows.last(tx, key, before=number - max_waiting + 1) if number > max_waiting else None
    return bool(far_ahead and far_ahead.end_time is None and tx.rows(_WAITING, key.where)[0].waiting >= max_waiting)


def _insert(tx: Transaction, codec: Codec, request: RunRequest, number: int, head: LockedHead, status: Status) -> None:
    key = request.key
    values: dict[str, Any] = key._asdict() | {
        "number": number,
        "session_origin": head.version.origin,
        "kind": request.kind.value,
        "status": status.value,
        "invocation_id": request.resumes and for_text_column(request.resumes),
        "holder": request.holder,
        "attempts": int(status is Status.RUNNING),
        "start_seq": head.version.seq,
    }
    parameters = key.where | {f"new_{name}": value for name, value in values.items()}
    for statement in [_BOTH_IN_ONE] if tx.dialect.name == "postgresql" else [_DELETE_LEFTOVERS, _INSERT]:
        tx.execute(statement, parameters | {"seconds": request.lease_seconds})
    journal_rows.write(tx, codec, key, journal_rows.STEPS, number, _first_page(request, head.version.seq))
    if request.request_id is not None:
        journal_rows.write(
            tx, codec, key, journal_rows.of_request(request.request_id), number, JournalPage.of(request.digest)
        )


def _is_complete(tx: Transaction, key: SessionKey, invocation_id: str) -> bool:
    """Resuming it would only repeat the nodes that emitted no event."""
    ended = [row for row in run_rows.of_invocation(tx, key, invocation_id) if row.end_time is not None]
    if not ended or ended[-1].status != Status.FINISHED:
        return False
    since = {"after": ended[-1].end_seq, "invocation": ended[-1].invocation_id}
    return tx.first(_NEWS_SINCE, key.where | since) is None


def start(tx: Transaction, lease: Lease, resumes: str | None) -> Admission:
    """For a waiting run, once the run before it has ended."""
    head, run = lock_head(tx, lease.key), tx.first(run_rows.FIND_HELD, lease.where)
    if head is None or run is None:
        return Admission.GONE
    if run.status == Status.WAITING and resumes is not None and _is_complete(tx, lease.key, resumes):
        return Admission.NOTHING_TO_DO
    ahead = run
    while (ahead := run_rows.last(tx, lease.key, before=ahead.number)) and ahead.end_time is None:
        if run_rows.status_of(ahead) is not Status.CANCELLED:
            return Admission.QUEUED  # A failover has lost its end.
        states.change(tx, run_rows.held_by(ahead), Change.SKIP)
    seq = run.start_seq if run.attempts else head.version.seq
    states.change(tx, lease.where, Change.START, new_holder=lease.holder, seconds=lease.seconds, new_seq=seq)
    return Admission.GRANTED


def is_closing(tx: Transaction, run: Row) -> bool:
    """Whether the run may have given its answer already: ADK is compacting, or an agent has only just spoken."""
    if run.status != Status.RUNNING:
        return False
    key = SessionKey.of(run)
    last = tx.first(_LAST_EVENT, key.where)
    has_just_spoken = bool(last and last.author != "user" and last.idle_seconds < _SECONDS_TO_CLOSE)
    if has_just_spoken or journal_rows.exists(tx, key, journal_rows.CLOSING, run.number):
        return True
    # It may have ended since its row was read, which takes the mark away.
    now = run_rows.find(tx, key, run.number)
    return now is None or now.end_time is not None


def can_be_retried(tx: Transaction, last: Row) -> bool:
    has_stopped = last.status in (Status.FAILED, Status.GIVEN_UP) and last.kind in JOURNALED
    return has_stopped and journal_rows.exists(tx, SessionKey.of(last), journal_rows.STEPS, last.number)


def retry(
    tx: Transaction, codec: Codec, key: SessionKey, number: int | None, holder: int, lease_seconds: float
) -> PlaceInQueue:
    if lock_head(tx, key) is None:
        return PlaceInQueue(Admission.NO_SESSION)
    last = run_rows.last(tx, key)
    if last and number in (None, last.number) and (last.holder == holder or can_be_retried(tx, last)):
        key_list.key_to_write_with(tx, codec.keyring)
        return _with_its_run(tx, key, PlaceInQueue(Admission.RETRIED, _reopen(tx, last, holder, lease_seconds), last))
    return PlaceInQueue(Admission.NOTHING_TO_DO, joined=last)


def _reopen(tx: Transaction, run: Row, holder: int, lease_seconds: float) -> Lease:
    states.change(tx, run_rows.held_by(run), Change.RETRY, new_holder=holder, seconds=lease_seconds)
    return Lease.on(run, holder, lease_seconds)
