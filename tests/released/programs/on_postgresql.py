"""A store in a PostgreSQL schema of its own: URLs, and `--schema` on each command that takes it."""

import asyncio
import sys

from google.adk.sessions import DatabaseSessionService
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, DurableRunner, legacy
from tests.released.programs.agents.shop.agent import root_agent, send
from tests.released.shell import command, report

URL = make_url(sys.argv[1])
IN_SCHEMA = f"--schema agents {sys.argv[1]}"
OLD = {"app_name": "shop", "user_id": "bob", "session_id": "old"}


async def write_with_adk():
    settings = {"server_settings": {"search_path": "agents"}}
    engine = create_async_engine(URL.set(drivername="postgresql+asyncpg"), connect_args=settings)
    async with engine.begin() as connection:
        await connection.execute(text("CREATE SCHEMA agents"))
    await engine.dispose()
    theirs = DatabaseSessionService(engine.url.render_as_string(hide_password=False), connect_args=settings)
    await theirs.create_session(**OLD, state={"cart": 1})
    await theirs.close()


async def with_each_url():
    status = await legacy.status(f"{sys.argv[1]}?schema=agents")
    assert (status.phase, status.schema, status.owner) == ("finished", "agents", URL.username)
    libpq = {"application_name": "shop", "connect_timeout": "5", "sslmode": "prefer", "keepalives_idle": "30"}
    for url, options in [
        (URL.set(drivername="postgres", query={"schema": "agents", "pgbouncer": "true"}), {}),
        (URL.set(drivername="postgresql+psycopg2", query=libpq), {"schema": "agents", "pgbouncer": True}),
        (URL.set(drivername="postgresql+psycopg"), {"schema": "agents", "pool_size": 2, "max_overflow": 0}),
        (URL, {"schema": "agents", "connect_args": {"command_timeout": 30}, "create_tables": False}),
    ]:
        async with ColumnSessionService(url, **options) as service:
            assert (await service.get_session(**OLD)).state == {"cart": 1}
    async with ColumnSessionService(URL, schema="agents") as service:
        runner = DurableRunner(app_name="shop", node=root_agent, session_service=service, auto_create_session=True)
        await send(runner, "42", "500")


asyncio.run(write_with_adk())
assert report(f"status {IN_SCHEMA}")["counts"]["sessions"] == 1
assert report(f"upgrade --live --adk-version 2.0 {IN_SCHEMA}")["phase"] == "live"
assert report(f"rollback --adk-version 2.0 {IN_SCHEMA}")["phase"] == "rolled_back"
command(f"upgrade --live --adk-version 2.0 {IN_SCHEMA}")
assert report(f"finish {IN_SCHEMA}")["phase"] == "finished"
asyncio.run(with_each_url())
assert report(f"verify {IN_SCHEMA}")["ok"]
assert report(f"drop-legacy --yes {IN_SCHEMA}")["phase"] == "dropped"

session = "--app shop --user alice --session 42"
assert [len(report(f"{listing} {IN_SCHEMA}")[listing]) for listing in ("sessions", "runs")] == [2, 1]
assert len(report(f"pending {IN_SCHEMA}")["interrupts"]) == 1
assert "Refund 500?" in command(f"show {session} {IN_SCHEMA}")
assert report(f"dismiss {session} --interrupt ask-1 {IN_SCHEMA}")["status"] == "dismissed"
assert report(f"stats {IN_SCHEMA}")["apps"][0]["sessions"] == 2
assert list(report(f"rekey --dry-run {IN_SCHEMA}")["rows"]) == ["clear"]
assert report(f"export {IN_SCHEMA} backup.jsonl")["sessions"] == 2
assert report(f"erase-user --user bob --yes {IN_SCHEMA}")["sessions"] == 1
assert report(f"prune --older-than 0s {IN_SCHEMA}")["sessions"] == 1
assert report(f"import {IN_SCHEMA} backup.jsonl")["sessions"] == 2
command(f"distribute --sql {IN_SCHEMA}", status=1)  # This server has no Citus.
