"""Runs calls in new processes.

Importing ADK takes seconds. On Linux one process imports it, never opens a service, and forks for each call.
Elsewhere each call gets a new interpreter, started ahead of time. `multiprocessing` would do neither without
changing settings that belong to the caller's program. Calls travel by pipe, since they may hold a password.
"""

import atexit
import collections
import dataclasses
import functools
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from session_store.testing.processes import worker
from session_store.testing.processes.notes import KilledItself, Notes, Raised, Returned, read_notes
from session_store.testing.support.services import KitUsageError, describe_error

# pytest prints the arguments of each frame, and a call may hold a password.
__tracebackhide__ = True

START_METHOD_VARIABLE = "SESSION_STORE_START_METHOD"
PROCESS_SECONDS = 120.0
_MOST_SPARE_INTERPRETERS = 4

# What a new interpreter runs. It keeps standard output for its replies and sends prints to standard error, before
# any import can print. Then it reads its main function from standard input, and calls it.
_BOOTSTRAP = "import os, pickle, sys; replies = os.dup(1); os.dup2(2, 1); pickle.load(sys.stdin.buffer)(replies)"


@dataclasses.dataclass(frozen=True)
class ProcessResult:
    """What one process recorded, and why it failed if it did."""

    notes: Notes
    error: str | None

    @property
    def returned(self) -> Any:
        note = self.notes.last(Returned)
        return note.value if note else None


class _CallPickler(pickle.Pickler):
    """Notes the file behind each function and class, for modules that a new process cannot find by name."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.module_files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            file = getattr(sys.modules.get(value.__module__), "__file__", None)
            if file:
                self.module_files[value.__module__] = os.path.abspath(file)
        return NotImplemented


def _pickled(call: object) -> worker.PickledCall:
    stream = io.BytesIO()
    pickler = _CallPickler(stream)
    try:
        pickler.dump(call)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise KitUsageError(
            f"a new process cannot be given this ({describe_error(error)}). Pass a class or a module-level "
            "function, with plain arguments in functools.partial, rather than a lambda or an open connection"
        ) from None
    return worker.PickledCall(stream.getvalue(), pickler.module_files)


def _process_call(
    call: Callable[[], Any], notes_file: Path, seconds: float, prepare: Callable[[], None] | None
) -> worker.ProcessCall:
    return worker.ProcessCall(
        _pickled(call), notes_file, seconds, list(sys.path), dict(os.environ), os.getcwd(), prepare
    )


def ensure_sendable(value: object) -> None:
    """Raises unless the value can be handed to a new process, and this process may start one."""
    if worker.loading_main_script:
        raise KitUsageError('each new process imports your script: put the call under `if __name__ == "__main__":`')
    start_method()
    _pickled(value)


class _Interpreter:
    def __init__(self, main: Callable[[int], None], hash_seed: str) -> None:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, "PYTHONPATH": search_path, "PYTHONHASHSEED": hash_seed},
        )
        self.send(main)

    def send(self, message: object) -> None:
        assert self.process.stdin is not None
        try:
            self.process.stdin.write(pickle.dumps(message))
            self.process.stdin.flush()
        except OSError:
            raise self._ended() from None

    def await_reply(self) -> None:
        assert self.process.stdout is not None
        if not self.process.stdout.read(1):
            raise self._ended()

    def _ended(self) -> RuntimeError:
        self.log.seek(0)
        return RuntimeError(f"the kit's helper process ended: {_last_line(self.log.read())}")

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.log.close()


class _Launcher:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fork_servers: dict[int, _Interpreter] = {}
        self.spares: collections.deque[_Interpreter] = collections.deque()

    def fork(self, calls: list[worker.ProcessCall], hash_seed: int) -> None:
        if hash_seed not in self.fork_servers:
            self.fork_servers[hash_seed] = _Interpreter(worker.fork_for_each_call, str(hash_seed))
        try:
            self.fork_servers[hash_seed].send(calls)
            self.fork_servers[hash_seed].await_reply()
        except BaseException:
            # If the process lived on, its reply to these calls would be mistaken for the reply to the next ones.
            self.stop()
            raise

    def spawn(self, calls: list[worker.ProcessCall]) -> None:
        spare = min((os.cpu_count() or 1) - 1, _MOST_SPARE_INTERPRETERS)
        while len(self.spares) < len(calls) + spare:
            self.spares.append(_Interpreter(worker.run_one_call, "random"))
        running = [self.spares.popleft() for _ in calls]
        try:
            for interpreter, call in zip(running, calls, strict=True):
                interpreter.send(call)
            for interpreter in running:
                interpreter.process.wait()
        finally:
            for interpreter in running:
                interpreter.stop()

    def stop(self) -> None:
        while self.spares:
            self.spares.pop().stop()
        while self.fork_servers:
            self.fork_servers.popitem()[1].stop()


_launcher = _Launcher()
atexit.register(_launcher.stop)


def start_method() -> str:
    # macOS has fork, but its system libraries may crash after one.
    method = os.environ.get(START_METHOD_VARIABLE) or ("fork" if sys.platform == "linux" else "spawn")
    allowed = ("fork", "spawn") if hasattr(os, "fork") else ("spawn",)
    if method not in allowed:
        raise KitUsageError(f"{START_METHOD_VARIABLE} is {method!r}; set it to {' or '.join(allowed)}")
    return method


def run_in_new_processes(
    *functions: Callable[[], Any],
    seconds: float = PROCESS_SECONDS,
    prepare: Callable[[], None] | None = None,
    hash_seed: int = 1,
) -> list[ProcessResult]:
    """Calls the functions at the same time, each in a process of its own. They may be async.

    Forks with one `hash_seed` give a set of strings the same order. A new interpreter has an order of its own.
    """
    launch = functools.partial(_launcher.fork, hash_seed=hash_seed) if start_method() == "fork" else _launcher.spawn
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        calls = [
            _process_call(each, Path(folder, str(index)), seconds, prepare) for index, each in enumerate(functions)
        ]
        with _launcher.lock:
            launch(calls)
        return [_result_of(call) for call in calls]


def _result_of(call: worker.ProcessCall) -> ProcessResult:
    notes = read_notes(call.notes_file)
    if raised := notes.last(Raised):
        return ProcessResult(notes, raised.description)
    if notes.last(Returned) or notes.last(KilledItself):
        return ProcessResult(notes, None)
    log = call.notes_file.with_suffix(".log")
    output = log.read_bytes() if log.exists() else b""
    # faulthandler prints this when it ends a process at the time limit.
    if b"Timeout (" in output:
        return ProcessResult(notes, f"no answer within {call.seconds:g} s")
    return ProcessResult(notes, f"the process ended early: {_last_line(output)}")


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2] or "it printed nothing"
