"""What the preflight finds on PostgreSQL."""

import asyncio
import re
import subprocess
import uuid

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import legacy
from session_store.storage.schema import revisions
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import FIXTURES, OLD_TABLES, assert_holds, key_of, old_append, pickled, restore
from tests.legacy.test_preflight import finding, found, refused
from tests.servers import sql

FIXTURE = "1.17.0-postgresql"


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


@pytest.fixture
async def roles(url, truth):
    """`app` owns ADK's tables, and `dba` has no rights yet."""
    app, dba = (f"{name}_{uuid.uuid4().hex[:8]}" for name in ("app", "dba"))
    await sql(
        url,
        *(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'" for role in (app, dba)),
        f"GRANT CREATE ON SCHEMA public TO {app}",
        *(f"ALTER TABLE {table} OWNER TO {app}" for table in OLD_TABLES),
    )
    yield app, dba
    await sql(url, f"DROP OWNED BY {app}, {dba} CASCADE", f"DROP ROLE {app}, {dba}")


def as_role(url, role):
    return sa.make_url(url).set(username=role, password="pw").render_as_string(hide_password=False)


async def test_hidden_rows_block_every_command(url, truth, roles):
    app, _ = roles
    limited = as_role(url, app)
    await sql(
        url,
        "ALTER TABLE events ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY tenant ON events USING (user_id = 'alice')",
    )
    assert found(await legacy.status(limited)) == {}
    await sql(url, "ALTER TABLE events FORCE ROW LEVEL SECURITY")
    report = await legacy.status(limited)
    assert (report.ok, report.counts, report.schema, report.owner) == (False, {}, "public", app)
    await refused(legacy.upgrade, limited, "hidden-rows")

    await sql(url, finding(report, "hidden-rows").remedy.partition(": ")[2])
    await legacy.upgrade(limited, live=True)
    await sql(url, f"ALTER ROLE {app} NOBYPASSRLS")
    await refused(legacy.finish, limited, "hidden-rows")
    await legacy.finish(url)
    await refused(legacy.rollback, limited, "hidden-rows")
    await refused(legacy.drop_legacy, limited, "hidden-rows")
    await assert_holds(url, truth)


async def test_the_grants_that_it_names_are_enough(url, truth, roles):
    app, dba = roles
    limited = as_role(url, dba)
    report = await legacy.status(limited)
    assert found(report).items() >= {"cannot-read": "blocker", "not-owner": "blocker", "other-owner": "warning"}.items()
    await refused(legacy.upgrade, limited, f"GRANT SELECT, UPDATE, TRIGGER ON public.events TO {dba};")
    await sql(url, *(each.remedy for each in report.preflight if each.is_blocker))
    assert found(await legacy.upgrade(limited)) == {}
    assert await sql(url, "SELECT DISTINCT tableowner::text FROM pg_tables WHERE schemaname = 'public'") == [(app,)]
    assert (await legacy.drop_legacy(limited)).phase == "dropped"
    await assert_holds(url, truth)


async def test_a_store_in_another_schema_is_named(url, truth):
    await legacy.upgrade(url, live=True)
    await sql(
        url,
        "CREATE SCHEMA personal",
        *(f"ALTER TABLE {name} SET SCHEMA personal" for name in revisions.TABLE_NAMES),
        f"ALTER DATABASE {sa.make_url(url).database} SET search_path = personal, public",
    )
    assert "personal and ADK's in public" in finding(await legacy.status(url), "other-schema").message


async def test_settings_indexes_partitions_and_locks_are_named(url, truth):
    with pytest.raises(sa.exc.IntegrityError):
        await sql(url, "CREATE UNIQUE INDEX CONCURRENTLY cut_off ON events (app_name)")
    await sql(
        url,
        "DROP TABLE app_states",
        "CREATE TABLE app_states (app_name text, state jsonb, update_time timestamp) PARTITION BY LIST (app_name)",
        "CREATE TABLE other_apps PARTITION OF app_states DEFAULT",
        "CREATE PUBLICATION some_tables FOR TABLE app_states",
        "CREATE FUNCTION first_of(s sessions) RETURNS text LANGUAGE sql AS 'SELECT s.id'",
        f"ALTER DATABASE {sa.make_url(url).database} SET statement_timeout = '30s'",
        f"ALTER DATABASE {sa.make_url(url).database} SET default_transaction_read_only = on",
    )
    engine = create_async_engine(servers.with_driver(url))
    async with engine.connect() as reader:
        pid = await reader.scalar(sa.text("SELECT pg_backend_pid() FROM events, pg_sleep(1) LIMIT 1"))
        report = await legacy.status(url)
    await engine.dispose()
    blockers = dict.fromkeys(("read-only", "publication-left-behind", "own-view", "own-constraint"), "blocker")
    warnings = dict.fromkeys(("timeout", "invalid-index", "partitioned", "no-replica-identity"), "warning")
    assert found(report) == blockers | warnings
    assert f"pid {pid} " in finding(report, "lock-holder").message


@pytest.fixture
def latin1_url(postgresql_server):
    with servers.new_database(postgresql_server, "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0") as url:
        yield url


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_row_that_latin1_cannot_store_is_named(latin1_url, driver):
    dump = (FIXTURES / FIXTURE / "dump.sql").read_text("utf-8")
    await sql(latin1_url, *re.findall(r"^CREATE TABLE .*?;", dump, re.MULTILINE | re.DOTALL))
    await sql(
        latin1_url,
        "ALTER TABLE events ADD PRIMARY KEY (id, app_name, user_id, session_id)",
        "INSERT INTO sessions VALUES ('shop', 'ann', 's', '{}', '2027-01-01', '2027-01-01')",
    )
    session = {"app_name": "shop", "user_id": "ann", "id": "s"}
    await old_append(latin1_url, session, actions=pickled(state_delta={"k": "caf\xe9"}))
    dash = await old_append(latin1_url, session, actions=pickled(state_delta={"k": "9\u20135"}))
    url = latin1_url.replace("postgresql://", f"postgresql+{driver}://")

    report = await legacy.status(url)
    assert found(report) == {"encoding": "warning", "unstorable-row": "blocker"}
    assert f"store: 1. events {(*key_of(session).values(), dash)!r}" in finding(report, "unstorable-row").message
    await refused(legacy.upgrade, url, rf"{dash}.*U\+2013")
    await sql(url, "DELETE FROM events WHERE id = :id", id=dash)
    assert (await legacy.upgrade(url)).phase == "finished"


@pytest.mark.parametrize("what", ["ALL TABLES", "TABLES IN SCHEMA public"])
async def test_a_publication_blocks_even_while_no_subscriber_is_connected(url, truth, what):
    if "SCHEMA" in what and await sql(url, "SELECT to_regclass('pg_publication_namespace')") == [(None,)]:
        pytest.skip("PostgreSQL publishes a schema since release 15")
    await sql(url, f"CREATE PUBLICATION everything FOR {what}")
    assert found(await legacy.status(url)) == {"publication": "blocker"}


async def test_a_publication_is_carried_over_by_adding_the_counterparts(url, truth):
    await sql(url, "CREATE PUBLICATION reports FOR TABLE sessions, events")
    await legacy.upgrade(url, live=True, accept=["publication-left-behind"])
    await sql(url, "ALTER PUBLICATION reports ADD TABLE store_sessions")
    await refused(legacy.finish, url, "publication-left-behind")
    await sql(url, "ALTER PUBLICATION reports ADD TABLE store_events")
    assert (await legacy.finish(url)).phase == "finished"


async def test_a_rule_and_partitions_for_retention_block(url, truth):
    await sql(
        url,
        "CREATE RULE keep AS ON DELETE TO events DO INSTEAD NOTHING",
        "DROP TABLE app_states",
        "CREATE TABLE app_states (app_name text, state jsonb, update_time timestamp) PARTITION BY RANGE (update_time)",
    )
    assert found(await legacy.status(url)) == {"own-trigger": "blocker", "partitioned": "blocker"}


async def eventually(url, query, expected):
    async with asyncio.timeout(60):
        while await sql(url, query) != expected:
            await asyncio.sleep(0.1)


def copy_definitions(source, target, *options):
    dump = [servers.find_binary("pg_dump"), "--schema-only", "--no-publications", *options, source]
    load = [servers.find_binary("psql"), "-v", "ON_ERROR_STOP=1", target]
    subprocess.run(load, input=subprocess.check_output(dump), check=True, capture_output=True)


@pytest.fixture
def publisher_and_subscriber():
    class Publisher(servers.LocalPostgres):
        def initialise(self):
            super().initialise()
            (self.folder / "data/postgresql.auto.conf").write_text("wal_level = logical\n")

    with needing_a_server(), Publisher() as publisher, servers.LocalPostgres() as subscriber:
        yield publisher.url, subscriber.url


@pytest.mark.slow
async def test_the_documented_steps_keep_a_subscriber_going(publisher_and_subscriber):
    publisher, subscriber = publisher_and_subscriber
    truth = await restore(FIXTURE, publisher)
    await sql(publisher, "CREATE TABLE orders (id int PRIMARY KEY)", "CREATE PUBLICATION everything FOR ALL TABLES")
    copy_definitions(publisher, subscriber)
    await sql(subscriber, f"CREATE SUBSCRIPTION reporting CONNECTION '{publisher}' PUBLICATION everything")
    ready = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"
    await eventually(subscriber, ready, [(True,)])
    await refused(legacy.upgrade, publisher, "everything.*reporting")

    await sql(subscriber, "ALTER SUBSCRIPTION reporting DISABLE")
    await eventually(publisher, "SELECT bool_or(active) FROM pg_replication_slots", [(False,)])
    await legacy.upgrade(publisher, live=True, accept=["publication"])
    copy_definitions(publisher, subscriber, "--table=store_*")
    await sql(subscriber, "ALTER SUBSCRIPTION reporting ENABLE", "ALTER SUBSCRIPTION reporting REFRESH PUBLICATION")
    await eventually(subscriber, ready, [(True,)])

    await legacy.finish(publisher)
    await legacy.drop_legacy(publisher)  # It updates and deletes, which needs a replica identity.
    await sql(publisher, "INSERT INTO orders VALUES (1)")
    await eventually(subscriber, "SELECT id FROM orders", [(1,)])
    await assert_holds(subscriber, truth)
