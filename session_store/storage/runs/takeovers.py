"""Taking a run from its holder: to go on with it, or to end it.

Each function locks the session's row first, and is safe to repeat after a lost acknowledgement.
"""

from typing import NamedTuple

from session_store.database.transaction import Row, Transaction
from session_store.events.codec import Codec
from session_store.events.encryption import Altered
from session_store.storage import key_list, tables
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows, run_rows, states
from session_store.storage.runs.run_rows import JOURNALED, Kind, Lease, Status
from session_store.storage.runs.states import Change
from session_store.storage.sessions import checksums
from session_store.storage.sessions.writing import lock_head

_LOCK_RUN = run_rows.FIND.with_for_update()
_ASK_TO_CANCEL = tables.runs.update().where(run_rows.HELD).values(cancel_requested=1)
_RESUME_IT = "Resume it by its invocation id"


class Claim(NamedTuple):
    # The row after the claim.
    run: Row
    # None if the run cannot go on, and the claim has ended it.
    lease: Lease | None


def claim(
    tx: Transaction, codec: Codec, key: SessionKey, number: int, holder: int, lease_seconds: float, max_attempts: int
) -> Claim | None:
    """Takes a run whose lease has lapsed. None if there is nothing to take, as when another replica was first."""
    head, this_run = lock_head(tx, key), key.where | {"item": number}
    run = tx.first(_LOCK_RUN, this_run)
    if head is None or run is None or run.end_time is not None or (run.holder != holder and run_rows.is_alive(run)):
        return None
    if run.holder != holder:
        key_list.key_to_write_with(tx, codec.keyring)  # A process that could store nothing must start nothing.
        if run.status == Status.RUNNING:
            # An append of the old holder may be waiting for our lock, past its check of the lease. It is now stale.
            checksums.make_handles_stale(tx, codec, key, head.version)
            change, reason = _after_a_crash(tx, codec, run, max_attempts)
        elif run.cancel_requested and not _is_at_the_front(tx, run):
            return None
        else:
            change, reason = _after_a_wait(run), None
        states.change(tx, run_rows.held_by(run), change, error=reason, new_holder=holder, seconds=lease_seconds)
    run = tx.first(_LOCK_RUN, this_run)
    return run and Claim(run, Lease.on(run, holder, lease_seconds) if run.holder == holder else None)


def _after_a_wait(run: Row) -> Change:
    if run.cancel_requested:
        return Change.SKIP
    return Change.PASS_ON if run.kind == Kind.STARTED else Change.EXPIRE


def _after_a_crash(tx: Transaction, codec: Codec, run: Row, max_attempts: int) -> tuple[Change, str | None]:
    if run.cancel_requested:
        return Change.CANCEL, None
    if run.kind in (Kind.LIVE, Kind.REWIND):
        return Change.FAIL, f"It was cut off, and a {run.kind} call cannot be resumed"
    try:
        if not (run.kind in JOURNALED and journal_rows.read_steps(tx, codec, run)):
            return Change.GIVE_UP, f"It has no journal, as with a run of release 0.2.0. {_RESUME_IT}"
    except Altered:
        journal_rows.delete(tx, SessionKey.of(run), journal_rows.STEPS, run.number)
        return Change.GIVE_UP, f"Its journal was altered, or a part of it is missing. {_RESUME_IT}"
    if run.attempts >= max_attempts:
        return Change.GIVE_UP, f"It was cut off {run.attempts} times"
    return Change.TAKE_OVER, None


def _is_at_the_front(tx: Transaction, run: Row) -> bool:
    ahead = run_rows.last(tx, SessionKey.of(run), before=run.number)
    return ahead is None or ahead.end_time is not None


def request_cancel(tx: Transaction, codec: Codec, key: SessionKey, number: int | None) -> Row | None:
    """Marks a run, by default the first that has not ended, and returns it. One that nobody carries out ends here."""
    head = lock_head(tx, key)
    run = next((each for each in run_rows.unfinished(tx, key) if number in (None, each.number)), None)
    if head is None or run is None:
        return None
    held = run_rows.held_by(run)
    tx.execute(_ASK_TO_CANCEL, held)
    if run.status == Status.WAITING:
        states.change(tx, held, Change.SKIP if _is_at_the_front(tx, run) else Change.PASS_ON, new_holder=0, seconds=0)
    elif not run_rows.is_alive(run):
        if run.holder:  # As in `claim`: an append of that holder may be waiting for our lock.
            checksums.make_handles_stale(tx, codec, key, head.version)
        states.change(tx, held, Change.CANCEL)
    return run
