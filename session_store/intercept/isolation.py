"""Keeps the code under test from opening a connection or starting a process, wherever `guard` is set.

It is a net for accidents, and no sandbox: files can be written, and C code that is not named here is not seen.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import enum
import functools
import importlib
import multiprocessing.process
import socket
import ssl
import sys
import sysconfig
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from session_store.intercept.wrapping import wrap

T = TypeVar("T")


class WayOut(enum.StrEnum):
    CONNECTION = "open a connection"
    PROCESS = "start a process"


# Python's audit events.
_AUDITED = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg", "sqlite3.connect"), WayOut.CONNECTION),
    **dict.fromkeys((f"socket.get{what}" for what in ("addrinfo", "hostbyname", "hostbyaddr")), WayOut.CONNECTION),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"), WayOut.PROCESS),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.startfile"), WayOut.PROCESS),
}
# Clients that connect from C, where Python raises no event: each package, and names in it that precede a request.
_NATIVE_CLIENTS = {
    "psycopg": (
        *("connection.conninfo_attempts", "connection_async.conninfo_attempts_async"),
        *("Connection.wait", "AsyncConnection.wait"),
    ),
    "psycopg2": ("connect",),
    "MySQLdb": ("connections.Connection.__init__",),
    "grpc": ("insecure_channel", "secure_channel", "aio.insecure_channel", "aio.secure_channel"),
}
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<frozen",
)


class BlockedError(PermissionError):
    def __init__(self, way_out: WayOut, line: str, code: str) -> None:
        option = "connections" if way_out is WayOut.CONNECTION else "processes"
        self.cause, self.code = f"{line} tries to {way_out}", code
        self.remedy = f"Put a stub in its place, or pass --allow-{option} (allow_{option}=True)"
        super().__init__(f"{self.cause}. {self.remedy}")


@dataclasses.dataclass(frozen=True)
class Guard:
    allowed: frozenset[WayOut]
    # Called from any thread, since the code under test may swallow the error.
    on_refusal: Callable[[BlockedError], object] = lambda refused: None
    # The user's line that has handed work to this thread.
    started_at: traceback.FrameSummary | None = None

    def check(self, way_out: WayOut) -> None:
        if way_out in self.allowed:
            return
        frame, is_import = _users_frame()
        frame = frame or self.started_at or _outermost_caller()
        refused = BlockedError(way_out, f"{frame.filename}:{frame.lineno}", frame.line or "")
        if not is_import:  # Some libraries look for news as they are imported, and do without.
            self.on_refusal(refused)
        raise refused


guard: contextvars.ContextVar[Guard | None] = contextvars.ContextVar("session_store_guard", default=None)
# The variables that follow work into other threads.
carried: list[contextvars.ContextVar[Any]] = []


def is_of_a_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def _users_frame() -> tuple[traceback.FrameSummary | None, bool]:
    """The innermost frame outside libraries, and whether a library is being imported below it."""
    is_import = False
    for frame, line in traceback.walk_stack(None):
        code = frame.f_code
        if not is_of_a_library(code.co_filename):
            return traceback.FrameSummary(code.co_filename, line, code.co_name), is_import
        is_import |= code.co_name == "<module>"
    return None, is_import


def _outermost_caller() -> traceback.FrameSummary:
    """For an agent that is itself installed as a package: the first frame after the last of ADK's."""
    stack = traceback.extract_stack()
    last = max((n for n, frame in enumerate(stack) if "/google/adk/" in Path(frame.filename).as_posix()), default=-1)
    others = (each for each in stack[last + 1 :] if not each.filename.startswith(str(Path(__file__).parents[1])))
    return next(others, stack[last])


@contextlib.contextmanager
def guarded(by: Guard | None) -> Iterator[None]:
    token = guard.set(by)
    try:
        yield
    finally:
        guard.reset(token)


async def unguarded(items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """For real work that the user has asked for. Its consumer stays guarded."""
    async with contextlib.aclosing(items):
        while True:
            with guarded(None):
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
            yield item


def install() -> None:
    _install_once()
    for package in _NATIVE_CLIENTS.keys() & sys.modules.keys():
        _guard_native_client(package)


@functools.cache
def _install_once() -> None:
    sys.addaudithook(_audit)
    wrap(threading.Thread, "start", guard, _start_thread)
    wrap(concurrent.futures.ThreadPoolExecutor, "submit", guard, _submit)
    wrap(concurrent.futures.ProcessPoolExecutor, "submit", guard, _checked(WayOut.PROCESS))
    wrap(multiprocessing.process.BaseProcess, "start", guard, _checked(WayOut.PROCESS))
    # A client may have connected before the replay began.
    for name in ("send", "sendall"):
        setattr(socket.socket, name, getattr(socket.socket, name))  # The base class is written in C.
        wrap(socket.socket, name, guard, _send)
    for name in ("send", "write"):
        wrap(ssl.SSLSocket, name, guard, _send)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        if (active := guard.get()) and not _stays_inside(event, arguments):
            active.check(_AUDITED[event])
    elif event == "import" and guard.get():
        package = arguments[0].partition(".")[0]
        if package in _NATIVE_CLIENTS and package not in sys.modules:
            with contextlib.suppress(ImportError):
                _guard_native_client(package)


def _stays_inside(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "sqlite3.connect":
        return arguments[0] in ("", ":memory:")
    return event == "socket.sendmsg" and _is_one_of_a_pair(arguments[0])


def _is_one_of_a_pair(end: socket.socket) -> bool:
    """An event loop wakes itself through such a pair."""
    try:
        return not end.getpeername()
    except OSError:
        return False


def _guard_native_client(package: str) -> None:
    module = importlib.import_module(package)
    for name in _NATIVE_CLIENTS[package]:
        *path, last = name.split(".")
        with contextlib.suppress(AttributeError):  # A part that this release lacks connects to nothing.
            wrap(functools.reduce(getattr, path, module), last, guard, _checked(WayOut.CONNECTION))


def _checked(way_out: WayOut) -> Callable[..., Any]:
    def call(active: Guard, original: Any, /, *arguments: Any, **options: Any) -> Any:
        active.check(way_out)
        return original(*arguments, **options)

    return call


def _send(active: Guard, original: Any, end: socket.socket, *arguments: Any, **options: Any) -> Any:
    if not _is_one_of_a_pair(end):
        active.check(WayOut.CONNECTION)
    return original(end, *arguments, **options)


def _carrying(active: Guard, function: Callable[..., T]) -> Callable[..., T]:
    values = {variable: variable.get() for variable in carried}
    values[guard] = dataclasses.replace(active, started_at=_users_frame()[0] or active.started_at)

    def run(*arguments: Any, **options: Any) -> T:
        with contextlib.ExitStack() as stack:
            for variable, value in values.items():
                stack.callback(variable.reset, variable.set(value))
            return function(*arguments, **options)

    return run


def _start_thread(active: Guard, original: Any, thread: Any) -> None:
    """It stays guarded for as long as it lives, or a timer could do its work after the replay."""
    thread.run = _carrying(active, thread.run)
    original(thread)


def _submit(active: Guard, original: Any, pool: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Only this piece of work is guarded. The pool's threads may serve other code too."""
    return contextvars.Context().run(original, pool, _carrying(active, function), *arguments, **options)
