"""The private names by which ADK runs agents, tools and nodes."""

import asyncio
import importlib
import inspect
from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.agents.context import Context
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import FunctionNode, JoinNode, Workflow, node
from google.genai import types

from session_store.adk.probes import expect, probe, run_apart

# The method that holds an agent's own code, and the one by which a `FunctionTool` calls its function.
AGENT_BODY = "_run_async_impl"
TOOL_FUNCTION_CALL = "_invoke_callable"
# Of a remote agent, in newer releases. It fetches the card, to describe the agent in the prompt of its parent.
TRANSFER_DESCRIPTION = "_get_transfer_description"
_TOOLS_THAT_RUN_A_NODE = ("_SingleTurnAgentTool", "_TaskAgentTool", "NodeTool")


def invocation_of(context: Any) -> Any:
    """The `InvocationContext` behind the context of a callback, a tool or a node."""
    return context._invocation_context


def runs_a_node(tool: Any) -> bool:
    """Whether it is one of ADK's tools that only hand over to a node or a sub-agent."""
    return type(tool).__module__.startswith("google.adk.") and type(tool).__name__ in _TOOLS_THAT_RUN_A_NODE


def takes_a_context(tool: FunctionTool) -> bool:
    """Whether ADK gives the tool's function its context, without which it can change no state."""
    try:
        parameters = inspect.signature(tool.func).parameters.values()
    except (TypeError, ValueError):
        return True
    name = getattr(tool, "_context_param_name", "tool_context")
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def only_arranges(node: Any) -> bool:
    """Whether it is one of ADK's nodes that start others, and do no work of their own."""
    if type(node) is FunctionNode:  # Looking for a name that a Pydantic model lacks is slow.
        return False
    is_worker = type(node).__name__ == "_ParallelWorker" or getattr(node, "_inner_node", None) is not None
    return is_worker or isinstance(node, Workflow | JoinNode)


def has_a_merge(node: Any) -> bool:
    """Whether it is a workflow in which two edges lead to one node. That runs once for each, as they arrive."""
    edges = node.graph.edges if isinstance(node, Workflow) and node.graph else ()
    targets = [edge.to_node.name for edge in edges if not isinstance(edge.to_node, JoinNode)]
    return len(set(targets)) < len(targets)


def is_tool_node(node: Any) -> bool:
    return type(node).__module__.startswith("google.adk.") and type(node).__name__ == "_ToolNode"


def is_plain_function(node: Any) -> bool:
    return type(node)._run_impl is FunctionNode._run_impl


def has_one_result(node: Any) -> bool:
    """Whether it is a tool's node, or a function that is no generator."""
    if not is_plain_function(node):
        return is_tool_node(node)
    function = function_of(node)
    if inspect.isfunction(function):
        return not function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    both = function, type(function).__call__
    return not any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in both)


def function_of(node: Any) -> Any:
    """The user's code of a node."""
    found = node._func if isinstance(node, FunctionNode) else getattr(node, "run_node_impl", node._run_impl)
    return inspect.unwrap(getattr(found, "func", found))


def with_function(node: FunctionNode, function: Callable[..., Any]) -> FunctionNode:
    """A copy that calls another function. ADK still binds the parameters, asks for confirmation and checks output."""
    copy: Any = node.model_copy()
    copy._func = function
    if hasattr(copy, "_unwrapped_func"):
        copy._unwrapped_func = function
    return copy  # type: ignore[no-any-return]


def class_that_orders_resumed_nodes() -> Any:
    """Its `wait(key)` waits for `events[key]`, which is set when it is that node's turn."""
    return importlib.import_module("google.adk.workflow.utils._replay_sequence_barrier").ReplaySequenceBarrier


@probe("how it calls tools and nodes, so that a replay could run the real ones")
def require_as_expected() -> None:
    run_apart(_try_each_name())


class _CallsTheToolOnce(BaseLlm):
    async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncGenerator[LlmResponse, None]:
        has_result = any(part.function_response for content in llm_request.contents for part in content.parts)
        part = types.Part(text="done") if has_result else types.Part.from_function_call(name="real", args={})
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=0, candidates_token_count=0)
        yield LlmResponse(content=types.ModelContent([part]), usage_metadata=usage)


async def _try_each_name() -> None:
    """Runs a small workflow in which every real function is replaced by way of the names above."""
    ran: list[str] = []

    def real() -> None:
        ran.append("a real function")

    async def stand_in(**_: Any) -> AsyncGenerator[str, None]:
        ran.append("node")
        yield "output"

    async def agent_body(agent: BaseAgent, invocation: Any) -> AsyncGenerator[Any, None]:
        ran.append("agent")
        return
        yield

    async def function_call(tool: FunctionTool, function: Any, *_: Any, **__: Any) -> None:
        ran.append("tool" if function is real else "another function")

    def note_the_asker(callback_context: Any, llm_request: Any) -> None:
        expect(invocation_of(callback_context).agent.name == "asker", "a context does not lead to its agent")

    def with_context(given: Context) -> None: ...

    expect(takes_a_context(FunctionTool(with_context)), "a tool's context has no name")
    plain = FunctionNode(func=real)
    tool = type("Tool", (FunctionTool,), {TOOL_FUNCTION_CALL: function_call})(real)
    asker = LlmAgent(
        name="asker", model=_CallsTheToolOnce(model="probe"), tools=[tool], before_model_callback=note_the_asker
    )
    custom = type("Agent", (BaseAgent,), {AGENT_BODY: agent_body, "__module__": __name__})(name="custom")
    workflow = Workflow(name="probe", edges=[("START", with_function(plain, stand_in), asker, custom)])
    runner = InMemoryRunner(node=workflow, app_name="probe")
    session = await runner.session_service.create_session(app_name="probe", user_id="probe")
    async for _ in runner.run_async(user_id="probe", session_id=session.id, new_message=types.UserContent("go")):
        pass
    expect(ran == ["node", "tool", "agent"], f"what ran was {ran}")
    expect(is_plain_function(plain) and function_of(plain) is real, "a node's function is not found")
    expect(only_arranges(node(real, parallel_worker=True)) and not only_arranges(plain), "parallel workers differ")
    helpers = [LlmAgent(name="once", mode="single_turn"), LlmAgent(name="errand", mode="task")]
    handovers = LlmAgent(name="boss", sub_agents=[*helpers]).tools
    expect(len(handovers) == 2 and all(map(runs_a_node, handovers)), "sub-agents are called by other tools")

    barrier = class_that_orders_resumed_nodes()(["first", "second"])
    waiting = asyncio.ensure_future(barrier.wait("second"))
    await barrier.wait("first")
    await asyncio.sleep(0)
    expect(not waiting.done(), "a resumed node does not wait for its turn")
    barrier.events["second"].set()
    await waiting
