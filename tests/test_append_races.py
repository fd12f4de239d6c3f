"""An append makes its checks in the statement that locks the session's row. They must still hold at its commit."""

import asyncio

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from session_store.database.tasks.greenlets import await_
from session_store.service import store_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs import takeovers, turns
from session_store.storage.runs.run_rows import Kind, new_holder
from session_store.storage.sessions.handles import version_of
from session_store.storage.shortcuts import guarded_append
from tests.generated.sweeping import KEYS
from tests.servers import sql
from tests.support import KEY, said, texts

OWNER = SessionKey(**KEY)
ENDS_OF_A_LEASE = {
    "a takeover": lambda tx, codec: takeovers.claim(tx, codec, OWNER, 1, new_holder(), 30, 5),
    "a cancel": lambda tx, codec: takeovers.request_cancel(tx, codec, OWNER, 1),
}


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("end", ENDS_OF_A_LEASE)
async def test_an_append_that_waits_for_the_end_of_its_lapsed_lease_stores_nothing(service, session, end):
    store, has_the_lock, may_commit = await store_of(service), asyncio.Event(), asyncio.Event()
    request = turns.RunRequest(OWNER, new_holder(), Kind.RUN, 0, 10, True, journal='["request"]\n')
    lease = (await store.database.write(lambda tx: turns.take(tx, store.codec, request, may_start=True))).lease
    lease.lacks_invocation = False

    def end_the_lease(tx):
        assert ENDS_OF_A_LEASE[end](tx, store.codec)
        has_the_lock.set()
        await_(may_commit.wait())

    ending = asyncio.ensure_future(store.database.write(end_the_lease))
    await has_the_lock.wait()
    asyncio.get_running_loop().call_later(0.3, may_commit.set)
    with pytest.raises(StaleSessionError, match="no longer holds"):
        await store.append(OWNER, version_of(session), [store.codec.encode_event(said("late"))], lease)
    await ending
    assert texts(await service.get_session(**KEY)) == []


@pytest.mark.parametrize("keys", [[], KEYS], ids=["clear", "encrypted"])
async def test_on_mysql_the_phase_and_the_keys_cannot_change_before_an_appends_commit(mysql_url, keys):
    async with ColumnSessionService(mysql_url, encryption_keys=keys) as service:
        store, session = await store_of(service), await service.create_session(**KEY)
        await sql(mysql_url, "INSERT INTO store_upgrade VALUES (1, 'dropped', NULL, NULL, 0, 0)")

        def append(tx):
            event = store.codec.encode_event(said("hi"))
            assert guarded_append.try_append(tx, store.codec, OWNER, version_of(session), [event], None)
            for table in ("store_upgrade", "store_revisions"):
                with pytest.raises(sa.exc.OperationalError, match=r"NOWAIT|Lock wait"):
                    await_(sql(mysql_url, f"SELECT * FROM {table} FOR UPDATE NOWAIT"))

        await store.database.write(append)
        assert texts(await service.get_session(**KEY)) == ["hi"]


async def test_on_mysql_an_ordinary_append_is_two_statements_and_its_commit(mysql_url):
    async with ColumnSessionService(mysql_url) as service:
        session = await service.create_session(**KEY)

        async def statements_so_far():
            async with service.db_engine.connect() as connection:
                return int((await connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Questions'")).one()[1])

        first, second = await statements_so_far(), await statements_so_far()
        await service.append_event(session, said("hi"))
        assert await statements_so_far() - second - (second - first) == 3
