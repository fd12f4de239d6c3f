"""Durable runs: one at a time on a session, and finished by another process after a crash."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from session_store.serving.approvals import approvals_router

__all__ = ["approvals_router"]


def __getattr__(name: str) -> Any:
    """The router is imported on first use, so that a runner does not load FastAPI."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("session_store.serving.approvals").approvals_router
