"""On the Citus cluster in TEST_CITUS_URL: what shared state costs, and how many statements go to one shard."""

import asyncio
import contextlib
import os

from benchmarks.workload import append_all, interleaved, key_of, milliseconds, new_session, ten_nodes
from session_store import ColumnSessionService, DurableRunner
from tests.citus import clusters
from tests.servers import sql
from tests.support import run_turn, said

_COUNTED = """SELECT query_execution_single_shard, query_execution_multi_shard FROM citus_stat_counters
    WHERE name = current_database()"""


async def appends(service, key, at_once):
    work = [
        (await new_session(service, f"u{user}"), [said("hello", state={key: n}) for n in range(20)])
        for user in range(at_once)
    ]
    return await milliseconds(asyncio.gather(*(append_all(service, *each) for each in work)), 20 * at_once)


async def statements_of_turns(url):
    await sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET citus.enable_stat_counters = on")
    async with (
        ColumnSessionService(url) as service,
        DurableRunner(app_name="bench", node=ten_nodes(), session_service=service) as runner,
    ):
        for _ in range(20):
            await run_turn(runner, key_of(await new_session(service)), "go")
    return (await sql(url, _COUNTED))[0]


async def run(kind, server_url, rounds):
    if kind != "postgresql":
        return
    with contextlib.ExitStack() as stack:
        url = await asyncio.to_thread(stack.enter_context, clusters.new_sharded_store(os.environ["TEST_CITUS_URL"]))
        try:
            async with ColumnSessionService(url) as service:
                keys = {"session key": "k", "user: key": "user:k", "app: key": "app:k"}
                yield "One append", await interleaved(lambda key: appends(service, key, 1), keys, rounds)
                yield "8 users at once, per event", await interleaved(lambda k: appends(service, k, 8), keys, rounds)
            single, multi = await statements_of_turns(url)
            print(f"20 durable turns on new sessions: {single} statements went to one shard, and {multi} to more")
        finally:
            await asyncio.to_thread(stack.close)
