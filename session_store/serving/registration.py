"""Plugs the service into `adk web`, `adk api_server` and `adk run`."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import click
from pydantic import TypeAdapter, ValidationError

from session_store import adk
from session_store.database.urls import SCHEMES, parse_url
from session_store.errors import DependencyError, InvalidInputError
from session_store.service import ColumnSessionService
from session_store.serving.dotenv_keys import configured_keys

logger = logging.getLogger("session_store")
_NOT_OUR_URI = (
    "Encryption keys or durable runs are configured, but --session_service_uri does not start with store+, so ADK's "
    "own service would go without them. Put store+ before the URI."
)
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
# ADK passes no options from `services.yaml`, so these may stand in the URL's query.
_TYPE_BY_OPTION: dict[str, type] = {
    **{
        name: parameter.annotation
        for name, parameter in inspect.signature(ColumnSessionService).parameters.items()
        if parameter.annotation in _EXPECTED
    },
    "min_attachment_bytes": int,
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
        agents_dir: The folder of agents, which ADK passes. Encryption keys in their `.env` files are used.
        **options: For `ColumnSessionService`.

    Returns:
        A new service.

    Raises:
        InvalidInputError: The URL or an option cannot be used.
    """
    url = parse_url(uri)
    if options.get("encryption_keys") is None:
        options["encryption_keys"] = configured_keys(agents_dir)
    in_url = {name: _converted(name, text) for name, text in url.query.items() if name in _TYPE_BY_OPTION}
    return ColumnSessionService(url.difference_update_query(in_url) if in_url else uri, **options | in_url)


def _converted(name: str, text: str | tuple[str, ...]) -> Any:
    kind = _TYPE_BY_OPTION[name]
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError:
        raise InvalidInputError(f"In the database URL, give {name} once, as {_EXPECTED[kind]}.") from None


def register(*, durable: bool | Mapping[str, Any] = False, **options: Any) -> None:
    """Call this in `services.py` to make `--session_service_uri store+postgresql://...` work.

    ADK's HTTP API then answers a refused reply with 409 or 422. A later call replaces an earlier one.

    Args:
        durable: Whether ADK's server uses `DurableRunner` and recovers abandoned runs. A dict holds that runner's
            options, such as `{"lease_seconds": 10}`. They are checked when the server starts.
        **options: For `ColumnSessionService`. They are checked when ADK makes the service.

    Raises:
        DependencyError: `durable` is set, and ADK has changed its server.
        SystemExit: Under `adk run`, keys are configured and the URI does not start with `store+`. ADK's server refuses
            that at its start, and also `durable` with such a URI.
    """
    from google.adk.cli.service_registry import get_service_registry

    def factory(uri: str, **from_adk: Any) -> ColumnSessionService:
        # ADK only logs an error in `services.py`. One that is raised here stops the server.
        _extend_server(durable, options)
        return service_from_uri(uri, **options | from_adk)

    for scheme in SCHEMES:
        get_service_registry().register_session_service(f"store+{scheme}", factory)
    _extend_server(durable, options)
    command = click.get_current_context(silent=True)
    if command and command.command.name == "run" and "session_service_uri" in command.params:
        is_ours = (command.params["session_service_uri"] or "").startswith("store+")
        if not is_ours and _has_keys(options, None):
            raise SystemExit(_NOT_OUR_URI)  # ADK would only log any other error here.


def _has_keys(options: Mapping[str, Any], agents_dir: str | None) -> bool:
    given = options.get("encryption_keys")
    return bool(configured_keys(agents_dir) if given is None else given)


def _extend_server(durable: bool | Mapping[str, Any], options: Mapping[str, Any]) -> None:
    if durable is False and not adk.server_is_imported() and not _has_keys(options, None):
        return  # `adk run` has no server, and need not import one.
    from session_store.serving.adk_server import extend

    def extend_or_refuse(server: Any, app: Any) -> None:
        if isinstance(server.session_service, ColumnSessionService):
            extend(server, app, durable=durable)
        elif durable is not False or _has_keys(options, server.agents_dir):
            raise InvalidInputError(_NOT_OUR_URI)

    try:
        adk.on_server_app(extend_or_refuse)
    except DependencyError as error:
        if durable is not False:
            raise
        logger.warning("A refused reply will have the HTTP status 500. %s", error)
