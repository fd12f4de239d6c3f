"""Ours beside its peers. Each row is milliseconds by store."""

import asyncio
import contextlib
import subprocess
import sys
import time
from typing import Any, NamedTuple

from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService

import session_store
from benchmarks import peers
from benchmarks.workload import append_all, events, interleaved, key_of, milliseconds, new_session, ten_nodes
from tests.servers import sql
from tests.support import run_turn

DURABLE_TURN = "A durable 10-node turn"


class Contender(NamedTuple):
    service: Any
    url: str | None = None
    open: Any = None


def durable_if_ours(contender):
    return session_store.DurableRunner if contender.open is peers.ColumnSessionService else Runner


async def one_append(contender, count=200):
    session, batch = await new_session(contender.service), events(count)
    return await milliseconds(append_all(contender.service, session, batch), count)


async def many_sessions(contender):
    service = contender.service
    work = [(await new_session(service, f"u{number}"), events(16)) for number in range(32)]

    async def all_at_once():
        await asyncio.gather(*(append_all(service, session, batch) for session, batch in work))

    return await milliseconds(all_at_once(), 32 * 16)


async def ten_node_turn(contender, durable=False, clock=time.perf_counter):
    kind = durable_if_ours(contender) if durable else Runner
    runner = kind(app_name="bench", node=ten_nodes(), session_service=contender.service)
    sessions = [await new_session(contender.service) for _ in range(10)]

    async def turns():
        for session in sessions:
            await run_turn(runner, key_of(session), "go")

    return await milliseconds(turns(), len(sessions), clock)


async def turn_that_reads_a_list(contender):
    """ADK and the journal both look for changes that a node has made in place."""
    service, cart = contender.service, [{"id": n, "name": "x" * 50, "tags": ["a", "b"]} for n in range(2000)]
    workflow = ten_nodes(lambda ctx: len(ctx.state["cart"]))
    runner = durable_if_ours(contender)(app_name="bench", node=workflow, session_service=service)
    session = await service.create_session(app_name="bench", user_id="u", state={"cart": cart})
    return await milliseconds(run_turn(runner, key_of(session), "go"))


async def many_turns(contender):
    runner = durable_if_ours(contender)(app_name="bench", node=ten_nodes(), session_service=contender.service)
    sessions = [await new_session(contender.service, f"u{number}") for number in range(64)]

    async def all_at_once():
        await asyncio.gather(*(run_turn(runner, key_of(session), "go") for session in sessions))

    return await milliseconds(all_at_once(), len(sessions))


async def turn_on_a_new_session(contender):
    runner = Runner(app_name="bench", node=ten_nodes(), session_service=contender.service)

    async def turns():
        for _ in range(10):
            await run_turn(runner, key_of(await contender.service.create_session(app_name="bench", user_id="u")), "go")

    return await milliseconds(turns(), 10)


async def durable_turn(contenders, rounds, clock=time.perf_counter):
    """Our `DurableRunner` beside ADK's `Runner` on its own service, which has no such thing."""
    both = {name: contenders[name] for name in (peers.OURS, peers.ADK)}
    return await interleaved(lambda contender: ten_node_turn(contender, durable=True, clock=clock), both, rounds)


async def durable(kind, server_url, rounds):
    async with opened(peers.openers(kind), server_url) as contenders:
        yield DURABLE_TURN, await durable_turn(contenders, rounds)
        yield "Its CPU time", await durable_turn(contenders, rounds, time.process_time)


async def large_state(contender):
    service = contender.service
    created = await service.create_session(
        app_name="bench", user_id="u", state={f"k{n}": "x" * 1000 for n in range(1000)}
    )
    batch = events(40)[2::4]
    return await milliseconds(append_all(service, await service.get_session(**key_of(created)), batch), len(batch))


async def load(contender, session, again):
    short = await new_session(contender.service)
    await append_all(contender.service, short, events(4))
    async with contender.open(contender.url) as reader:
        for _ in range(2):  # Connects, and prepares statements.
            await reader.get_session(**key_of(short))
        if again:
            await reader.get_session(**key_of(session))
            await append_all(contender.service, session, events(1))
        return await milliseconds(reader.get_session(**key_of(session)))


async def loads(contenders, rounds):
    long = {}
    for contender in contenders.values():
        long[contender.url] = await new_session(contender.service)
        await append_all(contender.service, long[contender.url], events(1000))

    first = await interleaved(lambda each: load(each, long[each.url], again=False), contenders, 2 * rounds)
    return first, await interleaved(lambda each: load(each, long[each.url], again=True), contenders, 2 * rounds)


@contextlib.contextmanager
def delayed(server_url):
    """The server's URL through a relay in another process, which holds each request for 1 ms."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.relay", server_url], stdout=subprocess.PIPE, text=True
    ) as relay:
        try:
            yield relay.stdout.readline().strip()
        finally:
            relay.kill()


@contextlib.asynccontextmanager
async def opened(openers, server_url):
    async with contextlib.AsyncExitStack() as stack:
        contenders = {}
        for name, opener in openers.items():
            url = await stack.enter_async_context(peers.empty_database(server_url))
            contenders[name] = Contender(await stack.enter_async_context(opener(url)), url, opener)
        yield contenders


async def bytes_on_disk(url):
    if url.startswith("sqlite"):
        return (await sql(url, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))[0][0]
    sizes = "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"
    return (await sql(url, "VACUUM", sizes))[0][0]


async def disk_per_event(kind, server_url):
    async with opened(peers.openers(kind), server_url) as contenders:
        sizes = {}
        for name, contender in contenders.items():
            await new_session(contender.service)
            before = await bytes_on_disk(contender.url)
            for number in range(20):
                await append_all(contender.service, await new_session(contender.service, f"u{number}"), events(100))
            sizes[name] = (await bytes_on_disk(contender.url) - before) / 2000
        return sizes


async def run(kind, server_url, rounds):
    async with opened(peers.openers(kind), server_url) as contenders:
        with_state = {name: contender for name, contender in contenders.items() if name != peers.BARE}
        in_memory = {peers.MEMORY: Contender(InMemorySessionService())}
        yield "One append", await interleaved(one_append, contenders, rounds)
        yield "32 sessions appending at once, per event", await interleaved(many_sessions, contenders, rounds)
        yield "A 10-node turn", await interleaved(ten_node_turn, contenders | in_memory, rounds)
        yield "A 10-node turn, with creating its session", await interleaved(turn_on_a_new_session, with_state, rounds)
        yield DURABLE_TURN, await durable_turn(contenders, rounds)
        both = {name: contenders[name] for name in (peers.OURS, peers.ADK)}
        yield "The same, each node reading a list of 170 KB", await interleaved(turn_that_reads_a_list, both, rounds)
        # The bare driver and memory show how much of the time is ADK's own.
        few = {name: contenders[name] for name in (peers.OURS, peers.ADK, peers.BARE) if name in contenders}
        yield "64 durable turns at once, per turn", await interleaved(many_turns, few | in_memory, min(rounds, 3))
        first, again = await loads(contenders, rounds)
        yield "First load of 1,000 events", first
        yield "Loading them again after another's append", again
        yield "A small delta on 1 MB of state", await interleaved(large_state, with_state, rounds)
    if kind == "postgresql":
        with delayed(server_url) as far_url:
            async with opened(peers.openers(kind), far_url) as contenders:
                yield "One append, 1 ms away", await interleaved(lambda each: one_append(each, 40), contenders, rounds)
    if kind != "mysql":  # InnoDB only estimates a table's size.
        yield "Disk per event, in bytes", await disk_per_event(kind, server_url)
