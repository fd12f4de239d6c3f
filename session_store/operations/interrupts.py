"""Lists and reads interrupts: the questions that runs have asked a human, and their answers."""

import datetime
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from google.genai import types

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Row, Statement, Transaction
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, EventRow
from session_store.events.documents import Document
from session_store.events.ids import hash_of
from session_store.events.interrupts import (
    AUTH,
    CONFIRMATION,
    INPUT,
    KINDS,
    function_calls,
    function_responses,
    is_dismissal,
)
from session_store.operations import paging
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching
from session_store.storage.sessions.reading import events_by_seq
from session_store.telemetry.tracing import traced

ANSWERED, DISMISSED = "answered", "dismissed"
_c = tables.interrupts.c
_ORDER = [_c.timestamp, _c.app_name, _c.user_id, _c.session_id, _c.id_hash]
_ENTRIES = sa.select(*_ORDER, _c.asked_seq, _c.answered_seq, _c.kind, _c.id)
_THIS_ENTRY = _ENTRIES.where(matching(*tables.interrupts.primary_key))
_FILTERS = {
    **{name: _c[name] == sa.bindparam(name) for name in ("app_name", "user_id", "session_id", "kind")},
    "node": paging.at_node(_c.node_path),
    "asked_by": _c.timestamp <= sa.bindparam("asked_by"),
}


@dataclass(frozen=True)
class Interrupt:
    """A run's question to a human.

    Attributes:
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        id: The id of the function call that asks.
        kind: "input", "confirmation", "auth" or "tool".
        name: The name of that function.
        invocation_id: The invocation that waits.
        node_path: The node that asks, if one does.
        timestamp: When it asked, in seconds since the epoch.
        message: The text for the human.
        payload: The request's payload for "input", and the call's arguments otherwise.
        response_schema: The JSON Schema of the reply, for "input".
        status: "open", "answered" or "dismissed".
        answer: The reply's `response` as it was sent, or a dismissal's `{"error": reason}`. The reply to "auth"
            holds a credential, and is left out.
        answer_time: When it was answered or dismissed, in seconds since the epoch.
    """

    app_name: str
    user_id: str
    session_id: str
    id: str
    kind: str
    name: str | None
    invocation_id: str
    node_path: str | None
    timestamp: float
    message: str | None
    payload: Any
    response_schema: Any
    status: str = "open"
    answer: Any = None
    answer_time: float | None = None

    def reply(self, response: Any) -> types.Content:
        """Builds the message that answers it. This sends nothing.

        Args:
            response: The answer. A confirmation takes True or False.

        Returns:
            The `new_message` for `Runner.run_async`.
        """
        if not isinstance(response, dict):
            response = {"confirmed" if self.kind == CONFIRMATION or self._confirms_a_node else "result": response}
        answer = types.FunctionResponse(id=self.id, name=self.name, response=response)
        return types.Content(role="user", parts=[types.Part(function_response=answer)])

    @property
    def _confirms_a_node(self) -> bool:
        return self.id.startswith("wf_tool_confirmation:")


def _filter_values(
    app_name: str | None,
    user_id: str | None,
    session_id: str | None,
    node: str | None,
    kind: str | None,
    older_than: datetime.timedelta | None,
) -> dict[str, Any]:
    """Checks the filters, and returns those that are set, under their names in `_FILTERS`."""
    ids = {"app_name": app_name, "user_id": user_id, "session_id": session_id}
    paging.check_ids(**ids)
    if kind not in (None, *KINDS):
        raise InvalidInputError(f"kind must be one of {', '.join(KINDS)}.")
    asked_by = None if older_than is None else time.time() - older_than.total_seconds()
    given = ids | {"node": node, "kind": kind, "asked_by": asked_by}
    return {name: value for name, value in given.items() if value is not None}


def _conditions(filters: tuple[str, ...], answered: bool) -> list[sa.ColumnElement[bool]]:
    return [_c.answered_seq != OPEN if answered else _c.answered_seq == OPEN, *(_FILTERS[name] for name in filters)]


def _order(filters: tuple[str, ...], answered: bool) -> list[sa.Column[Any]]:
    """The index by age can only sort open interrupts, so answered ones are listed in primary key order."""
    return [column for column in tables.interrupts.primary_key if column.name not in filters] if answered else _ORDER


@functools.cache
def _scan(dialect: str, filters: tuple[str, ...], answered: bool) -> KeyScan:
    select = _ENTRIES.where(*_conditions(filters, answered))
    return KeyScan(select, _order(filters, answered), dialect, few_rows="user_id" in filters)


@functools.cache
def _count(filters: tuple[str, ...], answered: bool) -> Statement:
    return sa.select(sa.func.count().label("total")).where(*_conditions(filters, answered))


@traced("list_interrupts")
async def list_interrupts(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    node: str | None = None,
    kind: str | None = None,
    older_than: datetime.timedelta | None = None,
    answered: bool = False,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
) -> Page[Interrupt]:
    """Lists the interrupts that wait for a reply, oldest first.

    Args:
        service: The store.
        app_name: Only this app's.
        user_id: Only this user's.
        session_id: Only this session's.
        node: Only those at this node: a whole node path, or the name of a node on it.
        kind: Only "input", "confirmation", "auth" or "tool".
        older_than: Only those that were asked at least this long ago.
        answered: List the answered and the dismissed ones instead. They come by app, user and session, not by time.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of interrupts.

    Raises:
        InvalidInputError: An id, the kind, the limit or the cursor cannot be used.
    """
    given = _filter_values(app_name, user_id, session_id, node, kind, older_than)
    kinds = (float if column is _c.timestamp else str for column in _order(tuple(given), answered))
    after = paging.read_cursor(cursor, limit, *kinds)
    store = await store_of(service)

    def read(tx: Transaction) -> Page[Interrupt]:
        scan = _scan(tx.dialect.name, tuple(given), answered)
        rows = scan.page(tx, after, limit + 1, given | paging.node_parameters(node))
        following = paging.next_cursor(list(map(scan.position_of, rows)), limit)
        return Page(_interrupts(tx, store.codec, rows[:limit]), following)

    return await store.browse(read)


@traced("count_interrupts")
async def count_interrupts(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    node: str | None = None,
    kind: str | None = None,
    older_than: datetime.timedelta | None = None,
    answered: bool = False,
) -> int:
    """Counts what `list_interrupts` would list, without reading any event.

    Args:
        service: The store.
        app_name: Count only in this app.
        user_id: Count only for this user.
        session_id: Count only in this session.
        node: Count only at this node, given by its path or its name.
        kind: Count only this kind.
        older_than: Count only those that were asked at least this long ago.
        answered: Count the answered and the dismissed ones, in place of the open ones.

    Returns:
        The number of interrupts.

    Raises:
        InvalidInputError: An id or the kind cannot be used.
    """
    given = _filter_values(app_name, user_id, session_id, node, kind, older_than)
    store = await store_of(service)
    [row] = await store.browse(lambda tx: tx.rows(_count(tuple(given), answered), given | paging.node_parameters(node)))
    return int(row.total)


@traced("get_interrupt")
async def get_interrupt(
    service: ColumnSessionService, *, app_name: str, user_id: str, session_id: str, interrupt_id: str
) -> Interrupt | None:
    """Reads one interrupt, whether it is open, answered or dismissed.

    Args:
        service: The store.
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        interrupt_id: The interrupt's id. If a loop has used it for several questions, the last one is returned.

    Returns:
        The interrupt. None if there is none, or if a rewind or an aborted run has removed it.

    Raises:
        InvalidInputError: An id cannot be used.
    """
    key = SessionKey(app_name, user_id, session_id)
    paging.check_ids(**key._asdict())
    store = await store_of(service)
    return await store.browse(lambda tx: read_interrupt(tx, store.codec, key, interrupt_id), key)


def read_interrupt(tx: Transaction, codec: Codec, key: SessionKey, interrupt_id: str) -> Interrupt | None:
    rows = tx.rows(_THIS_ENTRY, key.where | {"item": hash_of(interrupt_id)})
    return next(iter(_interrupts(tx, codec, rows)), None)


def _interrupts(tx: Transaction, codec: Codec, rows: Sequence[Row]) -> list[Interrupt]:
    places = [(SessionKey.of(row), seq) for row in rows for seq in (row.asked_seq, row.answered_seq) if seq != OPEN]
    events = events_by_seq(tx, codec, places)
    found = []
    for row in rows:
        key = SessionKey.of(row)
        interrupt = _interrupt(codec, row, events[key, row.asked_seq])
        if row.answered_seq != OPEN:
            interrupt = _with_answer(interrupt, row, codec.to_document(events[key, row.answered_seq]))
        found.append(interrupt)
    return found


def _with_answer(interrupt: Interrupt, row: Row, event: Document) -> Interrupt:
    *_, last = (each for each in function_responses(event) if hash_of(each["id"]) == row.id_hash)
    status = DISMISSED if is_dismissal(event) else ANSWERED
    answer = None if row.kind == AUTH and status == ANSWERED else last.get("response")
    return replace(interrupt, status=status, answer=answer, answer_time=event["timestamp"])


def _interrupt(codec: Codec, row: Row, question: EventRow) -> Interrupt:
    calls, kind = function_calls(codec.to_document(question)), row.kind
    call = next((call for call in calls if hash_of(call["id"]) == row.id_hash), {})
    arguments = call.get("args") or {}
    message, payload = arguments.get("message"), arguments
    if kind == INPUT:
        payload = arguments.get("payload")
    elif kind == CONFIRMATION and isinstance(confirmation := arguments.get("toolConfirmation"), dict):
        message = confirmation.get("hint")
    return Interrupt(
        app_name=row.app_name,
        user_id=row.user_id,
        session_id=row.session_id,
        id=call.get("id") or row.id,
        kind=kind,
        name=call.get("name"),
        invocation_id=question.invocation_id,
        node_path=question.node_path,
        timestamp=row.timestamp,
        message=message if isinstance(message, str) else None,
        payload=payload,
        response_schema=arguments.get("response_schema") if kind == INPUT else None,
    )
