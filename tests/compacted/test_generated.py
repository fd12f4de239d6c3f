"""Generated agents hold one conversation twice: on whole loads, and with `SinceCompaction`. Nothing may differ."""

import json
import random
import re

import pytest
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.runners import Runner

from session_store import ColumnSessionService, DurableRunner, SinceCompaction, adk
from session_store.operations import list_interrupts
from session_store.storage.compacted import shortlist
from session_store.testing.crashes.trail import is_checkpoint
from tests.generated import answer, build, generate, run_options
from tests.generated.models import PlannedModel
from tests.support import run_turn

# Their events have no fixed order, so neither have the summaries' ranges.
SIDE_BY_SIDE = (
    "race",
    "handled_timeout",
    "first_wins",
    "stops_a_sibling",
    "join",
    "fan_in",
    "workers",
    "gather",
    "parallel",
    "parallel_tools",
)
KEY = {"app_name": "generated", "user_id": "u", "session_id": "s"}
SHOWN = {"author", "branch", "node_info", "content", "output", "error_code", "custom_metadata", "isolation_scope"}
TURNS = 14


def without_ids(text):
    return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "", text)


def outline(session):
    """The models put a digest of their prompt into what they say, so this shows prompts too."""
    # Whether a workflow's checkpoint is stored before its next node compacts differs even between two whole loads.
    times = [event.timestamp for event in session.events if not is_checkpoint(event.actions.agent_state)]
    lines = []
    for event in session.events:
        summary = event.actions.compaction
        covers = summary and [[summary.start_timestamp <= time <= summary.end_timestamp for time in times].count(True)]
        said = summary and summary.compacted_content.model_dump_json()
        lines.append(without_ids(f"{event.model_dump_json(include=SHOWN, exclude_none=True)} {covers} {said}"))
    return [*lines, without_ids(json.dumps(session.state, sort_keys=True))]


async def converse(seed, kind, is_short):
    rng, case = random.Random(seed), generate(seed, without=SIDE_BY_SIDE)
    window = {"compaction_interval": rng.randint(1, 3), "overlap_size": rng.randint(0, 2)}
    tokens = {"token_threshold": rng.choice([20, 100]), "event_retention_size": rng.randint(0, 4)}
    app, options = build(case), run_options(case)
    app.events_compaction_config = EventsCompactionConfig(
        summarizer=LlmEventSummarizer(llm=PlannedModel(name="summarizer")),
        **rng.choice([window, window | tokens, tokens | {"compaction_interval": 99, "overlap_size": 0}]),
    )
    config = SinceCompaction(overlap_size=0 if kind is DurableRunner else window["overlap_size"])
    run_config = options.run_config.model_copy(update={"get_session_config": config if is_short else None})
    async with ColumnSessionService("sqlite://") as service, kind(app=app, session_service=service) as runner:
        await service.create_session(**KEY, state=options.state)
        endings, spared = [], 0
        for turn in range(TURNS):
            events = (await service.get_session(**KEY)).events
            spared += len(events) - len((await service.get_session(**KEY, config=config)).events)
            waiting, draw = (await list_interrupts(service)).items, rng.random()
            try:
                if draw < 0.08 and events:
                    target = rng.choice([event.invocation_id for event in events if event.author == "user"])
                    await runner.rewind_async(user_id="u", session_id="s", rewind_before_invocation_id=target)
                elif draw < 0.55 and waiting:
                    question = rng.choice(waiting)
                    await run_turn(runner, KEY, question.reply(answer(question)), run_config=run_config)
                else:
                    await run_turn(runner, KEY, f"message {turn} " + "word " * 40, run_config=run_config)
            except Exception as error:  # Some agents are meant to fail.
                endings.append((turn, type(error).__name__))
        return endings, outline(await service.get_session(**KEY)), spared


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)])
async def test_a_conversation_goes_as_it_does_on_whole_loads(seeds, monkeypatch):
    monkeypatch.setattr(shortlist, "_WORTH_A_WRITE", 1)
    shortened = 0
    for seed in seeds:
        kind = DurableRunner if seed % 2 else Runner
        *whole, _ = await converse(seed, kind, is_short=False)
        *short, spared = await converse(seed, kind, is_short=True)
        assert short == whole, f"seed {seed}"
        shortened += spared > 0
    print(f"{shortened} of {len(seeds)} conversations had loads that left events out.")
    assert shortened >= len(seeds) / (10 if adk.RELEASE < (2, 1) else 3), "2.0 does not compact under an LlmAgent"
