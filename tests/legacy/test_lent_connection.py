"""Alembic does the same with `config.attributes["connection"]` as with a URL."""

import asyncio
import io

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import legacy
from session_store.storage import tables
from tests.legacy.support import OLD_TABLES, PICKLED, assert_holds, kind_of, old_append, restore, table_names
from tests.legacy.test_preflight import TRIGGER
from tests.servers import sql, with_driver
from tests.support import KEY, ROOT
from tests.test_own_alembic import SYNC_DRIVERS


def run(connection, step, target, *x, **attributes):
    config = Config(attributes={"connection": connection, **attributes}, stdout=io.StringIO())
    config.set_main_option("script_location", str(ROOT / "alembic"))
    config.cmd_opts = type("Options", (), {"x": list(x)})
    step(config, target)


async def lend(url, *arguments, begin=True, first=(), **attributes):
    """As in Alembic's recipe for sharing a connection. The statements in `first` run on it beforehand."""

    def lending():
        engine = sa.create_engine(sa.make_url(url).set(drivername=SYNC_DRIVERS[kind_of(url)]), poolclass=sa.NullPool)
        with engine.begin() if begin else engine.connect() as connection:
            for statement in first:
                connection.exec_driver_sql(statement)
            run(connection, *arguments, **attributes)
            assert connection.scalar(sa.text("SELECT 1")) == 1

    await asyncio.to_thread(lending)


@pytest.mark.parametrize("begin", [True, False])
async def test_a_store_is_created_and_not_destroyed(url, service, begin):
    await lend(url, command.upgrade, "head", begin=begin)
    assert await sql(url, f"SELECT version_num FROM {tables.VERSION_TABLE}") == [(tables.HEAD_REVISION,)]
    await service.create_session(**KEY)
    with pytest.raises(CommandError, match="would destroy it"):
        await lend(url, command.downgrade, "base", begin=begin)
    assert await service.get_session(**KEY)
    await lend(url, command.downgrade, "base", "force=true", begin=begin)
    assert await table_names(url) == {tables.VERSION_TABLE}


async def test_adks_tables_are_checked_copied_and_rolled_back(url, truth):
    await sql(url, *TRIGGER[kind_of(url)])
    with pytest.raises(CommandError, match="own-trigger"):
        await lend(url, command.upgrade, "head")
    await lend(url, command.upgrade, "head", "accept=own-trigger", first=["SELECT count(*) FROM events"])
    await assert_holds(url, truth)
    await lend(url, command.downgrade, "base", first=["SELECT count(*) FROM store_events"])
    assert await table_names(url) == {*OLD_TABLES, tables.VERSION_TABLE}
    await old_append(url, truth["sessions"][0])


async def test_the_recipe_for_asyncio_and_a_store_of_the_last_release(url, truth):
    engine = create_async_engine(with_driver(url))
    async with engine.begin() as connection:
        await connection.run_sync(run, command.upgrade, "head")
        await assert_holds(url, truth)
        await connection.run_sync(run, command.downgrade, "0003")
        await connection.run_sync(run, command.downgrade, "base")
    await engine.dispose()
    await old_append(url, truth["sessions"][0])


async def test_uncommitted_changes_are_refused_and_not_committed(url, truth):
    if kind_of(url) == "mysql":
        pytest.skip("There, every migration commits them.")
    with pytest.raises(CommandError, match="Commit first"):
        await lend(url, command.upgrade, "head", first=["DELETE FROM events"])
    assert (await legacy.upgrade(url)).ok
    await assert_holds(url, truth)


async def test_the_connections_search_path_is_followed(postgresql_url):
    truth = await restore(PICKLED["postgresql"], postgresql_url)
    await sql(postgresql_url, "ALTER SCHEMA public RENAME TO agents", "CREATE SCHEMA public")
    await lend(postgresql_url, command.upgrade, "head", first=["SET search_path = public, agents"])
    await assert_holds(f"{postgresql_url}?schema=agents", truth)


async def test_a_url_of_another_database_is_refused(sqlite_url, tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    for each in (sqlite_url, other):
        await restore(PICKLED["sqlite"], each)
    with pytest.raises(CommandError, match="another database"):
        await lend(sqlite_url, command.upgrade, "head", f"url={other}")
    assert await table_names(other) == await table_names(sqlite_url) == set(OLD_TABLES)


def test_a_database_that_no_url_reaches_gets_its_tables():
    with sa.create_engine("sqlite://").begin() as connection:
        run(connection, command.upgrade, "head")
        assert set(sa.inspect(connection).get_table_names()) >= set(tables.metadata.tables)
