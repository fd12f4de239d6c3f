import asyncio
import os
import subprocess
import sys
import threading

import pytest

from session_store import operations
from session_store.database.base import Mode
from session_store.database.tasks.large import LARGE_BYTES
from session_store.errors import EncryptionError
from session_store.events.encryption import CLEAR
from session_store.service import store_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.sessions import loading
from session_store.storage.sessions.state import Delta, write_state
from tests.protection.support import (
    NEW,
    OLD,
    OTHER,
    SECRET,
    a_file,
    dump,
    files_in,
    id_of,
    in_env,
    sends,
    shows,
    with_keys,
)
from tests.servers import sql
from tests.support import KEY, cli, cli_json, said, texts

FILE = SECRET.encode() + a_file(2**20)
# Four state keys, three events and one attachment.
ROWS = 8


async def fill(service):
    session = await service.create_session(**KEY, state={"a": SECRET, "b\0": 1, "user:c": SECRET, "app:d": SECRET})
    await service.append_events(session, [said(SECRET, error_message=SECRET, output=[]), sends(FILE), sends(FILE)])
    return session


@pytest.mark.parametrize("before", [[], [OLD]], ids=["clear", "old key"])
async def test_rekey_moves_every_row_and_leaves_handles_usable(url, before):
    async with with_keys(url, *before, min_attachment_bytes=100) as service:
        session = await fill(service)
    counted = {"key": None, "rewritten": 0, "rows": {id_of(OLD) if before else "clear": ROWS}}
    assert await cli_json("rekey", url, "--dry-run") == counted
    done = {"key": id_of(NEW), "rewritten": ROWS, "rows": {id_of(NEW): ROWS}}
    assert await cli_json("rekey", url, **in_env(NEW, *before)) == done
    assert await cli_json("rekey", url, **in_env(NEW)) == done | {"rewritten": 0}
    assert not shows(dump(url), SECRET)
    async with with_keys(url, NEW, min_attachment_bytes=100) as service:
        await service.append_event(session, sends(FILE))
        loaded = await service.get_session(**KEY)
        assert (loaded.events, loaded.state) == (session.events, session.state)
        assert (await operations.rekey(service, dry_run=True))["rows"] == {id_of(NEW): ROWS + 1}


async def test_after_rekey_nobody_writes_with_the_old_key(url):
    async with with_keys(url, OLD) as behind, with_keys(url, OLD, NEW) as both, with_keys(url, NEW, OLD) as newest:
        session = await behind.create_session(**KEY)
        for service in (behind, both):
            await service.append_event(session, said("before"))
        await operations.rekey(newest)
        with pytest.raises(EncryptionError, match=id_of(NEW)):
            await behind.append_event(session, said("refused"))
        async with with_keys(url, OTHER, OLD) as stray:
            with pytest.raises(EncryptionError, match=id_of(NEW)):
                await stray.append_event(session, said("refused"))
        await both.append_event(session, said("after"))
    async with with_keys(url, NEW) as service:
        assert texts(await service.get_session(**KEY)) == ["before", "before", "after"]


@pytest.mark.parametrize(
    ("keys", "status", "named"), [([], 2, "SESSION_STORE_KEYS"), ([OTHER], 1, id_of(OLD))], ids=["none", "wrong"]
)
async def test_without_the_present_key_rekey_changes_nothing(url, keys, status, named):
    async with with_keys(url, OLD) as service:
        session = await fill(service)
        refused = await cli("rekey", url, **in_env(*keys))
        assert refused.exit_code == status and named in refused.output
        await service.append_event(session, said("goes on"))


@pytest.mark.parametrize("before", [[], [OLD]], ids=["clear", "old key"])
async def test_rekey_waits_for_a_write_that_has_chosen_its_key(url, before):
    chosen, go_on = threading.Event(), threading.Event()
    async with with_keys(url, *before) as writer, with_keys(url, NEW, *before) as service:
        await writer.create_session(**KEY, state={"user:first": 1})
        store = await store_of(writer)

        def write_slowly(tx):
            write_state(tx, store.codec, tuple(KEY.values()), [Delta(0, 0, store.codec.encode_initial_state({"k": 2}))])
            chosen.set()
            tx.aside(LARGE_BYTES, go_on.wait)

        writing = asyncio.ensure_future(store.write(write_slowly))
        await asyncio.to_thread(chosen.wait)
        rekeying = asyncio.ensure_future(operations.rekey(service))
        await asyncio.wait([rekeying], timeout=0.5)
        go_on.set()
        await writing
        assert (await rekeying)["rows"] == {id_of(NEW): 2}


async def test_clear_text_that_turns_up_later_is_refused_until_the_next_rekey(url):
    async with with_keys(url) as service:
        await fill(service)
    async with with_keys(url, NEW) as service:
        await operations.rekey(service)
        await sql(url, "UPDATE store_user_states SET value = '7'")
        with pytest.raises(EncryptionError, match="session-store rekey"):
            await service.get_session(**KEY)
        assert (await operations.rekey(service))["rewritten"] == 1
        assert (await service.get_session(**KEY)).state["user:c"] == 7


@pytest.mark.parametrize("before", [[], [OLD]], ids=["clear", "old key"])
async def test_rekey_that_is_killed_under_writers_loses_nothing(url, before):
    keys = [KEY | {"session_id": f"s{number}"} for number in range(4)]
    async with with_keys(url, *before, min_attachment_bytes=100) as service:
        sessions = [await service.create_session(**key, state={f"k{n}": n for n in range(60)}) for key in keys]
        for session in sessions:
            await service.append_events(session, [sends(a_file(200, seed)) for seed in range(100)])
    stop = asyncio.Event()

    async def write(service, session, key):
        while not stop.is_set():
            number = len(session.events)
            state = {f"k{number % 60}": number, f"user:{session.id}": number}
            await service.append_event(session, sends(a_file(200, number % 150), state=state))
            if number % 20 == 0:
                assert files_in(await service.get_session(**key)) == files_in(session)
            await asyncio.sleep(0.02)

    async def left(service):
        rows = (await operations.rekey(service, dry_run=True))["rows"]
        return sum(count for key_id, count in rows.items() if key_id != id_of(NEW))

    async with with_keys(url, NEW, *before, min_attachment_bytes=100) as service, asyncio.TaskGroup() as writers:
        for session, key in zip(sessions, keys, strict=True):
            writers.create_task(write(service, session, key))
        command = [sys.executable, "-m", "session_store", "rekey", url, "--max-rows-per-second", "200"]
        with subprocess.Popen(command, env=os.environ | in_env(NEW, *before)["env"]) as process:
            # Writers alone cannot bring it below 800, the old events and their attachments.
            while await left(service) >= 700:
                assert process.poll() is None
                await asyncio.sleep(0.05)
            process.kill()
        assert await left(service) > 0
        assert list((await operations.rekey(service))["rows"]) == [id_of(NEW)]
        stop.set()
    async with with_keys(url, NEW) as service:
        for session, key in zip(sessions, keys, strict=True):
            loaded = await service.get_session(**key)
            assert len(session.events) > 100 and loaded.events == session.events
            own = [name for name in session.state if name.startswith("k") or name == f"user:{session.id}"]
            assert [loaded.state[name] for name in own] == [session.state[name] for name in own]
    distinct = sum(len(set(files_in(session))) for session in sessions)
    assert len(await sql(url, "SELECT piece FROM store_attachments")) == distinct


@pytest.mark.parametrize("reads_inside", [True, False], ids=["in its transaction", "after it"])
async def test_a_read_that_the_end_of_the_first_rekey_overtakes_takes_its_clear_text(url, reads_inside):
    has_read, go_on = threading.Event(), threading.Event()
    async with with_keys(url) as service:
        await service.create_session(**KEY, state={"k": 1})
    async with with_keys(url, NEW) as service:
        store, key = await store_of(service), SessionKey(*KEY.values())

        def parse(rows):
            return loading.parse_load(store.codec, key, rows)[1].state

        def slowly(tx):
            rows = tx.rows(*loading.load_query(key, loading.Selection()))
            has_read.set()
            tx.aside(LARGE_BYTES, go_on.wait)
            return parse(rows) if reads_inside else rows

        async def read():
            found = await store.database.run(slowly, Mode.STATEMENT)
            return found if reads_inside else parse(found)

        reading = asyncio.ensure_future(read())
        try:
            await asyncio.to_thread(has_read.wait)
            await operations.rekey(service)
        finally:
            go_on.set()
        assert await reading == {"k": 1}


async def test_a_writer_that_meets_the_first_key_half_listed_still_accepts_clear_text(mysql_url):
    """A locking read of MySQL is no snapshot. It waits at the key's row, and has passed the row before it by then."""
    is_half_listed, go_on = threading.Event(), threading.Event()
    assert id_of(NEW) > CLEAR

    def list_the_key(tx):
        tx.insert(tables.keys, [{"id": id_of(NEW), "retired": 0}])
        is_half_listed.set()
        tx.aside(LARGE_BYTES, go_on.wait)
        tx.insert(tables.keys, [{"id": CLEAR, "retired": 0}])

    async with with_keys(mysql_url) as first, with_keys(mysql_url, NEW) as service:
        await first.create_session(**KEY, state={"k": 1})
        session = await service.get_session(**KEY)
        listing = asyncio.ensure_future((await store_of(first)).write(list_the_key))
        await asyncio.to_thread(is_half_listed.wait)
        appending = asyncio.ensure_future(service.append_event(session, said("hello")))
        await asyncio.wait([appending], timeout=0.5)
        go_on.set()
        await asyncio.gather(listing, appending)
        assert (await service.get_session(**KEY)).state == {"k": 1}
