import asyncio
import functools

import pytest

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, InvalidInputError
from session_store.testing import ConformanceSuite
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import assert_holds, key_of, restore
from tests.support import said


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


async def test_without_the_setting_the_error_names_it(pooled_url):
    async with ColumnSessionService(pooled_url, schema="plain") as service:
        with pytest.raises(DatabaseError, match=r"pgbouncer=true"):
            for _ in range(20):
                await asyncio.gather(*(service.create_session(app_name="a", user_id="u") for _ in range(4)))


async def test_the_bridge_works_through_it_and_the_upgrade_asks_for_a_direct_connection(pgbouncer, postgresql_url):
    truth = await restore("1.17.0-postgresql", postgresql_url)
    pooled = f"{pgbouncer.route(postgresql_url)}?pgbouncer=true"
    with pytest.raises(InvalidInputError, match="direct connection"):
        await legacy.upgrade(pooled)
    await legacy.upgrade(postgresql_url, live=True)
    await assert_holds(pooled, truth)
    async with ColumnSessionService(pooled) as service:
        await service.append_event(await service.get_session(**key_of(truth["sessions"][0])), said("hi"))
    assert (await legacy.finish(postgresql_url)).ok
