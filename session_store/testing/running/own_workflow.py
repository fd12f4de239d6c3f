"""Compares a user's own agent, restarted at every interrupt, with the same agent left running."""

import concurrent.futures
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import BaseNode
from google.genai import types

from session_store.runs.runner import DurableRunner
from session_store.service import ColumnSessionService
from session_store.testing.processes.launcher import ProcessResult, ensure_sendable, run_in_new_processes
from session_store.testing.processes.worker import load_module
from session_store.testing.restarts.legs import (
    Action,
    EventAppended,
    FinalState,
    Message,
    Reply,
    ReplyValue,
    RunSetup,
    TurnStarted,
    open_interrupts,
    run_leg,
)
from session_store.testing.restarts.scenario import with_cause
from session_store.testing.running.run_check import clean_up
from session_store.testing.support.comparing import differences, join_problems, short_repr
from session_store.testing.support.events import PlainEvent
from session_store.testing.support.probe import Probe, SessionIds, new_app_name
from session_store.testing.support.services import KitUsageError, OpenService, run_on_own_loop, without_passwords
from session_store.testing.support.turns import comparable, last_result, steps_by_branch, steps_of

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True


@dataclasses.dataclass(frozen=True)
class Run:
    """What the agent did in the run with restarts.

    Attributes:
        output: The last node output, or the last text of an agent.
        steps: In order, `node PATH` for each node or agent that emitted an event, and `tool NAME` for each tool call.
        state: The session's state at the end.
    """

    output: Any
    steps: list[str]
    state: dict[str, Any]


def assert_survives_restarts(
    agent: BaseNode | App | Callable[[], BaseNode | App],
    open_service: OpenService,
    *,
    message: str | types.Content,
    replies: Sequence[str | types.Content | ReplyValue] = (),
    state: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
    durable: bool = False,
    runner_options: Mapping[str, Any] | None = None,
) -> Run:
    """Raises AssertionError unless restarting before every reply changes nothing.

    The agent runs twice: in one process on ADK's in-memory service, and on `open_service` with a new
    process for `message` and for each reply. Its tools and models really run, so give it stubs.

    Args:
        agent: A root agent or App that a module holds in a global, or a module-level function that builds one.
        open_service: Opens a new service on the same storage, such as `functools.partial(MyService, url)`.
        message: The user's first message.
        replies: One item for each further turn. A dict replies to the first open interrupt, and so does a
            module-level function from the interrupt's `FunctionCall` to a dict. A str or a `Content` is sent
            as the user's next message.
        state: The session's initial state.
        ignore: Dict keys, at any depth, whose values differ from run to run, such as a time of day.
        durable: Use a `DurableRunner`. The service must be a `ColumnSessionService`, and the run without restarts
            uses one in memory.
        runner_options: Further arguments for the runner. They must be picklable.

    Returns:
        The output, steps and final state of the run with restarts.

    Raises:
        AssertionError: The run with restarts fails, or differs in its nodes, tool calls, outputs or final state.
        KitUsageError: An argument is of the wrong kind or cannot be sent to a new process, or the agent fails or
            still waits for a reply even without restarts.
    """
    probe = Probe(open_service, new_app_name())
    key: SessionIds = {"app_name": probe.app, "user_id": probe.user, "session_id": "session"}
    make_runner = functools.partial(_durable_runner if durable else Runner, **(runner_options or {}))
    setup = RunSetup(open_service, builder_of(agent), key, dict(state or {}), make_runner)
    actions: list[Action] = [message, *actions_for(replies)]
    ensure_sendable((setup, actions))
    baseline = _run_without_restarts(setup, actions, _store_in_memory if durable else InMemorySessionService)

    probe.created.append(key)
    restarted = _Transcript()
    # A thread has no running event loop, so this works from an async test too.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            problem = _run_with_restarts(setup, actions, restarted)
            problem = problem or join_problems(list(_compare(baseline, restarted, ignore)))
            if problem:
                explained = _explained(problem, probe, key, restarted.events)
                problem = thread.submit(run_on_own_loop, explained).result()
        finally:
            if cleanup_error := thread.submit(run_on_own_loop, clean_up(probe)).result():
                warnings.warn(cleanup_error, stacklevel=2)
    if problem:
        raise AssertionError(without_passwords(f"With restarts, {problem}", open_service))
    steps = [step.label for turn in restarted.turns for step in steps_of(turn)]
    return Run(last_result(restarted.events), steps, restarted.state)


def builder_of(agent: Any) -> Callable[[], Any]:
    if not isinstance(agent, BaseNode | App):
        if not callable(agent):
            raise KitUsageError(f"agent must be a root agent, an App or a function, not {short_repr(agent)}")
        builder: Callable[[], Any] = agent
        return builder
    # Agents hold closures and clients, so a new process imports the agent rather than unpickling it.
    holders = [
        _ModuleGlobal(namespace["__name__"], namespace["__file__"], name)
        for module in list(sys.modules.values())
        for namespace in [getattr(module, "__dict__", {})]
        for name, value in list(namespace.items())
        if value is agent and namespace.get("__file__")
    ]
    if not holders:
        raise KitUsageError(
            "a new process cannot find this agent: keep it in a module's global, "
            "or pass a module-level function that builds it"
        )
    # sys.modules lists a module after those that it imports, so the first holder is the one that defines the agent.
    # The main script is the exception, and is used only if no other module holds the agent.
    return min(holders, key=lambda holder: holder.module == "__main__").load


@dataclasses.dataclass(frozen=True)
class _ModuleGlobal:
    module: str
    file: str
    name: str

    def load(self) -> Any:
        return getattr(load_module(self.module, self.file), self.name)


def actions_for(replies: Sequence[Any]) -> Iterator[Message]:
    if isinstance(replies, str | Mapping):
        raise KitUsageError("replies must be a list, with one item for each further turn")
    for reply in replies:
        if isinstance(reply, str | types.Content):
            yield reply
        elif isinstance(reply, dict) or callable(reply):
            yield Reply(reply)
        else:
            raise KitUsageError(f'cannot send the reply {short_repr(reply)}: write it as {{"result": ...}}')


class _Transcript:
    """The events of each turn of a run, and its final state."""

    def __init__(self) -> None:
        self.turns: list[list[PlainEvent]] = []
        self.state: dict[str, Any] = {}

    @property
    def events(self) -> list[PlainEvent]:
        return [event for turn in self.turns for event in turn]

    def add(self, result: ProcessResult) -> None:
        for note in result.notes:
            if isinstance(note, TurnStarted):
                self.turns.append([])
            elif isinstance(note, EventAppended):
                self.turns[-1].append(note.event)
            elif isinstance(note, FinalState):
                self.state = note.state


def _store_in_memory() -> ColumnSessionService:
    return ColumnSessionService("sqlite://", encryption_keys=[])


def _durable_runner(*, session_service: Any, **options: Any) -> Runner:
    if not isinstance(session_service, ColumnSessionService):
        raise KitUsageError(
            f"durable=True needs a ColumnSessionService, and this is a {type(session_service).__name__}"
        )
    return DurableRunner(session_service=session_service, **options)


def _run_without_restarts(setup: RunSetup, actions: list[Action], open_service: OpenService) -> _Transcript:
    in_memory = dataclasses.replace(setup, open_service=open_service)
    [result] = run_in_new_processes(functools.partial(run_leg, in_memory, actions, []))
    baseline = _Transcript()
    baseline.add(result)
    if result.error:
        turn = f" in turn {len(baseline.turns)}" if baseline.turns else ""
        raise KitUsageError(f"the run fails{turn} even without restarts: {result.error}")
    if waiting := open_interrupts(baseline.events):
        raise KitUsageError(f"the run still waits for {waiting[0].name} {short_repr(waiting[0].args)}: add a reply")
    return baseline


def _run_with_restarts(setup: RunSetup, actions: list[Action], restarted: _Transcript) -> str | None:
    for number, action in enumerate(actions, start=1):
        [result] = run_in_new_processes(functools.partial(run_leg, setup, [action], restarted.events))
        restarted.add(result)
        if result.error:
            return f"turn {number} failed with {result.error}"
    return None


async def _explained(problem: str, probe: Probe, key: SessionIds, history: list[PlainEvent]) -> str:
    try:
        return await with_cause(problem, probe, key, history)
    finally:
        await probe.close()


def _compare(baseline: _Transcript, restarted: _Transcript, ignore: Collection[str]) -> Iterator[str]:
    def compare(what: str, expected: Any, actual: Any) -> Iterator[str]:
        return differences(comparable(expected, ignore), comparable(actual, ignore), what)

    for number, (baseline_turn, restarted_turn) in enumerate(
        zip(baseline.turns, restarted.turns, strict=True), start=1
    ):
        for expected_steps, actual_steps in steps_by_branch(baseline_turn, restarted_turn):
            expected, actual = ([step.label for step in steps] for steps in (expected_steps, actual_steps))
            if expected != actual:
                yield f"turn {number} ran {actual or 'nothing'}, not {expected or 'nothing'}"
                continue
            for before, after in zip(expected_steps, actual_steps, strict=True):
                yield from compare(f"in turn {number}, {before.label}: {before.data_name}", before.data, after.data)
    yield from compare("the final output", last_result(baseline.events), last_result(restarted.events))
    yield from compare("state", baseline.state, restarted.state)
