"""Values with shared parts, excluded fields, and stamped function calls."""

import collections
import dataclasses
import io
import json
import math
import tracemalloc
from types import SimpleNamespace
from typing import Annotated, Any

import pytest
from google.adk import plugins
from google.adk.events import Event
from google.genai import types
from pydantic import BaseModel, Field, PlainSerializer, SecretStr

from session_store import ColumnSessionService, operations, own_tables
from session_store.errors import DuplicateEventError, InvalidInputError
from session_store.events.codec import Codec
from session_store.events.flatten import Limits, flatten
from tests.protection.support import NEW
from tests.servers import sql
from tests.support import KEY, exactly


class Model(BaseModel):
    left: Any = None
    right: Any = None
    secret: Any = Field(None, exclude=True)


@dataclasses.dataclass
class Pair:
    left: Any
    right: Any


class PrivateEvent(Event):
    token: str = Field("", exclude=True)
    note: str = Field("", exclude_if=lambda note: "hunter" in note)


def doubled(times, double=lambda part: [part, part], part=()):
    for _ in range(times):
        part = double(part)
    return part


def calls(**args):
    return Event(author="agent", message=types.Part(function_call=types.FunctionCall(id="c", name="tool", args=args)))


TOO_LARGE = {
    "list": lambda: doubled(40),
    "just too large": lambda: doubled(26),
    "tuple": lambda: doubled(40, lambda part: (part, part)),
    "dict": lambda: doubled(40, lambda part: {"a": part, "b": part}),
    "uneven": lambda: doubled(40, lambda part: [part, [part]]),
    "deque": lambda: doubled(40, lambda part: collections.deque([part, part])),
    "models": lambda: doubled(40, lambda part: Model(left=part, right=part)),
    "dataclasses": lambda: doubled(40, lambda part: Pair(part, part)),
    "events": lambda: doubled(40, lambda part: Event(output=[part, part])),
    "in a model": lambda: Model(left=doubled(40)),
    "in a namespace": lambda: SimpleNamespace(part=doubled(40)),
    "floats": lambda: doubled(24, part=1.2345678901234567e-300),
    "text": lambda: ["x" * 10**6] * 1000,
    "keys": lambda: [{key: 0} for key in ["x" * 10**6] * 1000],
    "integers": lambda: [10**4000] * 10**5,
}
PLACES = {
    "output": lambda value: Codec().encode_event(Event(output=value)),
    "state": lambda value: Codec().encode_event(Event(state={"k": value})),
    "arguments": lambda value: Codec().encode_event(calls(k=value)),
    "initial state": lambda value: Codec().encode_initial_state({"k": value}),
    "to_columns": lambda value: own_tables.to_columns(Event(output=value)),
    "from_columns": lambda value: own_tables.from_columns(dict.fromkeys(own_tables.COLUMNS), output=value),
}


@pytest.mark.parametrize(
    ("shape", "place"), [(shape, "output") for shape in TOO_LARGE] + [("list", place) for place in list(PLACES)[1:]]
)
def test_shared_parts_past_the_limit_are_refused_in_little_memory(shape, place):
    value = TOO_LARGE[shape]()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match="max_event_bytes"):
            PLACES[place](value)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20


def test_shared_parts_are_kept_up_to_the_limit():
    value = doubled(10, part={"n": [1.5, None, 10, "é"]})
    event = Event(output=[value, Model(left=value, secret=doubled(40))])
    size = sum(len(text.encode()) for text in Codec().encode_event(event).row.texts())
    codec = Codec(Limits(size))
    assert codec.to_event(codec.encode_event(event).row).output == [value, {"left": value, "right": None}]


def test_a_shared_part_is_held_to_the_depth_and_the_style_of_each_place():
    part = [[b"x" * 10**5]]
    with pytest.raises(InvalidInputError, match="max_depth"):
        flatten([part, [part]], Limits(max_depth=3))
    document = flatten(Event(output=[[part]], state={"k": part}))
    assert (document["output"][0][0][0][0][:4], document["actions"]["state_delta"]["k"][0][0][:4]) == ("eHh4", "xxxx")


async def test_excluded_fields_reach_neither_rows_nor_exports(service, session):
    inner = [Model(left="shown", secret="hunter2"), PrivateEvent(token="hunter2")]
    event = PrivateEvent(token="hunter2", note="hunter2", output=inner, state={"k": inner})
    await service.append_events(session, [event, PrivateEvent(note="public")])
    await operations.export_sessions(service, exported := io.BytesIO())
    assert b"shown" in exported.getvalue() and b"public" in exported.getvalue()
    assert "hunter2" not in exported.getvalue().decode() + str(own_tables.to_columns(event))


@pytest.mark.skipif(not hasattr(plugins, "ToolCallIntegrityPlugin"), reason="this ADK has no such plugin")
async def test_a_stamp_holds_and_a_resent_call_is_the_same(service, session):
    plugin = plugins.ToolCallIntegrityPlugin(secret_key=b"key")

    async def stamped(event):
        await plugin.on_event_callback(invocation_context=SimpleNamespace(session=session), event=event)
        return event

    # These collide in a small set, so their order is that of their insertion.
    assert list({8, 0}) != list({0, 8})
    event = await stamped(calls(ids={8, 0}, deep=[{"a": frozenset("stamp")}], part=types.Part(text="t"), order=[1, 2]))
    await service.append_event(session, event)
    resent = event.model_copy(deep=True)
    resent.get_function_calls()[0].args["ids"] = {0, 8}
    await service.append_event(session, resent)
    loaded = await service.get_session(**KEY)
    assert len(loaded.events) == 1
    await plugin.before_run_callback(invocation_context=SimpleNamespace(session=loaded))

    resent.get_function_calls()[0].args["order"] = [2, 1]
    with pytest.raises(DuplicateEventError):
        await service.append_event(session, await stamped(resent))


def test_a_set_without_a_stamp_is_sorted():
    assert flatten(calls(ids={8, 0}))["content"]["parts"][0]["function_call"]["args"] == {"ids": [0, 8]}


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["clear", "encrypted"])
async def test_nan_is_kept_and_is_null_for_sql(url, keys):
    value = [math.nan, None, "NaN", "null\t \t"]
    async with ColumnSessionService(url, encryption_keys=keys) as service:
        session = await service.create_session(**KEY, state={"user:k": math.nan})
        event = await service.append_event(session, Event(output=value, state={"k": value}, avg_logprobs=math.nan))
        await service.append_event(session, event)
        loaded = await service.get_session(**KEY)
    [stored] = loaded.events
    found = [stored.output, loaded.state["k"], stored.avg_logprobs, loaded.state["user:k"]]
    assert exactly(found) == exactly([value, value, math.nan, math.nan])
    if not keys:
        [(text,)] = await sql(url, "SELECT output FROM store_events")
        assert (text if isinstance(text, list) else json.loads(text))[:3] == [None, None, "NaN"]


@dataclasses.dataclass
class Holder:
    held: Any


class Login(BaseModel):
    user: str = "ann"
    password: Any


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [v], Holder, lambda v: Login(password=v)])
@pytest.mark.parametrize("kind", [io.BytesIO, io.StringIO, iter, SecretStr])
def test_a_stream_or_a_secret_has_no_json_form_and_is_left_as_it_is(kind, wrap, caplog):
    value = kind(b"one line" if kind is io.BytesIO else "one line")
    with pytest.raises(InvalidInputError, match=f"type {type(value).__name__} has no JSON form"):
        Codec().encode_event(Event(output=wrap(value)))
    stored = Codec().encode_event(Event(state={"k": wrap(value)})).row.actions
    assert (str(value) in stored, "stored as text" in caplog.text) == (True, True)
    assert kind is SecretStr or next(value)


def test_a_model_that_writes_its_secret_out_itself_is_stored():
    class Revealing(BaseModel):
        token: Annotated[SecretStr, PlainSerializer(lambda secret: secret.get_secret_value())]

    assert Codec().encode_event(Event(output=Revealing(token="t"))).row.output == '{"token":"t"}'


@pytest.mark.parametrize("part", ["\0" * 2**16, "銀" * 2**16, '"' * 2**16, [-1.2345678901234567e-300] * 2**14])
def test_escapes_count_before_a_value_is_written_out(part):
    codec, event = Codec(Limits(max_event_bytes=2**24)), Event(output=[part] * 250)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match="max_event_bytes"):
            codec.encode_event(event)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
