"""One command at a time, and one release that can write, whoever else holds a lock."""

import asyncio
import contextlib
import uuid

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, legacy
from session_store.database.base import Mode
from session_store.database.connect import opened
from session_store.errors import DatabaseError, UpgradeError
from session_store.legacy.adk_tables import fence
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.running import RunningCommand
from session_store.legacy.sync import ledger
from session_store.storage.phases import Phase
from tests.legacy import bulk
from tests.legacy.processes import FENCED
from tests.legacy.support import OLD_TABLES, assert_holds, key_of, kind_of, old_append
from tests.servers import sql, with_driver
from tests.support import said

on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)


class Steps(list):
    """A progress callback that a test can wait on."""

    def __call__(self, step, done, total):
        self.append(step)

    async def until(self, text, command):
        async with asyncio.timeout(30):
            while not any(text in step for step in self):
                assert not command.done(), (command.result(), self)
                await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def transaction(url, *statements):
    """Another client's open transaction. Yields the id by which the server knows it."""
    engine = create_async_engine(with_driver(url))
    try:
        async with engine.begin() as connection:
            for statement in statements:
                await connection.execute(sa.text(statement))
            own_id = "pg_backend_pid()" if kind_of(url) == "postgresql" else "connection_id()"
            yield await connection.scalar(sa.text(f"SELECT {own_id}"))
    finally:
        await engine.dispose()


@contextlib.asynccontextmanager
async def a_command_under_way(url):
    async with opened_beside_adk(url) as database, RunningCommand(database, None).exclusive():
        yield


@on_postgresql
async def test_two_spellings_of_one_schema_take_turns(url, truth):
    await legacy.upgrade(url, live=True)
    async with a_command_under_way(url):
        rollback = asyncio.ensure_future(legacy.rollback(f"{url}?schema=public", progress=(steps := Steps())))
        await steps.until("Waiting for another command", rollback)
        assert not rollback.done()
    assert (await rollback).phase == "rolled_back"


async def test_a_phase_changes_only_from_the_one_that_was_read(url, truth):
    await legacy.upgrade(url, live=True)
    async with opened(url) as database:
        with pytest.raises(UpgradeError, match="live"):
            await ledger.save_record(database, ledger.UpgradeRecord(Phase.FINISHED), was=Phase.COPYING)
    assert (await legacy.status(url)).phase == "live"


@on_servers
async def test_the_lock_outlasts_the_servers_idle_timeout(url, truth):
    await legacy.upgrade(url, live=True)
    if kind_of(url) == "postgresql":
        if not await sql(url, "SELECT name FROM pg_settings WHERE name = 'idle_session_timeout'"):
            pytest.skip("PostgreSQL 13 has no such timeout")
        await sql(url, f"ALTER DATABASE {sa.make_url(url).database} SET idle_session_timeout = 500")
        impatient = url
    else:
        impatient = f"{url}?init_command=SET+wait_timeout%3D1"
    async with a_command_under_way(impatient):
        await asyncio.sleep(2.2)
        finish = asyncio.ensure_future(legacy.finish(url, progress=(steps := Steps())))
        await steps.until("Waiting for another command", finish)
    assert (await finish).phase == "finished"


@on_postgresql
async def test_a_command_whose_lock_is_taken_away_stops(url, truth):
    this_database = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    with pytest.raises(DatabaseError, match="lock was lost"):
        async with a_command_under_way(url):
            await sql(
                url, f"SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND {this_database}"
            )
            await asyncio.sleep(30)


@on_servers
async def test_a_rollback_beside_a_backup_hands_over_at_once(url, truth):
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        await service.append_event(await service.get_session(**key_of(truth["sessions"][0])), said("new"))
    async with transaction(url, *(f"SELECT count(*) FROM {table}" for table in OLD_TABLES)):
        report = await asyncio.wait_for(legacy.rollback(url), 60)
        assert (report.phase, "backup" in "".join(report.notes)) == ("rolled_back", True)
        await old_append(url, truth["sessions"][0])
    assert (await legacy.upgrade(url)).ok
    with pytest.raises(Exception, match=FENCED):
        await old_append(url, truth["sessions"][0])


@on_servers
async def test_a_fence_that_has_to_wait_stops_no_write_and_names_its_blocker(url, truth):
    await legacy.upgrade(url, live=True)
    async with transaction(url, "UPDATE app_states SET state = state WHERE app_name = 'nobody'") as blocker:
        finish = asyncio.ensure_future(legacy.finish(url, progress=(steps := Steps())))
        await steps.until(f" {blocker} (", finish)
        late = await old_append(url, truth["sessions"][0])
    assert (await finish).ok
    async with ColumnSessionService(url) as service:
        assert (await service.get_session(**key_of(truth["sessions"][0]))).events[-1].id == late


@on_postgresql
async def test_autovacuum_yields_to_the_fence(url, truth):
    """A vacuum yields only to a lock that has waited for a whole `deadlock_timeout`."""
    await bulk.fill(url, 5000)
    await legacy.upgrade(url, live=True)
    crawling = "autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1, autovacuum_vacuum_threshold = 0"
    await sql(url, f"ALTER TABLE events SET ({crawling})", "UPDATE events SET author = author")
    vacuums = (
        "SELECT pid FROM pg_stat_progress_vacuum WHERE datname = current_database() AND relid = 'events'::regclass"
    )
    try:
        await sql(url, "ALTER SYSTEM SET autovacuum_naptime = 1", "SELECT pg_reload_conf()")
        async with asyncio.timeout(60):
            while not await sql(url, vacuums):
                await asyncio.sleep(0.1)
    finally:
        await sql(url, "ALTER SYSTEM RESET autovacuum_naptime", "SELECT pg_reload_conf()")
    async with opened(url) as database:
        database.on_blocked = (blockers := []).append
        await asyncio.wait_for(fence.put_up(database), 30)
        assert (blockers, await fence.is_up(database)) == ([], True)


async def cut_off_an_index_build(url):
    build = "CREATE INDEX CONCURRENTLY store_legacy_events_by_session ON events (app_name, user_id, session_id, id)"
    async with transaction(url, "DELETE FROM events WHERE false"):
        with pytest.raises(sa.exc.DBAPIError, match="statement timeout"):
            await sql(url, "SET statement_timeout = 300", build)


@on_postgresql
async def test_an_index_that_a_timeout_cut_off_is_built_again_before_the_phase_is_live(url, truth):
    await cut_off_an_index_build(url)
    await sql(url, f"ALTER DATABASE {sa.make_url(url).database} SET statement_timeout = 1500")
    async with transaction(url, "DELETE FROM events WHERE false") as blocker:
        upgrade = asyncio.ensure_future(legacy.upgrade(url, live=True, progress=(steps := Steps())))
        await steps.until(f"pid {blocker} (", upgrade)
        await asyncio.sleep(1.6)
        assert await sql(url, "SELECT phase FROM store_upgrade") == [("copying",)]
    assert (await upgrade).phase == "live"
    ours = "SELECT indisvalid FROM pg_index WHERE indexrelid::regclass::text LIKE 'store_legacy_events_by%'"
    assert await sql(url, ours) == [(True,)]


@on_postgresql
async def test_the_tables_go_beside_adks_with_their_owner_and_grants(url, truth):
    owner, writer, dba = roles = [f"{role}_{uuid.uuid4().hex[:8]}" for role in ("owner", "writer", "dba")]

    def as_role(role):
        return sa.make_url(url).set(username=role, password="secret").render_as_string(hide_password=False)

    await sql(
        url,
        *(f"CREATE ROLE {role} LOGIN PASSWORD 'secret'" for role in roles),
        *(f"ALTER TABLE {table} OWNER TO {owner}" for table in OLD_TABLES),
        f"GRANT CREATE ON SCHEMA public TO {owner}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {', '.join(OLD_TABLES)} TO {writer}",
        f"GRANT {owner} TO {dba}",
        f"CREATE SCHEMA AUTHORIZATION {dba}",
    )
    try:
        assert (await legacy.upgrade(as_role(dba))).ok
        placed = await sql(url, "SELECT DISTINCT schemaname, tableowner FROM pg_tables WHERE tablename LIKE 'store%'")
        assert placed == [("public", owner)]
        await assert_holds(as_role(writer), truth)
        async with ColumnSessionService(as_role(writer)) as service:
            await service.append_event(await service.create_session(app_name="a", user_id="u"), said("hi"))
        assert (await legacy.rollback(as_role(owner))).phase == "rolled_back"
    finally:
        await sql(url, f"DROP OWNED BY {', '.join(roles)} CASCADE", f"DROP ROLE {', '.join(roles)}")


@on_postgresql
async def test_a_partitioned_events_table_upgrades(url, truth):
    await sql(
        url,
        "ALTER TABLE events RENAME TO unpartitioned",
        "CREATE TABLE events (LIKE unpartitioned INCLUDING ALL) PARTITION BY HASH (session_id)",
        *(f"CREATE TABLE events_{n} PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER {n})" for n in (0, 1)),
        "INSERT INTO events SELECT * FROM unpartitioned ORDER BY ctid",
        "DROP TABLE unpartitioned",
    )
    assert (await legacy.upgrade(url)).ok
    await assert_holds(url, truth)
    with pytest.raises(Exception, match=FENCED):
        await old_append(url, truth["sessions"][0])
    by_name = "DELETE FROM events_1 WHERE false"
    with pytest.raises(Exception, match=FENCED):
        await sql(url, by_name)
    await legacy.rollback(url)
    await sql(url, by_name)
    assert await sql(url, "SELECT tgname FROM pg_trigger WHERE tgname = 'store_fence'") == []
    assert (await legacy.upgrade(url)).ok
    assert (await legacy.drop_legacy(url)).phase == "dropped"


@on_postgresql
async def test_a_lifted_fence_is_not_taken_for_one_that_stands(url, truth):
    await legacy.upgrade(url)
    async with opened(url) as database:
        await database.connected(lambda connection: fence.lift(connection, database.prefix), Mode.YIELDING)
    assert "fence is missing" in "".join((await legacy.status(url)).lines())
