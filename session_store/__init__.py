"""A column-based session service for Google ADK 2.x."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from session_store.runs.idempotency import idempotency_key
    from session_store.runs.options import Deadline
    from session_store.runs.runner import DurableRunner
    from session_store.service import ColumnSessionService
    from session_store.serving.registration import register, service_from_uri
    from session_store.storage.compacted.shortlist import SinceCompaction
    from session_store.storage.runs.run_rows import RunInfo

__all__ = [
    "ColumnSessionService",
    "Deadline",
    "DurableRunner",
    "RunInfo",
    "SinceCompaction",
    "idempotency_key",
    "register",
    "service_from_uri",
]


# Imported on first use: ADK takes seconds to import, and the schema commands do without it.
_MODULE_BY_NAME = {
    "ColumnSessionService": "service",
    "Deadline": "runs.options",
    "DurableRunner": "runs.runner",
    "RunInfo": "storage.runs.run_rows",
    "SinceCompaction": "storage.compacted.shortlist",
    "idempotency_key": "runs.idempotency",
    "register": "serving.registration",
    "service_from_uri": "serving.registration",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
