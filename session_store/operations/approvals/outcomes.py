"""What came of an answer. It is read from the runs of the answer's invocation."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Row, Transaction
from session_store.storage import tables
from session_store.storage.interrupts import decisions
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Status

REWOUND = "rewound"
FAILURES = (Status.FAILED, Status.GIVEN_UP)
_run, _decision = tables.runs.c, tables.decisions.c
_RUNS = ForKeys(run_rows.RUNS.order_by(_run.number), _run.app_name, _run.user_id, _run.session_id, _run.invocation_id)
# Holds for each decision whose outcome is a failure, and for few others.
MAY_HAVE_FAILED = sa.exists().where(
    *(_run[name] == _decision[name] for name in SessionKey._fields),
    sa.or_(*(_run.status == status.value for status in FAILURES)),
    _run.end_seq >= _decision.answered_seq,
)


class Answer(NamedTuple):
    key: SessionKey
    # Of `store_decisions` or `store_interrupts`.
    row: Row
    invocation_id: str


def outcomes_of(tx: Transaction, answers: Sequence[Answer]) -> list[tuple[str | None, int | None]]:
    """Each answer's outcome, and the number of the run that it is read from."""
    runs = collections.defaultdict(list)
    for run in _RUNS.rows(tx, list(dict.fromkeys((*each.key, each.invocation_id) for each in answers))):
        if run.attempts:
            runs[SessionKey.of(run), run.invocation_id].append(run)
    return [_outcome(tx, each, runs[each.key, each.invocation_id]) for each in answers]


def _outcome(tx: Transaction, answer: Answer, runs: list[Row]) -> tuple[str | None, int | None]:
    """If the answer's own run did not finish, a later one may have resumed it, unless that brought another answer."""
    seq = answer.row.answered_seq
    if getattr(answer.row, "rewound", False):
        return REWOUND, None
    first = bisect.bisect_left(runs, True, key=lambda run: run.end_seq is None or run.end_seq >= seq)
    if first == len(runs) or runs[first].start_seq >= seq:
        return None, None
    deciding = runs[first]
    if deciding.status != Status.FINISHED and first + 1 < len(runs):
        following = decisions.next_after(tx, answer.key, answer.row.id_hash, seq)
        corrected_at = following[0] if following and following[1] == answer.row.asked_seq else None
        for run in runs[first + 1 :]:
            is_the_correction = corrected_at is not None and (run.end_seq is None or run.end_seq >= corrected_at)
            if is_the_correction or deciding.status == Status.FINISHED:
                break
            deciding = run
    return run_rows.status_of(deciding).value, deciding.number
