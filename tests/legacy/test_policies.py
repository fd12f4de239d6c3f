"""New tables are no more open than the old: after an upgrade, and after an Alembic revision. For PostgreSQL."""

import asyncio
import re
import subprocess
import uuid

import pytest
import sqlalchemy as sa
from alembic import command

from session_store import ColumnSessionService, legacy
from session_store.errors import SchemaError, UpgradeError
from session_store.storage import tables
from session_store.storage.schema.models import BOOKKEEPING
from session_store.storage.schema.revisions import alembic_config
from tests import servers
from tests.legacy.support import key_of, table_names
from tests.legacy.test_preflight import finding, refused
from tests.legacy.test_preflight_postgresql import as_role
from tests.servers import sql
from tests.support import KEY, alembic, cli, said
from tests.test_schema import on_connection

WITH_USERS = [name for name, table in tables.metadata.tables.items() if "user_id" in table.c]
OF_ALICE = [
    "user_id = 'alice'",
    "user_id LIKE 'alic%' AND user_id <> '\\:x'",
    "EXISTS (SELECT FROM members m WHERE m.name = user_id)",
]
FILLERS = {int: 1, float: 1.0, bytes: b"1", str: "1"}


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


@pytest.fixture
async def tenant(url):
    role = f"tenant_{uuid.uuid4().hex[:8]}"
    members = "CREATE TABLE members AS SELECT 'alice' AS name"
    await sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'pw'", members, f"GRANT SELECT ON members TO {role}")
    yield role
    await sql(url, f"DROP OWNED BY {role} CASCADE", f"DROP ROLE {role}")


async def secure(url, tenant, names, condition=OF_ALICE[0], rights="SELECT", applies_to="ALL"):
    clause = "WITH CHECK" if applies_to == "INSERT" else "USING"
    for name in names:
        await sql(
            url,
            f"GRANT {rights} ON {name} TO {tenant}",
            f"ALTER TABLE {name} ENABLE ROW LEVEL SECURITY",
            f"CREATE POLICY own ON {name} FOR {applies_to} TO {tenant} {clause} ({condition})",
        )


async def users_seen(url, tenant, names):
    """Gives each table a row of Alice's and one of Bob's, and returns whose rows the tenant can read in each."""

    def fill(connection):
        for name in names:
            columns = sa.inspect(connection).get_columns(name)
            row = {each["name"]: FILLERS.get(each["type"].python_type, "1") for each in columns if not each["nullable"]}
            for user in ("alice", "bob"):
                insert = sa.text(f"INSERT INTO {name} ({', '.join(row)}) VALUES (:{', :'.join(row)})")
                connection.execute(insert, row | {"user_id": user})

    await on_connection(url, fill)
    return {name: await sql(as_role(url, tenant), f"SELECT DISTINCT user_id FROM {name}") for name in names}


async def run_script(url, script):
    psql = [servers.find_binary("psql"), "-v", "ON_ERROR_STOP=1", url]
    await asyncio.to_thread(subprocess.run, psql, input=script, text=True, check=True, capture_output=True)


@pytest.mark.parametrize(("condition", "driver"), list(zip(OF_ALICE, ["asyncpg", "psycopg", "asyncpg"], strict=True)))
async def test_an_upgrade_carries_tenant_policies_to_every_table(url, truth, tenant, condition, driver):
    await secure(url, tenant, ["sessions", "events", "user_states"], condition)
    await sql(url, f"GRANT SELECT ON app_states TO {tenant}")
    assert (await legacy.upgrade(url.replace("://", f"+{driver}://"))).phase == "finished"
    assert await users_seen(url, tenant, WITH_USERS) == {name: [("alice",)] for name in WITH_USERS}
    unsecured = await sql(url, "SELECT tablename::text FROM pg_tables WHERE tablename ~ '^store_' AND NOT rowsecurity")
    assert {name for (name,) in unsecured} == {*BOOKKEEPING, "store_app_states"}


async def test_a_tenants_own_service_goes_on(url, truth, tenant):
    await secure(url, tenant, ["sessions", "events", "user_states"], rights="ALL")
    await sql(url, f"GRANT ALL ON app_states TO {tenant}", "DELETE FROM app_states", "DELETE FROM user_states")
    await sql(url, "DELETE FROM sessions WHERE user_id = 'alice'")
    async with ColumnSessionService(as_role(url, tenant)) as service:
        with pytest.raises(UpgradeError, match="row-level security"):
            await service.prepare_tables()
        await legacy.upgrade(url)
        await service.append_event(await service.create_session(**KEY), said("mine", state={"user:k": 1}))
        assert await service.get_session(**key_of(next(s for s in truth["sessions"] if s["user_id"] == "bob"))) is None
        await service.delete_session(**KEY)
    assert await sql(url, "SELECT id FROM store_events WHERE user_id = 'alice'") == []


@pytest.mark.parametrize(
    "on_events", [{"condition": "author = 'user'"}, {"condition": "true"}, {"applies_to": "INSERT"}]
)
async def test_a_policy_that_cannot_be_copied_blocks_and_once_accepted_is_closed(url, truth, tenant, on_events):
    await secure(url, tenant, ["sessions"])
    await secure(url, tenant, ["events"], **on_events)
    await refused(legacy.upgrade, url, "own on events.*--accept policies-not-copied")
    assert (await legacy.upgrade(url, accept=["policies-not-copied"])).phase == "finished"
    seen = await users_seen(url, tenant, ["store_sessions", "store_attachments"])
    assert seen == {"store_sessions": [("alice",)], "store_attachments": []}


async def test_the_printed_script_carries_such_a_policy_over(url, truth, tenant):
    await sql(url, "ALTER TABLE sessions ADD tenant text")
    await secure(url, tenant, ["sessions"], "tenant = current_user")
    script = (await cli("upgrade", "--sql", url)).stdout.partition("-- The copy")[0]
    await run_script(url, re.sub(r"(\.store_sessions AS .*)false", rf"\1{OF_ALICE[0]}", script))
    assert (await legacy.upgrade(url)).phase == "finished"
    assert await users_seen(url, tenant, ["store_sessions"]) == {"store_sessions": [("alice",)]}


async def test_policies_that_come_after_the_copy_block_until_the_remedy_is_run(url, truth, tenant):
    await sql(url, f"GRANT SELECT ON sessions, events TO {tenant}")
    await legacy.upgrade(url, live=True)
    await secure(url, tenant, ["sessions", "events"])
    await refused(legacy.finish, url, "policies-not-copied")
    await run_script(url, finding(await legacy.status(url), "policies-not-copied").remedy)
    assert (await legacy.finish(url)).phase == "finished"
    assert await users_seen(url, tenant, ["store_events"]) == {"store_events": [("alice",)]}


async def readable(url, role):
    granted = "relkind = 'r' AND relname ~ '^store_' AND has_table_privilege(:role, oid, 'SELECT')"
    names = await sql(url, f"SELECT relname::text FROM pg_class WHERE {granted}", role=role)
    return {name for (name,) in names} - set(BOOKKEEPING)


async def test_a_grant_reaches_only_the_same_data_even_with_default_privileges(url, truth, tenant):
    await sql(url, f"GRANT SELECT ON sessions TO {tenant}", f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {tenant}")
    await legacy.upgrade(url)
    assert await readable(url, tenant) == {"store_sessions", "store_session_states"}
    await at_revision(url, "0002")
    await legacy.upgrade(url)
    assert await readable(url, tenant) == {"store_sessions", "store_session_states"}


async def at_revision(url, revision):
    await on_connection(url, lambda connection: command.downgrade(alembic_config(connection=connection), revision))
    existing = await table_names(url)
    return [name for name in WITH_USERS if name in existing]


async def start(url):
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()


@pytest.mark.parametrize(
    ("revision", "migrate", "condition"),
    [("0002", start, OF_ALICE[0]), ("0003", start, OF_ALICE[2]), ("0003", legacy.upgrade, OF_ALICE[1])],
)
async def test_a_revision_carries_policies_to_every_table_that_it_adds(
    url, session, tenant, revision, migrate, condition
):
    older = await at_revision(url, revision)
    await secure(url, tenant, older, condition)
    await sql(
        url,
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {tenant}",
        "ALTER TABLE store_events FORCE ROW LEVEL SECURITY",
    )
    before = await table_names(url)
    await migrate(url.replace("://", "+psycopg://"))
    added = await table_names(url) - before - set(BOOKKEEPING)
    assert added and added <= {
        name for (name,) in await sql(url, "SELECT relname::text FROM pg_class WHERE relforcerowsecurity")
    }
    with_users = sorted(added & set(WITH_USERS))
    assert await users_seen(url, tenant, with_users) == {name: [("alice",)] for name in with_users}


async def test_a_revision_is_refused_if_it_cannot_and_its_script_works(url, session, tenant):
    await at_revision(url, "0003")
    await secure(url, tenant, ["store_events"], "author = 'user'")
    await sql(url, f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {tenant}")
    before = await table_names(url)
    for migrate in (start, legacy.upgrade):
        with pytest.raises(SchemaError, match=r"own on store_events.*CREATE POLICY own ON store_files_to_delete"):
            await migrate(url)
    assert "own on store_events" in alembic(url, "upgrade", "head").stdout
    assert await table_names(url) == before
    await run_script(url, (await cli("upgrade", "--sql", url)).stdout)
    await start(url)
    assert await users_seen(url, tenant, ["store_files_to_delete"]) == {"store_files_to_delete": []}


async def test_hidden_sessions_are_not_taken_for_missing_ones(url, tenant):
    await sql(url, f"GRANT CREATE ON SCHEMA public TO {tenant}")
    owner = as_role(url, tenant)
    await start(owner)
    await at_revision(url, "0003")
    await users_seen(url, tenant, ["store_sessions", "store_runs"])
    await sql(url, "UPDATE store_runs SET session_origin = 0, end_time = 1")
    await secure(url, tenant, ["store_sessions"], "user_id = 'carol'")
    await sql(url, "ALTER TABLE store_sessions FORCE ROW LEVEL SECURITY")
    with pytest.raises(SchemaError, match="BYPASSRLS"):
        await start(owner)
    assert "BYPASSRLS" in alembic(owner, "downgrade", "base").stdout
    await start(url)
    assert await sql(url, "SELECT count(*) FROM store_runs") == [(2,)]


async def test_a_tenant_does_not_become_the_owner_of_a_new_table(url, session, tenant):
    await secure(url, tenant, await at_revision(url, "0003"), rights="ALL")
    await sql(
        url, f"GRANT CREATE ON SCHEMA public TO {tenant}", f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {tenant}"
    )
    with pytest.raises(SchemaError, match="as the owner"):
        await start(as_role(url, tenant))
    assert "store_files_to_delete" not in await table_names(url)
