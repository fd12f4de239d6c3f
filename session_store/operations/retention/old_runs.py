"""Deletes old runs and their journals from sessions that live on.

The runs of one invocation stay or go together, because the guards of replies judge them as a whole.
"""

import asyncio
import bisect
import functools
import time
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, ForUniqueKeys, KeyScan
from session_store.database.pacing import Pace
from session_store.database.transaction import Row, Statement, Transaction
from session_store.storage import tables
from session_store.storage.interrupts import decisions
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.sessions import owned_rows
from session_store.storage.sessions.writing import lock_head
from session_store.storage.store import Store

_ROWS_AT_ONCE = 500
_run, _journal, _asked = tables.runs.c, tables.journal.c, tables.interrupts.c
_RUNS = sa.select(_run.number, _run.invocation_id, _run.end_time, _run.start_seq, _run.end_seq, _run.attempts)
_RUNS = _RUNS.where(run_rows.OF_SESSION)
_PARTS = sa.select(_journal.part, _journal.run, _journal.position).where(journal_rows.OF_SESSION)
_OPEN = ForKeys(
    sa.select(_asked.asked_seq).where(_asked.answered_seq == OPEN), *owned_rows.key_columns(tables.interrupts)
)
_DECISIONS = sa.select(tables.decisions.c.answered_seq, tables.decisions.c.id_hash).where(decisions.OF_SESSION)
_INVOCATION_AT = ForUniqueKeys(sa.select(tables.events.c.invocation_id), *tables.events.primary_key)
_NUMBERS = [sa.bindparam(f"number_{place}", type_=sa.BigInteger) for place in range(_ROWS_AT_ONCE)]
_THESE_RUNS = _RUNS.where(_run.number.in_(_NUMBERS))
_DELETES = [
    tables.runs.delete().where(run_rows.OF_SESSION, _run.number.in_(_NUMBERS)),
    tables.journal.delete().where(journal_rows.OF_SESSION, _journal.run.in_(_NUMBERS)),
]
# The parts of a journal that do not keep their run. Only a session's last run could go on from its steps.
_DISPOSABLE = ("request", journal_rows.TASK, journal_rows.STEPS, journal_rows.CLOSING, journal_rows.PARTIALS)


async def prune_runs(store: Store, app_name: str | None, cutoff: float, pace: Pace, dry_run: bool) -> int:
    """Deletes the runs that ended before `cutoff`, and that nothing needs. Returns their number."""
    columns, deleted = owned_rows.key_columns(tables.runs), 0
    select = owned_rows.keys_in(tables.runs).where(*([] if app_name is None else [matching(columns[0])]))
    async for page in store.database.pages(
        KeyScan(select, columns, store.database.dialect.name), 100, {"app": app_name}
    ):
        for key in map(SessionKey.of, page):
            last, runs = await store.browse(functools.partial(_unneeded, key=key, cutoff=cutoff))
            if dry_run:
                deleted += len(runs)
                continue
            for start in range(0, len(runs), _ROWS_AT_ONCE):
                began, batch = time.monotonic(), runs[start : start + _ROWS_AT_ONCE]
                deleted += await store.database.write(functools.partial(_delete, key=key, runs=batch, last=last))
                # On SQLite, live traffic needs the same lock. Leave it free for as long as the batch held it.
                await asyncio.sleep(time.monotonic() - began)
                await pace.after(len(batch))
    return deleted


@functools.cache
def _scan(select: Statement, dialect: str) -> KeyScan:
    return KeyScan(select, [_run.number] if select is _RUNS else list(select.selected_columns), dialect, few_rows=True)


def _rows(tx: Transaction, select: Statement, key: SessionKey, after: list[int] | None = None) -> Iterator[Row]:
    return _scan(select, tx.dialect.name).all_rows(tx, after, _ROWS_AT_ONCE, key.where)


def _unneeded(tx: Transaction, key: SessionKey, cutoff: float) -> tuple[int, list[Row]]:
    """The number of the session's last run, and the runs that can go, oldest first."""
    runs = list(_rows(tx, _RUNS, key))
    # Numbers are counted on from the last run. The last that began says where the session stands.
    kept = {*(run.number for run in runs[-1:]), max((run.number for run in runs if run.attempts), default=0)}
    kept.update(run.number for run in runs if run.end_time is None or run.end_time >= cutoff)
    if len(kept - {0}) == len(runs):
        return 0, []
    kept.update(row.run for row in _rows(tx, _PARTS, key) if row.part.partition(":")[0] not in _DISPOSABLE)
    answers = [row.answered_seq for row in _rows(tx, _DECISIONS, key)]
    for run in runs:
        if bisect.bisect(answers, run.start_seq) < bisect.bisect(answers, run.end_seq or 0):
            kept.add(run.number)
    asked_at = [(*key, row.asked_seq) for row in _OPEN.rows(tx, [key])]
    invocations = {row.invocation_id for row in _INVOCATION_AT.rows(tx, asked_at)}
    invocations.update(run.invocation_id for run in runs if run.number in kept and run.invocation_id is not None)
    return runs[-1].number, [run for run in runs if run.number not in kept and run.invocation_id not in invocations]


def _delete(tx: Transaction, key: SessionKey, runs: Sequence[Row], last: int) -> int:
    """Spares an invocation that has been resumed since, and runs of a session that has been replaced."""
    lock_head(tx, key)
    resumed = {run.invocation_id for run in _rows(tx, _RUNS, key, [last])} - {None}
    present = set(map(tuple, tx.rows(_THESE_RUNS, key.where | _padded(runs))))
    if doomed := [run for run in runs if tuple(run) in present and run.invocation_id not in resumed]:
        for statement in _DELETES:
            tx.execute(statement, key.where | _padded(doomed))
    return len(doomed)


def _padded(runs: Sequence[Row]) -> dict[str, int]:
    return {name.key: runs[min(place, len(runs) - 1)].number for place, name in enumerate(_NUMBERS)}
