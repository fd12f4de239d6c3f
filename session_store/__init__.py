"""A column-based session service for Google ADK 2.x."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from session_store.registration import register, service_from_uri
    from session_store.service import ColumnSessionService

__all__ = ["ColumnSessionService", "register", "service_from_uri"]


def __getattr__(name: str) -> Any:
    """Imports on first use: importing ADK takes seconds, and the schema commands do without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from session_store.registration import register, service_from_uri
    from session_store.service import ColumnSessionService

    globals().update(ColumnSessionService=ColumnSessionService, register=register, service_from_uri=service_from_uri)
    return globals()[name]
