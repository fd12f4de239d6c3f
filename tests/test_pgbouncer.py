import asyncio
import functools
import uuid

import asyncpg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, InvalidInputError
from session_store.testing import ConformanceSuite
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import assert_holds, key_of, restore
from tests.support import KEY, said, texts


@pytest.fixture(scope="module")
def pgbouncer(postgresql_server):
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as running:
        yield running


@pytest.fixture(scope="module")
def pooled_url(pgbouncer, postgresql_server):
    with servers.new_database(postgresql_server) as url:
        yield pgbouncer.route(url)


class TestThroughPgBouncer(ConformanceSuite):
    strict = True

    @pytest.fixture
    def open_service(self, pooled_url):
        return functools.partial(ColumnSessionService, f"{pooled_url}?pgbouncer=true&schema=agents")


def through(driver, url):
    return url.replace("postgresql://", f"postgresql+{driver}://")


async def many_turns(service):
    async def turns(key):
        session = await service.create_session(**key)
        for n in range(3):
            await service.append_event(session, said(f"{n}"))
            await service.append_events(session, [said("a", state={"user:n": n}), said("b", state={"n": n})])
            session = await service.get_session(**key)
        assert "".join(texts(session)) == "0ab1ab2ab"

    await asyncio.gather(*(turns(KEY | {"session_id": uuid.uuid4().hex}) for _ in range(6)))


@pytest.mark.parametrize(("driver", "value"), [("asyncpg", "True"), ("asyncpg", "1"), ("psycopg", "true")])
async def test_the_setting_works_in_each_spelling_and_driver(pooled_url, driver, value):
    async with ColumnSessionService(f"{through(driver, pooled_url)}?pgbouncer={value}") as service:
        await many_turns(service)


async def test_the_setting_works_as_an_option(pooled_url):
    async with ColumnSessionService(pooled_url, pgbouncer=True) as service:
        await many_turns(service)


UNIQUE_NAMES = {"prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}"}
# asyncpg 0.30 prepares named statements while SQLAlchemy connects, before the service has the connection.
RECIPE = UNIQUE_NAMES | ({"statement_cache_size": 0} if asyncpg.__version__.startswith("0.30") else {})
NO_CACHES = {"statement_cache_size": 0, "prepared_statement_cache_size": 0}


@pytest.mark.parametrize(
    ("driver", "options"),
    [
        ("asyncpg", {"poolclass": sa.NullPool, "connect_args": RECIPE}),
        ("asyncpg", {"connect_args": UNIQUE_NAMES | NO_CACHES}),
        ("psycopg", {"poolclass": sa.NullPool}),
        ("psycopg", {"connect_args": {"prepare_threshold": None}}),
    ],
)
async def test_the_callers_engine_works_through_it(pooled_url, driver, options, monkeypatch):
    engine = create_async_engine(through(driver, pooled_url), **options)
    async with ColumnSessionService(db_engine=engine) as service:
        for _ in range(2):
            # As in a new process, asyncpg numbers its statements from the start again.
            monkeypatch.setattr("asyncpg.connection._uid", 0)
            await many_turns(service)
    await engine.dispose()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_without_the_setting_the_error_names_it(pgbouncer, postgresql_url, driver):
    # A database of its own, as this leaves named statements behind on the server's connections.
    async with ColumnSessionService(through(driver, pgbouncer.route(postgresql_url)), schema="plain") as service:
        with pytest.raises(DatabaseError, match=r"pgbouncer=true"):
            for _ in range(20):
                await asyncio.gather(*(service.create_session(app_name="a", user_id="u") for _ in range(4)))


async def test_the_bridge_works_through_it_and_the_upgrade_asks_for_a_direct_connection(pgbouncer, postgresql_url):
    truth = await restore("1.17.0-postgresql", postgresql_url)
    pooled = f"{pgbouncer.route(postgresql_url)}?pgbouncer=true"
    for driver in ("asyncpg", "psycopg"):
        with pytest.raises(InvalidInputError, match="direct connection"):
            await legacy.upgrade(through(driver, pooled))
    await legacy.upgrade(postgresql_url, live=True)
    await assert_holds(pooled, truth)
    async with ColumnSessionService(pooled) as service:
        await service.append_event(await service.get_session(**key_of(truth["sessions"][0])), said("hi"))
    assert (await legacy.finish(postgresql_url)).ok
