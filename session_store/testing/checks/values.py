"""Checks with values that JSON, drivers and databases tend to alter or refuse."""

import base64
import datetime
import decimal
import math
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.events.event import NodeInfo
from google.adk.events.event_actions import EventCompaction
from google.adk.sessions import Session
from google.genai import types
from pydantic import BaseModel

from session_store.testing.support.check import CheckGroup
from session_store.testing.support.comparing import as_plain, short_repr
from session_store.testing.support.events import BASE_TIMESTAMP, event_texts, message, numbered_event
from session_store.testing.support.expectations import CheckFailed, expect
from session_store.testing.support.probe import Probe, key_of
from session_store.testing.support.services import describe_error
from session_store.testing.support.users import UserNotCreated

values = CheckGroup("values")

_SCOPES = "", "user:", "app:"
_NOT_UTF8 = b"\xff\xfe\x00\x80 binary"


class Purchase(BaseModel):
    discount: int | None = 10


class Scan(BaseModel):
    image: bytes


def _in_every_scope(key: str, value: Any) -> dict[str, Any]:
    return {scope + key: value for scope in _SCOPES}


def _event_holding(value: Any) -> Event:
    """An event with the value in every field that takes free-form data."""
    call = types.FunctionCall(id="call", name="tool", args={"value": value})
    response = types.FunctionResponse(id="call", name="tool", response={"value": value})
    parts = [types.Part(function_call=call), types.Part(function_response=response)]
    return numbered_event(
        0,
        content=types.Content(role="model", parts=parts),
        output=value,
        custom_metadata={"value": value},
        actions=EventActions(state_delta=_in_every_scope("value", value), agent_state={"value": value}),
    )


async def _keeps_value(probe: Probe, value: Any) -> Session:
    loaded = await probe.expect_round_trip(_event_holding(value))
    expect("state", loaded.state, _in_every_scope("value", value))
    return loaded


async def _keeps_text(probe: Probe, text: str) -> None:
    """Expects the text to come back unchanged from every field and key that can hold it."""
    names = "author", "invocation_id", "branch", "isolation_scope", "error_code", "error_message", "output"
    state = _in_every_scope(text, text)
    everywhere = numbered_event(
        1,
        content=message(text),
        node_info=NodeInfo(path=text, output_for=[text]),
        long_running_tool_ids={text},
        actions=EventActions(state_delta=dict(state), route=text, artifact_delta={text: 1}),
        **dict.fromkeys(names, text),
    )
    expect("state", (await probe.expect_round_trip(everywhere)).state, state)
    created = await probe.create(app_name=probe.other_app, state=dict(state))
    expect("the initial state", (await probe.reload(created)).state, state)
    nested = await probe.stored(sent := _event_holding({text: [text]}))
    expect("events", nested.events, [sent])


@values.required("unicode_text", "messages and state in other languages are garbled")
async def unicode_text(probe: Probe) -> None:
    await _keeps_text(probe, "Zoë 日本語 مرحبا 🧾 e\u0301 'a' \"b\" \\u0000 %s $1 .x\n")


@values.advisable("nul_in_text", "one NUL in a tool result fails the turn")
async def nul_in_text(probe: Probe) -> None:
    await _keeps_text(probe, "before\x00after")


@values.advisable("half_a_surrogate_pair", "text that was cut in the middle of an emoji fails the turn")
async def half_a_surrogate_pair(probe: Probe) -> None:
    await _keeps_text(probe, "cut \ud83d")


@values.advisable("key_order", "prompts built from a dict change after a restart")
async def key_order(probe: Probe) -> None:
    value = {"zebra": 1, "a": 2, "10": 3, "2": 4, "mango": 5}
    loaded = await _keeps_value(probe, value)
    found = {"output": loaded.events[0].output, **loaded.state}
    expect("the key order", {k: list(v or ()) for k, v in found.items()}, dict.fromkeys(found, (*value,)))


@values.advisable("numbers", "amounts and long ids change after a restart")
async def numbers(probe: Probe) -> None:
    await _keeps_value(probe, [-0.0, 1.0, 1e23, 0.1 + 0.2, 5e-324, 2**63, 10**39 + 1, -(10**39) - 1])
    for number in -0.0, 1e23, 10**39 + 1:
        await probe.expect_round_trip(numbered_event(0, output=number))


@values.advisable("nan_and_infinity", "the turn fails, or a rewind restores other state than the run had")
async def nan_and_infinity(probe: Probe) -> None:
    delta: dict[str, float] = {}
    for name, number in ("nan", math.nan), ("up", math.inf), ("down", -math.inf):
        delta |= _in_every_scope(name, number)
    loaded = await probe.stored(numbered_event(0, delta=dict(delta)))
    # JSON has none of the three, so a service may store None instead.
    allowed = {key: None if loaded.state.get(key) is None else number for key, number in delta.items()}
    expect("state", loaded.state, allowed)
    expect("unlike the state, state_delta", loaded.events[0].actions.state_delta, allowed)


@values.required("none_in_a_delta", "a cleared value, or one cleared by a rewind, comes back")
async def none_in_a_delta(probe: Probe) -> None:
    cleared = _in_every_scope("value", None)
    loaded = await probe.stored(
        numbered_event(0, delta=_in_every_scope("value", 1)), numbered_event(1, delta=dict(cleared))
    )
    expect("state", {key: loaded.state.get(key) for key in cleared}, cleared)


@values.advisable("equal_looking_state", "state keeps 1 after it was set to True, or loses a key that was set to None")
async def equal_looking_state(probe: Probe) -> None:
    session = await probe.create(state=_in_every_scope("value", 1))
    for index, value in enumerate([True, 1.0, None, {"inner": None}]):
        await probe.append(session, numbered_event(index, delta=_in_every_scope("value", value)))
        expect("state", (await probe.reload(session)).state, _in_every_scope("value", value))


@values.advisable("none_in_a_model", "a resumed node gets a field's default in place of the None that was set")
async def none_in_a_model(probe: Probe) -> None:
    loaded = await probe.stored(
        numbered_event(0, output=Purchase(discount=None), delta={"order": Purchase(discount=None)})
    )
    expect("output", loaded.events[0].output, {"discount": None})
    expect("the delta", loaded.events[0].actions.state_delta, {"order": {"discount": None}})
    expect("state", loaded.state, {"order": {"discount": None}})


@values.advisable("bytes_in_a_model", "a node that returns a file's bytes fails the turn")
async def bytes_in_a_model(probe: Probe) -> None:
    loaded = await probe.stored(numbered_event(0, output=Scan(image=_NOT_UTF8)))
    image = as_plain(loaded.events[0].output)["image"]
    forms = _NOT_UTF8, base64.b64encode(_NOT_UTF8).decode(), base64.urlsafe_b64encode(_NOT_UTF8).decode()
    if image not in forms:
        raise CheckFailed(f"output.image is {short_repr(image)}, neither the bytes nor their base64")


@values.advisable("python_values", "a node that returns a date or a decimal fails the turn")
async def python_values(probe: Probe) -> None:
    # Each may come back as itself or in its JSON form.
    await _keeps_value(probe, [datetime.date(2025, 6, 1), decimal.Decimal("1.10"), (1, 2), {7: "seven"}])


def _binary(data: bytes) -> types.Content:
    blob = types.Blob(mime_type="image/png", data=data)
    return types.Content(role="user", parts=[types.Part(inline_data=blob, thought_signature=_NOT_UTF8)])


@values.required("binary_parts", "images and thought signatures are corrupt after a restart")
async def binary_parts(probe: Probe) -> None:
    content = _binary(bytes(range(256)))
    compaction = EventCompaction(
        start_timestamp=BASE_TIMESTAMP, end_timestamp=BASE_TIMESTAMP, compacted_content=content
    )
    await probe.expect_round_trip(
        numbered_event(0, content=content), numbered_event(1, actions=EventActions(compaction=compaction))
    )


@values.advisable("large_part", "an upload of 10 MB fails the turn")
async def large_part(probe: Probe) -> None:
    await probe.expect_round_trip(numbered_event(0, content=_binary(bytes(range(256)) * 40_960)))


@values.advisable("long_fields", "a deep workflow or a long stack trace fails the turn, or is cut short")
async def long_fields(probe: Probe) -> None:
    text = "".join(f"node{index}@1/" for index in range(10_000))
    await probe.expect_round_trip(numbered_event(0, branch=text, error_message=text, node_info=NodeInfo(path=text)))


@values.advisable("similar_ids", "users whose ids look alike share conversations and state")
async def similar_ids(probe: Probe) -> None:
    users = ["rene", "Rene", "rené", "rene ", "ren_", "ren%"] if probe.can_invent_users else []
    # Each has its own session id: whether users can share one is `contract.same_id_elsewhere`.
    sessions = [await probe.create(user_id=user, state={"user:name": user}) for user in users]
    service = await probe.service()
    for user, session in zip(users, sessions, strict=True):
        expect(f"the state of {user!r}", (await probe.reload(session)).state, {"user:name": user})
        listed = await service.list_sessions(app_name=probe.app, user_id=user)
        expect(f"the owners listed for {user!r}", [s.user_id for s in listed.sessions], [user])
    for number, name in enumerate(["case", "Case", "casé"]):
        events = [numbered_event(place, id=f"{letter}{number}") for place, letter in enumerate("aA")]
        await probe.append(await probe.create(session_id=name), *events)


@values.advisable("unusual_ids", "a long or odd id fails with a driver's error, or is cut and meets another")
async def unusual_ids(probe: Probe) -> None:
    for field in ["user_id"] * probe.can_invent_users + ["session_id"]:
        for name in "x" * 128, "x" * 129, "é" * 2000, "a\x00b", "cut \ud83d":
            try:
                session = await probe.create(**{field: name})
            except UserNotCreated:
                continue
            except Exception as error:
                clear = isinstance(error, ValueError) and field in str(error).replace(" ", "_")
                if not clear or len(name) == 128:
                    raise CheckFailed(
                        f"{field} {short_repr(name[:8])} of {len(name)} characters raised {describe_error(error)}. "
                        "Keep 128 characters; keep other ids too, or raise a ValueError that names the field"
                    ) from error
                continue
            await probe.append(session, numbered_event(0))
            loaded = await probe.reload(session)
            expect("the key", key_of(loaded), {**key_of(session), "user_id": probe.user, field: name})
            expect("events", event_texts(loaded), ["0"])
