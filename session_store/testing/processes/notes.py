"""The file of notes in which a new process reports to its parent. Each is written at once, to survive SIGKILL."""

import contextlib
import dataclasses
import os
import pickle
import signal
from pathlib import Path
from typing import Any, NoReturn, TypeVar


class Note:
    """Something that a process reports. Each kind is a subclass."""


@dataclasses.dataclass(frozen=True)
class Returned(Note):
    value: Any


@dataclasses.dataclass(frozen=True)
class Raised(Note):
    description: str


class KilledItself(Note):
    """The process ended on purpose, to simulate a crash."""


@dataclasses.dataclass(frozen=True)
class Imported(Note):
    modules: list[str]


NoteT = TypeVar("NoteT", bound=Note)


class Notes(list[Note]):
    def all(self, kind: type[NoteT]) -> list[NoteT]:
        return [note for note in self if isinstance(note, kind)]

    def last(self, kind: type[NoteT]) -> NoteT | None:
        return next(reversed(self.all(kind)), None)


_own_notes_file: Path | None = None


def start_notes(path: Path) -> None:
    """Sets the file to which `write_note` writes in this process."""
    global _own_notes_file
    _own_notes_file = path


def write_note(note: Note) -> None:
    assert _own_notes_file is not None, "only a process that the kit started can write notes"
    with _own_notes_file.open("ab") as file:
        file.write(pickle.dumps(note))


def read_notes(path: Path) -> Notes:
    notes = Notes()
    with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as file:
        while True:
            notes.append(pickle.load(file))
    return notes


def kill_this_process() -> NoReturn:
    write_note(KilledItself())
    # Windows has no SIGKILL, but there SIGTERM also ends the process with no clean-up.
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    raise AssertionError("the process outlived SIGKILL")
