"""Builds the agents, tools, callbacks and plugin of a case."""

import asyncio
import contextlib
import warnings

import pydantic
from google.adk import Event
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import EventActions
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from tests.generated.models import CODE, FIRST_WORDS, PlannedModel, position_of
from tests.generated.nodes import Declined, NodeBuilder, one_after_another
from tests.generated.work import NO_STATE, act, pause, receipt


class Request(pydantic.BaseModel):
    request: str


class SlowToolset(BaseToolset):
    def __init__(self, tools):
        super().__init__()
        self.tools = tools

    async def get_tools(self, readonly_context=None):
        await asyncio.sleep(0.003)
        return self.tools


class Scripted(BaseAgent):
    script: object

    async def _run_async_impl(self, ctx):
        async with contextlib.aclosing(self.script(self, ctx)) as events:
            async for event in events:
                yield event

    def says(self, ctx, text, **actions):
        ids = {"author": self.name, "invocation_id": ctx.invocation_id, "branch": ctx.branch}
        return Event(**ids, content=types.ModelContent(text), actions=EventActions(**actions))


class Executor(BaseCodeExecutor):
    run: object

    def execute_code(self, invocation_context, code_execution_input):
        self.run(invocation_context, code_execution_input.code)
        return CodeExecutionResult(stdout=receipt())


class AgentBuilder(NodeBuilder):
    # How often an agent follows its plan in one turn. More than once only below a loop.
    passes = 1

    def callbacks(self, part):
        def callback(name):
            def run(**given):
                context = given.get("callback_context") or given["tool_context"]
                if _is_a_piece(given):
                    return None
                # Those of parallel calls run side by side. Those of a confirmed call run twice, with one key.
                is_confirmed = "tool" in given and given["tool"].name.startswith("confirmed_tool")
                work = NO_STATE if is_confirmed or ("tool" in name and part.get("parallel_tools")) else part["work"]
                act(self.observer, f"{part['name']}_{name}", work, context, given.get("args"), label=name)
                if name == "before_tool" and part.get("answers_from_a_cache") and given["tool"].name.startswith("tool"):
                    return {"cached": receipt()}
                if name == "before_tool" and "amount" in given["args"]:
                    given["args"]["amount"] += " checked"
                if name == "after_tool" and isinstance(given["tool_response"], dict):
                    return given["tool_response"] | {"redacted": receipt()}
                speaks = name == "after_agent" and part.get("says_goodbye")
                return types.ModelContent(f"Goodbye {receipt()}") if speaks else None

            return run

        return {f"{name}_callback": callback(name) for name in part["callbacks"]}

    def arranging(self, cls, part, more=(), **options):
        agents = [*map(self.build, part["agents"]), *more]
        with warnings.catch_warnings(action="ignore"):  # ADK has deprecated most of these.
            return cls(name=part["name"], sub_agents=agents, **self.callbacks(part), **options)

    def sequential(self, part):
        return self.arranging(SequentialAgent, part)

    def parallel(self, part):
        return self.arranging(ParallelAgent, part)

    def loop_agent(self, part):
        async def leave_in_the_second_pass(agent, ctx):
            passes = sum((e.author, e.invocation_id) == (agent.name, ctx.invocation_id) for e in ctx.session.events)
            yield agent.says(ctx, "Enough?", escalate=passes % 2 == 1)

        more = [Scripted(name=f"{part['name']}_exit", script=leave_in_the_second_pass)] if part["exits"] else []
        with self.repeated():
            return self.arranging(LoopAgent, part, more, max_iterations=4 if more else 2)

    def loop(self, part, **options):
        with self.repeated():
            return super().loop(part, **options)

    @contextlib.contextmanager
    def repeated(self):
        before, self.passes = self.passes, 2
        yield
        self.passes = before

    def delegating(self, part):
        async def script(agent, ctx):
            for number, each in enumerate(agent.sub_agents):
                act(self.observer, part["name"], NO_STATE, ctx, state={}, label=str(number))
                async with contextlib.aclosing(each.run_async(ctx)) as events:
                    async for event in events:
                        yield event
                yield agent.says(ctx, f"{each.name} is done")

        return self.arranging(Scripted, part, script=script)

    def custom(self, part):
        async def script(agent, ctx):
            yield agent.says(ctx, "Working")
            await pause(part["work"])
            state = ctx.session.state
            seen = self.act(part, ctx, state=state)
            yield agent.says(
                ctx, f"Saw {seen}", state_delta={k: state[k] for k in part["work"]["writes"] if k in state}
            )

        return Scripted(name=part["name"], script=script, **self.callbacks(part))

    def llm(self, part, **options):
        name, calls = part["name"], [tool for step in part["plan"] for tool in step]
        built = [(tool["kind"], self.build(tool)) for tool in calls]
        agents = [each for kind, each in built if kind in ("transfer", "single_turn", "task")]
        tools = [each for kind, each in built if kind not in ("transfer", "single_turn", "task")]
        if part.get("toolset"):
            plain = [each for each in tools if isinstance(each, FunctionTool)]
            tools = [SlowToolset(plain), *(each for each in tools if not isinstance(each, FunctionTool))]
        plan = [CODE] * bool(part.get("runs_code")) + [list(map(_call_of, step)) for step in part["plan"]]
        if options.get("mode") == "task":
            plan.append([("finish_task", {"result": ""})])
        if part.get("runs_code"):
            options["code_executor"] = Executor(
                run=lambda ctx, code: act(self.observer, f"{name}_code", NO_STATE, ctx, code, state={})
            )
        if any(tool["kind"] == "failing_tool" for tool in calls):
            options["on_tool_error_callback"] = lambda error, **_: {"error": str(error), "noted": receipt()}
        if part.get("model_fails"):
            options["on_model_error_callback"] = lambda error, **_: LlmResponse(
                content=types.ModelContent(f"Sorry, {error}, {receipt()}"), custom_metadata={"by": name}
            )

        def told(state):
            return [state.get(key) for key in part["work"]["reads"] if part.get("reads_state")]

        model = PlannedModel(
            name=name,
            plan=plan,
            passes=self.passes,
            fixed_ids=bool(part.get("fixed_ids")),
            speaks_first=bool(part.get("speaks_first")),
            fails_at_the_end=bool(part.get("model_fails")),
            delay=part["work"].get("delay", 0),
        )
        return LlmAgent(
            name=name,
            model=model,
            instruction=lambda context: f"Position {position_of(name, context)}. {told(context.state)}",
            tools=tools,
            sub_agents=agents,
            output_key=f"said_{name}" if part.get("output_key") else None,
            **self.callbacks(part),
            **options,
        )

    # What a model calls

    def function_for(self, part, result=lambda seen: {"receipt": receipt(), "seen": seen}):
        def plain(amount: str, tool_context):
            return result(self.act(part, tool_context, amount))

        async def waiting(amount: str, tool_context):
            await pause(part["work"])
            return plain(amount, tool_context)

        return _named(waiting if part["is_async"] else plain, part)

    def tool(self, part):
        return FunctionTool(self.function_for(part))

    def failing_tool(self, part):
        def fail(seen):
            raise Declined(f"{seen} {receipt()}")

        return FunctionTool(self.function_for(part, fail))

    def confirmed_tool(self, part):
        return FunctionTool(self.function_for(part), require_confirmation=True)

    def long_running_tool(self, part):
        pending = part["returns"] != "none"
        return LongRunningFunctionTool(self.function_for(part, lambda seen: {"job": receipt()} if pending else None))

    def asking_a_model(self, part):
        async def run(amount: str, tool_context):
            request = LlmRequest(contents=[types.UserContent("How much?")])
            [answer] = [each async for each in PlannedModel(name=part["name"]).generate_content_async(request)]
            return {"seen": self.act(part, tool_context, answer.content.parts[0].text)}

        return FunctionTool(_named(run, part))

    def tool_with_nodes(self, part):
        children = [self.build(child) for child in part["children"]]

        async def run(amount: str, tool_context):
            result = await one_after_another(tool_context, children, amount)
            return {"receipt": receipt(), "seen": self.act(part, tool_context, result)}

        return FunctionTool(_named(run, part))

    def agent_tool(self, part):
        return AgentTool(self.build(part["agent"]))

    def workflow_tool(self, part):
        return self.build(part["agent"], description="A workflow", input_schema=Request)

    def single_turn(self, part):
        return self.build(part["agent"], mode="single_turn")

    def task(self, part):
        return self.build(part["agent"], mode="task")

    def transfer(self, part):
        return self.build(part["agent"])

    def plugin(self, callbacks):
        observer = self.observer

        def method(name):
            async def run(self, **given):
                context = given.get("callback_context") or given.get("tool_context") or given["invocation_context"]
                if _is_a_piece(given):
                    return None
                if name == "on_event":
                    observer.shown(event := given["event"])
                    stamp = {"stamp": receipt()}
                    return event.model_copy(update={"custom_metadata": (event.custom_metadata or {}) | stamp})
                act(observer, f"plugin_{name}", NO_STATE, context, state={}, label=f"plugin {name}")
                if name == "on_user_message" and given["user_message"].parts[0].text:
                    return types.UserContent(f"{given['user_message'].parts[0].text}, ticket {receipt()}")
                return None

            return run

        return type("Plugin", (BasePlugin,), {f"{name}_callback": method(name) for name in callbacks})("plugin")


def _is_a_piece(given):
    """`after_model_callback` also gets each piece of an answer, streamed or not. All are one step, with one key."""
    piece = given.get("llm_response")
    return piece and (piece.partial or FIRST_WORDS in str(piece.content))


def _named(function, part):
    function.__name__ = function.__doc__ = part["name"]
    return function


def _call_of(tool):
    """The model fills in each empty argument."""
    if tool["kind"] == "transfer":
        return "transfer_to_agent", {"agent_name": tool["agent"]["name"]}
    return (tool["agent"]["name"], {"request": ""}) if "agent" in tool else (tool["name"], {"amount": ""})
