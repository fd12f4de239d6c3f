"""Runs that were cut off. The tests with real processes and signals are beside this file."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from google.adk import Runner, Workflow
from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.genai import types

from session_store import ColumnSessionService, DurableRunner, adk, idempotency_key
from session_store.errors import AlreadyAnsweredError
from session_store.operations import list_interrupts
from session_store.runs.attempts import Attempt
from tests.runs.support import Gate, asked, crash, durable, held_at, payment, statuses, until_statuses
from tests.servers import sql
from tests.support import KEY, run_turn


@pytest.fixture
async def cut_off(url, service, session):
    """A payment that was approved and then cut off: a new runner, the gate, the interrupt and the nodes that ran."""
    gate, seen = Gate(), []
    dying = durable(service, payment(gate, seen=seen))
    interrupt = await asked(dying)
    await crash(url, dying, await held_at(gate, dying, interrupt.reply(True)), gate)
    return durable(service, payment(gate, seen=seen)), gate, interrupt, seen


async def test_one_replica_finishes_it_and_only_the_cut_off_node_runs_again(url, cut_off):
    runner, gate, _, seen = cut_off
    async with ColumnSessionService(url) as other:
        replicas = [runner, durable(other, runner.agent), durable(other, runner.agent)]
        [run] = [run for claimed in await asyncio.gather(*(each.recover() for each in replicas)) for run in claimed]
    assert (run.status, run.attempts, run.number) == ("finished", 2, 2)
    assert (len(gate.keys), len(set(gate.keys)), seen) == (2, 1, ["reserve", None])
    assert await runner.recover() == []


async def test_another_apps_runner_leaves_it_alone(service, cut_off):
    assert await DurableRunner(app_name="other", node=cut_off[0].agent, session_service=service).recover() == []


async def test_one_line_recovers_in_the_background(url, cut_off):
    async with cut_off[0] as runner:
        runner.keep_recovering()
        await until_statuses(url, "finished", "finished")


@pytest.mark.parametrize("how", ["the same reply", "its invocation id"])
async def test_a_client_that_tries_again_takes_the_run_over_and_gets_its_events(url, cut_off, how):
    runner, gate, interrupt, _ = cut_off
    with pytest.raises(AlreadyAnsweredError):
        await run_turn(runner, KEY, interrupt.reply(False))
    if how == "the same reply":
        events = await run_turn(runner, KEY, interrupt.reply(True))
    else:
        events = await run_turn(runner, KEY, None, invocation_id=interrupt.invocation_id)
    assert "paid" in [event.output for event in events]
    assert (len(gate.keys), await statuses(url)) == (2, ["finished", "finished"])


async def test_a_plain_runner_may_send_the_reply_again_and_recovery_then_stays_out(service, cut_off):
    runner, gate, interrupt, _ = cut_off
    await run_turn(Runner(app_name="shop", node=runner.agent, session_service=service), KEY, interrupt.reply(True))
    assert (await runner.recover(), len(gate.keys)) == ([], 2)


async def test_a_new_message_first_finishes_the_abandoned_run(url, cut_off):
    runner, gate, _, seen = cut_off
    events = await run_turn(runner, KEY, "another purchase")
    assert "paid" not in [event.output for event in events]
    assert (seen, len(gate.keys), await statuses(url)) == (["reserve", None, "reserve"], 2, ["finished"] * 3)


async def test_a_run_that_is_cut_off_every_time_is_given_up(url, service, cut_off):
    runner, gate, interrupt, _ = cut_off
    for _ in range(2):
        gate.shut()
        dying = durable(service, runner.agent, max_attempts=3)
        recovering = asyncio.ensure_future(dying.recover())
        await gate.reached.wait()
        await crash(url, dying, recovering, gate)
    [run] = await durable(service, runner.agent, max_attempts=3).recover()
    assert (run.status, run.attempts, len(gate.keys), await runner.recover()) == ("given_up", 3, 3, [])
    assert (await run_turn(runner, KEY, interrupt.reply(True)))[-1].output == "paid"


class Model(BaseLlm):
    """Calls its tool once for each of the user's messages, and then answers."""

    model: str = "stub"
    calls: int = 0
    tool: str = "refund"
    arguments: dict = {}  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        self.calls += 1
        answered = any(part.function_response for part in llm_request.contents[-1].parts)
        part = (
            types.Part(text="done") if answered else types.Part.from_function_call(name=self.tool, args=self.arguments)
        )
        yield LlmResponse(content=types.ModelContent([part]))


def refunding_agent(gate, confirm=False):
    async def refund(tool_context):
        await gate.pass_through(tool_context)
        return "refunded"

    return LlmAgent(name="refunds", model=Model(), tools=[FunctionTool(refund, require_confirmation=confirm)])


def transferring(agent):
    return LlmAgent(
        name="desk", model=Model(tool="transfer_to_agent", arguments={"agent_name": agent.name}), sub_agents=[agent]
    )


ROOTS = {
    "chat": lambda agent: agent,
    "transfer": transferring,
    "workflow": lambda agent: Workflow(name="flow", edges=[("START", agent)]),
    "sequence": lambda agent: SequentialAgent(name="steps", sub_agents=[agent]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("confirm", [False, True], ids=["plain tool", "confirmed tool"])
@pytest.mark.parametrize(
    ("root", "resumable"),
    [(root, resumable) for root in ROOTS for resumable in (False, True) if root != "sequence" or resumable],
)
async def test_a_cut_off_tool_runs_again_under_the_same_key(sqlite_url, root, resumable, confirm):
    if confirm and root == "workflow" and adk.RELEASE < (2, 2):
        pytest.skip("these releases ask for the confirmation again, with no crash and on their own services too")
    gate = Gate()
    agent = refunding_agent(gate, confirm)
    app = App(
        name="shop", root_agent=ROOTS[root](agent), resumability_config=ResumabilityConfig(is_resumable=resumable)
    )
    async with ColumnSessionService(sqlite_url) as service:
        dying = DurableRunner(app=app, session_service=service, auto_create_session=True)
        message = (await asked(dying)).reply(True) if confirm else "go"
        await crash(sqlite_url, dying, await held_at(gate, dying, message), gate)
        await service.append_event(await service.get_session(**KEY), Event(author="user", state={"crm": 1}))
        runner = DurableRunner(app=app, session_service=service)
        [run] = await runner.recover()
        events = (await service.get_session(**KEY)).events
        assert (run.status, len(gate.keys), len(set(gate.keys))) == ("finished", 2, 1)
        assert [e.content.parts[0].text for e in events if e.content and e.content.parts][-1] == "done"
        assert (await list_interrupts(service)).items == []

        await run_turn(runner, KEY, "again")
        if confirm:
            await run_turn(runner, KEY, (await list_interrupts(service)).items[0].reply(True))
        assert (len(gate.keys), len(set(gate.keys))) == (3, 2)


@pytest.mark.parametrize("confirm", [False, True], ids=["answered", "waiting for a confirmation"])
@pytest.mark.parametrize("root", ["chat", "transfer", "workflow"])
async def test_a_run_that_was_cut_off_after_its_last_event_does_nothing_again(sqlite_url, root, confirm, monkeypatch):
    gate = Gate()
    agent = refunding_agent(gate, confirm)
    async with ColumnSessionService(sqlite_url) as service:
        app = App(name="shop", root_agent=ROOTS[root](agent))
        runner = DurableRunner(app=app, session_service=service, auto_create_session=True)
        with monkeypatch.context() as patch:
            patch.setattr(Attempt, "settle", AsyncMock())
            await run_turn(runner, KEY, "go")
        before = agent.model.calls, len(gate.keys), (await list_interrupts(service)).items
        await sql(sqlite_url, "UPDATE store_runs SET lease_until = 0")
        assert [run.status for run in await runner.recover()] == ["finished"]
        assert (agent.model.calls, len(gate.keys), (await list_interrupts(service)).items) == before


async def test_a_key_differs_for_each_pass_of_a_loop_and_each_effect(service, session):
    keys = []

    def charge(ctx):
        keys.extend([idempotency_key(ctx), idempotency_key(ctx, "receipt")])
        return Event(output=1, route="again" if len(keys) % 4 else "done")

    def end():
        return "end"

    runner = durable(
        service, Workflow(name="loop", edges=[("START", charge), (charge, {"again": charge, "done": end})])
    )
    for _ in range(2):
        await run_turn(runner, KEY, "go")
    assert len(keys) == len(set(keys)) == 8
