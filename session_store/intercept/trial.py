"""Tries the wrappers of `steps` on a small run. If ADK goes round one, recovery would repeat what has finished."""

import asyncio
import logging
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.workflow import Workflow
from google.genai import types
from opentelemetry import trace

from session_store.adk import steps as private
from session_store.adk.probes import expect, probe, run_apart
from session_store.intercept import steps
from session_store.intercept.places import PassingJournal, Place, PlaceKind, here

# Under this span, nothing of the trial is sampled.
_UNSEEN = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=False))


class _Trial(PassingJournal):
    has_invocation = has_handed_over = False

    def __init__(self) -> None:
        self.handover = asyncio.Lock()

    def arrange(self, place: Place, events: Any, input: Any) -> Any:
        place.handover = self.handover  # As if the workflow had a merge.
        return super().arrange(place, events, input)

    async def hand_over(self, place: Place, node: Any) -> Any:
        self.has_handed_over = True
        return await node

    def begin_invocation(self, place: Place, invocation: Any) -> None:
        self.has_invocation = True


class _Unasked(BaseLlm):
    def generate_content_async(self, llm_request: Any, stream: bool = False) -> Any:
        raise NotImplementedError


@probe("how it carries out a step", ", or use ADK's own Runner")
def install_and_try() -> None:
    steps.install()
    seen: dict[str, Any] = {}
    journal = _Trial()

    def note(what: str) -> None:
        place = here.get()
        seen[what] = place and place.step and place.step.kind

    def choose(ctx: Any) -> None:
        note("a node")
        ctx.output = "chosen"
        seen["a node's result"] = "chosen" in private.node_result(ctx).values()

    def answer(*_: Any, **__: Any) -> LlmResponse:
        note("a model's callback")
        part = types.Part(text="done") if "a tool" in seen else types.Part.from_function_call(name="look", args={})
        return LlmResponse(content=types.ModelContent([part]))

    def look() -> str:
        note("a tool")
        seen["the end of a node"] = journal.has_handed_over and not journal.handover.locked()
        if journal.handover.locked():
            journal.handover.release()
        return "found"

    async def run() -> None:
        callbacks: dict[str, Any] = {
            name: lambda name=name, **_: note(name)
            for name in ("after_tool_callback", "before_agent_callback", "after_agent_callback")
        }
        agent = LlmAgent(
            name="a", model=_Unasked(model="none"), tools=[look], before_model_callback=answer, **callbacks
        )
        runner = InMemoryRunner(node=Workflow(name="trial", edges=[("START", choose, agent)]))
        runner.auto_create_session = True
        here.set(root := Place(journal, None, PlaceKind.RUN, "", "", runner))
        with trace.use_span(_UNSEEN):
            async for _ in runner.run_async(user_id="u", session_id="s", new_message=types.UserContent("go")):
                pass
        seen["an invocation"] = journal.has_invocation
        seen["the choice of an edge"] = [path[-2:] for path, *_ in root.last_nodes] == ["/a"]

    def is_not_ours(record: logging.LogRecord) -> bool:
        place = here.get()
        return not (place and isinstance(place.journal, _Trial))

    # ADK warns of the route that no edge takes, and users would look for it in their own workflow.
    warns = logging.getLogger(f"google_adk.{private.edge_choice()[0].__module__}")
    warns.addFilter(is_not_ours)
    try:
        run_apart(run())
    finally:
        warns.removeFilter(is_not_ours)
    expected = {
        "an invocation": True,
        "the choice of an edge": True,
        "a node": PlaceKind.NODE,
        "a node's result": True,
        "the end of a node": True,
        "a model's callback": PlaceKind.MODEL,
        **dict.fromkeys(("a tool", "after_tool_callback"), PlaceKind.TOOL),
        **dict.fromkeys(private.AGENT_CALLBACKS, PlaceKind.CALLBACK),
    }
    for what, kind in expected.items():
        expect(seen.get(what) == kind, f"{what} is not where it was")
