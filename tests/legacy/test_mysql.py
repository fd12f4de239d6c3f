"""What only MySQL and MariaDB do to an upgrade."""

import datetime
import re
import uuid

import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import UpgradeError
from tests.legacy.processes import FENCED
from tests.legacy.support import FIXTURES, key_of, restore
from tests.legacy.test_preflight import found
from tests.servers import allow_triggers, sql
from tests.support import KEY, said


async def test_users_who_shared_a_row_both_keep_it(mysql_url):
    truth = await restore("1.16.0-mariadb", mysql_url)
    report = await legacy.upgrade(mysql_url)
    assert any("'Alice'" in note and "'alice'" in note and "shared one row" in note for note in report.notes)
    async with ColumnSessionService(mysql_url) as service:
        for session in truth["sessions"][:2]:
            await service.append_event(
                await service.get_session(**key_of(session)), Event(state={f"user:{session['user_id']}": 1})
            )
        await service.append_event(
            await service.get_session(**key_of(truth["sessions"][1])), Event(state={"user:tier": 0})
        )
        assert "Alice" not in await service.get_user_state(app_name="shop", user_id="alice")
        await legacy.rollback(mysql_url)
        await legacy.upgrade(mysql_url)
        shared = await service.get_user_state(app_name="shop", user_id="alice")
    assert (shared["alice"], shared["Alice"], shared["tier"]) == (1, 1, 0)


async def test_the_bridge_does_not_take_one_spelling_for_another(mysql_url):
    truth = await restore("1.16.0-mariadb", mysql_url)
    await legacy.upgrade(mysql_url, live=True)
    key = key_of(truth["sessions"][0])
    async with ColumnSessionService(mysql_url) as service:
        assert await service.get_session(**key | {"user_id": "ALICE"}) is None
        await service.delete_session(**key | {"user_id": "ALICE"})
        with pytest.raises(UpgradeError, match="collation"):
            await service.create_session(**key | {"user_id": "ALICE"})
        assert len((await service.get_session(**key)).events) == len(truth["sessions"][0]["events"])


async def test_a_pickle_past_a_blob_is_refused_and_not_cut(mysql_url):
    await restore("1.16.0-mariadb", mysql_url)
    await legacy.upgrade(mysql_url, live=True)
    async with ColumnSessionService(mysql_url) as service:
        session = await service.create_session(**KEY)
        large = said("large", state={"k": "x" * 70_000})
        with pytest.raises(UpgradeError, match=r"events\.actions holds 65,535"):
            await service.append_event(session, large)
        await sql(mysql_url, "ALTER TABLE events MODIFY actions LONGBLOB NOT NULL")
        await service.append_event(session, large)
        assert (await service.get_session(**KEY)).events == [large]


async def test_the_fence_needs_the_right_to_create_triggers_but_not_to_lock_tables(mysql_url):
    await restore("1.40.0-mariadb", mysql_url)
    url, user = sa.make_url(mysql_url), f"dba_{uuid.uuid4().hex[:8]}"
    accounts = [f"{user}@'{host}'" for host in ("%", "localhost")]
    for account in accounts:
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, DROP ON {url.database}.* TO {account}"
        await sql(mysql_url, f"CREATE USER {account} IDENTIFIED BY 'pw'", grant)
    await allow_triggers(mysql_url, *accounts)
    limited = url.set(username=user, password="pw").render_as_string(hide_password=False)
    with pytest.raises(UpgradeError, match="GRANT TRIGGER ON"):
        await legacy.upgrade(limited)
    await sql(mysql_url, *(f"GRANT TRIGGER ON {url.database}.* TO {account}" for account in accounts))
    report = await legacy.upgrade(limited)
    assert (report.phase, list(found(report))) == ("finished", ["no-lock-tables"])
    with pytest.raises(sa.exc.DBAPIError, match=FENCED):
        await sql(mysql_url, "DELETE FROM events")
    await sql(mysql_url, *(f"DROP USER {account}" for account in accounts))


@pytest.mark.parametrize(("character_set", "lacked"), [("utf8mb3", "😀"), ("latin1", "☃")])
async def test_an_id_that_adks_tables_cannot_hold(mysql_url, character_set, lacked):
    dump = (FIXTURES / "1.40.0-mariadb/dump.sql").read_text("utf-8")
    tables = re.findall(r"CREATE TABLE .*?\n\)", dump, re.S)
    creating = [
        f"{re.sub(r'CHARACTER SET utf8mb4 COLLATE .*?_bin', '', each)} CHARSET={character_set}" for each in tables
    ]
    rows = "INSERT INTO user_states VALUES ('shop', 'é?', '{\"k\": 1}', NOW())"
    await sql(mysql_url, "SET foreign_key_checks = 0", *creating, rows)
    assert (await legacy.upgrade(mysql_url, legacy_timezone="UTC")).ok
    user = f"é{lacked}"
    async with ColumnSessionService(mysql_url) as service:
        for name in ("deleted", "pruned", "erased"):
            session = await service.create_session(**KEY | {"user_id": user, "session_id": name})
            await service.append_event(
                session, said("hi", state={"user:k": 2}, timestamp=1 if name == "pruned" else 4e9)
            )
        assert (await legacy.verify(mysql_url)).ok
        with pytest.raises(UpgradeError, match=f"is {character_set}, which lacks .*{user}.*utf8mb4"):
            await legacy.rollback(mysql_url, adk_version="1.40")
        await service.delete_session(app_name="shop", user_id=user, session_id="deleted")
        assert (await operations.prune(service, older_than=datetime.timedelta(days=1)))["sessions"] == 1
        assert (await operations.erase_user(service, user_id=user))["sessions"] == 1
        assert await sql(mysql_url, "SELECT user_id FROM user_states") == [("é?",)]
        await service.create_session(**KEY | {"user_id": user}, state={"user:k": 3})
    assert (await legacy.drop_legacy(mysql_url)).phase == "dropped"
