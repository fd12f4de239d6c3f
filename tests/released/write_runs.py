"""The fixtures with runs, for `write_fixtures`. Run as a program, it is the process that gets killed."""

import asyncio
import collections
import contextlib
import dataclasses
import json
import signal
import sys

from google.adk.runners import Runner

from session_store import ColumnSessionService, DurableRunner, operations
from tests.released import source
from tests.released.agents import Provider, approve, runner_for, send
from tests.released.content import described, key
from tests.servers import sql

# A session's id, its runner, its agent, and how many questions are answered before the dump.
PAUSED = [
    ("loop", DurableRunner, "instalments", 1),
    ("loop, plain", Runner, "instalments", 1),
    ("confirmation", DurableRunner, "careful_clerk", 0),
    ("confirmation, plain", Runner, "careful_clerk", 0),
]
# It cannot start on the tables of 0.2.0, so it starts first and then waits.
FIRST_RELEASE = """
import asyncio, sys
from google.adk.events import Event
from session_store import ColumnSessionService

async def main(service):
    await service.prepare_tables()
    print("started", flush=True)
    sys.stdin.readline()
    alice = {"app_name": "shop", "user_id": "alice"}
    await service.delete_session(**alice, session_id="deleted")
    await service.delete_session(**alice, session_id="created again")
    session = await service.create_session(**alice, session_id="created again")
    await service.append_event(session, Event(author="user", message="A new start"))
    await service.close()

asyncio.run(main(ColumnSessionService(sys.argv[1])))
"""


class RecordingService(ColumnSessionService):
    """Keeps a copy of each event that it is given in `given`, by the session's id."""

    def __init__(self, url, given, **options):
        super().__init__(url, **options)
        self.given = given

    async def append_event(self, session, event):
        self.given.setdefault(session.id, []).append(event.model_copy(deep=True))
        return await super().append_event(session, event)

    def described(self, session_id):
        events = self.given[session_id]
        state = {name: value for event in events for name, value in event.actions.state_delta.items()}
        return described(key(session_id), state, events)


async def wait_in_mid_payment(url, agents):
    """Prints what it has stored and paid once each session's run is in its payment, and then stays there."""
    paying, forever = asyncio.Semaphore(0), asyncio.Event()
    service, turns, report = RecordingService(url, {}), [], []

    async def on_pay():
        paying.release()
        await forever.wait()

    for session_id, agent in agents.items():
        provider = Provider(on_pay)
        runner = runner_for(DurableRunner, service, agent, provider, lease_seconds=2)
        turns.append(asyncio.ensure_future(send(runner, session_id, "order-1")))
        await paying.acquire()
        report.append({"session": service.described(session_id), "agent": agent, "requests": provider.requests})
    print(json.dumps(report), flush=True)
    await forever.wait()


async def kill_in_mid_payment(url, released_source, agents):
    with source.start(released_source, "-m", "tests.released.write_runs", url, json.dumps(agents)) as process:
        report = json.loads(process.stdout.readline())
        process.kill()
    assert process.returncode == -signal.SIGKILL
    await asyncio.sleep(3)  # The leases lapse.
    return report


async def end_in_each_way(service):
    """Returns the requests of the run that fails."""

    async def decline():
        raise RuntimeError("The card was declined.")

    async def cancel():
        assert await runner.cancel(user_id="alice", session_id="cancelled")
        await asyncio.Event().wait()

    runner = runner_for(DurableRunner, service, "checkout", Provider())
    [first, *_] = await send(runner, "rewound", "order-1")
    await runner.rewind_async(user_id="alice", session_id="rewound", rewind_before_invocation_id=first.invocation_id)
    await send(runner, "finished", "order-1")
    runner = runner_for(DurableRunner, service, "checkout", Provider(cancel))
    await send(runner, "cancelled", "order-1")
    declining = Provider(decline)
    with contextlib.suppress(RuntimeError):
        await send(runner_for(DurableRunner, service, "checkout", declining), "failed", "order-1")
    return declining.requests


async def write_runs(url, released_source):
    async with RecordingService(url, {}) as service:
        failed_requests, paused = await end_in_each_way(service), []
        for session_id, kind, agent, answers in PAUSED:
            runner = runner_for(kind, service, agent, provider := Provider())
            [first, *_] = await send(runner, session_id, "order-1")
            for _ in range(answers):
                await approve(runner, session_id)
            run = {"session_id": session_id, "invocation_id": first.invocation_id, "agent": agent, "answers": answers}
            paused.append(run | {"requests_before": provider.requests})
        agents = {"cut off in a node": "checkout", "cut off in a tool": "clerk"}
        cut_off = await kill_in_mid_payment(url, released_source, agents)
        runs = (await operations.list_runs(service)).items
    statuses = collections.Counter(run.status for run in runs)
    assert statuses == {"finished": 6, "cancelled": 1, "failed": 1, "abandoned": 2}, statuses
    return {
        "sessions": [*map(service.described, service.given), *(each.pop("session") for each in cut_off)],
        "ended_runs": [dataclasses.asdict(run) for run in runs if run.end_time],
        "failed_requests": failed_requests,
        "paused": paused,
        "cut_off": dict(zip(agents, cut_off, strict=True)),
    }


async def add_later_keys(url, expected):
    """After the dump, the release itself gets the last replies, to show which keys it gives then."""
    async with ColumnSessionService(url) as service:
        for paused, (session_id, kind, agent, _) in zip(expected["paused"], PAUSED, strict=True):
            await approve(runner_for(kind, service, agent, provider := Provider()), session_id)
            paused["requests_after"] = provider.requests


async def write_orphans(url, released_source, first_source):
    """Rows of `store_runs` that 0.1.0 left behind when it deleted their sessions, beside some that are in use."""
    with source.start(first_source, "-c", FIRST_RELEASE, url) as first_release:
        assert first_release.stdout.readline() == "started\n"
        async with ColumnSessionService(url) as service:
            runner = runner_for(DurableRunner, service, "checkout", Provider())
            for session_id in ("deleted", "created again", "kept"):
                await send(runner, session_id, "order-1")
            await send(runner, "deleted", "order-1", user_id="bob")
        await kill_in_mid_payment(url, released_source, {"deleted": "checkout", "created again": "checkout"})
        first_release.communicate("\n")
    assert first_release.returncode == 0
    assert await sql(url, "SELECT count(*) FROM store_runs") == [(6,)]
    return {"runs_in_use": [["alice", "kept"], ["bob", "deleted"]], "orphans": 4}


if __name__ == "__main__":
    asyncio.run(wait_in_mid_payment(sys.argv[1], json.loads(sys.argv[2])))
