"""An import or an export is whole, or it is refused."""

import asyncio
import io
import json
import random
import time
from types import SimpleNamespace

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from session_store.errors import InvalidInputError
from session_store.operations import export_sessions, import_sessions
from session_store.operations.transfer import importing
from session_store.storage.sessions import reading, writing
from tests.legacy.support import WITH_JSON, restore
from tests.operations.test_transfer import exported, imported, session_file
from tests.protection.support import OLD, with_keys
from tests.servers import sql
from tests.support import KEY, asks, cli, said, texts

ALICE = {"app_name": "shop", "user_id": "alice"}


@pytest.fixture
async def elsewhere():
    async with ColumnSessionService("sqlite://") as service:
        yield service


async def copy(source, target, **options):
    return await import_sessions(target, io.BytesIO(await exported(source)), **options)


async def test_a_client_finds_no_session_or_the_whole_one(url, service, elsewhere, monkeypatch):
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", 5)
    session = await elsewhere.create_session(**KEY, state={"paid": True, "user:plan": "gold"})
    await elsewhere.append_events(session, [said(str(n)) for n in range(200)])
    seen = []
    async with ColumnSessionService(url) as client:
        await client.prepare_tables()
        job = asyncio.ensure_future(copy(elsewhere, service))
        while not (seen and seen[-1]):
            assert not job.done() or job.result()
            seen.append(await client.get_session(**KEY))
        await client.append_event(seen[-1], said("hello"))
    assert (seen[0], seen[-1].state, texts(seen[-1])) == (None, session.state, [*texts(session), "hello"])
    assert await job == {"sessions": 1, "events": 200}
    assert await copy(elsewhere, service) == {"sessions": 0, "events": 0}


async def test_an_import_that_fails_inside_a_session_leaves_it_as_it_was(service, elsewhere, monkeypatch):
    session, insert = await elsewhere.create_session(**KEY), writing.insert_events
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", 2)

    def failing(tx, codec, events, **options):
        insert(tx, codec, events, **options)
        if any(seq == len(session.events) for numbered in events.values() for seq, _ in numbered):
            raise InvalidInputError("Too large.")

    for _ in ("new", "stored already"):
        await elsewhere.append_events(session, [Event(state={"n": len(session.events) + n}) for n in range(5)])
        before = await exported(service)
        with monkeypatch.context() as patch:
            patch.setattr(writing, "insert_events", failing)
            with pytest.raises(InvalidInputError, match=r"stopped at the session 's1'.* after 0 of 1 .*Too large"):
                await copy(elsewhere, service)
        assert await exported(service) == before
        await copy(elsewhere, service)
        assert await exported(service) == await exported(elsewhere)


async def test_a_session_that_a_client_starts_after_the_check_is_not_mixed_with_the_files(service, monkeypatch):
    check = importing._check

    async def then_a_client(*arguments):
        total = await check(*arguments)
        await service.create_session(**KEY, state={"mine": 1})
        return total

    monkeypatch.setattr(importing, "_check", then_a_client)
    with pytest.raises(InvalidInputError, match=r"written to meanwhile, and its state differs .* 'mine'"):
        await imported(service, session_file({"id": "e"}))
    assert (await service.get_session(**KEY)).state == {"mine": 1}


@pytest.mark.parametrize("seed", range(3))
async def test_exports_in_any_order_give_the_newest_and_change_nothing_at_their_source(url, seed, monkeypatch):
    """Neither the events' timestamps nor the writers' clocks follow the order of the writes."""
    draw, files, now = random.Random(seed), [], time.time()
    names = ["own", "more", "user:plan", "user:cart", "app:limit"]
    async with with_keys(url, *[OLD] * (seed % 2)) as live, ColumnSessionService("sqlite://") as target:
        sessions = [await live.create_session(**ALICE, state={"first": n}) for n in range(3)]
        for step in range(25):
            state = {name: draw.choice([step, None, [step]]) for name in draw.sample(names, draw.randint(0, 3))}
            event = Event(state=state, timestamp=now + draw.uniform(-1e6, 1e6))
            if draw.random() < 0.3:  # This takes the transaction, and not the one-statement append.
                event = asks(f"q{step}", state=state, timestamp=event.timestamp)
            with monkeypatch.context() as patch:
                skewed = SimpleNamespace(time=lambda: now + draw.uniform(-60, 60), time_ns=time.time_ns)
                patch.setattr("session_store.storage.sessions.state.time", skewed)
                await live.append_event(draw.choice(sessions), event)
            files += [await exported(live)] if step % 3 == 0 else []
        for file in draw.sample(files, len(files)):
            await import_sessions(target, io.BytesIO(file))
            assert await import_sessions(live, io.BytesIO(file)) == {"sessions": 0, "events": 0}
            assert await exported(live) == files[-1]
        for session in sessions:
            ours, theirs = [await each.get_session(**ALICE, session_id=session.id) for each in (live, target)]
            assert (theirs.state, theirs.events) == (ours.state, ours.events)


async def test_an_import_says_what_it_left_because_the_store_is_newer(service, session, caplog):
    await service.append_event(session, Event(state={"user:plan": "gold", "user:same": 1}))
    file = await exported(service)
    await import_sessions(service, io.BytesIO(file))
    assert not caplog.text
    await service.append_event(session, Event(state={"user:plan": "cancelled", "user:same": 1}))
    await import_sessions(service, io.BytesIO(file))
    assert "newer than the file in 1 sessions and 1 user: or app: keys" in caplog.text


@pytest.mark.parametrize(("in_store", "in_file"), [(0, 0), (0, 1), (1, 1), (1, 0)])
async def test_state_that_no_event_accounts_for_is_refused_or_replaced(service, elsewhere, in_store, in_file):
    event = said("the same")
    for each, state, length in (service, {"cart": [], "ok": True}, in_store), (elsewhere, {"cart": ["b"]}, in_file):
        await each.append_events(await each.create_session(**KEY, state=state), [event][:length])
    await elsewhere.create_session(**KEY | {"session_id": "a new one"}, state={"user:new": 1})
    before = await exported(service)
    with pytest.raises(InvalidInputError, match=r"'s1'.*state differs .* in 'cart', 'ok'.*--replace.*Nothing was imp"):
        await copy(elsewhere, service)
    assert await exported(service) == before
    assert await copy(elsewhere, service, replace=True) == {"sessions": 2, "events": in_file}
    assert await exported(service) == await exported(elsewhere)


async def test_every_session_that_differs_is_counted(sqlite_url):
    def file(language):
        return json.dumps([session_file(id=str(n), state={"lang": language}) for n in range(12)])

    await cli("import", sqlite_url, "-", input=file("id"))
    refused = await cli("import", sqlite_url, "-", input=file("en"))
    assert (refused.exit_code, refused.output.count("'lang'"), "2 more differ" in refused.output) == (2, 10, True)
    assert (await cli("import", sqlite_url, "-", "--replace", input=file("en"))).exit_code == 0
    assert await sql(sqlite_url, "SELECT DISTINCT value FROM store_session_states") == [('"en"',)]


async def test_keys_that_the_stored_session_lacks_are_added_and_make_its_handles_stale(service, session):
    assert (await imported(service, session_file(state={"cart": ["book"]}))).state == {"cart": ["book"]}
    with pytest.raises(StaleSessionError):
        await service.append_event(session, said("on the old state"))


async def test_a_stored_session_that_lacks_a_row_does_not_pass_for_imported(url, service, session):
    await service.append_events(session, [said("a"), said("b")])
    file = await exported(service)
    await sql(url, "DELETE FROM store_events WHERE seq = 2")
    with pytest.raises(InvalidInputError, match="its event 2 is missing"):
        await import_sessions(service, io.BytesIO(file))
    await import_sessions(service, io.BytesIO(file), replace=True)
    assert await exported(service) == file


async def test_an_export_has_the_shared_state_that_its_events_set(sqlite_url, elsewhere, monkeypatch):
    async with ColumnSessionService(sqlite_url) as service:
        session, read = await service.create_session(**KEY, state={"user:n": 0}), service._store.database.read

        async def after_an_append(work):
            await service.append_event(session, Event(state={"user:n": len(session.events) + 1}))
            return await read(work)

        monkeypatch.setattr(service._store.database, "read", after_an_append)
        await copy(service, elsewhere)
    copied = await elsewhere.get_session(**KEY)
    assert copied.state["user:n"] >= len(copied.events) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--app", "shpo"], "has data of the user 'alice' in the app 'bank', which this export would leave out"),
        (["--app", "bank"], "in the app 'shop', which this export would leave out"),
        (["--user", "alcie"], "has data of the user 'alice'"),
    ],
)
async def test_a_backup_is_not_replaced_by_a_part_of_it(sqlite_url, tmp_path, options, cause):
    async with ColumnSessionService(sqlite_url) as service:
        for app in ("shop", "bank"):
            await service.create_session(**KEY | {"app_name": app})
    backup = tmp_path / "backup.jsonl"
    for same_again in ([], [], ["--user", "alice"], []):
        assert (await cli("export", sqlite_url, backup, *same_again)).exit_code == 0
    before = backup.read_bytes()
    refused = await cli("export", sqlite_url, backup, *options)
    assert (refused.exit_code, cause in refused.output, backup.read_bytes()) == (2, True, before), refused.output


async def test_a_backup_is_not_replaced_from_an_empty_store(service, session, elsewhere, tmp_path):
    for each in (elsewhere, elsewhere, service):
        await export_sessions(each, backup := tmp_path / "backup.jsonl")
    before = backup.read_bytes()
    with pytest.raises(InvalidInputError, match=r"This export is empty, and .*backup.jsonl is not"):
        await export_sessions(elsewhere, backup)
    assert (backup.read_bytes(), list(tmp_path.glob(".backup*"))) == (before, [])


async def test_an_app_that_does_not_exist_is_refused_and_a_user_who_has_nothing_is_not(service, session, tmp_path):
    for user_id in (None, "alice"):
        with pytest.raises(InvalidInputError, match=r"nothing to export in the app 'shpo'.*Did you mean 'shop'"):
            await export_sessions(service, tmp_path / "new", app_name="shpo", user_id=user_id)
    assert not (tmp_path / "new").exists()
    assert await export_sessions(service, io.BytesIO(), app_name="shop", user_id="bob") == {"sessions": 0, "events": 0}


async def test_the_same_holds_for_adks_tables(sqlite_url, tmp_path):
    await restore(WITH_JSON["sqlite"], sqlite_url)
    backup = tmp_path / "backup.jsonl"
    for app, status in ("shpo", 2), ("shop", 0), ("shop", 0), ("shpo", 2), ("travel", 2):
        assert (await cli("export", sqlite_url, backup, "--app", app)).exit_code == status
    assert b'"app_name":"shop"' in backup.read_bytes()
