"""Alembic owns the tables."""

import asyncio
import contextlib
import sys
import uuid

import pytest
import sqlalchemy as sa
from alembic import command
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService
from session_store.errors import SchemaError
from session_store.storage import tables
from session_store.storage.schema.revisions import alembic_config
from tests.servers import sql, with_driver
from tests.support import KEY, alembic, said, texts


async def on_connection(url, work):
    engine = create_async_engine(with_driver(url))
    async with engine.begin() as connection:
        result = await connection.run_sync(work)
    await engine.dispose()
    return result


def describe(connection):
    found = sa.inspect(connection)
    return {
        name: (
            [(c["name"], c["type"].compile(connection.dialect), c["nullable"], c["default"]) for c in columns],
            found.get_pk_constraint(name),
            [
                i | {"dialect_options": {k: str(v) for k, v in i.get("dialect_options", {}).items()}}
                for i in found.get_indexes(name)
            ],
            found.get_table_options(name) if connection.dialect.name == "mysql" else None,
        )
        for (_, name), columns in found.get_multi_columns().items()
        if name != tables.VERSION_TABLE
    }


async def test_the_revisions_produce_exactly_the_tables_module(url):
    done = alembic(url, "upgrade", "head")
    assert done.returncode == 0, done.stderr
    assert await sql(url, f"SELECT version_num FROM {tables.VERSION_TABLE}") == [(tables.HEAD_REVISION,)]
    by_revisions = await on_connection(url, describe)
    await on_connection(url, tables.metadata.drop_all)
    assert await on_connection(url, describe) == {}
    await on_connection(url, tables.metadata.create_all)
    assert await on_connection(url, describe) == by_revisions
    assert all(name.startswith("store_") for name in by_revisions)


async def test_without_create_tables_an_empty_database_stays_empty(url):
    async with ColumnSessionService(url, create_tables=False) as service:
        with pytest.raises(SchemaError, match=r"missing.*session-store upgrade"):
            await service.create_session(**KEY)
    assert await on_connection(url, describe) == {}


async def test_an_older_schema_names_the_command_and_works_after_it(url, service, session):
    await service.append_event(session, said("kept"))
    await on_connection(url, lambda connection: command.downgrade(alembic_config(connection=connection), "0001"))
    async with ColumnSessionService(url, create_tables=False) as restarted:
        with pytest.raises(SchemaError, match=r"revision 0001, which is older.*alembic upgrade head"):
            await restarted.get_session(**KEY)
        await on_connection(url, lambda connection: command.upgrade(alembic_config(connection=connection), "head"))
        assert texts(await restarted.get_session(**KEY)) == ["kept"]


@pytest.mark.parametrize("revision", ["0001", "0002", "0003"])
async def test_the_start_migrates_an_older_schema(url, service, session, revision):
    await service.append_event(session, said("kept"))
    await on_connection(url, lambda connection: command.downgrade(alembic_config(connection=connection), revision))
    async with ColumnSessionService(url) as restarted:
        assert texts(await restarted.get_session(**KEY)) == ["kept"]
    assert await sql(url, f"SELECT version_num FROM {tables.VERSION_TABLE}") == [(tables.HEAD_REVISION,)]


async def test_a_newer_schema_asks_for_a_newer_package(url, session):
    await sql(url, f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    async with ColumnSessionService(url) as restarted:
        with pytest.raises(SchemaError, match=r"newer than this code.*Upgrade the adk-session-store package"):
            await restarted.get_session(**KEY)


async def test_a_first_start_that_dies_at_any_statement_can_be_repeated(url):
    class Died(Exception):
        pass

    def die_at_a_later_statement_each_time(connection, cursor, statement, *_):
        nonlocal left
        if statement.lstrip().startswith("CREATE"):
            left -= 1
            if left < 0:
                raise Died

    async with ColumnSessionService(url) as service:
        sa.event.listen(service.db_engine.sync_engine, "before_cursor_execute", die_at_a_later_statement_each_time)
        for deaths in range(30):
            left = deaths
            with contextlib.suppress(Died):
                await service.prepare_tables()
                break
        assert deaths > 3
        assert (await service.create_session(**KEY)).id == "s1"


async def test_services_of_one_process_set_up_at_once(url):
    services = [ColumnSessionService(url) for _ in range(4)]
    await asyncio.gather(*(each.create_session(app_name="a", user_id="u", state={"app:k": 1}) for each in services))
    assert len((await services[0].list_sessions(app_name="a")).sessions) == 4


async def test_a_start_with_nothing_to_migrate_does_not_import_alembic(url, session, monkeypatch):
    monkeypatch.setitem(sys.modules, "alembic", None)
    # With attachments or keys, a start looks for revisions that it may need.
    async with ColumnSessionService(url, min_attachment_bytes=2**16) as service:
        assert (await service.get_session(**KEY)).id == session.id


async def test_an_applications_own_sessions_table_is_left_alone(url):
    await sql(url, "CREATE TABLE sessions (id integer, token text)", "INSERT INTO sessions VALUES (1, 'cookie')")
    async with ColumnSessionService(url) as service:
        await service.create_session(**KEY)
        await service.delete_session(**KEY)
    assert await sql(url, "SELECT * FROM sessions") == [(1, "cookie")]


async def test_a_role_with_only_dml_rights_is_enough(postgresql_url):
    async with ColumnSessionService(postgresql_url) as as_dba:
        await as_dba.prepare_tables()
    role = f"app_{uuid.uuid4().hex}"
    await sql(
        postgresql_url,
        f"CREATE ROLE {role} LOGIN PASSWORD 'pw'",
        "REVOKE CREATE ON SCHEMA public FROM PUBLIC",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}",
    )
    async with ColumnSessionService(
        sa.make_url(postgresql_url).set(username=role, password="pw"), create_tables=False
    ) as service:
        session = await service.create_session(**KEY, state={"app:k": 1})
        await service.append_event(session, said("hi", state={"user:k": 1}))
        assert texts(await service.get_session(**KEY)) == ["hi"]
        await service.delete_session(**KEY)
    await sql(postgresql_url, f"DROP OWNED BY {role}", f"DROP ROLE {role}")
