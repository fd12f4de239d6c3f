"""The size of the indexes of `store_sessions` over half an hour of appends, with autovacuum at work."""

import asyncio
import contextlib
import itertools

from benchmarks import peers
from benchmarks.workload import new_session
from session_store import ColumnSessionService
from tests.servers import sql
from tests.support import said

ACTIVE_SESSIONS, APPENDS_PER_SECOND, MINUTES = 1000, 100, 30
TUNING = "ALTER TABLE store_sessions SET (autovacuum_vacuum_scale_factor = 0.02)"
# The number of idle sessions, and the statements that set the table up.
STORES = {"1,000 sessions": (0, []), "100,000 sessions": (99_000, []), "100,000 sessions, tuned": (99_000, [TUNING])}


async def append_steadily(service):
    sessions = [await new_session(service, f"u{number}") for number in range(ACTIVE_SESSIONS)]

    async def forever():
        in_turn = itertools.cycle(sessions)
        while True:
            pause = asyncio.ensure_future(asyncio.sleep(10 / APPENDS_PER_SECOND))
            now = list(itertools.islice(in_turn, 10))
            await asyncio.gather(*(service.append_event(session, said("hello")) for session in now))
            for session in now:
                session.events.clear()
            await pause

    return forever


async def kilobytes(url):
    return (await sql(url, "SELECT pg_indexes_size('store_sessions')"))[0][0] / 1024


async def run(kind, server_url, rounds):
    if kind != "postgresql":
        return
    async with contextlib.AsyncExitStack() as stack:
        urls, writers = {}, []
        for name, (idle, settings) in STORES.items():
            url = urls[name] = await stack.enter_async_context(peers.empty_database(server_url))
            writers.append(await append_steadily(await stack.enter_async_context(ColumnSessionService(url))))
            idle_sessions = f"""INSERT INTO store_sessions SELECT 'bench', 'idle' || i, gen_random_uuid(), i, 0, i, i, i
                FROM generate_series(1, {idle}) AS i"""
            await sql(url, idle_sessions, "VACUUM ANALYZE", *settings)
        writing = asyncio.gather(*(writer() for writer in writers))
        for minute in range(0, MINUTES + 1, 5):
            yield f"kB after {minute} minutes", {name: await kilobytes(url) for name, url in urls.items()}
            await asyncio.wait([writing], timeout=5 * 60 if minute < MINUTES else 0)
            assert not writing.done(), writing.result()
        writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)
        print([await sql(url, "SELECT sum(seq) FROM store_sessions") for url in urls.values()], "appends")
