"""The options of a `DurableRunner`. Its docstring explains them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from google.adk.agents.run_config import RunConfig

from session_store.errors import InvalidInputError
from session_store.operations.approvals.interrupts import Interrupt
from session_store.storage.compacted.shortlist import SinceCompaction
from session_store.storage.runs.run_rows import RunInfo


@dataclasses.dataclass(frozen=True)
class Deadline:
    """What `on_interrupt` returns to have a question answered if nobody else does.

    Attributes:
        seconds: From when the question was stored, by the database's clock.
        answer: As for `Interrupt.reply`.
    """

    seconds: float
    answer: Any

    def __post_init__(self) -> None:
        if not (isinstance(self.seconds, int | float) and 0 <= self.seconds < math.inf):
            raise InvalidInputError("A Deadline's seconds must be a number, 0 or more. For none, return None.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    when_busy: str
    lease_seconds: float
    wait_seconds: float
    max_attempts: int
    shutdown_seconds: float
    max_run_seconds: float | None
    max_concurrent_runs: int | None
    max_waiting_runs: int
    keep_secrets: bool
    recovery_run_config: RunConfig | None
    restore_context: Callable[[RunInfo, RunConfig | None], object] | None
    on_interrupt: Callable[[Interrupt], object] | None
    get_session_config: SinceCompaction | None

    def __post_init__(self) -> None:
        if self.when_busy not in ("wait", "reject"):
            raise InvalidInputError('when_busy must be "wait" or "reject".')
        for name in ("wait_seconds", "shutdown_seconds"):
            self._require(name, lambda value: value >= 0, "0 or more")
        self._require("lease_seconds", lambda value: 0 < value < math.inf, "positive")
        for name in ("max_attempts", "max_waiting_runs"):
            self._require(name, lambda value: value >= 1, "1 or more")
        if self.max_concurrent_runs is not None:
            self._require("max_concurrent_runs", lambda value: value >= 1, "1 or more, or None")
        if self.max_run_seconds is not None:
            self._require("max_run_seconds", lambda value: value > 0, "positive, or None")
        if not isinstance(self.get_session_config, SinceCompaction | None):
            raise InvalidInputError("get_session_config must be SinceCompaction(), or None.")
        for name in ("restore_context", "on_interrupt"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise InvalidInputError(f"{name} must be a function.")

    def _require(self, name: str, holds: Callable[[float], bool], expected: str) -> None:
        if not (isinstance(value := getattr(self, name), int | float) and holds(value)):
            raise InvalidInputError(f"{name} must be {expected}.")

    @property
    def renewal_seconds(self) -> float:
        """So that two renewals in a row can fail before the lease lapses."""
        return self.lease_seconds / 3

    @property
    def unfit_seconds(self) -> float:
        """For how long a run whose journal does not fit the code is left to other replicas."""
        return 10 * self.lease_seconds
