"""The tie between a task and the run of its latest message. It is kept in the task's metadata."""

import asyncio
import copy
import json
import operator
from typing import Any, NamedTuple

from a2a.server.tasks import TaskManager
from a2a.types import Task

from session_store.serving.a2a import sdk

_KEY = "session_store_run"
_TRIES = 3


class Tie(NamedTuple):
    app_name: str
    user_id: str
    session_id: str
    run: int
    # Tells the run from one with the same number in a later session of the same name.
    run_time: float
    # Those of all messages that the task has taken.
    request_ids: list[str]
    # How many entries the task's history and artifacts had when the run began.
    history: int
    artifacts: int
    # What the sender has asked for. ADK chooses the form of its answer by it.
    extensions: list[str]

    @classmethod
    def of(cls, task: Any) -> "Tie | None":
        text = task and sdk.metadata(task, _KEY)
        return cls(*json.loads(text)[: len(cls._fields)]) if text else None

    @property
    def ids(self) -> dict[str, Any]:
        return {"user_id": self.user_id, "session_id": self.session_id}

    @property
    def order(self) -> tuple[int, int]:
        return len(self.request_ids), self.run

    def beginning_of(self, task: Any) -> Any:
        """The task as it was when the run began."""
        began = Task(
            id=task.id,
            context_id=task.context_id,
            status=sdk.status(sdk.WORKING),
            history=(task.history or [])[: self.history],
            artifacts=(task.artifacts or [])[: self.artifacts] or None,
            metadata=task.metadata,
        )
        began = copy.deepcopy(began)
        sdk.set_metadata(began, _KEY, json.dumps(self))
        return began


def awaits_its_run(task: Any) -> bool:
    return Tie.of(task) is not None and task.status.state in sdk.UNDER_WAY


def manager(store: Any, task_id: str, call_context: Any) -> Any:
    """It reads and writes plain stores and versioned ones, and adds events to a task."""
    return TaskManager(task_store=store, context=call_context, task_id=task_id, context_id=None, initial_message=None)


async def load(store: Any, task_id: str, call_context: Any) -> Any:
    return copy.deepcopy(await manager(store, task_id, call_context).get_task())


async def save(store: Any, task: Any, call_context: Any, *, after_its_run: bool = False) -> bool:
    """Several replicas may write one task. False if it has a later run by now, or has this run's end already.

    A change that is made `after_its_run` needs that end instead.
    """
    for tries_left in reversed(range(_TRIES)):
        try:
            writer = manager(store, task.id, call_context)
            stored = await writer.get_task()
            theirs, ours = Tie.of(stored), Tie.of(task)
            if theirs and (ours is None or theirs.order > ours.order):
                return False
            if theirs and ours and theirs.order == ours.order and awaits_its_run(stored) == after_its_run:
                if not after_its_run and _is_torn(stored, task):
                    await writer.save_task_event(copy.deepcopy(task))
                return False
            await writer.save_task_event(copy.deepcopy(task))
            break
        except Exception:  # Each kind of store has its own error for two writes at once.
            if not tries_left:
                raise
            await asyncio.sleep(0.05)
    return True


def _is_torn(stored: Any, ended: Any) -> bool:
    """The SDK's SQL store updates only the columns that differ from what it has just read.

    So one replica's end can be joined to another's older progress. That other one comes to the end too, and mends it.
    """

    def sizes(task: Any) -> tuple[int, int]:
        return len(task.history or ()), sum(len(artifact.parts) for artifact in task.artifacts or ())

    return stored.status.state == ended.status.state and any(map(operator.lt, sizes(stored), sizes(ended)))
