import contextlib
import io

import pytest
from google.adk.agents import LlmAgent
from google.adk.events import Event, EventActions
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types

from session_store import ColumnSessionService, DurableRunner, adk
from session_store.errors import (
    AlreadyAnsweredError,
    DismissedError,
    InvalidInputError,
    RunFailedError,
    SessionBusyError,
)
from session_store.operations import (
    Checkup,
    check_store,
    count_interrupts,
    dismiss_interrupt,
    export_sessions,
    get_interrupt,
    import_sessions,
    list_interrupts,
)
from tests.runs.support import Gate, asked, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, asks, cli, cli_json, reply_to, run_turn

INDEX = "SELECT * FROM store_interrupts ORDER BY id_hash"


async def answer(service, session, question, **response):
    await service.append_event(session, question)
    await service.append_event(session, Event(author="user", content=reply_to(question, **response), timestamp=7.5))


async def test_interrupts_are_counted_found_and_listed_with_their_answers(url, service, session):
    for n in range(3):
        await answer(service, session, asks(f"q{n}"), result=n)
    await answer(service, session, asks("login", "adk_request_credential"), token="secret")
    await service.append_event(session, asks("open", node_path="w@1/ask@1"))
    filters = ({}, {"node": "ask"}, {"user_id": "bob"}, {"answered": True}, {"answered": True, "kind": "auth"})
    assert [await count_interrupts(service, **each) for each in filters] == [1, 1, 0, 4, 1]
    assert (await get_interrupt(service, **KEY, interrupt_id="open")).status == "open"
    assert await get_interrupt(service, **KEY, interrupt_id="absent") is None
    found = await get_interrupt(service, **KEY, interrupt_id="q1")
    assert (found.status, found.answer, found.answer_time) == ("answered", {"result": 1}, 7.5)
    for where in ({}, {"user_id": "alice"}, KEY):
        first = await list_interrupts(service, **where, answered=True, limit=3)
        rest = await list_interrupts(service, **where, answered=True, cursor=first.next_cursor)
        answers = sorted((each.id, each.answer) for each in first.items + rest.items)
        assert answers == [("login", None), *((f"q{n}", {"result": n}) for n in range(3))]
    assert await cli_json("pending", url, "--count") == {"count": 1}
    assert '{"result": 2}' in (await cli("pending", url, "--answered")).stdout
    with pytest.raises(AlreadyAnsweredError):
        await dismiss_interrupt(service, **KEY, interrupt_id="q1")
    with pytest.raises(InvalidInputError, match="no interrupt"):
        await dismiss_interrupt(service, **KEY, interrupt_id="absent")


class Refunds(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        call = types.Part.from_function_call(name="refund", args={})
        yield LlmResponse(content=types.ModelContent([call] if len(llm_request.contents) == 1 else "done"))


@pytest.mark.parametrize("runner_class", [Runner, DurableRunner])
@pytest.mark.parametrize("kind", ["input", "confirmation"])
async def test_a_reply_to_a_dismissed_interrupt_does_not_pay(sqlite_url, runner_class, kind):
    async def refund(tool_context):
        await gate.pass_through(tool_context)

    gate = Gate()
    agent = LlmAgent(name="refunds", model=Refunds(), tools=[FunctionTool(refund, require_confirmation=True)])
    root = {"node": payment(gate)} if kind == "input" else {"agent": agent}
    async with ColumnSessionService(sqlite_url, reply_quiet_period=0) as service:
        await service.create_session(**KEY)
        runner = runner_class(app_name="shop", session_service=service, **root)
        interrupt = await asked(runner)
        await dismiss_interrupt(service, **KEY, interrupt_id=interrupt.id)
        assert (interrupt.kind, await count_interrupts(service)) == (kind, 0)
        with pytest.raises(DismissedError):
            await run_turn(runner, KEY, interrupt.reply(True))
        assert await run_turn(runner, KEY, "hello again")
    assert gate.keys == []


async def test_resuming_past_a_dismissal_does_not_pay(sqlite_url):
    gate, after_pay = Gate(), []
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY)
        runner = durable(service, payment(gate, seen=after_pay))
        interrupt = await asked(runner)
        await dismiss_interrupt(service, **KEY, interrupt_id=interrupt.id)
        refusal = pytest.raises(RunFailedError, match="would start the invocation over")
        with refusal if adk.RELEASE < (2, 2) else contextlib.nullcontext():
            await run_turn(runner, KEY, None, invocation_id=interrupt.invocation_id)
    assert (gate.keys, set(after_pay)) == ([], {"reserve"})


async def test_a_dismissal_survives_a_rebuild_and_an_export(url, service, session):
    await service.append_event(session, asks("q"))
    command = ["dismiss", url, "--app", "shop", "--user", "alice", "--session", "s1", "--interrupt", "q"]
    assert (await cli_json(*command, "--reason", "stale"))["answer"] == {"error": "stale"}
    dismissed = await dismiss_interrupt(service, **KEY, interrupt_id="q")
    assert (dismissed.status, len((await service.get_session(**KEY)).events)) == ("dismissed", 2)
    await sql(url, "DELETE FROM store_interrupts")
    await check_store(service, repair=True)
    assert (await list_interrupts(service, answered=True)).items == [dismissed]
    await export_sessions(service, export := io.BytesIO())
    async with ColumnSessionService("sqlite://") as copy:
        await import_sessions(copy, io.BytesIO(export.getvalue()))
        with pytest.raises(DismissedError):
            await copy.append_event(await copy.get_session(**KEY), Event(author="user", content=dismissed.reply(1)))


async def test_a_dismissal_is_refused_while_a_run_holds_the_session(service, session):
    await service.append_event(session, asks("stale", timestamp=1))
    gate = Gate()
    runner = durable(service, payment(gate))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    with pytest.raises(SessionBusyError):
        await dismiss_interrupt(service, **KEY, interrupt_id="stale")
    gate.open()
    await turn
    assert (await dismiss_interrupt(service, **KEY, interrupt_id="stale")).status == "dismissed"


async def test_a_wrong_index_is_rebuilt(url, service, session):
    await service.create_session(**KEY | {"app_name": "other"})
    await service.append_event(session, asks("undone", invocation_id="i0"))
    await service.append_event(session, Event(actions=EventActions(rewind_before_invocation_id="i0")))
    await service.append_event(session, asks("1", node_path="w@1/a@1"))
    await answer(service, session, asks("2"), result=True)
    await service.append_event(session, asks("3"))
    right = await sql(url, INDEX)
    await sql(
        url,
        "DELETE FROM store_interrupts WHERE id = '1'",
        "UPDATE store_interrupts SET answered_seq = 0",
        "UPDATE store_interrupts SET id_hash = 'abcdef' WHERE id = '3'",
    )
    assert await check_store(service, app_name="other", repair=True) == Checkup(sessions=1)
    assert (await cli_json("doctor", url, "--repair"))["repaired"] == 1
    assert await sql(url, INDEX) == right
    assert await check_store(service, repair=True) == Checkup(sessions=2, events=6)
