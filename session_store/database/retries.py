"""Which failures are tried again, and for how long."""

import enum
import random
import time

DEFAULT_RECONNECT_PATIENCE = 30.0
# After a restart of the server every pooled connection is dead, and each one costs an attempt.
_MAX_QUICK_ATTEMPTS = 40
_LOCK_PATIENCE_SECONDS = 300


class Failure(enum.Enum):
    DISCONNECT = enum.auto()
    # A deadlock, a key that a concurrent writer inserted first, or a cached plan that is out of date.
    RACE = enum.auto()
    LOCK_TIMEOUT = enum.auto()
    # The server is starting, stopping or full, or cannot be reached though it could before.
    UNAVAILABLE = enum.auto()
    # The server takes no writes. After a switchover, a new connection finds one that does.
    READ_ONLY = enum.auto()
    # The server refuses the user, the password or the database's name.
    DENIED = enum.auto()
    NO_TABLE = enum.auto()
    OTHER = enum.auto()


class Disconnected(Exception):
    """Raised from a driver's error when the connection died under it."""


class Conflict(Exception):
    """Raised by work that has lost a race with another writer, and must start again."""


class CannotConnect(Exception):
    """Raised from a driver's error when no connection could be made."""


class Retries:
    """The attempts of one operation."""

    def __init__(self, reconnect_patience: float, *, waits_for_locks: bool) -> None:
        self._reconnect_patience = reconnect_patience
        self._lock_patience = _LOCK_PATIENCE_SECONDS if waits_for_locks else 0
        self._started = time.monotonic()
        self._quick = self._slow = 0

    def pause_after(self, failure: Failure) -> float | None:
        """Seconds until the next attempt, or None to give up."""
        if failure in (Failure.DISCONNECT, Failure.RACE, Failure.READ_ONLY) and self._quick < _MAX_QUICK_ATTEMPTS:
            self._quick += 1
            return random.uniform(0, 0.002 * self._quick)
        self._slow += 1
        if failure is Failure.LOCK_TIMEOUT:
            return self._within(self._lock_patience, min(0.2 * self._slow, 2))
        if failure in (Failure.UNAVAILABLE, Failure.DISCONNECT):
            return self._within(self._reconnect_patience, min(0.02 * self._slow, 0.5))
        return None

    def _within(self, patience: float, pause: float) -> float | None:
        left = self._started + patience - time.monotonic()
        return min(random.uniform(0.5, 1) * pause, left) if left > 0 else None
