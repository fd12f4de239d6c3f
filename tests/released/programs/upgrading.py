"""docs/upgrading.md and docs/preflight.md, as commands and as functions, on tables that ADK 1.14 wrote."""

import asyncio

from google.adk.events import Event
from google.adk.runners import Runner

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import UpgradeError
from tests.released.programs.agents.shop.agent import root_agent, send
from tests.released.shell import command, database_of_1x, raises, report, sqlite

ZONE = "--legacy-timezone UTC"
DAMAGE = "UPDATE events SET actions = x'00' WHERE rowid = (SELECT max(rowid) FROM events)"
CHANGE = "UPDATE events SET author = 'changed' WHERE rowid = (SELECT min(rowid) FROM events)"


def count_events(sessions):
    return sum(len(session["events"]) for session in sessions)


async def write_with_2x(url):
    async with ColumnSessionService(url) as service:
        runner = Runner(app_name="refunds", node=root_agent, session_service=service, auto_create_session=True)
        await send(runner, "waiting", "500")


def with_a_restart():
    url, sessions = database_of_1x("restart.db")
    status = report(f"status {ZONE} {url}")
    assert (status["ok"], status["phase"], status["counts"]["sessions_to_copy"]) == (True, None, len(sessions))
    assert "CREATE TABLE" in command(f"upgrade --sql {ZONE} {url}")
    assert report(f"export {ZONE} --force-timezone --set-aside {url} old.jsonl")["events"] == count_events(sessions)

    done = report(f"upgrade {ZONE} --force-timezone --jobs 1 --max-events-per-second 100000 {url}")
    assert (done["phase"], done["counts"]["events_copied"]) == ("finished", count_events(sessions))
    assert report(f"verify {url}")["ok"]
    command(f"drop-legacy {url}", status=1, stdin="n\n")
    assert report(f"drop-legacy --yes {url}")["phase"] == "dropped"
    assert sqlite("restart.db", "SELECT count(*) FROM store_events") == [(count_events(sessions),)]


def without_downtime_and_back():
    url, _ = database_of_1x("live.db")
    assert report(f"upgrade --live --adk-version 1.14 {ZONE} {url}")["phase"] == "live"
    sqlite("live.db", CHANGE)
    assert report(f"verify {url}", status=1)["differences"]["count"] == 1
    finish = f"finish --recopy --set-aside --jobs 1 --max-events-per-second 100000 {url}"
    assert report(finish)["phase"] == "finished"
    asyncio.run(write_with_2x(url))
    back = report(f"rollback --adk-version 1.14 {ZONE} {url}")
    assert (back["phase"], back["counts"]["events_written_back"]) == ("rolled_back", 3)
    sqlite("live.db", DAMAGE.replace("max(rowid)", "min(rowid) + 1"))
    assert report(f"upgrade --set-aside --recopy {ZONE} {url}")["phase"] == "finished"


async def looking_first():
    url, sessions = database_of_1x("looking.db")
    sqlite("looking.db", DAMAGE)
    sqlite("looking.db", "ALTER TABLE sessions ADD COLUMN tenant TEXT")
    async with ColumnSessionService(url) as service:
        with raises(UpgradeError):
            await service.prepare_tables()
        options = {"legacy_timezone": "UTC", "force_timezone": True, "set_aside": True}
        assert (await operations.export_sessions(service, "looking.jsonl", **options))["set_aside"] == 1

    status = await legacy.status(url, legacy_timezone="UTC")
    assert isinstance(status, legacy.Report) and isinstance(status.unreadable, legacy.Findings)
    assert (status.ok, status.phase, status.added_columns) == (False, None, ["sessions.tenant"])
    assert (status.schema, status.owner, status.counts["sessions"]) == (None, None, len(sessions))
    assert status.layout.startswith("v0") and status.next_command and status.last_old_write > 0
    assert isinstance(status.notes, list) and status.to_dict()["unreadable"]["count"] == status.unreadable.count == 1
    [problem] = status.unreadable.rows
    assert isinstance(problem, legacy.Problem) and (problem.table, len(problem.key)) == ("events", 4)
    assert problem.reason and problem.row_hash and problem.key[-1] in "\n".join(status.lines())
    status.set_aside.add(problems=[problem])
    assert status.set_aside.rows == [problem]

    [finding] = (await legacy.status(url, legacy_timezone="Asia/Tokyo")).preflight
    assert isinstance(finding, legacy.Finding) and finding.message and finding.remedy
    assert (finding.code, finding.severity, finding.is_blocker) == ("time-zone", "blocker", True)


async def with_functions():
    url, [first, *_] = database_of_1x("functions.db")
    steps = []
    progress: legacy.OnProgress = lambda step, done, total: steps.append(step)  # noqa: E731
    copying = {"set_aside": True, "progress": progress, "max_events_per_second": 100_000, "jobs": 1}
    zone = {"legacy_timezone": "UTC", "adk_version": "1.14"}

    done = await legacy.upgrade(url=url, live=True, force_timezone=True, recopy=False, **zone, **copying)
    assert (done.ok, done.phase, bool(steps)) == (True, "live", True)
    assert (await legacy.status(url, progress=progress)).phase == "live"
    async with ColumnSessionService(url) as service:
        key = {"app_name": first["app_name"], "user_id": first["user_id"], "session_id": first["id"]}
        await service.append_event(await service.get_session(**key), Event(id="new", author="user", message="Hello"))
    assert sqlite("functions.db", "SELECT session_id FROM events WHERE id = 'new'") == [(first["id"],)]
    assert (await legacy.finish(url, recopy=True, **copying)).phase == "finished"
    assert (await legacy.verify(url, progress=progress)).differences.count == 0

    await write_with_2x(url)
    back = await legacy.rollback(url, **zone, progress=progress)
    assert back.phase == "rolled_back" and any("waiting" in row.key for row in back.paused_workflows.rows)
    assert (await legacy.upgrade(url)).ok
    assert (await legacy.drop_legacy(url, progress=progress)).phase == "dropped"


with_a_restart()
without_downtime_and_back()
asyncio.run(looking_first())
asyncio.run(with_functions())
