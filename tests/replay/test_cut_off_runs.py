"""`check-resume` judges a cut-off run by its journal. Each verdict is held against what recovery then does."""

import asyncio
import contextlib

import pytest
from google.adk import Workflow
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from google.adk.workflow import FunctionNode
from google.genai import types

from session_store import ColumnSessionService, DurableRunner, adk
from session_store.replay import Verdict, check_resume
from tests.generated import Observer, build, generate, run_options
from tests.generated.agents import SlowToolset
from tests.legacy.support import table_names
from tests.replay.mutating import Tripwire
from tests.replay.support import Model, found, work
from tests.runs.support import WHERE, Gate, crash, durable, held_at, statuses
from tests.servers import sql
from tests.support import KEY


def step(name, gate=None):
    async def body(ctx, node_input=None):
        work.append(name)
        if gate:
            await gate.pass_through(ctx)
        return name

    return FunctionNode(func=body, name=name)


def flow(gate, reserve="reserve", pay="pay", more=(), name="order"):
    return Workflow(name=name, edges=[("START", step(reserve), step(pay, gate), step("ship"), *map(step, more))])


def dynamic(gate, amount=5):
    async def order(ctx):
        await ctx.run_node(step("reserve"), amount)
        work.append("its own work")
        await gate.pass_through(ctx)
        return await ctx.run_node(step("ship"))

    return Workflow(name="order", edges=[("START", FunctionNode(func=order, rerun_on_resume=True))])


def cashier(gate, tool="pay", toolset=False):
    async def pay(tool_context):
        work.append("pay")
        await gate.pass_through(tool_context)
        return "paid"

    pay.__name__ = tool
    tools = [FunctionTool(pay)]
    return LlmAgent(name="cashier", model=Model(calls={"pay": {}}), tools=[SlowToolset(tools)] if toolset else tools)


async def cut_off(url, service, build):
    dying = durable(service, build(gate := Gate()))
    await crash(url, dying, await held_at(gate, dying, "go"), gate)
    work.clear()


@pytest.mark.parametrize(
    ("build", "change", "verdict", "cause"),
    [
        (flow, {}, Verdict.RESUMES, "at node order > node pay"),
        (flow, {"more": ["mail"]}, Verdict.RESUMES, "at node order > node pay"),
        (flow, {"reserve": "hold"}, Verdict.FAILS, "no longer has reserve"),
        (flow, {"pay": "charge"}, Verdict.FAILS, "no longer has pay"),
        (flow, {"name": "orders"}, Verdict.FAILS, "no longer has order"),
        (dynamic, {}, Verdict.RESUMES, "at node order > node order"),
        (cashier, {}, Verdict.RESUMES, "tool pay"),
        (cashier, {"toolset": True}, Verdict.RESUMES, "tool pay"),
        (cashier, {"tool": "charge"}, Verdict.FAILS, "no longer has the tool pay"),
    ],
    ids=lambda value: value.__name__ if callable(value) else str(value),
)
async def test_a_deploy_over_a_cut_off_run(sqlite_url, build, change, verdict, cause):
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY)
        await cut_off(sqlite_url, service, build)
        judged, why = found(await check_resume(build(Gate(), **change), sqlite_url))
        assert (judged, cause in why) == (verdict, True), why
        async with durable(service, build(Gate(), **change)) as runner:
            await runner.recover()
    assert (await statuses(sqlite_url) == ["finished"]) == (verdict is Verdict.RESUMES)


async def test_code_that_asks_for_another_node_than_in_the_journal_would_fail(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY)
        await cut_off(sqlite_url, service, dynamic)
    verdict, cause = found(await check_resume(dynamic(Gate(), amount=6), sqlite_url))
    assert (verdict, "does not reach" in cause) == (Verdict.FAILS, True)


async def test_nothing_is_written_to_the_source(url, service, session):
    await cut_off(url, service, flow)
    tables = sorted(await table_names(url))
    before = [await sql(url, f"SELECT * FROM {table}") for table in tables]
    assert (await check_resume(flow(Gate()), url, strict=True)).counts == {Verdict.RESUMES: 1}
    assert (await check_resume(flow(Gate(), pay="charge"), url)).counts == {Verdict.FAILS: 1}
    assert [await sql(url, f"SELECT * FROM {table}") for table in tables] == before

    await sql(url, "DELETE FROM store_journal")
    verdict, cause = found(await check_resume(flow(Gate()), url))
    assert (verdict, "has no journal" in cause) == (Verdict.NOT_JUDGED, True)


class Countdown(Observer):
    def __init__(self, effects):
        self.left, self.loop, self.is_over = effects, asyncio.get_running_loop(), asyncio.Event()

    def effect(self, name, key, **arguments):
        self.left -= 1
        if self.left == 0:
            self.loop.call_soon_threadsafe(self.is_over.set)


@pytest.mark.skipif(adk.RELEASE < (2, 11), reason="the earliest releases cannot run all of these shapes")
@pytest.mark.parametrize(
    "seeds", [[*range(14), 27, 49], pytest.param(range(16, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
async def test_a_generated_agent_resumes_on_its_own_code(sqlite_url, seeds):
    judged, faults = 0, []
    async with ColumnSessionService(sqlite_url) as service:
        for seed in seeds:
            case, name = generate(seed, without=["fatal", "few_model_calls"]), f"app{seed}"
            state, messages, run_config, options = run_options(case)
            await service.create_session(app_name=name, **WHERE, state=state)
            app = build(case, countdown := Countdown(1 + seed % 4), name)
            async with DurableRunner(app=app, session_service=service, shutdown_seconds=0, **options) as runner:
                await runner.start(**WHERE, new_message=types.UserContent(messages[0]), run_config=run_config)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(countdown.is_over.wait(), 0.5)
            if (await runner.get_run(**WHERE)).status == "abandoned":
                report = await check_resume(build(case, tripwire := Tripwire(), name), sqlite_url, app_name=name)
                judged += 1
                touched = [each for each in tripwire.touched if not each.startswith("tool_with_nodes")]
                if report.counts != {Verdict.RESUMES: 1} or touched:
                    faults.append((seed, touched, report.lines()))
    assert (faults, judged > len(seeds) / 3) == ([], True)
