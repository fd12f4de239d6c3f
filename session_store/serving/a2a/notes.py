"""A run's note of its task, by which the replica that recovers the run finds the task."""

import json
from typing import Any, cast

from a2a.auth.user import User
from a2a.server.context import ServerCallContext

from session_store.database.transaction import Transaction
from session_store.runs.runner import DurableRunner
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows
from session_store.storage.runs.journal_rows import TASK, JournalPage
from session_store.storage.runs.run_rows import RunInfo
from session_store.storage.sessions.writing import lock_head
from session_store.storage.store import Store


class _Sender(User):  # type: ignore[misc]
    """A task store of a2a-sdk 1.x shows a task only to its owner."""

    def __init__(self, name: str, is_authenticated: bool) -> None:
        self._name, self._is_authenticated = name, is_authenticated

    @property
    def user_name(self) -> str:
        return self._name

    @property
    def is_authenticated(self) -> bool:
        return self._is_authenticated


def sender_of(call_context: Any) -> list[Any]:
    user = (call_context or ServerCallContext()).user
    return [user.user_name, user.is_authenticated, getattr(call_context, "tenant", "")]


async def write(runner: DurableRunner, run: RunInfo, task_id: str, call_context: Any) -> None:
    store = unprepared_store_of(cast(ColumnSessionService, runner.session_service))
    key = SessionKey(run.app_name, run.user_id, run.session_id)
    page = JournalPage.of(json.dumps([task_id, *sender_of(call_context)]))

    def add(tx: Transaction) -> None:
        if lock_head(tx, key):
            journal_rows.write(tx, store.codec, key, TASK, run.number, page)

    await store.database.write(add)


async def read(store: Store, key: SessionKey, run: int) -> tuple[str, Any] | None:
    """The task's id, and a call context in which its store shows it."""
    pieces = await store.database.read(lambda tx: journal_rows.read(tx, store.codec, key, TASK, run))
    if not pieces:
        return None
    task_id, name, is_authenticated, tenant = json.loads("".join(pieces))
    return task_id, ServerCallContext(user=_Sender(name, is_authenticated), tenant=tenant)
