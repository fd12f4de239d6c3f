"""The stores that are compared. Every commit of each one is synced to disk."""

import contextlib
import itertools
import tempfile
import uuid

import aiosqlite
import asyncpg
import sqlalchemy as sa
from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from session_store import ColumnSessionService
from tests import servers

OURS, ADK, BARE, MEMORY = "ColumnSessionService", "DatabaseSessionService", "bare driver", "in memory"
ENCRYPTED = "with keys"
DURABLE, DBOS_ON_ADK, DBOS_ON_OURS = "DurableRunner", "DBOS on ADK's service", "DBOS on ours"
DBOS_UNDECORATED = "DBOS on ours, tools not decorated"


@contextlib.asynccontextmanager
async def empty_database(server_url):
    """On that server, or a SQLite file for None."""
    if server_url is None:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/sessions.db"
        return
    name = f"benchmark_{uuid.uuid4().hex[:12]}"
    await servers.sql(server_url, f"CREATE DATABASE {name}")
    try:
        yield sa.make_url(server_url).set(database=name).render_as_string(hide_password=False)
    finally:
        await servers.sql(server_url, f"DROP DATABASE {name}" + " WITH (FORCE)" * server_url.startswith("postgresql"))


def adk_database(url):
    # With SQLite's default of 5 s, 32 sessions at once end in "database is locked".
    options = {"connect_args": {"timeout": 120}} if url.startswith("sqlite") else {}
    return DatabaseSessionService(url if "+psycopg" in url else servers.with_driver(url), **options)


@contextlib.asynccontextmanager
async def adk_sqlite(url):
    service = SqliteSessionService(sa.make_url(url).database)
    yield service
    await service.close()


@contextlib.asynccontextmanager
async def sqlspec(url):
    from sqlspec.extensions.adk import SQLSpecSessionService

    if url.startswith("sqlite"):
        from sqlspec.adapters.aiosqlite import AiosqliteConfig
        from sqlspec.adapters.aiosqlite.adk import AiosqliteADKStore as Store

        # Its default is NORMAL, which can lose acknowledged commits in a power cut.
        durable = {"pragmas": {"synchronous": "FULL"}}
        config = AiosqliteConfig(connection_config={"database": sa.make_url(url).database}, driver_features=durable)
    else:
        from sqlspec.adapters.asyncpg import AsyncpgConfig
        from sqlspec.adapters.asyncpg.adk import AsyncpgADKStore as Store

        config = AsyncpgConfig(connection_config={"dsn": url, "min_size": 5, "max_size": 15})
    store = Store(config)
    await store.create_tables()
    yield SQLSpecSessionService(store)
    await config.close_pool()


class BareDriver(InMemorySessionService):
    """The limit: one INSERT of the event's JSON, or one SELECT and Pydantic. No state and no staleness check."""

    def __init__(self, execute, fetch):
        super().__init__()
        self._execute, self._fetch = execute, fetch

    _numbers = itertools.count()

    async def append_event(self, session, event):
        row = session.id, next(self._numbers), event.model_dump_json(exclude_none=True)
        await self._execute("INSERT INTO bare VALUES ($1, $2, $3)", *row)
        session.events.append(event)
        return event

    async def get_session(self, *, app_name, user_id, session_id, config=None):
        session = await InMemorySessionService().create_session(
            app_name=app_name, user_id=user_id, session_id=session_id
        )
        rows = await self._fetch("SELECT data FROM bare WHERE session = $1 ORDER BY seq", session_id)
        session.events = [Event.model_validate_json(row[0]) for row in rows]
        return session


@contextlib.asynccontextmanager
async def bare_driver(url):
    table = "CREATE TABLE IF NOT EXISTS bare (session text, seq bigint, data text, PRIMARY KEY (session, seq))"
    if url.startswith("sqlite"):
        async with aiosqlite.connect(sa.make_url(url).database, isolation_level=None) as connection:

            def run(statement, *values):
                return connection.execute_fetchall(statement.replace("$", "?"), values)

            for statement in ("PRAGMA journal_mode=WAL", "PRAGMA synchronous=FULL", table):
                await run(statement)
            yield BareDriver(run, run)
        return

    async def no_reset(connection):
        """asyncpg's own reset would be a second round trip."""

    async with asyncpg.create_pool(url, min_size=5, max_size=15, reset=no_reset) as pool:
        await pool.execute(table)
        yield BareDriver(pool.execute, pool.fetch)


def openers(kind):
    """By name, what opens each store on a URL."""
    found = {OURS: ColumnSessionService, ADK: adk_database}
    if kind in ("mysql", "psycopg"):
        return found
    found |= {"SqliteSessionService": adk_sqlite} if kind == "sqlite" else {}
    return found | {"sqlspec": sqlspec, BARE: bare_driver}
