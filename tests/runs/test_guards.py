"""The reply guards, when they know how the first reply's run stands."""

import asyncio
import dataclasses

import pytest
from google.adk import Runner, Workflow
from google.adk.agents import LlmAgent
from google.adk.events import Event, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool
from google.adk.workflow import JoinNode
from google.genai import types

from session_store import ColumnSessionService, adk
from session_store.errors import AlreadyAnsweredError, InvalidReplyError
from session_store.operations import list_interrupts
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment, statuses, until_statuses
from tests.support import KEY, asks, reply_to, run_turn


@pytest.fixture
async def service(url):
    """The quiet period guards nothing here."""
    async with ColumnSessionService(url, reply_quiet_period=0) as opened:
        yield opened


def plain(service, root):
    return Runner(app_name=KEY["app_name"], node=root, session_service=service)


either_runner = pytest.mark.parametrize("runner_for", [durable, plain])


@either_runner
async def test_a_repeated_reply_is_refused_while_its_run_lives_and_after_it_finished(url, service, session, runner_for):
    gate = Gate()
    first = durable(service, payment(gate, result=None))
    reply, second = (await asked(first)).reply(True), runner_for(service, first.agent)
    turn = await held_at(gate, first, reply)
    with pytest.raises(AlreadyAnsweredError) as alive:
        await run_turn(second, KEY, reply)
    gate.open()
    await turn
    with pytest.raises(AlreadyAnsweredError) as finished:
        await run_turn(second, KEY, reply)
    assert (0 < alive.value.retry_after <= 30.1, finished.value.retry_after) == (True, None)
    assert (len(gate.keys), await statuses(url)) == (1, ["finished", "finished"])


async def test_of_many_clicks_at_once_one_pays(service, session):
    gate = Gate()
    runner = durable(service, payment(gate, result=None))
    reply = (await asked(runner)).reply(True)
    outcomes = await asyncio.gather(*(run_turn(runner, KEY, reply) for _ in range(5)), return_exceptions=True)
    assert (sum(isinstance(each, AlreadyAnsweredError) for each in outcomes), len(gate.keys)) == (4, 1)


@pytest.mark.parametrize("is_a_repeat", [True, False], ids=["a second click", "a malformed reply"])
@pytest.mark.parametrize("is_sent_again", [False, True], ids=["recovered", "sent again"])
async def test_a_reply_cut_off_before_its_refusal_leaves_no_run(url, service, session, is_a_repeat, is_sent_again):
    paying, arriving = Gate(), Gate()

    class Doorman(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            await arriving.pass_through(invocation_context)

    runner = durable(service, payment(paying), plugins=[Doorman("doorman")])
    # A reply that does not name its question's event is judged only in its turn.
    reply = dataclasses.replace(await asked(runner), event_id=None).reply(True if is_a_repeat else "perhaps")
    if is_a_repeat:
        await run_turn(runner, KEY, reply)
    before = await statuses(url), (await service.get_session(**KEY)).events
    await crash(url, runner, await held_at(arriving, runner, reply, request_id="r"), arriving)
    assert await statuses(url) == [*before[0], "running"]
    replica = durable(service, runner.agent, plugins=[Doorman("doorman")])
    if is_sent_again:
        with pytest.raises(AlreadyAnsweredError if is_a_repeat else InvalidReplyError):
            await run_turn(replica, KEY, reply, request_id="r")
    else:
        await replica.recover()
    assert (await statuses(url), (await service.get_session(**KEY)).events) == before
    assert len(paying.keys) == is_a_repeat


async def test_a_resume_by_invocation_id_beside_the_live_run_repeats_nothing(url, service, session):
    gate = Gate()
    runner = durable(service, payment(gate, result=None))
    interrupt = await asked(runner)
    turn = await held_at(gate, runner, interrupt.reply(True))
    resume = asyncio.ensure_future(run_turn(runner, KEY, None, invocation_id=interrupt.invocation_id))
    await asyncio.sleep(0.2)
    gate.open()
    assert (await resume, len(gate.keys), await statuses(url)) == (await turn, 1, ["finished", "finished"])
    assert await run_turn(runner, KEY, None, invocation_id=interrupt.invocation_id) == []


def two_payments(gate, paid):
    def branch(id):
        def ask():
            yield RequestInput(interrupt_id=id, response_schema=bool)

        async def pay(ctx):
            paid.append(id)
            await gate.pass_through(ctx)
            return "paid"

        ask.__name__, pay.__name__ = f"ask_{id}", f"pay_{id}"
        return "START", ask, pay, join

    join = JoinNode(name="join")
    return Workflow(name="both", edges=[branch("1"), branch("2")])


async def test_two_approvers_of_parallel_interrupts_pay_once_each(url, service, session):
    gate, paid = Gate(), []
    runner = durable(service, two_payments(gate, paid))
    await run_turn(runner, KEY, "go")
    one, two = sorted((await list_interrupts(service)).items, key=lambda each: each.id)
    first = await held_at(gate, runner, one.reply(True))
    second = asyncio.ensure_future(run_turn(runner, KEY, two.reply(True)))
    await until_statuses(url, "finished", "running", "waiting")
    gate.open()
    await asyncio.gather(first, second)
    assert paid == ["1", "2"]


@either_runner
async def test_a_nodes_run_number_is_not_taken_for_an_interrupts_id(service, session, runner_for):
    runner = runner_for(service, two_payments(Gate(), []))
    await run_turn(runner, KEY, "go")
    [two] = [each for each in (await list_interrupts(service)).items if each.id == "2"]
    await run_turn(runner, KEY, two.reply(True))
    assert [each.id for each in (await list_interrupts(service)).items] == ["1"]


@pytest.mark.parametrize("rewound", [False, True])
async def test_a_nodes_own_run_id_does_not_end_an_interrupt_with_that_id(service, session, rewound):
    order, legal = (asks(id, node_path=f"w@1/child@order/{id}@1") for id in ("order", "legal"))
    rewind = [Event(actions={"rewind_before_invocation_id": "none"})] * rewound
    reply = Event(author="user", branch="child@order.legal@1", content=reply_to(legal, ok=True))
    await service.append_events(session, [order, legal, reply, *rewind])
    assert [each.id for each in (await list_interrupts(service)).items] == ["order"]


async def test_a_cancelled_payment_cannot_be_declined_afterwards(service, session):
    gate = Gate()
    runner = durable(service, payment(gate))
    interrupt = await asked(runner)
    turn = await held_at(gate, runner, interrupt.reply(True))
    await runner.cancel(**WHERE)
    await turn
    for again in (runner, plain(service, runner.agent)):
        with pytest.raises(AlreadyAnsweredError):
            await run_turn(again, KEY, interrupt.reply(False))
    assert len(gate.keys) == 1


@pytest.mark.parametrize(
    ("later", "corrects"),
    [
        ([{"error_code": "Boom"}], True),
        ([{"error_code": "Boom"}, {"node_path": "w@1/other@1", "output": 1}], True),
        ([{"error_code": "Boom", "invocation_id": "unrelated"}], False),
        ([{"error_code": adk.ABORTED}], False),
        ([{"error_code": "Boom"}, {"output": "paid on a retry"}], False),
    ],
    ids=["failed", "failed beside another node", "another turn failed", "aborted", "retried"],
)
async def test_only_a_failure_of_the_answers_own_run_allows_another_answer(service, session, later, corrects):
    def answer(ok):
        return Event(author="user", invocation_id="i", content=reply_to(question, ok=ok))

    question = asks("q", invocation_id="i")
    followed = [Event(**{"author": "w", "invocation_id": "i", "node_path": "w@1/pay@1"} | each) for each in later]
    await service.append_events(session, [question, answer(False), *followed])
    [outcome] = await asyncio.gather(service.append_event(session, answer(True)), return_exceptions=True)
    assert type(outcome) is (Event if corrects else AlreadyAnsweredError)


async def test_a_click_that_waited_does_not_answer_the_question_that_a_loop_asked_meanwhile(url, service, session):
    def ask():
        yield RequestInput(interrupt_id="review", response_schema=bool)

    def revise(node_input: bool):
        return Event(output=1, route="again")

    gate = Gate()
    runner = durable(service, Workflow(name="loop", edges=[("START", ask, revise), (revise, {"again": ask})]))
    reply = (await asked(runner)).reply(True)
    other = Workflow(name="other", edges=[("START", holding_node(gate))])
    holding = await held_at(gate, durable(service, other), "hold the session")
    clicks = asyncio.gather(*(run_turn(runner, KEY, reply) for _ in range(2)), return_exceptions=True)
    await until_statuses(url, "finished", "running", "waiting", "waiting")
    gate.open()
    await holding
    assert sorted(type(each).__name__ for each in await clicks) == ["OutdatedReplyError", "list"]


def holding_node(gate):
    async def hold(ctx):
        await gate.pass_through(ctx)

    return hold


class ShipsTwice(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        calls = [types.Part.from_function_call(name="ship", args={"n": n}) for n in (1, 2)]
        yield LlmResponse(content=types.ModelContent(calls if len(llm_request.contents) == 1 else "done"))


@either_runner
async def test_a_message_may_repeat_one_answer_beside_a_new_one(url, runner_for):
    def ship(n: int):
        shipped.append(n)
        return "sent"

    shipped = []
    async with ColumnSessionService(url) as service:
        await service.create_session(**KEY)
        agent = LlmAgent(name="ships", model=ShipsTwice(), tools=[FunctionTool(ship, require_confirmation=True)])
        runner = runner_for(service, agent)
        await run_turn(runner, KEY, "go")
        one, two = (await list_interrupts(service)).items
        await run_turn(runner, KEY, one.reply(True))
        with pytest.raises(AlreadyAnsweredError):
            await run_turn(runner, KEY, types.UserContent(one.reply(False).parts + two.reply(True).parts))
        both = types.UserContent(one.reply(True).parts + two.reply(True).parts)
        if adk.RELEASE >= (2, 17):
            await run_turn(runner, KEY, both)
        else:
            with pytest.raises(AlreadyAnsweredError):
                await run_turn(runner, KEY, both)
            await run_turn(runner, KEY, two.reply(True))
    assert sorted(shipped) == [1, 2]


async def test_a_reply_that_the_client_stored_itself_runs_once(url):
    gate = Gate()
    async with ColumnSessionService(url) as service:
        runner = durable(service, payment(gate, result=None), auto_create_session=True)
        interrupt = await asked(runner)
        stored = Event(author="user", invocation_id=interrupt.invocation_id, content=interrupt.reply(True))
        await service.append_event(await service.get_session(**KEY), stored)
        await run_turn(runner, KEY, interrupt.reply(True))
        with pytest.raises(AlreadyAnsweredError):
            await run_turn(runner, KEY, interrupt.reply(True))
    assert len(gate.keys) == 1


@pytest.mark.skipif(adk.RELEASE < (2, 17), reason="older releases may not mark restored events")
async def test_a_restored_history_is_not_guarded(url):
    from google.adk.events._internal_metadata import mark_restored

    question = asks("q")
    replies = [Event(author="user", content=reply_to(question, ok=ok)) for ok in (True, True, False)]
    async with ColumnSessionService(url) as service:
        session = await service.create_session(**KEY)
        for event in [question, *replies]:
            await service.append_event(session, mark_restored(event))
        with pytest.raises(AlreadyAnsweredError):
            await service.append_event(session, Event(author="user", content=reply_to(question, ok=False)))
