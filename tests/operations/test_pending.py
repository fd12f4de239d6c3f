import asyncio
import datetime
import time
import uuid

import pytest
from google.adk.events import Event, EventActions
from google.genai import types
from hypothesis import given
from hypothesis import strategies as st

from session_store import ColumnSessionService, adk, legacy
from session_store.errors import InvalidInputError
from session_store.operations import list_interrupts
from tests.legacy.support import PICKLED, kind_of, restore
from tests.support import KEY, approval_runner, asks, cli, cli_json, run_turn


async def test_an_interrupt_has_all_that_a_reviewer_needs(url, service, session):
    *_, question = await run_turn(approval_runner(service), KEY, "1200")
    [interrupt] = (await list_interrupts(service)).items
    assert (interrupt.app_name, interrupt.user_id, interrupt.session_id) == tuple(KEY.values())
    assert (interrupt.invocation_id, interrupt.node_path) == (question.invocation_id, question.node_info.path)
    assert (interrupt.kind, interrupt.message) == ("input", "Approve a purchase of 1200.00?")
    assert interrupt.response_schema["required"] == ["approved"]
    assert (await cli_json("pending", url))["interrupts"][0]["id"] == interrupt.id
    assert interrupt.message in (await cli("pending", url, "--node", "ask_manager")).stdout
    events = await run_turn(approval_runner(service), KEY, interrupt.reply({"approved": True}))
    assert (events[-1].output, (await list_interrupts(service)).items) == ({"paid": 1200}, [])


async def test_filters_and_pages(service):
    now = time.time()
    for app, user, id, name, path, age in [
        ("shop", "a", "1", "adk_request_input", "w@1/ask@1", 500),
        ("shop", "b", "2", "adk_request_credential", "w@1/Ask@1", 400),
        ("shop", "b", "3", "slow_tool", "w@1/task@1", 400),
        ("bank", "a", "4", "adk_request_input", "w@1/ask@2/inner@1", 10),
    ]:
        session = await service.create_session(app_name=app, user_id=user, session_id=id)
        await service.append_event(session, asks(id, name, node_path=path, timestamp=now - age))

    async def found(**filters):
        ids, cursor = "", None
        while True:
            page = await list_interrupts(service, **filters, limit=1, cursor=cursor)
            ids += "".join(each.id for each in page.items)
            if not (cursor := page.next_cursor):
                return ids

    assert await found() == "1234"
    assert await found(app_name="shop", user_id="b") == "23"
    assert await found(user_id="a") == await found(kind="input") == await found(node="ask") == "14"
    assert (await found(kind="auth"), await found(node="w@1/task@1"), await found(node="%")) == ("2", "3", "")
    assert await found(older_than=datetime.timedelta(seconds=100)) == "123"
    for wrong in ({"cursor": "nonsense"}, {"limit": 0}, {"kind": "other"}):
        with pytest.raises(InvalidInputError):
            await list_interrupts(service, **wrong)


async def test_migrated_sessions_bring_their_interrupts(url):
    await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        assert sorted((each.id, each.name) for each in (await list_interrupts(service)).items) == [
            ("lr-1", "refund"),
            ("lr-2", "refund"),
        ]


def response(id, **fields):
    part = types.Part(function_response=types.FunctionResponse(id=id, name="f", response={}))
    return Event(content=types.Content(parts=[part]), **fields)


ids, invocations = st.sampled_from("abc"), st.sampled_from(["i1", "i2", "i3"])
names = st.sampled_from(["adk_request_input", "adk_request_confirmation", "adk_request_credential", "f"])
histories = st.lists(
    st.builds(asks, ids, names, flagged=st.booleans(), invocation_id=invocations)
    | st.builds(
        response,
        ids,
        author=st.sampled_from(["user", "agent"]),
        error_code=st.sampled_from([None, "Aborted"]),
        branch=st.sampled_from([None, "tool@a", "x.tool@b.y@1"]),
        invocation_id=invocations,
    )
    | st.builds(
        Event, actions=st.builds(EventActions, rewind_before_invocation_id=invocations), invocation_id=invocations
    ),
    min_size=3,
    max_size=10,
)


@pytest.mark.skipif(adk.RELEASE < (2, 14), reason="ADK has its index since 2.12, and get_active_events since 2.14")
def test_the_index_agrees_with_adks_own_after_any_history(url):
    # If a later ADK moves these, the test fails: its rules for interrupts may have changed too.
    from google.adk.events._interrupts import index_open_interrupts
    from google.adk.events._rewind_events import get_active_events

    @given(histories, st.booleans())
    def check(events, at_once):
        loop.run(compare(events, at_once))

    async def compare(events, at_once):
        session = await service.create_session(app_name=uuid.uuid4().hex, user_id="u")
        for batch in [events] if at_once else [[event] for event in events]:
            await service.append_events(session, batch)
            listed = (await list_interrupts(service, app_name=session.app_name)).items
            assert {each.id for each in listed} == set(index_open_interrupts(get_active_events(session.events)))

    service = ColumnSessionService(url, guard_replies=False)
    with asyncio.Runner() as loop:
        check()
