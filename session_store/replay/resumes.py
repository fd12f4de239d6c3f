"""Resumes a copy of a waiting session, up to the first thing that would do real work."""

import copy
import re
from collections.abc import AsyncGenerator, Collection
from typing import Any, NoReturn

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.genai import types

from session_store.replay.record import copy_of, tools_called_by
from session_store.replay.replies import NoReply, reply_to
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import Stage, error_lines
from session_store.testing.support.turns import without_ids

_MOST_UNKNOWN_NODES = 100
_MADE_UP = "made up by check-resume"


async def check_interrupts(runner: Runner, session: Session, interrupt_ids: Collection[str]) -> list[Finding]:
    findings = []
    questions = {call.id: (event, call) for event in session.events for call in event.get_function_calls()}
    for event, call in (questions[each] for each in interrupt_ids if each in questions):
        try:
            message = reply_to(call)
        except NoReply as reason:
            findings.append(Finding(Verdict.NOT_JUDGED, str(reason)))
            continue
        stage = _ResumeStage(session, event, call)
        await stage.play(runner.run_async(user_id=session.user_id, session_id=session.id, new_message=message))
        findings.append(stage.verdict())
    return findings


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _name(path: str) -> str:
    return _last_part(path).partition("@")[0]


class _ResumeStage(Stage):
    """A node that comes before the place of the interrupt, but is not in the history, is passed over.

    Whether the run then finds back to its history tells an added node from a renamed one.
    """

    def __init__(self, stored: Session, asked: Event, call: types.FunctionCall) -> None:
        super().__init__(copy_of(stored, list(stored.events), copy.deepcopy(stored.state)))
        self._asked, self._call = asked, call
        self._place = asked.node_info.path
        self._record = [event for event in stored.events if event.invocation_id == asked.invocation_id]
        self._paths = dict.fromkeys(event.node_info.path for event in self._record if event.node_info.path)
        self._finished = dict.fromkeys(
            event.node_info.path
            for event in self._record
            if "/" in event.node_info.path
            and (event.output is not None or event.actions.route is not None or event.node_info.message_as_output)
            and not self._is_within(self._place, event.node_info.path)
        )
        self._passed_over: list[str] = []
        self._may_have_set_keys = False
        # The nodes of today's code that hold others, by their paths.
        self._parents: dict[str, Any] = {}

    @staticmethod
    def _is_within(path: str, outer: str) -> bool:
        return f"{path}/".startswith(f"{outer}/")

    def _was_reached(self, path: str) -> bool:
        """ADK may take a node from the history whole, with all the nodes inside it."""
        if _parent(path) in self.entered:
            return path in self.entered or _last_part(path) in self.replayed
        return "/" in _parent(path) and self._was_reached(_parent(path))

    @property
    def _not_reached(self) -> list[str]:
        """In the recorded order: the finished nodes that ADK has not found again, and then the one that waits."""
        waiting = [self._place] if "/" in self._place else []
        return [path for path in (*self._finished, *waiting) if not self._was_reached(path)]

    @property
    def _is_back(self) -> bool:
        """Whether the run has got to where it stood."""
        return self._place not in self._not_reached

    def _names_in(self, path: str) -> set[str]:
        """Of the nodes in today's graph at this path. Those that code starts cannot be listed."""
        graph = getattr(self._parents.get(path), "graph", None)
        return {node.name for node in graph.nodes} if graph else set()

    def has_started_others(self, node: Any, path: str) -> bool:
        return bool(node.sub_agents) if isinstance(node, BaseAgent) else any(_parent(e) == path for e in self._paths)

    def enters(self, node: Any, context: Any) -> bool:
        path = context.node_path
        outer = context
        while outer := outer.parent_ctx:
            self._parents[outer.node_path] = outer.node
        if isinstance(node, BaseAgent):
            return not self._names_in(_parent(path)) or path in self._paths or self._is_back
        # Of the nodes that ADK runs again, only those that start others: the rest may do the work that was approved.
        return path not in self._finished and self.arranges(node, path)

    async def node_events(self, node: Any, context: Any) -> AsyncGenerator[Event, None]:
        path = context.node_path
        if path in self._finished:
            await self.stop(Finding(Verdict.REPEATS, f"node {without_ids(path)} runs again"))
        if self._is_back:
            await self._resumes_at(f"node {without_ids(path)}")
        if len(self._passed_over) >= _MOST_UNKNOWN_NODES:
            await self.stop(self._off_course())
        self._passed_over.append(path)
        if key := getattr(node, "output_key", None):
            context.session.state.setdefault(key, _MADE_UP)
        self._may_have_set_keys |= not isinstance(node, LlmAgent) or bool(node.tools)
        return
        yield

    async def _resumes_at(self, place: str) -> NoReturn:
        await self.stop(self._resumes(f"at {place}"))

    def _resumes(self, how: str) -> Finding:
        first = ", ".join(map(without_ids, self._passed_over))
        return Finding(
            Verdict.RESUMES, f"{how}, after running {first}, which is new or left no event" if first else how
        )

    @property
    def _approved_call(self) -> dict[str, Any]:
        is_confirmation = self._call.name == "adk_request_confirmation"
        return (self._call.args or {}).get("originalFunctionCall", {}) if is_confirmation else {}

    async def model_answers(self, invocation: Any, tool_names: Collection[str]) -> NoReturn:
        agent = invocation.agent.name
        if self._approved_call and self._approved_call.get("name") in tool_names and not self._tool_errors:
            await self.stop(Finding(Verdict.ASKS_AGAIN, f"the approval is lost, and agent {agent} decides afresh"))
        if self._approved_call:
            await self.stop(self._tool_not_run())
        has_answered = any(event.author == agent and event.content for event in self._record)
        is_beside = any(each.author == agent and each.long_running_tool_ids for each in self._record)
        if agent != self._asked.author and has_answered and not is_beside and "/" not in self._place:
            await self.stop(Finding(Verdict.REPEATS, f"agent {agent} runs again"))
        await self._resumes_at(f"agent {agent}")

    @property
    def _tool_errors(self) -> tuple[str, ...]:
        results = (each.response or {} for event in self.events for each in event.get_function_responses())
        return tuple(str(result["error"]).partition("\n")[0] for result in results if "error" in result)

    def _tool_not_run(self) -> Finding:
        verdict = Verdict.FAILS if self._tool_errors else Verdict.ENDS_SILENTLY
        return Finding(verdict, f"the approved tool {self._approved_call.get('name')} does not run", self._tool_errors)

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> NoReturn:
        answered = {each.id for event in self._record for each in event.get_function_responses()}
        if context.function_call_id in answered and context.function_call_id != self._approved_call.get("id"):
            await self.stop(Finding(Verdict.REPEATS, f"the tool {tool.name} runs again"))
        await self._resumes_at(f"the tool {tool.name}")

    def code_result(self, invocation: Any) -> NoReturn:
        raise self.halt(self._resumes(f"at the code that agent {invocation.agent.name} wrote"))

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        return tools_called_by(agent_name, self._record)

    async def agent_events(self, agent: Any, invocation: Any) -> AsyncGenerator[Event, None]:
        await self._resumes_at(f"agent {agent.name}")
        yield

    def verdict(self) -> Finding:
        if self.stopped:
            return self.stopped
        if self._passed_over and not self._is_back:
            return self._off_course()
        if self.error:
            error = self.error
            if key := _missing_key(error):
                if not self._may_have_set_keys:
                    return Finding(Verdict.FAILS, f"it needs the state key {key!r}, which the session lacks")
                new = without_ids(self._passed_over[-1])
                return Finding(Verdict.NOT_JUDGED, f"it needs the state key {key!r}, which only node {new} can set")
            made_up = self._call.name == "adk_request_input" and not _has_schema(self._call)
            # What follows a node that was passed over, or a reply without a schema, got a value that we made up.
            doubtful = isinstance(error, ValueError | TypeError | LookupError) and (made_up or self._passed_over)
            cause = f"it raises {type(error).__name__}" + (", on a value that the check made up" if doubtful else "")
            return Finding(Verdict.NOT_JUDGED if doubtful else Verdict.FAILS, cause, error_lines(error))
        for event in self.events:
            if event.long_running_tool_ids and event.author != "user":
                where = without_ids(event.node_info.path or event.author)
                if not self._is_back or (event.node_info.path == self._place and not self._has_moved_on(event)):
                    return Finding(Verdict.ASKS_AGAIN, f"{where} asks")
                return self._resumes(f"at node {where}, which asks the next question")
        if self._approved_call and not self._others_wait():
            return self._tool_not_run()
        if not self._is_back:
            lost = without_ids(next(iter(self._not_reached[::-1]), "its next node"))
            return Finding(Verdict.ENDS_SILENTLY, f"the run no longer leads to {lost}")
        return self._resumes("and has nothing more to run")

    def _has_moved_on(self, question: Event) -> bool:
        return all(call.name != self._call.name for call in question.get_function_calls())

    def _others_wait(self) -> bool:
        """A resumable app waits for the answers to all of one event's confirmations."""
        return len(self._asked.long_running_tool_ids or ()) > 1

    def _off_course(self) -> Finding:
        """For a run that met unknown nodes, and did not find back to its history."""
        lost, new = self._not_reached[0], without_ids(self._passed_over[0])
        for path in self._not_reached:
            missing = path
            while _parent(missing) and _parent(missing) not in self.entered:
                missing = _parent(missing)
            if _name(missing) not in self._names_in(_parent(missing)):
                verdict = Verdict.ASKS_AGAIN if path == self._place else Verdict.REPEATS
                return Finding(verdict, f"node {without_ids(path)} is gone, and {new} runs in its place")
        return Finding(Verdict.NOT_JUDGED, f"node {new} is not in the history, and decides whether {lost} is reached")


def _missing_key(error: BaseException) -> str | None:
    """From ADK's error for a prompt that names one."""
    found = isinstance(error, KeyError) and re.search(r"Context variable not found: `([^`]+)`", str(error))
    return found[1] if found else None


def _has_schema(call: types.FunctionCall) -> bool:
    return bool((call.args or {}).get("response_schema"))
