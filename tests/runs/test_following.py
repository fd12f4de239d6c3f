"""Following a run or a session, from another replica."""

import asyncio
import contextlib

import pytest
from google.adk.agents import ParallelAgent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.events import Event
from google.genai import types

from session_store import ColumnSessionService
from session_store.adk import SessionNotFoundError
from session_store.errors import InvalidInputError, RunNotFoundError
from session_store.events.encryption import new_key
from session_store.runs.following import watching
from session_store.runs.following.follower import PIECE
from tests import servers
from tests.conftest import needing_a_server
from tests.runs.recovery.copies import Planned, agent, answer, flow
from tests.runs.support import WHERE, Gate, crash, durable, held_at
from tests.servers import sql
from tests.support import KEY, run_turn, said

STREAMING = RunConfig(streaming_mode=StreamingMode.SSE)


@pytest.fixture
async def replica(url, session):
    async with ColumnSessionService(url) as service, durable(service, echo(Gate())) as runner:
        yield runner


def echo(gate):
    async def hear(ctx, node_input: str):
        await gate.pass_through(ctx)
        return node_input

    return flow(hear)


def speaker(words, name="clerk"):
    """Streams what is put into the queue, until None."""

    class Dictated(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            text = ""
            while (word := await words.get()) is not None:
                text += word
                yield answer(word, partial=True)
            yield answer(text)

    return agent(name=name, model=Dictated())


def text_of(event):
    return event.output or event.content.parts[0].text


async def take(events, count):
    async with asyncio.timeout(30):
        return [await anext(events) for _ in range(count)]


async def rest(events):
    async with asyncio.timeout(30):
        return [event async for event in events]


async def test_a_run_is_followed_from_its_start_to_its_end_and_no_further(service, replica):
    gate = Gate()
    runner = durable(service, echo(gate))
    gate.shut()
    runs = [await runner.start(**WHERE, new_message=types.UserContent(text)) for text in "abc"]
    assert [(run.number, run.status) for run in runs] == [(1, "running"), (2, "waiting"), (3, "waiting")]
    following = asyncio.gather(*(rest(replica.follow(**WHERE, run=run.number)) for run in runs))
    await gate.reached.wait()
    gate.open()
    live = await following
    assert [list(map(text_of, events)) for events in live] == [[text, text] for text in "abc"]
    assert [event for events in live for event in events] == (await service.get_session(**KEY)).events
    assert await rest(replica.follow(**WHERE, run=2)) == live[1]
    assert await rest(replica.follow(**WHERE, run=2, after=live[1][0].id)) == live[1][1:]
    assert await rest(replica.follow(**WHERE, run=2, after=live[2][0].id)) == []


async def test_followers_miss_and_double_nothing_beside_a_writer_and_end_with_the_session(service, session, replica):
    async def write():
        for number in range(150):
            await service.append_event(session, said(str(number)))

    async def rejoining(every):
        got = []
        while len(got) < 150:
            async with contextlib.aclosing(replica.follow(**WHERE, after=got[-1].id if got else None)) as events:
                got += await take(events, min(every, 150 - len(got)))
        return got

    stalled = replica.follow(**WHERE)
    _, first, *followed = await asyncio.gather(write(), take(stalled, 1), rejoining(150), rejoining(17))
    assert [*followed, first + await take(stalled, 149)] == [session.events] * 3
    ending = asyncio.ensure_future(rest(stalled))
    await service.delete_session(**KEY)
    await service.create_session(**KEY)
    assert await ending == []
    assert not watching._watchers


async def test_streamed_text_arrives_while_it_streams_also_for_one_who_comes_late(service, replica):
    words = asyncio.Queue()
    run = await durable(service, speaker(words)).start(
        **WHERE, new_message=types.UserContent("hi"), run_config=STREAMING
    )
    words.put_nowait("One ")
    early = replica.follow(**WHERE, run=run.number)
    _, one = await take(early, 2)
    words.put_nowait("two ")
    [two] = await take(early, 1)
    assert [(text_of(e), e.partial, e.custom_metadata[PIECE]) for e in (one, two)] == [
        ("One ", True, 0),
        ("two ", True, 1),
    ]
    late, back = replica.follow(**WHERE, run=run.number), replica.follow(**WHERE, run=run.number, after=one.id)
    assert (list(map(text_of, await take(late, 3))), await take(back, 1)) == (["hi", "One ", "two "], [two])
    words.put_nowait(None)
    for events in (early, late, back, replica.follow(**WHERE, run=run.number, after=two.id)):
        assert [(text_of(event), event.partial) for event in await rest(events)] == [("One two ", None)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_no_piece_comes_after_its_whole_message_while_another_branch_streams(service, replica):
    quick, slow = asyncio.Queue(), asyncio.Queue()
    both = ParallelAgent(name="both", sub_agents=[speaker(quick, "quick"), speaker(slow, "slow")])
    await durable(service, both).start(**WHERE, new_message=types.UserContent("hi"), run_config=STREAMING)
    async with contextlib.aclosing(replica.follow(**WHERE)) as events:
        slow.put_nowait("s")
        quick.put_nowait("q")
        await take(events, 3)
        quick.put_nowait(None)
        [whole] = await take(events, 1)
    events = replica.follow(**WHERE, run=1, after=whole.id)
    assert [(event.author, event.partial) for event in await take(events, 1)] == [("slow", True)]
    slow.put_nowait(None)
    assert [(event.author, event.partial) for event in await rest(events)] == [("slow", None)]


async def test_after_a_crash_the_message_begins_again(url, service, replica):
    words, again = asyncio.Queue(), asyncio.Queue()
    dying = durable(service, speaker(words))
    turn = asyncio.ensure_future(run_turn(dying, KEY, "hi", run_config=STREAMING))
    words.put_nowait("Hello ")
    events = replica.follow(**WHERE)
    await take(events, 2)
    await crash(url, dying, turn, Gate())
    again.put_nowait("Hi")
    recovering = asyncio.ensure_future(durable(service, speaker(again)).recover())
    assert [(text_of(event), event.custom_metadata[PIECE]) for event in await take(events, 1)] == [("Hi", 0)]
    again.put_nowait(None)
    await recovering
    assert [(text_of(event), event.partial) for event in await take(events, 1)] == [("Hi", None)]
    await events.aclose()
    assert await sql(url, "SELECT part FROM store_journal WHERE run <> 0") == []


async def test_streamed_text_is_stored_only_for_a_follower_and_only_encrypted(url):
    words = asyncio.Queue()
    async with ColumnSessionService(url, encryption_keys=[new_key()]) as service:
        runner = durable(service, speaker(words), auto_create_session=True)
        await runner.start(**WHERE, new_message=types.UserContent("hi"), run_config=STREAMING)
        words.put_nowait("confidential")
        await asyncio.sleep(0.5)
        partials = "SELECT data FROM store_journal WHERE part = 'partials'"
        assert await sql(url, partials) == []
        events = runner.follow(**WHERE, run=1)
        assert text_of((await take(events, 2))[1]) == "confidential"
        [(stored,)] = await sql(url, partials)
        assert stored.startswith('["encrypted"') and "confidential" not in stored
        words.put_nowait(None)
        await rest(events)


async def test_a_follower_gets_attachments(url):
    async with ColumnSessionService(url, min_attachment_bytes=10) as service:
        picture = Event(
            author="user", content=types.UserContent(types.Part.from_bytes(data=b"x" * 99, mime_type="a/b"))
        )
        await service.append_event(await service.create_session(**KEY), picture)
        async with contextlib.aclosing(durable(service, echo(Gate())).follow(**WHERE)) as events:
            assert (await take(events, 1))[0].content.parts == picture.content.parts


async def test_a_run_that_is_cancelled_while_it_waits_has_no_events(service, replica):
    gate = Gate()
    runner = durable(service, echo(gate))
    turn = await held_at(gate, runner, "first")
    await runner.start(**WHERE, new_message=types.UserContent("second"))
    following = asyncio.ensure_future(rest(replica.follow(**WHERE, run=2)))
    assert await replica.cancel(**WHERE, run=2)
    assert (await following, (await replica.get_run(**WHERE, run=2)).status) == ([], "cancelled")
    gate.open()
    await turn
    await run_turn(runner, KEY, "third")
    assert await rest(replica.follow(**WHERE, run=2)) == []
    assert list(map(text_of, (await service.get_session(**KEY)).events)) == ["first", "first", "third", "third"]


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"session_id": "other"}, SessionNotFoundError),
        ({"user_id": "a\0"}, SessionNotFoundError),
        ({"run": 1}, RunNotFoundError),
        ({"run": 2**70}, InvalidInputError),
        ({"after": "unknown"}, InvalidInputError),
        ({"after": "\0" * 9999}, InvalidInputError),
        ({"after": "partial-5-1-1"}, InvalidInputError),
        ({"after": 0}, InvalidInputError),
    ],
    ids=range(8),
)
async def test_what_cannot_be_followed_is_named(replica, given, error):
    with pytest.raises(error):
        await take(replica.follow(**WHERE | given), 1)


async def until_listening():
    async with asyncio.timeout(30):
        while not any(watcher._is_listening for watcher in watching._watchers.values()):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_on_postgresql_followers_are_woken_over_one_connection(postgresql_url, monkeypatch, driver):
    async def never(watcher):
        await asyncio.Event().wait()

    url, gate = postgresql_url.replace("://", f"+{driver}://"), Gate()
    monkeypatch.setattr(watching._Watcher, "_poll", never)
    listeners = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'"
    async with ColumnSessionService(url) as service, ColumnSessionService(url, pool_size=1, max_overflow=0) as other:
        turn = await held_at(gate, durable(service, echo(gate), auto_create_session=True), "hi")
        followers = [durable(other, echo(gate)).follow(**WHERE, run=1) for _ in range(20)]
        await asyncio.gather(*(take(events, 1) for events in followers))
        following = asyncio.gather(*map(rest, followers))
        await until_listening()
        [(lost,)] = await sql(postgresql_url, listeners)
        await sql(postgresql_url, f"SELECT pg_terminate_backend({lost})")
        while await sql(postgresql_url, listeners) in ([], [(lost,)]):
            await asyncio.sleep(0.05)
        await until_listening()
        gate.open()
        assert await following == [await turn] * 20
        while await sql(postgresql_url, listeners):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("options", ["+asyncpg ?pgbouncer=true", "+psycopg ?pgbouncer=true"])
async def test_through_pgbouncer_they_are_polled(postgresql_url, postgresql_server, options):
    driver, query = options.split()
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as pooler:
        url, gate = pooler.route(postgresql_url).replace("://", f"{driver}://") + query, Gate()
        async with ColumnSessionService(url) as service, ColumnSessionService(url) as other:
            turn = await held_at(gate, durable(service, echo(gate), auto_create_session=True), "hi")
            events = durable(other, echo(gate)).follow(**WHERE, run=1)
            await take(events, 1)
            asyncio.get_running_loop().call_later(0.2, gate.open)
            assert await rest(events) == await turn
