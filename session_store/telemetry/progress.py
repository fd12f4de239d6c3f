"""Reports the progress of a long job to a callback, or as lines on standard error."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator

from session_store.terminal import printable

# Called with the name of the current step, how many items are done, and how many there are (0 if unknown).
OnProgress = Callable[[str, int, int], None]
# A step whose name starts like this is a wait for a lock, after which the previous step goes on.
WAITING_FOR = "Waiting for "
LINE_EVERY_SECONDS = 5.0


class Progress:
    """Tells a callback the step's name, how much is done and how much there is."""

    def __init__(self, callback: OnProgress | None) -> None:
        self._callback = callback
        self._step, self._done, self._total = "", 0, 0

    def begin(self, step: str, total: int = 0) -> "Progress":
        self._step, self._done, self._total = step, 0, total
        self.advance(0)
        return self

    def blocked_by(self, holders: list[str]) -> None:
        if self._callback is not None:
            self._callback(WAITING_FOR + "; ".join(holders), 0, 0)

    def advance(self, items: int) -> None:
        self._done += items
        if self._callback is not None:
            self._callback(self._step, self._done, max(self._total, self._done))


class ProgressLog:
    """Writes progress to standard error as plain lines."""

    def __init__(self, *, name_steps: bool, clock: Callable[[], float] = time.monotonic) -> None:
        """With `name_steps`, each step gets a line as it begins. Without, a short job writes nothing."""
        self._name_steps = name_steps
        self._clock = clock
        self._guard = threading.Lock()
        self._step, self._wait = "", ""
        self._done, self._total, self._began = 0, 0, 0.0

    def note(self, step: str, done: int, total: int) -> None:
        with self._guard:
            if step.startswith(WAITING_FOR):
                if step != self._wait:
                    _write(f"{step}...")
                self._wait = step
                return
            if step != self._step or done < self._done:
                self._step, self._wait, self._began = step, "", self._clock()
                if self._name_steps:
                    _write(f"{step}...")
            self._done, self._total = done, total

    def write_counts(self) -> None:
        with self._guard:
            if self._step:
                _write(f"{self._step}: {self._counts(self._clock() - self._began)}")

    def _counts(self, seconds: float) -> str:
        done, total = self._done, self._total
        counted = f"{done:,} of {total:,}" if total > done else f"{done:,}"
        if not (done and seconds):
            return f"{counted + ', ' if total else ''}{_duration(seconds)} so far"
        rate = done / seconds
        ahead = f"{_duration((total - done) / rate)} left" if total > done else f"{_duration(seconds)} so far"
        return f"{counted}, {rate:,.1f} a second, {ahead}"


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _write(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logged_progress(*, name_steps: bool = True) -> Iterator[OnProgress]:
    """A thread writes the lines, so that they keep coming during one long statement."""
    log, ended = ProgressLog(name_steps=name_steps), threading.Event()

    def keep_writing() -> None:
        while not ended.wait(LINE_EVERY_SECONDS):
            log.write_counts()

    writer = threading.Thread(target=keep_writing, name="session-store-progress", daemon=True)
    writer.start()
    try:
        yield log.note
    finally:
        ended.set()
        writer.join()
