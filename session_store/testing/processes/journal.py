"""The file in which a job's process reports to its parent. Entries are written at once, to survive SIGKILL."""

import contextlib
import dataclasses
import os
import pickle
import signal
from pathlib import Path
from typing import Any, NoReturn, TypeVar


class Entry:
    """Something that a job reports. Each kind is a subclass."""


@dataclasses.dataclass(frozen=True)
class Returned(Entry):
    value: Any


@dataclasses.dataclass(frozen=True)
class Raised(Entry):
    description: str


class KilledItself(Entry):
    """The process ended on purpose, to simulate a crash."""


@dataclasses.dataclass(frozen=True)
class Imported(Entry):
    modules: list[str]


EntryT = TypeVar("EntryT", bound=Entry)


@dataclasses.dataclass(frozen=True)
class Journal:
    entries: list[Entry]

    def all(self, kind: type[EntryT]) -> list[EntryT]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def last(self, kind: type[EntryT]) -> EntryT | None:
        return next(reversed(self.all(kind)), None)


_own_journal: Path | None = None


def start_journal(path: Path) -> None:
    """Sets the file to which `record` writes in this process."""
    global _own_journal
    _own_journal = path


def record(entry: Entry) -> None:
    assert _own_journal is not None, "only a process that runs a job has a journal"
    with _own_journal.open("ab") as file:
        file.write(pickle.dumps(entry))


def read_journal(path: Path) -> Journal:
    entries = []
    with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as file:
        while True:
            entries.append(pickle.load(file))
    return Journal(entries)


def kill_this_process() -> NoReturn:
    record(KilledItself())
    # Windows has no SIGKILL, but there SIGTERM also ends the process with no clean-up.
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    raise AssertionError("the process outlived SIGKILL")
