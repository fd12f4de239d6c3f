"""The interrupts that wait for a human."""

import datetime
import functools
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from google.genai import types

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, EventRow
from session_store.events.ids import hash_of
from session_store.events.interrupts import CONFIRMATION, INPUT, KINDS, function_calls
from session_store.operations import paging
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import SessionKey
from session_store.storage.reading import events_by_seq
from session_store.tracing import traced

_c = tables.interrupts.c
_ORDER = [_c.timestamp, _c.app_name, _c.user_id, _c.session_id, _c.id_hash]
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


@functools.cache
def _scan(dialect: str, filters: tuple[str, ...]) -> KeyScan:
    select = sa.select(*_ORDER, _c.asked_seq, _c.kind, _c.id).where(_c.answered_seq == OPEN)
    return KeyScan(select.where(*(_FILTERS[name] for name in filters)), _ORDER, dialect, few_rows="user_id" in filters)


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
        older_than: Only those that have waited this long.
        limit: The size of the page, at most 10,000.
        cursor: The `next_cursor` of the page before.

    Returns:
        A page of interrupts.

    Raises:
        InvalidInputError: An id, the kind, the limit or the cursor cannot be used.
    """
    paging.check_ids(app_name=app_name, user_id=user_id, session_id=session_id)
    if kind not in (None, *KINDS):
        raise InvalidInputError(f"kind must be one of {', '.join(KINDS)}.")
    after = paging.read_cursor(cursor, limit, float, str, str, str, str)
    asked_by = None if older_than is None else time.time() - older_than.total_seconds()
    given = {
        "app_name": app_name,
        "user_id": user_id,
        "session_id": session_id,
        "node": node,
        "kind": kind,
        "asked_by": asked_by,
    }
    filters = tuple(name for name, value in given.items() if value is not None)
    store = await store_of(service)

    def read(tx: Transaction) -> Page[Interrupt]:
        scan = _scan(tx.dialect.name, filters)
        rows = scan.page(tx, after, limit + 1, given | paging.node_parameters(node))
        places = [(SessionKey.of(row), row.asked_seq) for row in rows[:limit]]
        questions = events_by_seq(tx, places)
        items = [_interrupt(store.codec, row, questions[place]) for row, place in zip(rows, places, strict=False)]
        return Page(items, paging.next_cursor(list(map(scan.position_of, rows)), limit))

    return await store.browse(read)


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
