"""Checks of appends that meet a bad clock, a second writer, a retry or a cancellation."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from typing import Any

from google.adk.sessions import Session

from session_store.adk import StaleSessionError
from session_store.testing.support.check import CheckGroup
from session_store.testing.support.comparing import as_plain
from session_store.testing.support.events import BASE_TIMESTAMP, event, event_texts, numbered_event
from session_store.testing.support.expectations import CheckFailed, CheckSkipped, expect, expect_error
from session_store.testing.support.probe import Probe, key_of

writes = CheckGroup("writes")

_SHUFFLED = "a response comes before its call, and resume fails with 'Replay divergence'"
_INTERLEAVED = "two runs write into one conversation, each unaware of the other"


async def _keeps_order(probe: Probe, timestamps: list[float]) -> None:
    # Sorting by id, in either direction, must not give the order of appending.
    events = [numbered_event(i, id=name, timestamp=timestamps[i]) for i, name in enumerate("cadb")]
    session = await probe.stored(*events)
    expect("the order of events", "".join(map(str, event_texts(session))), "0123")
    expect("the last two events", event_texts(await probe.reload(session, num_recent_events=2)), ["2", "3"])


@writes.advisable("equal_timestamps", _SHUFFLED)
async def equal_timestamps(probe: Probe) -> None:
    await _keeps_order(probe, [BASE_TIMESTAMP] * 4)


@writes.advisable("clock_steps_back", _SHUFFLED)
async def clock_steps_back(probe: Probe) -> None:
    await _keeps_order(probe, [BASE_TIMESTAMP, BASE_TIMESTAMP + 0.01, BASE_TIMESTAMP - 0.04, BASE_TIMESTAMP - 0.03])


@writes.advisable(
    "exact_after_timestamp", "a client that polls with after_timestamp gets an event twice, or misses one"
)
async def exact_after_timestamp(probe: Probe) -> None:
    moment = BASE_TIMESTAMP + 0.1234567
    session = await probe.stored(event("only", timestamp=moment))
    expect("timestamps", [e.timestamp for e in session.events], [moment])
    expect("from its timestamp, events", event_texts(await probe.reload(session, after_timestamp=moment)), ["only"])
    later = await probe.reload(session, after_timestamp=math.nextafter(moment, math.inf))
    expect("from just after its timestamp, events", event_texts(later), [])


async def _expect_stale_error(probe: Probe, stale: Session, timestamp: float) -> None:
    before = as_plain(await probe.reload(stale))
    late = event("late", timestamp=timestamp, delta={"late": 1, "user:late": 1, "app:late": 1})
    with expect_error("an append through a stale handle", StaleSessionError):
        await probe.append(stale, late)
    expect("after the refusal, session", await probe.reload(stale), before)
    await probe.append(await probe.reload(stale), late)
    expect("after a reload, the last event", event_texts(await probe.reload(stale))[-1:], ["late"])


async def _make_stale_handle(probe: Probe, timestamp: float | None) -> Session:
    first = await probe.stored(event("first", timestamp=timestamp) if timestamp else event("first"))
    second = await probe.reload(first)
    other_writer = await probe.service("rival")
    await other_writer.append_event(second, event("second", timestamp=timestamp or second.last_update_time + 1))
    await other_writer.flush()
    return first


@writes.advisable("stale_handle", _INTERLEAVED)
async def stale_handle(probe: Probe) -> None:
    stale = await _make_stale_handle(probe, None)
    await _expect_stale_error(probe, stale, stale.last_update_time + 2)


@writes.advisable("stale_handle_with_equal_timestamps", _INTERLEAVED)
async def stale_handle_with_equal_timestamps(probe: Probe) -> None:
    await _expect_stale_error(probe, await _make_stale_handle(probe, BASE_TIMESTAMP), BASE_TIMESTAMP)


@writes.advisable(
    "stale_handle_of_a_recreated_session",
    "a run from a deleted conversation writes into the new one with its id, or gets an error that ADK does not know",
)
async def stale_handle_of_a_recreated_session(probe: Probe) -> None:
    stale = await probe.stored(numbered_event(0))
    await (await probe.service()).delete_session(**key_of(stale))
    await probe.append(await probe.create(session_id=stale.id), numbered_event(0))
    await _expect_stale_error(probe, stale, BASE_TIMESTAMP + 1)


@writes.advisable("racing_handles", _INTERLEAVED)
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
    expect("events", event_texts(loaded), ["first", *winners])
    expect("state", loaded.state, {f"user:{winners[0]}": 1})


@writes.advisable("repeated_append", "a retry after a lost acknowledgement fails the turn, or doubles the event")
async def repeated_append(probe: Probe) -> None:
    session = await probe.create()
    unaware = await probe.reload(session)
    sent = numbered_event(0, delta={"count": 1, "user:count": 1})
    await probe.append(session, sent.model_copy(deep=True))
    handles = {"the same": session, "a reloaded": await probe.reload(session), "an earlier": unaware}
    for which, handle in handles.items():
        await probe.append(handle, sent.model_copy(deep=True))
        expect(f"after a repeat through {which} handle, its events", event_texts(handle), ["0"])
        expect("the stored events", event_texts(await probe.reload(session)), ["0"])
    await probe.append(unaware, numbered_event(1, delta={"count": 2, "user:count": 2}))
    await probe.append(unaware, sent.model_copy(deep=True))
    for found in unaware, await probe.reload(session):
        expect("after a late repeat, events", event_texts(found), ["0", "1"])
        expect("after a late repeat, state", found.state, {"count": 2, "user:count": 2})


@writes.advisable(
    "different_event_under_a_used_id", "an event is dropped as a retry, or the turn fails with a driver's error"
)
async def different_event_under_a_used_id(probe: Probe) -> None:
    changes: list[dict[str, Any]] = [{"output": 2}, {"output": True}, {"custom_metadata": {"a": 1}}]
    for index, change in enumerate(changes):
        first = numbered_event(index, id="used", output=1)
        session = await probe.stored(first)
        kept = [first]
        with contextlib.suppress(ValueError):
            await probe.append(session, second := first.model_copy(update=change, deep=True))
            kept.append(second)
        loaded = await probe.reload(session)
        expect(f"after a second event with {change}, the number of events", len(loaded.events), len(kept))
        expect("events", loaded.events, kept)


@writes.advisable("failed_append_leaves_the_handle", "the run carries on with state that was never stored")
async def failed_append_leaves_the_handle(probe: Probe) -> None:
    session = await probe.stored(numbered_event(0))
    await (await probe.service()).delete_session(**key_of(session))
    before = as_plain(session)
    try:
        await probe.append(session, numbered_event(1, delta={"temp:k": 1, "own": 1}))
    except Exception:
        expect("the handle", session, before)
    else:
        raise CheckSkipped("the service takes an append to a deleted session, so the kit cannot make one fail")


@writes.advisable("gathered_appends", "parallel branches fail as stale, or lose events")
async def gathered_appends(probe: Probe) -> None:
    session = await probe.create()
    events = [event(str(index), delta={f"key{index}": index}) for index in range(20)]
    await _gather_all([probe.append(session, each) for each in events])
    loaded = await probe.reload(session)
    expect("the sorted events", sorted(event_texts(loaded), key=str), sorted(map(str, range(20))))
    expect("unlike the handle, the stored events", event_texts(loaded), event_texts(session))
    expect("state", loaded.state, {f"key{index}": index for index in range(20)})


@writes.advisable(
    "concurrent_shared_state", "the first users of a new app get errors, or overwrite each other's shared state"
)
async def concurrent_shared_state(probe: Probe) -> None:
    first = await probe.create(app_name=probe.other_app, state={"user:first": 1})
    await probe.append(first, event(delta={"user:later": 1}))
    # What a service does not share even without a race is for `contract.state_scopes` to report.
    if not (without_a_race := (await probe.create(app_name=probe.other_app)).state):
        raise CheckSkipped("the service shares no user: state")
    services = [await probe.service(f"replica {index}") for index in range(4)]

    def shared(prefix: str, *indexes: int) -> dict[str, Any]:
        return {f"{scope}:{prefix}{index}": index for scope in ("app", "user") for index in indexes}

    async def start(index: int) -> None:
        service = services[index]
        session = await service.create_session(app_name=probe.app, user_id=probe.user, state=shared("new", index))
        await service.append_event(session, event(delta=shared("appended", index)))
        await service.flush()

    await _gather_all([start(index) for index in range(4)])
    initial = shared("new", *range(4)) if "user:first" in without_a_race else {}
    expect("state", (await probe.create()).state, initial | shared("appended", *range(4)))


async def _gather_all(calls: list[Coroutine[Any, Any, None]]) -> None:
    """Lets every call end before an error is raised, so that none outlives the check."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def cancel_after(seconds: float, call: Coroutine[Any, Any, Any]) -> bool:
    """Starts the call and cancels it after a delay. Returns whether it was still running then."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(seconds)
    was_running = task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return was_running


@writes.advisable(
    "cancelled_append", "a client that disconnects leaves half an event, or a stuck session", own_process=True
)
async def cancelled_append(probe: Probe) -> None:
    session = await probe.stored(event("0", delta={"last": 0, "user:last": 0}))
    for index, seconds in enumerate([0, *(0.0002 * 1.5**step for step in range(12))]):
        cancelled, following = 2 * index + 1, 2 * index + 2
        delta = {"last": cancelled, "user:last": cancelled}
        await cancel_after(seconds, probe.append(session, event(str(cancelled), delta=delta)))
        for attempt in range(2):
            session = await probe.reload(session)
            last = int(event_texts(session)[-1] or 0)
            expect("after a cancelled append, state", session.state, {"last": last, "user:last": last})
            delta = {"last": following, "user:last": following}
            try:
                await probe.append(session, event(str(following), delta=delta))
                break
            except StaleSessionError:
                # The server may still have been committing the cancelled append during the reload.
                if attempt:
                    raise
    stored = [int(text or 0) for text in event_texts(await probe.reload(session))]
    if stored != sorted(set(stored)) or not set(range(0, following + 1, 2)) <= set(stored):
        raise CheckFailed(f"the events are {stored}: every even one should be there, once and in order")
