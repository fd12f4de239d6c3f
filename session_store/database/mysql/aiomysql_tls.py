"""aiomysql logs in without TLS when the server offers none, though TLS was asked for. This connection refuses."""

from typing import Any

import aiomysql  # type: ignore[import-untyped]
from pymysql.constants import CLIENT, CR  # type: ignore[import-untyped]


class _TlsOnlyConnection(aiomysql.Connection):  # type: ignore[misc]
    async def _request_authentication(self) -> None:
        if self._ssl_context and not self.server_capabilities & CLIENT.SSL:
            raise aiomysql.OperationalError(CR.CR_SSL_CONNECTION_ERROR, "TLS is required, but the server offers none")
        await super()._request_authentication()


async def connect(**arguments: Any) -> Any:
    connection = _TlsOnlyConnection(**arguments)
    await connection._connect()
    return connection
