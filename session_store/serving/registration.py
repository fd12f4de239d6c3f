"""Plugs the service into `adk web`, `adk api_server` and `adk run`."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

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
    "durable": bool,
    "reply_quiet_period": float,
    "min_attachment_bytes": int,
    "pool_size": int,
    "max_overflow": int,
    "pool_timeout": float,
    "pool_recycle": int,
    "pool_pre_ping": bool,
}


class _Registration(NamedTuple):
    durable: bool | Mapping[str, Any] | None
    options: Mapping[str, Any]

    def needs_our_service(self, agents_dir: str | None) -> bool:
        return self.durable not in (None, False) or _has_keys(self.options, agents_dir)


# The last call of `register`. Its `durable` also holds for a service that `services.yaml` names.
_registration: _Registration | None = None


def service_from_uri(uri: str, *, agents_dir: str | None = None, **options: Any) -> ColumnSessionService:
    """The factory to name in `services.yaml`. ADK's server is then durable, as with `register`.

    Args:
        uri: The database's URL, with or without `store+` before it. Its query may hold options, such as
            `?max_depth=50&guard_replies=false`, which win over `options`, and `durable=false`.
        agents_dir: The folder of agents, which ADK passes. Encryption keys in their `.env` files are used.
        **options: For `ColumnSessionService`.

    Returns:
        A new service.

    Raises:
        InvalidInputError: The URL or an option cannot be used.
        DependencyError: Runs would be durable, and ADK has changed its server.
    """
    url = parse_url(uri)
    if options.get("encryption_keys") is None:
        options["encryption_keys"] = configured_keys(agents_dir)
    in_url = {name: _converted(name, text) for name, text in url.query.items() if name in _TYPE_BY_OPTION}
    database = url.difference_update_query(in_url) if in_url else uri
    durable_in_url = in_url.pop("durable", None)
    # ADK calls this just before it builds its server. An error here stops the start, unlike one in `services.py`.
    if agents_dir is not None and adk.server_is_imported() and not _adk_run():
        _extend_server(durable_in_url, is_our_uri=True)
    return ColumnSessionService(database, **options | in_url)


def _converted(name: str, text: str | tuple[str, ...]) -> Any:
    kind = _TYPE_BY_OPTION[name]
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError:
        raise InvalidInputError(f"In the database URL, give {name} once, as {_EXPECTED[kind]}.") from None


def register(*, durable: bool | Mapping[str, Any] | None = None, **options: Any) -> None:
    """Call this in `services.py` to make `--session_service_uri store+postgresql://...` work.

    With such a URI, ADK's server uses `DurableRunner`, recovers abandoned runs, has the routes of `runs_router`, and
    gives a refused message its status. A later call replaces an earlier one.

    Args:
        durable: False keeps ADK's own runner. A dict holds the durable runner's options, such as
            `{"lease_seconds": 10}`, which are checked when the server starts. With True or a dict, a server whose URI
            lacks `store+` does not start.
        **options: For `ColumnSessionService`. They are checked when ADK makes the service.

    Raises:
        DependencyError: `durable` is True or a dict, and ADK has changed its server. By default, that stops the start
            of a server with a `store+` URI.
        SystemExit: Under `adk run`, keys are configured and the URI does not start with `store+`. ADK's server refuses
            that at its start.
    """
    from google.adk.cli.service_registry import get_service_registry

    def factory(uri: str, **from_adk: Any) -> ColumnSessionService:
        return service_from_uri(uri, **options | from_adk)

    global _registration
    _registration = _Registration(durable, options)
    for scheme in SCHEMES:
        get_service_registry().register_session_service(f"store+{scheme}", factory)
    if command := _adk_run():
        is_ours = (command.params["session_service_uri"] or "").startswith("store+")
        if not is_ours and _has_keys(options, None):
            raise SystemExit(_NOT_OUR_URI)  # ADK would only log any other error here.
    elif adk.server_is_imported() or _registration.needs_our_service(None):
        _extend_server(None, is_our_uri=False)


def _adk_run() -> click.Context | None:
    """The command, if it is `adk run`, which has no server."""
    context = click.get_current_context(silent=True)
    if context and context.command.name == "run" and "session_service_uri" in context.params:
        return context if context.command.callback.__module__.startswith("google.adk.") else None
    return None


def _has_keys(options: Mapping[str, Any], agents_dir: str | None) -> bool:
    given = options.get("encryption_keys")
    return bool(configured_keys(agents_dir) if given is None else given)


def _extend_server(durable_in_url: bool | None, *, is_our_uri: bool) -> None:
    from session_store.serving.adk_server import extend

    registration = _registration
    asked = registration.durable if registration else None
    if durable_in_url is False or (durable_in_url and asked is False):
        asked = durable_in_url

    def extend_or_refuse(server: Any, app: Any) -> None:
        if isinstance(server.session_service, ColumnSessionService):
            extend(server, app, durable=True if asked is None else asked)
        elif registration and registration.needs_our_service(server.agents_dir):
            raise InvalidInputError(_NOT_OUR_URI)

    try:
        adk.on_server_app(extend_or_refuse)
    except DependencyError as error:
        if asked is False:
            logger.warning("A refused reply will have the HTTP status 500. %s", error)
        elif is_our_uri or asked is not None:
            raise
