"""Turns a case into an app, and says how to talk to it."""

from typing import NamedTuple

from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer

from tests.generated.agents import AgentBuilder
from tests.generated.models import PlannedModel
from tests.generated.work import Observer


class RunOptions(NamedTuple):
    # The session's initial state.
    state: dict
    # The user's messages. Answer every open interrupt before sending the next.
    messages: list
    run_config: RunConfig
    # For a `DurableRunner`.
    runner_options: dict


def build(case, observer=None, name="generated"):
    builder = AgentBuilder(observer or Observer())
    return App(
        name=name,
        root_agent=builder.build(case["root"]),
        plugins=[builder.plugin(case["plugin"])] if case["plugin"] else [],
        resumability_config=ResumabilityConfig(is_resumable=case["resumable"]),
        events_compaction_config=_compaction(case["compaction"]),
    )


def _compaction(kind):
    if kind == "off":
        return None
    by_tokens = {"token_threshold": 100, "event_retention_size": 2} if kind == "tokens" else {}
    summarizer = LlmEventSummarizer(llm=PlannedModel(name="summarizer"))
    return EventsCompactionConfig(
        summarizer=summarizer, compaction_interval=99 if by_tokens else 1, overlap_size=0, **by_tokens
    )


def run_options(case):
    streaming = StreamingMode.SSE if case["streaming"] else StreamingMode.NONE
    most_calls = 2 if case["few_model_calls"] else 100
    run_config = RunConfig(streaming_mode=streaming, max_llm_calls=most_calls, custom_metadata={"tenant": "acme"})
    messages = [f"message {number}" for number in range(case["turns"])]
    return RunOptions(case["state"], messages, run_config, {"keep_secrets": case["keep_secrets"]})


def answer(interrupt):
    """The response to an interrupt, given anything that has the `name` of its function call."""
    return {"confirmed": True} if interrupt.name == "adk_request_confirmation" else {"result": "yes"}
