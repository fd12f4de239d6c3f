"""Replies to an interrupt, on real workflows."""

import asyncio
import json
import subprocess
import sys

import pytest
from google.adk import Workflow
from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.events import Event, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.genai import types
from pydantic import BaseModel

from session_store import ColumnSessionService, adk
from session_store.errors import AlreadyAnsweredError, InvalidReplyError
from session_store.operations import list_interrupts
from tests.support import KEY, ROOT, asks, reply_to, run_turn


class Approval(BaseModel):
    ok: bool


class Payment:
    """`ask`, then `pay`, which takes as long as the test says."""

    def __init__(self, schema=Approval):
        self.paid, self.started, self.may_end = [], asyncio.Event(), asyncio.Event()
        self.may_end.set()

        def ask():
            yield RequestInput(message="Pay?", payload={"amount": 5}, response_schema=schema)

        async def pay(node_input):
            self.paid.append(node_input)
            self.started.set()
            await self.may_end.wait()
            return "paid"

        self.workflow = Workflow(name="payment", edges=[("START", ask), (ask, pay)])

    async def run(self, service, message, **options):
        runner = Runner(app_name=KEY["app_name"], node=self.workflow, session_service=service)
        return await run_turn(runner, KEY, message, **options)


async def test_a_second_reply_while_the_node_runs_is_refused(url, service, session):
    payment = Payment()
    *_, question = await payment.run(service, "go")
    payment.may_end.clear()
    first = asyncio.create_task(payment.run(service, reply_to(question, ok=True)))
    await payment.started.wait()
    async with ColumnSessionService(url) as replica:
        with pytest.raises(AlreadyAnsweredError) as refused:
            await payment.run(replica, reply_to(question, ok=True))
    payment.may_end.set()
    assert ((await first)[-1].output, len(payment.paid)) == ("paid", 1)
    assert refused.value.retry_after is None, "no timer lets it through"
    assert f"run_async(invocation_id={question.invocation_id!r}) and no message" in str(refused.value)


async def test_of_two_replies_from_one_revision_the_loser_hears_that_it_is_answered(service, session):
    *_, question = await Payment().run(service, "go")
    handles = [await service.get_session(**KEY) for _ in range(2)]
    replies = (service.append_event(h, Event(author="user", content=reply_to(question, ok=True))) for h in handles)
    outcomes = await asyncio.gather(*replies, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [Event, AlreadyAnsweredError]


async def test_a_malformed_reply_is_not_stored_and_the_next_resumes(service, session):
    payment = Payment()
    *_, question = await payment.run(service, "go")
    before = (await service.get_session(**KEY)).events
    with pytest.raises(InvalidReplyError, match="ok: Input should be a valid boolean") as refused:
        await payment.run(service, reply_to(question, ok="maybe"))
    assert "maybe" not in str(refused.value)
    assert (await service.get_session(**KEY)).events == before
    await payment.run(service, reply_to(question, ok="true"))
    assert payment.paid == [{"ok": True}]


@pytest.mark.parametrize("schema", [Approval, bool, int, str, list[int], {"type": "object"}, None], ids=repr)
async def test_a_reply_is_refused_exactly_when_adk_would_fail_on_it(schema):
    responses = [{"ok": 1}, {"ok": None}, {}, {"result": "yes"}, {"result": "12"}, {"result": '{"ok": true}'}]
    for response in [*responses, {"result": [1]}, {"result": 1.5}, {"ok": True, "extra": 1}]:
        failures = []
        for guard in (True, False):
            async with ColumnSessionService("sqlite://", guard_replies=guard) as service:
                await service.create_session(**KEY)
                payment = Payment(schema)
                *_, question = await payment.run(service, "go")
                try:
                    await payment.run(service, reply_to(question, **response))
                except ValueError as error:
                    failures.append(isinstance(error, InvalidReplyError))
        assert failures in ([], [True, False]), response


DIES_WHILE_PAYING = """
import asyncio, os, sys
from google.genai import types
from session_store import ColumnSessionService
from tests.operations.test_replies import Payment

async def main(url, reply):
    payment = Payment()
    payment.may_end.clear()
    run = asyncio.create_task(payment.run(ColumnSessionService(url), types.Content.model_validate_json(reply)))
    await payment.started.wait()
    os._exit(9)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("resend", [True, False], ids=["the reply again", "no message"])
async def test_a_client_gets_through_after_a_crash(url, service, session, resend):
    payment = Payment()
    *_, question = await payment.run(service, "go")
    reply = reply_to(question, ok=True)
    command = [sys.executable, "-c", DIES_WHILE_PAYING, url, reply.model_dump_json()]
    assert subprocess.run(command, cwd=ROOT).returncode == 9
    if resend:
        with pytest.raises(AlreadyAnsweredError):
            await payment.run(service, reply)
        async with ColumnSessionService(url, reply_quiet_period=0.05) as impatient:
            await asyncio.sleep(0.1)
            events = await payment.run(impatient, reply)
    else:
        events = await payment.run(service, None, invocation_id=question.invocation_id)
        if adk.RELEASE < (2, 2):  # These ask again, on their in-memory service too.
            [again] = (await list_interrupts(service)).items
            assert payment.paid == []
            events = await payment.run(service, again.reply({"ok": True}))
    assert (events[-1].output, len(payment.paid)) == ("paid", 1)


async def test_one_option_turns_the_guards_off(sqlite_url):
    async with ColumnSessionService(sqlite_url, guard_replies=False) as service:
        await service.create_session(**KEY)
        *_, question = await Payment().run(service, "go")
        session = await service.get_session(**KEY)
        for _ in range(2):
            await service.append_event(session, Event(author="user", content=reply_to(question, ok="maybe")))
        assert len((await service.get_session(**KEY)).events) == 4


class CallsRefund(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        answered = any(part.function_response for part in llm_request.contents[-1].parts)
        part = types.Part(text="done") if answered else types.Part.from_function_call(name="refund", args={"amount": 5})
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


async def paused_on(tool, service):
    agent = LlmAgent(name="support", model=CallsRefund(), tools=[tool])
    runner = Runner(app_name=KEY["app_name"], agent=agent, session_service=service)
    await run_turn(runner, KEY, "refund me")
    [interrupt] = (await list_interrupts(service)).items
    return runner, interrupt


async def test_a_tool_confirmation_is_listed_checked_and_taken_once(service, session):
    def refund(amount: int):
        refunds.append(amount)
        return "refunded"

    refunds = []
    runner, interrupt = await paused_on(FunctionTool(refund, require_confirmation=True), service)
    assert (interrupt.kind, interrupt.payload["originalFunctionCall"]["args"]) == ("confirmation", {"amount": 5})
    assert "approve or reject" in interrupt.message
    for malformed in ({"confirmed": "maybe"}, {"response": "{"}):
        with pytest.raises(InvalidReplyError):
            await run_turn(runner, KEY, interrupt.reply(malformed))
    await run_turn(runner, KEY, interrupt.reply({"response": json.dumps({"confirmed": True})}))
    with pytest.raises(AlreadyAnsweredError):
        await run_turn(runner, KEY, interrupt.reply(True))
    assert (refunds, (await list_interrupts(service)).items) == ([5], [])


async def test_a_long_running_tool_may_answer_many_times(service, session):
    def refund(amount: int):
        return None

    runner, interrupt = await paused_on(LongRunningFunctionTool(refund), service)
    assert (interrupt.kind, interrupt.name, interrupt.payload) == ("tool", "refund", {"amount": 5})
    for progress in (50, 100):
        await run_turn(runner, KEY, interrupt.reply({"progress": progress}))
    events = (await service.get_session(**KEY)).events
    assert [r.response["progress"] for e in events for r in e.get_function_responses()] == [50, 100]


async def test_an_id_that_a_loop_asks_again_is_open_again(service, session):
    def ask():
        yield RequestInput(interrupt_id="review", response_schema=bool)

    def decide(node_input: bool):
        return Event(output=node_input, route="done" if node_input else "again")

    def end():
        return "ended"

    workflow = Workflow(name="loop", edges=[("START", ask), (ask, decide), (decide, {"again": ask, "done": end})])
    runner = Runner(app_name=KEY["app_name"], node=workflow, session_service=service)
    await run_turn(runner, KEY, "go")
    for round, answer in enumerate([False, True], start=1):
        [interrupt] = (await list_interrupts(service, node="ask")).items
        assert (interrupt.id, interrupt.node_path) == ("review", f"loop@1/ask@{round}")
        events = await run_turn(runner, KEY, interrupt.reply(answer))
    assert (events[-1].output, (await list_interrupts(service)).items) == ("ended", [])


class AsksForABoolean(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        question = {"message": "Sure?", "response_schema": {"type": "boolean"}}
        part = types.Part.from_function_call(name="adk_request_input", args=question)
        answered = any(part.function_response for content in llm_request.contents for part in content.parts)
        yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text="done") if answered else part]))


@pytest.mark.parametrize("root", ["llm", "sequential", "workflow"])
async def test_a_models_own_question_is_guarded_exactly_where_adk_checks_it(root):
    def adk_request_input(message: str, response_schema: dict):
        return None

    failures = []
    for guard in (True, False):
        agent = LlmAgent(name="asks", model=AsksForABoolean(), tools=[LongRunningFunctionTool(adk_request_input)])
        if root == "sequential":
            agent = SequentialAgent(name="root", sub_agents=[agent])
        given = {"node": Workflow(name="root", edges=[("START", agent)])} if root == "workflow" else {"agent": agent}
        async with ColumnSessionService("sqlite://", guard_replies=guard) as service:
            await service.create_session(**KEY)
            runner = Runner(app_name=KEY["app_name"], session_service=service, **given)
            await run_turn(runner, KEY, "go")
            [interrupt] = (await list_interrupts(service)).items
            try:
                await run_turn(runner, KEY, interrupt.reply("maybe"))
            except ValueError as error:
                failures.append(isinstance(error, InvalidReplyError))
    assert failures in ([], [True, False])


async def test_another_answer_is_taken_only_after_an_error(url):
    async with ColumnSessionService(url, reply_quiet_period=0) as service:
        session, question = await service.create_session(**KEY), asks("q")
        await service.append_events(session, [question, Event(author="user", content=reply_to(question, ok=False))])
        with pytest.raises(AlreadyAnsweredError, match="another answer"):
            await service.append_event(session, Event(author="user", content=reply_to(question, ok=True)))
        await service.append_event(session, Event(error_code="ValidationError"))
        await service.append_event(session, Event(author="user", content=reply_to(question, ok=True)))
        assert len((await service.get_session(**KEY)).events) == 4


async def test_every_response_of_a_message_is_checked(service, session):
    payment = Payment()
    *_, question = await payment.run(service, "go")
    both = types.Content(role="user", parts=[reply_to(question, ok=ok).parts[0] for ok in ("maybe", True)])
    with pytest.raises(InvalidReplyError):
        await payment.run(service, both)
