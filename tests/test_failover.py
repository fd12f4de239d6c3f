"""Restarts, switchovers and promotions of real servers, under a URL that names both hosts."""

import asyncio
import os

import pytest

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from session_store.errors import DatabaseError
from tests import replication
from tests.conftest import needing_a_server
from tests.servers import LocalMySQL, free_port, new_database, postgresql_release, sql
from tests.support import KEY, said, texts

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


@pytest.fixture
def cluster():
    with needing_a_server(), replication.cluster() as running:
        yield running


class Writers:
    """Each creates a session, and appends to it and loads it in turn. Any error fails the test."""

    def __init__(self, services, prefix=""):
        self._prefix = prefix
        self.acknowledged = {}
        self._stop = False
        self._tasks = [asyncio.ensure_future(self._write(each, str(n))) for n, each in enumerate(services)]

    async def _write(self, service, id):
        acknowledged = self.acknowledged[id] = []
        session = await service.create_session(**KEY | {"session_id": id})
        while not self._stop:
            batch = [str(len(acknowledged) + n) for n in range(1 + int(id) % 2)]
            await service.append_events(
                session, [said(text, state={f"{self._prefix}last{id}": text}) for text in batch]
            )
            acknowledged += batch
            assert texts(await service.get_session(**KEY | {"session_id": id})) == acknowledged

    async def go_on(self):
        await asyncio.sleep(0)
        before = {id: len(each) for id, each in self.acknowledged.items()}

        async def each_has_written():
            assert [task.result() for task in self._tasks if task.done()] == []
            return all(len(self.acknowledged[id]) > count + 2 for id, count in before.items())

        await replication.until(each_has_written)

    async def assert_all_is_stored_once(self, url):
        self._stop = True
        await asyncio.gather(*self._tasks)
        async with ColumnSessionService(url) as service:
            for id, acknowledged in self.acknowledged.items():
                session = await service.get_session(**KEY | {"session_id": id})
                assert (texts(session), session.state[f"{self._prefix}last{id}"]) == (acknowledged, acknowledged[-1])
                assert len(session.state) == (len(self.acknowledged) if self._prefix else 1)


async def test_with_synchronous_replication_no_call_fails_and_nothing_is_lost(cluster):
    await cluster.make_synchronous()
    with_psycopg = cluster.url.replace("://", "+psycopg://")
    async with ColumnSessionService(cluster.url) as one, ColumnSessionService(with_psycopg) as other:
        writers = Writers([one, one, other, other])
        for fault in (cluster.restart, cluster.switch_over, cluster.make_synchronous, cluster.kill_and_promote):
            await writers.go_on()
            await fault()
        await writers.go_on()
        await writers.assert_all_is_stored_once(cluster.url)


async def test_with_asynchronous_replication_a_lost_history_is_never_taken_for_current(cluster):
    async with ColumnSessionService(cluster.url) as service, ColumnSessionService(cluster.url) as other:
        lost = await service.create_session(**KEY)
        await service.append_event(lost, said("asked"))
        await cluster.cut_replication()
        await service.append_events(lost, [said("approved"), last := said("noted")])
        assert texts(await service.get_session(**KEY)) == ["asked", "approved", "noted"]
        await cluster.kill_and_promote()
        await other.append_events(await other.get_session(**KEY), [said("rejected"), last])
        with pytest.raises(StaleSessionError):
            await service.append_event(lost, said("paid"))
        assert texts(await service.get_session(**KEY)) == ["asked", "rejected", "noted"]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_server_that_turns_read_only_is_left_for_the_writable_one(cluster, driver):
    if driver == "asyncpg" and await postgresql_release(cluster.primary.url) < 14:
        pytest.skip("PostgreSQL 13 does not tell asyncpg that a primary is read-only")
    async with ColumnSessionService(cluster.url.replace("://", f"+{driver}://")) as service:
        session = await service.create_session(**KEY)
        await cluster.caught_up()
        async with ColumnSessionService(cluster.standby.url.replace("://", f"+{driver}://")) as on_the_replica:
            with pytest.raises(DatabaseError, match=r"read-only.*Name the primary"):
                await on_the_replica.append_event(await on_the_replica.get_session(**KEY), said("refused"))
        await sql(cluster.primary.url, "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
        await cluster.promote()
        await service.append_event(session, said("moved"))
    assert await sql(cluster.primary.url, "SELECT seq FROM store_events") == [(1,)]
    assert await sql(cluster.standby.url, "SELECT seq FROM store_events") == []


@pytest.fixture
def own_mysql():
    with needing_a_server(), LocalMySQL() as server, new_database(server.url) as url:
        yield server, url


async def test_calls_wait_for_a_mysql_that_restarts(own_mysql):
    server, url = own_mysql
    async with ColumnSessionService(url) as one, ColumnSessionService(url.replace("://", "+asyncmy://")) as other:
        writers = Writers([one, other])
        await writers.go_on()
        await asyncio.to_thread(server.stop)
        await asyncio.to_thread(server.start)
        await writers.go_on()
        await writers.assert_all_is_stored_once(url)


async def test_patience_ends_and_a_wrong_url_gets_none(cluster):
    async with ColumnSessionService(cluster.standby.url, reconnect_patience=0.3, create_tables=False) as service:
        await ColumnSessionService(cluster.primary.url).prepare_tables()
        await cluster.caught_up()
        assert await service.get_session(**KEY) is None
        cluster.standby.stop()
        with pytest.raises(DatabaseError, match=r"Cannot connect.*tried for 0.3 s \(reconnect_patience\)"):
            await service.get_session(**KEY)
        cluster.standby.start()
    nobody_there = f"postgresql://postgres@127.0.0.1:{free_port()}/postgres"
    with pytest.raises(DatabaseError, match="Check that the database is there"):
        await ColumnSessionService(nobody_there, reconnect_patience=10**6).prepare_tables()
