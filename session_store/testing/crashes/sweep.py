"""Runs a conversation whole, and then once for each crash point."""

import concurrent.futures
import dataclasses
import itertools
import random
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Self

from session_store import ColumnSessionService
from session_store.service import store_of
from session_store.testing.crashes.conversation import Conversation
from session_store.testing.crashes.endings import Deviation, differences_from
from session_store.testing.crashes.repeats import wrong_repeats
from session_store.testing.crashes.steering import Course
from session_store.testing.crashes.trail import CrashPoint, PointKind, PointReached
from session_store.testing.crashes.trials import ON_THE_WAY, Trial
from session_store.testing.processes.launcher import ensure_sendable
from session_store.testing.support.probe import new_app_name
from session_store.testing.support.services import (
    KitUsageError,
    describe_error,
    opened_service,
    run_on_own_loop,
    without_passwords,
)

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True

# Two results that came at the same moment are not taken as two that came one after the other, so both are tried.
_PAUSES = (0.01, 0, 0.05)
_MOST_SWAPS = 24
# A recovery is killed at one of its first points of some kind. Later ones are much like those of a first attempt.
_POINTS_OF_A_RECOVERY = [CrashPoint(kind, number) for kind in PointKind for number in (1, 1, 2, 3)]


@dataclasses.dataclass(frozen=True)
class Judgement:
    points: Sequence[CrashPoint]
    trial: Trial
    wrong_repeats: list[Deviation]
    # From the most similar whole run.
    differences: Sequence[Deviation] = ()
    # Why the recovery has stopped, if it has. There is then no ending to compare.
    stop_reason: str | None = None

    @property
    def problems(self) -> list[Deviation]:
        return [*self.wrong_repeats, *self.differences]

    @property
    def where(self) -> str:
        crashes = self.trial.crashes
        return f"Killed {', and in the recovery '.join(crashes)}" if crashes else "Even without a crash"


class Sweep:
    """Each conversation has an app name of its own, so no other's runs are recovered, and no other's state changed."""

    def __init__(self, conversation: Conversation, ignore: Collection[str] = ()) -> None:
        ensure_sendable(conversation)
        self._conversation, self._ignore, self._prefix = conversation, ignore, new_app_name()
        self._apps: list[str] = []
        # Where branches race, there is more than one way to end.
        self.whole_runs: list[Trial] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A thread has no running event loop, so this works from an async test too.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            if error := thread.submit(run_on_own_loop, self._clean_up()).exception():
                problem = f"data may be left under app names that begin with {self._prefix}: {describe_error(error)}"
                warnings.warn(without_passwords(problem, self._conversation.open_service), stacklevel=3)

    async def _clean_up(self) -> None:
        async with opened_service(self._conversation.open_service) as service:
            # Not `delete_app`, which rewrites a whole SQLite file to leave no trace.
            for app in self._apps if isinstance(service, ColumnSessionService) else ():
                await (await store_of(service)).erase((app,))  # type: ignore[arg-type]

    def _trial(self, points: Sequence[CrashPoint] = (), course: Course | None = None) -> Trial:
        self._apps.append(f"{self._prefix}_{len(self._apps)}")
        trial = Trial(self._apps[-1])
        trial.run(self._conversation, points, course)
        return trial

    def run_whole(self) -> Judgement:
        whole = self._trial()
        if whole.error:
            problem = f"the conversation fails even without a crash: {whole.error}"
            raise KitUsageError(without_passwords(problem, self._conversation.open_service))
        self.whole_runs.append(whole)
        return Judgement((), whole, wrong_repeats(whole, self._ignore))

    @property
    def points(self) -> list[CrashPoint]:
        return [reached.point for reached in self.whole_runs[0].all(PointReached)]

    def crash_at_each(self, most: int | None, recovery_crashes: int, seed: int) -> Iterator[Judgement]:
        draw, points = random.Random(seed), self.points
        chosen = draw.sample(points, min(most or len(points), len(points)))
        for point in filter(chosen.__contains__, points):
            yield self.crash_at([point, *draw.choices(_POINTS_OF_A_RECOVERY, k=recovery_crashes)])

    def crash_at(self, points: Sequence[CrashPoint]) -> Judgement:
        trial = self._trial(points)
        repeats = wrong_repeats(trial, self._ignore)
        if trial.error:
            return Judgement(points, trial, repeats, [Deviation("runs", f"it failed with {trial.error}")])
        if trial.stored.stop_reason:
            return Judgement(points, trial, repeats, stop_reason=trial.stored.stop_reason)
        return Judgement(points, trial, repeats, () if repeats else self._differences(trial))

    def _differences(self, trial: Trial) -> list[Deviation]:
        """From the most similar whole run. There are none if the trial has ended as some whole run does."""
        found = []
        for whole in self._whole_runs_for(trial):
            found.append(differences_from(whole, trial, self._ignore))
            if not found[-1]:
                break
        return min(found, key=len)

    def _whole_runs_for(self, trial: Trial) -> Iterator[Trial]:
        yield from self.whole_runs
        pauses = _PAUSES if any(True for _ in trial.racing_branches()) else ()
        in_its_order = (trial.course(pause, moments) for pause in pauses for moments in ((), ON_THE_WAY))
        with_appends = (trial.course_with_appends(with_checkpoints=each) for each in (False, True))
        swapped = itertools.islice(trial.courses_with_a_swap(0.02), _MOST_SWAPS)
        for course in itertools.chain(with_appends, in_its_order, swapped):
            steered = self._trial(course=course)
            if not steered.error:
                self.whole_runs.append(steered)
                yield steered

    def differences_without_a_crash(self) -> list[Deviation]:
        """Between two whole runs, in which parallel branches finish in the same order."""
        trial = self._trial()
        return [] if trial.error else self._differences(trial)
