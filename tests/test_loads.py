import subprocess
import sys

import aiosqlite
import pytest

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from tests.generated.sweeping import KEYS
from tests.protection.support import sends
from tests.relay import Relay
from tests.servers import sql
from tests.support import KEY, ROOT, said, texts

APPEND = """
import asyncio, sys
from session_store import ColumnSessionService
from tests.support import KEY, said

async def main(service):
    await service.append_event(await service.get_session(**KEY), said("theirs", state={"user:k": 1}))

asyncio.run(main(ColumnSessionService(sys.argv[1])))
"""


@pytest.fixture
async def cached(service, session):
    await service.append_event(session, said("one", output={"list": [1]}, state={"k": [1]}))
    return await service.get_session(**KEY)


async def test_another_process_appends(url, service, cached):
    subprocess.run([sys.executable, "-c", APPEND, url], cwd=ROOT, check=True)
    loaded = await service.get_session(**KEY)
    assert (texts(loaded), loaded.state["user:k"]) == (["one", "theirs"], 1)


async def test_a_session_is_deleted_and_made_again_with_the_same_event_id(url, service, cached):
    async with ColumnSessionService(url) as other:
        await other.delete_session(**KEY)
        await other.append_event(await other.create_session(**KEY), said("another", id=cached.events[0].id))
    assert texts(await service.get_session(**KEY)) == ["another"]


async def test_a_backup_is_restored_and_the_session_goes_on(url, service, cached):
    await sql(url, "DELETE FROM store_events", "UPDATE store_sessions SET seq = 0")
    async with ColumnSessionService(url) as other:
        await other.append_events(await other.get_session(**KEY), [said("a"), said("b")])
    assert texts(await service.get_session(**KEY)) == ["a", "b"]


async def test_a_row_that_is_redacted_with_sql_is_loaded_as_it_now_is(url, service, cached):
    await sql(url, "UPDATE store_events SET content = :content", content='{"parts":[{"text":"***"}]}')
    assert texts(await service.get_session(**KEY)) == ["***"]


async def test_a_caller_edits_what_it_got(service, session, cached):
    for edited in (cached, await service.get_session(**KEY)):
        edited.events[0].content.parts[0].text = "edited"
        edited.events[0].output["list"].append(2)
        edited.events[0].actions.artifact_delta["a"] = 1
        edited.state["k"].append(2)
        edited.events.clear()
    loaded = await service.get_session(**KEY)
    assert (loaded.events, loaded.state) == (session.events, {"k": [1]})


@pytest.mark.parametrize(
    ("cache_bytes", "sent_again"), [(10**6, [0, 0]), (300_000, [0, 1]), (1000, [1, 1]), (0, [1, 1])]
)
async def test_only_what_fits_the_bound_is_not_read_again(postgresql_url, cache_bytes, sent_again):
    keys = [KEY | {"session_id": id} for id in "12"]
    options = {"cache_bytes": cache_bytes, "min_attachment_bytes": 1000}
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url, **options) as service:
        for key in keys:
            await service.append_event(await service.create_session(**key), sends(b"x" * 200_000))
            await service.get_session(**key)
        found = []
        for key in reversed(keys):
            before = relay.bytes_to_client
            [event] = (await service.get_session(**key)).events
            assert event.content.parts[-1].inline_data.data == b"x" * 200_000
            found.append((relay.bytes_to_client - before) // 200_000)
    assert found == sent_again


async def test_an_operation_on_sqlite_is_one_hop_to_the_connections_thread(sqlite_url, monkeypatch):
    hops, execute = [], aiosqlite.Connection._execute
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY | {"session_id": "connects"})
        monkeypatch.setattr(aiosqlite.Connection, "_execute", lambda *call: hops.append(1) or execute(*call))
        session = await service.create_session(**KEY)
        await service.append_event(session, said("hi", state={"k": 1, "user:k": 1}))
        await service.get_session(**KEY)
        await service.list_sessions(app_name="shop")
        await service.delete_session(**KEY)
        assert len(hops) == 5


async def lose_events_after(url, seq, incarnation):
    await sql(url, f"DELETE FROM store_events WHERE seq > {seq}")
    await sql(url, f"UPDATE store_sessions SET seq = {seq}, incarnation = {incarnation}")


@pytest.mark.parametrize("batched", [False, True])
async def test_a_handle_from_a_lost_history_is_stale_at_the_same_position(url, service, session, batched):
    [(incarnation,)] = await sql(url, "SELECT incarnation FROM store_sessions")
    await service.append_event(session, said("approved", id="decision", timestamp=1))
    await lose_events_after(url, 0, incarnation)
    await service.append_event(await service.get_session(**KEY), said("rejected", id="decision", timestamp=1))
    with pytest.raises(StaleSessionError):
        await service.append_events(session, [said("pay"), said("paid")][: 1 + batched])
    assert texts(await service.get_session(**KEY)) == ["rejected"]


async def test_a_cached_event_that_was_lost_is_not_returned_before_one_that_was_sent_again(url, service, session):
    [(incarnation,)] = await sql(url, "SELECT incarnation FROM store_sessions")
    await service.append_events(session, [said("lost"), last := said("last")])
    await service.get_session(**KEY)
    await lose_events_after(url, 0, incarnation)
    async with ColumnSessionService(url) as other:
        await other.append_events(await other.get_session(**KEY), [said("other"), last])
    assert texts(await service.get_session(**KEY)) == ["other", "last"]


@pytest.mark.parametrize("keys", [[], KEYS], ids=["clear", "encrypted"])
async def test_a_new_sessions_handle_is_what_a_load_gives(url, keys):
    async with ColumnSessionService(url, encryption_keys=keys) as service:
        await service.create_session(**KEY | {"user_id": "bob"}, state={"user:bob": 1, "app:z": 1, "app:a\0": 1})
        await service.create_session(**KEY | {"session_id": "s0"}, state={"user:y": (1,), "user:b": 1, "other": 1})
        state = {"user:new": 2, "z": 2, "user:y": 2, "app:b": float("inf"), "a": None, "temp:t": 2}
        created, loaded = await service.create_session(**KEY, state=state), await service.get_session(**KEY)
    assert list(created.state) == ["z", "a", "app:z", "app:a\0", "app:b", "user:y", "user:b", "user:new"]
    assert (created, list(created.state)) == (loaded, list(loaded.state))
