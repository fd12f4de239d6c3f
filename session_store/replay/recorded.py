"""The stand-ins of a replay, which answer from one recorded turn."""

import ast
import copy
import inspect
import textwrap
from collections.abc import AsyncGenerator, Collection
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.adk.workflow import FunctionNode
from google.genai import types

from session_store.adk import execution
from session_store.intercept import stand_ins
from session_store.replay.record import RecordedTurn, WatchedState, copy_of, tools_called_by
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import Stage
from session_store.testing.support.turns import without_ids

# ADK writes these calls itself, in the agent's name.
_ADKS_REQUESTS = ("adk_request_confirmation", "adk_request_credential")
_ADKS_NODE_REQUESTS = ("wf_tool_confirmation:", "wf_auth:")
_ASKED_FOR_CONFIRMATION = "This tool call requires confirmation"
_TOOL_ACTIONS = ("skip_summarization", "transfer_to_agent", "escalate")


class Options(NamedTuple):
    ignore: Collection[str]
    run_tools: bool
    run_models: bool
    show_credentials: bool


def is_answer(event: Event) -> bool:
    """Whether a model, or a callback in its place, gave it."""
    if event.content is None or event.author == "user":
        return event.author != "user" and bool(event.error_code and event.finish_reason)
    calls = event.get_function_calls()
    return not event.get_function_responses() and not any(call.name in _ADKS_REQUESTS for call in calls)


class RecordedStage(Stage):
    """`guesses` fills in unknown state. The keys in `withheld` are left to the callbacks, and not set by a tool."""

    def __init__(
        self, stored: Session, turn: RecordedTurn, options: Options, guesses: dict[str, Any], withheld: Collection[str]
    ) -> None:
        self.state = WatchedState(turn, guesses)
        super().__init__(copy_of(stored, stored.events[: turn.start], self.state))
        self.run_tools, self.run_models = options.run_tools, options.run_models
        self._stored, self._turn, self._withheld = stored, turn, withheld
        self._unused_results = [(event, each) for event in turn.events for each in event.get_function_responses()]
        self._given_actions: set[int] = set()
        self._given_answers: list[tuple[str, str, int, Event]] = []
        # The context of each tool call that was answered, with the event that holds its recorded result.
        self.given_results: list[tuple[Any, Event]] = []
        # Nodes that left no event in the record. Either they return nothing, or they are new.
        self.unrecorded_nodes: list[str] = []

    def _answers(self, events: list[Event], agent: str, path: str) -> list[Event]:
        answers = [event for event in events if event.author == agent and is_answer(event)]
        return [event for event in answers if not path or without_ids(event.node_info.path) == path]

    async def model_answer(self, context: Any, tool_names: Collection[str]) -> LlmResponse:
        agent, path = context.agent_name, without_ids(_path_of(context))
        # Parallel workers share one name. Elsewhere the path may be missing, as it is in all that 1.x recorded.
        path = path if self._answers(self._turn.events, agent, path) else ""
        # By position, so that an answer that a callback gives in the model's place uses up its recorded twin.
        recorded, place = self._answers(self._turn.events, agent, path), len(self._answers(self.events, agent, path))
        if place >= len(recorded):
            await self.stop(Finding(Verdict.DIFFERS, f"agent {agent} asks its model, where the record has no answer"))
        answer = recorded[place]
        for call in answer.get_function_calls():
            if call.name not in tool_names and self._was_carried_out(call, answer):
                await self.stop(Finding(Verdict.DIFFERS, f"agent {agent} no longer has the tool {call.name}"))
        self._given_answers.append((agent, path, place, answer))
        given = {name: value for name in LlmResponse.model_fields if (value := getattr(answer, name)) is not None}
        return LlmResponse.model_construct(**copy.deepcopy(given))

    def _was_carried_out(self, call: types.FunctionCall, answer: Event) -> bool:
        """The model may have made the tool up, then as now."""
        results = [
            each.response or {} for _, each in self._unused_results if (each.id, each.name) == (call.id, call.name)
        ]
        return call.id in (answer.long_running_tool_ids or ()) or any(
            "not found" not in str(each.get("error")) for each in results
        )

    def agents_with_changed_answers(self) -> list[str]:
        """The record holds an answer as a callback left it, so a callback that changes it does so a second time."""
        return [
            agent
            for agent, path, place, given in self._given_answers
            for emitted in self._answers(self.events, agent, path)[place : place + 1]
            if _substance(emitted) != _substance(given)
        ]

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        return tools_called_by(agent_name, self._stored.events)

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> Any:
        found = self._take_result(tool.name, context.function_call_id, args)
        if found is None and tool.is_long_running:
            return None
        if found is None:
            await self.stop(Finding(Verdict.DIFFERS, f"the tool {tool.name} runs, where the record has no result"))
        event, result = found
        response = copy.deepcopy(result.response) or {}
        if hasattr(tool, "func") and str(response.get("error")).startswith(_ASKED_FOR_CONFIRMATION):
            await self.stop(Finding(Verdict.DIFFERS, f"the tool {tool.name} runs without asking for confirmation"))
        self._repeat_actions(event, result.id, context)
        self.given_results.append((context, event))
        # ADK wraps a result that is no dict, and callbacks expect it as the tool gave it.
        is_wrapped = response.keys() == {"result"} and not isinstance(response["result"], dict)
        return response["result"] if is_wrapped else response

    def _take_result(
        self, name: str, call_id: str, args: dict[str, Any]
    ) -> tuple[Event, types.FunctionResponse] | None:
        named = [(event, result) for event, result in self._unused_results if result.name == name]
        found = [each for each in named if each[1].id == call_id]
        if not found:  # A real model draws new ids, and some files have none.
            calls = (call for event in self._turn.events for call in event.get_function_calls())
            ids = {call.id for call in calls if call.name == name and (call.args or {}) == args}
            found = [each for each in named if each[1].id in ids and (self.run_models or not each[1].id)]
        if found:
            self._unused_results = [each for each in self._unused_results if each[1] is not found[0][1]]
        return next(iter(found), None)

    def _repeat_actions(self, event: Event, recorded_id: str | None, context: Any) -> None:
        for name in ("requested_tool_confirmations", "requested_auth_configs"):
            if request := getattr(event.actions, name).get(recorded_id):
                getattr(context.actions, name)[context.function_call_id] = copy.deepcopy(request)
        if id(event) in self._given_actions:  # Parallel calls share one event, with their actions merged.
            return
        self._given_actions.add(id(event))
        # Where a result ends the turn, some releases of ADK write "" to the output_key. That was not the tool.
        output_key = event.actions.skip_summarization and getattr(
            execution.invocation_of(context).agent, "output_key", None
        )
        for key, value in copy.deepcopy(event.actions.state_delta).items():
            if key not in self._withheld and (key, value) != (output_key, ""):
                context.state[key] = value
        context.actions.artifact_delta.update(event.actions.artifact_delta)
        for name in _TOOL_ACTIONS:
            setattr(context.actions, name, getattr(event.actions, name) or getattr(context.actions, name))

    def runs_for_real(self, node: Any, context: Any) -> bool:
        return isinstance(node, BaseAgent) or self.run_tools or stand_ins.reruns_its_body(node)

    async def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        path = without_ids(context.node_path)
        recorded = [event for event in self._turn.events if without_ids(event.node_info.path) == path]
        if exact := [event for event in recorded if event.node_info.path == context.node_path]:
            recorded = exact
        if not recorded and _always_returns_something(node):
            await self.stop(Finding(Verdict.DIFFERS, f"node {path} runs, which did not in the record"))
        if not recorded:
            self.unrecorded_nodes.append(path)
        elif recorded[-1].error_code:
            await self.stop(Finding(Verdict.NOT_JUDGED, f"node {path} failed in the record"))
        for event in recorded:
            # ADK asks for a function's confirmation itself, if today's code still wants that.
            asked_by_adk = any(each.startswith(_ADKS_NODE_REQUESTS) for each in event.long_running_tool_ids or ())
            if (
                not event.error_code
                and event.author != "user"
                and not (asked_by_adk and isinstance(node, FunctionNode))
            ):
                yield _again(event)

    async def remote_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        for event in self._turn.events:
            if event.author == agent.name:
                where = {"author": agent.name, "invocation_id": invocation.invocation_id, "branch": invocation.branch}
                yield _again(event).model_copy(update=where)


def _path_of(context: Any) -> str:
    return getattr(execution.invocation_of(context), "node_path", None) or ""


def _again(event: Event) -> Event:
    kept = ("content", "output", "actions", "long_running_tool_ids")
    return Event(**{name: copy.deepcopy(getattr(event, name)) for name in kept})


def _substance(event: Event) -> list[Any]:
    parts = (event.content and event.content.parts) or []
    return [(part.function_call.name, part.function_call.args) if part.function_call else part.text for part in parts]


def _always_returns_something(node: Any) -> bool:
    """Whether its source ends in a value that cannot be None. Such a node would have left an event."""
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(execution.function_of(node)))).body
        [*_, last] = function.body  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, ValueError, AttributeError):
        return False
    value = last.value.value if isinstance(last, ast.Expr) and isinstance(last.value, ast.Yield) else None
    values = [each.value for each in ast.walk(function) if isinstance(each, ast.Return)] + ([value] if value else [])
    return bool(value or isinstance(last, ast.Return)) and all(map(_is_something, values))


def _is_something(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2][:1].isupper()  # A class, such as Event.
    if isinstance(value, ast.Constant):
        return value.value is not None
    return isinstance(value, ast.Dict | ast.List | ast.Tuple | ast.JoinedStr | ast.BinOp | ast.Compare)
