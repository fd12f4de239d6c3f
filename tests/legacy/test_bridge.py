"""The bridge, with the installed ADK's own service as the other side. test_old_releases.py has the real 1.x."""

import asyncio
import enum

import pytest
import sqlalchemy as sa
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService

from session_store import ColumnSessionService, legacy
from session_store.adk import SessionNotFoundError, StaleSessionError
from session_store.errors import UpgradeError
from session_store.legacy.commands.passes.copying import Copier
from tests.legacy.support import WITH_JSON, assert_holds, key_of, kind_of, old_append, pickled, restore
from tests.relay import Relay
from tests.servers import sql, with_driver
from tests.support import KEY, alembic, cli_json, said, texts


@pytest.fixture
async def old(url):
    await restore(WITH_JSON[kind_of(url)], url)
    async with DatabaseSessionService(with_driver(url)) as service:
        yield service


@pytest.fixture
async def new(url, old):
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as service:
        yield service


async def append(service, text, **fields):
    await service.append_event(await service.get_session(**KEY), said(text, **fields))


async def test_an_id_may_be_a_member_of_a_str_enum(url, old, new):
    ids = enum.Enum("Ids", KEY, type=str)
    key = {name: ids[name] for name in KEY}
    await new.create_session(**key, state={"user:k": 1})
    await append(old, "old")
    session, batch = await new.get_session(**key), [said("new"), said("newer")]
    await new.append_events(session, batch)
    assert (await new.get_user_state(app_name=ids.app_name, user_id=ids.user_id))["k"] == 1
    assert (await legacy.finish(url)).ok
    await new.append_events(await new.get_session(**key), [*batch, said("last")])
    assert texts(await new.get_session(**KEY)) == ["old", "new", "newer", "last"]


async def test_either_side_creates_continues_and_deletes(old, new):
    for first, second in ((old, new), (new, old)):
        await first.create_session(**KEY, state={"k": 0})
        with pytest.raises(AlreadyExistsError):
            await second.create_session(**KEY)
        for turn, service in enumerate((second, first, second)):
            await append(service, str(turn), state={"k": turn, "user:k": turn, "app:k": turn})
        for service in (old, new):
            session = await service.get_session(**KEY)
            assert (texts(session), [session.state[key] for key in ("k", "user:k", "app:k")]) == (list("012"), [2] * 3)
        handle = await new.get_session(**KEY)
        await second.delete_session(**KEY)
        with pytest.raises(SessionNotFoundError):
            await new.append_event(handle, said("too late"))
        assert await first.get_session(**KEY) is None


async def test_an_overtaken_handle_is_stale_on_either_side(old, new):
    await new.create_session(**KEY)
    for overtaken, other in ((old, new), (new, old)):
        handle = await overtaken.get_session(**KEY)
        await append(other, "first")
        with pytest.raises(StaleSessionError):
            await overtaken.append_event(handle, said("second", state={"user:lost": 1}))
    assert texts(await new.get_session(**KEY)) == ["first", "first"]
    assert "lost" not in await new.get_user_state(app_name="shop", user_id="alice")


async def test_lists_and_user_state_follow_the_old_side(old, new):
    await old.create_session(**KEY, state={"user:k": 1})
    gone = (await old.list_sessions(app_name="travel")).sessions[0]
    await old.delete_session(app_name="travel", user_id=gone.user_id, session_id=gone.id)
    assert (await new.get_user_state(app_name="shop", user_id="alice"))["k"] == 1
    for scope in ({"app_name": "shop", "user_id": "bob"}, {"app_name": "shop"}, {"app_name": "travel"}):
        sides = [(await service.list_sessions(**scope)).sessions for service in (old, new)]
        assert {s.id: s.state["app:name"] for s in sides[0]} == {s.id: s.state["app:name"] for s in sides[1]}


async def test_a_running_service_follows_finish_and_rollback(url, old, new):
    session = await new.create_session(**KEY)
    await new.append_event(session, said("bridged", output=1, state={"exact": "\0"}))
    assert (await cli_json("finish", url))["phase"] == "finished"
    await new.append_event(session, said("direct"))
    assert texts(await old.get_session(**KEY)) == ["bridged"]
    await legacy.rollback(url)
    with pytest.raises(UpgradeError, match="rolled back"):
        await new.append_event(session, said("refused"))
    await legacy.upgrade(url, live=True)
    await new.append_event(session, said("bridged again"))
    assert (await legacy.rollback(url)).counts["events_written_back"] == 0
    await append(old, "old alone")
    await legacy.upgrade(url)
    loaded = await new.get_session(**KEY)
    assert texts(loaded) == ["bridged", "direct", "bridged again", "old alone"]
    assert (loaded.events[0].output, loaded.state["exact"]) == (1, "\0")


async def test_no_append_is_lost_to_a_change_of_phase(url, old, new):
    session = await new.create_session(**KEY)

    async def write_until_refused():
        with pytest.raises(UpgradeError):
            while True:
                await new.append_event(session, said(str(len(session.events))))
                await asyncio.sleep(0.002)

    writer = asyncio.create_task(write_until_refused())
    assert (await legacy.finish(url)).ok
    await legacy.rollback(url)
    await writer
    stored = await sql(url, "SELECT id FROM events WHERE session_id = 's1'")
    assert len(session.events) > 2
    assert {id for (id,) in stored} == {event.id for event in session.events}


async def test_sessions_are_served_before_the_copy_reaches_them(url, truth, monkeypatch):
    async def stop_before_the_copy(*_):
        raise asyncio.CancelledError

    with monkeypatch.context() as patched, pytest.raises(asyncio.CancelledError):
        patched.setattr(Copier, "everything", stop_before_the_copy)
        await legacy.upgrade(url, live=True)
    before = await legacy.status(url)
    assert (before.phase, before.counts["events_to_copy"]) == ("live", before.counts["events"])
    await assert_holds(url, truth)
    assert (await legacy.status(url)).counts["events_to_copy"] == 0


async def test_an_append_that_leaves_update_time_alone_is_noticed(url, truth):
    session = truth["sessions"][0]
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as service:
        handle = await service.get_session(**key_of(session))
        await old_append(url, session, when="2027-01-01 00:00:00")
        with pytest.raises(StaleSessionError):
            await service.append_event(handle, said("stale"))
        await service.append_event(await service.get_session(**key_of(session)), Event(timestamp=1.9e9))
        assert (await legacy.status(url)).last_old_write == 1798761600

        await old_append(url, session, actions=pickled()[:-9])
        with pytest.raises(UpgradeError, match="--set-aside"):
            await service.get_session(**key_of(session))
        await legacy.upgrade(url, live=True, set_aside=True)
        await service.append_event(await service.get_session(**key_of(session)), said("goes on"))


async def test_the_copy_yields_to_a_session_that_the_bridge_took_first(url, truth, monkeypatch):
    key, step = key_of(truth["sessions"][0]), Copier._copy_events

    async def overtaken(copier, *arguments):
        async with ColumnSessionService(url) as service:
            await service.append_event(await service.get_session(**key), Event(id=f"ours-{len(appended)}"))
            appended.append(1)
        return await step(copier, *arguments)

    appended = []
    with monkeypatch.context() as patched:
        patched.setattr(Copier, "_copy_events", overtaken)
        await legacy.upgrade(url, live=True)
    assert (await legacy.finish(url)).ok
    async with ColumnSessionService(url) as service:
        assert len((await service.get_session(**key)).events) == len(truth["sessions"][0]["events"]) + len(appended)


async def test_a_long_transaction_delays_finish_and_nobody_else(postgresql_url):
    truth = await restore(WITH_JSON["postgresql"], postgresql_url)
    assert alembic(postgresql_url, "-x", "live=true", "upgrade", "head").returncode == 0
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'events'::regclass"
    async with ColumnSessionService(postgresql_url) as service:
        async with service.db_engine.begin() as long_transaction:
            await long_transaction.execute(sa.text("DELETE FROM events WHERE false"))
            finishing = asyncio.create_task(legacy.finish(postgresql_url))
            while not await sql(postgresql_url, waiting):
                assert not finishing.done()
            await service.append_event(await service.get_session(**key_of(truth["sessions"][0])), said("gets through"))
            assert not finishing.done()
        assert (await finishing).phase == "finished"


async def test_after_finish_an_append_is_one_round_trip_again(postgresql_url):
    await restore(WITH_JSON["postgresql"], postgresql_url)
    await legacy.upgrade(postgresql_url, live=True)
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url) as service:
        session = await service.create_session(**KEY)
        await legacy.finish(postgresql_url)
        await service.append_event(session, said("notices"))
        before = relay.round_trips
        await service.append_event(session, said("direct"))
        assert relay.round_trips - before == 1


async def test_numbers_that_json_lacks_cross_the_bridge(url):
    await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url, live=True, adk_version="1.22")
    state = {f"{scope}odd": [float("nan"), float("inf")] for scope in ("", "user:", "app:")}
    async with ColumnSessionService(url) as service:
        session = await service.create_session(app_name="new", user_id="u")
        await service.append_event(session, said("odd", state=dict(state)))
        assert (await legacy.finish(url)).ok
        loaded = await service.get_session(app_name="new", user_id="u", session_id=session.id)
    assert repr(sorted(loaded.state.items())) == repr(sorted(state.items()))
