"""`doctor` on the schema, the fence and ADK's tables, and on what will break the next migration."""

import re
import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, SchemaError
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import PICKLED, key_of, kind_of, old_append, restore, table_names
from tests.operations.test_hidden_rows import as_role, role, secure  # noqa: F401
from tests.released.support import revision_of, stored_by
from tests.replication import until
from tests.servers import sql
from tests.support import KEY, alembic, cli_json, said


async def faults(url, *options, status=1):
    return {fault["code"]: fault for fault in (await cli_json("doctor", url, *options, status=status))["faults"]}


async def follow(url, fault):
    await sql(url, *(statement for statement in fault["remedy"].split(";") if statement.strip()))


async def test_it_neither_creates_nor_migrates(url):
    await sql(url, "CREATE TABLE other (id int)")
    assert (list(await faults(url)), await table_names(url)) == (["no-store"], {"other"})
    await stored_by("0.2.0", "plain", url)
    assert (list(await faults(url)), await revision_of(url)) == (["old-schema"], "0003")


async def test_missing_parts_of_the_schema(url, session):
    await sql(url, "DROP INDEX store_events_by_id" + " ON store_events" * (kind_of(url) == "mysql"))
    await follow(url, (await faults(url))["missing-index"])
    assert await faults(url, status=0) == {}
    await sql(url, "DROP TABLE store_attachments")
    assert "store_attachments is missing" in (await faults(url))["incomplete-schema"]["message"]


BREAKING_THE_FENCE = {
    "sqlite": ["DROP TRIGGER store_fence_events_insert", "DROP TRIGGER store_fence_sessions_delete"],
    "postgresql": ["DROP TRIGGER store_fence ON events", "ALTER TABLE events DISABLE TRIGGER store_fence"],
    "mysql": ["DROP TRIGGER store_fence_events_insert", "UPDATE store_upgrade SET through_fence = 1"],
}


async def test_an_upgrade_from_its_start_until_adks_tables_come_back(url):
    truth = await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url, live=True)
    assert list(await faults(url, status=0)) == ["unfinished-upgrade"]
    await legacy.finish(url)
    for statement in BREAKING_THE_FENCE[kind_of(url)]:
        assert ((checkup := await cli_json("doctor", url))["faults"], checkup["unverifiable"]) == ([], 0)
        await sql(url, statement)
        assert list(await faults(url)) == ["broken-fence"]
        assert (await legacy.upgrade(url)).ok
        with pytest.raises(sa.exc.DBAPIError, match="moved to the store_ tables"):
            await old_append(url, truth["sessions"][0])
    await legacy.drop_legacy(url)
    assert await faults(url, status=0) == {}
    await sql(url, "DROP VIEW app_states", "DROP VIEW adk_internal_metadata")
    await restore(PICKLED[kind_of(url)], url)
    assert list(await faults(url)) == ["adk-tables"]


@pytest.mark.parametrize("loss", ["DROP USER {dba}", "REVOKE TRIGGER ON {database}.* FROM {dba}"])
async def test_the_account_that_made_the_fence_on_mysql_is_gone(mysql_url, loss):
    url, dba, app = sa.make_url(mysql_url), *(f"{name}_{uuid.uuid4().hex[:8]}" for name in ("dba", "app"))
    as_dba, as_app = (url.set(username=name, password="pw").render_as_string(False) for name in (dba, app))
    session, *_ = (await restore(PICKLED["mysql"], mysql_url))["sessions"]
    for name, rights in ((dba, "ALL"), (app, "SELECT, INSERT, UPDATE, DELETE")):
        await sql(url, f"CREATE USER {name} IDENTIFIED BY 'pw'", f"GRANT {rights} ON {url.database}.* TO {name}")
    try:
        await servers.allow_triggers(mysql_url, dba)
        assert (await legacy.upgrade(as_dba)).ok
        assert list(await faults(as_app, status=0)) == ["cannot-migrate"]
        await sql(url, loss.format(dba=dba, database=url.database))
        async with ColumnSessionService(as_app) as service:
            with pytest.raises(DatabaseError, match="Run `session-store upgrade URL`"):
                await service.delete_session(**key_of(session))
            for anybody in (as_app, mysql_url):
                assert "account that made" in (await faults(anybody))["broken-fence"]["message"]
            assert (await legacy.upgrade(mysql_url)).ok
            await service.delete_session(**key_of(session))
        assert list(await faults(as_app, status=0)) == ["cannot-migrate"]
    finally:
        await sql(url, f"DROP USER IF EXISTS {dba}, {app}")


async def test_rights_on_mysql_that_were_given_table_by_table(mysql_url):
    await stored_by("0.2.0", "plain", mysql_url)
    url = sa.make_url(mysql_url).set(username=(user := f"app_{uuid.uuid4().hex[:8]}"), password="pw")
    granting = [f"GRANT SELECT, INSERT ON {name} TO {user}" for name in await table_names(mysql_url)]
    await sql(mysql_url, f"CREATE USER {user} IDENTIFIED BY 'pw'", *granting)
    try:
        found = await faults(url.render_as_string(False))
        assert list(found) == ["old-schema", "missing-right", "cannot-migrate"]
        await follow(mysql_url, found["missing-right"])
        assert "missing-right" not in await faults(url.render_as_string(False))
    finally:
        await sql(mysql_url, f"DROP USER {user}")


async def test_rights_and_policies(postgresql_url, role):  # noqa: F811
    url, limited = postgresql_url, as_role(postgresql_url, role)
    await legacy.upgrade(url)
    assert (await faults(limited, status=0))["cannot-migrate"]["severity"] == "warning"
    await sql(url, f"REVOKE DELETE ON store_journal FROM {role}")
    await follow(url, (await faults(url))["missing-right"])
    assert await faults(url, status=0) == {}

    await secure(url, "store_sessions", "USING (user_id = current_user)")
    assert "hidden-rows" in await faults(limited)
    await follow(url, (await faults(url))["unprotected-table"])
    assert await faults(url, status=0) == {}
    assert list(await faults(limited, "--visible-rows-only", status=0)) == ["cannot-migrate"]
    await sql(url, "CREATE POLICY by_author ON store_events AS RESTRICTIVE USING (author <> 'audit')")
    assert "by_author on store_events" in (await faults(url))["policies-not-copied"]["message"]
    await faults(url, "--accept", "policies-not-copied", status=0)


async def test_a_publication_blocks_each_way_of_creating_tables(postgresql_url):
    url = postgresql_url
    await sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    async with ColumnSessionService(url) as service:
        with pytest.raises(SchemaError, match="--accept publication"):
            await service.create_session(**KEY)
    assert "--accept publication" in alembic(url, "upgrade", "head").stdout
    assert await table_names(url) == set()
    assert alembic(url, "-x", "accept=publication", "upgrade", "head").returncode == 0
    assert list(await faults(url)) == ["publication"]
    await faults(url, "--accept", "publication", status=0)


class Publishing(servers.LocalPostgres):
    def initialise(self):
        super().initialise()
        with (self.folder / "data/postgresql.conf").open("a") as settings:
            settings.write("wal_level = logical\nfsync = off\nwal_retrieve_retry_interval = 100ms\n")


@pytest.fixture
def two_servers():
    with needing_a_server(), Publishing() as publisher, Publishing() as subscriber:
        yield publisher.url, subscriber.url


async def test_the_remedy_for_a_publication_keeps_a_subscriber_going(two_servers):
    publisher, subscriber = two_servers
    for url in two_servers:
        await stored_by("0.2.0", "plain", url)
    await sql(publisher, "CREATE PUBLICATION everything FOR ALL TABLES")
    subscribing = f"CREATE SUBSCRIPTION reports CONNECTION '{publisher}' PUBLICATION everything WITH (copy_data = off)"
    await sql(subscriber, subscribing)
    with pytest.raises(SchemaError, match="Nothing was changed") as refusal:
        await legacy.upgrade(publisher)
    remedy = (await faults(publisher))["publication"]["remedy"]
    assert (remedy in str(refusal.value), await revision_of(publisher)) == (True, "0003")

    await sql(subscriber, *re.search("run: (.*); Then", remedy)[1].split("; "))
    await legacy.upgrade(publisher, accept=["publication"])
    await sql(subscriber, "ALTER SUBSCRIPTION reports REFRESH PUBLICATION")
    async with ColumnSessionService(publisher) as service:
        await service.append_event(await service.create_session(**KEY | {"user_id": "new"}), said("hello"))
    await until(lambda: sql(subscriber, "SELECT 1 FROM store_events WHERE user_id = 'new'"))
    assert await faults(subscriber, status=0) == {}
