"""What runs in the processes that `launcher` starts: one call, or a loop that forks for each call it is sent."""

import asyncio
import contextlib
import dataclasses
import faulthandler
import functools
import gc
import importlib
import importlib.util
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from session_store.testing.processes.notes import Imported, Raised, Returned, read_notes, start_notes, write_note
from session_store.testing.processes.warm_up import warm_up
from session_store.testing.support.services import awaited, describe_error

# Safe to import before a fork. A user's own modules may connect on import, so each process loads them anew.
_SHARED_PACKAGES = (
    *("google.adk", "google.genai", "pydantic", "opentelemetry", "jsonschema", "session_store", "pytest"),
    *("sqlalchemy", "alembic", "aiosqlite", "asyncpg", "aiomysql", "asyncmy", "hypothesis"),
)


@dataclasses.dataclass(frozen=True)
class PickledCall:
    data: bytes
    module_files: dict[str, str]
    """The file of each module that the pickle names, for modules that cannot be imported by name."""


@dataclasses.dataclass(frozen=True)
class ProcessCall:
    """A call, with its time limit and the parent's import path, environment and folder."""

    pickled: PickledCall
    notes_file: Path
    seconds: float
    search_path: list[str]
    environment: dict[str, str]
    folder: str
    # Called in the process that forks, before the call. It is the kit's own, and does its work only once.
    prepare: Callable[[], None] | None


# True while the user's main script is imported. A script that started the kit again then would never end.
loading_main_script = False


def load_module(name: str, file: str) -> Any:
    """Imports by name, or by file for scripts and for test modules that are not on `sys.path`."""
    global loading_main_script
    is_script = name == "__main__"
    if is_script:
        name = "__restarted_main__"
    if name in sys.modules:
        return sys.modules[name]
    with contextlib.suppress(ModuleNotFoundError):
        found = importlib.util.find_spec(name)
        if found and found.origin and os.path.realpath(found.origin) == os.path.realpath(file):
            return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {name} from {file}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loading_main_script = is_script
    spec.loader.exec_module(module)
    loading_main_script = False
    return module


class _CallUnpickler(pickle.Unpickler):
    def __init__(self, call: PickledCall) -> None:
        super().__init__(io.BytesIO(call.data))
        self.module_files = call.module_files

    def find_class(self, module: str, name: str) -> Any:
        if module in self.module_files:
            return functools.reduce(getattr, name.split("."), load_module(module, self.module_files[module]))
        return super().find_class(module, name)


def _run(call: ProcessCall) -> NoReturn:
    start_notes(call.notes_file)
    try:
        log = call.notes_file.with_suffix(".log").open("wb")
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.dump_traceback_later(call.seconds, exit=True)
        sys.path[:] = call.search_path
        os.environ.clear()
        os.environ.update(call.environment)
        os.chdir(call.folder)
        inherited = set(sys.modules)
        function = _CallUnpickler(call.pickled).load()
        write_note(Returned(asyncio.run(awaited(function()))))
        write_note(Imported([name for name in list(sys.modules) if name not in inherited]))
    except BaseException as error:
        traceback.print_exc()
        write_note(Raised(describe_error(error)))
    finally:
        # A driver's leftover thread must not keep the process alive.
        os._exit(0)


def _preload(names: list[str]) -> None:
    """Imports what earlier calls imported, so that later forks start with it."""
    for name in names:
        if any(name == package or name.startswith(f"{package}.") for package in _SHARED_PACKAGES):
            # Errors can be ignored: a call that needs the module imports it again, and reports the error.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    gc.freeze()


def run_one_call(_replies: int) -> None:
    with contextlib.suppress(EOFError):
        _run(pickle.load(sys.stdin.buffer))


def fork_for_each_call(replies: int) -> None:
    """Reads lists of calls from standard input, and writes one byte to `replies` when a list is done."""

    warm_up()
    gc.freeze()
    while True:
        try:
            calls: list[ProcessCall] = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        children = []
        for call in calls:
            if call.prepare:
                call.prepare()
            if (child := os.fork()) == 0:
                os.close(replies)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                _run(call)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
        imports = [note for call in calls for note in read_notes(call.notes_file).all(Imported)]
        _preload([name for note in imports for name in note.modules])
        os.write(replies, b".")
