"""The interrupts that wait for a human."""

import datetime
import functools
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from google.genai import types

from session_store import pauses, tables
from session_store.codec import EventRow
from session_store.errors import InvalidInputError
from session_store.operations import paging
from session_store.operations.paging import DEFAULT_PAGE_SIZE, Page
from session_store.service import ColumnSessionService, store_of
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import ForUniqueKeys, KeyScan
from session_store.storage.reading import EVENT_COLUMNS
from session_store.storage.records import hash_of
from session_store.storage.transaction import Row, Transaction
from session_store.tracing import traced

_c = tables.interrupts.c
_ORDER = [_c.timestamp, _c.app_name, _c.user_id, _c.session_id, _c.id_hash]
_EVENT_KEY = list(tables.events.primary_key)
_QUESTIONS = ForUniqueKeys(sa.select(*_EVENT_KEY, *EVENT_COLUMNS), *_EVENT_KEY)


@dataclass(frozen=True)
class Interrupt:
    app_name: str
    user_id: str
    session_id: str
    id: str
    # "input", "confirmation", "auth" or "tool".
    kind: str
    # The function call's name.
    name: str | None
    invocation_id: str
    node_path: str | None
    timestamp: float
    message: str | None
    payload: Any
    response_schema: Any

    def reply(self, response: Any) -> types.Content:
        """The `new_message` that answers it. A confirmation takes True or False."""
        if not isinstance(response, dict):
            response = {
                "confirmed" if self.kind == pauses.CONFIRMATION or self._confirms_a_node else "result": response
            }
        answer = types.FunctionResponse(id=self.id, name=self.name, response=response)
        return types.Content(role="user", parts=[types.Part(function_response=answer)])

    @property
    def _confirms_a_node(self) -> bool:
        return self.id.startswith("wf_tool_confirmation:")


@functools.cache
def _scan(dialect: str, filters: tuple[str, ...]) -> KeyScan:
    def condition(name: str) -> Any:
        if name == "node":
            return paging.at_node(_c.node_path)
        return _c.timestamp <= sa.bindparam(name) if name == "asked_by" else _c[name] == sa.bindparam(name)

    select = sa.select(*_ORDER, _c.asked_seq, _c.kind, _c.id).where(_c.answered_seq == OPEN, *map(condition, filters))
    return KeyScan(select, _ORDER, dialect)


@traced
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
    """Open interrupts, oldest first. `node` is a whole node path, or the name of a node on it."""
    paging.check_ids(app_name=app_name, user_id=user_id, session_id=session_id)
    if kind not in (None, *pauses.KINDS):
        raise InvalidInputError(f"kind must be one of {', '.join(pauses.KINDS)}.")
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

    def read(tx: Transaction) -> Page[Interrupt]:
        rows = _scan(tx.dialect.name, filters).page(tx, after, limit + 1, given | paging.node_parameters(node))
        asked = _QUESTIONS.rows(tx, [(*row[1:4], row[5]) for row in rows[:limit]])
        questions = {tuple(event[:4]): EventRow._make(event[4:]) for event in asked}
        items = [_interrupt(row, questions[*row[1:4], row[5]]) for row in rows[:limit]]
        return Page(items, paging.next_cursor([row[:5] for row in rows], limit))

    return await (await store_of(service)).read_our_side(read)


def _interrupt(row: Row, question: EventRow) -> Interrupt:
    timestamp, app_name, user_id, session_id, id_hash, _, kind, id = row
    call = next((call for call in pauses.parts_of(question, "function_call") if hash_of(call["id"]) == id_hash), {})
    arguments = call.get("args") or {}
    message, payload = arguments.get("message"), arguments
    if kind == pauses.INPUT:
        payload = arguments.get("payload")
    elif kind == pauses.CONFIRMATION and isinstance(confirmation := arguments.get("toolConfirmation"), dict):
        message = confirmation.get("hint")
    return Interrupt(
        app_name=app_name,
        user_id=user_id,
        session_id=session_id,
        id=call.get("id") or id,
        kind=kind,
        name=call.get("name"),
        invocation_id=question.invocation_id,
        node_path=question.node_path,
        timestamp=timestamp,
        message=message if isinstance(message, str) else None,
        payload=payload,
        response_schema=arguments.get("response_schema") if kind == pauses.INPUT else None,
    )
