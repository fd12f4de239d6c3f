"""Ends a check that would take for ever, as one of a backtracking pattern or of `$ref`s that multiply does."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TookTooLong(BaseException):
    """Not an `Exception`, so that no library takes it for a fault of its own."""


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Only a signal can stop a match of `re`. So there is no limit on Windows, or outside the main thread."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        raise TookTooLong

    earlier = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
