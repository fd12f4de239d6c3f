"""The rows of `store_runs`, and the lease that a run holds in its row.

A session's runs start in the order of their numbers, each after all earlier ones have ended. So the unfinished ones
are always the last: at most one that is running, and those that wait behind it.
"""

import dataclasses
import enum
import secrets
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store.adk import StaleSessionError
from session_store.database.base import Database, Mode
from session_store.database.transaction import DatabaseClock, Parameters, Row, Transaction
from session_store.events.jsontext import for_text_column
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs.journal_rows import JournalPage


class Status(enum.StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    # Never stored: the row says running, and its lease has lapsed.
    ABANDONED = "abandoned"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    GIVEN_UP = "given_up"


class Kind(enum.StrEnum):
    """Which call of the runner it is. 0.2.0 stores "run", and would hand a run of that kind to ADK's resume."""

    RUN = "journaled"
    # It keeps its place in the queue when its caller is gone.
    STARTED = "started"
    LIVE = "live"
    REWIND = "rewind"


JOURNALED = (Kind.RUN, Kind.STARTED)
# How a run's `error` begins if it was stopped for that reason.
DOES_NOT_FIT = "The code does not fit the journal"


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """One call of a `DurableRunner`.

    Attributes:
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        number: Its place among the session's runs, from 1.
        kind: "run", "live" or "rewind".
        status: "waiting" for its turn, "running", "abandoned", "finished", "failed", "cancelled" or "given_up".
            A run that stops at an interrupt is finished.
        invocation_id: The invocation that it started or resumed. None until it has stored an event.
        attempts: How often it was started and not handed back at a shutdown.
        create_time: When it arrived, in seconds since the epoch on the database's clock.
        end_time: When it ended, if it has.
        start_seq: The number of the session's events when it began.
        end_seq: That number when it ended, if it has.
        error: The class of the error that it failed with, or the reason why it has stopped. Never the error's message.
            A finished run has one if no edge took a node's route.
    """

    app_name: str
    user_id: str
    session_id: str
    number: int
    kind: str
    status: str
    invocation_id: str | None
    attempts: int
    create_time: float
    end_time: float | None
    start_seq: int
    end_seq: int | None
    error: str | None


def new_holder() -> int:
    return secrets.randbits(62) + 1


@dataclasses.dataclass
class Lease:
    """One attempt's hold on a row. It is lost when the row names another holder."""

    key: SessionKey
    number: int
    holder: int
    # The number of the session's events when the run arrived.
    arrived_at_seq: int
    # While this is true, the next append also writes its invocation's id to the row.
    lacks_invocation: bool
    seconds: float
    # By this process's monotonic clock.
    renewed_at: float = dataclasses.field(default_factory=time.monotonic)
    # Of the journal. An append under this lease stores it too.
    page: JournalPage | None = None
    # Set by a write that has seen a request to cancel the run.
    is_cancelled: bool = False
    # Whether the questions that it asks are to be announced, and what the run of a deadline's answer takes from it.
    announces: bool = False
    arguments_to_keep: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def on(cls, run: Row, holder: int, seconds: float) -> "Lease":
        return cls(SessionKey.of(run), run.number, holder, run.start_seq, run.invocation_id is None, seconds)

    def with_page(self, page: JournalPage) -> "Lease":
        """`dataclasses.replace` takes several times as long."""
        copy = Lease(**vars(self))
        copy.page = page
        return copy

    @property
    def where(self) -> dict[str, Any]:
        """The parameters for HELD."""
        return self.key.where | {"item": self.number, "holding": self.holder}


UNFINISHED = (Status.WAITING, Status.RUNNING)
_c = tables.runs.c
OF_SESSION = matching(_c.app_name, _c.user_id, _c.session_id)
THIS_RUN = matching(_c.app_name, _c.user_id, _c.session_id, _c.number)
HELD = sa.and_(THIS_RUN, _c.holder == sa.bindparam("holding"))
# Whole rows, with the seconds that their lease has left.
RUNS = sa.select(tables.runs, (_c.lease_until - DatabaseClock()).label("seconds_left"))
_earlier = tables.runs.alias("earlier").c
_LAST_ENDED = (
    sa.select(_earlier.number)
    .where(matching(_earlier.app_name, _earlier.user_id, _earlier.session_id), _earlier.end_time.is_not(None))
    .order_by(_earlier.number.desc())
    .limit(sa.literal_column("1"))
)
# The last run that has ended, and all after it.
LATEST = RUNS.where(
    OF_SESSION, _c.number >= sa.func.coalesce(_LAST_ENDED.scalar_subquery(), sa.literal_column("0"))
).order_by(_c.number)
# The last run whose number is below `item`.
BEFORE = RUNS.where(OF_SESSION, _c.number < sa.bindparam("item", type_=sa.BigInteger))
BEFORE = BEFORE.order_by(_c.number.desc()).limit(sa.literal_column("1"))
# The same, without runs that were cancelled while they waited.
AHEAD = BEFORE.where(sa.or_(_c.status != Status.WAITING.value, _c.cancel_requested == sa.literal_column("0")))
_OF_INVOCATION = RUNS.where(OF_SESSION, _c.invocation_id == sa.bindparam("invocation")).order_by(_c.number)
FIND = RUNS.where(THIS_RUN)
# A holder's row, among the last few up to the number `item`.
OF_HOLDER = RUNS.where(
    OF_SESSION, _c.number > sa.bindparam("item") - sa.literal_column("100"), _c.holder == sa.bindparam("holding")
)
FIND_HELD = RUNS.where(HELD)
# It has no row if the lease is lost.
CANCEL_REQUESTED = sa.select(_c.cancel_requested).where(HELD)
LEASE_END = DatabaseClock() + sa.bindparam("seconds", type_=sa.Double(asdecimal=False))
_RENEW = tables.runs.update().where(HELD).values(lease_until=LEASE_END)
HAS_LAPSED = _c.lease_until <= DatabaseClock()
# An app's runs that no process holds, oldest first.
LAPSED = RUNS.where(
    sa.or_(*(_c.status == status.value for status in UNFINISHED)), matching(_c.app_name), HAS_LAPSED
).order_by(_c.create_time)
_SET_INVOCATION = tables.runs.update().where(HELD).values(invocation_id=sa.bindparam("invocation"))


def held_by(row: Row) -> Parameters:
    """The parameters for HELD, to change a row on behalf of a holder that is gone."""
    return SessionKey.of(row).where | {"item": row.number, "holding": row.holder}


def is_alive(row: Row) -> bool:
    return row.status in UNFINISHED and row.seconds_left > 0


def status_of(row: Row) -> Status:
    if row.status == Status.WAITING and row.cancel_requested:  # Its row ends only in its turn.
        return Status.CANCELLED
    return Status.ABANDONED if row.status == Status.RUNNING and not is_alive(row) else Status(row.status)


def to_info(row: Row) -> RunInfo:
    """From a row of RUNS."""
    columns: dict[str, Any] = {field.name: getattr(row, field.name) for field in dataclasses.fields(RunInfo)}
    columns |= {"status": status_of(row).value, "kind": "run" if row.kind in JOURNALED else row.kind}
    return RunInfo(**columns)


def find(tx: Transaction, key: SessionKey, number: int) -> Row | None:
    return tx.first(FIND, key.where | {"item": number})


def last(tx: Transaction, key: SessionKey, before: int = 2**62) -> Row | None:
    return tx.first(BEFORE, key.where | {"item": before})


def has_ended(row: Row) -> bool:
    return row.end_time is not None or status_of(row) is Status.CANCELLED


def will_go_on(row: Row) -> bool:
    """Whether some replica will carry it out, or is doing so."""
    is_kept = is_alive(row) or row.kind == Kind.STARTED
    return row.status == Status.RUNNING or (status_of(row) is Status.WAITING and is_kept)


def unfinished(tx: Transaction, key: SessionKey) -> Sequence[Row]:
    """The session's runs that are running, abandoned, or waiting for their turn.

    A run starts under the session's lock, so while the caller holds that, no other can appear.
    """
    return [run for run in tx.rows(LATEST, key.where) if will_go_on(run)]


def of_invocation(tx: Transaction, key: SessionKey, invocation_id: str) -> Sequence[Row]:
    return tx.rows(_OF_INVOCATION, key.where | {"invocation": for_text_column(invocation_id)})


def lost(key: SessionKey) -> Exception:
    return StaleSessionError(
        f"This run no longer holds the {key}, and can store nothing more. Its lease lapsed or was handed back, so "
        "another attempt finishes the run. Raise lease_seconds if this process was only slow."
    )


async def renew(database: Database, lease: Lease) -> Row | None:
    """Returns the run's row, or None if the lease is lost. One that has lapsed is still good until it is taken."""

    def extend(tx: Transaction) -> Row | None:
        tx.execute(_RENEW, lease.where | {"seconds": lease.seconds})
        return tx.first(FIND_HELD, lease.where)

    started = time.monotonic()
    if row := await database.run(extend, Mode.URGENT):
        lease.renewed_at = started
    return row


def require_held(tx: Transaction, lease: Lease, invocation_id: str | None) -> None:
    """For an append, under the session's lock. A takeover needs that lock too, so the answer holds until the commit."""
    if (run := tx.first(CANCEL_REQUESTED, lease.where)) is None:
        raise lost(lease.key)
    lease.is_cancelled = bool(run.cancel_requested)
    if lease.lacks_invocation and invocation_id is not None:
        tx.execute(_SET_INVOCATION, lease.where | {"invocation": invocation_id})
