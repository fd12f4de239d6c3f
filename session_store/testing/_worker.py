"""The far side of `_processes`: runs one job, or forks once for each job that it is sent."""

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
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from session_store.testing._services import described, settled

# Safe to import before a fork. A team's own modules may connect on import, so each process loads them anew.
_SHARED_PACKAGES = (
    *("google.adk", "google.genai", "pydantic", "opentelemetry", "jsonschema", "session_store", "pytest"),
    *("sqlalchemy", "alembic", "aiosqlite", "asyncpg", "aiomysql", "asyncmy", "hypothesis"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    call: bytes
    module_files: dict[str, str]
    journal: Path
    seconds: float
    search_path: list[str]
    environment: dict[str, str]
    folder: str


_journal: Path | None = None
loading_main_script = False


def record(kind: str, value: Any = None) -> None:
    """Tells the parent something, in a way that survives SIGKILL."""
    assert _journal is not None, "only a job can record"
    with _journal.open("ab") as journal:
        journal.write(pickle.dumps((kind, value)))


def read_journal(path: Path) -> list[tuple[str, Any]]:
    entries = []
    with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as journal:
        while True:
            entries.append(pickle.load(journal))
    return entries


def die() -> NoReturn:
    record("killed")
    # On Windows every signal but the console's ends the process at once.
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    raise AssertionError("the process outlived SIGKILL")


def load_module(name: str, file: str) -> Any:
    """Imports by name, or by file for scripts and for test modules that pytest loaded off `sys.path`."""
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


class _Unpickler(pickle.Unpickler):
    def __init__(self, job: Job) -> None:
        super().__init__(io.BytesIO(job.call))
        self.module_files = job.module_files

    def find_class(self, module: str, name: str) -> Any:
        if module in self.module_files:
            return functools.reduce(getattr, name.split("."), load_module(module, self.module_files[module]))
        return super().find_class(module, name)


def _run(job: Job) -> NoReturn:
    global _journal
    _journal = job.journal
    try:
        log = job.journal.with_suffix(".log").open("wb")
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.dump_traceback_later(job.seconds, exit=True)
        sys.path[:] = job.search_path
        os.environ.clear()
        os.environ.update(job.environment)
        os.chdir(job.folder)
        inherited = set(sys.modules)
        record("returned", asyncio.run(settled(_Unpickler(job).load()())))
        record("imported", [name for name in list(sys.modules) if name not in inherited])
    except BaseException as error:
        traceback.print_exc()
        record("raised", described(error))
    finally:
        # A driver's leftover thread must not keep the process alive.
        os._exit(0)


def _preload(names: list[str]) -> None:
    for name in names:
        if any(name == package or name.startswith(f"{package}.") for package in _SHARED_PACKAGES):
            # Only a saving of time: a job that needs the module imports it, and reports the error.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    gc.freeze()


def run_one_job(_replies: int) -> None:
    with contextlib.suppress(EOFError):
        _run(pickle.load(sys.stdin.buffer))


def fork_for_each_job(replies: int) -> None:
    from session_store.testing._legs import warm_up

    warm_up()
    gc.freeze()
    while True:
        try:
            jobs: list[Job] = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        children = []
        for job in jobs:
            if (child := os.fork()) == 0:
                os.close(replies)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                _run(job)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
        _preload([name for job in jobs for name in dict(read_journal(job.journal)).get("imported", [])])
        os.write(replies, b".")
