"""The kit as a team meets it: in a folder of their own, with their own tools."""

import functools
import os
import subprocess
import sys
import time

import pytest

from session_store.testing.processes.launcher import START_METHOD_VARIABLE, run_in_new_processes

THEIR_SERVICE = """
from session_store import ColumnSessionService

class Theirs(ColumnSessionService):
    async def list_sessions(self, **arguments):
        listed = await super().list_sessions(**arguments)
        listed.sessions.reverse()
        return listed
"""

THEIR_TESTS = f"""
import functools
import pytest
from session_store.testing import ConformanceSuite, SessionServiceSuite
{THEIR_SERVICE}
@pytest.fixture
def open_service(tmp_path):
    return functools.partial(Theirs, f"sqlite:///{{tmp_path}}/sessions.db")

class TestLenient(SessionServiceSuite):
    pass

class TestStrict(ConformanceSuite):
    strict = True

class TestMistaken(ConformanceSuite):
    @pytest.fixture
    def open_service(self):
        return functools.partial(lambda url: None, "postgresql://app:s3cret@127.0.0.1/app")
"""

THEIR_SCRIPT = """
import functools
from google.adk.workflow import START, Workflow
from session_store import ColumnSessionService
from session_store.testing import assert_survives_restarts

def greet():
    return "hello"

root_agent = Workflow(name="flow", edges=[(START, greet)])

def main():
    open_service = functools.partial(ColumnSessionService, "sqlite:///sessions.db")
    print(assert_survives_restarts(root_agent, open_service, message="hi").output)
"""

# A None in sys.modules makes an import fail, as if the package were not installed.
WITHOUT_PYTEST_OR_FORK = """
import os, sys
sys.modules["pytest"] = sys.modules["_pytest"] = None
vars(os).pop("fork", None)
"""


def python(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_plain_pytest_needs_one_fixture_and_no_plugin(tmp_path):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/test_theirs.py").write_text(THEIR_TESTS)
    # In this import mode a new process cannot find the test module by its name.
    options = "--import-mode=importlib", "-rA", "-k", "list_order or routed_approval"
    done = python(tmp_path, "-P", "-m", "pytest", *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "2 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert "XFAIL checks/test_theirs.py::TestLenient::test_conformance[contract.list_order]" in done.stdout
    assert "FAILED checks/test_theirs.py::TestStrict::test_conformance[contract.list_order]" in done.stdout
    assert "What users would see: a client that opens the last listed conversation" in done.stdout
    assert "rather than a lambda" in done.stdout
    assert "s3cret" not in done.stdout


def test_the_command_needs_neither_pytest_nor_fork(tmp_path):
    (tmp_path / "their_store.py").write_text(THEIR_SERVICE)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_PYTEST_OR_FORK)
    arguments = "check", "their_store:Theirs", "sqlite:///sessions.db", "--only", "restart.routed_approval"
    variables = {"PYTHONPATH": str(tmp_path / "site"), START_METHOD_VARIABLE: "spawn"}
    done = python(tmp_path, "-P", "-m", "session_store", *arguments, **variables)
    assert done.stdout.startswith("ok    restart.routed_approval\n"), done.stdout + done.stderr
    assert (done.returncode, done.stderr) == (0, "")


def test_an_agent_may_stand_in_the_main_script(tmp_path):
    (tmp_path / "script.py").write_text(THEIR_SCRIPT + "\nif __name__ == '__main__':\n    main()")
    done = python(tmp_path, "script.py")
    assert done.stdout == "hello\n", done.stderr


def test_a_script_that_would_start_itself_for_ever_is_stopped(tmp_path):
    (tmp_path / "script.py").write_text(THEIR_SCRIPT + "\nmain()")
    done = python(tmp_path, "script.py")
    assert 'put the call under `if __name__ == "__main__":`' in done.stderr


def test_each_call_gets_a_process_of_its_own():
    outcomes = run_in_new_processes(os.getpid, os.getpid) + run_in_new_processes(os.getpid)
    assert len({os.getpid(), *(outcome.returned for outcome in outcomes)} - {None}) == 4


@pytest.mark.parametrize(
    ("call", "seconds", "error"),
    [
        (functools.partial(time.sleep, 600), 0.2, "no answer within 0.2 s"),
        (functools.partial(os._exit, 3), 60, "the process ended early: it printed nothing"),
    ],
)
def test_a_process_that_hangs_or_vanishes_is_reported(call, seconds, error):
    assert [outcome.error for outcome in run_in_new_processes(call, seconds=seconds)] == [error]
