"""The stand-ins of a replay, which answer from one recorded turn."""

import ast
import asyncio
import collections
import contextlib
import contextvars
import copy
import functools
import inspect
import textwrap
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterator
from typing import Any, NamedTuple, NoReturn

from google.adk.agents import LoopAgent
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import FunctionNode, NodeTimeoutError
from google.genai import types

from session_store.adk import execution
from session_store.intercept.places import PassingJournal, Place, PlaceKind, Work, here, within
from session_store.intercept.stand_ins import LOOP_TURNS
from session_store.replay.comparing import Aspect, Comparison, Difference, is_compared
from session_store.replay.gaps import Gap, WatchedState, steers
from session_store.replay.record import (
    RecordedTurn,
    copy_of,
    is_a_failure,
    is_answer,
    tools_called_by,
    was_followed_by_silence,
)
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import Stage
from session_store.testing.support.turns import without_ids

_ADKS_NODE_REQUESTS = ("wf_tool_confirmation:", "wf_auth:")
_ASKED_FOR_CONFIRMATION = "This tool call requires confirmation"
_TOOL_ACTIONS = ("skip_summarization", "transfer_to_agent", "escalate")
# That of the innermost node which has one.
_timeout: contextvars.ContextVar[asyncio.Timeout | None] = contextvars.ContextVar("session_store_limit", default=None)


class Options(NamedTuple):
    ignore: Collection[str]
    run_tools: bool
    run_models: bool
    show_credentials: bool


class Assumptions(NamedTuple):
    """One way to fill in what the record lacks."""

    state: dict[str, Any]
    # Keys of a result's event that are left to the callbacks, and not set by the tool.
    withheld: frozenset[str] = frozenset()
    # Whether a text and the call right after it may be one answer of the model.
    joins_answers: bool = True
    # Whether texts came in pieces, for each of which the callbacks ran. No piece is stored.
    has_streamed: bool = False


class RecordedStage(Stage, PassingJournal):
    """It is also the journal of its run, by which it sees where each step begins and ends."""

    def __init__(
        self, stored: Session, turn: RecordedTurn, options: Options, comparison: Comparison, assumed: Assumptions
    ) -> None:
        super().__init__(stored)
        self.state = WatchedState(turn, assumed.state, self.events)
        self.session = copy_of(stored, stored.events[: turn.start], self.state)
        self.run_tools, self.run_models = options.run_tools, options.run_models
        self._stored, self._turn, self._comparison, self.assumed = stored, turn, comparison, assumed
        # The ids of the recorded events, and results, that have been given.
        self._used: set[int] = set()
        self._at_path: dict[str, list[Event]] = collections.defaultdict(list)
        for event in turn.events:
            self._at_path[without_ids(event.node_info.path)].append(event)
        # What the stand-in of each step has given: answers, or a result with its event.
        self._given: dict[Place, Any] = {}
        # By agent and branch, until its model is asked again.
        self._last_results: dict[tuple[str, str | None], Event] = {}
        self._spread: set[Gap] = set()
        self._stored_so_far = self._waiting = 0
        self._failed_tries: dict[str, int] = {}
        # What the run has met that is certainly different, if it stopped there.
        self.certain: Difference | None = None
        # What it wanted that the record does not have, if it stopped there, and on which branch.
        self.beyond: tuple[Difference, str | None] | None = None
        # What the record cannot show to be the same, although the run went on.
        self.unproven: list[str] = []
        # The keys of a result's event that a callback has changed again.
        self.rewritten: set[str] = set()
        self.has_joined_answers = self.has_arranged = self.may_have_streamed = False
        self.raised_at: dict[int, Place] = {}
        # Errors that stand-ins have raised because the record has them.
        self.recorded_errors: list[BaseException] = []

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

    async def _time_out_as_recorded(self, path: str) -> None:
        """A step that left no event was under way when the time of a node at or above it was up."""
        while path and (timeout := _timeout.get()):
            if any(event.error_code == NodeTimeoutError.__name__ for event in self._at_path.get(path, ())):
                timeout.reschedule(self._loop.time())
                await asyncio.Future()
            path = path.rpartition("/")[0]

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
        return list(map(_as_response, answers))

    def _note_given(self, given: Any) -> None:
        if (place := here.get()) and place.step:
            self._given[place.step] = given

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

    def _write(self, state: Any, delta: dict[str, Any]) -> None:
        for key, value in copy.deepcopy(delta).items():
            state[key] = value
            self.state.set_gaps(key, ())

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
            self.state.set_gaps(key, [_after_the_tool(key)])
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
        if not recorded and _always_returns_something(execution.function_of(node)):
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

    # As the run's journal

    def begin_invocation(self, place: Place, invocation: Any) -> None:
        """Code may store the invocation's id, or something made from it."""
        ids = {invocation.invocation_id, self._turn.message.invocation_id}
        if place.parent is None and all(ids) and not any(each.invocation_id in ids for each in self.session.events):
            invocation.invocation_id = self._turn.message.invocation_id

    def recall(self, place: Place, what: Any) -> list[Any]:
        """A node that failed in the record is tried again without the wait."""
        return [True] if what[0] == "retry" and what[-1] < self._failed_tries.get(what[1], 0) else []

    async def with_timeout(self, address: str, seconds: float, node: Coroutine[Any, Any, None]) -> None:
        async with asyncio.timeout(seconds) as timeout:
            token = _timeout.set(timeout)
            try:
                await node
            finally:
                _timeout.reset(token)

    async def arrange(
        self, place: Place, events: AsyncGenerator[Event, None], input: Any
    ) -> AsyncGenerator[Event, None]:
        with self._noting_errors(place):
            async with contextlib.aclosing(within(place, events)) as each_event:
                async for event in each_event:
                    yield event

    @contextlib.contextmanager
    def _noting_errors(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raised_at.setdefault(id(error), place)
            if place.kind is PlaceKind.TOOL and self._given.get(place):
                self.state.depend(place, [_changed_result(place.name)])
            raise

    async def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        place = work.place
        place.invocation = work.invocation
        arranges = place.kind in (PlaceKind.NODE, PlaceKind.CODE)
        reader = self.state.readers[place]
        if arranges and place.parent and (outer := place.parent.step):  # That code has chosen its input.
            self.state.depend(place, [gap for gap in self.state.readers[outer].gaps if gap.key is not None])
        try:
            with self._noting_errors(place):
                async with contextlib.aclosing(within(place, work.run())) as items:
                    async for item in items:
                        reader.is_code = not (arranges and place in self._given)
                        yield self._checked(work, item) if reader.is_code else item
        finally:
            reader.is_code = not (arranges and place in self._given)
            if arranges and reader.is_code:
                self.has_arranged = True
                self.state.depend(place, self._spread)
            self.state.note_end_of(place)

    def _checked(self, work: Work, item: Any) -> Any:
        """Notes how the user's code in a step has turned the run. What it did to a recorded value is undone."""
        step = work.place
        reader, given = self.state.readers[step], self._given.get(step)
        if step.kind is PlaceKind.MODEL:
            reader.has_steered |= step not in self._given
            answer = given.pop(0) if given else None
            if answer and any(isinstance(part, str) for part in _substance(answer)):
                self._add_pieces(work, answer)
            if answer and _substance(answer) != _substance(item):
                reason = f"a callback changes the answers of {answer.author}, and the record has them only as changed"
                self._leave_unproven(step, Gap(reason))
                return _as_response(answer)
        elif step.kind is PlaceKind.TOOL and given and item:
            self._undo_after_tool(step, item, *given)
        elif isinstance(item, Event):
            is_own = step.kind is not PlaceKind.CODE or item.author == step.name
            if step.kind in (PlaceKind.NODE, PlaceKind.CODE):
                self.state.depend(step, self._spread)
                if item.output is not None and not self._gave_its_recorded_output(step, item):
                    self._spread |= reader.gaps  # It is the input of other nodes.
                for key in item.actions.state_delta if is_own else ():
                    self.state.set_gaps(key, reader.gaps)
            elif item.content and not self._comparison.has(item):
                reader.has_steered |= step.name != "after_agent_callback"
            turns = steers(item) or item.actions.route is not None
            reader.has_steered |= is_own and turns and not any(_turns_as(item, each) for each in self._turn.events)
        elif item is not None:  # A plugin answers for the whole run, or changes the message.
            reader.has_steered |= step.name == "before_run_callback"
        return item

    def _add_pieces(self, work: Work, answer: Event) -> None:
        """A callback that counts or collects answers has got further in the record if the model streamed."""
        invocation, delta = work.invocation, work.effects()["actions"].get("state_delta", {})
        if not (invocation.agent.after_model_callback or invocation.plugin_manager.plugins):
            return
        for key, recorded in answer.actions.state_delta.items():
            if key in delta and key in self.state.readers[work.place].keys and _has_grown(delta[key], recorded):
                self.may_have_streamed = True
                if self.assumed.has_streamed:
                    self.unproven.append(f"a callback adds to {key!r} for each piece of an answer, and none is stored")
                    self._write(self.state, {key: recorded})
                    delta[key] = dict.get(self.state, key)

    def _gave_its_recorded_output(self, step: Place, event: Event) -> bool:
        recorded = self._at_path.get(without_ids(getattr(step.subject, "node_path", "")), ())
        return any(self._comparison.are_alike(each.output, event.output) for each in recorded)

    def _leave_unproven(self, step: Place, gap: Gap) -> None:
        self.unproven.append(gap.reason)
        self.state.depend(step, [gap])

    def _undo_after_tool(self, step: Place, event: Event, recorded: Event, result: types.FunctionResponse) -> None:
        reader, delta = self.state.readers[step], event.actions.state_delta
        for each in event.get_function_responses():
            if not self._comparison.are_alike(each.response, result.response):
                self._leave_unproven(step, _changed_result(step.name))
                each.response = copy.deepcopy(result.response)
        reader.has_steered |= steers(event) and not steers(recorded)
        for key, value in recorded.actions.state_delta.items():
            gap = _after_the_tool(key)
            if gap in reader.gaps and delta.get(key, value) != value:
                self.rewritten.add(key)
                self.unproven.append(gap.reason)
                self._write(self.state, {key: value})
                delta[key] = copy.deepcopy(value)
            elif self.state.gaps_of(key) == {gap}:  # Later steps see it as the callbacks left it.
                self.state.set_gaps(key, ())
        reader.gaps -= {_after_the_tool(key) for key in recorded.actions.state_delta if key not in self.rewritten}

    async def show_to_plugins(self, place: Place, invocation: Any, event: Event, show: Callable[[], Any]) -> Any:
        is_recorded, before = not event.partial and self._comparison.has(event), copy.deepcopy(event.content)
        changed = await show()
        if is_recorded and not self._comparison.has(changed or event):
            self.unproven.append("a plugin changes events, and the record has them only as changed")
            (changed or event).content = before
        return changed


def _after_the_tool(key: str) -> Gap:
    return Gap(f"a callback changes the state key {key!r} after a tool, and the record has only the sum")


def _changed_result(tool: str) -> Gap:
    return Gap(f"a callback works on the results of {tool}, and the record has them only as it left them")


def _turns_as(event: Event, other: Event) -> bool:
    names = ("escalate", "transfer_to_agent", "route")
    return event.author in ("", other.author) and all(
        getattr(event.actions, name) == getattr(other.actions, name) for name in names
    )


def _with_ancestors(agent: Any) -> Iterator[Any]:
    while agent:
        yield agent
        agent = agent.parent_agent


def _has_grown(now: Any, recorded: Any) -> bool:
    if type(now) is not type(recorded):
        return False
    return len(now) < len(recorded) if isinstance(now, list | str) else type(now) in (int, float) and now < recorded


def _has_code(event: Event) -> bool:
    return any(part.executable_code for part in (event.content and event.content.parts) or ())


def _gets_a_context(tool: Any) -> bool:
    return type(tool) is not FunctionTool or execution.takes_a_context(tool)


def _may_ask_itself(tool: Any, event: Event, result: types.FunctionResponse) -> bool:
    """ADK's own request names the tool in a fixed hint."""
    request = event.actions.requested_tool_confirmations.get(result.id or "")
    is_adks = request is None or f"Please approve or reject the tool call {result.name}()" in request.hint
    return not hasattr(tool, "func") or not is_adks


def _as_response(answer: Event) -> LlmResponse:
    given = {name: value for name in LlmResponse.model_fields if (value := getattr(answer, name)) is not None}
    return LlmResponse.model_construct(**copy.deepcopy(given))


def _again(event: Event) -> Event:
    kept = ("content", "output", "actions", "long_running_tool_ids")
    return Event(**{name: copy.deepcopy(getattr(event, name)) for name in kept})


def _substance(answer: LlmResponse) -> list[Any]:
    parts = (answer.content and answer.content.parts) or []
    return [(part.function_call.name, part.function_call.args) if part.function_call else part.text for part in parts]


def _error_like(event: Event) -> Exception:
    """Of the class with the recorded name, if the process has one. Its constructor does not run."""
    classes: list[type[Exception]] = [Exception]
    for each in classes:
        if each.__name__ == event.error_code:
            with contextlib.suppress(TypeError):
                return Exception.__new__(each, event.error_message)
        classes += each.__subclasses__()
    return type(str(event.error_code), (Exception,), {})(event.error_message)  # type: ignore[no-any-return]


def _always_returns_something(function: Any) -> bool:
    """Whether its source ends in a value that cannot be None. Such a node would have left an event."""
    return hasattr(function, "__code__") and _ends_in_a_value(function.__code__)


@functools.lru_cache(maxsize=1024)
def _ends_in_a_value(code: Any) -> bool:
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(code))).body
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
