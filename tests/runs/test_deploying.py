"""Migrating a database in use, and running through poolers, drivers and the bridge."""

import asyncio
import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy
from session_store.errors import SchemaError
from session_store.storage import tables
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import PICKLED, kind_of, restore
from tests.released import source
from tests.released.content import FIXTURES, SERVER_NAMES
from tests.runs.support import Gate, asked, crash, durable, held_at, payment, statuses
from tests.servers import sql
from tests.support import KEY, alembic, run_turn, said


@pytest.fixture
async def at_0002(url):
    await restore(FIXTURES / f"0.1.0/plain-{SERVER_NAMES[kind_of(url)]}", url)


async def test_without_create_tables_the_error_names_the_command(url, at_0002):
    async with ColumnSessionService(url, create_tables=False) as service:
        runner = durable(service, payment(Gate()), auto_create_session=True)
        with pytest.raises(SchemaError, match=r"revision 0002.*session-store upgrade"):
            await run_turn(runner, KEY, "go")
        await legacy.upgrade(url)
        await run_turn(runner, KEY, "go")
        await service.delete_session(**KEY)
    assert await statuses(url) == []


async def test_an_applications_role_gets_its_rights_on_the_new_tables(postgresql_url):
    await restore(FIXTURES / "0.1.0/plain-postgresql", postgresql_url)
    role = f"app_{uuid.uuid4().hex}"
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    await sql(postgresql_url, f"CREATE ROLE {role} LOGIN PASSWORD 'pw'", grant)
    await legacy.upgrade(postgresql_url)
    async with ColumnSessionService(sa.make_url(postgresql_url).set(username=role, password="pw")) as service:
        await run_turn(durable(service, payment(Gate()), auto_create_session=True), KEY, "go")
        assert await statuses(postgresql_url) == ["finished"]
        await service.delete_session(**KEY)
    await sql(postgresql_url, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


@pytest.mark.parametrize(("works_with", "starts"), [(tables.HEAD_REVISION, True), ("9999", False)])
async def test_code_starts_on_a_newer_schema_that_only_adds(url, session, works_with, starts):
    newer = f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'"
    await sql(url, newer, f"INSERT INTO store_revisions VALUES ('9999', '{works_with}')")
    async with ColumnSessionService(url) as service:
        [outcome] = await asyncio.gather(run_turn(durable(service, payment(Gate())), KEY, "go"), return_exceptions=True)
    assert type(outcome) is (list if starts else SchemaError)


async def test_the_way_back_to_the_last_release_keeps_sessions_and_waits_for_runs(sqlite_url, released_source):
    await restore(PICKLED["sqlite"], sqlite_url)
    await legacy.upgrade(sqlite_url)
    async with ColumnSessionService(sqlite_url) as service:
        gate = Gate()
        runner = durable(service, payment(gate), auto_create_session=True)
        turn = await held_at(gate, runner, (await asked(runner)).reply(True))
        assert "runs are unfinished" in (await asyncio.to_thread(alembic, sqlite_url, "downgrade", "0002")).stdout
        gate.open()
        await turn
        await service.append_event(await service.get_session(**KEY), said("goes on"))
    assert alembic(sqlite_url, "downgrade", "0002").returncode == 0
    where = ["--app", KEY["app_name"], "--user", KEY["user_id"], "--session", KEY["session_id"]]
    shown = source.run(released_source, "-m", "session_store", "show", sqlite_url, *where)
    assert "goes on" in shown


async def assert_pays_after_a_crash(service_url, direct_url):
    gate = Gate()
    async with ColumnSessionService(service_url) as service:
        dying = durable(service, payment(gate), auto_create_session=True, lease_seconds=3)
        turn = await held_at(gate, dying, (await asked(dying)).reply(True))
        [(until,)] = await sql(direct_url, "SELECT lease_until FROM store_runs WHERE status = 'running'")
        while not await sql(direct_url, "SELECT 1 FROM store_runs WHERE lease_until > :until", until=until):
            await asyncio.sleep(0.1)
        await crash(direct_url, dying, turn, gate)
        assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]
    assert (len(gate.keys), len(set(gate.keys))) == (2, 1)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_through_pgbouncer(postgresql_url, postgresql_server, driver):
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as pooler:
        pooled = f"{pooler.route(postgresql_url)}?pgbouncer=true".replace("://", f"+{driver}://")
        await assert_pays_after_a_crash(pooled, postgresql_url)


async def test_while_the_bridge_is_on(url):
    await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url, live=True)
    await assert_pays_after_a_crash(url, url)
    assert (await legacy.finish(url)).ok
