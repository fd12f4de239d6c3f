"""Checks of appends that meet a bad clock, a second writer, a retry or a cancellation."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from typing import Any

from google.adk.sessions import Session

from session_store.adk import StaleSessionError
from session_store.testing._checks import (
    SOME_TIME,
    USER,
    CheckFailed,
    Group,
    Probe,
    event,
    expect,
    expect_error,
    key_of,
    texts,
    timed,
)
from session_store.testing._values import plain

writes = Group("writes")

_SHUFFLED = "a response comes before its call, and resume fails with 'Replay divergence'"
_INTERLEAVED = "two runs write into one conversation, each unaware of the other"


async def _keeps_order(probe: Probe, timestamps: list[float]) -> None:
    # The ids sort neither with nor against the order of appending.
    events = [timed(i, id=name, timestamp=timestamps[i]) for i, name in enumerate("cadb")]
    session = await probe.stored(*events)
    expect("the order of events", "".join(map(str, texts(session))), "0123")
    expect("the last two events", texts(await probe.reload(session, num_recent_events=2)), ["2", "3"])


@writes.advisable(_SHUFFLED)
async def equal_timestamps(probe: Probe) -> None:
    await _keeps_order(probe, [SOME_TIME] * 4)


@writes.advisable(_SHUFFLED)
async def clock_steps_back(probe: Probe) -> None:
    await _keeps_order(probe, [SOME_TIME, SOME_TIME + 0.01, SOME_TIME - 0.04, SOME_TIME - 0.03])


@writes.advisable("a client that polls with after_timestamp gets an event twice, or misses one")
async def exact_after_timestamp(probe: Probe) -> None:
    moment = SOME_TIME + 0.1234567
    session = await probe.stored(event("only", timestamp=moment))
    expect("timestamps", [e.timestamp for e in session.events], [moment])
    expect("from its timestamp, events", texts(await probe.reload(session, after_timestamp=moment)), ["only"])
    later = await probe.reload(session, after_timestamp=math.nextafter(moment, math.inf))
    expect("from just after its timestamp, events", texts(later), [])


async def _refuses(probe: Probe, stale: Session, timestamp: float) -> None:
    before = plain(await probe.reload(stale))
    late = event("late", timestamp=timestamp, delta={"late": 1, "user:late": 1, "app:late": 1})
    with expect_error("an append through an outdated handle", StaleSessionError):
        await probe.append(stale, late)
    expect("after the refusal, session", await probe.reload(stale), before)
    await probe.append(await probe.reload(stale), late)
    expect("after a reload, the last event", texts(await probe.reload(stale))[-1:], ["late"])


async def _outdated_handle(probe: Probe, timestamp: float | None) -> Session:
    first = await probe.stored(event("first", timestamp=timestamp) if timestamp else event("first"))
    second = await probe.reload(first)
    rival = await probe.service("rival")
    await rival.append_event(second, event("second", timestamp=timestamp or second.last_update_time + 1))
    await rival.flush()
    return first


@writes.advisable(_INTERLEAVED)
async def stale_handle(probe: Probe) -> None:
    stale = await _outdated_handle(probe, None)
    await _refuses(probe, stale, stale.last_update_time + 2)


@writes.advisable(_INTERLEAVED)
async def stale_handle_with_equal_timestamps(probe: Probe) -> None:
    await _refuses(probe, await _outdated_handle(probe, SOME_TIME), SOME_TIME)


@writes.advisable("a run from a deleted conversation writes into the new one with its id")
async def stale_handle_of_a_recreated_session(probe: Probe) -> None:
    stale = await probe.stored(timed(0))
    await (await probe.service()).delete_session(**key_of(stale))
    await probe.append(await probe.create(session_id=stale.id), timed(0))
    await _refuses(probe, stale, SOME_TIME + 1)


@writes.advisable(_INTERLEAVED)
async def racing_handles(probe: Probe) -> None:
    session = await probe.stored(event("first"))
    racers = [(await probe.service(f"racer {index}"), await probe.reload(session)) for index in range(3)]
    appends = [
        service.append_event(handle, event(str(index), delta={f"user:{index}": 1}))
        for index, (service, handle) in enumerate(racers)
    ]
    results = await asyncio.gather(*appends, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, StaleSessionError):
            raise result
    winners = [str(index) for index, result in enumerate(results) if not isinstance(result, BaseException)]
    expect("the number of accepted appends", len(winners), 1)
    loaded = await probe.reload(session)
    expect("events", texts(loaded), ["first", *winners])
    expect("state", loaded.state, {f"user:{winners[0]}": 1})


@writes.advisable("a retry after a lost acknowledgement fails the turn, or doubles the event")
async def repeated_append(probe: Probe) -> None:
    session = await probe.create()
    unaware = await probe.reload(session)
    sent = timed(0, delta={"count": 1, "user:count": 1})
    await probe.append(session, sent.model_copy(deep=True))
    handles = {"the same": session, "a reloaded": await probe.reload(session), "an earlier": unaware}
    for which, handle in handles.items():
        await probe.append(handle, sent.model_copy(deep=True))
        expect(f"after a repeat through {which} handle, its events", texts(handle), ["0"])
        expect("the stored events", texts(await probe.reload(session)), ["0"])
    await probe.append(unaware, timed(1, delta={"count": 2, "user:count": 2}))
    await probe.append(unaware, sent.model_copy(deep=True))
    for found in unaware, await probe.reload(session):
        expect("after a late repeat, events", texts(found), ["0", "1"])
        expect("after a late repeat, state", found.state, {"count": 2, "user:count": 2})


@writes.advisable("an event is dropped as a retry, or the turn fails with a driver's error")
async def different_event_under_a_used_id(probe: Probe) -> None:
    changes: list[dict[str, Any]] = [{"output": 2}, {"output": True}, {"custom_metadata": {"a": 1}}]
    for index, change in enumerate(changes):
        first = timed(index, id="used", output=1)
        session = await probe.stored(first)
        kept = [first]
        with contextlib.suppress(ValueError):
            await probe.append(session, second := first.model_copy(update=change, deep=True))
            kept.append(second)
        loaded = await probe.reload(session)
        expect(f"after a second event with {change}, the number of events", len(loaded.events), len(kept))
        expect("events", loaded.events, kept)


@writes.advisable("the run carries on with state that was never stored")
async def failed_append_leaves_the_handle(probe: Probe) -> None:
    session = await probe.stored(timed(0))
    await (await probe.service()).delete_session(**key_of(session))
    before = plain(session)
    with expect_error("appending to a deleted session", Exception):
        await probe.append(session, timed(1, delta={"temp:k": 1, "own": 1}))
    expect("the handle", session, before)


@writes.advisable("parallel branches fail as stale, or lose events")
async def gathered_appends(probe: Probe) -> None:
    session = await probe.create()
    events = [event(str(index), delta={f"key{index}": index}) for index in range(20)]
    await _all_of([probe.append(session, each) for each in events])
    loaded = await probe.reload(session)
    expect("the sorted events", sorted(texts(loaded), key=str), sorted(map(str, range(20))))
    expect("unlike the handle, the stored events", texts(loaded), texts(session))
    expect("state", loaded.state, {f"key{index}": index for index in range(20)})


@writes.advisable("the first users of a new app get errors, or overwrite each other's shared state")
async def concurrent_shared_state(probe: Probe) -> None:
    await probe.create(app_name=probe.other_app)
    services = [await probe.service(f"replica {index}") for index in range(4)]

    def shared(stage: str, *indexes: int) -> dict[str, Any]:
        return {f"{scope}:{stage}{index}": index for scope in ("app", "user") for index in indexes}

    async def start(index: int) -> None:
        service = services[index]
        session = await service.create_session(app_name=probe.app, user_id=USER, state=shared("new", index))
        await service.append_event(session, event(delta=shared("appended", index)))
        await service.flush()

    await _all_of([start(index) for index in range(4)])
    expect("state", (await probe.create()).state, shared("new", *range(4)) | shared("appended", *range(4)))


async def _all_of(calls: list[Coroutine[Any, Any, None]]) -> None:
    """Lets every call end before an error is raised, so that none outlives the check."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def cancel_after(seconds: float, call: Coroutine[Any, Any, Any]) -> bool:
    """Whether the call was still running when it was cancelled."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(seconds)
    was_running = task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return was_running


@writes.advisable("a client that disconnects leaves half an event, or a stuck session", own_process=True)
async def cancelled_append(probe: Probe) -> None:
    session = await probe.stored(event("0", delta={"last": 0, "user:last": 0}))
    for index, seconds in enumerate([0, *(0.0002 * 1.5**step for step in range(12))]):
        cancelled, following = 2 * index + 1, 2 * index + 2
        delta = {"last": cancelled, "user:last": cancelled}
        await cancel_after(seconds, probe.append(session, event(str(cancelled), delta=delta)))
        for attempt in range(2):
            session = await probe.reload(session)
            last = int(texts(session)[-1] or 0)
            expect("after a cancelled append, state", session.state, {"last": last, "user:last": last})
            delta = {"last": following, "user:last": following}
            try:
                await probe.append(session, event(str(following), delta=delta))
                break
            except StaleSessionError:
                # The server may still have been committing the cancelled append during the reload.
                if attempt:
                    raise
    stored = [int(text or 0) for text in texts(await probe.reload(session))]
    if stored != sorted(set(stored)) or not set(range(0, following + 1, 2)) <= set(stored):
        raise CheckFailed(f"the events are {stored}: every even one should be there, once and in order")
