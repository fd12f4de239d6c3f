"""Unchanged code gives no alarm, for each shape of agent and workflow that the test kit knows."""

import pytest
from google.genai import types

from session_store import ColumnSessionService, adk
from session_store.replay import Verdict, check_resume, replay
from session_store.testing.restarts import agents, legs, workflows
from session_store.testing.support.comparing import as_plain
from tests.replay.support import runner_for
from tests.support import KEY

SCENARIOS = [
    each
    for each in (*workflows.WORKFLOW_SCENARIOS, *agents.AGENT_SCENARIOS)
    if not any(isinstance(leg.action, legs.Resume) for leg in each.legs)
]
# A credential is never sent.
NOT_JUDGED = {"auth_request"}


@pytest.mark.skipif(adk.RELEASE < (2, 11), reason="the earliest releases cannot run all of these shapes")
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
async def test_it_resumes_at_each_interrupt_and_replays_as_the_same(sqlite_url, scenario, monkeypatch):
    done = []
    for module in (agents, workflows):
        monkeypatch.setattr(module, "record_work", done.append)
    monkeypatch.setattr(agents.StubModel, "_answer", noting(done, agents.StubModel._answer))
    doubtful = scenario.name in NOT_JUDGED
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY)
        for leg in scenario.legs:
            history = as_plain((await service.get_session(**KEY)).events)
            if isinstance(leg.action, legs.Reply):
                done.clear()
                report = await check_resume(scenario.build(), sqlite_url)
                assert report.counts == {Verdict.NOT_JUDGED if doubtful else Verdict.RESUMES: 1}, report.lines()
                assert "model" not in done
                assert set(done) <= {"parent", "exporter", "writer", "last"}  # Callbacks, and nodes that start others.
            await legs._send(runner_for(scenario.build(), service), KEY, leg.action, history)
    done.clear()
    report = await replay(scenario.build(), sqlite_url)
    assert (report.counts, report.turn_counts.get(Verdict.NOT_JUDGED, 0)) == ({Verdict.SAME: 1}, doubtful)
    assert not {"model", "finish", "pay", "lookup", "book", "export", "summarise", "fetch", "search"} & set(done)


def noting(done, answer):
    def noted(self, prompt: list[types.Content]):
        done.append("model")
        return answer(self, prompt)

    return noted
