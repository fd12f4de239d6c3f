"""Durable runs: one at a time on a session, and finished by another process after a crash."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from session_store.serving.approvals import approvals_router
    from session_store.serving.run_routes import runs_router

__all__ = ["approvals_router", "runs_router"]
_MODULE_BY_NAME = {"approvals_router": "approvals", "runs_router": "run_routes"}


def __getattr__(name: str) -> Any:
    """A router is imported on first use, so that a runner does not load FastAPI."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"session_store.serving.{_MODULE_BY_NAME[name]}"), name)
