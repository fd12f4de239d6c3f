"""Loads, `prune` and `erase_user` follow what 1.x does while the bridge is on."""

import asyncio
import datetime

import pytest
import sqlalchemy as sa
from google.adk.sessions import DatabaseSessionService
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService, legacy, operations
from session_store.adk import SessionNotFoundError, StaleSessionError
from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError
from session_store.legacy.bridge import BridgedStore
from tests import replication
from tests.conftest import needing_a_server
from tests.legacy import bulk
from tests.legacy.support import WITH_JSON, key_of, old_append, restore
from tests.legacy.test_bridge import append, new, old  # noqa: F401
from tests.servers import sql, with_driver
from tests.support import KEY, said, texts

# ruff: noqa: F811
NEW_YEAR = 1767225600
LAST_FIVE = GetSessionConfig(num_recent_events=5)


async def create_at_new_year(url, old, ids, seconds_apart=0.1):
    """Early releases take the creation time from the database, in whole seconds."""
    await old.create_session(**KEY, state={"events": len(ids)})
    await sql(url, "UPDATE sessions SET create_time = '2026-01-01 00:00:00' WHERE id = 's1'")
    for place, id in enumerate(ids, start=1):
        await append(old, id, id=id, timestamp=NEW_YEAR + place * seconds_apart)


@pytest.mark.parametrize("again", ["", "x", "a", "axc"])
async def test_a_session_created_again_within_a_second_is_as_1x_sees_it(url, old, new, again):
    await create_at_new_year(url, old, "abcd")
    handle = await new.get_session(**KEY)
    await old.delete_session(**KEY)
    await create_at_new_year(url, old, again)
    with pytest.raises((StaleSessionError, SessionNotFoundError)):
        await new.append_event(handle, said("to the deleted one"))
    loaded = await new.get_session(**KEY)
    assert (texts(loaded), loaded.state["events"]) == (list(again), len(again))
    assert (await legacy.finish(url)).ok


async def test_finish_alone_notices_a_session_created_again(url, old, new):
    await create_at_new_year(url, old, "a")
    await new.get_session(**KEY)
    await old.delete_session(**KEY)
    await create_at_new_year(url, old, "")
    assert (await legacy.finish(url)).ok
    assert (await new.get_session(**KEY)).events == []


async def test_an_event_deleted_by_hand_hides_no_append_and_is_reported(url, old, new):
    await create_at_new_year(url, old, "ab", seconds_apart=10)
    await new.get_session(**KEY)
    await sql(url, "DELETE FROM events WHERE id = 'a'")
    await append(old, "c")
    assert texts(await new.get_session(**KEY)) == list("abc")
    assert (await legacy.finish(url)).differences.count


async def test_erasing_takes_a_session_that_1x_creates_before_its_last_step(url, old, new, monkeypatch):
    key, first_step = KEY | {"user_id": "zoe"}, BridgedStore._erase_sessions
    await new.create_session(**key, state={"user:secret": 1})

    async def overtaken(store, under):
        erased = await first_step(store, under)
        session = await old.create_session(**key | {"session_id": "late"}, state={"user:more": 2})
        await old.append_event(session, said("late"))
        return erased

    monkeypatch.setattr(BridgedStore, "_erase_sessions", overtaken)
    assert await operations.erase_user(new, user_id="zoe", app_name="shop") == {"sessions": 2, "files": 0}
    assert await new.get_user_state(app_name="shop", user_id="zoe") == {}
    for table in ("sessions", "events", "user_states", "store_sessions", "store_user_states"):
        assert await sql(url, f"SELECT 1 FROM {table} WHERE user_id = 'zoe'") == []


async def test_erasing_waits_for_a_1x_create_that_has_not_committed(postgresql_url):
    await restore(WITH_JSON["postgresql"], postgresql_url)
    await legacy.upgrade(postgresql_url, live=True)
    async with ColumnSessionService(postgresql_url) as new:
        await new.create_session(app_name="shop", user_id="zoe")
        async with new.db_engine.begin() as creating:
            await creating.execute(sa.text("""UPDATE user_states SET state = '{"k": 1}' WHERE user_id = 'zoe'"""))
            await creating.execute(sa.text("INSERT INTO sessions VALUES ('shop', 'zoe', 'late', '{}', now(), now())"))
            erasing = asyncio.create_task(operations.erase_user(new, user_id="zoe"))
            await replication.until(lambda: sql(postgresql_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert await erasing == {"sessions": 2, "files": 0}
    for table in ("sessions", "user_states"):
        assert await sql(postgresql_url, f"SELECT 1 FROM {table} WHERE user_id = 'zoe'") == []


@pytest.mark.parametrize("app_name", [None, "other"])
async def test_prune_goes_by_what_only_1x_has_written(url, old, new, app_name):
    async def write(service, id, timestamp):
        key = KEY | {"app_name": "other", "session_id": id}
        session = await service.get_session(**key) or await service.create_session(**key)
        await service.append_event(session, said("hi", timestamp=timestamp))

    if app_name:
        for id in ("continued", "revived"):
            await write(new, id, 1e9)
    for id, timestamp in {"created": 1e9, "continued": 1e9 + 1, "revived": 4e9}.items():
        await write(old, id, timestamp)
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime(2002, 1, 1, tzinfo=datetime.UTC)
    for dry_run in (True, False):
        counts = await operations.prune(new, older_than=age, app_name=app_name, dry_run=dry_run)
        spared = {"decisions": 0, "runs": 0, "waiting": 0, "unfinished": 0, "became_active": 0}
        assert counts == {"sessions": 2, "events": 3 if app_name else 2, "files": 0, **spared}
    assert [each.id for each in (await old.list_sessions(app_name="other")).sessions] == ["revived"]


async def test_a_load_of_the_last_events_fetches_as_many_rows_from_a_long_session(url, either_truth, monkeypatch):
    for events in (10, 300):
        await bulk.fill(url, events, app=f"with-{events}", per_session=events)
    await legacy.upgrade(url, live=True)
    fetched, run = [], Database.run

    class Counting(Transaction):
        def __init__(self, tx):
            self.tx, self.dialect = tx, tx.dialect

        def rows(self, *arguments):
            rows = self.tx.rows(*arguments)
            fetched[-1] += len(rows)
            return rows

    async with ColumnSessionService(url) as new:
        sessions = [(await new.list_sessions(app_name=f"with-{events}")).sessions[0] for events in (10, 300)]
        monkeypatch.setattr(Database, "run", lambda self, work, mode: run(self, lambda tx: work(Counting(tx)), mode))
        for session in sessions:
            fetched.append(0)
            assert len((await new.get_session(**key_of(dict(session)), config=LAST_FIVE)).events) == 5
    assert 5 < fetched[0] == fetched[1]


async def test_a_load_notices_each_kind_of_write_by_an_early_release(url, truth):
    key = key_of(truth["sessions"][0])
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as new:
        id = await old_append(url, truth["sessions"][0])
        assert (await new.get_session(**key, config=LAST_FIVE)).events[-1].id == id
        await sql(url, """UPDATE sessions SET state = '{"by_hand": 1}'""")
        assert (await new.get_session(**key, config=LAST_FIVE)).state["by_hand"] == 1


async def test_a_replica_loads_the_sessions_whose_copy_is_up_to_date():
    with needing_a_server(), replication.cluster() as cluster:
        url = cluster.primary.url
        await restore(WITH_JSON["postgresql"], url)
        await legacy.upgrade(url, live=True)
        async with (
            DatabaseSessionService(with_driver(url)) as old,
            ColumnSessionService(url) as new,
            ColumnSessionService(cluster.standby.url) as replica,
        ):
            await new.create_session(**KEY)
            await append(old, "old")
            await cluster.caught_up()
            with pytest.raises(DatabaseError, match="read-only"):
                await replica.get_session(**KEY)
            with pytest.raises(DatabaseError, match="read-only"):
                await replica.list_sessions(app_name="shop")
            await new.get_session(**KEY)
            await cluster.caught_up()
            assert texts(await replica.get_session(**KEY)) == ["old"]
            assert KEY["session_id"] in [each.id for each in (await replica.list_sessions(app_name="shop")).sessions]
