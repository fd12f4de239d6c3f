"""Checks of what `BaseSessionService` promises."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import google.adk.sessions
from google.adk.sessions import BaseSessionService, Session

from session_store.adk import AlreadyExistsError, SessionNotFoundError, StaleSessionError
from session_store.testing.support.check import CheckGroup
from session_store.testing.support.events import BASE_TIMESTAMP, event, event_texts, numbered_event
from session_store.testing.support.expectations import (
    CheckFailed,
    CheckSkipped,
    adk_attribute_or_skip,
    expect,
    expect_error,
)
from session_store.testing.support.probe import Probe, key_of
from session_store.testing.support.services import KitUsageError, describe_error

# ADK releases without a StaleSessionError class also raise a plain ValueError for a missing session.
MISSING_ERROR: type[Exception] = ValueError if StaleSessionError is ValueError else SessionNotFoundError

contract = CheckGroup("contract")


async def _listed(probe: Probe, **arguments: str | None) -> list[Session]:
    service = await probe.service()
    return (await service.list_sessions(app_name=probe.app, **arguments)).sessions


async def _listings(probe: Probe, *users: str) -> list[list[Session]]:
    """User by user, and for the whole app if the service can list that. Only `list_sessions` blames one that cannot."""
    listings = [[session for user in users for session in await _listed(probe, user_id=user)]]
    with contextlib.suppress(Exception):
        listings += filter(None, [await _listed(probe, user_id=None)])
    return listings


@contextlib.contextmanager
def _step(what: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except (CheckFailed, KitUsageError):
        raise
    except Exception as error:
        raise CheckFailed(f"{what} raised {describe_error(error)}{hint}") from error


@contract.required("first_steps", "an ordinary conversation fails at that step")
async def first_steps(probe: Probe) -> None:
    """Creates, appends and loads, which nearly every other check needs too. It leaves comparing fields to those."""
    await probe.service()
    hint = (
        f". If the service takes only users or apps that exist, it lacks the user {probe.user!r} or the new app "
        f"{probe.app!r}: see --create-user and --user (with_users)"
    )
    with _step("create_session", hint):
        session = await probe.create()
    with _step("an append to the session that create_session returned"):
        await probe.append(session, event())
    with _step("a second append to the same session object"):
        await probe.append(session, event())
    with _step("get_session"):
        session = await probe.reload(session)
    expect("after two appends, the number of events", len(session.events), 2)
    with _step("an append to the session that get_session returned"):
        await probe.append(session, event())


@contract.required("create_and_get", "a conversation cannot be started or found again")
async def create_and_get(probe: Probe) -> None:
    state = {"cart": {"items": [1, "two", None]}, "open": True}
    created = await probe.create(session_id="chosen", state=dict(state))
    for what, session in ("the new session", created), ("the loaded session", await probe.reload(created)):
        expect(what, key_of(session), {"app_name": probe.app, "user_id": probe.user, "session_id": "chosen"})
        expect("state", session.state, state)
        expect("events", session.events, [])


@contract.required("generated_ids", "two conversations share one history")
async def generated_ids(probe: Probe) -> None:
    sessions = [await probe.create() for _ in range(3)]
    expect("the number of distinct ids", len({session.id for session in sessions} - {""}), 3)
    for session in sessions:
        expect("state", (await probe.reload(session)).state, {})


@contract.required("create_twice", "a conversation is overwritten, or the server answers 500 instead of 409")
async def create_twice(probe: Probe) -> None:
    session = await probe.create(session_id="taken", state={"owner": "first"})
    await probe.append(session, event("kept"))
    with expect_error("creating a session under a used id", AlreadyExistsError):
        await probe.create(session_id="taken", state={"owner": "second", "user:a": 1, "app:b": 1})
    loaded = await probe.reload(session)
    expect("state", loaded.state, {"owner": "first"})
    expect("events", event_texts(loaded), ["kept"])


@contract.required("get_missing", "the server answers 500 instead of 404, or shows someone else's conversation")
async def get_missing(probe: Probe) -> None:
    key = key_of(await probe.create())
    expect("an unknown session", await probe.find({**key, "session_id": "unknown"}), None)
    expect("another user's session", await probe.find({**key, "user_id": probe.stranger}), None)
    expect("another app's session", await probe.find({**key, "app_name": probe.other_app}), None)


@contract.required("same_id_elsewhere", "users or apps see each other's conversations")
async def same_id_elsewhere(probe: Probe) -> None:
    owners = [(probe.app, probe.user), (probe.app, probe.second_user), (probe.other_app, probe.user)]
    sessions = [await probe.create(app_name=app, user_id=user, session_id="same") for app, user in owners]
    for index, session in enumerate(sessions):
        await probe.append(session, numbered_event(index, id="same-event", delta={"index": index}))
    await (await probe.service()).delete_session(**key_of(sessions[0]))
    for index in 1, 2:
        loaded = await probe.reload(sessions[index])
        expect("events", event_texts(loaded), [str(index)])
        expect("state", loaded.state, {"index": index})


@contract.required("append_updates_the_handle", "later agents in the same turn miss what earlier ones did")
async def append_updates_the_handle(probe: Probe) -> None:
    session = await probe.create(state={"kept": 1, "changed": 1})
    sent = event("first", delta={"changed": 2, "user:a": 3, "app:b": 4})
    returned = await (await probe.service()).append_event(session, sent)
    expect("the returned event", returned, sent)
    expect("the handle's events", session.events, [sent])
    state = {"kept": 1, "changed": 2, "user:a": 3, "app:b": 4}
    expect("the handle's state", session.state, state)
    expect("the stored state", (await probe.reload(session)).state, state)


@contract.required(
    "unstored_events_in_the_handle", "an LLM node's input is stored as history, or the run fails as stale"
)
async def unstored_events_in_the_handle(probe: Probe) -> None:
    session = await probe.create()
    await probe.append(session, numbered_event(0))
    # ADK adds the input of an LLM node to the handle like this, without storing it.
    session.events.append(numbered_event(1))
    await probe.append(session, numbered_event(2))
    expect("events", event_texts(await probe.reload(session)), ["0", "2"])


@contract.required("partial_events", "every streamed fragment stays in the history")
async def partial_events(probe: Probe) -> None:
    session = await probe.create()
    fragment = event("fragment", partial=True, delta={"a": 1, "user:b": 1, "temp:c": 1})
    expect("the returned event", await (await probe.service()).append_event(session, fragment), fragment)
    await probe.append(session, event("whole"))
    for what, found in ("the handle", session), ("the stored session", await probe.reload(session)):
        expect(what, {"events": event_texts(found), "state": found.state}, {"events": ["whole"], "state": {}})


@contract.required("deltas_replace_values", "a state value keeps parts of the value that it replaced")
async def deltas_replace_values(probe: Probe) -> None:
    keys = "cart", "user:cart", "app:cart"
    session = await probe.create(state={key: {"old": 1, "both": [1, 2]} for key in keys})
    await probe.append(session, event(delta={key: {"both": [3]} for key in keys}))
    expect("state", (await probe.reload(session)).state, {key: {"both": [3]} for key in keys})


@contract.required("state_scopes", "user: and app: state is lost, or reaches the wrong users")
async def state_scopes(probe: Probe) -> None:
    earlier = await probe.create()
    session = await probe.create(state={"own": 1, "user:created": 1, "app:created": 1})
    await probe.append(session, event(delta={"own": 2, "user:appended": 2, "app:appended": 2}))
    of_app = {"app:created": 1, "app:appended": 2}
    of_user = {"user:created": 1, "user:appended": 2, **of_app}
    expect("its own state", (await probe.reload(session)).state, {"own": 2, **of_user})
    expect("an earlier session's state", (await probe.reload(earlier)).state, of_user)
    expect("a later session's state", (await probe.create()).state, of_user)
    expect("another user's state", (await probe.create(user_id=probe.second_user)).state, of_app)
    expect("another app's state", (await probe.create(app_name=probe.other_app)).state, {})


@contract.required("temp_state", "temp: values, such as credentials, are stored, or are missing within the turn")
async def temp_state(probe: Probe) -> None:
    session = await probe.create(state={"temp:initial": 1})
    await probe.append(session, event(delta={"temp:token": "private", "kept": 1}), event())
    expect("temp:token in the handle", session.state.get("temp:token"), "private")
    loaded = await probe.reload(session)
    expect("the stored state", loaded.state, {"kept": 1})
    expect("the stored delta", loaded.events[0].actions.state_delta, {"kept": 1})
    expect("the handle's delta", session.events[0].actions.state_delta, {"kept": 1})


@contract.required("long_history", "resume misses the start of a long run, and finished nodes run again")
async def long_history(probe: Probe) -> None:
    count = 120
    loaded = await probe.stored(*map(numbered_event, range(count)))
    expect("the number of events", len(loaded.events), count)
    expect("events", event_texts(loaded), [str(index) for index in range(count)])


@contract.required("get_session_config", "the model gets the wrong part of the history")
async def get_session_config(probe: Probe) -> None:
    session = await probe.stored(*(numbered_event(index, delta={f"key{index}": index}) for index in range(4)))
    cases: list[tuple[dict[str, float], str]] = [
        ({"num_recent_events": 2}, "23"),
        ({"num_recent_events": 9}, "0123"),
        ({"num_recent_events": 0}, ""),
        ({"after_timestamp": BASE_TIMESTAMP + 0.25}, "123"),
        ({"after_timestamp": BASE_TIMESTAMP + 0.375}, "23"),
        ({"after_timestamp": BASE_TIMESTAMP + 9}, ""),
        ({"after_timestamp": 0}, "0123"),
        ({"after_timestamp": BASE_TIMESTAMP + 0.25, "num_recent_events": 2}, "23"),
        ({"after_timestamp": BASE_TIMESTAMP + 0.75, "num_recent_events": 2}, "3"),
    ]
    for config, wanted in cases:
        loaded = await probe.reload(session, **config)
        expect(f"with {config}, events", event_texts(loaded), list(wanted))
        expect(f"with {config}, state", loaded.state, {f"key{index}": index for index in range(4)})


@contract.required(
    "append_after_a_partial_load", "a turn that loaded only recent events fails, or overwrites earlier ones"
)
async def append_after_a_partial_load(probe: Probe) -> None:
    session = await probe.stored(numbered_event(0), numbered_event(1))
    await probe.append(await probe.reload(session, num_recent_events=0), numbered_event(2))
    await probe.append(await probe.reload(session, num_recent_events=1), numbered_event(3))
    expect("events", event_texts(await probe.reload(session)), list("0123"))


@contract.required("list_sessions", "a list of conversations misses some, or shows another user's")
async def list_sessions(probe: Probe) -> None:
    expect("an unknown app's sessions", await _listed(probe, user_id=probe.user), [])
    for user, name in (probe.user, "a"), (probe.user, "b"), (probe.second_user, "c"):
        await probe.append(await probe.create(user_id=user, session_id=name), event())
    await probe.create(app_name=probe.other_app, session_id="d")
    everyone = [(probe.user, "a"), (probe.user, "b"), (probe.second_user, "c")]
    for user_id, wanted in (probe.user, everyone[:2]), (None, everyone), (probe.stranger, []):
        listed = sorted(await _listed(probe, user_id=user_id), key=lambda session: session.id)
        expect(f"the sessions of user {user_id}", [(s.user_id, s.id) for s in listed], wanted)
        expect("the listed events", [e for session in listed for e in session.events], [])


@contract.advisable("list_order", "a client that opens the last listed conversation gets the wrong one")
async def list_order(probe: Probe) -> None:
    sessions = {name: await probe.create(session_id=name) for name in "abc"}
    for offset, name in enumerate("cab", start=1):
        await probe.append(sessions[name], event(timestamp=time.time() + offset))
    for listed in await _listings(probe, probe.user):
        expect("the order, oldest first", [s.id for s in listed], list("cab"))


@contract.advisable(
    "list_includes_state", "a list of conversations has no titles or other state, unlike with ADK's services"
)
async def list_includes_state(probe: Probe) -> None:
    states = {user: {"title": user, "user:name": user, "app:plan": "free"} for user in (probe.user, probe.second_user)}
    for user, state in states.items():
        await probe.create(user_id=user, state=dict(state))
    for listed in await _listings(probe, *states):
        expect("the listed state", {s.user_id: s.state for s in listed}, states)


@contract.required("delete_session", "a deleted conversation comes back, or takes shared state with it")
async def delete_session(probe: Probe) -> None:
    service = await probe.service()
    other = await probe.create()
    session = await probe.create(session_id="reused", state={"own": 1})
    await probe.append(session, event(delta={"user:a": 1, "app:b": 2}))
    shared = (await probe.reload(other)).state  # Whether a service shares any is for `state_scopes` to say.
    for _ in range(2):
        await service.delete_session(**key_of(session))
    expect("the deleted session", await probe.find(key_of(session)), None)
    expect("the listed sessions", [s.id for s in await _listed(probe, user_id=probe.user)], [other.id])
    again = await probe.reload(await probe.create(session_id="reused"))
    expect("the events under the reused id", again.events, [])
    expect("the state under the reused id", again.state, shared)


@contract.advisable(
    "append_to_a_deleted_session", "a run carries on in a deleted conversation, and its events vanish or bring it back"
)
async def append_to_a_deleted_session(probe: Probe) -> None:
    service = await probe.service()
    session = await probe.create()
    await service.delete_session(**key_of(session))
    with expect_error("appending to a deleted session", MISSING_ERROR):
        await probe.append(session, event(delta={"user:a": 1, "app:b": 1}))
    expect("the deleted session", await probe.find(key_of(session)), None)
    expect("shared state", (await probe.create()).state, {})


@contract.advisable("last_update_time", "conversations show the wrong time of last activity")
async def last_update_time(probe: Probe) -> None:
    session = await probe.create()
    if abs(session.last_update_time - time.time()) > 600:
        raise CheckFailed(f"a new session's last_update_time is {session.last_update_time}, far from now")
    moment = int(time.time()) + 60.015625
    await probe.append(session, event(timestamp=moment))
    expect("the handle's last_update_time", session.last_update_time, moment)
    expect("the stored last_update_time", (await probe.reload(session)).last_update_time, moment)
    expect(
        "the listed last_update_time", [s.last_update_time for s in await _listed(probe, user_id=probe.user)], [moment]
    )


@contract.required("loaded_objects_are_copies", "a node that edits its input rewrites the stored history")
async def loaded_objects_are_copies(probe: Probe) -> None:
    service = await probe.service()
    session = await probe.create()
    await probe.append(session, event(output={"items": [1]}, delta={"own": [1], "user:shared": [1]}))
    for _ in range(2):
        loaded = await service.get_session(**key_of(session))
        if loaded is None:
            raise CheckFailed("the session is not found")
        expect("outputs", [e.output for e in loaded.events], [{"items": [1]}])
        expect("state", loaded.state, {"own": [1], "user:shared": [1]})
        for items in (*loaded.state.values(), (loaded.events.pop().output or {})["items"]):
            items.append("edited")


@contract.advisable(
    "appended_objects_are_copied", "a node that edits its input rewrites the output of the node before it"
)
async def appended_objects_are_copied(probe: Probe) -> None:
    service = await probe.service()
    initial, later = [1], [2]
    session = await probe.create(state={"initial": initial})
    sent = event(output=later, delta={"own": later, "user:shared": later})
    await probe.append(session, sent)
    for items in (initial, later, sent.output or [], *session.state.values()):
        items.append(0)
    for loaded in await service.get_session(**key_of(session)), await probe.reload(session):
        expect("outputs", loaded and [e.output for e in loaded.events], [[2]])
        expect("state", loaded and loaded.state, {"initial": [1], "own": [2], "user:shared": [2]})


@contract.required("flush", "closing one Runner breaks the others that share the service")
async def flush(probe: Probe) -> None:
    service = await probe.service()
    await service.flush()
    session = await probe.create()
    await probe.append(session, numbered_event(0))
    await service.flush()
    await probe.append(session, numbered_event(1))
    if hasattr(service, "flush_session"):
        await service.flush_session(**key_of(session))
    await probe.append(session, numbered_event(2))
    expect("events", event_texts(await probe.reload(session)), list("012"))


@contract.advisable("get_user_state", "user state cannot be read before a conversation starts")
async def get_user_state(probe: Probe) -> None:
    if not hasattr(service := await probe.service(), "get_user_state"):
        adk_attribute_or_skip(BaseSessionService, "get_user_state")
    expect("an unknown user's state", await service.get_user_state(app_name=probe.app, user_id=probe.user), {})
    session = await probe.create(state={"user:a": [1], "app:b": 2, "own": 3})
    await probe.append(session, event(delta={"user:c": 4}))
    for _ in range(2):
        state = await service.get_user_state(app_name=probe.app, user_id=probe.user)
        expect("the user's state", state, {"a": [1], "c": 4})
        state["a"].append("edited")
    for app, user in (probe.app, probe.second_user), (probe.other_app, probe.user):
        expect("someone else's state", await service.get_user_state(app_name=app, user_id=user), {})


@contract.required("append_events", "buffered events are lost or shuffled, or their temp: values stored or missing")
async def append_events(probe: Probe) -> None:
    if not hasattr(service := await probe.service(), "append_events"):
        adk_attribute_or_skip(BaseSessionService, "append_events")
    session = await probe.create()
    expect("the result of an empty batch", await service.append_events(session, []), [])
    batch = [
        numbered_event(0, delta={"step": 0, "user:a": 0, "temp:t": 0}),
        numbered_event(1, partial=True, delta={"fragment": 1}),
        numbered_event(2, delta={"step": 2, "user:a": 2, "app:b": 2}),
    ]
    returned = await service.append_events(session, batch)
    expect("the returned ids", [e.id for e in returned], [e.id for e in batch])
    await probe.append(session, numbered_event(3))
    state = {"step": 2, "user:a": 2, "app:b": 2}
    loaded = await probe.reload(session)
    expect("the stored events", event_texts(loaded), list("023"))
    expect("the stored state", loaded.state, state)
    expect("the stored delta", loaded.events[0].actions.state_delta, {"step": 0, "user:a": 0})
    expect("the handle's events", event_texts(session), list("023"))
    expect("the handle's state", session.state, {**state, "temp:t": 0})


@contract.required("append_events_is_atomic", "half a batch is stored, and a retry stores that half again")
async def append_events_is_atomic(probe: Probe) -> None:
    service = await probe.service()
    if getattr(type(service), "append_events", None) is getattr(BaseSessionService, "append_events", None):
        raise CheckSkipped("the service has no append_events of its own")
    # A service may accept either batch. One that refuses it must keep none of it.
    for flaw, is_stale in ("a used id", False), ("a stale handle", True):
        session = await probe.create(user_id=probe.second_user if is_stale else probe.user)
        writer = await probe.reload(session) if is_stale else session
        await probe.append(writer, numbered_event(0, id="used"))
        last = numbered_event(2, id="new" if is_stale else "used")
        before = event_texts(session)
        try:
            await service.append_events(session, [numbered_event(1, delta={"own": 1, "user:a": 1}), last])
        except Exception:
            loaded = await probe.reload(session)
            expect(f"after a batch refused for {flaw}, events", event_texts(loaded), ["0"])
            expect(f"after a batch refused for {flaw}, state", loaded.state, {})
            expect("the handle's events and state", [event_texts(session), session.state], [before, {}])
        else:
            expect(f"after a batch with {flaw}, events", event_texts(await probe.reload(session)), list("012"))


@contract.required("under_buffered_service", "events are lost or refused as stale under BufferedSessionService")
async def under_buffered_service(probe: Probe) -> None:
    buffered = adk_attribute_or_skip(google.adk.sessions, "BufferedSessionService")(await probe.service())
    session = await probe.create()
    for start in 0, 4, 8:
        for index in range(start, start + 4):
            await buffered.append_event(session, numbered_event(index, delta={"last": index, "user:last": index}))
            if index % 2:
                await asyncio.sleep(0)
        await buffered.flush()
        if start == 4:
            session = await buffered.get_session(**key_of(session))
    loaded = await probe.reload(session)
    expect("events", event_texts(loaded), [str(index) for index in range(12)])
    expect("state", loaded.state, {"last": 11, "user:last": 11})
