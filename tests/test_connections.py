"""URLs, engines, event loops and lost connections."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from google.adk.sessions import Session
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from session_store.errors import DatabaseError
from tests.relay import Relay
from tests.servers import sql, with_driver
from tests.support import KEY, asks, reply_to, said, texts


async def converse(service, session_id="s1"):
    key = KEY | {"session_id": session_id}
    session = await service.create_session(**key)
    await asyncio.gather(*(service.append_event(session, said(str(n), state={"user:n": n})) for n in range(5)))
    assert texts(await service.get_session(**key)) == list("01234")


BACKENDS = """SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' ORDER BY backend_start LIMIT 1"""


async def test_a_hosting_providers_url_works(postgresql_url):
    url = postgresql_url.replace("postgresql://", "postgres://")
    async with ColumnSessionService(f"{url}?sslmode=disable&connect_timeout=5&application_name=shop") as service:
        await converse(service)
        assert await sql(postgresql_url, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'shop'")


async def test_sslmode_reaches_the_driver(postgresql_url, tmp_path):
    service = ColumnSessionService(f"{postgresql_url}?sslmode=verify-full&sslrootcert={tmp_path}/absent.pem")
    with pytest.raises(DatabaseError, match="Cannot connect"):
        await service.prepare_tables()


async def test_schemas_keep_two_stores_apart(postgresql_url):
    for schema in ("tenant", 'Odd "one"; %s :x'):
        async with ColumnSessionService(postgresql_url, schema=schema) as service:
            await converse(service)
    found = await sql(postgresql_url, "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'store%'")
    assert sorted(found) == [('Odd "one"; %s :x',), ("tenant",)]


async def test_the_callers_engine_stays_theirs(url):
    engine = create_async_engine(with_driver(url), pool_size=1, max_overflow=0, isolation_level="AUTOCOMMIT")
    pool = engine.pool
    async with ColumnSessionService(db_engine=engine) as service:
        await converse(service)
    assert engine.pool is pool
    async with engine.connect() as connection:
        assert await connection.scalar(sa.text("SELECT count(*) FROM store_events")) == 5
    await engine.dispose()


def test_threads_with_their_own_loops_share_a_service(url):
    service = ColumnSessionService(url)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: asyncio.run(converse(service, f"s{n}")), range(6)))
    assert len(asyncio.run(service.list_sessions(app_name="shop")).sessions) == 6


def test_no_connection_outlives_its_loop(postgresql_url):
    service = ColumnSessionService(postgresql_url)
    for turn in range(3):
        asyncio.run(converse(service, f"s{turn}"))
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    assert asyncio.run(sql(postgresql_url, "SELECT pg_sleep(0.2)", f"{others} AND usename IS NOT NULL")) == []


@pytest.mark.parametrize("url", ["sqlite:///:memory:", "sqlite+aiosqlite://"])
def test_a_database_in_memory_lasts_across_loops(url):
    service = ColumnSessionService(url)
    for turn in range(2):
        asyncio.run(converse(service, f"s{turn}"))
    assert len(asyncio.run(service.list_sessions(app_name="shop")).sessions) == 2
    asyncio.run(service.close())


async def test_sqlite_commits_are_durable(sqlite_url):
    async with ColumnSessionService(sqlite_url, pool_size=1, max_overflow=0) as service:
        await converse(service)
        async with service.db_engine.connect() as connection:
            settings = [await connection.scalar(sa.text(f"PRAGMA {name}")) for name in ("journal_mode", "synchronous")]
    assert settings == ["wal", 2]


@pytest.mark.filterwarnings("error:.*never awaited", "error::pytest.PytestUnraisableExceptionWarning")
async def test_an_append_whose_acknowledgement_is_lost_succeeds_once(postgresql_url):
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url) as service:
        session = await service.create_session(**KEY)
        await service.append_event(session, said("one"))
        relay.lose_next_answer = True
        await service.append_event(session, said("two"))
        await service.append_event(session, said("three"))
        assert texts(session) == texts(await service.get_session(**KEY)) == ["one", "two", "three"]


@pytest.mark.parametrize("moment", ["checkout", "reset", "checkin"])
async def test_a_listener_on_the_pool_may_run_statements(postgresql_url, moment):
    def listener(connection, *_):
        cursor = connection.cursor()
        cursor.execute("SELECT 7")
        answers.append(cursor.fetchone()[0])
        connection.rollback()

    async with ColumnSessionService(postgresql_url) as service:
        session, answers = await service.create_session(**KEY), []
        [before] = await sql(postgresql_url, BACKENDS)
        sa.event.listen(service.db_engine.sync_engine, moment, listener)
        await service.append_event(session, said("one"))
        assert (answers, await sql(postgresql_url, BACKENDS)) == ([7], [before])


async def test_a_resent_batch_may_have_grown(service, session):
    before = session.model_copy(deep=True)
    batch = [said("one"), said("two"), said("three")]
    await service.append_events(session, batch[:2])
    await service.append_events(before, batch)
    assert texts(before) == texts(await service.get_session(**KEY)) == ["one", "two", "three"]


async def test_a_handle_parsed_from_json_appends_only_while_current(service, session):
    await service.append_event(session, said("one", timestamp=5))
    current, overtaken = (Session.model_validate_json(session.model_dump_json()) for _ in range(2))
    await service.append_event(current, said("two", timestamp=5))
    with pytest.raises(StaleSessionError):
        await service.append_event(overtaken, said("three", timestamp=5))
    assert texts(await service.get_session(**KEY)) == ["one", "two"]


async def test_cancelling_an_append_that_waits_for_a_lock_writes_nothing(postgresql_url):
    async with ColumnSessionService(postgresql_url) as service:
        session = await service.create_session(**KEY)
        async with service.db_engine.begin() as blocker:
            await blocker.execute(sa.text("SELECT 1 FROM store_sessions FOR UPDATE"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(service.append_event(session, said("lost")), 0.1)
        await service.append_event(session, said("kept"))
        assert texts(await service.get_session(**KEY)) == ["kept"]


async def test_round_trips_of_each_operation(postgresql_url):
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url) as service:

        async def counted(name, operation):
            before = relay.round_trips
            result = await operation
            trips[name] = relay.round_trips - before
            return result

        for _ in ("preparing the statements", "counting"):
            trips = {}
            session = await counted("create", service.create_session(**KEY, state={"own": 0, "user:k": 0}))
            await counted("append", service.append_event(session, said("hi")))
            delta = {"own": 1, "user:k": 2, "app:k": 3}
            await counted("append with state", service.append_event(session, Event(state=delta)))
            await counted("batch", service.append_events(session, [said(str(n)) for n in range(20)]))
            await counted("ask", service.append_event(session, question := asks("q")))
            await counted("answer", service.append_event(session, Event(author="user", content=reply_to(question))))
            await counted("get", service.get_session(**KEY))
            await counted("list", service.list_sessions(app_name="shop"))
            await counted("delete", service.delete_session(**KEY))
    in_one = dict.fromkeys(["create", "append", "append with state", "batch", "get"], 1)
    assert trips == in_one | {"ask": 9, "answer": 13, "list": 7, "delete": 6}


async def test_psycopg_works_through_the_default_statements(postgresql_url):
    async with ColumnSessionService(postgresql_url.replace("://", "+psycopg://"), schema="a%b") as service:
        await converse(service)
        await service.delete_session(**KEY)
        assert (await service.list_sessions(app_name="shop")).sessions == []
