"""docs/sql.md: each recipe for this database, as it stands there."""

import asyncio
import re
import sys

from google.adk.events import Event
from google.adk.runners import Runner
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService
from tests.released.programs.agents.shop.agent import help_desk, root_agent, send
from tests.released.shell import release

URL = make_url(sys.argv[1])
DATABASES = {
    "sqlite": ("SQLite", "aiosqlite"),
    "postgresql": ("PostgreSQL", "asyncpg"),
    "mysql": ("MariaDB", "aiomysql"),
}
NAME, DRIVER = DATABASES[URL.get_backend_name()]
RECIPES = dict(re.findall(r"^### ([^\n]*).*?^```sql\n(.*?)^```", (release() / "docs/sql.md").read_text(), re.M | re.S))


async def main():
    async with ColumnSessionService(URL) as service:
        options = {"app_name": "shop", "session_service": service, "auto_create_session": True}
        await send(Runner(node=root_agent, **options), "1", "500")
        await send(Runner(agent=help_desk(), **options), "2", "Where is my order?")
        session = await service.create_session(app_name="shop", user_id="alice")
        await service.append_event(session, Event(node_path="refunds@1/refund@1", error_code="Declined"))

    engine = create_async_engine(URL.set(drivername=f"{URL.get_backend_name()}+{DRIVER}"))
    async with engine.connect() as connection:

        async def rows(recipe):
            found = await connection.exec_driver_sql(RECIPES[recipe], execution_options={"no_parameters": True})
            return [tuple(each.strip() if isinstance(each, str) else each for each in row) for row in found]

        assert await rows("Routes taken") == [("refunds@1/check@1", '"large"', 1)]
        assert await rows("Failing nodes") == [("refunds@1/refund@1", "Declined", 1)]
        assert [row[:2] for row in await rows("Oldest open approvals")] == [("refunds@1/ask@1", "input")]
        assert await rows("Encrypted events") == []
        tokens, calls = await rows(f"Tokens on {NAME}"), await rows(f"Tool calls on {NAME}")
        assert [sum(row[column] for row in tokens) for column in (3, 4, 5)] == [20, 4, 24]
        assert sorted(row[2:] for row in calls) == [("adk_request_input", 1), ("find_order", 1)]
    await engine.dispose()


asyncio.run(main())
