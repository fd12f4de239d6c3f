"""Refuses a reply to an interrupt that is malformed, or that would run its nodes a second time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from session_store import adk
from session_store.database.transaction import Row, Transaction
from session_store.errors import AlreadyAnsweredError, DismissedError, InvalidReplyError, OutdatedReplyError
from session_store.events.codec import Codec, NewEvent
from session_store.events.documents import Document
from session_store.events.interrupts import CONFIRMATION, DEADLINE, INPUT, TOOL, call_in, is_dismissal, response_in
from session_store.events.jsontext import for_text_column
from session_store.storage import tables
from session_store.storage.interrupts import index, questions
from session_store.storage.interrupts.history import OPEN, Entry, digest_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows, states
from session_store.storage.runs.run_rows import Lease, Status
from session_store.storage.runs.states import Change
from session_store.storage.sessions.reading import ITS_EVENTS, event_at

_events = tables.events.c
_LATER_IN_INVOCATION = (
    sa.select(_events.node_path, _events.author, _events.error_code)
    .where(ITS_EVENTS, _events.seq > sa.bindparam("after"), _events.invocation_id == sa.bindparam("invocation"))
    .order_by(_events.seq)
)


class ReplyGuard:
    """For one transaction that has locked the session.

    Whether the first reply's run is over is read from its row. If it has none, the run counts as over once
    `quiet_seconds_left` is not positive, which by default is never. `lease` is that of the run which brings the new
    reply.
    """

    def __init__(
        self, tx: Transaction, codec: Codec, key: SessionKey, quiet_seconds_left: float = 0, lease: Lease | None = None
    ) -> None:
        self._tx = tx
        self._codec = codec
        self._key = key
        self._quiet_seconds_left = quiet_seconds_left
        self._lease = lease

    def check(self, event: NewEvent) -> None:
        """For an event that is about to be stored."""
        if not event.signals or event.signals.restored:
            return
        signals = event.signals
        guarded = self._guarded(signals.replies, signals.questions_seen, only_if_open=signals.answered_by == DEADLINE)
        stopped = self._refuse_repeats(guarded)
        if any((run.error or "").startswith(run_rows.DOES_NOT_FIT) for run in stopped):
            # Only that run's journal knows what its step was called, and so which idempotency key it has used.
            raise AlreadyAnsweredError(guarded[0][1]["id"], None)
        for abandoned in (run for run in stopped if run.end_time is None):
            # A plain Runner goes on from here, so recovery must leave the run alone.
            reason = "It was cut off, and its reply was sent again through a plain Runner"
            states.change(self._tx, run_rows.held_by(abandoned), Change.FAIL, error=reason)
        self._require_valid(guarded)

    def _require_valid(self, guarded: list[tuple[Entry, Document]]) -> None:
        for interrupt, reply in guarded:
            if fault := fault_of(interrupt.kind, self._event(interrupt.asked_seq), reply):
                raise InvalidReplyError(reply["id"], fault)

    def run_repeated_by(self, replies: Sequence[Document], questions_seen: Mapping[str, Any]) -> Row | None:
        """For a message that has just arrived. Returns the run, cut off or failed, that had the very same replies."""
        guarded = self._guarded(replies, questions_seen)
        stopped = self._refuse_repeats(guarded)
        self._require_valid(guarded)
        is_same = len(guarded) == len(replies) and all(self._is_given_again(*each) for each in guarded)
        return max(stopped, key=lambda run: run.number) if stopped and is_same else None

    def _is_given_again(self, interrupt: Entry, reply: Document) -> bool:
        if interrupt.answered_seq == OPEN:
            return False
        return digest_of(response_in(self._event(interrupt.answered_seq), reply["id"])) == digest_of(reply)

    def _guarded(
        self, replies: Sequence[Document], questions_seen: Mapping[str, Any], *, only_if_open: bool = False
    ) -> list[tuple[Entry, Document]]:
        """Refuses what no kind of interrupt takes. Returns the replies to the kinds that take only one answer."""
        guarded = []
        for reply in replies:
            interrupt = index.find(self._tx, self._key, id := reply["id"])
            if not self._is_for(interrupt, id, questions_seen):
                raise OutdatedReplyError(id, None)
            if interrupt and interrupt.answered_seq != OPEN:
                if is_dismissal(self._event(interrupt.answered_seq)):
                    raise DismissedError(id, None)
                if only_if_open:
                    raise AlreadyAnsweredError(id, None)
            if interrupt and interrupt.kind != TOOL:  # A long-running tool may report many times.
                guarded.append((interrupt, reply))
        return guarded

    def _is_for(self, interrupt: Entry | None, id: str, questions_seen: Mapping[str, Any]) -> bool:
        """Whether the question under this id is the one that the reply's sender saw, as far as that is known."""
        tx, key = self._tx, self._key
        if id in questions_seen:
            seen = questions.seq_of(tx, key, questions_seen[id])
        elif interrupt and self._lease and interrupt.asked_seq > (arrival := self._lease.arrived_at_seq):
            seen = max(questions.asked_at(tx, key, id, arrival), default=None)
            if seen is None:  # The reply has come before its question.
                return not questions.was_answered_since(tx, key, id, arrival, interrupt)
        else:
            return True
        return bool(interrupt and seen and questions.is_same(tx, self._codec, key, id, seen, interrupt))

    def _refuse_repeats(self, guarded: list[tuple[Entry, Document]]) -> list[Row]:
        """Returns the runs of the earlier replies. They are abandoned, or have ended without finishing."""
        brings_news = adk.PASSES_OVER_OLD_ANSWERS and any(interrupt.answered_seq == OPEN for interrupt, _ in guarded)
        stopped: list[Row] = []
        for interrupt, reply in guarded:
            if interrupt.answered_seq == OPEN:
                continue
            if self._lease and interrupt.answered_seq > self._lease.arrived_at_seq and not brings_news:
                raise AlreadyAnsweredError(reply["id"], None)  # A second click, and no answer to that run's failure.
            answer = self._event(interrupt.answered_seq)
            is_same = self._is_given_again(interrupt, reply)
            invocation = for_text_column(answer["invocation_id"])
            # ADK lets the last reply win, so a different one is taken only as a correction.
            if not is_same and not self._ended_in_an_error(invocation, interrupt.answered_seq):
                raise AlreadyAnsweredError(reply["id"], None)
            if not (is_same and brings_news):
                stopped += self._require_over(interrupt, reply["id"], invocation)
        return stopped

    def _require_over(self, interrupt: Entry, interrupt_id: str, invocation: str) -> list[Row]:
        """Raises unless the run of the first reply was cut off or has failed. Returns the runs since that reply."""
        own = self._lease and self._lease.number
        recorded = run_rows.of_invocation(self._tx, self._key, invocation)
        others = [run for run in recorded if run.number != own and (run.status != Status.WAITING or run.attempts)]
        since_the_answer = [run for run in others if run.end_seq is None or run.end_seq >= interrupt.answered_seq]
        for run in since_the_answer:
            if run.status == Status.FINISHED or run_rows.is_alive(run):
                raise AlreadyAnsweredError(interrupt_id, *((None,) if run.end_time else (run.seconds_left, invocation)))
        if not since_the_answer and self._quiet_seconds_left > 0:
            # A client may store its reply itself and then start the run. No recorded run has handled this reply.
            only_stored = self._lease and others and not self._later_events(invocation, interrupt.answered_seq)
            if not only_stored:
                left = self._quiet_seconds_left
                raise AlreadyAnsweredError(interrupt_id, None if left == math.inf else left, invocation)
        return since_the_answer

    def _later_events(self, invocation: str, after: int) -> Sequence[Row]:
        """Those of the agents. The user's own, among them the event that is being checked, are left out."""
        rows = self._tx.rows(_LATER_IN_INVOCATION, self._key.where | {"after": after, "invocation": invocation})
        return [row for row in rows if row.author != "user"]

    def _ended_in_an_error(self, invocation: str, answered_seq: int) -> bool:
        """An error that a retry of its node has overcome does not count, and neither does an abort."""
        last_by_node = {row.node_path: row.error_code for row in self._later_events(invocation, answered_seq)}
        return any(code not in (None, adk.ABORTED) for code in last_by_node.values())

    def _event(self, seq: int) -> Document:
        return self._codec.to_document(event_at(self._tx, self._codec, self._key, seq))


def fault_of(kind: str, question: Document, reply: Document) -> str | None:
    """What ADK would find wrong with the reply, if anything."""
    if kind == CONFIRMATION:
        return adk.confirmation_reply_fault(reply.get("response"))
    if kind != INPUT:
        return None
    arguments = call_in(question, reply["id"]).get("args") or {}
    asked_by_a_node = "interruptId" in arguments
    if asked_by_a_node or adk.validates_replies_to_a_model(question["node_info"].get("path")):
        return adk.input_reply_fault(reply.get("response"), arguments.get("response_schema"))
    return None
