"""Wraps methods of ADK's classes, so that they act differently only where a context variable is set.

A wrapper is never taken off: a task that hung may wake up long after its caller has gone, and must still meet it.
"""

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

_wrapped: set[tuple[type, str, contextvars.ContextVar[Any]]] = set()
_wrapping = threading.Lock()


def wrap(owner: type, name: str, active: contextvars.ContextVar[Any], replacement: Callable[..., Any]) -> None:
    """While `active` has a value, `replacement` gets that value, the original method, and the method's arguments."""
    with _wrapping:
        owner = next(each for each in owner.__mro__ if name in vars(each))
        if (owner, name, active) in _wrapped:
            return
        found = vars(owner)[name]
        original: Any = found.fget if isinstance(found, property) else found

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if (value := active.get()) is None:
                return original(*arguments, **options)
            return replacement(value, original, *arguments, **options)

        @functools.wraps(original)
        async def coroutine_wrapper(*arguments: Any, **options: Any) -> Any:
            return await wrapper(*arguments, **options)

        chosen: Any = coroutine_wrapper if inspect.iscoroutinefunction(original) else wrapper
        setattr(owner, name, property(chosen) if isinstance(found, property) else chosen)
        _wrapped.add((owner, name, active))
