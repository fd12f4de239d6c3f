"""Counts what waits: open interrupts and abandoned runs. Indexes lead to those rows, so no history is read."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import DatabaseClock, Row, Transaction
from session_store.events.interrupts import KINDS
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Status

_asked, _run = tables.interrupts.c, tables.runs.c
# Constants, not parameters: a plan that is made for any value could read the whole table.
_OPEN_INTERRUPTS = (
    sa.select(
        _asked.kind, _asked.app_name, sa.func.count().label("total"), sa.func.min(_asked.timestamp).label("oldest")
    )
    .where(_asked.answered_seq == sa.literal_column(str(OPEN)))
    .group_by(_asked.kind, _asked.app_name)
)
# In the order of the index, and not grouped: for the order of apps, SQLite would read every run.
_ABANDONED_RUNS = (
    sa.select(_run.app_name)
    .where(_run.status == sa.literal_column(f"'{Status.RUNNING}'"), _run.lease_until <= DatabaseClock())
    .order_by(_run.create_time)
)
# With waiting runs that were cancelled, or whose caller has died. `will_go_on` tells those from the others.
NOT_ENDED = run_rows.RUNS.where(
    sa.or_(*(_run.status == sa.literal_column(f"'{status}'") for status in run_rows.UNFINISHED))
).order_by(_run.create_time)
_RUNS_NAMED = 5
HOW_TO_END_RUNS = "Let a DurableRunner finish them, as its `recover()` does, or end them with its `cancel()`."


class OpenInterrupts(NamedTuple):
    open: int
    # In seconds, and 0 if none is open.
    oldest_age: float


class Backlog(NamedTuple):
    # A row for each kind and app.
    open_interrupts: Sequence[Row]
    # By app.
    abandoned_runs: Counter[str]

    def by_kind(self) -> dict[str, OpenInterrupts]:
        now, found = time.time(), dict.fromkeys(KINDS, OpenInterrupts(0, 0.0))
        for row in self.open_interrupts:
            so_far = found.get(row.kind, OpenInterrupts(0, 0.0))
            found[row.kind] = OpenInterrupts(so_far.open + int(row.total), max(so_far.oldest_age, now - row.oldest))
        return found


def read_backlog(tx: Transaction) -> Backlog:
    abandoned = tx.rows(_ABANDONED_RUNS)
    return Backlog(tx.rows(_OPEN_INTERRUPTS), Counter(row.app_name for row in abandoned))


def named(runs: Sequence[Row]) -> str:
    """The first few of these rows of `run_rows.RUNS`, for a message."""
    names = [f"run {run.number} of the {SessionKey.of(run)} is {run_rows.status_of(run)}" for run in runs[:_RUNS_NAMED]]
    return "; ".join(names) + (f"; and {len(runs) - len(names):,} more" if len(runs) > len(names) else "")
