"""Kills a user's own agent at every point, and compares each recovery with a run that was not killed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from google.adk.agents.run_config import RunConfig
from google.adk.apps import App
from google.adk.workflow import BaseNode
from google.genai import types

from session_store import ColumnSessionService
from session_store.testing.crashes.conversation import Conversation
from session_store.testing.crashes.sweep import Judgement, Sweep
from session_store.testing.crashes.trail import Effect, KeyAsked, TurnFailed
from session_store.testing.crashes.trials import Trial
from session_store.testing.restarts.legs import ReplyValue, open_interrupts
from session_store.testing.running.own_workflow import actions_for, builder_of
from session_store.testing.support.comparing import join_problems, short_repr
from session_store.testing.support.services import KitUsageError, OpenService, without_passwords
from session_store.testing.support.turns import last_result

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True


@dataclasses.dataclass(frozen=True)
class CrashReport:
    """What the agent did, and where it was killed.

    Attributes:
        output: The last node output, or the last text of an agent.
        state: The session's state at the end.
        effects: The name and the arguments of each effect that `record_effect` was told of, in order.
        crashes: Each place at which a process was killed, in words.
        steps_without_a_key: The tools, nodes, callbacks and custom agents that never called `idempotency_key`. A crash
            can make each of them run twice, so none may have a side effect that must happen only once.
    """

    output: Any
    state: dict[str, Any]
    effects: list[tuple[str, dict[str, Any]]]
    crashes: list[str]
    steps_without_a_key: list[str]


def assert_survives_crashes(
    agent: BaseNode | App | Callable[[], BaseNode | App],
    open_service: OpenService | str,
    *,
    message: str | types.Content,
    replies: Sequence[str | types.Content | ReplyValue] = (),
    answer: ReplyValue | None = None,
    state: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
    run_config: RunConfig | None = None,
    runner_options: Mapping[str, Any] | None = None,
    may_fail: bool = False,
    recovery_crashes: int = 0,
    max_points: int | None = None,
    seed: int = 0,
) -> CrashReport:
    """Raises AssertionError unless the conversation ends the same wherever its process is killed.

    It runs on a `DurableRunner`: once whole, and then once for each crash point, where a new process recovers it.
    The points are after each write, inside each `record_effect`, and at the end of each step. Tools and models really
    run, many times, so give the agent stubs.

    Args:
        agent: A root agent or App that a module holds in a global, or a module-level function that builds one.
        open_service: A database URL, or a callable such as `functools.partial(ColumnSessionService, url, schema="a")`.
        message: The user's first message.
        replies: One item for each further turn, as for `assert_survives_restarts`.
        answer: Replies to every interrupt as soon as it is open: a dict, or a module-level function from the
            interrupt's `FunctionCall` to a dict. `replies` then holds only messages.
        state: The session's initial state.
        ignore: Dict keys, at any depth, whose values differ from run to run, such as a time of day.
        run_config: For each turn.
        runner_options: For `DurableRunner`, such as `keep_secrets` or `restore_context`.
        may_fail: Whether a turn may raise an error. It must then do so after each crash too.
        recovery_crashes: How many times in a row each recovery is killed as well, early on.
        max_points: Tries only so many of the crash points.
        seed: Chooses those, and the points in the recoveries.

    Returns:
        What the agent did, and where it was killed.

    Raises:
        AssertionError: After some crash the events, the state or the effects differ, a finished step runs again, an
            effect is repeated without its key, or the recovery stops. The message names the point and the step.
        KitUsageError: An argument is of the wrong kind or cannot be sent to a new process. Or even without a crash,
            the agent fails, still waits for a reply, or does not do the same twice.
    """
    if isinstance(ignore, str):
        raise KitUsageError(f"ignore must be a list of keys, such as [{ignore!r}]")
    if recovery_crashes < 0 or (max_points is not None and max_points < 1):
        raise KitUsageError("recovery_crashes must be 0 or more, and max_points 1 or more")
    if isinstance(open_service, str):
        open_service = functools.partial(ColumnSessionService, open_service)
    actions = [message, *actions_for(replies)]
    conversation = Conversation(
        open_service, builder_of(agent), actions, answer, dict(state or {}), run_config, dict(runner_options or {})
    )
    crashes: list[str] = []
    with Sweep(conversation, ignore) as sweep:
        whole = sweep.run_whole()
        _require_a_whole_conversation(whole.trial, open_service, may_fail=may_fail)
        _require_exact(whole, sweep, open_service)
        for verdict in sweep.crash_at_each(max_points, recovery_crashes, seed):
            _require_exact(verdict, sweep, open_service)
            crashes += verdict.trial.crashes
    stored, effects = whole.trial.stored, [(effect.name, effect.arguments) for effect in whole.trial.effects]
    return CrashReport(last_result(stored.events), stored.state, effects, crashes, _without_a_key(whole.trial))


def _require_a_whole_conversation(whole: Trial, open_service: OpenService, *, may_fail: bool) -> None:
    if failures := whole.all(TurnFailed):
        if not may_fail:
            problem = f"a turn fails even without a crash: {failures[0].description}. If it should, set may_fail=True"
            raise KitUsageError(without_passwords(problem, open_service))
    elif waiting := open_interrupts(whole.stored.events):
        raise KitUsageError(f"the run still waits for {waiting[0].name} {short_repr(waiting[0].args)}: add a reply")


def _require_exact(verdict: Judgement, sweep: Sweep, open_service: OpenService) -> None:
    problems = [problem.words for problem in verdict.problems]
    if verdict.stop_reason:
        problems.append(f"the recovery stopped. {verdict.stop_reason}")
    elif problems and not verdict.wrong_repeats and (unsteady := sweep.differences_without_a_crash()):
        found = join_problems([problem.words for problem in unsteady])
        problem = f"two runs differ even without a crash: {found}. Use stubs, or name such keys in ignore"
        raise KitUsageError(without_passwords(problem, open_service))
    if problems:
        raise AssertionError(without_passwords(f"{verdict.where}: {join_problems(problems)}", open_service))


def _without_a_key(whole: Trial) -> list[str]:
    keyed = {asked.step for asked in whole.all(KeyAsked)} | {effect.step for effect in whole.all(Effect) if effect.key}
    own = (step for step in whole.steps if not step.address.rpartition("/")[2].startswith(("model:", "summary:")))
    return list(dict.fromkeys(step.words for step in own if step not in keyed))
