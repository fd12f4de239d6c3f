"""A reply answers the question that its sender saw, and only once."""

import asyncio

import pytest
from fastapi.openapi.models import APIKey
from google.adk import Workflow
from google.adk.agents import LlmAgent
from google.adk.auth.auth_tool import AuthConfig
from google.adk.events import RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.tools import LongRunningFunctionTool
from google.adk.workflow import JoinNode, node
from google.genai import types

from session_store import DurableRunner
from session_store.errors import AlreadyAnsweredError, DismissedError, OutdatedReplyError
from session_store.operations import dismiss_interrupt
from tests.approvals.support import invoices, record, waiting
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment, statuses, until_statuses
from tests.servers import sql
from tests.support import KEY, asks, reply_to, run_turn

either_runner = pytest.mark.parametrize("kind", [Runner, DurableRunner])


class Pays(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for content in llm_request.contents for part in content.parts]
        assert not any(part.part_metadata for part in parts), "Vertex AI would refuse it"
        is_done = any(part.function_response for part in parts)
        yield LlmResponse(
            content=types.ModelContent("done" if is_done else types.Part.from_function_call(name="pay", args={}))
        )


@either_runner
@pytest.mark.parametrize("amounts", [(20, 9000), (20, 20)])
async def test_a_second_click_does_not_answer_the_next_round_of_a_loop(service, session, kind, amounts):
    runner = kind(app_name="shop", node=invoices(paid := [], amounts), session_service=service)
    click = (await asked(runner)).reply(True)
    await run_turn(runner, KEY, click)
    with pytest.raises(OutdatedReplyError, match="Read the open interrupts again"):
        await run_turn(runner, KEY, click)
    assert paid == [20]
    await run_turn(runner, KEY, (await waiting(service))[0].reply(True))
    assert paid == list(amounts)


@either_runner
async def test_a_reply_to_a_rewound_question_is_refused(service, session, kind):
    runner = kind(app_name="shop", node=invoices(paid := []), session_service=service)
    question = await asked(runner)
    await runner.rewind_async(**WHERE, rewind_before_invocation_id=question.invocation_id)
    with pytest.raises(OutdatedReplyError if kind is DurableRunner else ValueError):  # ADK refuses it first.
        await run_turn(runner, KEY, question.reply(True))
    assert paid == []


async def test_a_question_that_is_only_repeated_takes_the_reply_to_its_first_form(service, session):
    def asking(name):
        def ask(ctx):
            yield ctx.resume_inputs.get(name) or RequestInput(interrupt_id=name, message=name)

        return node(ask, name=name, rerun_on_resume=True)

    told, both = [], JoinNode(name="both")
    workflow = Workflow(name="w", edges=[("START", asking("a"), both), ("START", asking("b"), both)])
    runner = durable(service, workflow, on_interrupt=lambda question: told.append(question.id))
    await run_turn(runner, KEY, "go")
    first, second = sorted(await waiting(service), key=lambda each: each.id)
    await run_turn(runner, KEY, first.reply("x"))
    assert (await run_turn(runner, KEY, second.reply("y")))[-1].output == {"a": "x", "b": "y"}
    assert sorted(told) == ["a", "b"]


@either_runner
@pytest.mark.parametrize("dismissed", [False, True])
async def test_a_credential_counts_once_and_not_after_a_dismissal(service, session, kind, dismissed):
    def pay(tool_context):
        config = AuthConfig(auth_scheme=APIKey(**{"in": "header", "name": "X-Key"}), credential_key="bank")
        if tool_context.get_auth_response(config):
            return paid.append(1) or "paid"
        tool_context.request_credential(config)
        return "log in"

    paid, agent = [], LlmAgent(name="a", model=Pays(), tools=[pay])
    runner = kind(app_name="shop", agent=agent, session_service=service)
    question = await asked(runner)
    answer = question.payload["authConfig"] | {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": "k"}}
    if dismissed:
        await dismiss_interrupt(service, **KEY, interrupt_id=question.id)
    else:
        await run_turn(runner, KEY, question.reply(answer))
    with pytest.raises(DismissedError if dismissed else AlreadyAnsweredError):
        await run_turn(runner, KEY, question.reply(answer))
    assert len(paid) == (not dismissed)


async def test_a_long_running_tool_reports_until_it_is_dismissed(service, session):
    def pay():
        """Asks a manager."""

    runner = durable(service, LlmAgent(name="a", model=Pays(), tools=[LongRunningFunctionTool(pay)]))
    question = await asked(runner)
    for share in (50, 100):
        await run_turn(runner, KEY, question.reply({"percent": share}))
    assert await record(service, "answer") == [({"percent": 50},), ({"percent": 100},)]
    session = await service.get_session(**KEY)
    await service.append_event(session, other := asks("job", "pay"))
    await dismiss_interrupt(service, **KEY, interrupt_id="job")
    with pytest.raises(DismissedError):
        await run_turn(runner, KEY, reply_to(other, percent=100))


async def test_no_timer_lets_a_repeat_through_under_a_plain_runner(url, service, session):
    runner = Runner(app_name="shop", node=invoices(paid := [], [20]), session_service=service)
    question = await asked(runner)
    await run_turn(runner, KEY, question.reply(True))
    await sql(url, "UPDATE store_sessions SET write_time = 0")
    with pytest.raises(AlreadyAnsweredError, match=f"invocation_id='{question.invocation_id}'"):
        await run_turn(runner, KEY, question.reply(True))
    assert paid == [20]


@pytest.mark.parametrize("was_asked_before", [False, True])
async def test_a_reply_that_comes_before_its_question_is_taken_unless_it_was_for_another(
    url, service, session, was_asked_before
):
    async def submit(ctx, node_input: str):
        await gate.pass_through(ctx)
        return node_input

    def wait(node_input: str):
        yield RequestInput(interrupt_id="hook", message=node_input, response_schema=bool)

    def ship(node_input: bool):
        return "shipped"

    gate = Gate()
    runner = durable(service, Workflow(name="w", edges=[("START", submit, wait, ship)]))
    if was_asked_before:
        await run_turn(runner, KEY, "20")
    turn = await held_at(gate, runner, "9000")
    early = asyncio.ensure_future(run_turn(runner, KEY, reply_to(asks("hook"), result=True)))
    await until_statuses(url, *["finished"] * was_asked_before, "running", "waiting")
    gate.open()
    await turn
    if was_asked_before:
        with pytest.raises(OutdatedReplyError):
            await early
    else:
        assert (await early)[-1].output == "shipped"


async def test_a_second_click_that_waited_does_not_pay_again_when_the_first_has_failed(url, service, session):
    gate = Gate()
    busy, runner = durable(service, payment(gate)), durable(service, invoices(paid := [], [20], [RuntimeError()]))
    question, other = await asked(runner), await asked(busy)
    holding = await held_at(gate, busy, other.reply(True))
    clicks = asyncio.gather(*(run_turn(runner, KEY, question.reply(True)) for _ in range(2)), return_exceptions=True)
    await until_statuses(url, "finished", "finished", "running", "waiting", "waiting")
    gate.open()
    await holding
    assert (sorted(type(each).__name__ for each in await clicks), paid) == (
        ["AlreadyAnsweredError", "RuntimeError"],
        [],
    )


async def test_a_repeated_reply_does_not_pay_under_the_key_of_a_renamed_node(url, service, session):
    def shop(name):
        async def pay(ctx):
            await gate.pass_through(ctx)

        def ask():
            yield RequestInput(response_schema=bool)

        return Workflow(name="w", edges=[("START", ask, node(pay, name=name))])

    gate = Gate()
    old, new = durable(service, shop("pay")), durable(service, shop("charge"), lease_seconds=0.2)
    click = (await asked(old)).reply(True)
    await crash(url, old, await held_at(gate, old, click), gate)
    await run_turn(new, KEY, "something else")
    assert await statuses(url) == ["finished", "failed", "finished"]
    with pytest.raises(AlreadyAnsweredError):
        await run_turn(new, KEY, click)
    assert len(gate.keys) == 1
