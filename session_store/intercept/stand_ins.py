"""Puts stand-ins in the place of models, tools and nodes, including those that a run creates as it goes."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import AsyncGenerator, Callable, Collection
from typing import Any, NoReturn

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode, FunctionNode

from session_store.adk import execution
from session_store.intercept.wrapping import wrap

# ADK's own tools that only steer the run. They do run.
STEERING_TOOLS = frozenset({"transfer_to_agent", "exit_loop", "set_model_response", "finish_task"})
_LOCAL_AGENTS = (BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent)
# With stand-ins, a run that can move has moved within so many turns of the event loop.
_LOOP_TURNS = 300
_BUSY_SECONDS = 2

_tool_call: contextvars.ContextVar[tuple[Any, dict[str, Any], Any]] = contextvars.ContextVar("session_store_tool_call")


class StandIns:
    """Decides what each stand-in does. It is in effect wherever `current` holds it."""

    run_tools = False
    run_models = False

    def __init__(self) -> None:
        # Nodes as `name@run`, that ADK has taken from the history in place of running them.
        self.replayed: set[str] = set()
        # The paths of the nodes that ADK has started.
        self.entered: set[str] = set()
        # How many of the user's own nodes are running for real, and may be waiting for something.
        self.busy = 0
        # The context of each model request on its way to the stand-in, by the request's id.
        self.askers: dict[int, Any] = {}

    async def cannot_stand_in(self, reason: str) -> NoReturn:
        """Ends the run, which would otherwise do real work."""
        raise NotImplementedError

    async def model_answer(self, context: Any, tool_names: Collection[str]) -> LlmResponse:
        raise NotImplementedError

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> Any:
        raise NotImplementedError

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        """The tools that the record shows this agent to have, and whether each is long-running."""
        raise NotImplementedError

    def runs_for_real(self, node: Any, context: Any) -> bool:
        """For an agent, or a node that does work of its own."""
        raise NotImplementedError

    def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        raise NotImplementedError

    def remote_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        raise NotImplementedError


current: contextvars.ContextVar[StandIns | None] = contextvars.ContextVar("session_store_stand_ins", default=None)


def _hook(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    wrap(owner, name, current, replacement)


def install() -> None:
    execution.require_as_expected()
    _hook(LlmAgent, "canonical_model", _model)
    _hook(LlmAgent, "canonical_live_model", _model)
    _hook(BaseToolset, "get_tools_with_prefix", _tools_of_toolset)
    _hook(FunctionTool, "run_async", _run_tool)
    _hook(FunctionTool, execution.TOOL_FUNCTION_CALL, _call_function)
    _hook(BaseNode, "run", _run_node)
    _hook(execution.class_that_orders_resumed_nodes(), "wait", _wait_for_turn)


class Hooks(BasePlugin):
    """Hooks the classes that only show up during a run. It answers nothing itself, as that would skip callbacks."""

    def __init__(self) -> None:
        super().__init__("session_store_replay")

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Any) -> None:
        stand_ins = current.get()
        assert stand_ins
        if any(each.__module__.startswith("google.adk.") and _is_remote(each) for each in type(agent).__mro__):
            _hook(type(agent), execution.AGENT_BODY, _run_remote_agent)
        for toolset in getattr(agent, "tools", None) or ():
            if isinstance(toolset, BaseToolset):
                _hook(type(toolset), "process_llm_request", _prepare_toolset)
                _hook(type(toolset), "get_auth_config", _auth_of_toolset)
        executor = getattr(agent, "code_executor", None)
        if executor and not isinstance(executor, BuiltInCodeExecutor) and not stand_ins.run_tools:
            await stand_ins.cannot_stand_in(f"agent {agent.name} has a code executor, which is not run")

    async def before_model_callback(self, *, callback_context: Any, llm_request: LlmRequest) -> None:
        if stand_ins := current.get():
            stand_ins.askers[id(llm_request)] = callback_context

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Any) -> None:
        _hook(type(tool), "run_async", _run_tool)


def _is_remote(kind: type) -> bool:
    return issubclass(kind, BaseAgent) and execution.AGENT_BODY in vars(kind) and kind not in _LOCAL_AGENTS


def _run_remote_agent(stand_ins: StandIns, original: Any, agent: Any, invocation: Any) -> Any:
    return original(agent, invocation) if stand_ins.run_models else stand_ins.remote_events(agent, invocation)


class _RecordedModel(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        stand_ins = current.get()
        assert stand_ins
        if (asker := stand_ins.askers.pop(id(llm_request), None)) is None:
            await stand_ins.cannot_stand_in("the code asks a model outside the session, with no record")
        yield await stand_ins.model_answer(asker, llm_request.tools_dict.keys())


def _model(stand_ins: StandIns, original: Any, agent: Any) -> Any:
    if stand_ins.run_models:
        return original(agent)
    while agent and not getattr(agent, "model", None):
        agent = agent.parent_agent
    # Built-in tools look at the model's name, so it stays.
    return _RecordedModel(model=getattr(agent.model, "model", agent.model) if agent else "gemini-2.5-flash")


class _RecordedTool(BaseTool):
    async def process_llm_request(self, *, tool_context: Any, llm_request: LlmRequest) -> None:
        llm_request.tools_dict.setdefault(self.name, self)

    async def run_async(self, *, args: dict[str, Any], tool_context: Any) -> Any:
        stand_ins = current.get()
        assert stand_ins
        return await stand_ins.tool_result(self, args, tool_context)


async def _tools_of_toolset(stand_ins: StandIns, original: Any, toolset: Any, readonly_context: Any = None) -> Any:
    """Listing a toolset may connect to it, so it is taken to hold what the agent called and has nowhere else."""
    if stand_ins.run_tools:
        return await original(toolset, readonly_context)
    agent = execution.invocation_of(readonly_context).agent
    own = {getattr(tool, "name", None) or getattr(tool, "__name__", None) for tool in agent.tools} | STEERING_TOOLS
    first = next((tool for tool in agent.tools if isinstance(tool, BaseToolset)), toolset)
    return [
        _RecordedTool(name=name, description="", is_long_running=long_running)
        for name, long_running in stand_ins.called_tools(agent.name).items()
        if name not in own and toolset is first
    ]


async def _prepare_toolset(stand_ins: StandIns, original: Any, toolset: Any, **options: Any) -> None:
    if stand_ins.run_tools:
        await original(toolset, **options)


def _auth_of_toolset(stand_ins: StandIns, original: Any, toolset: Any) -> Any:
    return original(toolset) if stand_ins.run_tools else None


def _tool_runs_for_real(stand_ins: StandIns, tool: Any) -> bool:
    of_adk = getattr(tool, "func", type(tool)).__module__.startswith("google.adk.")
    if (of_adk and tool.name in STEERING_TOOLS) or execution.runs_a_node(tool):
        return True
    # The record holds no answers of the model inside an AgentTool.
    return stand_ins.run_tools and (stand_ins.run_models or not isinstance(tool, AgentTool))


async def _run_tool(stand_ins: StandIns, original: Any, tool: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
    if _tool_runs_for_real(stand_ins, tool):
        return await original(tool, args=args, tool_context=tool_context)
    func = getattr(tool, "func", None)
    if (
        type(tool).run_async is not FunctionTool.run_async
        or inspect.isgeneratorfunction(func)
        or inspect.isasyncgenfunction(func)
    ):
        return await stand_ins.tool_result(tool, args, tool_context)
    # ADK checks the arguments and asks for confirmation as it always does. Only the function itself is left out.
    token = _tool_call.set((tool, args, tool_context))
    try:
        return await original(tool, args=args, tool_context=tool_context)
    finally:
        _tool_call.reset(token)


async def _call_function(stand_ins: StandIns, original: Any, tool: Any, target: Any, *rest: Any, **options: Any) -> Any:
    call = _tool_call.get(None)
    if call and call[0] is tool and target is tool.func:
        return await stand_ins.tool_result(*call)
    return await original(tool, target, *rest, **options)


def reruns_its_body(node: Any) -> bool:
    """Whether the node's own code is written to run again on resume. ADK also sets the flag for its own gates."""
    gated = any(getattr(node, name, None) for name in ("require_confirmation", "auth_config", "tool"))
    return bool(node.rerun_on_resume) and not gated


async def _run_node(
    stand_ins: StandIns, original: Any, node: Any, *, ctx: Any, node_input: Any
) -> AsyncGenerator[Event, None]:
    is_own_code = False
    stand_ins.entered.add(ctx.node_path)
    if execution.only_arranges(node):
        events = original(node, ctx=ctx, node_input=node_input)
    elif stand_ins.runs_for_real(node, ctx):
        events, is_own_code = original(node, ctx=ctx, node_input=node_input), True
    elif execution.is_plain_function(node):
        events = original(_without_its_function(stand_ins, node, ctx), ctx=ctx, node_input=node_input)
    else:
        events = stand_ins.node_events(node, ctx)
    stand_ins.busy += is_own_code
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                yield event
    finally:
        stand_ins.busy -= is_own_code


def _without_its_function(stand_ins: StandIns, node: FunctionNode, context: Any) -> FunctionNode:
    async def stand_in(**_: Any) -> AsyncGenerator[Event, None]:
        async for event in stand_ins.node_events(node, context):
            yield event

    return execution.with_function(node, stand_in)


async def _wait_for_turn(stand_ins: StandIns, original: Any, barrier: Any, key: str) -> None:
    """ADK hands out finished nodes in their recorded order, and waits 15 s for one that the code no longer reaches."""
    if (turn := barrier.events.get(key)) is None:
        return
    for _ in range(_LOOP_TURNS):
        if not turn.is_set():
            await asyncio.sleep(0)
    if stand_ins.busy > 1 and not turn.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(turn.wait(), _BUSY_SECONDS)
    if not turn.is_set():
        raise RuntimeError(f"Replay divergence: {key} waits for a recorded node that this code does not reach.")
    stand_ins.replayed.add(key)
