"""Opens a connection in time. It goes without TLS only where the URL allows that."""

import asyncio
import contextlib
import ssl
import struct
from typing import Any

from session_store.errors import DependencyError

# The flag in a server's greeting that offers TLS.
_OFFERS_TLS = 0x800
_PROBE_SECONDS = 10
_probed: set[str] = set()


class _NoTlsOffered(ConnectionError):
    def __init__(self) -> None:
        super().__init__("TLS is required, but the server offers none")


async def connect(driver: str, tls_is_optional: bool, /, **arguments: Any) -> Any:
    arguments.setdefault("ssl", None)
    if arguments["ssl"] and driver not in _probed:
        await _require_refusal_without_tls(driver)
        _probed.add(driver)
    # The drivers' own limit covers only the TCP connection, and not a server that then stays silent.
    async with asyncio.timeout(float(arguments.get("connect_timeout") or 0) or None):
        try:
            return await _connect(driver, arguments)
        except _NoTlsOffered:
            if not tls_is_optional:
                raise
        return await _connect(driver, arguments | {"ssl": None})


async def _connect(driver: str, arguments: dict[str, Any]) -> Any:
    try:
        return await (_with_aiomysql if driver == "aiomysql" else _with_asyncmy)(arguments)
    except Exception as error:
        # The drivers say only "Can't connect", which would hide a wrong certificate.
        reason = error.__cause__ or error.__context__
        if isinstance(error, _NoTlsOffered) or isinstance(reason, _NoTlsOffered):
            raise _NoTlsOffered from None
        if isinstance(reason, ssl.SSLError):
            raise ConnectionError(f"TLS failed: {reason}") from error
        raise


async def _with_aiomysql(arguments: dict[str, Any]) -> Any:
    import aiomysql  # type: ignore[import-untyped]

    class TlsOnly(aiomysql.Connection):  # type: ignore[misc]
        """aiomysql itself would send the password in the clear."""

        async def _request_authentication(self) -> None:
            if arguments["ssl"] and not self.server_capabilities & _OFFERS_TLS:
                raise _NoTlsOffered
            await super()._request_authentication()

    connection = TlsOnly(**arguments)
    try:
        await connection._connect()
    except asyncio.CancelledError:
        connection.close()
        raise
    return connection


async def _with_asyncmy(arguments: dict[str, Any]) -> Any:
    import asyncmy

    connection: Any = asyncmy.Connection(**arguments)  # type: ignore[no-untyped-call]
    try:
        await connection.connect()
    except asyncio.CancelledError:
        connection.close()
        raise
    except Exception:
        # asyncmy starts the TLS handshake whatever the server offers, and fails in it.
        if arguments["ssl"] and not getattr(connection, "server_capabilities", _OFFERS_TLS) & _OFFERS_TLS:
            raise _NoTlsOffered from None
        raise
    return connection


async def _require_refusal_without_tls(driver: str) -> None:
    """The refusal rests on the driver's insides, so it is tried once on a local stand-in that offers no TLS."""
    received: list[bytes] = []

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        capabilities = struct.pack("<HBHHB", 0xFFFF & ~_OFFERS_TLS, 45, 2, 0x8, 21)
        greeting = (
            b"\x0a8.0.0\0\1\0\0\0saltsalt\0" + capabilities + bytes(10) + b"saltsaltsalt\0mysql_native_password\0"
        )
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(struct.pack("<I", len(greeting)) + greeting)
            received.append(await reader.read(4096))

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server, asyncio.timeout(_PROBE_SECONDS):
        port, context = server.sockets[0].getsockname()[1], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        login = _connect(driver, {"host": "127.0.0.1", "port": port, "user": "probe-user", "ssl": context})
        [outcome] = await asyncio.gather(login, return_exceptions=True)
    if not isinstance(outcome, _NoTlsOffered) or b"probe-user" in b"".join(received):
        raise DependencyError(
            f"This release of {driver} could log in without TLS where TLS is required. "
            f"Upgrade adk-session-store, or install an earlier {driver}."
        )
