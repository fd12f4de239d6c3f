"""What a check is, and how checks are declared."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Literal

from session_store.testing.support.probe import Probe

Level = Literal["required", "advisable"]


CheckBody = Callable[[Probe], Awaitable[None]]


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    """Public: `--only` and pytest's test ids use it."""
    level: Level
    effect: str
    """What users would see if it fails."""
    body: CheckBody
    own_process: bool = False
    """Whether to run it in a new process, because a faulty service may hang in it."""


class CheckGroup(list[Check]):
    """Checks that share the first part of their name. `required` and `advisable` are decorators that add one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def required(self, name: str, effect: str) -> Callable[[CheckBody], CheckBody]:
        return self._adder(name, "required", effect, own_process=False)

    def advisable(self, name: str, effect: str, *, own_process: bool = False) -> Callable[[CheckBody], CheckBody]:
        return self._adder(name, "advisable", effect, own_process)

    def _adder(self, name: str, level: Level, effect: str, own_process: bool) -> Callable[[CheckBody], CheckBody]:
        def add(body: CheckBody) -> CheckBody:
            self.append(Check(f"{self.name}.{name}", level, effect, body, own_process))
            return body

        return add
