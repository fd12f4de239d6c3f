"""Puts stand-ins in the place of models, tools and nodes, including those that a run creates as it goes.

The hooks are on ADK's classes, and act only inside a `Stage`. They are never taken off: a session that hung may
wake up after its replay has ended, and must still reach no real tool.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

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
from google.adk.workflow import BaseNode, FunctionNode, JoinNode, Workflow

from session_store import adk
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import Stage, current

# ADK's own tools that only steer the run. They do run.
STEERING_TOOLS = frozenset({"transfer_to_agent", "exit_loop", "set_model_response", "finish_task"})
_TOOLS_THAT_RUN_A_NODE = ("_SingleTurnAgentTool", "_TaskAgentTool", "NodeTool")
_LOCAL_AGENTS = (BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent)
# With stand-ins, a run that can move has moved within so many turns of the event loop.
_LOOP_TURNS = 300
_BUSY_SECONDS = 2

_hooked: set[tuple[type, str]] = set()
_hooking = threading.Lock()
_tool_call: contextvars.ContextVar[tuple[Any, dict[str, Any], Any]] = contextvars.ContextVar("session_store_tool_call")


def _hook(owner: type, name: str, in_a_stage: Callable[..., Any]) -> None:
    """`in_a_stage` gets the stage, the original method, and then that method's arguments."""
    with _hooking:
        owner = next(each for each in owner.__mro__ if name in vars(each))
        if (owner, name) in _hooked:
            return
        found = vars(owner)[name]
        original: Any = found.fget if isinstance(found, property) else found

        @functools.wraps(original)
        def hooked(*arguments: Any, **options: Any) -> Any:
            stage = current.get()
            return in_a_stage(stage, original, *arguments, **options) if stage else original(*arguments, **options)

        @functools.wraps(original)
        async def hooked_coroutine(*arguments: Any, **options: Any) -> Any:
            return await hooked(*arguments, **options)

        replacement: Any = hooked_coroutine if inspect.iscoroutinefunction(original) else hooked
        setattr(owner, name, property(replacement) if isinstance(found, property) else replacement)
        _hooked.add((owner, name))


@functools.cache
def install() -> None:
    barrier = adk.class_that_orders_resumed_nodes()
    _hook(LlmAgent, "canonical_model", _model)
    _hook(LlmAgent, "canonical_live_model", _model)
    _hook(BaseToolset, "get_tools_with_prefix", _tools_of_toolset)
    _hook(FunctionTool, "run_async", _run_tool)
    _hook(FunctionTool, "_invoke_callable", _call_function)
    _hook(BaseNode, "run", _run_node)
    _hook(barrier, "wait", _wait_for_turn)


class Hooks(BasePlugin):
    """Hooks the classes that only show up during a run. It answers nothing itself, as that would skip callbacks."""

    def __init__(self) -> None:
        super().__init__("session_store_replay")

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Any) -> None:
        stage = current.get()
        assert stage
        if any(each.__module__.startswith("google.adk.") and _is_remote(each) for each in type(agent).__mro__):
            _hook(type(agent), "_run_async_impl", _run_remote_agent)
        for toolset in getattr(agent, "tools", None) or ():
            if isinstance(toolset, BaseToolset):
                _hook(type(toolset), "process_llm_request", _prepare_toolset)
                _hook(type(toolset), "get_auth_config", _auth_of_toolset)
        executor = getattr(agent, "code_executor", None)
        if executor and not isinstance(executor, BuiltInCodeExecutor) and not stage.run_tools:
            await stage.stop(Finding(Verdict.NOT_JUDGED, f"agent {agent.name} has a code executor, which is not run"))

    async def before_model_callback(self, *, callback_context: Any, llm_request: LlmRequest) -> None:
        if stage := current.get():
            stage.askers[id(llm_request)] = callback_context

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Any) -> None:
        _hook(type(tool), "run_async", _run_tool)


def _is_remote(kind: type) -> bool:
    return issubclass(kind, BaseAgent) and "_run_async_impl" in vars(kind) and kind not in _LOCAL_AGENTS


def _run_remote_agent(stage: Stage, original: Any, agent: Any, invocation: Any) -> Any:
    return original(agent, invocation) if stage.run_models else stage.remote_events(agent, invocation)


class _RecordedModel(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        stage = current.get()
        assert stage
        if (asker := stage.askers.pop(id(llm_request), None)) is None:
            await stage.stop(Finding(Verdict.NOT_JUDGED, "the code asks a model outside the session, with no record"))
        yield await stage.model_answer(asker, llm_request.tools_dict.keys())


def _model(stage: Stage, original: Any, agent: Any) -> Any:
    if stage.run_models:
        return original(agent)
    while agent and not getattr(agent, "model", None):
        agent = agent.parent_agent
    # Built-in tools look at the model's name, so it stays.
    return _RecordedModel(model=getattr(agent.model, "model", agent.model) if agent else "gemini-2.5-flash")


class _RecordedTool(BaseTool):
    async def process_llm_request(self, *, tool_context: Any, llm_request: LlmRequest) -> None:
        llm_request.tools_dict.setdefault(self.name, self)

    async def run_async(self, *, args: dict[str, Any], tool_context: Any) -> Any:
        stage = current.get()
        assert stage
        return await stage.tool_result(self, args, tool_context)


async def _tools_of_toolset(stage: Stage, original: Any, toolset: Any, readonly_context: Any = None) -> Any:
    """Listing a toolset may connect to it, so it is taken to hold what the agent called and has nowhere else."""
    if stage.run_tools:
        return await original(toolset, readonly_context)
    agent = readonly_context._invocation_context.agent
    own = {getattr(tool, "name", None) or getattr(tool, "__name__", None) for tool in agent.tools} | STEERING_TOOLS
    first = next((tool for tool in agent.tools if isinstance(tool, BaseToolset)), toolset)
    return [
        _RecordedTool(name=name, description="", is_long_running=long_running)
        for name, long_running in stage.called_tools(agent.name).items()
        if name not in own and toolset is first
    ]


async def _prepare_toolset(stage: Stage, original: Any, toolset: Any, **options: Any) -> None:
    if stage.run_tools:
        await original(toolset, **options)


def _auth_of_toolset(stage: Stage, original: Any, toolset: Any) -> Any:
    return original(toolset) if stage.run_tools else None


def _tool_runs_for_real(stage: Stage, tool: Any) -> bool:
    of_adk = getattr(tool, "func", type(tool)).__module__.startswith("google.adk.")
    if of_adk and (tool.name in STEERING_TOOLS or type(tool).__name__ in _TOOLS_THAT_RUN_A_NODE):
        return True
    # The record holds no answers of the model inside an AgentTool.
    return stage.run_tools and (stage.run_models or not isinstance(tool, AgentTool))


async def _run_tool(stage: Stage, original: Any, tool: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
    if _tool_runs_for_real(stage, tool):
        return await original(tool, args=args, tool_context=tool_context)
    func = getattr(tool, "func", None)
    if (
        type(tool).run_async is not FunctionTool.run_async
        or inspect.isgeneratorfunction(func)
        or inspect.isasyncgenfunction(func)
    ):
        return await stage.tool_result(tool, args, tool_context)
    # ADK checks the arguments and asks for confirmation as it always does. Only the function itself is left out.
    token = _tool_call.set((tool, args, tool_context))
    try:
        return await original(tool, args=args, tool_context=tool_context)
    finally:
        _tool_call.reset(token)


async def _call_function(stage: Stage, original: Any, tool: Any, target: Any, *rest: Any, **options: Any) -> Any:
    call = _tool_call.get(None)
    if call and call[0] is tool and target is tool.func:
        return await stage.tool_result(*call)
    return await original(tool, target, *rest, **options)


def _only_arranges(node: Any) -> bool:
    is_worker = type(node).__name__ == "_ParallelWorker" or getattr(node, "_inner_node", None) is not None
    return is_worker or isinstance(node, Workflow | JoinNode)


def reruns_its_body(node: Any) -> bool:
    """Whether the node's own code is written to run again on resume. ADK also sets the flag for its own gates."""
    gated = any(getattr(node, name, None) for name in ("require_confirmation", "auth_config", "tool"))
    return bool(node.rerun_on_resume) and not gated


async def _run_node(
    stage: Stage, original: Any, node: Any, *, ctx: Any, node_input: Any
) -> AsyncGenerator[Event, None]:
    is_own_code = False
    stage.entered.add(ctx.node_path)
    if _only_arranges(node):
        events = original(node, ctx=ctx, node_input=node_input)
    elif stage.runs_for_real(node, ctx):
        events, is_own_code = original(node, ctx=ctx, node_input=node_input), True
    elif type(node)._run_impl is FunctionNode._run_impl:
        events = original(_without_its_function(stage, node, ctx), ctx=ctx, node_input=node_input)
    else:
        events = stage.node_events(node, ctx)
    stage.busy += is_own_code
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                yield event
    finally:
        stage.busy -= is_own_code


def _without_its_function(stage: Stage, node: FunctionNode, context: Any) -> FunctionNode:
    """ADK still binds and validates its parameters, asks for confirmation, and validates its output."""

    async def stand_in(**_: Any) -> AsyncGenerator[Event, None]:
        async for event in stage.node_events(node, context):
            yield event

    copy: Any = node.model_copy()
    copy._func = stand_in
    if hasattr(copy, "_unwrapped_func"):
        copy._unwrapped_func = stand_in
    return copy  # type: ignore[no-any-return]


def function_of(node: Any) -> Any:
    """The user's code of a node."""
    found = node._func if isinstance(node, FunctionNode) else getattr(node, "run_node_impl", node._run_impl)
    return inspect.unwrap(getattr(found, "func", found))


async def _wait_for_turn(stage: Stage, original: Any, barrier: Any, key: str) -> None:
    """ADK hands out finished nodes in their recorded order, and waits 15 s for one that the code no longer reaches."""
    if (turn := barrier.events.get(key)) is None:
        return
    for _ in range(_LOOP_TURNS):
        if not turn.is_set():
            await asyncio.sleep(0)
    if stage.busy > 1 and not turn.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(turn.wait(), _BUSY_SECONDS)
    if not turn.is_set():
        raise RuntimeError(f"Replay divergence: {key} waits for a recorded node that this code does not reach.")
    stage.replayed.add(key)
