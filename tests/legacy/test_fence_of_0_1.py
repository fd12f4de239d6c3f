"""On MySQL, 0.1.0 made fence triggers that cannot be switched off. Alembic revision 0004 replaces them."""

import asyncio
import contextlib
import itertools
import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy
from session_store.errors import SchemaError
from tests.legacy.processes import FENCED
from tests.legacy.support import OLD_TABLES, PICKLED, assert_holds, old_append, restore
from tests.legacy.test_locks import transaction
from tests.released import source
from tests.servers import sql

TRIGGERS = "SELECT trigger_name, action_statement FROM information_schema.triggers WHERE trigger_schema = DATABASE()"


@pytest.fixture(scope="module")
def first_release(released_source, tmp_path_factory):
    return source.extract(tmp_path_factory.mktemp("released"), "0.1.0")


@pytest.fixture
async def truth(mysql_url, first_release):
    truth = await restore(PICKLED["mysql"], mysql_url)
    await asyncio.to_thread(source.run, first_release, "-m", "session_store", "upgrade", mysql_url)
    assert ["store_upgrade" in body for _, body in await sql(mysql_url, TRIGGERS)] == [False] * 12
    return truth


async def assert_fenced(url, truth):
    with pytest.raises(sa.exc.DBAPIError, match=FENCED):
        await old_append(url, truth["sessions"][0])
    for table in OLD_TABLES:
        for write in (f"DELETE FROM {table}", f"UPDATE {table} SET app_name = app_name"):
            with pytest.raises(sa.exc.DBAPIError, match=FENCED):
                await sql(url, write)


class CutOff(Exception):
    pass


@contextlib.contextmanager
def cut_off_after(statements):
    """MySQL commits each statement on a trigger by itself, so an error leaves what a killed process would."""
    count = itertools.count(1)

    def fail(connection, cursor, statement, *_):
        if statement.startswith(("CREATE TRIGGER", "DROP TRIGGER")) and next(count) == statements:
            raise CutOff

    sa.event.listen(sa.Engine, "after_cursor_execute", fail)
    try:
        with pytest.raises(CutOff):
            yield
    finally:
        sa.event.remove(sa.Engine, "after_cursor_execute", fail)


async def test_the_fence_holds_throughout_the_migration_and_lifts_beside_a_backup(mysql_url, truth):
    # Replacing a trigger takes four statements, and a repeat skips the first. So these runs stop after the first
    # trigger's first, second, third and fourth statement, and then in the middle of a later trigger.
    for statements in (1, 1, 2, 3, 22):
        with cut_off_after(statements):
            await legacy.upgrade(mysql_url)
        await assert_fenced(mysql_url, truth)
    assert (await legacy.upgrade(mysql_url)).notes == ["The upgrade is already finished."]
    assert ["store_upgrade" in body for _, body in await sql(mysql_url, TRIGGERS)] == [True] * 12
    await assert_fenced(mysql_url, truth)
    await assert_holds(mysql_url, truth)

    async with transaction(mysql_url, *(f"SELECT count(*) FROM {table}" for table in OLD_TABLES)):
        report = await asyncio.wait_for(legacy.rollback(mysql_url), 60)
        assert (report.phase, "backup" in "".join(report.notes)) == ("rolled_back", True)
        await old_append(mysql_url, truth["sessions"][0])
    await legacy.rollback(mysql_url)
    assert await sql(mysql_url, TRIGGERS) == []


@pytest.fixture
async def limited_url(mysql_url):
    """As a user who may create tables, but not triggers."""
    url, user = sa.make_url(mysql_url), f"app_{uuid.uuid4().hex[:8]}"
    accounts = [f"{user}@'{host}'" for host in ("%", "localhost")]
    for account in accounts:
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX ON {url.database}.* TO {account}"
        await sql(mysql_url, f"CREATE USER {account} IDENTIFIED BY 'pw'", grant)
    yield url.set(username=user, password="pw").render_as_string(hide_password=False)
    await sql(mysql_url, *(f"DROP USER {account}" for account in accounts))


async def start_a_service(url):
    async with ColumnSessionService(url) as service:
        return (await service.list_sessions(app_name="shop")).sessions


async def test_a_user_who_cannot_see_the_triggers_is_told_who_must_migrate(mysql_url, truth, limited_url):
    with pytest.raises(SchemaError, match=r"session-store upgrade URL.*TRIGGER"):
        await start_a_service(limited_url)
    await assert_fenced(mysql_url, truth)
    await legacy.upgrade(mysql_url)
    assert ["store_upgrade" in body for _, body in await sql(mysql_url, TRIGGERS)] == [True] * 12
    await assert_holds(limited_url, truth)


async def test_without_a_fence_the_migration_needs_no_right_to_triggers(limited_url):
    assert await start_a_service(limited_url) == []
