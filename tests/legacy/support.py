"""Databases that real ADK releases wrote, and what they must hold after an upgrade."""

import json
import pickle
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from google.adk.events import Event, EventActions
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService
from tests.citus import clusters
from tests.servers import sql, with_driver

FIXTURES = Path(__file__).parent / "fixtures"
OLD_TABLES = ("events", "sessions", "user_states", "app_states")
PICKLED = {"sqlite": "1.14.0-sqlite", "postgresql": "1.17.0-postgresql", "mysql": "1.16.0-mariadb"}
WITH_JSON = {"sqlite": "1.28.0-sqlite", "postgresql": "1.22.0-postgresql", "mysql": "1.40.0-mariadb"}


def kind_of(url):
    return sa.make_url(url).get_backend_name().replace("mariadb", "mysql")


async def restore(name, url):
    """Loads a fixture's dump, and returns its truth."""
    if url in clusters.SHARDED_STORES:
        pytest.skip("ADK's own tables never stand beside a sharded store")
    dump = (FIXTURES / name / "dump.sql").read_bytes()
    if kind_of(url) == "sqlite":
        with closing(sqlite3.connect(sa.make_url(url).database)) as connection:
            connection.executescript(dump.decode())
    else:
        engine = create_async_engine(with_driver(url), isolation_level="AUTOCOMMIT")
        async with engine.connect() as connection:
            driver = (await connection.get_raw_connection()).driver_connection
            if kind_of(url) == "postgresql":
                await driver.execute(dump.decode())
            else:
                if not engine.dialect.is_mariadb:  # MySQL's name for the same collation.
                    dump = dump.replace(b"utf8mb4_nopad_bin", b"utf8mb4_0900_bin")
                async with driver.cursor() as cursor:
                    for statement in dump.partition(b"\n")[2].split(b";\n")[:-1]:
                        await cursor.execute(statement)
        await engine.dispose()
    return read_truth(FIXTURES / name / "expected.json")


def read_truth(path):
    """The writer dumped auth schemes by field name. ADK's models only recognise them by alias."""
    return json.loads(path.read_bytes().replace(b'"type_":', b'"type":').replace(b'"in_":', b'"in":'))


def key_of(session):
    return {"app_name": session["app_name"], "user_id": session["user_id"], "session_id": session["id"]}


def comparable(event):
    dumped = event.model_dump(mode="json", exclude_none=True, exclude={"timestamp"}, serialize_as_any=True)
    return dumped | {"long_running_tool_ids": sorted(event.long_running_tool_ids or ())}


async def assert_holds(url, truth, written_on=None):
    async with ColumnSessionService(url, create_tables=False) as service:
        for expected in truth["sessions"]:
            session = await service.get_session(**key_of(expected))
            assert json.dumps(session.state, sort_keys=True) == json.dumps(expected["state"], sort_keys=True)
            found, wanted = session.events, [Event.model_validate(event) for event in expected["events"]]
            assert [e.timestamp for e in found] == pytest.approx([e.timestamp for e in wanted], abs=1.1e-6, rel=0)
            if kind_of(written_on or url) == "mysql":  # It keeps nothing that tells the order of a tie.
                found, wanted = (
                    sorted(events, key=lambda e: (round(e.timestamp, 5), e.id)) for events in (found, wanted)
                )
            assert list(map(comparable, found)) == list(map(comparable, wanted))
        for app in {session["app_name"] for session in truth["sessions"]}:
            listed = (await service.list_sessions(app_name=app)).sessions
            assert len(listed) == sum(session["app_name"] == app for session in truth["sessions"])


async def old_rows(url):
    return {table: sorted(map(repr, await sql(url, f"SELECT * FROM {table}"))) for table in OLD_TABLES}


async def table_names(url):
    engine = create_async_engine(with_driver(url))
    async with engine.connect() as connection:
        names = await connection.run_sync(lambda sync: sa.inspect(sync).get_table_names())
    await engine.dispose()
    return set(names)


async def old_append(url, session, text="late", when="2027-01-01 00:00:00", actions=None, id=None):
    """Inserts an event as a pickling release does, without touching the session's row. Returns its id."""
    id = id or str(uuid.uuid4())
    await sql(
        url,
        "INSERT INTO events (id, app_name, user_id, session_id, invocation_id, author, timestamp, actions, content) "
        f"VALUES (:id, :app_name, :user_id, :session_id, 'late', 'user', '{when}', :actions, :content)",
        **key_of(session),
        id=id,
        actions=actions or pickled(),
        content=json.dumps({"role": "user", "parts": [{"text": text}]}),
    )
    return id


def pickled(**fields):
    actions = EventActions.model_construct(**fields)
    actions.__dict__.pop("transfer_reason", None)
    return pickle.dumps(actions)
