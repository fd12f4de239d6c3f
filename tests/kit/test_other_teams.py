"""The kit on correct services with needs of their own, which it must not blame."""

import asyncio
import contextlib
import functools
import json
import sqlite3
import subprocess
import sys
import uuid

import pytest
from google.adk.events import RequestInput
from google.adk.sessions import DatabaseSessionService
from google.adk.workflow import START, Workflow

from session_store import ColumnSessionService
from session_store.testing import KitUsageError, assert_survives_restarts, with_users
from session_store.testing.running.run_check import CHECKS, run_check
from session_store.testing.support.probe import key_of
from tests.support import ROOT

IDS = [str(uuid.UUID(int=number)) for number in range(3)]
ABOUT_USERS = ["startup.processes*", "contract.list_*", "contract.*_atomic", "values.*_ids", "restart.bool_route"]


class WithAccounts(ColumnSessionService):
    """As with a foreign key to the team's table of each app's users."""

    def accounts(self, statement, *values):
        with contextlib.closing(sqlite3.connect(f"{self.db_engine.url.database}.users", isolation_level=None)) as file:
            file.execute("CREATE TABLE IF NOT EXISTS users (app, id)")
            return file.execute(statement, values).fetchall()

    async def create_session(self, *, app_name, user_id, **rest):
        if not self.accounts("SELECT 1 FROM users WHERE app = ? AND id = ?", app_name, user_id):
            raise sqlite3.IntegrityError("FOREIGN KEY constraint failed")
        return await super().create_session(app_name=app_name, user_id=user_id, **rest)


def create_user(service, app_name, user_id):
    if len(user_id) > 128 or not user_id.isprintable():
        raise ValueError("no such name")
    service.accounts("INSERT INTO users VALUES (?, ?)", app_name, user_id)


class WithKnownUsers(ColumnSessionService):
    async def create_session(self, *, user_id, **rest):
        return await super().create_session(user_id=IDS[IDS.index(user_id)], **rest)

    async def list_sessions(self, *, app_name, user_id=None):
        return await super().list_sessions(app_name=app_name, user_id=user_id and IDS[IDS.index(user_id)])


class WithOneClient(ColumnSessionService):
    """As with a Redis pool that is made once in a process."""

    first_loop = staticmethod(functools.cache(asyncio.get_running_loop))

    async def get_session(self, **key):
        if self.first_loop() is not asyncio.get_running_loop():
            raise RuntimeError("attached to a different loop")
        return await super().get_session(**key)


def failures(service, url, only, *options):
    command = [sys.executable, "-m", "session_store", "check", f"{__name__}:{service.__name__}", url, "--json"]
    done = subprocess.run([*command, *(f"--only={name}" for name in only), *options], cwd=ROOT, capture_output=True)
    assert done.stdout, done.stderr
    return {c["name"]: c["detail"] for c in json.loads(done.stdout)["checks"] if c["status"] in ("failed", "blocked")}


def test_a_team_is_told_of_the_users_and_can_create_them(sqlite_url):
    [detail] = failures(WithAccounts, sqlite_url, ["contract.first_steps"]).values()
    assert ("the user 'user'" in detail, "--create-user" in detail) == (True, True)
    assert failures(WithAccounts, sqlite_url, ABOUT_USERS, f"--create-user={__name__}:create_user") == {}


def test_a_team_can_name_the_users(sqlite_url):
    assert failures(WithKnownUsers, sqlite_url, ABOUT_USERS, *(f"--user={id}" for id in IDS)) == {}
    with pytest.raises(KitUsageError, match="three"):
        with_users(ColumnSessionService, ids=IDS[:2])


def test_a_service_that_is_bound_to_one_loop_fails_only_the_checks_of_that(sqlite_url):
    only = ["contract.first_steps", "contract.list_*", "hosting", "restart.bool_route"]
    assert failures(WithOneClient, sqlite_url, only).keys() == {"hosting.two_sync_runner_turns"}


def ask():
    return RequestInput(message="Go on?")


def end():
    return "done"


def silent(ctx):
    with open(ctx.state["log"], "a") as log:
        log.write("x")


root_agent = Workflow(name="w", edges=[(START, silent, ask, end)])


def test_restarts_under_a_durable_runner(sqlite_url, tmp_path):
    """Only a `DurableRunner` remembers a node that left no event."""
    run = functools.partial(assert_survives_restarts, root_agent, message="go", replies=[{}], durable=True)
    open_service = with_users(functools.partial(WithAccounts, sqlite_url), create=create_user)
    result = run(open_service, state={"log": str(tmp_path / "log")}, runner_options={"lease_seconds": 30})
    assert (result.output, (tmp_path / "log").read_text()) == ("done", "xx")
    with pytest.raises(AssertionError, match="needs a ColumnSessionService"):
        run(
            functools.partial(DatabaseSessionService, f"sqlite+aiosqlite:///{tmp_path}/adk.db"),
            state={"log": str(tmp_path / "log")},
        )


class AsFromThePackageIndex(ColumnSessionService):
    """Faults of published services: no listing of an app, one space of ids, unshared initial state, silent appends."""

    async def list_sessions(self, *, app_name, user_id):
        return await super().list_sessions(app_name=app_name, user_id=user_id or "nobody")

    async def create_session(self, *, app_name, user_id, state=None, session_id=None):
        if session_id in [other.id for other in (await super().list_sessions(app_name=app_name)).sessions]:
            raise sqlite3.IntegrityError("UNIQUE constraint failed: sessions.id")
        initial = {} if state and ("user:first" in state or "app:new" in str(state)) else state
        return await super().create_session(app_name=app_name, user_id=user_id, state=initial, session_id=session_id)

    async def append_event(self, session, event):
        if await self.get_session(**key_of(session)):
            await super().append_event(session, event)
        return event


def test_one_fault_is_not_blamed_on_other_subjects(sqlite_url):
    def status(name):
        return run_check(CHECKS[name], functools.partial(AsFromThePackageIndex, sqlite_url)).status

    blamed = ["contract.list_sessions", "contract.same_id_elsewhere", "contract.append_to_a_deleted_session"]
    assert list(map(status, blamed)) == ["failed"] * 3
    others = ["contract.list_order", "contract.list_includes_state", "contract.last_update_time", "values.similar_ids"]
    assert list(map(status, [*others, "writes.concurrent_shared_state"])) == ["passed"] * 5
    assert status("writes.failed_append_leaves_the_handle") == "skipped"
