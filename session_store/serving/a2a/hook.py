"""Sends the task requests of a2a-sdk's handler to `DurableTasks`, if ADK's executor has a `DurableRunner`.

ADK builds the handler itself and does not hand it out, so its class is changed. Other handlers work as before.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import AsyncGenerator
from typing import Any

from session_store import adk

# By the name in a2a-sdk 0.3 or 1.x.
_OURS_BY_METHOD = {
    "on_message_send": "send",
    "on_message_send_stream": "send_and_stream",
    "on_get_task": "get",
    "on_list_tasks": "list_tasks",
    "on_cancel_task": "cancel",
    "on_resubscribe_to_task": "subscribe",
    "on_subscribe_to_task": "subscribe",
}
_STREAMS = ("send_and_stream", "subscribe")


@functools.cache
def install() -> None:
    handlers = importlib.import_module("a2a.server.request_handlers")
    for handler_class in {handlers.DefaultRequestHandler, getattr(handlers, "LegacyRequestHandler", None)} - {None}:
        _extend(handler_class)


def _extend(handler_class: Any) -> None:
    initialize = handler_class.__init__

    @functools.wraps(initialize)
    def initialize_and_note(handler: Any, *arguments: Any, **options: Any) -> None:
        # Not at the top: the runner's module may be what is being imported.
        from session_store.runs.runner import DurableRunner
        from session_store.serving.a2a.durable_tasks import DurableTasks

        initialize(handler, *arguments, **options)
        runner = adk.a2a_runner_given_to(handler.agent_executor)
        if runner is ... or isinstance(runner, DurableRunner):
            _, *given = inspect.signature(initialize).bind(handler, *arguments, **options).arguments.items()
            handler.session_store_tasks = DurableTasks(handler, handler_class, dict(given))

    handler_class.__init__ = initialize_and_note
    for name, ours in _OURS_BY_METHOD.items():
        if original := getattr(handler_class, name, None):
            setattr(handler_class, name, (_stream if ours in _STREAMS else _call)(original, ours))


async def _method(handler: Any, original: Any, ours: str) -> Any:
    tasks, sdks_way = getattr(handler, "session_store_tasks", None), functools.partial(original, handler)
    return functools.partial(getattr(tasks, ours), original) if tasks and await tasks.is_durable() else sdks_way


def _call(original: Any, ours: str) -> Any:
    @functools.wraps(original)
    async def call(handler: Any, params: Any, context: Any = None) -> Any:
        return await (await _method(handler, original, ours))(params, context)

    return call


def _stream(original: Any, ours: str) -> Any:
    @functools.wraps(original)
    async def stream(handler: Any, params: Any, context: Any = None) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing((await _method(handler, original, ours))(params, context)) as events:
            async for event in events:
                yield event

    return stream
