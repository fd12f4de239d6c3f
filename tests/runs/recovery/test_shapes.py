"""Agents at which a simpler recovery goes wrong. Wherever each is cut off, it ends as if it had not been."""

import asyncio
import datetime
import decimal
import time

import pydantic
import pytest
from google.adk.agents import BaseAgent, LoopAgent, SequentialAgent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.artifacts import InMemoryArtifactService
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event, RequestInput
from google.adk.plugins import BasePlugin
from google.adk.tools import BaseTool, FunctionTool, LongRunningFunctionTool, exit_loop
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import RetryConfig, node
from google.genai import types

from session_store import adk
from tests.runs.recovery.copies import Declined, Planned, Shape, World, agent, answer, call, flow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
STREAMING = {"run_config": RunConfig(streaming_mode=StreamingMode.SSE)}
SHAPES = []
shape = SHAPES.append


def doing(world, name):
    def step(node_input=None):
        world.effect(name, node_input if isinstance(node_input, str) else None)
        return name

    step.__name__ = name
    return step


def tool(world, name):
    def step():
        world.effect(name)
        return name

    step.__name__ = name
    return step


class Order(pydantic.BaseModel):
    amount: decimal.Decimal
    due: datetime.date


@shape
def state_changed_in_place(world):
    def add(tool_context):
        tool_context.state["cart"].append(30)
        return "added"

    def pay(tool_context):
        world.effect("pay", sum(tool_context.state["cart"]))
        return "paid"

    return Shape(agent(add, pay), state={"cart": [10]})


@shape
def temporary_state_that_is_kept(world):
    def quote(tool_context):
        tool_context.state["temp:discount"] = 20
        return "quoted"

    def pay(tool_context):
        world.effect("pay", 100 - tool_context.state.get("temp:discount", 0))
        return "paid"

    return Shape(agent(quote, pay), runner={"keep_secrets": True})


@shape
def values_that_are_not_json(world):
    def quote():
        return Order(amount="10.5", due="2027-01-01")

    def untyped(node_input):
        world.effect("untyped", repr(node_input))
        return node_input

    def typed(node_input: Order):
        world.effect("typed", node_input.amount * 2)
        return {7: 20}

    def by_number(node_input):
        world.effect("by number", 100 - node_input.get(7, 0))
        return "paid"

    return flow(quote, untyped, typed, by_number)


@shape
def an_effect_in_a_node_that_starts_others(world):
    async def boss(ctx):
        world.effect("charge", await ctx.run_node(node(lambda: 10, name="quote")))
        return "charged"

    return flow(node(boss, rerun_on_resume=True), doing(world, "ship"))


@shape
def a_custom_agent(world):
    class Mailer(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(author=self.name, invocation_id=ctx.invocation_id, content=types.ModelContent("sending"))
            world.effect("mail")

    return SequentialAgent(name="steps", sub_agents=[Mailer(name="mailer"), agent(tool(world, "ship"))])


@shape
def a_counter_in_a_custom_agent_inside_another(world):
    class Counter(BaseAgent):
        async def _run_async_impl(self, ctx):
            state = ctx.session.state
            state["count"] += 1
            yield Event(author=self.name, invocation_id=ctx.invocation_id, state={"count": state["count"]})
            world.effect("counted", state["count"])

    class Outer(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in self.sub_agents[0].run_async(ctx):
                yield event

    return Shape(Outer(name="outer", sub_agents=[Counter(name="counter")]), state={"count": 5})


@shape
def progress_before_a_payment(world):
    def charge():
        yield Event(message="Charging")
        yield Event(state={"step": 1})
        if ("charge",) not in world.effects:  # A generator has not finished with its output, and may run again.
            world.effect("charge")
        yield Event(output="receipt")

    return flow(charge, doing(world, "ship"))


@shape
def streaming(world):
    return Shape(agent(tool(world, "pay")), run=STREAMING)


@shape
def two_whole_answers_to_one_request(world):
    class Chatty(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            is_first = len(llm_request.contents) == 1
            yield answer("One moment" if is_first else "done")
            if is_first:
                yield answer(call("pay"))

    return Shape(agent(tool(world, "pay"), model=Chatty()), run=STREAMING)


@shape
def a_code_executor(world):
    class Executor(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            world.effect("code")
            return CodeExecutionResult(stdout="sent")

    coder = agent(plan=[[types.Part(text="```python\nmail()\n```")]], code_executor=Executor())
    return Shape(coder, runner={"artifact_service": InMemoryArtifactService()})


@shape
def plugins(world):
    class Meter(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            world.effect("quota")

        async def before_run_callback(self, *, invocation_context):
            return types.ModelContent("Out of credit") if ("pay",) in world.effects else None

        async def on_event_callback(self, *, invocation_context, event):
            world.effects.append(("audit",))

        async def after_run_callback(self, *, invocation_context):
            world.effect("bill")

    return Shape(agent(tool(world, "pay")), app={"plugins": [Meter("meter")]})


@shape
def callbacks_and_an_instruction_that_read_the_clock(world):
    def pay(stamp: str = ""):
        world.effect("pay")
        return "paid"

    def greet(callback_context):
        callback_context.state["visits"] = callback_context.state.get("visits", 0) + 1

    return agent(
        pay,
        instruction=lambda context: f"It is {time.time()}",
        before_agent_callback=greet,
        before_tool_callback=lambda tool, args, tool_context: args.update(stamp=str(time.time())),
        after_agent_callback=lambda callback_context: world.effect("audit"),
    )


@shape
def a_handled_error_of_a_tool(world):
    def pay():
        world.effect("pay")
        if world.effects.count(("pay",)) == 1:
            raise Declined("no funds")

    def on_error(tool, args, tool_context, error):
        return {"error": str(error)}

    return agent(pay, tool(world, "mail"), on_tool_error_callback=on_error)


@shape
def a_handled_error_of_a_node(world):
    def pay():
        world.effect("pay")
        raise Declined("no funds")

    async def boss(ctx):
        try:
            await ctx.run_node(node(pay))
        except Exception as error:
            return f"invoice after {getattr(error, 'error', error)!r}"

    return flow(node(boss, rerun_on_resume=True), doing(world, "ship"))


@shape
def a_fatal_error(world):
    def pay():
        world.effect("pay")
        raise Declined("no funds")

    return flow(doing(world, "reserve"), pay, doing(world, "ship"))


@shape
def retries(world):
    def flaky():
        world.effect("try")
        if world.effects.count(("try",)) < 3:
            raise Declined("later")
        return "paid"

    return flow(node(flaky, retry_config=RetryConfig(max_attempts=3, initial_delay=0.001)), doing(world, "ship"))


@shape
def a_timeout(world):
    async def slow():
        world.effect("slow")
        await asyncio.sleep(0 if world.effects.count(("slow",)) > 1 else 60)

    async def boss(ctx):
        try:
            return await ctx.run_node(node(slow, timeout=0.3))
        except Exception:
            return await ctx.run_node(node(doing(world, "fallback")))

    return flow(node(boss, rerun_on_resume=True), doing(world, "ship"))


@shape
def a_late_class_and_a_slow_toolset(world):
    class Late(BaseTool):
        async def run_async(self, *, args, tool_context):
            world.effect("late")
            return "ok"

        def _get_declaration(self):
            return types.FunctionDeclaration(name=self.name)

    class Remote(BaseToolset):
        async def get_tools(self, readonly_context=None):
            await asyncio.sleep(0.02)
            return [Late(name="late", description="")]

    return flow(doing(world, "reserve"), agent(Remote(), plan=[[call("late")]]), doing(world, "ship"))


@shape
def compaction_by_tokens(world):
    class Long(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=5000)
            yield answer(call("pay") if world.effects.count(("pay",)) < 3 else "done", usage_metadata=usage)

    class Summarizer(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            world.effect("summary")
            yield answer("so far")

    compaction = EventsCompactionConfig(
        compaction_interval=9,
        overlap_size=0,
        token_threshold=100,
        event_retention_size=1,
        summarizer=LlmEventSummarizer(llm=Summarizer()),
    )
    return Shape(agent(tool(world, "pay"), model=Long()), app={"events_compaction_config": compaction})


@shape
def an_agent_tool(world):
    inner = agent(tool(world, "pay"), tool(world, "mail"), name="payer")
    return agent(AgentTool(inner), plan=[[call("payer", request="pay")]])


@shape
def a_confirmed_tool_beside_a_plain_one(world):
    confirmed = FunctionTool(tool(world, "pay"), require_confirmation=True)
    return agent(lambda: "found", confirmed, plan=[[call("<lambda>"), call("pay")]])


@shape
def a_long_running_tool(world):
    return agent(LongRunningFunctionTool(tool(world, "job")))


@shape
def a_task_agent(world):
    worker = agent(
        tool(world, "pay"), name="worker", mode="task", plan=[[call("pay")], [call("finish_task", result="r")]]
    )
    return agent(sub_agents=[worker], plan=[[call("worker", request="pay")]])


@shape
def a_transfer_to_a_sequence_with_a_loop(world):
    loop = LoopAgent(name="loop", max_iterations=3, sub_agents=[agent(tool(world, "pay"), exit_loop, name="payer")])
    steps = SequentialAgent(name="steps", sub_agents=[loop, agent(tool(world, "ship"), name="shipper")])
    return agent(sub_agents=[steps], plan=[[call("transfer_to_agent", agent_name="steps")]])


@shape
def a_silent_node_before_two_approvals(world):
    def reserve():
        world.effect("reserve")

    def ask(name):
        def question():
            yield RequestInput(interrupt_id=name, response_schema=bool)

        return node(question, name=name)

    return flow(reserve, ask("manager"), ask("director"), doing(world, "pay"))


@pytest.mark.parametrize("resumable", [False, True], ids=["plain", "resumable"])
@pytest.mark.parametrize("make", SHAPES, ids=lambda make: make.__name__)
async def test_it_ends_as_a_whole_run(tmp_path, make, resumable):
    if (make.__name__, resumable, adk.RELEASE) == ("a_task_agent", True, (2, 0)):
        pytest.skip("it fails under ADK's own Runner too")
    world = World(tmp_path / "whole.db")
    whole = await world.play(make, resumable)
    assert whole.effects and len(set(whole.runs)) == 1
    for crashed in world.copies:
        # A workflow stores its checkpoint while its next node is running, so that node may be cut off too.
        in_flight = len(crashed.effects) - 1 if crashed.point == "after flow" else None
        outcome = await crashed.play(make, resumable)
        if in_flight is not None and len(outcome.effects) == len(whole.effects) + 1:
            del outcome.effects[in_flight]
        assert outcome == whole, crashed.point


async def test_a_node_that_returned_none_runs_once_through_two_approvals(tmp_path):
    [make] = [each for each in SHAPES if each.__name__ == "a_silent_node_before_two_approvals"]
    assert [name for name, *_ in (await World(tmp_path / "s.db").play(make)).effects] == ["reserve", "pay"]
