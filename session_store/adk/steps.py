"""The private places at which ADK carries out a step, and what a step can change there.

`intercept.steps` wraps them, and `intercept.trial` tries that on a small run.
"""

import importlib
import importlib.util
from typing import Any, NamedTuple

from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow
from google.genai import types

from session_store.adk.releases import RELEASE

# Asks the model, with its callbacks: (flow, invocation, request, the event that collects the callbacks' actions).
MODEL_CALL = (BaseLlmFlow, "_call_llm_async")
# Methods of an agent that run its callbacks and the plugins', by the name of the hook: (agent, invocation).
AGENT_CALLBACKS = {
    "before_agent_callback": "_handle_before_agent_callback",
    "after_agent_callback": "_handle_after_agent_callback",
}
# A method of the runner, which returns the `InvocationContext`.
NEW_INVOCATION = "_new_invocation_context"
# The method of an invocation that hands an event to its runner: (event).
QUEUE_EVENT = "_enqueue_event"
# Methods of a workflow. One starts a node's task: (the loop's state, context, the node's name, its trigger). It calls
# the other just before it acts on such a task's end.
START_NODE, TAKE_ENDED_NODE = "_start_node_task", "_pop_completed_task"
# The method of a `State` that looks for changes made in place. Older releases have none.
FIND_CHANGES = "_record_nested_writes"
# What a node leaves in its context for ADK to act on, besides its actions. Older releases lack some of these.
_NODE_RESULT: dict[str, Any] = {
    "_output_value": None,
    "_output_emitted": False,
    "_output_delegated": False,
    "_delegated_output": None,
    "_route_value": None,
    "_route_emitted": False,
    "_interrupt_ids": set(),
}


class ToolCall(NamedTuple):
    invocation: Any
    call: types.FunctionCall


def tool_call_function() -> tuple[Any, str]:
    """The module and the name of the function that runs one tool call with its callbacks, and returns its event."""
    if RELEASE < (2, 9):
        module, name = "functions", "_execute_single_function_call_async"
    else:
        module = "_batch_tool_executor" if RELEASE < (2, 10) else "tools._batch_executor"
        name = "_execute_single_prepared_call_async"
    return importlib.import_module(f"google.adk.flows.llm_flows.{module}"), name


def tool_call_in(invocation_context: Any, call: Any, *_: Any, **__: Any) -> ToolCall:
    """From the arguments of that function."""
    return ToolCall(invocation_context, call if isinstance(call, types.FunctionCall) else call.function_call)


def retry_decision() -> tuple[type, str]:
    """The method that sleeps before a failed node's next attempt, and returns whether there is one."""
    return importlib.import_module("google.adk.workflow._node_runner").NodeRunner, "_attempt_retry"


def edge_choice() -> tuple[type, str]:
    """The method that returns the nodes which follow one: (graph, the node's name, its route)."""
    return importlib.import_module("google.adk.workflow._graph").Graph, "get_next_pending_nodes"


def tasks_by_node(loop_state: Any) -> dict[str, Any]:
    """Those that a workflow waits for. Each returns its node's context."""
    tasks: dict[str, Any] = loop_state.pending_tasks
    return tasks


def node_context_maker() -> tuple[type, str] | None:
    """The method that makes a node's context, in the releases where it reads the session only to find earlier replies.

    It goes through all events for each node, so that a run takes time by the square of its length.
    """
    is_known = (2, 5) <= RELEASE <= (2, 17)
    return (retry_decision()[0], "_create_child_context") if is_known else None


def earlier_run_search() -> tuple[type, str] | None:
    """As above, for the method that looks for earlier runs of a node that code starts: (scheduler, context, path)."""
    if RELEASE != (2, 17):
        return None
    scheduler = importlib.import_module("google.adk.workflow._dynamic_node_scheduler").DynamicNodeScheduler
    return scheduler, "_rehydrate_from_events"


def session_to_be_read(node_runner: Any) -> Any:
    """By that method. None if the node is being resumed."""
    return None if node_runner._prior_interrupt_ids else node_runner._parent_ctx._invocation_context.session


async def emit(invocation: Any, event: Any) -> None:
    """Hands an event to the invocation's runner as a node does, and returns once it is in the session."""
    await invocation._enqueue_event(event)


def timed_node_run() -> tuple[type, str]:
    """The method that runs a node which has a timeout: (node runner, context, input, seconds)."""
    return retry_decision()[0], "_run_node_loop_with_timeout"


def untimed_node_run(node_runner: Any) -> tuple[str, Any]:
    """The node's name, and the method that runs it without a timeout: (context, input)."""
    return node_runner._node.name, node_runner._run_node_loop


def attempt_that_failed(node_runner: Any, *arguments: Any) -> tuple[str, str, int]:
    """From the arguments of that method: the node's name, the id of its run, and the number of the attempt."""
    return node_runner._node.name, node_runner.run_id, arguments[-1]


def has_handed_out_a_container(state: Any) -> bool:
    """Otherwise FIND_CHANGES has nothing to do. True in a release that keeps them under another name."""
    return bool(getattr(state, "_snapshots", True))


def stop_looking_for_changes(context: Any) -> None:
    """Newer releases note a change in any list or dict that a node has read, each time that its actions are read."""
    _ = context.actions
    getattr(context.state, "_snapshots", {}).clear()


def node_result(context: Any) -> dict[str, Any]:
    """Only what differs from a new context."""
    given = vars(context)
    return {
        name: value
        for name, unset in _NODE_RESULT.items()
        if (value := given.get(name, unset)) is not unset and (type(unset) is not set or value)
    }


def restore_node_result(context: Any, result: dict[str, Any]) -> None:
    vars(context).update({name: value for name, value in result.items() if name in _NODE_RESULT})
