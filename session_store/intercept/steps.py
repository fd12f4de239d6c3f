"""Puts a run's journal between ADK and each model, tool, callback and node, wherever `here` is set.

A plugin could not do this. It sees no function node, is left out of an `AgentTool` that asks for that, and gets a
tool's result before the agent's own callback has redacted it.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.code_executors import BaseCodeExecutor, BuiltInCodeExecutor
from google.adk.events.event import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.runners import Runner
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.state import State
from google.adk.workflow import BaseNode, JoinNode, NodeTimeoutError, Workflow

from session_store.adk import execution
from session_store.adk import steps as private
from session_store.intercept.places import Place, PlaceKind, Work, here, within
from session_store.intercept.wrapping import wrap, wrap_in_subclasses

_ARRANGING_AGENTS = (BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent)
_RUN_CALLBACKS = ("on_user_message_callback", "before_run_callback", "after_run_callback")
_ERROR_CALLBACKS = ("on_agent_error_callback", "on_run_error_callback")
# The call of `ctx.run_node` that is under way.
_call = contextvars.ContextVar("session_store_call", default="")
# The address of the innermost timeout.
_timeout = contextvars.ContextVar("session_store_timeout", default="")


@functools.cache
def install() -> None:
    def hook(owner: Any, name: str, replacement: Callable[..., Any], wrapping: Any = wrap) -> None:
        def while_the_run_lasts(place: Place, original: Any, *arguments: Any, **options: Any) -> Any:
            if place.journal.is_over:
                return original(*arguments, **options)
            return replacement(place, original, *arguments, **options)

        wrapping(owner, name, here, while_the_run_lasts)

    if hasattr(State, private.FIND_CHANGES):
        wrap(State, private.FIND_CHANGES, here, _in_no_place)
    hook(Runner, "run_async", _run_runner)
    hook(Runner, private.NEW_INVOCATION, _new_invocation)
    hook(InMemorySessionService, "append_event", _append_in_memory)
    hook(BaseNode, "run", _run_node)
    hook(Workflow, private.START_NODE, _start_node)
    hook(Workflow, private.TAKE_ENDED_NODE, _take_ended_node)
    hook(Context, "run_node", _call_node)
    hook(*private.retry_decision(), _decide_on_retry)
    hook(*private.edge_choice(), _follow_edges)
    hook(*private.timed_node_run(), _run_with_timeout)
    if context_maker := private.node_context_maker():
        hook(*context_maker, _make_node_context)
    if search := private.earlier_run_search():
        hook(*search, _search_for_an_earlier_run)
    hook(BaseAgent, "run_async", _run_agent)
    hook(BaseAgent, execution.AGENT_BODY, _run_agents_code, wrap_in_subclasses)
    for callback, method in private.AGENT_CALLBACKS.items():
        hook(BaseAgent, method, functools.partial(_run_agent_callbacks, callback))
    for callback in (*_RUN_CALLBACKS, *_ERROR_CALLBACKS):
        if hasattr(PluginManager, f"run_{callback}"):
            hook(PluginManager, f"run_{callback}", functools.partial(_run_plugins, callback))
    hook(PluginManager, "run_on_event_callback", _show_event)
    hook(*private.MODEL_CALL, _ask_model)
    hook(InvocationContext, "increment_llm_call_count", _count_model_call)
    hook(*private.tool_call_function(), _call_tool)
    hook(BaseEventsSummarizer, "maybe_summarize_events", _summarize, wrap_in_subclasses)
    hook(BaseLlm, "generate_content_async", _ask_model_directly, wrap_in_subclasses)
    hook(BaseCodeExecutor, "execute_code", _execute_code, wrap_in_subclasses)
    hook(BaseArtifactService, "save_artifact", _save_artifact, wrap_in_subclasses)


async def _result_of(place: Place, call: Callable[[], Awaitable[Any]], invocation: Any = None, **work: Any) -> Any:
    """Performs a step that has one result."""

    async def run() -> AsyncGenerator[Any, None]:
        yield await call()

    [result] = [item async for item in place.journal.perform(Work(place, run, invocation, **work))]
    return result


def _set_fields(model: Any) -> dict[str, Any]:
    fields = vars(model).items()
    return {name: value for name, value in fields if value is not None and (type(value) is not dict or value)}


def _restore_actions(actions: Any, recorded: dict[str, Any]) -> None:
    for name, value in recorded.items():
        if isinstance(present := getattr(actions, name, None), dict):
            present.update(value)  # A context's state writes into this very dict.
        else:
            setattr(actions, name, value)


# Runners


def _run_runner(place: Place, original: Any, runner: Runner, **options: Any) -> Any:
    """A runner inside a tool is part of the run, unless it keeps its sessions: those would get its events twice."""
    if place.parent is None and place.subject is runner:
        return original(runner, **options)
    is_part = type(runner.session_service) is InMemorySessionService
    return within(place.child(PlaceKind.RUN, "", runner) if is_part else None, original(runner, **options))


def _new_invocation(place: Place, original: Any, *arguments: Any, **options: Any) -> Any:
    invocation = original(*arguments, **options)
    if place.kind is PlaceKind.RUN:
        place.journal.begin_invocation(place, invocation)
    return invocation


def _append_in_memory(place: Place, original: Any, service: Any, session: Any, event: Event) -> Any:
    """For the events that no agent yields: an inner run's message, and its summaries."""
    if place.is_in_an_inner_run and (place.kind is PlaceKind.RUN or event.actions.compaction):
        place.journal.see_unstored(place, event)
    return original(service, session, event)


def _has_plugin_for(callback: str, manager: PluginManager) -> bool:
    inert = getattr(BasePlugin, callback)
    return any(getattr(getattr(plugin, callback), "__func__", None) is not inert for plugin in manager.plugins)


async def _run_plugins(callback: str, place: Place, original: Any, manager: PluginManager, **given: Any) -> Any:
    step_address = place.next_address(PlaceKind.CALLBACK, callback)
    if not _has_plugin_for(callback, manager) and not place.journal.has_started(step_address):
        return await original(manager, **given)
    message = given.get("user_message")

    def restore(effects: dict[str, Any]) -> None:
        if message:
            message.parts = effects["parts"]

    return await _result_of(
        place.child(PlaceKind.CALLBACK, callback, is_step=True),
        lambda: original(manager, **given),
        given.get("invocation_context"),
        effects=lambda: {"parts": message.parts} if message else {},  # A plugin may change the message in place.
        restore=restore,
    )


async def _show_event(place: Place, original: Any, manager: PluginManager, **given: Any) -> Any:
    show, event = functools.partial(original, manager, **given), given["event"]
    if _has_plugin_for("on_event_callback", manager):
        changed = await place.journal.show_to_plugins(place, given["invocation_context"], event, show)
    else:
        changed = await show()
    # Inside an `AgentTool` no append stores the journal, yet the code that waits for this event may act on it.
    if not event.partial and place.is_in_an_inner_run:
        await place.journal.store()
    return changed


async def _summarize(place: Place, original: Any, summarizer: Any, **options: Any) -> Any:
    if place.kind is PlaceKind.SUMMARY:  # A subclass calls its base.
        return await original(summarizer, **options)
    return await _result_of(place.child(PlaceKind.SUMMARY, "", is_step=True), lambda: original(summarizer, **options))


# Nodes


def _run_node(parent: Place, original: Any, node: BaseNode, *, ctx: Any, node_input: Any) -> Any:
    if isinstance(node, JoinNode) and type(node_input) is dict:
        # ADK takes the keys from a set, so a recovery in another process would get them in another order.
        node_input = {name: node_input[name] for name in sorted(node_input, key=str)}
    run = functools.partial(original, node, ctx=ctx, node_input=node_input)
    is_step = not (isinstance(node, BaseAgent) or execution.only_arranges(node))
    place, journal = parent.child_for_node(PlaceKind.NODE, node.name, ctx, is_step=is_step), parent.journal
    place.call = _call.get()
    if not is_step:
        place.handover = asyncio.Lock() if execution.has_a_merge(node) else None
        return journal.arrange(place, run(), node_input)

    async def run_unless_finished() -> AsyncGenerator[Event, None]:
        if not await journal.has_finished_silently(place, ctx.node_path):
            async with contextlib.aclosing(run()) as events:
                async for event in events:
                    yield event
            # A later change is another node's. ADK would store it as this one's too, but not in a recovery.
            private.stop_looking_for_changes(ctx)

    def effects() -> dict[str, Any]:
        return {"actions": _set_fields(ctx.actions), "result": private.node_result(ctx)}

    def restore(recorded: dict[str, Any]) -> None:
        _restore_actions(ctx.actions, recorded["actions"])
        private.restore_node_result(ctx, recorded["result"])

    def note_a_silent_end() -> None:
        """ADK knows that a node has finished only by its output, and would run one without it again after a reply."""
        if not private.node_result(ctx):
            journal.note_silent_end(place, ctx.node_path)

    has_one_result = execution.has_one_result(node)
    work = Work(
        place,
        run_unless_finished,
        execution.invocation_of(ctx),
        effects,
        restore,
        is_last=lambda event: has_one_result,
        yields_events=True,
        input=node_input,
        timeout="" if node.timeout is None else _timeout.get(),
        # ADK numbers the nodes of the next attempt after those of this one.
        may_fail_as_a_whole=node.retry_config is None,
        on_finished=note_a_silent_end,
    )
    return journal.perform(work)


def _make_node_context(place: Place, original: Any, node_runner: Any, *arguments: Any, **options: Any) -> Any:
    """Spares ADK its search through the session for a node that cannot have any event there."""
    if (session := private.session_to_be_read(node_runner)) is not None:
        fields = vars(session)
        events, fields["events"] = fields["events"], []
        try:
            context = original(node_runner, *arguments, **options)
        finally:
            fields["events"] = events
        if place.journal.is_first_at(session, context.node_path):
            return context
    return original(node_runner, *arguments, **options)


def _follow_edges(place: Place, original: Any, graph: Any, node_name: str, routes_to_match: Any) -> Any:
    following = original(graph, node_name, routes_to_match)
    # A workflow inside a step is left out, because a recovery does not run it again.
    if not (following or place.step):
        *_, root = place.lineage()
        has_edges = any(edge.from_node.name == node_name for edge in graph.edges)
        root.last_nodes.append((f"{getattr(place.subject, 'node_path', '')}/{node_name}", routes_to_match, has_edges))
    return following


def _search_for_an_earlier_run(place: Place, original: Any, scheduler: Any, context: Any, node_path: str) -> None:
    """As above. A tool's node may have the path of another tool's, which a recovery has not gone through again."""
    if place.is_in_a_tool or not place.journal.is_new_path(execution.invocation_of(context).session, node_path):
        original(scheduler, context, node_path)


def _start_node(place: Place, original: Any, workflow: Any, loop_state: Any, ctx: Any, name: str, trigger: Any) -> Any:
    """A workflow with a merge gets one ended node at a time.

    If it found two, it would take them in the order of their starts, and timing would decide the merge's next input.
    """
    started = original(workflow, loop_state, ctx, name, trigger)
    if handover := place.handover:
        tasks, result = private.tasks_by_node(loop_state), place.child(PlaceKind.RESULT, name)
        node = tasks[name]

        async def in_its_turn() -> Any:
            context = await place.journal.hand_over(result, node)
            if not context.error:
                await handover.acquire()
            return context

        tasks[name] = asyncio.create_task(in_its_turn())
        tasks[name].add_done_callback(lambda _: node.cancel())  # If it is cancelled before it begins.
    return started


def _take_ended_node(place: Place, original: Any, *arguments: Any) -> Any:
    if place.handover and place.handover.locked():
        place.handover.release()
    return original(*arguments)


async def _call_node(
    place: Place, original: Any, context: Any, node: Any, node_input: Any = None, **options: Any
) -> Any:
    name = getattr(node, "name", None) or getattr(node, "__name__", "")
    token = _call.set(await place.journal.before_call(place, name, node_input))
    try:
        result = await original(context, node, node_input, **options)
    except Exception:
        await place.journal.after_call(place)
        raise
    finally:
        _call.reset(token)
    await place.journal.after_call(place)
    return result


async def _run_with_timeout(
    place: Place, original: Any, runner: Any, ctx: Any, node_input: Any, timeout: float
) -> None:
    name, run = private.untimed_node_run(runner)
    token = _timeout.set(address := place.child_for_node(PlaceKind.TIMEOUT, name, ctx).address)
    try:
        await place.journal.with_timeout(address, timeout, run(ctx, node_input))
    except TimeoutError as error:
        raise NodeTimeoutError(node_name=name, timeout=timeout) from error
    finally:
        _timeout.reset(token)


async def _decide_on_retry(place: Place, original: Any, node_runner: Any, *arguments: Any) -> Any:
    """An earlier attempt has already waited before it tried the node again."""
    question = ("retry", *private.attempt_that_failed(node_runner, *arguments))
    if place.journal.recall(place, question) == [True]:
        return True
    if decision := await original(node_runner, *arguments):
        place.journal.remember(place, question, True)
    return decision


def _in_no_place(place: Place, original: Any, state: State) -> None:
    """ADK also looks at a node's state from its caller's place. That is no use of the state by the caller."""
    if private.has_handed_out_a_container(state):
        with _at(None):
            original(state)


# Agents


def _run_agent(parent: Place, original: Any, agent: BaseAgent, *arguments: Any, **options: Any) -> Any:
    place, events = parent.child(PlaceKind.AGENT, agent.name, agent), original(agent, *arguments, **options)
    [invocation] = [*arguments, *options.values()][:1]
    for last in invocation.session.events[-1:]:
        if last.author == "user" and not last.invocation_id:
            parent.journal.see_agents_input(place, invocation.session)
    executor = getattr(agent, "code_executor", None)
    if executor and not isinstance(executor, BuiltInCodeExecutor):
        events = _pausing_before_code(place, events)
    return parent.journal.arrange(place, events, None)


async def _pausing_before_code(place: Place, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    """`execute_code` cannot wait for anything itself. ADK yields the code just before it calls that."""
    async with contextlib.aclosing(events):
        async for event in events:
            yield event
            if any(part.executable_code for part in (event.content and event.content.parts) or ()):
                await place.journal.before_code_execution(place)


def _run_agents_code(parent: Place, original: Any, agent: BaseAgent, *arguments: Any, **options: Any) -> Any:
    run = functools.partial(original, agent, *arguments, **options)
    if inspect.unwrap(original) in _ADKS_AGENT_CODE:
        return run()
    place = parent.child(PlaceKind.CODE, agent.name, agent, is_step=True)
    [invocation] = [*arguments, *options.values()][:1]
    return parent.journal.perform(Work(place, run, invocation, is_last=lambda event: False, yields_events=True))


_ADKS_AGENT_CODE = {inspect.unwrap(getattr(each, execution.AGENT_BODY)) for each in _ARRANGING_AGENTS}


async def _run_agent_callbacks(callback: str, place: Place, original: Any, agent: BaseAgent, invocation: Any) -> Any:
    has_any = getattr(agent, callback) or _has_plugin_for(callback, invocation.plugin_manager)
    if not has_any and not place.journal.has_started(place.next_address(PlaceKind.CALLBACK, callback)):
        return await original(agent, invocation)
    step = place.child(PlaceKind.CALLBACK, callback, is_step=True)
    return await _result_of(step, lambda: original(agent, invocation), invocation)


# Models and tools


def _ask_model(parent: Place, original: Any, flow: Any, invocation: Any, request: Any, event: Event) -> Any:
    place, called = parent.child(PlaceKind.MODEL, "", is_step=True), set()
    parent.call_ids.clear()

    async def run() -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(original(flow, invocation, request, event)) as answers:
            async for answer in answers:
                for call in (part.function_call for part in (answer.content and answer.content.parts) or ()):
                    if call and not answer.partial:
                        # ADK would draw a new id in each attempt. It takes ids of this form for its own.
                        call.id = call.id or f"adk-{uuid.uuid4()}"
                        called.add(call.name)
                yield answer

    def restore(effects: dict[str, Any]) -> None:
        if missing := effects["tools"] - request.tools_dict.keys():
            raise place.journal.does_not_fit(parent, f"it no longer has the tool {min(missing)}")
        _restore_actions(event.actions, effects["actions"])

    def effects() -> dict[str, Any]:
        return {"actions": _set_fields(event.actions), "tools": called & request.tools_dict.keys()}

    work = Work(place, run, invocation, effects, restore, is_last=lambda answer: not answer.partial)
    return parent.journal.perform(work)


def _count_model_call(place: Place, original: Any, invocation: Any) -> None:
    original(invocation)
    for each in place.lineage():
        each.model_calls += 1
        if each.kind is PlaceKind.RUN:
            break


async def _call_tool(parent: Place, original: Any, *arguments: Any, **options: Any) -> Any:
    invocation, call = private.tool_call_in(*arguments, **options)
    place = parent.child(PlaceKind.TOOL, call.name or "", call, is_step=True)
    place.twin = parent.call_ids[call.id]
    parent.call_ids[call.id] += 1
    return await _result_of(place, lambda: original(*arguments, **options), invocation)


def _ask_model_directly(place: Place, original: Any, model: BaseLlm, *arguments: Any, **options: Any) -> Any:
    """For a tool or a node that asks a model itself. If it is cut off afterwards, it gets the same answer again."""
    answers = original(model, *arguments, **options)
    if place.kind in (PlaceKind.MODEL, PlaceKind.SUMMARY):
        return answers
    request = arguments[0] if arguments else options["llm_request"]
    question = ("model", model.model, request.contents, request.config and request.config.system_instruction)

    async def remembering() -> AsyncGenerator[Any, None]:
        if recalled := place.journal.recall(place, question):
            held = recalled[0]
        else:
            held = []
            # At no place, so that a model which passes the request on to another is remembered once.
            async with contextlib.aclosing(within(None, answers)) as each_answer:
                async for answer in each_answer:
                    if answer.partial and not held:
                        yield answer
                    else:
                        held.append(answer)
            place.journal.remember(place, question, held)
            await place.journal.store()
        for answer in held:
            yield answer

    return remembering()


@contextlib.contextmanager
def _at(place: Place | None) -> Any:
    token = here.set(place)
    try:
        yield
    finally:
        here.reset(token)


def _execute_code(parent: Place, original: Any, *arguments: Any, **options: Any) -> Any:
    if parent.is_step:
        return original(*arguments, **options)
    place = parent.child(PlaceKind.EXECUTION, "", is_step=True)
    place.invocation = [*arguments, options.get("invocation_context")][1]
    if recalled := place.journal.recall(place, "code"):
        return recalled[0]
    with _at(place):
        result = original(*arguments, **options)
    place.journal.remember(place, "code", result)
    return result


async def _save_artifact(place: Place, original: Any, *arguments: Any, **options: Any) -> Any:
    """ADK itself saves the files of a message and of a code execution, and would add a version in each attempt."""
    if place.is_step:
        return await original(*arguments, **options)
    if recalled := place.journal.recall(place, "artifact"):
        return recalled[0]
    with _at(None):
        version = await original(*arguments, **options)
    place.journal.remember(place, "artifact", version)
    return version
