"""Checks once that a private part of ADK behaves as we expect."""

import asyncio
import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import google.adk

from session_store.errors import DependencyError

T = TypeVar("T")
_PATIENCE_SECONDS = 60


class Unexpected(Exception):
    """Raised by a probe, with what it saw."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unexpected(otherwise)


def probe(what: str, other_remedy: str = "") -> Callable[[Callable[[], T]], "functools._lru_cache_wrapper[T]"]:
    """Decorates a check. Its result is kept, and any error in it becomes a `DependencyError` that names `what`."""

    def decorate(check: Callable[[], T]) -> "functools._lru_cache_wrapper[T]":
        @functools.cache
        @functools.wraps(check)
        def checked() -> T:
            try:
                return check()
            except Exception as error:
                raise DependencyError(
                    f"ADK {google.adk.__version__} has changed {what} ({error or type(error).__name__}). "
                    f"Upgrade adk-session-store, or install an earlier ADK{other_remedy}."
                ) from error

        return checked

    return decorate


def run_apart(work: Coroutine[Any, Any, T]) -> T:
    """On a thread and an event loop of its own, so that it can be called from anywhere and sees no caller's context."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread, warnings.catch_warnings(action="ignore"):
        return thread.submit(asyncio.run, asyncio.wait_for(work, _PATIENCE_SECONDS)).result()
