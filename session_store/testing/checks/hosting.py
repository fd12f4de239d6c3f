"""Checks of the ways a service is hosted: several processes, and several event loops."""

import asyncio
import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import Any

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.events import Event
from google.adk.runners import Runner

from session_store.testing.checks.writes import cancel_after
from session_store.testing.processes.launcher import run_in_new_processes
from session_store.testing.support.check import CheckGroup
from session_store.testing.support.events import event, event_texts, message
from session_store.testing.support.expectations import CheckFailed, expect
from session_store.testing.support.probe import Probe, SessionIds, key_of
from session_store.testing.support.services import OpenService, new_service, opened_service

startup = CheckGroup("startup")
hosting = CheckGroup("hosting")

_REPLICAS = 4
_SNAPSHOT_EVENTS = 60
_BARRIER_SECONDS = 90

Barrier = Callable[[], Awaitable[None]]
"""Waits until every process has called it as often as this one has."""


async def _call_with_barrier(
    call: Callable[[Barrier], Awaitable[Any]], folder: Path, index: int, participants: int
) -> Any:
    rounds = itertools.count()

    async def barrier() -> None:
        this_round = next(rounds)
        (folder / f"{index}.{this_round}").touch()
        deadline = time.monotonic() + _BARRIER_SECONDS
        for other in range(participants):
            while not any((folder / f"{other}.{mark}").exists() for mark in (this_round, "ended")):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process never got ready")
                await asyncio.sleep(0.002)

    try:
        return await call(barrier)
    finally:
        # The others must not wait for one that failed early.
        (folder / f"{index}.ended").touch()


async def _run_together(*calls: Callable[[Barrier], Awaitable[Any]]) -> list[Any]:
    """Runs each call in a process of its own. Each call is given a barrier that all of them share."""
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        participants = [
            functools.partial(_call_with_barrier, c, Path(folder), i, len(calls)) for i, c in enumerate(calls)
        ]
        results = await asyncio.to_thread(run_in_new_processes, *participants)
    if errors := [result.error for result in results if result.error]:
        raise CheckFailed(f"{len(errors)} of {len(calls)} processes failed: {errors[0]}")
    return [result.returned for result in results]


async def _start_replica(open_service: OpenService, key: SessionIds, barrier: Barrier) -> None:
    # Some services set up their tables when they are made, others at the first call.
    await barrier()
    async with opened_service(open_service) as service:
        await barrier()
        session = await service.create_session(**key)
        await service.append_event(session, event(session.id))


@startup.advisable("processes_start_together", "replicas crash when they are first deployed together")
async def processes_start_together(probe: Probe) -> None:
    names = [f"replica{index}" for index in range(_REPLICAS)]
    keys = {
        n: SessionIds(app_name=probe.app, user_id=n if probe.can_invent_users else probe.user, session_id=n)
        for n in names
    }
    await _run_together(*(functools.partial(_start_replica, probe.open_service, key) for key in keys.values()))
    for name, key in keys.items():
        session = await probe.find(key)
        expect(f"the events of {name}", session and event_texts(session), [name])


@startup.advisable(
    "cancelled_first_call", "a first request that times out leaves the database unusable", own_process=True
)
async def cancelled_first_call(probe: Probe) -> None:
    await probe.service()
    # Cancel later each time, so that some cancellation lands inside the set-up, however long that takes.
    for step in range(40):
        if not await cancel_after(0.001 * 1.3**step, probe.create()):
            break
    expect("events", event_texts(await probe.stored(event("works"))), ["works"])


async def _write_counts(open_service: OpenService, key: SessionIds, barrier: Barrier) -> None:
    async with opened_service(open_service) as service:
        session = await service.get_session(**key)
        assert session is not None, "a second process does not find the session"
        await barrier()
        for count in range(1, _SNAPSHOT_EVENTS + 1):
            await service.append_event(session, event(delta=_counts(count)))


@dataclasses.dataclass(frozen=True)
class _Snapshot:
    event_count: int
    state: dict[str, Any]


async def _read_counts(open_service: OpenService, key: SessionIds, barrier: Barrier) -> list[_Snapshot]:
    seen: list[_Snapshot] = []
    async with opened_service(open_service) as service:
        await service.get_session(**key)
        await barrier()
        progressed = time.monotonic()
        # A writer that failed reports that itself; the reader only has to stop waiting for it.
        while time.monotonic() - progressed < 15 and not (seen and seen[-1].event_count >= _SNAPSHOT_EVENTS):
            session = await service.get_session(**key)
            assert session is not None, "a second process does not find the session"
            if (snapshot := _Snapshot(len(session.events), session.state)) not in seen[-1:]:
                seen.append(snapshot)
                progressed = time.monotonic()
    return seen


def _counts(count: int) -> dict[str, int]:
    return dict.fromkeys(("count", "user:count", "app:count"), count)


@hosting.advisable("snapshot_beside_a_writer", "a run starts from state that does not match its history")
async def snapshot_beside_a_writer(probe: Probe) -> None:
    key = key_of(await probe.reload(await probe.create(state=_counts(0))))
    sides = _write_counts, _read_counts
    _, seen = await _run_together(*(functools.partial(side, probe.open_service, key) for side in sides))
    for snapshot in seen:
        expect(f"in a read with {snapshot.event_count} events, state", snapshot.state, _counts(snapshot.event_count))
    expect("the number of events that the reader saw in the end", seen[-1].event_count, _SNAPSHOT_EVENTS)


@hosting.advisable("two_event_loops", "scripts fail with 'attached to a different loop'", own_process=True)
async def two_event_loops(probe: Probe) -> None:
    def from_a_script() -> None:
        service = asyncio.run(new_service(probe.open_service))
        session = asyncio.run(service.create_session(app_name=probe.app, user_id=probe.user, session_id="loops"))

        async def turn(*names: str) -> None:
            # Two at once, because an asyncio lock binds to a loop only when it is contended.
            await asyncio.gather(*(service.append_event(session, event(name)) for name in names))
            await service.flush()

        asyncio.run(turn("a", "b"))
        asyncio.run(turn("c", "d"))

    await asyncio.to_thread(from_a_script)
    loaded = await probe.find({"app_name": probe.app, "user_id": probe.user, "session_id": "loops"})
    expect("the sorted events", loaded and sorted(event_texts(loaded), key=str), list("abcd"))


class _CountingAgent(BaseAgent):
    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        yield event(f"saw {len(ctx.session.events)}", author=self.name, invocation_id=ctx.invocation_id)


@hosting.advisable("two_sync_runner_turns", "the second turn of a synchronous Runner.run fails", own_process=True)
async def two_sync_runner_turns(probe: Probe) -> None:
    session = await probe.reload(await probe.create())

    def from_a_script() -> None:
        service = asyncio.run(new_service(probe.open_service))
        runner = Runner(app_name=probe.app, agent=_CountingAgent(name="counter"), session_service=service)
        for text in "one", "two":
            list(runner.run(user_id=probe.user, session_id=session.id, new_message=message(text, "user")))
        asyncio.run(service.flush())

    await asyncio.to_thread(from_a_script)
    expect("events", event_texts(await probe.reload(session)), ["one", "saw 1", "two", "saw 3"])
