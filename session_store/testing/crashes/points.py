"""Counts the crash points that this process passes, and kills it at the chosen one."""

import collections
from collections.abc import Callable
from typing import Any

from session_store.testing.crashes.trail import CrashPoint, Effect, PointKind, PointReached, StepId
from session_store.testing.processes.notes import kill_this_process, write_note
from session_store.testing.support.comparing import as_plain


class Points:
    """`at_an_effect` is called before each effect is noted, and returns the step that it is in."""

    def __init__(self, fatal: CrashPoint | None, at_an_effect: Callable[[], StepId]) -> None:
        self.at_an_effect, self._fatal = at_an_effect, fatal
        self._passed: collections.Counter[PointKind] = collections.Counter()

    def reach(self, kind: PointKind, words: str) -> None:
        self._passed[kind] += 1
        point = CrashPoint(kind, self._passed[kind])
        write_note(PointReached(point, words))
        if point == self._fatal:
            kill_this_process()


# Only in a process of a sweep.
_points: Points | None = None


def start_counting(fatal: CrashPoint | None, at_an_effect: Callable[[], StepId]) -> Points:
    global _points
    _points = Points(fatal, at_an_effect)
    return _points


def record_effect(name: str, /, *, key: str | None = None, **arguments: Any) -> None:
    """Shows a side effect to `assert_survives_crashes`, which may kill the process here. Elsewhere it does nothing.

    Call it in the fake of a payment provider or a mail server, where the real one would have done its work.

    Args:
        name: The kind of effect, such as "charge".
        key: The idempotency key that the fake was given. Calls with one name and one key count as one effect.
        **arguments: What else it was given.
    """
    if _points:
        step = _points.at_an_effect()
        write_note(Effect(name, None if key is None else str(key), as_plain(arguments), step))
        _points.reach(PointKind.IN_AN_EFFECT, f"inside the effect {name!r} of {step.words}")
