"""What the long commands print without a terminal, and the rate limit of `prune`."""

import datetime
import io
import json
import threading

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, operations
from session_store.database.pacing import Pace
from session_store.errors import InvalidInputError
from session_store.telemetry import progress
from session_store.telemetry.progress import Progress, ProgressLog
from tests.legacy.support import WITH_JSON, restore
from tests.support import cli


def test_a_line_has_counts_rate_and_time_left(capsys):
    now = 100
    log = ProgressLog(name_steps=True, clock=lambda: now)
    steps = Progress(log.note)
    for step, total, done in [("Copying", 5000, 1000), ("Checking", 0, 25), ("Verifying", 9, 0), ("Indexing", 0, 0)]:
        steps.begin(step, total).advance(done)
        now += 10
        log.write_counts()
    assert capsys.readouterr().err.splitlines() == [
        "Copying...",
        "Copying: 1,000 of 5,000, 100.0 a second, 0:00:40 left",
        "Checking...",
        "Checking: 25, 2.5 a second, 0:00:10 so far",
        "Verifying...",
        "Verifying: 0 of 9, 0:00:10 so far",
        "Indexing...",
        "Indexing: 0:00:10 so far",
    ]


def test_a_wait_is_printed_once_for_each_change_and_as_text(capsys):
    log = ProgressLog(name_steps=True, clock=lambda: 0)
    steps = Progress(log.note).begin("Fencing")
    for holder in ("pid 1", "pid 1", "pid 2 (\x1b[2J)", "pid 2 (\x1b[2J)", "pid 1"):
        steps.blocked_by([holder])
        steps.advance(0)
    log.write_counts()
    assert capsys.readouterr().err.splitlines() == [
        "Fencing...",
        "Waiting for pid 1...",
        r"Waiting for pid 2 (\x1b[2J)...",
        "Waiting for pid 1...",
        "Fencing: 0:00:00 so far",
    ]


async def test_each_long_command_writes_counts_beside_clean_json(sqlite_url, tmp_path, monkeypatch):
    written, write_counts, advance = threading.Condition(), ProgressLog.write_counts, Progress.advance

    def writing(log):
        with written:
            write_counts(log)
            written.notify_all()

    def lasting_until_a_line(step, done):
        advance(step, done)
        if done:
            with written:
                assert written.wait(30)

    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(ProgressLog, "write_counts", writing)
    monkeypatch.setattr(Progress, "advance", lasting_until_a_line)
    await restore(WITH_JSON["sqlite"], sqlite_url)
    file = tmp_path / "export.jsonl"
    for step, command, *arguments in [
        ("Reading events", "status"),
        ("Copying", "upgrade", "--live"),
        ("Verifying", "finish"),
        ("Writing back", "rollback"),
        ("Copying", "upgrade"),
        ("Verifying", "verify"),
        ("Verifying", "drop-legacy", "--yes"),
        ("Exporting", "export", file),
        ("Pruning", "prune", "--older-than", "0s", "--keep-files"),
        ("Importing", "import", file),
    ]:
        result = await cli(command, sqlite_url, *arguments, "--json")
        assert result.exit_code == 0, result.output
        assert json.loads(result.stdout)
        assert any(line.startswith(f"{step}: ") and "a second" in line for line in result.stderr.splitlines()), command


async def fill(service):
    for number in range(25):
        session = await service.create_session(app_name="shop", user_id="alice", session_id=str(number))
        await service.append_events(session, [Event(timestamp=1), Event(timestamp=2)])


async def test_the_operations_know_their_totals(service):
    await fill(service)
    await service.create_session(app_name="other", user_id="bob", state={"user:k": 1})
    calls, file = [], io.BytesIO()

    def note(*call):
        calls.append(call)

    await operations.export_sessions(service, file, progress=note)
    await operations.prune(service, older_than=datetime.timedelta(days=1), progress=note)
    await operations.import_sessions(service, io.BytesIO(file.getvalue()), progress=note)
    for step, total in {"Exporting": 26, "Pruning": 25, "Importing": 26}.items():
        assert {(step, 0, total), (step, total, total)} <= set(calls)


async def test_prune_keeps_to_a_rate(sqlite_url, monkeypatch):
    paced = []

    async def after(pace, done):
        paced.append((pace._per_second, done))

    monkeypatch.setattr(Pace, "after", after)
    async with ColumnSessionService(sqlite_url) as service:
        await fill(service)
        with pytest.raises(InvalidInputError, match="positive"):
            await operations.prune(service, older_than=datetime.timedelta(), max_events_per_second=0)
    result = await cli("prune", sqlite_url, "--older-than", "1d", "--max-events-per-second", 7)
    assert result.stdout.startswith("Deleted 25 sessions")
    assert paced == [(7, 40), (7, 10)]
