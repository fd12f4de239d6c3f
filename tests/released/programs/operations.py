"""docs/operations.md: paging, masking, prune, erase, export and import, as functions and as commands."""

import asyncio
import datetime
import io
import json
import sys
import time
from pathlib import Path

from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.events import Event
from google.adk.runners import Runner
from google.genai import types

from session_store import ColumnSessionService, operations
from tests.released.programs.agents.shop.agent import root_agent, send
from tests.released.shell import command, report

URL = sys.argv[1]
ALICE = {"app_name": "shop", "user_id": "alice"}
DAY, NOW = datetime.timedelta(days=1), time.time()
FILES = FileArtifactService("files")
FILES_URI = Path("files").absolute().as_uri()


async def fill(service):
    """Alice and Bob each have an old session and a new one, with a file in each. Alice's third waits for a human."""
    for user_id in ("alice", "bob"):
        for session_id, age in (("old", 100 * DAY), ("new", DAY)):
            key = {"app_name": "shop", "user_id": user_id, "session_id": session_id}
            session = await service.create_session(**key, state={"user:access_token": "s3cret", "note": "n" * 500})
            event = Event(output="o" * 500, error_code="Late", timestamp=NOW - age.total_seconds())
            await service.append_event(session, event)
            await FILES.save_artifact(**key, filename="a.txt", artifact=types.Part(text="A file"))
    runner = Runner(app_name="shop", node=root_agent, session_service=service, auto_create_session=True)
    return await send(runner, "waiting", "500")


def ids(page):
    return [session.id for session in page.items]


async def paging(service, events):
    first = await operations.page_sessions(service, **ALICE, with_state=False, limit=2)
    second = await operations.page_sessions(service, **ALICE, cursor=first.next_cursor)
    assert isinstance(first, operations.Page) and (first.items[0].state, second.next_cursor) == ({}, None)
    assert ids(first) + ids(second) == ["waiting", "new", "old"]
    between = {"updated_after": NOW - 2 * DAY.total_seconds(), "updated_before": NOW}
    assert ids(await operations.page_sessions(service, **ALICE, **between, newest_first=False)) == ["new"]

    async def numbers(session_id="waiting", **filters):
        page = await operations.page_events(service, **ALICE, session_id=session_id, **filters)
        return [seq for seq, _ in page.items]

    page = await operations.page_events(service, **ALICE, session_id="waiting", newest_first=True, limit=1)
    [last] = page.items
    assert isinstance(last, operations.StoredEvent) and (last.seq, last.event.id) == (3, events[-1].id)
    assert await numbers(newest_first=True, cursor=page.next_cursor) == [2, 1]
    assert await numbers(after_seq=1, invocation_id=events[0].invocation_id) == [2, 3]
    assert (await numbers(node="ask"), await numbers(route="large")) == ([3], [2])
    assert (await numbers(errors_only=True), await numbers("old", errors_only=True)) == ([], [1])


def looking():
    def listed(options):
        return [each["id"] for each in report(f"sessions --app shop --user alice {options} {URL}")["sessions"]]

    cursor = report(f"sessions --app shop --user alice --oldest-first --limit 1 {URL}")["next_cursor"]
    assert listed(f"--oldest-first --cursor {cursor}") == ["new", "waiting"]
    assert listed("--newer-than 7d --older-than 2h") == ["new"]
    assert "waiting" in command("sessions", variables={"SESSION_STORE_URL": URL})

    show = f"show --app shop --user alice --session old {URL}"
    assert "o" * 500 in command(f"{show} --full") and "o" * 500 not in command(show)
    masked, whole = command(f"{show} --json"), command(f"{show} --json --show-credentials")
    assert "<masked>" in masked and "s3cret" not in masked and "s3cret" in whole


async def measuring(service):
    for stats in (await operations.stats(service, largest=2), report(f"stats --largest 2 {URL}")):
        [app] = stats["apps"]
        assert (app["sessions"], app["events"], len(stats["largest_sessions"])) == (5, 7, 2)
        assert (stats["interrupts"]["input"]["open"], stats["abandoned_runs"]) == (1, 0)
        assert stats["interrupts"]["input"]["oldest_age"] >= 0 and "store_events" in stats["tables"]


async def moving(service):
    steps, stream = [], io.BytesIO()
    counts = await operations.export_sessions(
        service, target=stream, **ALICE, progress=lambda *step: steps.append(step)
    )
    assert (counts["sessions"], counts["events"], steps[-1][1]) == (3, 5, 3)
    async with ColumnSessionService("sqlite:///copy.db") as copy:
        steps.clear()
        stream.seek(0)
        counts = await operations.import_sessions(copy, source=stream, progress=lambda *step: steps.append(step))
        assert (counts["sessions"], counts["events"], bool(steps)) == (3, 5, True)
        for name in ("old", "waiting"):
            assert await copy.get_session(**ALICE, session_id=name) is not None

    assert report(f"export {URL} backup.jsonl")["sessions"] == 5
    kinds = [json.loads(line).get("session_store_record") for line in Path("backup.jsonl").read_text().splitlines()]
    assert (kinds.count("session"), kinds.count("user_state"), kinds[-1]) == (5, 2, "end")
    command("validate backup.jsonl")
    assert report("import sqlite:///copy.db backup.jsonl")["sessions"] == 2
    of_bob = command(f"export --app shop --user bob {URL} -")
    assert report("import sqlite:///bob.db -", stdin=of_bob)["sessions"] == 2


async def deleting_with_functions(service):
    steps, options = [], {"older_than": 90 * DAY, "app_name": "shop", "artifact_service": FILES}
    counts = await operations.prune(service, **options, dry_run=True)
    assert [counts[name] for name in ("sessions", "events", "files", "waiting", "became_active")] == [2, 2, 2, 0, 0]
    await operations.prune(service, **options, max_events_per_second=1000, progress=lambda *step: steps.append(step))
    assert steps and ids(await operations.page_sessions(service, **ALICE)) == ["waiting", "new"]

    erased = await operations.erase_user(service, user_id="bob", app_name="shop", artifact_service=FILES)
    assert (erased["files"] if isinstance(erased, dict) else erased.files) == 1  # A dict from 0.3.0 on.
    assert ids(await operations.page_sessions(service, user_id="bob")) == []

    options["older_than"] = 0 * DAY
    assert (await operations.prune(service, **options))["waiting"] == 1
    assert (await operations.prune(service, **options, include_waiting=True))["sessions"] == 1
    assert not list(Path("files").rglob("a.txt"))


def deleting_with_commands():
    prune = f"prune --app shop --artifact-service-uri {FILES_URI} {URL}"
    assert report(f"{prune} --older-than 90d --dry-run")["sessions"] == 2
    assert report(f"{prune} --older-than 90d --max-events-per-second 1000")["files"] == 2
    erase = f"erase-user --user bob --app shop --artifact_service_uri {FILES_URI} {URL}"
    command(erase, status=1, stdin="n\n")
    assert report(f"{erase} --yes")["sessions"] == 1
    assert report(f"{prune} --older-than 0s --include-waiting")["sessions"] == 2
    assert report(f"sessions {URL}")["sessions"] == [] and not list(Path("files").rglob("a.txt"))


async def main():
    async with ColumnSessionService(URL) as service:
        await paging(service, await fill(service))
        looking()
        await measuring(service)
        await moving(service)
        await deleting_with_functions(service)
        await fill(service)
    deleting_with_commands()


asyncio.run(main())
