"""docs/replay.md: stored sessions against the same code, and against changed code."""

import asyncio
import sys
from pathlib import Path

from google.adk.events import RequestInput
from google.adk.runners import Runner

from session_store import ColumnSessionService
from session_store.replay import (
    Agent,
    DeployReport,
    Group,
    Result,
    Source,
    Verdict,
    assert_replays,
    assert_resumes,
    check_resume,
    replay,
)
from tests.released.programs.agents.shop.agent import Stub, help_desk, refunds, root_agent, send
from tests.released.shell import AGENTS, command, raises, report

URL: Source = sys.argv[1]
FOLDER: Agent = AGENTS / "shop"
ONLY = {"user_id": "alice", "session_id": "1", "limit": 5, "strict": True, "timeout": 120, "legacy_timezone": "UTC"}
ONLY_OPTIONS = "--user alice --session 1 --limit 5 --strict --timeout 120 --legacy-timezone UTC"
CHANGED = """
from tests.released.programs.agents.shop.agent import Stub, help_desk

def find_order(number: int):
    return {"shipped": True, "trace_id": "t", "api_key": "s3cret"}

desk = help_desk(find_order)
talkative = help_desk(model=Stub(answer="Soon."))
"""


def ask_a_manager():
    yield RequestInput(message="Refund?")


async def record():
    async with ColumnSessionService(URL) as service:
        options = {"session_service": service, "auto_create_session": True}
        for session_id, amount in (("1", "500"), ("2", "20")):
            await send(Runner(app_name="shop", node=root_agent, **options), session_id, amount)
        await send(Runner(app_name="desk", agent=help_desk(), **options), "1", "Where is my order?")


async def with_functions():
    steps = []
    options = ONLY | {"source": URL, "progress": lambda *step: steps.append(step)}
    same = await replay(agent=help_desk(), app_name="desk", ignore=["trace_id"], run_tools=True, **options)
    assert isinstance(same, DeployReport) and (same.ok, same.counts[Verdict.SAME], bool(steps)) == (True, 1, True)

    talkative = help_desk(model=Stub(answer="Soon."))
    differs = await replay(talkative, app_name="desk", run_models=True, show_credentials=True, **options)
    [group] = differs.groups
    assert isinstance(group, Group) and (group.count, group.sessions) == (1, [("desk", "alice", "1")])
    result = group.example
    assert isinstance(result, Result) and (result.app_name, result.user_id, result.session_id) == group.sessions[0]
    assert (result.verdict, result.turn) == (Verdict.DIFFERS, 1) and "Soon." in " ".join(result.details)
    assert result.cause in "\n".join(differs.lines()) and differs.to_dict()["counts"]["differs"] == 1

    assert (await check_resume(agent=FOLDER, app_name="shop", **options)).counts[Verdict.RESUMES] == 1
    renamed = await check_resume(refunds(ask_a_manager), URL, app_name="shop")
    assert (renamed.ok, renamed.groups[0].example.verdict) == (False, Verdict.ASKS_AGAIN)


def with_assertions():
    command(f"export --app shop {URL} conversations.jsonl")
    assert assert_replays(agent=root_agent, source="conversations.jsonl", ignore=["trace_id"]).counts["same"] == 2
    assert assert_resumes(agent=root_agent, source=URL, app_name="shop").counts["resumes"] == 1
    for assertion in (assert_replays, assert_resumes):
        with raises(AssertionError):
            assertion(refunds(ask_a_manager), URL, app_name="shop")


def with_commands():
    assert report(f"replay {FOLDER} {URL} --app shop {ONLY_OPTIONS}")["counts"]["same"] == 1
    assert (
        report(f"check-resume {FOLDER}/agent.py:root_agent {URL} --app shop {ONLY_OPTIONS}")["counts"]["resumes"] == 1
    )
    Path("changed.py").write_text(CHANGED)
    desk = f"replay changed:desk {URL} --app desk"
    command(desk)
    command(f"{desk} --run-tools --show-credentials --ignore trace_id", status=1)
    command(f"{desk} --run-tools --ignore trace_id --ignore api_key")
    assert "Soon." in command(f"replay changed:talkative {URL} --app desk --run-models", status=1)


asyncio.run(record())
asyncio.run(with_functions())
with_assertions()
with_commands()
assert DeployReport(strict=True).groups == []
assert [Verdict.FAILS, Verdict.REPEATS, Verdict.ENDS_SILENTLY, Verdict.NOT_JUDGED] == [
    "would fail",
    "would repeat a finished node",
    "would end silently",
    "not judged",
]
