"""The A2A requests about tasks, for an executor with a `DurableRunner`.

The SDK's handler knows only the tasks that its own process is working on. So a request that has to do with such
work gets a new handler, which only does the SDK's checks and shapes the response.
"""

import asyncio
import contextlib
import copy
import json
import logging
import types
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

from a2a.server.agent_execution import SimpleRequestContextBuilder
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Task

from session_store import adk
from session_store.database.tasks.cancelling import mark_as_seen
from session_store.runs.runner import DurableRunner
from session_store.runs.scheduler import AFTER_TAKEOVER
from session_store.service import unprepared_store_of
from session_store.serving.a2a import notes, sdk, ties
from session_store.serving.a2a.ties import Tie
from session_store.serving.a2a.turns import TaskTurn, errors_for_the_client, has_ended
from session_store.storage.owners import SessionKey
from session_store.storage.store import Store

logger = logging.getLogger("session_store")
# Stored tasks are found by the ids that are made from it, so it never changes.
_NAMESPACE = uuid.UUID("6f0b8f0c-3c1e-4f55-8a49-1b2e9d7c5a13")
# Options of the handler that would share what it does with other handlers.
_SHARED = ("queue_manager", "event_stream", "push_sender")
_ALL: "weakref.WeakSet[DurableTasks]" = weakref.WeakSet()


class DurableTasks:
    """Each request's method gets the SDK's own, as a function of a handler."""

    def __init__(self, handler: Any, handler_class: Any, options: dict[str, Any]) -> None:
        self._users_handler, self._handler_class = handler, handler_class
        self._options, self._store = options, options["task_store"]
        self._runner: Any = ...
        self._working: set[asyncio.Task[Any]] = set()
        _ALL.add(self)
        # So that it recovers from the start. ADK's server makes its runners on demand, and recovers by itself.
        if adk.a2a_runner_given_to(options["agent_executor"]) is not ...:
            with contextlib.suppress(RuntimeError):  # No loop is running yet.
                self._in_the_background(asyncio.get_running_loop().create_task(self.is_durable()))

    async def is_durable(self) -> bool:
        if self._runner is ...:
            self._runner = await adk.a2a_runner_of(self._options["agent_executor"], DurableRunner)
            if self._runner:
                self._runner.keep_recovering()
        return self._runner is not None

    # Requests

    async def send(self, sdks_way: Any, params: Any, call_context: Any) -> Any:
        return await sdks_way(await self._handler_for_message(params.message, call_context), params, call_context)

    async def send_and_stream(self, sdks_way: Any, params: Any, call_context: Any) -> AsyncGenerator[Any, None]:
        handler = await self._handler_for_message(params.message, call_context)
        async with contextlib.aclosing(sdks_way(handler, params, call_context)) as events:
            async for event in events:
                yield event

    async def get(self, sdks_way: Any, params: Any, call_context: Any) -> Any:
        await self._current(params.id, call_context)
        return await sdks_way(self._users_handler, params, call_context)

    async def list_tasks(self, sdks_way: Any, params: Any, call_context: Any) -> Any:
        page = await sdks_way(self._users_handler, params, call_context)
        stale = [task.id for task in page.tasks if await self._is_behind_its_run(task)]
        for task_id in stale:
            await self._current(task_id, call_context)
        return await sdks_way(self._users_handler, params, call_context) if stale else page

    async def cancel(self, sdks_way: Any, params: Any, call_context: Any) -> Any:
        task = await self._own(params.id, call_context)
        canceled = await sdks_way(await self._handler(task, call_context), params, call_context)
        if not ties.awaits_its_run(task):
            if await ties.save(self._store, canceled, call_context, after_its_run=True):
                return canceled
            return await self.cancel(sdks_way, params, call_context)  # It has taken a message meanwhile.
        tie = Tie.of(task)
        assert tie
        with errors_for_the_client():
            await self._runner.cancel(**tie.ids, run=tie.run)
        task = await self._at_its_runs_end(task, call_context)
        # If the run has ended first, the task may still be waiting for input.
        return task if task.status.state == sdk.CANCELED else await self.cancel(sdks_way, params, call_context)

    async def subscribe(self, sdks_way: Any, params: Any, call_context: Any) -> AsyncGenerator[Any, None]:
        task = await self._own(params.id, call_context)
        handler = await self._handler(task, call_context)
        async with contextlib.AsyncExitStack() as stack:
            if can_be_closed := hasattr(handler, "aclose"):  # Earlier handlers would wait for ever, or refuse.
                stack.push_async_callback(handler.aclose)
            if can_be_closed or task is None or task.status.state in sdk.TERMINAL:
                await anext(
                    await stack.enter_async_context(contextlib.aclosing(sdks_way(handler, params, call_context)))
                )
        events: asyncio.Queue[Any] = asyncio.Queue()
        following = asyncio.ensure_future(self._turn(call_context, events.put_nowait).rejoin(task))
        try:
            async for event in _until_done(following, events):
                yield event
        finally:
            following.cancel()

    # A message

    async def _handler_for_message(self, message: Any, call_context: Any) -> Any:
        """A message's ids are made from the message, so that a repeat of it gets the same on any replica."""
        said = [self._runner.app_name, notes.sender_of(call_context), message.message_id or str(uuid.uuid4())]
        request_id = _id_from(*said, sdk.parts_as_text(message))
        task_id = message.task_id or _id_from(request_id, message.context_id or _id_from(request_id))
        stored = await self._own(task_id, call_context)
        tie = Tie.of(stored)
        if tie and request_id in tie.request_ids:
            message.task_id = ""  # The SDK refuses a message to a task that has ended.
        elif ties.awaits_its_run(stored):
            stored = await self._at_its_runs_end(stored, call_context)
        elif stored and not message.task_id:
            stored = None  # It was turned down before it got a run.
        if not (message.context_id or (message.task_id and stored is None)):
            message.context_id = stored.context_id if stored else _id_from(request_id)
        if sdk.IS_0_3:
            message.task_id = message.task_id or None
        known = stored if message.task_id else None
        builder = self._options.get("request_context_builder") or SimpleRequestContextBuilder()

        async def build(**arguments: Any) -> Any:
            return await builder.build(**arguments | {"task_id": task_id})

        async def execute(context: Any, queue: Any) -> None:
            events: asyncio.Queue[Any] = asyncio.Queue()
            taking = asyncio.ensure_future(
                self._turn(call_context, events.put_nowait).take(context, request_id, stored)
            )
            self._in_the_background(taking)
            async for event in _until_done(taking, events):
                for each in sdk.as_updates(event) if known and isinstance(event, Task) else [event]:
                    await queue.enqueue_event(each)
            if self._keeps_tasks_active:
                raise asyncio.CancelledError  # Or else this handler would wait for the task's next message for ever.

        return await self._handler(
            known,
            call_context,
            agent_executor=types.SimpleNamespace(execute=execute),
            request_context_builder=types.SimpleNamespace(build=build),
        )

    @property
    def _keeps_tasks_active(self) -> bool:
        return bool(self._handler_class.__name__ != "LegacyRequestHandler" and not sdk.IS_0_3)

    async def _handler(self, task: Any, call_context: Any, **own: Any) -> Any:
        """It sees only a copy of this task, and its changes are lost."""

        async def cancel(context: Any, queue: Any) -> None:
            await queue.enqueue_event(sdk.last_update(task, sdk.CANCELED))

        scratch = InMemoryTaskStore()
        if task:
            await scratch.save(copy.deepcopy(task), call_context)
        given = {name: value for name, value in self._options.items() if name not in _SHARED}
        own = {"task_store": scratch, "agent_executor": types.SimpleNamespace(cancel=cancel)} | own
        return self._handler_class(**given | own)

    def _turn(self, call_context: Any, tell: Callable[[Any], None] = lambda event: None) -> TaskTurn:
        return TaskTurn(self._runner, self._options, call_context, tell)

    def _in_the_background(self, task: "asyncio.Task[Any]") -> None:
        self._working.add(task)
        task.add_done_callback(self._working.discard)
        task.add_done_callback(mark_as_seen)

    # Keeping a task up with its run

    async def _own(self, task_id: str, call_context: Any) -> Any:
        """The apps of ADK's server share one store of tasks."""
        task = await self._current(task_id, call_context)
        return None if (tie := Tie.of(task)) and tie.app_name != self._runner.app_name else task

    async def _current(self, task_id: str, call_context: Any) -> Any:
        """The process that was to store the end of the task's run may have died."""
        task = await ties.load(self._store, task_id, call_context)
        return await self._at_its_runs_end(task, call_context) if await self._is_behind_its_run(task) else task

    async def _is_behind_its_run(self, task: Any) -> bool:
        tie = Tie.of(task)
        if tie is None or tie.app_name != self._runner.app_name or not ties.awaits_its_run(task):
            return False
        return await has_ended(self._runner, tie)

    async def _at_its_runs_end(self, task: Any, call_context: Any) -> Any:
        await self._turn(call_context).rejoin(task)
        # The run's own replica may have just written its last progress over that end.
        return await self._current(task.id, call_context)

    def may_use(self, store: Store) -> bool:
        return self._runner is ... or bool(self._runner and unprepared_store_of(self._runner.session_service) is store)

    async def catch_up(self, task_id: str, call_context: Any) -> None:
        if await ties.load(self._store, task_id, call_context) and await self.is_durable():
            await self._current(task_id, call_context)


async def _after_a_takeover(store: Store, key: SessionKey, run: int) -> None:
    for tasks in [each for each in list(_ALL) if each.may_use(store)]:
        try:
            if note := await notes.read(store, key, run):
                await tasks.catch_up(*note)
        except Exception:  # It must not keep another handler of this process from the task.
            logger.exception("The A2A task of run %d of the %s may get its end only when a client asks.", run, key)


AFTER_TAKEOVER.append(_after_a_takeover)


async def _until_done(work: "asyncio.Task[None]", events: "asyncio.Queue[Any]") -> AsyncGenerator[Any, None]:
    """Then raises what the work raised."""
    work.add_done_callback(lambda _: events.put_nowait(None))
    while (event := await events.get()) is not None:
        yield event
    work.result()


def _id_from(*values: Any) -> str:
    return str(uuid.uuid5(_NAMESPACE, json.dumps(values)))
