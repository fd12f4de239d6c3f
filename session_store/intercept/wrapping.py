"""Wraps methods of ADK's classes, so that they act differently only where a context variable is set.

A wrapper is never taken off: a task that hung may wake up long after its caller has gone, and must still meet it.
"""

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

# The variable that each of our wrappers looks at.
_ACTIVE = "_session_store_active"
_wrapping = threading.RLock()


def wrap(owner: Any, name: str, active: contextvars.ContextVar[Any], replacement: Callable[..., Any]) -> None:
    """While `active` has a value, `replacement` gets that value, the original method, and the method's arguments.

    `owner` is a class or a module.
    """
    with _wrapping:
        getattr(owner, name)  # For an error that names it.
        owner = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
        found = vars(owner)[name]
        original: Any = found.fget if isinstance(found, property) else found

        if active in getattr(original, _ACTIVE, ()):
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if (value := active.get()) is None:
                return original(*arguments, **options)
            return replacement(value, original, *arguments, **options)

        @functools.wraps(original)
        async def coroutine_wrapper(*arguments: Any, **options: Any) -> Any:
            return await wrapper(*arguments, **options)

        chosen: Any = coroutine_wrapper if inspect.iscoroutinefunction(original) else wrapper
        setattr(chosen, _ACTIVE, (active, *getattr(original, _ACTIVE, ())))
        setattr(owner, name, property(chosen) if isinstance(found, property) else chosen)


def wrap_in_subclasses(
    base: type, name: str, active: contextvars.ContextVar[Any], replacement: Callable[..., Any]
) -> None:
    """As `wrap`, for every class below `base`, also one that is defined later or has the method from a mixin."""
    earlier = vars(base).get("__init_subclass__")

    def wrap_if_there(cls: type) -> None:
        if hasattr(cls, name):
            wrap(cls, name, active, replacement)

    def wrap_new_class(cls: type, /, **options: Any) -> None:
        (earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__)(**options)  # type: ignore[arg-type]
        wrap_if_there(cls)

    base.__init_subclass__ = classmethod(wrap_new_class)  # type: ignore[assignment, method-assign]
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
        wrap_if_there(each)
