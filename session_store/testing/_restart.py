"""Plays a scenario, one process for each leg, and says what went wrong."""

import asyncio
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google.adk

from session_store.testing._checks import USER, Check, CheckFailed, CheckSkipped, Level, Probe, SessionKey
from session_store.testing._legs import Action, Stage, last_result, play
from session_store.testing._losses import PlainEvent, explain_losses
from session_store.testing._processes import run_in_new_processes
from session_store.testing._services import SavedMemoryService
from session_store.testing._values import differences, plain, summary
from session_store.testing._worker import record

_leg_number = 0


def ran(name: str) -> None:
    """Called by every node and tool whose work must happen once."""
    record("ran", name)


def in_first_leg() -> bool:
    return _leg_number == 1


@dataclasses.dataclass(frozen=True)
class Leg:
    action: Action
    runs: str = ""
    """The nodes and tools that run in this leg. Parallel ones finish in any order, so order is not compared."""
    raises: str | None = None
    killed: bool = False
    """The process gets SIGKILL when the leg pauses, unless a node has brought that on sooner."""
    clock: Callable[[], float] = time.time


@dataclasses.dataclass(frozen=True)
class Scenario:
    name: str
    build: Callable[[], Any]
    legs: list[Leg]
    result: Any
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    level: Level = "required"
    effect: str = "the run does not carry on correctly after a restart"

    def as_check(self) -> Check:
        return Check(f"restart.{self.name}", self.level, self.effect, functools.partial(_survives, self))


async def _play_leg(stage: Stage, number: int, leg: Leg, history: list[PlainEvent]) -> None:
    global _leg_number
    _leg_number = number
    await play(stage, [leg.action], history, leg.clock, leg.killed)


class Performance:
    """A scenario under way. The legs of one may be played by different ADK releases."""

    def __init__(self, scenario: Scenario, stage: Stage) -> None:
        self.scenario = scenario
        self.stage = stage
        self.history: list[PlainEvent] = []

    def problem(self, first: int = 1, last: int | None = None) -> str | None:
        """Plays these legs, and returns the first thing that goes wrong."""
        legs = self.scenario.legs
        for number in range(first, (last or len(legs)) + 1):
            if problem := self._problem_in(number, legs[number - 1]):
                return f"in process {number} of {len(legs)}, {problem}"
        return None

    def _problem_in(self, number: int, leg: Leg) -> str | None:
        [outcome] = run_in_new_processes(functools.partial(_play_leg, self.stage, number, leg, self.history))
        self.history += outcome.all("event")
        due, done = leg.runs.split(), outcome.all("ran")
        earlier = {name for before in self.scenario.legs[: number - 1] for name in before.runs.split()}
        if again := [name for name in done if name in earlier and done.count(name) > due.count(name)]:
            return f"{', '.join(dict.fromkeys(again))} ran again"
        if outcome.error and not (leg.raises and leg.raises in outcome.error):
            return f"the run failed with {outcome.error}"
        if sorted(done) != sorted(due):
            return f"{', '.join(done) or 'nothing'} ran, instead of {', '.join(due) or 'nothing'}"
        if number < len(self.scenario.legs):
            return None
        state = outcome.all("state")[-1] or {}
        problems = [
            *differences(self.scenario.result, last_result(outcome.all("event")), "the result"),
            *differences(self.scenario.state, {key: state.get(key) for key in self.scenario.state}, "state"),
        ]
        return summary(problems) or None


def problem_in_memory(scenario: Scenario, key: SessionKey) -> str | None:
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        in_memory = functools.partial(SavedMemoryService, Path(folder, "sessions"))
        return Performance(scenario, Stage(in_memory, scenario.build, key)).problem()


async def with_losses(problem: str, probe: Probe, key: SessionKey, history: list[PlainEvent]) -> str:
    """Adds the cause, where the stored events show one."""
    try:
        session = await probe.find(key)
    except Exception:
        return problem
    if session is None:
        return f"{problem}. A new service object does not find the session" if history else problem
    losses = explain_losses(history, plain(session.events))
    return f"{problem}. Cause: {summary(losses)}" if losses else problem


async def _survives(scenario: Scenario, probe: Probe) -> None:
    key: SessionKey = {"app_name": probe.app, "user_id": USER, "session_id": scenario.name}
    probe.created.append(key)
    performance = Performance(scenario, Stage(probe.open_service, scenario.build, key))
    if (problem := await asyncio.to_thread(performance.problem)) is None:
        return
    if in_memory := await asyncio.to_thread(problem_in_memory, scenario, key):
        raise CheckSkipped(f"ADK {google.adk.__version__} fails this on its in-memory service: {in_memory}")
    raise CheckFailed(await with_losses(problem, probe, key, performance.history))
