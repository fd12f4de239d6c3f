"""Steps into ADK's A2A executor. That needs the optional a2a-sdk, so nothing here imports it before the user has."""

import asyncio
import contextlib
import copy
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from google.adk.agents.base_agent import BaseAgent
from google.adk.runners import InMemoryRunner, Runner
from google.genai.types import UserContent

from session_store.adk.probes import expect, probe, run_apart

_EXECUTOR_MODULE = "google.adk.a2a.executor.a2a_agent_executor"
T = TypeVar("T")
RunAsync = Callable[..., AsyncGenerator[Any, None]]


def on_a2a_import(call: Callable[[], object]) -> None:
    """Calls it as soon as ADK's executor has been imported."""
    if _EXECUTOR_MODULE in sys.modules:
        call()
    else:
        sys.meta_path.insert(0, _AfterImport(call))


class _AfterImport:
    def __init__(self, call: Callable[[], object]) -> None:
        self._call, self._is_looking = call, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != _EXECUTOR_MODULE or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None:
            return None
        spec.loader = copy.copy(spec.loader)  # It may serve other modules too.
        execute = spec.loader.exec_module

        def execute_and_call(module: types.ModuleType) -> None:
            execute(module)
            self._call()

        spec.loader.exec_module = execute_and_call
        return spec  # type: ignore[no-any-return]


def a2a_runner_given_to(executor: object) -> object:
    """The runner, if the executor is ADK's and has one by now. `...` if it has yet to make it."""
    if not isinstance(executor, sys.modules[_EXECUTOR_MODULE].A2aAgentExecutor):
        return None
    runner = getattr(executor, "_runner", None)
    return runner if isinstance(runner, Runner) else ...


async def a2a_runner_of(executor: Any, runner_class: type[T]) -> T | None:
    """None for a runner of another class."""
    runner = await executor._resolve_runner() if hasattr(executor, "_resolve_runner") else None
    if runner is None or isinstance(runner, runner_class):
        _require_as_expected()
    return runner if isinstance(runner, runner_class) else None


def a2a_executor_with(executor: Any, runner: Runner, run_async: RunAsync, ids: dict[str, str] | None = None) -> Any:
    """A copy of the executor, for one message, that calls `run_async` in the place of the runner's.

    With the `ids` of a user and a session it takes no request: it skips the converter and `before_agent`.
    """
    stand_in: Any = copy.copy(runner)

    def only_once(**arguments: Any) -> AsyncGenerator[Any, None]:
        stand_in.run_async = runner.run_async  # Interceptors get this runner too.
        return run_async(**arguments)

    stand_in.run_async = only_once
    executor = copy.copy(executor)
    executor._runner, executor._executor_impl = stand_in, None
    if hasattr(executor, "_active_tasks"):  # Two copies at work on one task must not share its abort signal.
        executor._active_tasks = type(executor._active_tasks)()
    if ids:
        converters = importlib.import_module("google.adk.a2a.converters.request_converter")
        request = converters.AgentRunRequest(**ids, new_message=UserContent("..."), run_config={})
        interceptors = [copy.copy(each) for each in executor._config.execute_interceptors or ()]
        for each in interceptors:
            each.before_agent = None
        changes = {"request_converter": lambda *_: request, "execute_interceptors": interceptors}
        executor._config = executor._config.model_copy(update=changes)
    return executor


@probe("how its A2A executor calls a runner")
def _require_as_expected() -> None:
    executor_class, seen = sys.modules[_EXECUTOR_MODULE].A2aAgentExecutor, []

    class Reached(BaseException):
        """Our own errors must pass through the executor, which turns any `Exception` into a failed task."""

    async def run_async(*, user_id: str, session_id: str, **others: Any) -> AsyncGenerator[Any, None]:
        seen.append((user_id, session_id))
        raise Reached
        yield

    async def execute(force_new_version: bool) -> None:
        runner = InMemoryRunner(BaseAgent(name="probe"))
        executor = executor_class(runner=lambda: runner, force_new_version=force_new_version)
        expect(await executor._resolve_runner() is runner is executor._runner, "it keeps its runner elsewhere")
        task, queue = (
            types.SimpleNamespace(status=None),
            types.SimpleNamespace(enqueue_event=lambda _: asyncio.sleep(0)),
        )
        context = types.SimpleNamespace(
            message=True, task_id="t", context_id="c", current_task=task, requested_extensions=()
        )
        ids = {"user_id": "u", "session_id": "s"}
        with contextlib.suppress(Reached):
            await a2a_executor_with(executor, runner, run_async, ids).execute(context, queue)
            expect(False, "it does not get to the runner that it is given")

    for force_new_version in (False, True):
        run_apart(execute(force_new_version))
    expect(seen == [("u", "s")] * 2, "it does not use its request converter")
