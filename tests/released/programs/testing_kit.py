"""docs/testing-kit.md, with a few of the kit's checks, and the README's demo."""

import re
import sys
from pathlib import Path

from tests.released.shell import command, python, release, report

URL = sys.argv[1]
MORE_TESTS = """
import functools

import pytest

from session_store import ColumnSessionService, testing
from tests.released.programs.agents.shop.agent import root_agent


@pytest.fixture
def open_service(tmp_path) -> testing.OpenService:
    return functools.partial(ColumnSessionService, f"sqlite:///{tmp_path}/sessions.db")


class TestStrictly(testing.ConformanceSuite):
    strict = True


class TestRestarts(testing.RestartSuite):
    pass


def test_a_refund_with_every_argument(open_service):
    reply: testing.ReplyValue = {"ok": True}
    run = testing.assert_survives_restarts(
        agent=root_agent, open_service=open_service, message="500", replies=[reply], state={"at": 1}, ignore=["at"]
    )
    assert isinstance(run, testing.Run) and (run.output, run.state["amount"]) == ("refunded 500", 500)
    assert run.steps[-1] == "node refunds@1/refund@1"


def test_a_refund_with_a_service_that_cannot_be_sent():
    with pytest.raises(testing.KitUsageError):
        testing.assert_survives_restarts(root_agent, lambda: None, message="500")
"""

page = (release() / "docs/testing-kit.md").read_text("utf-8")
for code, name in re.findall(r"^```python\n(# (test_\w+\.py).*?)^```", page, re.M | re.S):
    Path(name).write_text(code, "utf-8")
Path("test_more.py").write_text(MORE_TESTS)
assert "7 passed" in python("-m pytest -k 'output_for or routed_approval or test_a_refund'")

check = f"check session_store:ColumnSessionService {URL} --only resume.node_info.output_for --only '*.stale_*' --strict"
checked = report(check)
assert checked["ok"] and not checked["left_behind"] and {each["status"] for each in checked["checks"]} == {"passed"}
assert {"name", "level", "status", "detail", "effect"} <= set(checked["checks"][0])

command(f"demo {URL}")
assert len(report(f"sessions {URL}")["sessions"]) == 1
