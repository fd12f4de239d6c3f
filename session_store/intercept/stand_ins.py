"""Puts stand-ins in the place of models, tools and nodes, also of classes that are defined later.

They stand inside the steps that `steps` marks out, so the callbacks around them still run.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Collection
from typing import Any, NoReturn

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.events import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode, FunctionNode

from session_store.adk import execution
from session_store.adk.steps import MODEL_CALL
from session_store.intercept import isolation, trial
from session_store.intercept.node_code import ADKS_AGENTS
from session_store.intercept.wrapping import wrap, wrap_in_subclasses

# ADK's own tools that only steer the run. They do run.
STEERING_TOOLS = frozenset({"transfer_to_agent", "exit_loop", "set_model_response", "finish_task"})
# With stand-ins, a run that can move has moved within so many turns of the event loop.
LOOP_TURNS = 300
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
        # For each request that ADK is about to send to a model, by its id: the request, and the agent's invocation.
        self.askers: dict[int, tuple[LlmRequest, Any]] = {}

    def cannot_stand_in(self, reason: str) -> BaseException:
        """Ends the run, which would otherwise do real work. The caller raises the result."""
        raise NotImplementedError

    async def model_answers(self, invocation: Any, tool_names: Collection[str]) -> list[LlmResponse]:
        raise NotImplementedError

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> Any:
        raise NotImplementedError

    def code_result(self, invocation: Any) -> Any:
        raise NotImplementedError

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        """The tools that the record shows this agent to have, and whether each is long-running."""
        raise NotImplementedError

    def arranges(self, node: Any, path: str) -> bool:
        """Whether a node, or a custom agent, runs because it starts others."""
        raise NotImplementedError

    def enters(self, node: Any, context: Any) -> bool:
        """Whether a node runs. An agent that does still meets the stand-ins for its parts."""
        return isinstance(node, BaseAgent) or self.arranges(node, context.node_path)

    def lets_tool_run(self, tool: Any) -> bool:
        of_adk = getattr(getattr(tool, "func", type(tool)), "__module__", "").startswith("google.adk.")
        return (of_adk and tool.name in STEERING_TOOLS) or execution.runs_a_node(tool)

    def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        raise NotImplementedError

    def agent_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        """For a remote agent, or a custom one that starts no other."""
        raise NotImplementedError


current: contextvars.ContextVar[StandIns | None] = contextvars.ContextVar("session_store_stand_ins", default=None)
isolation.carried.append(current)


def install() -> None:
    execution.require_as_expected()
    _wrap_once()
    trial.install_and_try()
    isolation.install()


@functools.cache
def _wrap_once() -> None:
    def hook(owner: type, name: str, replacement: Callable[..., Any], wrapping: Any = wrap_in_subclasses) -> None:
        wrapping(owner, name, current, replacement)

    hook(LlmAgent, "canonical_model", _model, wrap)
    hook(LlmAgent, "canonical_live_model", _model, wrap)
    hook(*MODEL_CALL, _note_the_asker, wrap)
    hook(BaseLlm, "generate_content_async", _ask_model)
    hook(BaseLlm, "connect", _connect_to_model)
    hook(BaseToolset, "get_tools_with_prefix", _tools_of_toolset)
    hook(BaseToolset, "process_llm_request", _prepare_toolset)
    hook(BaseToolset, "get_auth_config", _auth_of_toolset)
    hook(BaseTool, "run_async", _run_tool)
    hook(FunctionTool, execution.TOOL_FUNCTION_CALL, _call_function, wrap)
    hook(BaseCodeExecutor, "execute_code", _execute_code)
    hook(BaseAgent, execution.AGENT_BODY, _run_agents_code)
    hook(BaseAgent, execution.TRANSFER_DESCRIPTION, _describe_agent)
    hook(BaseNode, "run", _run_node, wrap)
    hook(execution.class_that_orders_resumed_nodes(), "wait", _wait_for_turn, wrap)


_ADKS_AGENT_CODE = {inspect.unwrap(getattr(each, execution.AGENT_BODY)) for each in ADKS_AGENTS}


def _run_agents_code(stand_ins: StandIns, original: Any, agent: Any, *arguments: Any, **options: Any) -> Any:
    [invocation] = [*arguments, *options.values()][:1]
    if inspect.unwrap(original) in _ADKS_AGENT_CODE or stand_ins.arranges(agent, agent.name):
        return original(agent, *arguments, **options)
    own_classes = (each for each in type(agent).__mro__ if each not in BaseAgent.__mro__)
    is_remote = any(each.__module__.startswith("google.adk.") for each in own_classes)
    if stand_ins.run_models if is_remote else stand_ins.run_tools:
        return isolation.unguarded(original(agent, *arguments, **options))
    return stand_ins.agent_events(agent, invocation)


async def _describe_agent(stand_ins: StandIns, original: Any, agent: Any, *arguments: Any) -> Any:
    if not stand_ins.run_models:
        return agent.description
    with isolation.guarded(None):
        return await original(agent, *arguments)


# Models


class _NamedModel(BaseLlm):
    """Takes the place of a model that is given by its name, whose client may need a key or a package."""

    def generate_content_async(self, llm_request: LlmRequest, stream: bool = False) -> NoReturn:
        raise RuntimeError("This model was made for a replay, and cannot be asked outside it.")


def _model(stand_ins: StandIns, original: Any, agent: Any) -> Any:
    holder = agent
    while holder and not getattr(holder, "model", None):
        holder = holder.parent_agent
    if stand_ins.run_models or (holder and isinstance(holder.model, BaseLlm)):
        return original(agent)
    # Built-in tools look at the model's name, so it stays.
    return _NamedModel(model=str(holder.model) if holder else "gemini-2.5-flash")


def _note_the_asker(stand_ins: StandIns, original: Any, flow: Any, invocation: Any, request: Any, event: Any) -> Any:
    stand_ins.askers[id(request)] = request, invocation
    return original(flow, invocation, request, event)


def _ask_model(stand_ins: StandIns, original: Any, model: BaseLlm, *arguments: Any, **options: Any) -> Any:
    if stand_ins.run_models:
        return isolation.unguarded(original(model, *arguments, **options))

    async def answers() -> AsyncGenerator[LlmResponse, None]:
        request = arguments[0] if arguments else options.get("llm_request")
        if (asker := stand_ins.askers.pop(id(request), None)) is None:
            raise stand_ins.cannot_stand_in("the code asks a model itself, which leaves no record")
        for answer in await stand_ins.model_answers(asker[1], asker[0].tools_dict.keys()):
            yield answer

    return answers()


def _connect_to_model(stand_ins: StandIns, *_: Any, **__: Any) -> NoReturn:
    raise stand_ins.cannot_stand_in("the code opens a live connection to a model")


def _execute_code(stand_ins: StandIns, original: Any, executor: Any, *arguments: Any, **options: Any) -> Any:
    if not stand_ins.run_tools:
        return stand_ins.code_result(arguments[0] if arguments else options["invocation_context"])
    with isolation.guarded(None):
        return original(executor, *arguments, **options)


# Tools


class _RecordedTool(BaseTool):
    async def process_llm_request(self, *, tool_context: Any, llm_request: LlmRequest) -> None:
        llm_request.tools_dict.setdefault(self.name, self)


async def _tools_of_toolset(stand_ins: StandIns, original: Any, toolset: Any, readonly_context: Any = None) -> Any:
    """Listing a toolset may connect to it, so it is taken to hold what the agent called and has nowhere else."""
    if stand_ins.run_tools:
        with isolation.guarded(None):
            return await original(toolset, readonly_context)
    if readonly_context is None:
        raise stand_ins.cannot_stand_in("the code lists a toolset itself, which leaves no record")
    agent = execution.invocation_of(readonly_context).agent
    own = {getattr(tool, "name", None) or getattr(tool, "__name__", None) for tool in agent.tools} | STEERING_TOOLS
    toolsets = [tool for tool in agent.tools if isinstance(tool, BaseToolset)] or [toolset]
    return [
        _RecordedTool(name=name, description="", is_long_running=long_running)
        for name, long_running in stand_ins.called_tools(agent.name).items()
        if name not in own and toolset is next((each for each in toolsets if _may_hold(each, name)), None)
    ]


def _may_hold(toolset: Any, name: str) -> bool:
    prefix, names = getattr(toolset, "tool_name_prefix", None), getattr(toolset, "tool_filter", None)
    if prefix and not name.startswith(f"{prefix}_"):
        return False
    return not (names and isinstance(names, list)) or any(name.endswith(str(each)) for each in names)


async def _prepare_toolset(stand_ins: StandIns, original: Any, toolset: Any, **options: Any) -> None:
    if stand_ins.run_tools:
        with isolation.guarded(None):
            await original(toolset, **options)


def _auth_of_toolset(stand_ins: StandIns, original: Any, toolset: Any) -> Any:
    return original(toolset) if stand_ins.run_tools else None


async def _run_tool(stand_ins: StandIns, original: Any, tool: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
    if stand_ins.lets_tool_run(tool):
        return await original(tool, args=args, tool_context=tool_context)
    # The record holds no answers of the model inside an AgentTool.
    if stand_ins.run_tools and (stand_ins.run_models or not isinstance(tool, AgentTool)):
        with isolation.guarded(None):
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


# Nodes


async def _run_node(
    stand_ins: StandIns, original: Any, node: Any, *, ctx: Any, node_input: Any
) -> AsyncGenerator[Event, None]:
    is_own_code = False
    stand_ins.entered.add(ctx.node_path)
    if execution.only_arranges(node):
        events = original(node, ctx=ctx, node_input=node_input)
    elif stand_ins.enters(node, ctx):
        events, is_own_code = original(node, ctx=ctx, node_input=node_input), True
    elif stand_ins.run_tools:
        events, is_own_code = isolation.unguarded(original(node, ctx=ctx, node_input=node_input)), True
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
    for _ in range(LOOP_TURNS):
        if not turn.is_set():
            await asyncio.sleep(0)
    if stand_ins.busy > 1 and not turn.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(turn.wait(), _BUSY_SECONDS)
    if not turn.is_set():
        raise RuntimeError(f"Replay divergence: {key} waits for a recorded node that this code does not reach.")
    stand_ins.replayed.add(key)
