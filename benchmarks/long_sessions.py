"""What a session's length costs a turn, and a load."""

import time

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from benchmarks import peers
from benchmarks.report import BASE, MEASURED
from benchmarks.workload import events, interleaved, key_of, milliseconds, new_session
from session_store import ColumnSessionService, DurableRunner, SinceCompaction
from tests.support import run_turn

_WORDS = "My parcel has not arrived. " * 8
_EVENTS_FOR_A_SUMMARY = 20


class Brief(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        yield LlmResponse(content=types.ModelContent(_WORDS))


def chat():
    """Token-based compaction, in which each summary takes the one before it in."""
    compaction = EventsCompactionConfig(
        summarizer=LlmEventSummarizer(llm=Brief()),
        token_threshold=1000,
        event_retention_size=2,
        compaction_interval=1000,
        overlap_size=0,
    )
    return App(name="bench", root_agent=LlmAgent(name="desk", model=Brief()), events_compaction_config=compaction)


async def compacted(service, length):
    session, began, history = await new_session(service), time.time() - length, []
    for number in range(length):
        fields = {"timestamp": began + number, "invocation_id": f"e-{number // 2}"}
        if number % _EVENTS_FOR_A_SUMMARY == _EVENTS_FOR_A_SUMMARY - 1:
            said = types.ModelContent(_WORDS)
            summary = EventCompaction(start_timestamp=began, end_timestamp=began + number - 2, compacted_content=said)
            history.append(Event(author="user", actions=EventActions(compaction=summary), timestamp=began + number))
        elif number % 2 or number % _EVENTS_FOR_A_SUMMARY == _EVENTS_FOR_A_SUMMARY - 2:
            history.append(Event(author="desk", content=types.ModelContent(_WORDS), **fields))
        else:
            history.append(Event(author="user", content=types.UserContent(_WORDS), **fields))
    await service.append_events(session, history)
    return key_of(session)


async def turns(runner, key, count):
    async def in_turn():
        for _ in range(count):
            await run_turn(runner, key, _WORDS)

    return await milliseconds(in_turn(), count)


async def run(kind, server_url, rounds):
    async with peers.empty_database(server_url) as url, ColumnSessionService(url) as service:
        for name, config, count in [("With SinceCompaction", SinceCompaction(), 10), ("With whole loads", None, 1)]:
            keys = {MEASURED: await compacted(service, 20_000), BASE: await compacted(service, 200)}
            async with DurableRunner(app=chat(), session_service=service, get_session_config=config) as runner:
                row = await interleaved(lambda key, count=count: turns(runner, key, count), keys, rounds)
            yield f"{name}: a turn at 20,000 events, against 200", row
        keys = {}
        for name, length in {MEASURED: 20_000, BASE: 2_000}.items():
            await service.append_events(session := await new_session(service), events(length))
            keys[name] = key_of(session)
        del session
        row = await interleaved(lambda key: milliseconds(service.get_session(**key)), keys, rounds)
        yield "Loading 20,000 events, against 2,000", row
