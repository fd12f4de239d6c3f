"""Plugs the service into `adk web`, `adk api_server` and `adk run`."""

import functools
import inspect
from typing import Any

from pydantic import TypeAdapter, ValidationError

from session_store.database.urls import SCHEMES, parse_url
from session_store.errors import InvalidInputError
from session_store.service import ColumnSessionService

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
# ADK passes no options from `services.yaml`, so these may stand in the URL's query.
_TYPE_BY_OPTION: dict[str, type] = {
    **{
        name: parameter.annotation
        for name, parameter in inspect.signature(ColumnSessionService).parameters.items()
        if parameter.annotation in _EXPECTED
    },
    "pool_size": int,
    "max_overflow": int,
    "pool_timeout": float,
    "pool_recycle": int,
    "pool_pre_ping": bool,
}


def service_from_uri(uri: str, *, agents_dir: str | None = None, **options: Any) -> ColumnSessionService:
    """The factory to name in `services.yaml`.

    Args:
        uri: The database's URL, with or without `store+` before it. Its query may hold options, such as
            `?max_depth=50&guard_replies=false`, which win over `options`.
        agents_dir: Ignored. ADK passes it to every factory.
        **options: For `ColumnSessionService`.

    Returns:
        A new service.

    Raises:
        InvalidInputError: The URL or an option cannot be used.
    """
    url = parse_url(uri)
    in_url = {name: _converted(name, text) for name, text in url.query.items() if name in _TYPE_BY_OPTION}
    return ColumnSessionService(url.difference_update_query(in_url) if in_url else uri, **options | in_url)


def _converted(name: str, text: str | tuple[str, ...]) -> Any:
    kind = _TYPE_BY_OPTION[name]
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError:
        raise InvalidInputError(f"In the database URL, give {name} once, as {_EXPECTED[kind]}.") from None


def register(**options: Any) -> None:
    """Call this in `services.py` to make `--session_service_uri store+postgresql://...` work.

    Args:
        **options: For `ColumnSessionService`. They are checked when ADK makes the service.
    """
    from google.adk.cli.service_registry import get_service_registry

    factory = functools.partial(service_from_uri, **options)
    for scheme in SCHEMES:
        get_service_registry().register_session_service(f"store+{scheme}", factory)
