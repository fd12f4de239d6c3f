"""The stand-ins of a replay, which answer from one recorded turn."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from google.adk.agents import LoopAgent
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import FunctionNode
from google.genai import types

from session_store.adk import execution
from session_store.intercept.node_code import always_returns_something
from session_store.intercept.places import PlaceKind, here
from session_store.intercept.stand_ins import LOOP_TURNS
from session_store.replay.record import (
    RecordedTurn,
    is_a_failure,
    is_answer,
    tools_called_by,
    was_followed_by_silence,
)
from session_store.replay.report import Finding, Verdict
from session_store.replay.turns.comparing import Aspect, Comparison, Difference, is_compared
from session_store.replay.turns.gaps import Gap, steers
from session_store.replay.turns.watching import Assumptions, WatchingStage, after_the_tool, as_response
from session_store.testing.support.turns import without_ids

_ADKS_NODE_REQUESTS = ("wf_tool_confirmation:", "wf_auth:")
_ASKED_FOR_CONFIRMATION = "This tool call requires confirmation"
_TOOL_ACTIONS = ("skip_summarization", "transfer_to_agent", "escalate")


class Options(NamedTuple):
    ignore: Collection[str]
    run_tools: bool
    run_models: bool
    show_credentials: bool


class RecordedStage(WatchingStage):
    def __init__(
        self, stored: Session, turn: RecordedTurn, options: Options, comparison: Comparison, assumed: Assumptions
    ) -> None:
        super().__init__(stored, turn, comparison, assumed)
        self._stored, self.has_joined_answers = stored, False
        self.run_tools, self.run_models = options.run_tools, options.run_models
        # The ids of the recorded events, and results, that have been given.
        self._used: set[int] = set()
        # By agent and branch, until its model is asked again.
        self._last_results: dict[tuple[str, str | None], Event] = {}
        self._stored_so_far = self._waiting = 0
        # What the run has met that is certainly different, if it stopped there.
        self.certain: Difference | None = None
        # What it wanted that the record does not have, if it stopped there, and on which branch.
        self.beyond: tuple[Difference, str | None] | None = None
        # Errors that stand-ins have raised because the record has them.
        self.recorded_errors: list[Exception] = []

    def is_new(self, session: Session, event: Event) -> bool:
        self._stored_so_far += is_compared(event)
        return True

    async def _wait_for_its_turn(self, event: Event) -> None:
        """Steps that ran side by side return in their recorded order, for as long as the run can keep to it."""
        self._waiting += 1
        try:
            await self._wait_until_stored(self._comparison.places.get(id(event), 0))
        finally:
            self._waiting -= 1

    async def _wait_until_stored(self, place: int) -> None:
        idle, seen = 0, self._stored_so_far
        while self._stored_so_far < place and idle < LOOP_TURNS + place - self._stored_so_far:
            await asyncio.sleep(0)
            idle, seen = idle + 1 if seen == self._stored_so_far else 0, self._stored_so_far

    async def _runs_out(self, cause: str, invocation: Any, where: tuple[str, str]) -> NoReturn:
        await self._time_out_as_recorded(where[0])
        if (own := self._at_path.get(where[0])) and is_a_failure(own[-1]) and "/" in where[0]:
            raise self._fail_as_recorded(where[0], own)
        await self._wait_until_stored(len(self._comparison.places))  # Other branches go as far as they can.
        while self._waiting:
            await self._wait_until_stored(len(self._comparison.places))
            await asyncio.sleep(0)
        if not self.stopped:
            self.beyond = Difference(Aspect.STEPS, cause, places=(where,)), invocation.branch
        await self.stop(Finding(Verdict.DIFFERS, cause))

    def _fail_as_recorded(self, path: str, recorded: list[Event]) -> Exception:
        self._failed_tries[path.rpartition("/")[2].partition("@")[0]] = sum(map(is_a_failure, recorded))
        if (place := here.get()) and place.step and place.step.parent and (handler := place.step.parent.step):
            self.state.depend(handler, [Gap(f"node {path} failed in the record, which has only the text of its error")])
        self.recorded_errors.append(_error_like(recorded[-1]))
        return self.recorded_errors[-1]

    # Models

    def _answers(self, events: list[Event], agent: str, path: str) -> list[Event]:
        answers = [event for event in events if event.author == agent and is_answer(event)]
        return [event for event in answers if not path or without_ids(event.node_info.path) == path]

    async def model_answers(self, invocation: Any, tool_names: Collection[str]) -> list[LlmResponse]:
        agent, own_path = invocation.agent.name, without_ids(getattr(invocation, "node_path", None) or "")
        # Parallel workers share one name. Elsewhere the path may be missing, as it is in all that 1.x recorded.
        path = own_path if self._answers(self._turn.events, agent, own_path) else ""
        # By position, so that an answer that a callback gives in the model's place uses up its recorded twin.
        recorded, place = self._answers(self._turn.events, agent, path), len(self._answers(self.events, agent, path))
        result = self._last_results.pop((agent, invocation.branch), None)
        if result and was_followed_by_silence(self._turn, result):
            return []
        if place >= len(recorded):
            cause = f"agent {agent} asks its model, where the record has no answer"
            await self._runs_out(cause, invocation, (own_path or agent, agent))
        answers = recorded[place : place + 1 + self._is_continued(recorded, place, invocation.agent)]
        for call in answers[-1].get_function_calls():
            if call.name not in tool_names and self._was_carried_out(call, answers[-1]):
                details = f"recorded: a call of {call.name}", f"now: {', '.join(tool_names) or 'no tools'}"
                self.certain = Difference(Aspect.STEPS, f"agent {agent} no longer has the tool {call.name}", details)
                await self.stop(Finding(Verdict.DIFFERS, self.certain.cause))
        self._note_given(answers)
        await self._wait_for_its_turn(answers[0])
        return list(map(as_response, answers))

    def _is_continued(self, answers: list[Event], place: int, agent: Any) -> bool:
        """A model that streams may give a text, and then a call, in answer to one request."""
        if not (self.assumed.joins_answers and place + 1 < len(answers)):
            return False
        text, then = answers[place : place + 2]
        on_the_branch = [id(event) for event in self._turn.events if event.branch == text.branch]
        if text.finish_reason or not text.is_final_response() or _has_code(text):
            return False
        if on_the_branch[on_the_branch.index(id(text)) + 1 :][:1] != [id(then)]:
            return False
        is_thought = all(part.thought for part in (text.content and text.content.parts) or ())
        loops = any(isinstance(each, LoopAgent) for each in _with_ancestors(agent))
        # In a loop they may be the end of one pass and the start of the next.
        is_joined = is_thought or bool(then.get_function_calls() and not (loops and answers[0].get_function_calls()))
        self.has_joined_answers |= is_joined
        return is_joined

    def _results(self) -> Iterator[tuple[Event, types.FunctionResponse]]:
        results = ((event, each) for event in self._turn.events for each in event.get_function_responses())
        return (pair for pair in results if id(pair[1]) not in self._used)

    def _was_carried_out(self, call: types.FunctionCall, answer: Event) -> bool:
        """The model may have made the tool up, then as now."""
        results = [each.response or {} for _, each in self._results() if (each.id, each.name) == (call.id, call.name)]
        return call.id in (answer.long_running_tool_ids or ()) or any(
            "not found" not in str(each.get("error")) for each in results
        )

    def code_result(self, invocation: Any) -> Any:
        for event in self._turn.events:
            if event.author == invocation.agent.name and event.content and not is_answer(event):
                for result in (part.code_execution_result for part in event.content.parts or ()):
                    if result and id(result) not in self._used:
                        self._used.add(id(result))
                        stream = "stdout" if result.outcome == types.Outcome.OUTCOME_OK else "stderr"
                        return CodeExecutionResult(**{stream: result.output or ""})  # type: ignore[arg-type]
        name = invocation.agent.name
        cause = f"agent {name} executes code, where the record has no result"
        self.beyond = Difference(Aspect.STEPS, cause, places=((name, name),)), invocation.branch
        raise self.halt(Finding(Verdict.DIFFERS, cause))

    # Tools

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        return tools_called_by(agent_name, self._stored.events)

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> Any:
        place, invocation = here.get(), execution.invocation_of(context)
        if not (place and place.kind is PlaceKind.TOOL and place.name == tool.name):
            raise self.cannot_stand_in(f"the code calls the tool {tool.name} itself, which leaves no record")
        found = self._take_result(tool.name, context.function_call_id, args)
        if found is None and tool.is_long_running:
            self._note_given(None)
            return None
        agent = invocation.agent.name
        path = getattr(invocation, "node_path", None) or agent
        if found is None:
            cause = f"the tool {tool.name} runs, where the record has no result"
            await self._runs_out(cause, invocation, (without_ids(path), agent))
        event, result = found
        response = copy.deepcopy(result.response) or {}
        if str(response.get("error")).startswith(_ASKED_FOR_CONFIRMATION) and not _may_ask_itself(tool, event, result):
            cause = f"the tool {tool.name} runs without asking for confirmation"
            await self._runs_out(cause, invocation, (without_ids(path), agent))
        await self._wait_for_its_turn(event)
        self._repeat_nodes_before(event)
        self._repeat_actions(event, result.id, context, may_write=_gets_a_context(tool))
        self._note_given((event, result))
        if not (steers(event) or event.actions.skip_summarization or tool.is_long_running):
            self._last_results[agent, invocation.branch] = event
        # ADK wraps a result that is no dict, and callbacks expect it as the tool gave it.
        is_wrapped = response.keys() == {"result"} and not isinstance(response["result"], dict)
        return response["result"] if is_wrapped else response

    def _take_result(
        self, name: str, call_id: str, args: dict[str, Any]
    ) -> tuple[Event, types.FunctionResponse] | None:
        named = [(event, result) for event, result in self._results() if result.name == name]
        found = [each for each in named if each[1].id == call_id]
        if not found:  # A real model draws new ids, and some files have none.
            calls = (call for event in self._turn.events for call in event.get_function_calls())
            ids = {call.id for call in calls if call.name == name and (call.args or {}) == args}
            found = [each for each in named if not each[1].id or (self.run_models and each[1].id in ids)]
        if found:
            self._used.add(id(found[0][1]))
        return next(iter(found), None)

    def _repeat_nodes_before(self, result: Event) -> None:
        """The nodes that a tool has started are part of its result."""
        for event in self._turn.events:
            if event is result:
                return
            if self._turn.inside_tools.get(id(event)) == result.node_info.path and id(event) not in self._used:
                self._used.add(id(event))
                self.session.events.append(event)
                self._write(self.state, event.actions.state_delta)

    def _repeat_actions(self, event: Event, recorded_id: str | None, context: Any, *, may_write: bool) -> None:
        for name in ("requested_tool_confirmations", "requested_auth_configs"):
            if request := getattr(event.actions, name).get(recorded_id):
                getattr(context.actions, name)[context.function_call_id] = copy.deepcopy(request)
        for name in _TOOL_ACTIONS:
            setattr(context.actions, name, getattr(event.actions, name) or getattr(context.actions, name))
        if id(event) in self._used or not may_write:  # Parallel calls share one event, with their actions merged.
            return
        self._used.add(id(event))
        # Where a result ends the turn, some releases of ADK write "" to the output_key. That was not the tool.
        output_key = event.actions.skip_summarization and getattr(
            execution.invocation_of(context).agent, "output_key", None
        )
        delta = {
            key: value
            for key, value in event.actions.state_delta.items()
            if key not in self.assumed.withheld and (key, value) != (output_key, "")
        }
        self._write(context.state, delta)
        for key in delta:
            self.state.set_gaps(key, [after_the_tool(key)])
        context.actions.artifact_delta.update(event.actions.artifact_delta)

    # Nodes and agents

    def has_started_others(self, node: Any, path: str) -> bool:
        if "@" not in path:  # An agent.
            return bool(node.sub_agents) or not any(event.author == path for event in self._turn.events)
        return any(each.startswith(f"{without_ids(path)}/") for each in self._at_path)

    async def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        path = without_ids(context.node_path)
        recorded = self._at_path.get(path, [])
        recorded = [event for event in recorded if event.node_info.path == context.node_path] or recorded
        self._note_given(recorded)
        if not recorded:
            await self._time_out_as_recorded(path)
        if not recorded and always_returns_something(execution.function_of(node)):
            cause = f"node {path} runs, which did not in the record"
            await self._runs_out(cause, execution.invocation_of(context), (path, node.name))
        if not recorded and not self._was_listed(context):
            self._note_a_stranger(f"node {path}")
        for event in recorded if context.attempt_count == 1 else ():
            # ADK asks for a function's confirmation itself, if today's code still wants that.
            asked_by_adk = any(each.startswith(_ADKS_NODE_REQUESTS) for each in event.long_running_tool_ids or ())
            is_adks = is_a_failure(event) or (asked_by_adk and isinstance(node, FunctionNode))
            if event.author != "user" and not is_adks:
                await self._wait_for_its_turn(event)
                yield _again(event)
        if recorded and is_a_failure(recorded[-1]):  # Tries that failed before one that succeeded are left out.
            raise self._fail_as_recorded(path, recorded)

    def _note_a_stranger(self, what: str) -> None:
        self.unproven.append(f"{what} left no event, so it may be new")
        if (place := here.get()) and place.parent and (outer := place.parent.step):
            reader = self.state.readers[outer]
            reader.has_started_a_stranger |= not reader.gaps

    def _was_listed(self, context: Any) -> bool:
        """A resumable workflow stores the names of the nodes that it has started."""
        outer = self._at_path.get(without_ids(context.node_path).rpartition("/")[0], ())
        return any(context.node.name in (event.actions.agent_state or {}).get("nodes", ()) for event in outer)

    async def agent_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        path = without_ids(getattr(invocation, "node_path", None) or "")
        events = self._at_path.get(path) or self._turn.events
        events = [event for event in events if event.branch == invocation.branch] or events
        own = [event for event in events if event.author == agent.name]
        # By position, as its callbacks' events are among them. It ends where another agent speaks.
        stored = (each for each in self.events if each.author == agent.name)
        done = sum(each.branch == invocation.branch and without_ids(each.node_info.path) == path for each in stored)
        following = events[[id(each) for each in events].index(id(own[done])) :] if done < len(own) else []
        given: list[Event] = []
        for event in following:
            if event.author != agent.name or (given and steers(given[-1])):
                break
            given.append(event)
        if agent.after_agent_callback and given and self.assumed.joins_answers:
            self.has_joined_answers = True
            given.pop()
        self._note_given(given)
        if not own:
            self._note_a_stranger(f"agent {agent.name}")
        where = {"author": agent.name, "invocation_id": invocation.invocation_id, "branch": invocation.branch}
        for event in given:
            if is_a_failure(event):
                raise self.cannot_stand_in(f"agent {agent.name} failed in the record")
            await self._wait_for_its_turn(event)
            yield _again(event).model_copy(update=where)


def _with_ancestors(agent: Any) -> Iterator[Any]:
    while agent:
        yield agent
        agent = agent.parent_agent


def _has_code(event: Event) -> bool:
    return any(part.executable_code for part in (event.content and event.content.parts) or ())


def _gets_a_context(tool: Any) -> bool:
    return type(tool) is not FunctionTool or execution.takes_a_context(tool)


def _may_ask_itself(tool: Any, event: Event, result: types.FunctionResponse) -> bool:
    """ADK's own request names the tool in a fixed hint."""
    request = event.actions.requested_tool_confirmations.get(result.id or "")
    is_adks = request is None or f"Please approve or reject the tool call {result.name}()" in request.hint
    return not hasattr(tool, "func") or not is_adks


def _again(event: Event) -> Event:
    kept = ("content", "output", "actions", "long_running_tool_ids")
    return Event(**{name: copy.deepcopy(getattr(event, name)) for name in kept})


def _error_like(event: Event) -> Exception:
    """Of the class with the recorded name, if the process has one. Its constructor does not run."""
    classes: list[type[Exception]] = [Exception]
    for each in classes:
        if each.__name__ == event.error_code:
            with contextlib.suppress(TypeError):
                return Exception.__new__(each, event.error_message)
        classes += each.__subclasses__()
    return type(str(event.error_code), (Exception,), {})(event.error_message)  # type: ignore[no-any-return]
