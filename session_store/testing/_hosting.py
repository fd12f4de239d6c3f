"""Checks of the ways a service is hosted: several processes, and several event loops."""

import asyncio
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

from session_store.testing._checks import (
    USER,
    CheckFailed,
    Group,
    Probe,
    SessionKey,
    event,
    expect,
    key_of,
    message,
    texts,
)
from session_store.testing._processes import run_in_new_processes
from session_store.testing._services import OpenService, new_service, opened
from session_store.testing._writes import cancel_after

startup = Group("startup")
hosting = Group("hosting")

_REPLICAS = 4
_SNAPSHOT_EVENTS = 60
_MEETING_SECONDS = 90

Meet = Callable[[], Awaitable[None]]


async def _party(call: Callable[[Meet], Awaitable[Any]], folder: Path, index: int, parties: int) -> Any:
    rounds = itertools.count()

    async def meet() -> None:
        this_round = next(rounds)
        (folder / f"{index}.{this_round}").touch()
        deadline = time.monotonic() + _MEETING_SECONDS
        for other in range(parties):
            while not any((folder / f"{other}.{mark}").exists() for mark in (this_round, "ended")):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process never got ready")
                await asyncio.sleep(0.002)

    try:
        return await call(meet)
    finally:
        # The others must not wait for one that failed early.
        (folder / f"{index}.ended").touch()


async def _together(*calls: Callable[[Meet], Awaitable[Any]]) -> list[Any]:
    """Runs each call in a process of its own. Its argument waits until all of them are that far."""
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        parties = [functools.partial(_party, c, Path(folder), i, len(calls)) for i, c in enumerate(calls)]
        outcomes = await asyncio.to_thread(run_in_new_processes, *parties)
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise CheckFailed(f"{len(errors)} of {len(calls)} processes failed: {errors[0]}")
    return [outcome.returned for outcome in outcomes]


async def _start_replica(open_service: OpenService, app: str, name: str, meet: Meet) -> None:
    # Some services set up their tables when they are made, others at the first call.
    await meet()
    async with opened(open_service) as service:
        await meet()
        session = await service.create_session(app_name=app, user_id=name, session_id=name)
        await service.append_event(session, event(name))


@startup.advisable("replicas crash when they are first deployed together")
async def processes_start_together(probe: Probe) -> None:
    names = [f"replica{index}" for index in range(_REPLICAS)]
    await _together(*(functools.partial(_start_replica, probe.open_service, probe.app, n) for n in names))
    for name in names:
        session = await probe.find({"app_name": probe.app, "user_id": name, "session_id": name})
        expect(f"the events of {name}", session and texts(session), [name])


@startup.advisable("a first request that times out leaves the database unusable", own_process=True)
async def cancelled_first_call(probe: Probe) -> None:
    await probe.service()
    # Ever later, so that some cancellation lands inside the set-up, however long that takes.
    for step in range(40):
        if not await cancel_after(0.001 * 1.3**step, probe.create()):
            break
    expect("events", texts(await probe.stored(event("works"))), ["works"])


async def _write_counts(open_service: OpenService, key: SessionKey, meet: Meet) -> None:
    async with opened(open_service) as service:
        session = await service.get_session(**key)
        assert session is not None, "a second process does not find the session"
        await meet()
        for count in range(1, _SNAPSHOT_EVENTS + 1):
            await service.append_event(session, event(delta=_counts(count)))


async def _read_counts(open_service: OpenService, key: SessionKey, meet: Meet) -> list[tuple[int, Any]]:
    seen: list[tuple[int, Any]] = []
    async with opened(open_service) as service:
        await service.get_session(**key)
        await meet()
        progressed = time.monotonic()
        # A writer that failed reports that itself; the reader only has to stop waiting for it.
        while time.monotonic() - progressed < 15 and not (seen and seen[-1][0] >= _SNAPSHOT_EVENTS):
            session = await service.get_session(**key)
            assert session is not None, "a second process does not find the session"
            if (reading := (len(session.events), session.state)) not in seen[-1:]:
                seen.append(reading)
                progressed = time.monotonic()
    return seen


def _counts(count: int) -> dict[str, int]:
    return dict.fromkeys(("count", "user:count", "app:count"), count)


@hosting.advisable("a run starts from state that does not match its history")
async def snapshot_beside_a_writer(probe: Probe) -> None:
    key = key_of(await probe.reload(await probe.create(state=_counts(0))))
    sides = _write_counts, _read_counts
    _, seen = await _together(*(functools.partial(side, probe.open_service, key) for side in sides))
    for count, state in seen:
        expect(f"in a read with {count} events, state", state, _counts(count))
    expect("the number of events that the reader saw in the end", seen[-1][0], _SNAPSHOT_EVENTS)


@hosting.advisable("scripts fail with 'attached to a different loop'", own_process=True)
async def two_event_loops(probe: Probe) -> None:
    def from_a_script() -> None:
        service = asyncio.run(new_service(probe.open_service))
        session = asyncio.run(service.create_session(app_name=probe.app, user_id=USER, session_id="loops"))

        async def turn(*names: str) -> None:
            # Two at once, because an asyncio lock binds to a loop only when it is contended.
            await asyncio.gather(*(service.append_event(session, event(name)) for name in names))
            await service.flush()

        asyncio.run(turn("a", "b"))
        asyncio.run(turn("c", "d"))

    await asyncio.to_thread(from_a_script)
    loaded = await probe.find({"app_name": probe.app, "user_id": USER, "session_id": "loops"})
    expect("the sorted events", loaded and sorted(texts(loaded), key=str), list("abcd"))


class _Counter(BaseAgent):
    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        yield event(f"saw {len(ctx.session.events)}", author=self.name, invocation_id=ctx.invocation_id)


@hosting.advisable("the second turn of a synchronous Runner.run fails", own_process=True)
async def two_sync_runner_turns(probe: Probe) -> None:
    session = await probe.reload(await probe.create())

    def from_a_script() -> None:
        service = asyncio.run(new_service(probe.open_service))
        runner = Runner(app_name=probe.app, agent=_Counter(name="counter"), session_service=service)
        for text in "one", "two":
            list(runner.run(user_id=USER, session_id=session.id, new_message=message(text, "user")))
        asyncio.run(service.flush())

    await asyncio.to_thread(from_a_script)
    expect("events", texts(await probe.reload(session)), ["one", "saw 1", "two", "saw 3"])
