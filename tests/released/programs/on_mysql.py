"""docs/service.md: the drivers that a URL may name for MySQL and MariaDB."""

import asyncio
import sys

from sqlalchemy import make_url

from session_store import ColumnSessionService

URL = make_url(sys.argv[1])
KEY = {"app_name": "shop", "user_id": "alice", "session_id": "42"}


async def main():
    async with ColumnSessionService(URL) as service:
        await service.create_session(**KEY, state={"note": "銀 🙂"})
    for url in [
        URL.set(drivername="mysql+aiomysql", query={"connect_timeout": "5", "charset": "latin1"}),
        URL.set(drivername="mysql+asyncmy"),
        URL.set(drivername="mysql+pymysql", query={"ssl-mode": "PREFERRED"}),
    ]:
        async with ColumnSessionService(url) as service:
            assert (await service.get_session(**KEY)).state == {"note": "銀 🙂"}


asyncio.run(main())
