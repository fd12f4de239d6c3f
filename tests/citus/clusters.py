"""Throwaway databases on the Citus cluster that a superuser's URL names."""

import asyncio
import contextlib
import uuid

import sqlalchemy as sa

from session_store import ColumnSessionService
from session_store.storage import tables
from session_store.storage.schema import sharding
from tests.servers import sql
from tests.support import cli

SHARDED_STORES = set()
_WORKERS = "SELECT nodename, nodeport FROM pg_dist_node WHERE groupid > 0 AND noderole = 'primary' ORDER BY nodeid"


def changed(url, **parts):
    return sa.make_url(url).set(**parts).render_as_string(hide_password=False)


async def workers_of(url):
    return [changed(url, host=host, port=port) for host, port in await sql(url, _WORKERS)]


async def add_worker(url, worker_url):
    worker = sa.make_url(worker_url)
    await sql(url, "SELECT citus_add_node(:host, :port)", host=worker.host, port=worker.port)


@contextlib.contextmanager
def new_database(server_url, workers=2):
    """Yields the coordinator's URL, and those of the workers that have the database but are not yet added."""
    name, nodes = f"test_{uuid.uuid4().hex[:16]}", [server_url, *asyncio.run(workers_of(server_url))]
    url, *worker_urls = (changed(node, database=name) for node in nodes)

    async def create():
        for node in nodes:
            await sql(node, f"CREATE DATABASE {name}", f"ALTER DATABASE {name} SET citus.shard_count = 6")
        await asyncio.gather(*(sql(each, "CREATE EXTENSION citus") for each in (url, *worker_urls)))
        at = sa.make_url(url)
        await sql(url, "SELECT citus_set_coordinator_host(:host, :port)", host=at.host, port=at.port or 5432)
        for worker in worker_urls[:workers]:
            await add_worker(url, worker)

    try:
        asyncio.run(create())
        yield url, worker_urls[workers:]
    finally:
        for node in nodes:
            asyncio.run(sql(node, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)"))


async def distribute(url):
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()
    result = await cli("distribute", url)
    assert result.exit_code == 0, result.output


@contextlib.contextmanager
def new_sharded_store(server_url):
    with new_database(server_url) as (url, _):
        asyncio.run(distribute(url))
        SHARDED_STORES.add(url)
        yield url


def empty(url):
    names = {*sharding.SHARDED_BY, *sharding.ON_EVERY_NODE} - {tables.VERSION_TABLE, tables.revisions.name}
    asyncio.run(sql(url, *(f"DELETE FROM {name}" for name in sorted(names))))
