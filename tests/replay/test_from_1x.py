"""What real 1.x releases recorded replays as the same, except where a real run on today's release differs too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from session_store import adk
from session_store.replay import Verdict, check_resume, replay
from tests import releases
from tests.replay import agents_of_1x
from tests.replay.agents_of_1x import CONVERSATIONS, work

pytestmark = [
    pytest.mark.old_releases,
    pytest.mark.skipif(adk.RELEASE < (2, 17), reason="the differences are those to the newest release"),
]
IN_ALL = {
    "transfer_with_callbacks",  # On 2.x, the after_agent_callback of an agent that transfers does not run.
    "agent_tool_no_summary",  # On 2.x, the result of an AgentTool with skip_summarization is also text.
    "callback_answers",  # On 2.x, output_key takes the answer of a before_agent_callback.
    "confirmation_in_sequence",  # On 1.x, a sequence that is not resumable goes on past a confirmation.
    "long_running_resumable",  # On 2.x, the model is asked about a long-running tool's first result.
}
IN_EARLY = {
    "no_summary",  # They write "" to output_key after a tool with skip_summarization.
    "confirmation_in_resumable_sequence",  # They leave out the agents after the one that was approved.
}
IN_EARLIEST = {"confirmation", "waiting"}  # It asks the model once more while a confirmation is open.
TRUE_DIFFERENCES = {"1.16.0": IN_ALL | IN_EARLY | IN_EARLIEST, "1.22.0": IN_ALL | IN_EARLY, "1.40.0": IN_ALL}
# It stops before it runs the tool. The record looks like that of a tool that returned None, so a replay misses this.
UNSEEN = ("1.16.0", "long_running_resumable")


def really_run(python, driver, folder):
    outcomes = folder / "outcomes.json"
    subprocess.run([python, agents_of_1x.__file__, f"{driver}:///{folder}/adk.db", outcomes], check=True)
    return json.loads(outcomes.read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return really_run(sys.executable, "sqlite+aiosqlite", tmp_path_factory.mktemp("today"))


@pytest.mark.parametrize("release", TRUE_DIFFERENCES)
async def test_a_replay_shows_the_true_differences_and_no_others(release, today, tmp_path):
    python = releases.install(release, Path(os.environ.get("TEST_RELEASES_FOLDER") or tmp_path))
    then = really_run(python, "sqlite" if release == "1.16.0" else "sqlite+aiosqlite", tmp_path)
    assert {name for name in then if then[name] != today[name]} == TRUE_DIFFERENCES[release]

    url = f"sqlite:///{tmp_path}/adk.db"
    for name in then:
        agent = CONVERSATIONS[name][0]
        report = await replay(agent, url, session_id=name)
        expected = Verdict.DIFFERS if name in TRUE_DIFFERENCES[release] and (release, name) != UNSEEN else Verdict.SAME
        assert report.counts == {expected: 1}, report.lines()
        if name.startswith("waiting"):
            report = await check_resume(agent, url, session_id=name)
            assert report.counts == {Verdict.RESUMES: 1}, report.lines()
    assert work == []
