import datetime

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, legacy
from session_store.legacy.bridge import BridgedStore
from session_store.operations import erase_user, prune
from tests.legacy.support import PICKLED, key_of, kind_of, old_append, restore, table_names
from tests.servers import sql
from tests.support import KEY, asks, cli, cli_json, said

DAY = datetime.timedelta(days=1)


async def session_ids(service):
    return sorted(each.id for each in (await service.list_sessions(app_name="shop")).sessions)


async def test_prune_spares_the_recent_and_the_waiting(url, service):
    events = {f"old-{n}": Event(timestamp=1, state={"k": 1, "user:k": 1}) for n in range(45)}
    for id, event in (events | {"recent": Event(), "waiting": asks("q", timestamp=1)}).items():
        await service.append_event(await service.create_session(**KEY | {"session_id": id}), event)
    counts = {
        "sessions": 45,
        "events": 45,
        "decisions": 0,
        "runs": 0,
        "files": 0,
        "unfinished": 0,
        "waiting": 1,
        "became_active": 0,
    }
    assert await cli_json("prune", url, "--older-than", "90d", "--dry-run") == counts
    assert len(await session_ids(service)) == 47
    assert await cli_json("prune", url, "--older-than", "90d") == counts
    assert await session_ids(service) == ["recent", "waiting"]
    await prune(service, older_than=DAY, include_waiting=True)
    assert await session_ids(service) == ["recent"]
    assert await service.get_user_state(app_name="shop", user_id="alice") == {"k": 1}
    assert await sql(url, "SELECT 1 FROM store_session_states UNION ALL SELECT 1 FROM store_interrupts") == []


async def test_prune_spares_a_session_that_became_active(service, session, monkeypatch):
    await service.append_event(session, Event(timestamp=1))
    delete = BridgedStore.delete_unchanged

    async def append_first(store, *arguments):
        await service.append_event(session, said("back", timestamp=0.5))
        return await delete(store, *arguments)

    monkeypatch.setattr(BridgedStore, "delete_unchanged", append_first)
    assert (await prune(service, older_than=DAY))["became_active"] == 1
    assert await session_ids(service) == ["s1"]


async def test_prune_sees_what_1x_wrote_and_removes_old_copies(url):
    truth = await restore(PICKLED[kind_of(url)], url)
    await sql(url, "UPDATE events SET timestamp = '2020-01-01 00:00:00'")
    await legacy.upgrade(url, live=True, legacy_timezone="UTC")
    await old_append(url, truth["sessions"][1], when="2100-01-01 00:00:00")
    async with ColumnSessionService(url) as service:
        await prune(service, older_than=DAY, app_name="shop", include_waiting=True, keep_files=True)
    assert await sql(url, "SELECT id FROM sessions WHERE app_name = 'shop'") == [(truth["sessions"][1]["id"],)]


async def traces_of(url, user):
    found = set()
    for table in await table_names(url):
        if any(
            user in (cell, cell.decode(errors="ignore") if isinstance(cell, bytes) else None)
            for row in await sql(url, f"SELECT * FROM {table}")
            for cell in row
        ):
            found.add(table)
    return found


@pytest.mark.parametrize("live", [False, True])
async def test_erasing_a_user_leaves_no_row_of_theirs(url, live):
    truth = await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url, live=live)
    assert await traces_of(url, "alice") >= {"events", "user_states", "store_events", "store_interrupts"}
    async with ColumnSessionService(url) as service:
        assert (await cli("erase-user", url, "--user", "alice", input="n\n")).exit_code == 1
        assert "has saved files" in (await cli("erase-user", url, "--user", "alice", "--yes")).output
        assert await erase_user(service, user_id="alice", app_name="travel") == {"sessions": 1, "files": 0}
        assert await cli_json("erase-user", url, "--user", "alice", "--yes", "--keep-files") == {
            "sessions": 1,
            "files": 0,
        }
        assert await traces_of(url, "alice") == set()
        other = truth["sessions"][1]
        assert (await service.get_session(**key_of(other))).state == other["state"]
    assert (await legacy.verify(url)).ok


async def test_delete_app_leaves_other_apps_alone(url, service):
    for app in ("shop", "bank"):
        await service.create_session(app_name=app, user_id="u", state={"k": 1, "user:k": 2, "app:k": 3})
    await service.delete_app(app_name="shop")
    assert await traces_of(url, "shop") == set()
    assert (await service.list_sessions(app_name="bank")).sessions[0].state == {"k": 1, "user:k": 2, "app:k": 3}
