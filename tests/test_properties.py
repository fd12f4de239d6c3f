"""Generated events and generated sequences of operations."""

import asyncio
import re
import uuid
from unittest import mock

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event, EventActions
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types
from hypothesis import given, settings
from hypothesis import strategies as st

from session_store import ColumnSessionService
from session_store.events import hydrate
from session_store.events.flatten import flatten
from tests.support import exactly

# A high half directly before a low half is one character to every JSON reader.
text = st.text(st.characters() | st.sampled_from("\0\ud800\udfff\\\"'%"), max_size=8).filter(
    lambda value: not re.search("[\ud800-\udbff][\udc00-\udfff]", value)
) | st.sampled_from(["Infinity", '"Infinity', "NaN", "null", "null\t \t"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**45), 10**45) | st.floats() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(text, values, max_size=3)
route = st.booleans() | st.integers() | text
parts = st.one_of(
    st.builds(types.Part, text=text, thought_signature=st.none() | st.binary(max_size=9)),
    st.builds(types.Part, inline_data=st.builds(types.Blob, data=st.binary(max_size=20))),
    st.builds(types.Part, function_call=st.builds(types.FunctionCall, id=text, name=text, args=objects)),
    st.builds(types.Part, function_response=st.builds(types.FunctionResponse, id=text, response=objects)),
)
events = st.builds(
    Event,
    author=text,
    invocation_id=text,
    branch=st.none() | text,
    isolation_scope=st.none() | text,
    error_code=st.none() | text,
    error_message=st.none() | text,
    timestamp=st.floats(0, 1e13),
    output=values,
    custom_metadata=st.none() | objects,
    avg_logprobs=st.none() | st.floats(allow_nan=False),
    finish_reason=st.none() | st.sampled_from(types.FinishReason),
    long_running_tool_ids=st.none() | st.sets(text, max_size=3),
    node_info=st.fixed_dictionaries({"path": text}, optional={"output_for": st.lists(text, max_size=2)}),
    content=st.none() | st.builds(types.Content, parts=st.lists(parts, max_size=3)),
    actions=st.builds(
        EventActions,
        state_delta=objects,
        agent_state=st.none() | objects,
        artifact_delta=st.dictionaries(text, st.integers(0, 9), max_size=2),
        route=st.none() | route | st.lists(route, max_size=3),
        rewind_before_invocation_id=st.none() | text,
    ),
)


def free_form(event):
    return exactly([event.output, event.actions.route, event.actions.state_delta, event.custom_metadata])


def test_any_event_comes_back_as_it_was(url):
    @given(st.lists(events, min_size=1, max_size=3))
    def check(sent):
        loop.run(round_trip(sent))

    async def round_trip(sent):
        session = await service.create_session(app_name="a", user_id="u")
        for event in sent:
            await service.append_event(session, event)
        loaded = await service.get_session(app_name="a", user_id="u", session_id=session.id)
        assert loaded.events == sent
        assert list(map(free_form, loaded.events)) == list(map(free_form, sent))
        assert exactly(loaded.state) == exactly(session.state)

    service = ColumnSessionService(url)
    with asyncio.Runner() as loop:
        check()


@given(events)
def test_assembling_an_event_gives_what_validating_it_gives(event):
    validated = Event.model_validate(flatten(event))
    with mock.patch.object(hydrate, "_validated", side_effect=AssertionError("it was validated, not assembled")):
        assembled = hydrate.build_event(flatten(event))
    for model in (Event, EventActions, types.Content, types.Part):
        # The first releases of ADK 2 give `Event` an `__init__`, which only Pydantic calls.
        assert (hydrate._model_reader(model) == model.model_validate) == (model is Event and "__init__" in vars(Event))
    assert assembled == validated
    assert assembled.model_fields_set == validated.model_fields_set
    assert free_form(assembled) == free_form(validated)


keys = st.sampled_from(["a", "b", "user:a", "user:b", "app:a", "app:", "temp:a", "user", "app:user:a"])
deltas = st.dictionaries(keys, values, max_size=3)
owners = st.tuples(st.sampled_from(["u", "U"]), st.sampled_from(["s1", "s2"]))
operations = st.one_of(
    st.tuples(st.just("create"), owners, deltas),
    st.tuples(st.just("append"), owners, st.lists(st.tuples(deltas, st.booleans()), min_size=1, max_size=3)),
    st.tuples(st.just("get"), owners, st.none() | st.integers(0, 3)),
    st.tuples(st.sampled_from(["delete", "list", "list_all"]), owners, st.none()),
)


def seen(session):
    stored = [(event.id, exactly(event.actions.state_delta)) for event in session.events]
    return session.user_id, session.id, exactly(sorted(session.state.items())), stored


async def outcome(service, app, step, operation):
    name, (user, session_id), argument = operation
    key = {"app_name": app, "user_id": user, "session_id": session_id}
    if name == "create":
        try:
            await service.create_session(**key, state=argument)
        except AlreadyExistsError:
            return "exists"
    elif name == "delete":
        await service.delete_session(**key)
    elif name.startswith("list"):
        listed = await service.list_sessions(app_name=app, user_id=user if name == "list" else None)
        return sorted(map(seen, listed.sessions))
    config = GetSessionConfig(num_recent_events=argument) if name == "get" else None
    session = await service.get_session(**key, config=config)
    if session and name == "append":
        batch = [
            Event(id=f"{step}-{place}", state=dict(delta), partial=partial)
            for place, (delta, partial) in enumerate(argument)
        ]
        if isinstance(service, ColumnSessionService):
            await service.append_events(session, batch)
        else:
            for event in batch:
                await service.append_event(session, event)
    return session and seen(session)


def test_any_sequence_of_operations_matches_the_in_memory_service(url):
    @settings(max_examples=40)
    @given(st.lists(operations, min_size=5, max_size=20))
    def check(steps):
        loop.run(compare([("create", ("u", "s1"), {}), *steps, ("get", ("u", "s1"), None)]))

    async def compare(steps):
        app, reference = uuid.uuid4().hex, InMemorySessionService()
        for step, operation in enumerate(steps):
            assert await outcome(service, app, step, operation) == await outcome(reference, app, step, operation)

    service = ColumnSessionService(url)
    with asyncio.Runner() as loop:
        check()
