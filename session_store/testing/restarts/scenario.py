"""Runs a scenario, one process for each leg, and says what went wrong."""

import asyncio
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google.adk

from session_store.testing.checks.resume import explain_losses
from session_store.testing.processes.launcher import run_in_new_processes
from session_store.testing.processes.notes import Note, write_note
from session_store.testing.restarts.legs import Action, EventAppended, FinalState, RunSetup, run_leg
from session_store.testing.support.check import Check, Level
from session_store.testing.support.comparing import as_plain, differences, join_problems
from session_store.testing.support.events import PlainEvent
from session_store.testing.support.expectations import CheckFailed, CheckSkipped
from session_store.testing.support.probe import Probe, SessionIds
from session_store.testing.support.services import SavedMemoryService
from session_store.testing.support.turns import last_result

_leg_number = 0


@dataclasses.dataclass(frozen=True)
class WorkDone(Note):
    name: str


def record_work(name: str) -> None:
    """Called by every node and tool whose work must happen once."""
    write_note(WorkDone(name))


def in_first_leg() -> bool:
    return _leg_number == 1


@dataclasses.dataclass(frozen=True)
class Leg:
    """What the client does in one process, and what must happen there."""

    action: Action
    runs: str = ""
    """The nodes and tools that must run, separated by spaces. Order is not compared, as some run in parallel."""
    raises: str | None = None
    killed: bool = False
    """Whether to end the process with SIGKILL when the Runner returns. A node may have killed it earlier."""
    clock: Callable[[], float] = time.time


@dataclasses.dataclass(frozen=True)
class Scenario:
    """An agent, the legs of a conversation with it, and the result and state that it must end with."""

    name: str
    build: Callable[[], Any]
    legs: list[Leg]
    result: Any
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    level: Level = "required"
    effect: str = "the run does not carry on correctly after a restart"

    def as_check(self) -> Check:
        return Check(f"restart.{self.name}", self.level, self.effect, functools.partial(_check_scenario, self))


async def _run_numbered_leg(setup: RunSetup, number: int, leg: Leg, history: list[PlainEvent]) -> None:
    global _leg_number
    _leg_number = number
    await run_leg(setup, [leg.action], history, leg.clock, leg.killed)


class ScenarioRun:
    """A scenario under way. The legs of one may be run by different ADK releases."""

    def __init__(self, scenario: Scenario, setup: RunSetup) -> None:
        self.scenario = scenario
        self.setup = setup
        self.history: list[PlainEvent] = []

    def problem(self, first: int = 1, last: int | None = None) -> str | None:
        """Runs the legs from `first` to `last`, counted from 1. Returns the first thing that goes wrong, or None."""
        legs = self.scenario.legs
        for number in range(first, (last or len(legs)) + 1):
            if problem := self._problem_in(number, legs[number - 1]):
                return f"in process {number} of {len(legs)}, {problem}"
        return None

    def _problem_in(self, number: int, leg: Leg) -> str | None:
        [result] = run_in_new_processes(functools.partial(_run_numbered_leg, self.setup, number, leg, self.history))
        appended = [note.event for note in result.notes.all(EventAppended)]
        self.history += appended
        expected, actual = leg.runs.split(), [work.name for work in result.notes.all(WorkDone)]
        earlier = {name for before in self.scenario.legs[: number - 1] for name in before.runs.split()}
        if again := [name for name in actual if name in earlier and actual.count(name) > expected.count(name)]:
            return f"{', '.join(dict.fromkeys(again))} ran again"
        if result.error and not (leg.raises and leg.raises in result.error):
            return f"the run failed with {result.error}"
        if sorted(actual) != sorted(expected):
            return f"{', '.join(actual) or 'nothing'} ran, instead of {', '.join(expected) or 'nothing'}"
        if number < len(self.scenario.legs):
            return None
        state = result.notes.all(FinalState)[-1].state
        problems = [
            *differences(self.scenario.result, last_result(appended), "the result"),
            *differences(self.scenario.state, {key: state.get(key) for key in self.scenario.state}, "state"),
        ]
        return join_problems(problems) or None


def problem_in_memory(scenario: Scenario, key: SessionIds) -> str | None:
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        in_memory = functools.partial(SavedMemoryService, Path(folder, "sessions"))
        return ScenarioRun(scenario, RunSetup(in_memory, scenario.build, key)).problem()


async def with_cause(problem: str, probe: Probe, key: SessionIds, history: list[PlainEvent]) -> str:
    """Adds the cause to a problem's text, if the stored events differ from the appended ones in `history`."""
    try:
        session = await probe.find(key)
    except Exception:
        return problem
    if session is None:
        return f"{problem}. A new service object does not find the session" if history else problem
    losses = explain_losses(history, as_plain(session.events))
    return f"{problem}. Cause: {join_problems(losses)}" if losses else problem


async def _check_scenario(scenario: Scenario, probe: Probe) -> None:
    key: SessionIds = {"app_name": probe.app, "user_id": probe.user, "session_id": scenario.name}
    probe.created.append(key)
    scenario_run = ScenarioRun(scenario, RunSetup(probe.open_service, scenario.build, key))
    if (problem := await asyncio.to_thread(scenario_run.problem)) is None:
        return
    if in_memory := await asyncio.to_thread(problem_in_memory, scenario, key):
        raise CheckSkipped(f"ADK {google.adk.__version__} fails this on its in-memory service: {in_memory}")
    raise CheckFailed(await with_cause(problem, probe, key, scenario_run.history))
