"""ADK's tables beside a store that is in use: an old process is stopped, or what it wrote is taken in."""

import pytest
import sqlalchemy as sa
from google.adk.sessions import DatabaseSessionService

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import stoppers
from session_store.legacy.commands.passes.merging import Merger
from tests.legacy.processes import FENCED
from tests.legacy.support import OLD_TABLES, PICKLED, assert_holds, key_of, kind_of, old_append, restore, table_names
from tests.legacy.test_preflight import refused
from tests.servers import sql, with_driver
from tests.support import KEY, alembic, said, texts

STRAY = {"app_name": "shop", "user_id": "alice", "session_id": "stray"}


async def write_with_adk(url, key=STRAY, **state):
    async with DatabaseSessionService(with_driver(url)) as adk:
        await adk.append_event(await adk.create_session(**key, state=state), said("stray"))


@pytest.fixture
async def dropped(url, truth):
    """As 0.2.0 left a database after `drop-legacy`."""
    await legacy.upgrade(url)
    await legacy.drop_legacy(url)
    await sql(url, *(f"DROP VIEW {name}" for name in stoppers.NAMES))
    return truth


async def test_an_old_process_cannot_start_after_the_drop(url, dropped):
    await legacy.drop_legacy(url)
    with pytest.raises(sa.exc.DBAPIError):
        await write_with_adk(url)
    assert (await table_names(url)).isdisjoint(OLD_TABLES)
    await assert_holds(url, dropped)
    assert alembic(url, "-x", "force=true", "downgrade", "base").returncode == 0
    await write_with_adk(url)


async def test_tables_that_came_back_are_refused_until_an_upgrade_has_taken_them_in(url, dropped):
    async with ColumnSessionService(url) as running:
        before = await running.get_user_state(app_name="shop", user_id="alice")
        await write_with_adk(url, **{"user:new": 1})
        async with ColumnSessionService(url) as starting:
            for call in (starting.prepare_tables(), operations.erase_user(running, user_id="alice", keep_files=True)):
                with pytest.raises(UpgradeError, match="session-store upgrade URL"):
                    await call
        with pytest.raises(UpgradeError, match="session-store upgrade URL"):
            await legacy.drop_legacy(url)
        assert (await legacy.status(url)).next_command == "session-store upgrade URL"

        report = await legacy.upgrade(url)
        assert (report.ok, report.phase, report.counts["events_copied"]) == (True, "finished", 1)
        assert texts(await running.get_session(**STRAY)) == ["stray"]
        assert await running.get_user_state(app_name="shop", user_id="alice") == before | {"new": 1}
        for session in dropped["sessions"]:
            assert len((await running.get_session(**key_of(session))).events) == len(session["events"])
        with pytest.raises(sa.exc.DBAPIError, match=FENCED):
            await sql(url, "DELETE FROM events")
        await operations.erase_user(running, user_id="alice", keep_files=True)
    assert await sql(url, "SELECT id FROM sessions") == []
    assert (await legacy.drop_legacy(url)).phase == "dropped"


async def test_a_leftover_copy_of_the_dropped_tables_stops_erasure_and_not_the_start(url, dropped):
    await restore(PICKLED[kind_of(url)], url)
    await assert_holds(url, dropped)
    async with ColumnSessionService(url) as service:
        with pytest.raises(UpgradeError, match="drop those tables"):
            await operations.erase_user(service, user_id="alice", keep_files=True)
    await refused(legacy.upgrade, url, "session-conflict")
    await old_append(url, dropped["sessions"][0])
    with pytest.raises(UpgradeError, match="would not see"):
        await assert_holds(url, dropped)


async def test_a_merge_replaces_nothing_that_the_store_has(url, service):
    await service.append_event(await service.create_session(**KEY, state={"user:tier": "ours"}), said("ours"))
    await write_with_adk(url, KEY, **{"user:tier": "theirs"})
    await refused(legacy.upgrade, url, "session-conflict.*'s1'.*state-conflict.*'tier'")
    await sql(url, "DELETE FROM events", "DELETE FROM sessions")
    await write_with_adk(url)
    await refused(legacy.upgrade, url, "--accept state-conflict")
    assert (await legacy.upgrade(url, accept=["state-conflict"])).phase == "finished"
    for key, text in ((KEY, "ours"), (STRAY, "stray")):
        session = await service.get_session(**key)
        assert (texts(session), session.state) == ([text], {"user:tier": "ours"})
    assert (await legacy.verify(url)).ok


async def test_a_merge_that_was_cut_off_respects_what_the_service_did_since(url, service, session, monkeypatch):
    deleted = STRAY | {"session_id": "deleted"}
    for key in (STRAY, deleted):
        await write_with_adk(url, key, k="old")
    with monkeypatch.context() as patched, pytest.raises(TypeError):
        patched.setattr(Merger, "_shared", None)
        await legacy.upgrade(url)
    await service.append_event(await service.get_session(**STRAY), said("continued", state={"k": "new"}))
    await service.delete_session(**deleted)
    assert (await legacy.upgrade(url)).phase == "finished"
    continued = await service.get_session(**STRAY)
    assert (texts(continued), continued.state) == (["stray", "continued"], {"k": "new"})
    assert await service.get_session(**deleted) is None
