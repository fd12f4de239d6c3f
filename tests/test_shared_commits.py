"""Appends that arrive together share a commit, and nothing else."""

import asyncio
import contextlib
import sqlite3

import asyncpg
import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService, adk
from session_store.database.tasks.groups import Groups
from session_store.errors import DuplicateEventError, InvalidReplyError
from tests.relay import Relay
from tests.servers import sql
from tests.support import KEY, asks, reply_to, said, texts

KEYS = [KEY | {"session_id": f"s{number}"} for number in range(32)]


async def created(service):
    return [await service.create_session(**key) for key in KEYS]


def all_append(service, sessions, text="hi"):
    appends = [service.append_event(session, said(text, state={"last": text})) for session in sessions]
    return asyncio.gather(*appends, return_exceptions=True)


async def test_on_postgresql_they_share_a_transaction(postgresql_url):
    async with ColumnSessionService(postgresql_url) as service:
        await all_append(service, await created(service))
    [(events, commits)] = await sql(postgresql_url, "SELECT count(*), count(DISTINCT xmin::text) FROM store_events")
    assert events == 32 and commits <= 8


async def test_on_sqlite_they_share_a_transaction_and_are_acknowledged_after_it(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        sessions, seen = await created(service), []
        with contextlib.closing(sqlite3.connect(sa.make_url(sqlite_url).database)) as other:

            async def append(session):
                await service.append_event(session, said("hi"))
                stored = [id for (id,) in other.execute("SELECT session_id FROM store_events")]
                assert session.id in stored
                seen.append(len(stored))

            await asyncio.gather(*map(append, sessions))
    assert set(seen) <= {1, 32}


@pytest.mark.parametrize("fault", ["stale", "deleted", "duplicate", "resent", "invalid reply"])
async def test_each_succeeds_or_fails_alone(service, fault):
    sessions = await created(service)
    odd, question = sessions[5], asks("q", "adk_request_confirmation")
    before = odd.model_copy(deep=True)
    await service.append_event(odd, question)
    if fault == "deleted":
        await service.delete_session(**KEYS[5])
    reply = Event(author="user", content=reply_to(question, confirmed="perhaps"), state={"last": "refused"})
    handle, event, outcome = {
        "stale": (before, said("late"), adk.StaleSessionError),
        "deleted": (odd, said("late"), adk.SessionNotFoundError),
        "duplicate": (odd, said("other", id=question.id), DuplicateEventError),
        "resent": (before, question, Event),
        "invalid reply": (odd, reply, InvalidReplyError),
    }[fault]
    appends = [service.append_event(*((handle, event) if s is odd else (s, said("hi")))) for s in sessions]
    results = await asyncio.gather(*appends, return_exceptions=True)
    assert isinstance(results.pop(5), outcome) and all(isinstance(result, Event) for result in results)
    stored = [await service.get_session(**key) for key in KEYS]
    if its_own := stored.pop(5):
        assert ([event.id for event in its_own.events], its_own.state) == ([question.id], {})
    assert list(map(texts, stored)) == [["hi"]] * 31


@pytest.mark.parametrize("rows", ["store_sessions WHERE id = 's5'", "store_session_states WHERE session_id = 's5'"])
async def test_a_lock_on_one_session_holds_up_no_other(postgresql_url, rows):
    async with ColumnSessionService(postgresql_url) as service:
        sessions = await created(service)
        await all_append(service, sessions, "first")
        holder = await asyncpg.connect(postgresql_url)
        await holder.execute(f"BEGIN; SELECT FROM {rows} FOR UPDATE")
        appends = [asyncio.ensure_future(all_append(service, [session], "second")) for session in sessions]
        blocked = appends.pop(5)
        async with asyncio.timeout(60):
            await asyncio.gather(*appends)
            await all_append(service, sessions[6:], "third")
        assert not blocked.done()
        await holder.close()
        await blocked
        stored = [texts(await service.get_session(**key)) for key in KEYS]
    assert stored == [["first", "second"]] * 6 + [["first", "second", "third"]] * 26


async def test_a_lost_acknowledgement_stores_each_event_once(postgresql_url):
    async with Relay(postgresql_url) as relay, ColumnSessionService(relay.url, pool_size=1, max_overflow=0) as service:
        sessions = await created(service)
        await all_append(service, sessions, "first")
        lone, rest = asyncio.ensure_future(all_append(service, sessions[:1])), all_append(service, sessions[1:])
        await lone
        relay.lose_next_answer = True
        assert all(isinstance(result, Event) for result in await rest) and not relay.lose_next_answer
        assert [texts(await service.get_session(**key)) for key in KEYS] == [["first", "hi"]] * 32


@pytest.mark.parametrize("passes", range(1, 7))
async def test_a_cancelled_member_takes_no_other_with_it(service, passes):
    sessions = await created(service)
    appends = [asyncio.ensure_future(service.append_event(session, said("hi"))) for session in sessions]
    for _ in range(passes):
        await asyncio.sleep(0)
    for append in appends[1::2]:
        append.cancel()
    await asyncio.wait(appends)
    assert all(append.result() for append in appends[::2])
    for session, key in zip(sessions, KEYS, strict=True):
        assert texts(await service.get_session(**key)) in ([["hi"]] if session.events else [[], ["hi"]])


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_a_lone_write_does_not_even_yield_to_the_event_loop(one_at_a_time):
    async def alone():
        return "written"

    with pytest.raises(StopIteration, match="written"):
        Groups(largest=8, one_at_a_time=one_at_a_time).run(None, "item", alone, None).send(None)
