"""Row-level security hides rows without a word, so a job that needs all of them is refused."""

import uuid

import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService, legacy
from session_store.errors import StoreError
from session_store.storage import tables
from tests.legacy.support import WITH_JSON, restore
from tests.protection.support import NEW, OLD, id_of, in_env, with_keys
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, alembic, cli, cli_json

JOBS = [
    ["export", "-"],
    ["stats"],
    ["prune", "--older-than", "1d"],
    ["erase-user", "--user", "bob", "--yes"],
]
EVERYTHING = "SELECT (SELECT string_agg(e::text, '') FROM store_events e), (SELECT array_agg(id) FROM store_keys)"


@pytest.fixture
async def role(postgresql_url):
    name = f"role_{uuid.uuid4().hex[:12]}"
    grant = f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {name}"
    await sql(postgresql_url, f"CREATE ROLE {name} LOGIN PASSWORD 'pw'", grant, grant.replace("TABLES", "SCHEMAS"))
    yield name
    await sql(postgresql_url, f"DROP OWNED BY {name}", f"DROP ROLE {name}")


def as_role(url, role, driver="asyncpg"):
    url = sa.make_url(url).set(drivername=f"postgresql+{driver}", username=role, password="pw")
    return url.render_as_string(hide_password=False)


async def fill(url, **options):
    async with with_keys(url, OLD, **options) as service:
        for user in ("alice", "bob"):
            await service.append_event(await service.create_session(**KEY | {"user_id": user}), Event(timestamp=1))


async def secure(url, table, *policies):
    creating = (f"CREATE POLICY p{number} ON {table} {policy}" for number, policy in enumerate(policies))
    await sql(url, f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY", *creating)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_each_job_is_refused_unless_the_visible_rows_are_meant(postgresql_url, role, driver):
    await fill(postgresql_url)
    for table in ("store_sessions", "store_events"):
        await secure(postgresql_url, table, "USING (user_id = 'alice')")
    url, before = as_role(postgresql_url, role, driver), await sql(postgresql_url, EVERYTHING)
    for command, *options in [*JOBS, ["rekey"], ["rekey", "--dry-run"]]:
        refused = await cli(command, url, *options, **in_env(NEW, OLD))
        assert (refused.exit_code, refused.stdout) == (1, ""), command
        assert "hide rows of store_events, store_sessions" in refused.output and "BYPASSRLS" in refused.output
        assert ("--visible-rows-only" in refused.output) == (command != "rekey")
    async with ColumnSessionService(url) as service:
        with pytest.raises(StoreError, match="Row-level security"):
            await service.delete_app(app_name="shop")
        assert await sql(postgresql_url, EVERYTHING) == before
        for command, *options in JOBS:
            assert (await cli(command, url, *options, "--visible-rows-only", **in_env(OLD))).exit_code == 0, command
        await service.delete_app(app_name="shop", visible_rows_only=True)
    assert await sql(postgresql_url, "SELECT user_id FROM store_events") == [("bob",)]
    assert (await cli_json("rekey", postgresql_url, **in_env(NEW, OLD)))["rows"] == {id_of(NEW): 1}


async def test_a_policy_on_any_one_table_counts_in_any_schema(postgresql_url, role):
    await fill(postgresql_url, schema="Odd name")
    with_data = [t.name for t in tables.metadata.tables.values() if "app_name" in t.c and "legacy" not in t.name]
    for name in with_data:
        await secure(postgresql_url, table := f'"Odd name".{name}')
        for job in (["rekey", "--dry-run"], ["erase-user", "--user", "bob", "--yes"]):
            refused = await cli(*job, as_role(postgresql_url, role), "--schema", "Odd name")
            assert f"hide rows of {name} from" in refused.output
        await sql(postgresql_url, f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY")


@pytest.mark.parametrize(
    ("policies", "status"),
    [
        (["TO {role} USING (true)", "USING (user_id = 'alice')", "AS RESTRICTIVE TO pg_monitor USING (false)"], 0),
        (["TO pg_monitor USING (true)"], 1),
        (["FOR SELECT USING (true)"], 1),
        (["USING (true)", "AS RESTRICTIVE USING (user_id = 'alice')"], 1),
    ],
    ids=range(4),
)
async def test_a_role_whose_policy_gives_it_every_row_is_not_refused(postgresql_url, role, policies, status):
    await fill(postgresql_url)
    await secure(postgresql_url, "store_events", *(policy.format(role=role) for policy in policies))
    assert (await cli("rekey", as_role(postgresql_url, role), **in_env(NEW, OLD))).exit_code == status


async def test_visible_rows_that_a_policy_keeps_from_deletion_are_named(postgresql_url, role):
    await fill(postgresql_url)
    await secure(postgresql_url, "store_events", "FOR SELECT USING (true)")
    for command, *options in JOBS[-2:]:
        failed = await cli(command, as_role(postgresql_url, role), *options, "--visible-rows-only", "--keep-files")
        assert (failed.exit_code, "still in store_events" in failed.output) == (1, True), failed.output


async def test_a_policy_on_adks_tables_stops_a_deletion_and_not_an_export(postgresql_url, role):
    await restore(WITH_JSON["postgresql"], postgresql_url)
    await legacy.upgrade(postgresql_url)
    await sql(postgresql_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    await secure(postgresql_url, "events")
    url = as_role(postgresql_url, role)
    assert "hide rows of events from" in (await cli("erase-user", url, "--user", "alice", "--yes")).output
    assert (await cli("export", url, "-")).exit_code == 0


async def test_a_tenant_recovers_runs_after_the_migration_and_sees_only_its_own_journal(postgresql_url, role):
    url, gate = postgresql_url, Gate()
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()
    assert alembic(url, "downgrade", "0003").returncode == 0
    await sql(url, f"ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM {role}")
    for table in {tables.sessions, *tables.OF_A_SESSION} - {tables.journal, tables.decisions}:
        await secure(url, table.name, "USING (user_id = 'alice')")
    assert (await cli("upgrade", url)).exit_code == 0
    await sql(url, "INSERT INTO store_journal VALUES ('shop', 'bob', 's1', 'steps', 1, 0, 'private', NULL)")
    async with ColumnSessionService(as_role(url, role), create_tables=False) as service:
        await service.create_session(**KEY)
        runner = durable(service, payment(gate))
        await crash(url, runner, await held_at(gate, runner, (await asked(runner)).reply(True)), gate)
        assert await sql(as_role(url, role), "SELECT DISTINCT user_id FROM store_journal") == [("alice",)]
        assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]
    assert await sql(url, "SELECT user_id FROM store_journal WHERE run <> 0") == [("bob",)]
