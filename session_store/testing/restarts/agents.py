"""Restart scenarios with LLM agents, on stub models."""

import functools
from collections.abc import Callable
from typing import Any

from google.adk import Context
from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.long_running_tool import LongRunningFunctionTool
from google.adk.workflow import START, Workflow, node
from google.genai import types

from session_store.testing.checks.fields import api_key_request
from session_store.testing.restarts.legs import Reply, Rewind
from session_store.testing.restarts.scenario import Leg, Scenario, record_work
from session_store.testing.restarts.workflows import (
    Purchase,
    constant_node,
    holding_node,
    holding_scenario,
    recorded_node,
    workflow_of,
)
from session_store.testing.support.events import message
from session_store.testing.support.stub_model import StubModel


def recorded_tool(name: str, result: str) -> Callable[[], dict[str, str]]:
    def body() -> dict[str, str]:
        """Does the job."""
        record_work(name)
        return {"status": result}

    # ADK names a tool after its function.
    body.__name__ = name
    return body


def _recorded_agent(name: str, model: StubModel, **options: Any) -> LlmAgent:
    """An agent that records each call of its model."""
    return LlmAgent(name=name, model=model, before_model_callback=lambda **_: record_work(name), **options)


def _resumable(root: Any) -> App:
    return App(name="app", root_agent=root, resumability_config=ResumabilityConfig(is_resumable=True))


def llm_node(says: str, **options: Any) -> Workflow:
    return workflow_of(
        (START, _recorded_agent("writer", StubModel(says=says), **options), holding_node(), recorded_node("finish"))
    )


def chat_history() -> LlmAgent:
    model = StubModel(calls={"lookup": {}}, watches=["apples", "in stock", "pears", "plums"])
    return LlmAgent(name="clerk", model=model, tools=[recorded_tool("lookup", "in stock")])


def task_sub_agent() -> LlmAgent:
    calls: dict[str, Any] = {"book": {}, "finish_task": {"result": "seat 12A"}}
    booker = LlmAgent(
        name="booker",
        mode="task",
        model=StubModel(asks_until="Oslo", calls=calls),
        tools=[recorded_tool("book", "booked")],
    )
    model = StubModel(calls={"booker": {"request": "book a flight"}}, watches=["seat 12A"])
    return LlmAgent(name="coordinator", model=model, sub_agents=[booker])


def single_turn_sub_agent(*watches: str) -> LlmAgent:
    researcher = LlmAgent(
        name="researcher",
        mode="single_turn",
        model=StubModel(calls={"search": {}}, says="the findings"),
        tools=[recorded_tool("search", "raw notes")],
    )
    model = StubModel(calls={"researcher": {"request": "look it up"}}, watches=list(watches))
    return LlmAgent(name="coordinator", model=model, sub_agents=[researcher])


def tool_confirmation() -> App:
    tools: list[Any] = [
        recorded_tool("quote", "quoted"),
        FunctionTool(recorded_tool("pay", "paid"), require_confirmation=True),
    ]
    model = StubModel(calls={"quote": {}, "pay": {}}, watches=["quoted", "paid"])
    return _resumable(LlmAgent(name="cashier", model=model, tools=tools))


def _exporter() -> LlmAgent:
    def export() -> None:
        """Starts an export, whose result comes later."""
        record_work("export")

    model = StubModel(calls={"export": {}}, watches=["exported"])
    return LlmAgent(name="exporter", model=model, tools=[LongRunningFunctionTool(export)])


def long_running_tool() -> Workflow:
    return workflow_of((START, constant_node("prepare", "the report"), _exporter(), recorded_node("finish")))


def auth_request() -> Workflow:
    def fetch(ctx: Context) -> str:
        record_work("fetch")
        credential = ctx.get_auth_response(api_key_request())
        return f"fetched with {credential and credential.api_key}"

    guarded = node(fetch, auth_config=api_key_request(), rerun_on_resume=True)
    return workflow_of((START, constant_node("prepare", "ready"), guarded, recorded_node("finish")))


def _with_api_key(request: types.FunctionCall) -> dict[str, Any]:
    config = (request.args or {})["authConfig"]
    return {**config, "exchangedAuthCredential": {"authType": "apiKey", "apiKey": "the-key"}}


def sequential_agent() -> App:
    first, last = _recorded_agent("first", StubModel(says="begun")), _recorded_agent("last", StubModel(says="all done"))
    return _resumable(SequentialAgent(name="steps", sub_agents=[first, _exporter(), last]))


def rewind() -> LlmAgent:
    def remember(callback_context: Context) -> None:
        said = callback_context.user_content
        word = said.parts[0].text if said and said.parts else None
        callback_context.state["basket"] = [*callback_context.state.get("basket", []), word]

    model = StubModel(watches=["apples", "pears", "plums"])
    return LlmAgent(name="clerk", model=model, before_agent_callback=remember)


class _Summariser(BaseEventsSummarizer):
    async def maybe_summarize_events(self, *, events: list[Event]) -> Event | None:
        record_work("summarise")
        compaction = EventCompaction(
            start_timestamp=events[0].timestamp,
            end_timestamp=events[-1].timestamp,
            compacted_content=message("a summary"),
        )
        return Event(author="user", invocation_id=Event.new_id(), actions=EventActions(compaction=compaction))


def compaction() -> App:
    agent = LlmAgent(name="clerk", model=StubModel(watches=["apples", "pears", "plums", "a summary"]))
    config = EventsCompactionConfig(summarizer=_Summariser(), compaction_interval=2, overlap_size=0)
    return App(name="app", root_agent=agent, events_compaction_config=config)


_EXPORTED = Reply({"status": "exported"})

AGENT_SCENARIOS = [
    holding_scenario("llm_node_with_text", functools.partial(llm_node, "a poem"), "writer", "a poem"),
    holding_scenario(
        "llm_node_with_output_schema",
        functools.partial(llm_node, '{"item": "pen", "amount": 3}', output_schema=Purchase),
        "writer",
        {"item": "pen", "amount": 3},
    ),
    Scenario("chat_history", chat_history, [Leg("apples", "lookup"), Leg("pears")], "SAW APPLES IN STOCK PEARS"),
    Scenario("task_sub_agent", task_sub_agent, [Leg("a flight, please"), Leg("Oslo", "book")], "SAW SEAT 12A"),
    Scenario(
        "single_turn_sub_agent",
        functools.partial(single_turn_sub_agent, "the findings", "thanks"),
        [Leg("a question", "search"), Leg("thanks")],
        "SAW THE FINDINGS THANKS",
    ),
    Scenario(
        "sub_agent_results_stay_private",
        functools.partial(single_turn_sub_agent, "raw notes", "thanks"),
        [Leg("a question", "search"), Leg("thanks")],
        "SAW THANKS",
    ),
    Scenario(
        "tool_confirmation",
        tool_confirmation,
        [Leg("pay the bill", "quote"), Leg(Reply({"confirmed": True}), "pay")],
        "SAW QUOTED PAID",
    ),
    Scenario(
        "long_running_tool",
        long_running_tool,
        [Leg("start", "prepare export"), Leg(_EXPORTED, "finish")],
        "SAW EXPORTED",
    ),
    Scenario(
        "auth_request",
        auth_request,
        [Leg("start", "prepare"), Leg(Reply(_with_api_key), "fetch finish")],
        "fetched with the-key",
    ),
    Scenario(
        "sequential_agent",
        sequential_agent,
        [Leg("start", "first export"), Leg(_EXPORTED, "last")],
        "all done",
    ),
    Scenario(
        "rewind",
        rewind,
        [Leg("apples"), Leg("pears"), Leg(Rewind()), Leg("plums")],
        "SAW APPLES PLUMS",
        state={"basket": ["apples", "plums"]},
    ),
    Scenario(
        "compaction",
        compaction,
        [Leg("apples"), Leg("pears", "summarise"), Leg("plums")],
        "SAW A SUMMARY PLUMS",
    ),
]
