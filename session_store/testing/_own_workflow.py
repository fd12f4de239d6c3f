"""Compares a team's own agent, restarted at every pause, with the same agent left running."""

import collections
import concurrent.futures
import dataclasses
import functools
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from google.adk.apps import App
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import BaseNode
from google.genai import types

from session_store.testing._checks import USER, Probe, SessionKey, new_app_name
from session_store.testing._legs import Action, Answer, Response, Stage, last_result, open_pauses, parts_of, play
from session_store.testing._losses import PlainEvent
from session_store.testing._processes import Outcome, ensure_portable, run_in_new_processes
from session_store.testing._restart import with_losses
from session_store.testing._running import clean_up, run_on_own_loop
from session_store.testing._services import KitUsageError, OpenService, without_passwords
from session_store.testing._values import differences, shown, summary
from session_store.testing._worker import load_module

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclasses.dataclass(frozen=True)
class Run:
    """What the restarted run did."""

    output: Any
    """The last node output, or the last text of an agent."""
    steps: list[str]
    """`node PATH` for each node or agent that emitted something, and `tool NAME` for each call, in order."""
    state: dict[str, Any]


def assert_survives_restarts(
    agent: BaseNode | App | Callable[[], BaseNode | App],
    open_service: OpenService,
    *,
    message: str | types.Content,
    replies: Sequence[str | types.Content | Response] = (),
    state: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
) -> Run:
    """Raises AssertionError unless restarting before every reply changes nothing.

    The agent runs twice: in one process on ADK's in-memory service, and on `open_service` with a new
    process for `message` and for each reply. Its tools and models really run, so give it stubs.

    Args:
      agent: A root agent or App that a module holds in a global, or a module-level function that builds one.
      open_service: Opens a new service on the same storage, such as `functools.partial(MyService, url)`.
      message: The user's first message.
      replies: A dict answers the first open pause, and so does a module-level function from the pausing
        `FunctionCall` to a dict. A str or a `Content` is sent as the user's next message.
      state: The session's initial state.
      ignore: Dict keys, at any depth, whose values differ from run to run, such as a time of day.
    """
    probe = Probe(open_service, new_app_name())
    key: SessionKey = {"app_name": probe.app, "user_id": USER, "session_id": "session"}
    stage = Stage(open_service, _builder(agent), key, dict(state or {}))
    actions = [message, *_actions(replies)]
    ensure_portable((stage, actions))
    steady = _uninterrupted(stage, actions)

    probe.created.append(key)
    restarted = _Record()
    # A thread has no running event loop, so this works from an async test too.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            problem = _restart_at_every_pause(stage, actions, restarted)
            problem = problem or summary(list(_compare(steady, restarted, ignore)))
            if problem:
                explained = _explained(problem, probe, key, restarted.events)
                problem = thread.submit(run_on_own_loop, explained).result()
        finally:
            if cleanup_error := thread.submit(run_on_own_loop, clean_up(probe)).result():
                warnings.warn(cleanup_error, stacklevel=2)
    if problem:
        raise AssertionError(without_passwords(f"With restarts, {problem}", open_service))
    steps = [step.label for turn in restarted.turns for step in _steps(turn)]
    return Run(last_result(restarted.events), steps, restarted.state)


def _builder(agent: Any) -> Callable[[], Any]:
    if not isinstance(agent, BaseNode | App):
        if not callable(agent):
            raise KitUsageError(f"agent must be a root agent, an App or a function, not {shown(agent)}")
        builder: Callable[[], Any] = agent
        return builder
    # Agents hold closures and clients, so a new process imports the agent rather than unpickling it.
    holders = [
        (namespace["__name__"], namespace["__file__"], name)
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
    # A module enters its final place in sys.modules after those it imports, so the first is the one to load.
    return functools.partial(_global, *min(holders, key=lambda holder: holder[0] == "__main__"))


def _global(module: str, file: str, name: str) -> Any:
    return getattr(load_module(module, file), name)


def _actions(replies: Sequence[Any]) -> Iterator[Action]:
    if isinstance(replies, str | Mapping):
        raise KitUsageError("replies must be a list, with one item for each pause")
    for reply in replies:
        if isinstance(reply, str | types.Content):
            yield reply
        elif isinstance(reply, dict) or callable(reply):
            yield Answer(reply)
        else:
            raise KitUsageError(f'cannot send the reply {shown(reply)}: write it as {{"result": ...}}')


class _Record:
    def __init__(self) -> None:
        self.turns: list[list[PlainEvent]] = []
        self.state: dict[str, Any] = {}

    @property
    def events(self) -> list[PlainEvent]:
        return [event for turn in self.turns for event in turn]

    def add(self, outcome: Outcome) -> None:
        for kind, value in outcome.journal:
            if kind == "turn":
                self.turns.append([])
            elif kind == "event":
                self.turns[-1].append(value)
            elif kind == "state":
                self.state = value or {}


def _uninterrupted(stage: Stage, actions: list[Action]) -> _Record:
    in_memory = dataclasses.replace(stage, open_service=InMemorySessionService)
    [outcome] = run_in_new_processes(functools.partial(play, in_memory, actions, []))
    steady = _Record()
    steady.add(outcome)
    if outcome.error:
        turn = f" in turn {len(steady.turns)}" if steady.turns else ""
        raise KitUsageError(f"the run fails{turn} even without restarts: {outcome.error}")
    if waiting := open_pauses(steady.events):
        raise KitUsageError(f"the run still waits for {waiting[0].name} {shown(waiting[0].args)}: add a reply")
    return steady


def _restart_at_every_pause(stage: Stage, actions: list[Action], restarted: _Record) -> str | None:
    for number, action in enumerate(actions, start=1):
        [outcome] = run_in_new_processes(functools.partial(play, stage, [action], restarted.events))
        restarted.add(outcome)
        if outcome.error:
            return f"turn {number} failed with {outcome.error}"
    return None


async def _explained(problem: str, probe: Probe, key: SessionKey, history: list[PlainEvent]) -> str:
    try:
        return await with_losses(problem, probe, key, history)
    finally:
        await probe.close()


@dataclasses.dataclass(frozen=True)
class _Step:
    branch: str
    label: str
    data: Any


def _steps(turn: list[PlainEvent]) -> list[_Step]:
    steps: list[_Step] = []
    last_node: dict[str, _Step] = {}
    for event in turn:
        if event["author"] == "user" or event["actions"]["agent_state"] or event["actions"]["end_of_agent"]:
            continue
        branch = _UUID.sub("<id>", event["branch"] or "")
        label = "node " + _UUID.sub("<id>", event["node_info"]["path"] or event["author"])
        if branch not in last_node or last_node[branch].label != label:
            last_node[branch] = _Step(branch, label, [])
            steps.append(last_node[branch])
        if event["output"] is not None:
            last_node[branch].data.append(event["output"])
        steps += [_Step(branch, f"tool {call['name']}", call["args"]) for call in parts_of(event, "function_call")]
    return steps


def _comparable(value: Any, ignore: Collection[str]) -> Any:
    """Without ignored keys, and without the ids that ADK draws at random."""
    if isinstance(value, dict):
        kept = {key: _comparable(item, ignore) for key, item in value.items() if key not in ignore}
        masked: dict[str, Any] = {}
        for key, item in kept.items():
            name = _UUID.sub("<id>", key)
            masked[f"{name} #{len(masked)}" if name in masked else name] = item
        return masked
    if isinstance(value, list):
        return [_comparable(item, ignore) for item in value]
    return _UUID.sub("<id>", value) if isinstance(value, str) else value


def _compare(steady: _Record, restarted: _Record, ignore: Collection[str]) -> Iterator[str]:
    def compare(what: str, expected: Any, actual: Any) -> Iterator[str]:
        return differences(_comparable(expected, ignore), _comparable(actual, ignore), what)

    for number, turns in enumerate(zip(steady.turns, restarted.turns, strict=True), start=1):
        # Parallel branches interleave as the database's speed has it, so order counts within a branch.
        branches: dict[str, tuple[list[_Step], list[_Step]]] = collections.defaultdict(lambda: ([], []))
        for side, turn in enumerate(turns):
            for step in _steps(turn):
                branches[step.branch][side].append(step)
        for due, done in branches.values():
            expected, actual = ([step.label for step in steps] for steps in (due, done))
            if expected != actual:
                yield f"turn {number} ran {actual or 'nothing'}, not {expected or 'nothing'}"
                continue
            for before, after in zip(due, done, strict=True):
                what = "arguments" if before.label.startswith("tool") else "outputs"
                yield from compare(f"in turn {number}, {before.label}: {what}", before.data, after.data)
    yield from compare("the final output", last_result(steady.events), last_result(restarted.events))
    yield from compare("state", steady.state, restarted.state)
