"""Plugs the service into `adk web`, `adk api_server` and `adk run`."""

from typing import Any

from session_store.database.urls import SCHEMES
from session_store.service import ColumnSessionService


def service_from_uri(uri: str, *, agents_dir: str | None = None, **options: Any) -> ColumnSessionService:
    """The factory to name in `services.yaml`.

    Args:
        uri: The database's URL, with or without `store+` before it.
        agents_dir: Ignored. ADK passes it to every factory.
        **options: For `ColumnSessionService`.

    Returns:
        A new service.

    Raises:
        InvalidInputError: The URL or an option cannot be used.
    """
    return ColumnSessionService(uri, **options)


def register() -> None:
    """Call this in `services.py` to make `--session_service_uri store+postgresql://...` work."""
    from google.adk.cli.service_registry import get_service_registry

    for scheme in SCHEMES:
        get_service_registry().register_session_service(f"store+{scheme}", service_from_uri)
