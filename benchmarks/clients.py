"""What followers and waiting messages cost."""

import asyncio
import contextlib
import statistics
import time

from google.adk import Workflow
from google.adk.agents.run_config import RunConfig
from google.adk.sessions.base_session_service import GetSessionConfig

from benchmarks import peers
from benchmarks.report import BASE, MEASURED
from benchmarks.workload import events, interleaved, key_of, milliseconds, new_session
from session_store import ColumnSessionService, DurableRunner
from tests import servers
from tests.support import run_turn

_CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def runner_on(service, gate=None):
    async def answer():
        await (gate.wait() if gate else asyncio.sleep(0))
        return "done"

    return DurableRunner(
        app_name="bench", node=Workflow(name="one", edges=[("START", answer)]), session_service=service
    )


def follow(runner, session):
    return runner.follow(user_id=session.user_id, session_id=session.id)


async def delay(service, replica, is_followed):
    """From the call of an append until it returns, or until the follower has the event."""
    session, taken = await new_session(service), []
    async with contextlib.aclosing(follow(replica, session)) as following:
        for event in events(60):
            arrival = asyncio.ensure_future(anext(following) if is_followed else asyncio.sleep(0))
            await asyncio.sleep(0.01)
            began = time.perf_counter()
            await service.append_event(session, event)
            await arrival
            taken.append(1000 * (time.perf_counter() - began))
    return statistics.median(taken[10:])


async def idle(service, replica, url, count):
    """Milliseconds of CPU time in a second, and the database's connections."""
    sessions = [await new_session(service) for _ in range(count)]
    waiting = [asyncio.ensure_future(anext(follow(replica, session))) for session in sessions]
    await asyncio.sleep(2 + count / 100)
    busy = await milliseconds(asyncio.sleep(5), per=5, clock=time.process_time)
    connections = (await servers.sql(url, _CONNECTIONS))[0][0] if url.startswith("postgresql") else None
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    return busy, connections


async def drain(service, count):
    """CPU time for each message, from its arrival in a queue of this length until its run has ended."""
    gate, key = asyncio.Event(), key_of(await new_session(service))
    runner, config = runner_on(service, gate), RunConfig(get_session_config=GetSessionConfig(num_recent_events=1))

    async def all_of_them():
        turns = asyncio.gather(*(run_turn(runner, key, "go", run_config=config) for _ in range(count)))
        where = {name: key[name] for name in ("user_id", "session_id")}
        while not await runner.get_run(**where, run=count):
            await asyncio.sleep(0.05)
        await asyncio.sleep(count / 200)
        gate.set()
        await turns

    return await milliseconds(all_of_them(), per=count, clock=time.process_time)


async def run(kind, server_url, rounds):
    async with (
        peers.empty_database(server_url) as url,
        ColumnSessionService(url) as service,
        ColumnSessionService(url) as other,
    ):
        replica = runner_on(other)
        yield (
            "An event reaches a follower, against a bare append",
            await interleaved(
                lambda is_followed: delay(service, replica, is_followed), {MEASURED: True, BASE: False}, rounds
            ),
        )
        yield (
            "CPU for each of 200 waiting messages, against 20",
            await interleaved(lambda count: drain(service, count), {MEASURED: 200, BASE: 20}, rounds),
        )
        few, many = [await idle(service, replica, url, count) for count in (50, 1000)]
        yield "CPU in a second for 1,000 idle followers, against 50", {MEASURED: many[0], BASE: few[0]}
        if many[1]:
            yield "Connections with 1,000 idle followers, against 50", {MEASURED: many[1], BASE: few[1]}
