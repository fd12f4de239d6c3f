"""A column-based session service for Google ADK 2.x."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from session_store.registration import register, service_from_uri
    from session_store.service import ColumnSessionService

__all__ = ["ColumnSessionService", "register", "service_from_uri"]

# Loaded on first use: importing ADK takes seconds, and the schema commands do without it.
_MODULE_BY_NAME = {
    "ColumnSessionService": "service",
    "register": "registration",
    "service_from_uri": "registration",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
