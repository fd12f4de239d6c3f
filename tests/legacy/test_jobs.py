"""An upgrade in several processes. Each worker has to import ADK, so few tests start one."""

import argparse
import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import alembic.command
import alembic.config
import pytest

from session_store import legacy
from session_store.errors import InvalidInputError, UpgradeError
from session_store.legacy.adk_tables import fence
from session_store.legacy.commands.passes import workers
from tests.legacy import bulk
from tests.legacy.processes import COMMAND, copied
from tests.legacy.support import assert_holds, key_of, old_append
from tests.legacy.test_verified import OF_SESSION
from tests.protection.support import OLD, id_of
from tests.servers import sql
from tests.support import ROOT, cli, cli_json

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


class Seen:
    def __init__(self):
        self.processes, self.tasks = [], []


@pytest.fixture
def seen(monkeypatch):
    """Makes the command wait for its workers, so that the first batch of each pass goes to one."""
    seen = Seen()

    @contextlib.asynccontextmanager
    async def started(*arguments, original=workers.started):
        async with original(*arguments) as started_workers:
            seen.processes += [worker._process for worker in started_workers]
            for worker in started_workers:
                await worker.is_usable()
            yield started_workers

    async def run(self, context, task, original=workers.Worker.run):
        seen.tasks.append(task.action)
        return await original(self, context, task)

    monkeypatch.setattr(workers, "started", started)
    monkeypatch.setattr(workers.Worker, "run", run)
    yield seen
    assert all(process.returncode is not None for process in seen.processes)


async def test_a_worker_copies_encrypts_and_verifies(url, truth, seen, monkeypatch):
    monkeypatch.setenv("SESSION_STORE_KEYS", OLD)
    await bulk.fill(url, 600, per_session=2)
    report = await legacy.upgrade(url, jobs=2)
    assert (report.phase, report.counts["events_copied"]) == ("finished", report.counts["events"])
    assert set(seen.tasks) == {"copy", "verify", "scan"}
    [worker] = seen.processes
    assert OLD not in " ".join(worker.args) and url not in " ".join(worker.args)
    assert list((await cli_json("rekey", url, "--dry-run"))["rows"]) == [id_of(OLD)]
    await assert_holds(url, truth)


@on_postgresql
async def test_a_worker_on_another_driver_finds_damage_before_and_behind_the_fence(url, truth, seen, monkeypatch):
    early, late = [session for session in truth["sessions"] if session["events"]][:2]

    async def damage(session):
        await sql(url, f"UPDATE store_events SET author = 'edited' WHERE {OF_SESSION} AND seq = 1", **key_of(session))

    async def put_up(database, original=fence.put_up):
        await damage(late)
        await original(database)

    await legacy.upgrade(url, live=True)
    await damage(early)
    monkeypatch.setattr(fence, "put_up", put_up)
    report = await legacy.finish(url.replace("postgresql:", "postgresql+psycopg:"), jobs=2)
    assert (report.phase, set(seen.tasks)) == ("live", {"copy", "verify", "scan"})
    assert {row.key[:3] for row in report.differences.rows} == {tuple(key_of(s).values()) for s in (early, late)}


@on_sqlite
async def test_a_worker_that_dies_behind_the_fence_leaves_it_lifted(url, truth, seen):
    def kill(step, *_):
        if step == "Catching up":
            seen.processes[0].kill()

    async def put_up(database, original=fence.put_up):
        await old_append(url, truth["sessions"][0], id="late")
        await original(database)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UpgradeError, match="worker process ended"):
        patch.setattr(fence, "put_up", put_up)
        await legacy.upgrade(url, jobs=2, progress=kill)
    await old_append(url, truth["sessions"][0], id="later")
    report = await legacy.upgrade(url)
    assert (report.phase, report.counts["events_copied"]) == ("finished", 2)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@on_postgresql
async def test_a_killed_command_takes_its_worker_along(url, truth):
    """Each batch stalls in its transaction, so both processes are killed in the middle of a write."""
    await bulk.fill(url, 1200, per_session=2)
    await legacy.upgrade(url, live=True)
    await sql(
        url,
        "TRUNCATE store_sessions, store_events, store_session_states, store_interrupts, store_legacy_sessions",
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(99); RETURN NULL; END'",
        "CREATE TRIGGER stall AFTER INSERT ON store_events EXECUTE FUNCTION stall()",
    )
    stalled = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    with subprocess.Popen([*COMMAND, "finish", "--jobs", "2", url], stderr=subprocess.DEVNULL) as command:
        try:
            while len(await sql(url, f"SELECT pid {stalled}")) < 3:  # The command itself writes two batches at once.
                assert command.poll() is None
                await asyncio.sleep(0.2)
            parents = {stat: _parent_in(stat) for stat in Path("/proc").glob("[0-9]*/stat")}
            [worker] = [int(stat.parent.name) for stat, parent in parents.items() if parent == command.pid]
        finally:
            os.kill(command.pid, signal.SIGKILL)
    async with asyncio.timeout(30):
        while is_running(worker):
            await asyncio.sleep(0.05)
    await sql(url, f"SELECT pg_terminate_backend(pid) {stalled}", "DROP TRIGGER stall ON store_events")
    report = await legacy.finish(url)
    assert (report.phase, await copied(url)) == ("finished", report.counts["events"])
    await assert_holds(url, truth)


def _parent_in(stat):
    with contextlib.suppress(OSError):
        return int(stat.read_text().rpartition(") ")[2].split()[1])


@pytest.fixture
def failing_workers(monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "raise SystemExit(3)")


async def through_the_command(url):
    assert (await cli("upgrade", "--jobs", 3, url)).exit_code == 0


async def through_alembic(url):
    config = alembic.config.Config(ROOT / "alembic.ini", cmd_opts=argparse.Namespace(x=[f"url={url}", "jobs=3"]))
    await asyncio.to_thread(alembic.command.upgrade, config, "head")


@on_sqlite
@pytest.mark.parametrize("upgrade", [through_the_command, through_alembic])
async def test_the_upgrade_goes_on_without_workers_that_cannot_start(url, truth, seen, failing_workers, upgrade):
    await upgrade(url)
    assert (len(seen.processes), seen.tasks, (await legacy.status(url)).phase) == (2, [], "finished")


@on_sqlite
@pytest.mark.parametrize(
    ("fewest_events", "options", "started"), [(20_000, {}, 0), (5, {}, 1), (5, {"max_events_per_second": 1e6}, 0)]
)
async def test_by_default_only_a_large_upgrade_without_a_rate_limit_starts_workers(
    url, truth, seen, failing_workers, monkeypatch, caplog, fewest_events, options, started
):
    monkeypatch.setattr(workers, "_FEWEST_EVENTS", fewest_events)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert (await legacy.upgrade(url, **options)).ok
    assert len(seen.processes) == caplog.text.count("did not start") == started


@on_sqlite
async def test_jobs_that_cannot_be_are_refused_and_printing_the_sql_starts_none(url, truth, seen):
    for options in ({"jobs": 0}, {"jobs": 65}, {"jobs": "2"}, {"jobs": 2, "max_events_per_second": 10}):
        with pytest.raises(InvalidInputError, match="--jobs"):
            await legacy.upgrade(url, **options)
    assert (await cli("upgrade", "--sql", "--jobs", 2, url)).stdout == (await cli("upgrade", "--sql", url)).stdout
    assert (seen.processes, (await legacy.status(url)).phase) == ([], None)
