import functools
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import google.adk
import pytest
from google.adk.sessions import InMemorySessionService

from session_store import ColumnSessionService
from session_store.testing import ConformanceSuite
from session_store.testing.support.services import run_on_own_loop
from tests import servers
from tests.kit import faulty
from tests.support import run_command

OURS = "session_store:ColumnSessionService"
SECRET_URL = "postgresql://app:s3cr%40t@127.0.0.1/app"


def check(*arguments, **options):
    return run_command("check", *arguments, **options)


def rows(url, query):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
        return database.execute(query).fetchall()


def test_a_sound_service_passes_with_the_url_from_the_environment(shared_sqlite_url):
    result = check(OURS, "--only", "fields", env={"SESSION_STORE_URL": shared_sqlite_url})
    assert result.exit_code == 0
    assert "ok    fields.every_event_field\n" in result.stdout
    assert "2 passed, 0 required and 0 advisable failed, 0 skipped" in result.stdout


def test_a_failure_says_what_was_lost_and_what_users_would_see(shared_sqlite_url):
    only = "--only", "*.output_for", "--only", "restart.use_as_output"
    result = check("tests.kit.faulty:forgets_output_for", shared_sqlite_url, *only)
    assert result.exit_code == 1
    assert result.stdout.startswith(
        "FAIL  resume.node_info.output_for (required)\n"
        "      node_info.output_for was not stored\n"
        "      What users would see: a parent node that used run_node(use_as_output=True) runs again\n"
    )
    # ADK 2.0.0 goes on without the parent's output, where later releases run the parent again.
    symptom = "not 'from the child'" if google.adk.__version__ == "2.0.0" else "parent ran again"
    assert f"{symptom}. Cause: node_info.output_for was not stored" in result.stdout


@pytest.mark.parametrize(("flags", "exit_code"), [((), 0), (("--strict",), 1)])
def test_an_advisable_failure_counts_only_when_strict(shared_sqlite_url, flags, exit_code):
    arguments = "tests.kit.faulty:ListsNewestFirst", shared_sqlite_url, "--only", "contract.list_*", "--json"
    result = check(*arguments, *flags)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (exit_code, exit_code == 0)
    assert (report["passed"], report["failed_required"], report["failed_advisable"]) == (2, 0, 1)
    [failure] = [entry for entry in report["checks"] if entry["status"] == "failed"]
    assert (failure["name"], failure["level"]) == ("contract.list_order", "advisable")


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("StaleWhenNew", "an append to the session that create_session returned raised"),
        ("StaleAfterAnAppend", "a second append to the same session object raised"),
        ("StaleWhenLoaded", "an append to the session that get_session returned raised"),
        ("LoadsNoEvents", "after two appends, the number of events is 0, not 2"),
    ],
)
def test_a_fault_in_the_first_steps_is_the_one_failure(sqlite_url, service, cause):
    only = "--only=contract.generated_ids", "--only=contract.append_after_*", "--only=writes.stale_handle"
    result = check(f"tests.kit.faulty:{service}", sqlite_url, *only, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failed_required"], report["failed_advisable"]) == (1, 1, 0)
    passed, failed, blocked, *_ = report["checks"]
    assert (passed["status"], failed["name"]) == ("passed", "contract.first_steps")
    assert failed["detail"].startswith(cause)
    assert (blocked["status"], blocked["effect"]) == ("blocked", None)


def test_blocked_checks_are_counted_and_not_listed(sqlite_url):
    result = check("tests.kit.faulty:StaleWhenNew", sqlite_url, "--only=startup.processes_*", "--only=fields")
    assert result.stdout.startswith("FAIL  contract.first_steps (required)\n")
    assert result.output.count("What users would see") == 1
    assert "Blocked by the failure above: 3 more." in result.stdout


def test_a_clean_up_that_always_fails_is_explained_once(sqlite_url):
    result = check("tests.kit.faulty:CannotDelete", sqlite_url, "--only=contract.list_*", "--only=fields")
    assert result.stdout.count("NotImplementedError") == 1
    assert "Left behind: data of 4 more checks" in result.stdout


def test_a_suite_fails_once_for_a_fault_in_the_first_steps(sqlite_url):
    suite = type("Suite", (ConformanceSuite,), {})()
    open_service = functools.partial(faulty.StaleWhenNew, sqlite_url)
    # The repeat stands for a plugin that runs failed tests again.
    for _ in range(2):
        with pytest.raises(pytest.fail.Exception, match=r"contract\.first_steps, required: an append"):
            suite.test_conformance("writes.equal_timestamps", open_service)
        with pytest.raises(pytest.skip.Exception, match=r"blocked by contract\.first_steps"):
            suite.test_conformance("resume.output", open_service)


def test_it_removes_what_it_wrote_and_nothing_else(sqlite_url):
    async def add_a_real_session():
        async with ColumnSessionService(sqlite_url) as service:
            await service.create_session(app_name="shop", user_id="user", state={"user:a": 1, "app:b": 2})

    run_on_own_loop(add_a_real_session())
    names = "startup.processes_*", "contract.state_scopes", "values.similar_ids", "restart.routed_approval"
    assert check(OURS, sqlite_url, *(f"--only={name}" for name in names)).exit_code == 0
    assert rows(sqlite_url, "SELECT app_name FROM store_sessions") == [("shop",)]
    assert rows(sqlite_url, "SELECT count(*) FROM store_events") == [(0,)]
    for table, kept in ("store_user_states", 1), ("store_app_states", 2):
        query = f"SELECT app_name, CAST(value AS TEXT) FROM {table} WHERE value != 'null'"
        assert rows(sqlite_url, query) == [("shop", str(kept))]


class OneMemory(InMemorySessionService):
    async def delete_app(self, *, app_name):
        for store in self.sessions, self.user_state, self.app_state:
            store.pop(app_name, None)


memory = OneMemory()


def open_memory(url):
    print("connecting to", url)
    return memory


def test_a_service_with_delete_app_is_left_with_nothing():
    result = check(f"{__name__}:open_memory", "memory://", "--only", "contract.state_scopes", "--json")
    report = json.loads(result.stdout)
    assert (report["passed"], report["left_behind"]) == (1, [])
    assert (memory.sessions, memory.user_state, memory.app_state) == ({}, {}, {})


def test_a_service_that_keeps_nothing_across_a_restart_fails():
    result = check(f"{__name__}:open_memory", "memory://", "--only", "restart.chat_history")
    assert result.exit_code == 1
    assert "A new service object does not find the session" in result.stdout


class FailsToAppend(InMemorySessionService):
    def __init__(self, url):
        super().__init__()
        self.url = url

    async def append_event(self, session, event):
        assert "s3cr" not in " ".join(sys.orig_argv)
        raise ConnectionError(f"\x1b[2Jlost {self.url}, password s3cr@t")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_reports_show_no_password_and_no_terminal_escape(flags):
    only = "--only", "contract.flush", "--only", "restart.chat_history"
    result = check(f"{__name__}:FailsToAppend", SECRET_URL, *only, *flags)
    assert result.exit_code == 1
    assert result.output.count("lost postgresql://app:***@127.0.0.1/app, password ***") == 1
    assert "s3cr" not in result.output
    assert "\x1b" not in result.output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "words"),
    [
        ((OURS,), 2, "Missing argument 'URL'"),
        ((SECRET_URL, OURS), 2, "name the service first, as module:Class"),
        (("no_such_module:Service", SECRET_URL), 2, "No module named 'no_such_module'"),
        (("session_store:Missing", SECRET_URL), 2, "cannot load session_store:Missing"),
        (("google.adk.sessions:InMemorySessionService", SECRET_URL), 2, "cannot be called with just a URL"),
        (("os.path:basename", SECRET_URL), 2, "returns a new BaseSessionService"),
        ((OURS, "not a url"), 2, "Check the URL"),
        ((OURS, SECRET_URL, "--only", "nothing"), 2, "The groups are startup, contract"),
        (("tests.kit.faulty:leaks_its_url", SECRET_URL), 1, "does not work at all"),
    ],
)
def test_a_wrong_call_gets_one_clear_message(arguments, exit_code, words):
    result = check(*arguments, env={"SESSION_STORE_URL": None})
    assert result.exit_code == exit_code
    assert words in result.output
    assert "s3cr" not in result.output


def test_a_server_that_is_down_ends_the_run_with_one_line():
    result = check(OURS, f"postgresql://app:s3cret@127.0.0.1:{servers.free_port()}/app")
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert line.startswith("Error: the service does not work at all")
    assert "s3cret" not in line


def test_help_has_an_example_and_does_not_import_adk():
    script = (
        "import sys; from session_store.cli import main\n"
        "main(['check', '--help'], standalone_mode=False); assert 'google.adk' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "\n  Example: session-store check " in shown
