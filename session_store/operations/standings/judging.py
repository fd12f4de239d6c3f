"""Works out where one session or run stands, from its runs, its open interrupts and its last few events.

It needs no encryption keys. Without them it cannot quote a question, or tell a model's answer from its call of a tool.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store import adk
from session_store.database.lookups import ForKeys, ForUniqueKeys, Unplanned
from session_store.database.transaction import Row, Transaction
from session_store.errors import StoreError
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.interrupts import CONFIRMATION, INPUT
from session_store.events.jsontext import loads
from session_store.operations.approvals.interrupts import read_interrupt
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.runs import dead_ends, run_rows
from session_store.storage.runs.run_rows import RunInfo, Status
from session_store.storage.sessions import owned_rows, reading
from session_store.storage.sessions.records import SessionHead


class StandingKind(enum.StrEnum):
    COMPLETE = "complete"
    WAITING = "waiting"
    ANSWERED = "answered"
    RUNNING = "running"
    QUEUED = "queued"
    ABANDONED = "abandoned"
    FAILED = "failed"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    IDLE = "idle"
    UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True)
class Standing:
    """Where a session or one of its runs stands.

    Attributes:
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        last_update_time: The time of the session's last event, in seconds since the epoch.
        outcome: One of those in [Why is it stuck?](operations.md#why-is-it-stuck).
        node: The path of the node that waits, has failed or has stopped. Otherwise the last that left an event.
        since: When it came to stand there, in seconds since the epoch.
        reason: The question, the error's class or the route. Never an error's message.
        open_interrupts: The ids of the open interrupts, oldest first.
        asks_twice: The nodes, by their names, that have several open approvals. Each of those would run what follows.
        run: The run that it was read from, if any.
    """

    app_name: str
    user_id: str
    session_id: str
    last_update_time: float
    outcome: str
    node: str | None = None
    since: float | None = None
    reason: str | None = None
    open_interrupts: list[str] = dataclasses.field(default_factory=list)
    asks_twice: list[str] = dataclasses.field(default_factory=list)
    run: RunInfo | None = None


_e, _i = tables.events.c, tables.interrupts.c
_LAST_EVENTS = (
    sa.select(
        *(_e.seq, _e.invocation_id, _e.author, _e.timestamp, _e.node_path, _e.node_info, _e.route, _e.error_code),
        _e.long_running_tool_ids,
        sa.or_(_e.content.is_not(None), _e.output.is_not(None)).label("says_something"),
    )
    .where(reading.ITS_EVENTS, _e.seq > sa.bindparam("after"), _e.seq <= sa.bindparam("up_to"))
    .order_by(_e.seq.desc())
    .limit(Unplanned(sa.bindparam("limit", type_=sa.BigInteger)))
)
_EVENTS_LOOKED_AT = 30
_INVOCATION_AT = ForUniqueKeys(sa.select(_e.seq, _e.invocation_id), *tables.events.primary_key)
_OPEN = ForKeys(
    sa.select(_i.id, _i.kind, _i.node_path, _i.timestamp, _i.asked_seq).where(_i.answered_seq == OPEN),
    *owned_rows.key_columns(tables.interrupts),
)
_UNDER_WAY = {
    Status.WAITING: StandingKind.QUEUED,
    Status.RUNNING: StandingKind.RUNNING,
    Status.ABANDONED: StandingKind.ABANDONED,
}
# A node's status in the checkpoints of a resumable app.
_NODE_IS_RUNNING = 2


def without_run_ids(node_path: str) -> str:
    return re.sub("@[^/]*", "", node_path)


class SessionJudge:
    def __init__(self, tx: Transaction, codec: Codec, head: SessionHead) -> None:
        self._tx, self._codec, self._head, self._key = tx, codec, head, head.key
        self._open = sorted(_OPEN.rows(tx, [head.key]), key=lambda row: (row.asked_seq, row.id))

    def of_the_session(self) -> Standing:
        if unfinished := run_rows.unfinished(self._tx, self._key):
            return self._with(self._of_run(run_rows.to_info(unfinished[0])), self._open)
        last = run_rows.last(self._tx, self._key)
        while last and not last.attempts:  # It never began.
            last = run_rows.last(self._tx, self._key, before=last.number)
        found = self._of_events(self._last_events(last.end_seq or 0 if last else 0, self._head.version.seq))
        if found is None:
            found = self.of_run(run_rows.to_info(last)) if last else self._standing(StandingKind.IDLE)
        if self._open and found.outcome not in (StandingKind.FAILED, StandingKind.STOPPED, StandingKind.WAITING):
            found = self._waiting(self._open)
        return self._with(found, self._open)

    def of_run(self, run: RunInfo) -> Standing:
        return self._with(self._of_run(run), self._open_in(run.invocation_id, run.end_seq))

    def _with(self, standing: Standing, still_open: Sequence[Row]) -> Standing:
        approvals = (row.node_path for row in still_open if row.kind in (INPUT, CONFIRMATION) and row.node_path)
        twice = [node for node, count in collections.Counter(map(without_run_ids, approvals)).items() if count > 1]
        return dataclasses.replace(standing, open_interrupts=[row.id for row in still_open], asks_twice=twice)

    def _standing(self, outcome: StandingKind, at: Row | None = None, reason: str | None = None) -> Standing:
        """`at` is an event or an interrupt."""
        node, since = (at.node_path or getattr(at, "author", None), at.timestamp) if at else (None, None)
        return Standing(*self._key, self._head.update_time, outcome.value, node, since, reason)

    def _last_events(self, after: int, up_to: int) -> Sequence[Row]:
        """The newest comes first."""
        bounds = {"after": after, "up_to": up_to, "limit": _EVENTS_LOOKED_AT}
        return self._tx.rows(_LAST_EVENTS, self._key.where | bounds) if up_to > after else []

    def _document(self, event: Row) -> Document:
        """Empty if it cannot be decrypted."""
        with contextlib.suppress(StoreError):
            [found] = reading.event_page(self._tx, self._codec, self._key, event.seq - 1, 1, whole=False)
            return self._codec.to_document(found.row)
        return {}

    @functools.cached_property
    def _invocations(self) -> dict[int, str]:
        """Of the open interrupts, by the numbers of their events."""
        rows = _INVOCATION_AT.rows(self._tx, [(*self._key, row.asked_seq) for row in self._open])
        return {row.seq: row.invocation_id for row in rows}

    def _open_in(self, invocation_id: str | None, up_to: int | None) -> list[Row]:
        own = (row for row in self._open if invocation_id and self._invocations.get(row.asked_seq) == invocation_id)
        return [row for row in own if up_to is None or row.asked_seq <= up_to]

    def _waiting(self, still_open: Sequence[Row]) -> Standing:
        first, question = still_open[0], None
        with contextlib.suppress(StoreError, KeyError):
            question = read_interrupt(self._tx, self._codec, self._key, first.id)
        asked = question and (question.message or question.name)
        return self._standing(StandingKind.WAITING, first, f"{first.kind}: {asked}" if asked else first.kind)

    def _of_run(self, run: RunInfo) -> Standing:
        status = Status(run.status)
        has_begun = status is not Status.WAITING and run.attempts > 0
        end = self._head.version.seq if run.end_seq is None else run.end_seq
        events = self._last_events(run.start_seq, end) if has_begun else []
        last = next((event for event in events if event.author != "user" and _is_a_step(event)), None)
        if status in _UNDER_WAY:
            found = self._standing(_UNDER_WAY[status], last, run.error)
        elif status is Status.CANCELLED:
            found = self._standing(StandingKind.CANCELLED, last)
        elif status is not Status.FINISHED:
            found = self._failure(events) or self._standing(StandingKind.FAILED, last, f"after this node: {run.error}")
            found = found if last else dataclasses.replace(found, reason=run.error)
        elif still_open := self._open_in(run.invocation_id, end):
            found = self._waiting(still_open)
        elif last and last.long_running_tool_ids not in (None, "[]"):
            found = self._standing(StandingKind.ANSWERED, last)
        elif node := dead_ends.node_in(run.error):
            own = next((event for event in events if (event.node_path or "").rpartition("@")[0] == node), None)
            found = self._standing(StandingKind.STOPPED, own, run.error)
            found = dataclasses.replace(found, node=found.node or node)
        elif last and last.error_code and _is_the_models_own(last):
            found = self._standing(StandingKind.FAILED, last, last.error_code)
        else:
            found = self._standing(StandingKind.IDLE if run.kind == "rewind" else StandingKind.COMPLETE, last)
            if last and last.route is not None and self._is_of_an_earlier_release(run):
                found = self._of_events(events) or found
        return dataclasses.replace(found, since=found.since or run.end_time or run.create_time, run=run)

    def _is_of_an_earlier_release(self, run: RunInfo) -> bool:
        """Those noted no route that no edge takes."""
        row = run_rows.find(self._tx, self._key, run.number)
        return row is not None and row.kind == "run"

    def _failure(self, events: Sequence[Row]) -> Standing | None:
        """An error that is its node's last word. The tool is named if the node had just called one."""
        seen = set()
        for place, event in enumerate(events):
            if event.author == "user" and event.says_something:
                break
            if event.node_path not in seen and event.error_code not in (None, adk.ABORTED):
                before = next((each for each in events[place + 1 :] if each.node_path == event.node_path), None)
                tools = (
                    ", ".join(call.get("name", "") for call in _parts(self._document(before), "function_call"))
                    if before
                    else ""
                )
                return self._standing(
                    StandingKind.FAILED, event, event.error_code + (tools and f" in the tool {tools}")
                )
            seen.add(event.node_path)
        return None

    def _of_events(self, events: Sequence[Row]) -> Standing | None:
        """For what no run's row speaks of. None if these events only change state, or mark progress."""
        marks: list[Document] = []
        for last in events:
            if _is_a_step(last):
                break
            marks.append(actions := self._document(last).get("actions", {}))
            if actions.get("rewind_before_invocation_id"):
                return self._standing(StandingKind.IDLE, reason="It was rewound")
        else:
            return None
        own = [event for event in events if event.invocation_id == last.invocation_id]
        path = last.node_path or ""
        if path.partition("/")[0] in (loads(last.node_info or "{}").get("output_for") or ()):
            return self._standing(StandingKind.COMPLETE, last)
        if last.error_code == adk.ABORTED:
            return self._standing(StandingKind.CANCELLED, last)
        if failure := self._failure(own):
            return failure
        if still_open := self._open_in(last.invocation_id, None):
            return self._waiting(still_open)
        if last.author == "user":
            return self._standing(StandingKind.UNKNOWN, None, "The last message has no answer so far")
        if last.route is not None and not any(map(_starts_a_node, marks)):
            reason = f"No event follows the route {last.route}: no edge takes it, or the next node has left none"
            return self._standing(StandingKind.STOPPED, last, reason)
        if (marks and marks[0].get("end_of_agent")) or ("/" not in path and _is_an_answer(self._document(last))):
            return self._standing(StandingKind.COMPLETE, last)
        return self._standing(
            StandingKind.UNKNOWN, last, "It is under way or was cut off, or the rest has left no event"
        )


def _is_a_step(event: Row) -> bool:
    """Not so a change of state, a summary or a checkpoint."""
    return bool(event.says_something or event.error_code or event.route is not None or "/" in (event.node_path or ""))


def _is_the_models_own(event: Row) -> bool:
    """A model's refusal ends a run without an exception. A node's error is written in its workflow's name."""
    return bool(without_run_ids(event.node_path or event.author).rpartition("/")[2] == event.author)


def _parts(event: Document, field: str) -> list[Any]:
    return [part[field] for part in event.get("content", {}).get("parts", ()) if part.get(field)]


def _is_an_answer(event: Document) -> bool:
    ends_with_its_result = event.get("actions", {}).get("skip_summarization")
    return bool(event) and bool(
        ends_with_its_result or not _parts(event, "function_call") + _parts(event, "function_response")
    )


def _starts_a_node(actions: Document) -> bool:
    nodes = (actions.get("agent_state") or {}).get("nodes")
    return isinstance(nodes, dict) and any(
        isinstance(node, dict) and node.get("status") == _NODE_IS_RUNNING for node in nodes.values()
    )
