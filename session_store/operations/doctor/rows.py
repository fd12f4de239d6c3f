"""Checks all rows of one session against each other, in one snapshot."""

import functools
import hashlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import DatabaseClock, Row, Transaction
from session_store.events.codec import Codec
from session_store.events.encryption import Altered, MissingKeyError, key_id_in
from session_store.events.ids import hash_of
from session_store.events.jsontext import loads
from session_store.events.state import Scope
from session_store.operations.doctor.events import FROM_A_BACKUP, UNREADABLE, EventWalk, Numbers, digest_of
from session_store.storage import tables
from session_store.storage.faults import Fault
from session_store.storage.interrupts import index
from session_store.storage.owners import Owner, matching
from session_store.storage.runs import journal_rows, run_rows
from session_store.storage.runs.run_rows import JOURNALED, UNFINISHED, Status
from session_store.storage.sessions import attachments, owned_rows, reading
from session_store.storage.sessions.records import SessionHead
from session_store.storage.sessions.state import STATE_TABLES

WRONG_INDEX = "wrong-index"
# A DurableRunner looks for abandoned runs several times in each lease.
SECONDS_TO_RECOVER = 120
_ROWS_AT_ONCE = {tables.runs: 500, tables.journal: 20, tables.session_states: 50}
_STORED_STATUSES = set(Status) - {Status.ABANDONED}
_ATTACHMENTS = sa.select(tables.attachments.c.name, tables.attachments.c.key_id).distinct()
_ATTACHMENTS = _ATTACHMENTS.where(matching(*attachments.NAMED[:3]))
_TIMES = sa.select(DatabaseClock().label("now"), tables.sessions.c.write_time).where(reading.THIS_SESSION)


@functools.cache
def _scan(table: sa.Table, dialect: str) -> KeyScan:
    owner = owned_rows.key_columns(table)
    select = run_rows.RUNS if table is tables.runs else sa.select(table)
    return KeyScan(select.where(matching(*owner)), list(table.primary_key)[len(owner) :], dialect, few_rows=True)


def state_value(codec: Codec, owner: Owner, row: Row) -> Any:
    """Raises one of UNREADABLE if the row is damaged."""
    if hash_of(codec.state_name(row)) != row.name_hash:
        raise ValueError
    return loads(codec.decrypt_value(owner, row))


class SessionCheck:
    """Raises MissingKeyError if a row is under a key that this process lacks."""

    def __init__(self, tx: Transaction, codec: Codec, head: SessionHead) -> None:
        self._tx, self._codec, self._key, self._version = tx, codec, head.key, head.version
        self.walk = walk = EventWalk(tx, codec, head)
        self.key_ids = set(walk.key_ids)
        self._run_numbers: set[int] = set()
        self._need_a_journal: list[Row] = []
        self._had_an_earlier_release = False
        of_runs = [*self._runs(), *self._journal()]
        self.shows_edits = walk.can_show_edits and not (self._had_an_earlier_release and walk.version != head.version)
        self.faults = list(walk.faults(trusts_checksum=self.shows_edits))
        self.faults += [*self._state(), *self._attachments(), *of_runs, *self._index()]

    def _damage(self, code: str, message: str, remedy: str = FROM_A_BACKUP) -> Fault:
        return Fault(code, "damage", message, remedy, *self._key)

    def _rows(self, table: sa.Table) -> Iterator[Row]:
        return _scan(table, self._tx.dialect.name).all_rows(self._tx, None, _ROWS_AT_ONCE[table], self._key.where)

    def _state(self) -> Iterator[Fault]:
        """The state of a copied or imported session was copied too, and need not be what its events add up to."""
        is_compared = self._version.began_empty and self.walk.is_whole
        unseen, differing = dict(self.walk.state) if is_compared else {}, Numbers()
        for row in self._rows(STATE_TABLES[Scope.SESSION].table):
            self.key_ids.add(key_id_in(row.value))
            seq, digest = unseen.pop(row.name_hash, (0, None))
            try:
                value = state_value(self._codec, self._key, row)
            except MissingKeyError:
                raise
            except UNREADABLE:
                yield self._damage("unreadable-state", f"Its state key {row.name!r} was altered, and cannot be read.")
                continue
            if digest and row.update_time is not None and digest != digest_of(value):
                differing.add(seq)
        for seq, _ in unseen.values():
            differing.add(seq)
        if differing.count:
            message = f"Its state lacks a key or a value that these events were the last to set: {differing}."
            remedy = "Set each key again with an event, to the value that it should have."
            yield self._damage("wrong-state", message, remedy)

    def _attachments(self) -> Iterator[Fault]:
        keyring, stored = self._codec.keyring, self._tx.rows(_ATTACHMENTS, self._key.where)
        self.key_ids.update(row.key_id for row in stored)
        unused, broken = {row.name for row in stored}, 0
        for digest, size in self.walk.attachments.items():
            unused -= {attachments.name_of(self._key, digest, key) for key in (None, *keyring.by_id.values())}
            try:
                data = attachments.read(self._tx, keyring, self._key, {digest: size})[digest]
                broken += hashlib.sha256(data).hexdigest() != digest
            except MissingKeyError:
                raise
            except UNREADABLE:
                broken += 1
        if broken:
            yield self._damage("missing-attachments", f"Attachments that are missing or altered: {broken:,}.")
        elif unused and self.walk.is_whole:
            message = f"No event refers to these names in store_attachments: {', '.join(sorted(unused)[:5])}."
            yield self._damage("orphaned-rows", message, "Delete those rows with SQL.")

    def _runs(self) -> Iterator[Fault]:
        impossible, front, last_end = Numbers(), None, 0.0
        for run in self._rows(tables.runs):
            self._run_numbers.add(run.number)
            # A takeover by 0.2.0 changes the checksum without a note.
            self._had_an_earlier_release |= run.kind == "run" or (
                f"{run.kind} call cannot" in (run.error or "") and run.kind in JOURNALED
            )
            has_ended = run.end_time is not None
            if (
                run.status not in _STORED_STATUSES
                or has_ended == (run.status in UNFINISHED)
                or max(run.start_seq, run.end_seq or 0) > self._version.seq
            ):
                impossible.add(run.number)
            elif has_ended:
                last_end = run.end_time
            elif run_rows.will_go_on(run):
                front = front or run
                self._need_a_journal += [run] * (run.kind in JOURNALED)
        if impossible.count:
            message = f"The status or the events of these runs cannot be as their rows say: {impossible}."
            yield self._damage("impossible-runs", message)
        if front and not run_rows.is_alive(front):
            yield from self._unattended(front, last_end)

    def _unattended(self, run: Row, last_end: float) -> Iterator[Fault]:
        [times] = self._tx.rows(_TIMES, self._key.where)
        # A run that was handed back has no lease, and nothing says when that was.
        seconds = times.now - (run.lease_until or max(times.write_time, run.create_time, last_end))
        if seconds > SECONDS_TO_RECOVER or run.status == Status.RUNNING:
            reason = f" {run.error}." if run.error else ""
            yield Fault(
                "abandoned-run",
                "blocker" if seconds > SECONDS_TO_RECOVER else "warning",
                f"Nobody has carried out run {run.number} for {seconds:,.0f} s, and it holds the session.{reason}",
                "Start a DurableRunner of this app and call its `keep_recovering()`, or end the run with `cancel()`.",
                *self._key,
            )

    def _journal(self) -> Iterator[Fault]:
        broken, orphaned = Numbers(), Numbers()
        for (part, run), rows in itertools.groupby(self._rows(tables.journal), operator.attrgetter("part", "run")):
            if part == journal_rows.PARTIALS:  # They come and go, and have no run's number.
                continue
            if run != journal_rows.NO_RUN and run not in self._run_numbers:
                orphaned.add(run)
            elif not all(itertools.starmap(self._is_readable, enumerate(rows))):
                broken.add(run)
        for unfinished in self._need_a_journal:
            if unfinished.number not in broken.first and not self._can_go_on(unfinished):
                broken.add(unfinished.number)
        if broken.count:
            remedy = "Restore its rows in store_journal from a backup. Otherwise recovery gives an unfinished run up."
            yield self._damage("broken-journal", f"The journal of these runs is missing or altered: {broken}.", remedy)
        if orphaned.count:
            message = f"store_journal has rows of these runs, and store_runs has none: {orphaned}."
            yield self._damage("orphaned-rows", message, "Restore those runs from a backup, or delete their journal.")

    def _can_go_on(self, run: Row) -> bool:
        """A run that has not begun has only its request, whatever its invocation has stored so far."""
        try:
            if run.attempts:
                return bool(journal_rows.read_steps(self._tx, self._codec, run))
            return journal_rows.exists(self._tx, self._key, journal_rows.STEPS, run.number)
        except Altered:
            return False

    def _is_readable(self, position: int, row: Row) -> bool:
        self.key_ids.add(key_id_in(row.data))
        try:
            journal_rows.decrypted(self._codec, (*self._key, row.part, row.run, row.position), row.data)
        except Altered:
            return False
        return bool(row.position == position)

    def _index(self) -> Iterator[Fault]:
        """Without all events it is not judged: a rebuild would open a question again whose reply was lost."""
        if self.walk.is_whole and any(index.repairs_for(self._tx, self._codec, self._key, self.walk.history)):
            message = "Its rows in store_interrupts or store_decisions are not what its events give."
            yield self._damage(WRONG_INDEX, message, "Run `session-store doctor --repair URL`.")
