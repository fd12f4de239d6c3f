"""Connects with asyncpg as libpq would: with a timeout for each host, and with TCP keepalives."""

import contextlib
import socket
from typing import Any

import asyncpg

from session_store.database.urls import is_on
from session_store.errors import DependencyError

# The level, the option and its value, as `setsockopt` takes them.
SocketOption = tuple[int, int, int]
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_TRY_THE_NEXT_HOST = (
    OSError,
    asyncpg.OperatorInterventionError,
    asyncpg.PostgresConnectionError,
    asyncpg.TargetServerAttributeNotMatched,
)


def take_socket_options(query: dict[str, str]) -> list[SocketOption]:
    """Removes them from `query`. As in libpq, 0 means the system's default, and what the system lacks is skipped."""
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(is_on("keepalives", query.pop("keepalives", "1"))))]
    for parameter, constant in _TCP_OPTIONS.items():
        value = query.pop(parameter, "0")
        if not value.isdecimal():
            raise ValueError(f"{parameter} must be a whole number")
        if int(value) and hasattr(socket, constant):
            options.append((socket.IPPROTO_TCP, getattr(socket, constant), int(value)))
    return options


async def connect(socket_options: list[SocketOption], **arguments: Any) -> Any:
    connection = await _connect_to_first_fitting_host(arguments)
    try:
        opened = _socket_of(connection)
        if opened.family in (socket.AF_INET, socket.AF_INET6):
            for option in socket_options:
                opened.setsockopt(*option)
    except BaseException:
        connection.terminate()
        raise
    return connection


def _socket_of(connection: Any) -> Any:
    """asyncpg has no public way to it. Going on without keepalives would let a dead server go unnoticed."""
    with contextlib.suppress(AttributeError):
        opened = connection._transport.get_extra_info("socket")
        if opened.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM:
            return opened
    raise DependencyError(
        f"asyncpg {asyncpg.__version__} has changed where it keeps its socket, so TCP keepalives cannot be set. "
        "Upgrade adk-session-store, or install an earlier asyncpg."
    )


async def _connect_to_first_fitting_host(arguments: dict[str, Any]) -> Any:
    """asyncpg has one timeout for all hosts, so a silent first host would hide the others."""
    hosts, ports = arguments.get("host"), arguments.get("port")
    compares_hosts = arguments.get("target_session_attrs") == "prefer-standby"
    if isinstance(hosts, list) and isinstance(ports, list) and not compares_hosts:
        *earlier, arguments = (
            arguments | {"host": host, "port": port} for host, port in zip(hosts, ports, strict=True)
        )
        for attempt in earlier:
            with contextlib.suppress(*_TRY_THE_NEXT_HOST):
                return await asyncpg.connect(**attempt)
    return await asyncpg.connect(**arguments)
