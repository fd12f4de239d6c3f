"""An export holds a session's ended runs, and refuses one that is unfinished."""

import asyncio
import io
import json

import pytest
from google.adk import Workflow
from google.adk.events import RequestInput

from session_store import ColumnSessionService
from session_store.errors import AlreadyAnsweredError, InvalidInputError
from session_store.operations import export_sessions, import_sessions, list_interrupts, list_runs
from tests.operations.test_transfer import exported
from tests.protection.support import NEW, OLD, with_keys
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, cli, run_turn, said


@pytest.fixture
async def elsewhere():
    async with ColumnSessionService("sqlite://", reply_quiet_period=0) as service:
        yield service


async def copy(source, target, **options):
    await export_sessions(source, file := io.BytesIO(), **options)
    return await import_sessions(target, io.BytesIO(file.getvalue()))


async def cut_off(url, service, gate, seen=None):
    runner = durable(service, payment(gate, seen=seen))
    await crash(url, runner, await held_at(gate, runner, (await asked(runner)).reply(True)), gate)


async def runs_in(service):
    return (await list_runs(service)).items[::-1]


UNFINISHED = {
    "abandoned": "kind = kind",
    "running": "lease_until = 1e11",
    "waiting": "status = 'waiting', kind = 'started', attempts = 0",
}


@pytest.mark.parametrize("status", UNFINISHED)
async def test_an_unfinished_run_is_refused_and_the_earlier_export_stays(url, service, session, tmp_path, status):
    file = tmp_path / "backup.jsonl"
    assert (await cli("export", url, file)).exit_code == 0
    earlier = file.read_bytes()
    await cut_off(url, service, Gate())
    await sql(url, f"UPDATE store_runs SET {UNFINISHED[status]} WHERE number = 2")
    for target in (file, "-"):
        result = await cli("export", url, target, "--wait-seconds", 0.2)
        assert result.exit_code == 1 and '"end"' not in result.stdout
        assert f"run 2 of the session 's1' (app 'shop', user 'alice') is {status}" in result.stderr
        assert "recover()" in result.stderr and "--allow-unfinished" in result.stderr
    assert file.read_bytes() == earlier
    await service.create_session(**KEY | {"user_id": "bob"})
    assert (await cli("export", url, "-", "--user", "bob")).exit_code == 0
    result = await cli("export", url, file, "--wait-seconds", 0, "--allow-unfinished")
    assert result.exit_code == 0 and "1 runs were unfinished" in result.output
    assert (await cli("validate", file)).exit_code == 0


async def test_a_waiting_run_that_will_not_go_on_is_no_obstacle(url, service, session, elsewhere):
    await cut_off(url, service, Gate())
    for change in ("kind = 'journaled'", "kind = 'started', cancel_requested = 1"):
        await sql(url, f"UPDATE store_runs SET status = 'waiting', attempts = 0, {change} WHERE number = 2")
        await copy(service, elsewhere)
        assert [run.number for run in await runs_in(elsewhere)] == [1]


async def test_a_session_is_exported_once_its_run_has_ended_and_holds_up_no_other(service, session, elsewhere):
    gate, others_are_done = Gate(), asyncio.Event()
    await service.create_session(**KEY | {"session_id": "s2"})
    runner = durable(service, payment(gate))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    job = asyncio.ensure_future(copy(service, elsewhere, progress=lambda _, done, __: done and others_are_done.set()))
    await asyncio.wait_for(others_are_done.wait(), 20)
    await asyncio.sleep(0.3)
    assert not job.done()
    gate.open()
    await turn
    assert (await job)["sessions"] == 2
    assert (await elsewhere.get_session(**KEY)).events == (await service.get_session(**KEY)).events
    assert await runs_in(elsewhere) == await runs_in(service)


async def test_exports_beside_traffic_hold_only_whole_turns(service):
    async def step():
        await asyncio.sleep(0.01)
        return "done"

    async def talk(key):
        await service.create_session(**key)
        while not stop.is_set():
            await run_turn(runner, key, "go")
            has_talked.set()
            await asyncio.sleep(0.2)

    runner = durable(service, Workflow(name="w", edges=[("START", step)]))
    stop, has_talked = asyncio.Event(), asyncio.Event()
    talking = asyncio.gather(*(talk(KEY | {"session_id": str(n)}) for n in range(4)))
    for _ in range(6):
        has_talked.clear()
        await has_talked.wait()
        for line in map(json.loads, (await exported(service)).splitlines()):
            if line.get("session_store_record") == "session":
                assert line["event_lines"] == 2 * len(line.get("runs", []))
    stop.set()
    await talking


async def test_a_run_that_is_exported_unfinished_arrives_given_up_and_can_be_retried(url, sqlite_url, caplog):
    gate, seen = Gate(), []
    async with with_keys(url, OLD) as service, with_keys(f"{sqlite_url}2", NEW) as target:
        await service.create_session(**KEY)
        await cut_off(url, service, gate, seen)
        await copy(service, target, allow_unfinished=True)
        assert "run 2 of the session 's1'" in caplog.text
        assert [run.status for run in await runs_in(service)] == ["finished", "abandoned"]
        async with durable(target, payment(gate, seen=seen)) as runner:
            assert await runner.recover() == []
            assert [run.status for run in await runs_in(target)] == ["finished", "given_up"]
            await runner.retry(**WHERE)
        assert [run.status for run in await runs_in(target)] == ["finished", "finished"]
    assert (seen, gate.keys) == (["reserve", None], gate.keys[:1] * 2)


def two_approvals(seen):
    def reserve():
        seen.append("reserve")

    def notify():
        seen.append("notify")

    def first():
        yield RequestInput(interrupt_id="first", response_schema=bool)

    def second():
        yield RequestInput(interrupt_id="second", response_schema=bool)

    def pay():
        seen.append("pay")
        return "paid"

    return Workflow(name="w", edges=[("START", reserve, first, notify, second, pay)])


async def approve(runner):
    [interrupt] = (await list_interrupts(runner.session_service)).items
    await run_turn(runner, KEY, reply := interrupt.reply(True))
    return reply


async def test_nothing_is_done_twice_after_an_import(service, elsewhere):
    seen = []
    there, here = durable(elsewhere, two_approvals(seen)), durable(service, two_approvals(seen))
    await elsewhere.create_session(**KEY)
    await run_turn(there, KEY, "go", request_id="order-1")
    await copy(elsewhere, service)
    await approve(there)
    await copy(elsewhere, service)  # Onto the session that the first import has left.
    assert await copy(elsewhere, service) == {"sessions": 0, "events": 0}
    assert await runs_in(service) == await runs_in(elsewhere)

    assert await run_turn(here, KEY, "go", request_id="order-1")
    last_reply = await approve(here)
    await copy(elsewhere, service)  # An older file takes nothing back.
    assert (seen, [run.number for run in await runs_in(service)]) == (["reserve", "notify", "pay"], [1, 2, 3])
    await copy(service, elsewhere)
    with pytest.raises(AlreadyAnsweredError):
        await run_turn(there, KEY, last_reply)


async def test_an_import_adds_no_event_under_an_unfinished_run(url, service, session, elsewhere):
    await cut_off(url, service, gate := Gate())
    await copy(service, elsewhere, allow_unfinished=True)
    assert await copy(elsewhere, service) == {"sessions": 0, "events": 0}
    await elsewhere.append_event(await elsewhere.get_session(**KEY), said("later"))
    with pytest.raises(InvalidInputError, match=r"its run 2 is unfinished.*--replace.*Nothing was imported"):
        await copy(elsewhere, service)
    assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"status": "running"}, r"runs\.0\.status"),
        ({"number": 2**70}, r"runs\.0\.number"),
        ({"number": 2}, "not in the order"),
        ({"end_seq": 99}, "ends after"),
        ({"end_time": None}, r"runs\.0\.end_time"),
        ({"error": "\0"}, r"runs\.0\.error"),
        ({"error": "\ud800"}, r"runs\.0\.error"),
        ({"journal": {"x" * 600: ""}}, r"runs\.0\.journal"),
        ({"journal": {"steps": []}}, r"runs\.0\.journal"),
    ],
)
async def test_a_faulty_run_in_a_file_changes_nothing(elsewhere, change, named):
    await elsewhere.create_session(**KEY)
    runner = durable(elsewhere, payment(Gate()))
    await run_turn(runner, KEY, (await asked(runner)).reply(True))
    first, *others = map(json.loads, (await exported(elsewhere)).splitlines())
    first["runs"][0] |= change
    async with ColumnSessionService("sqlite://") as target:
        with pytest.raises(InvalidInputError, match=rf"line 1: .*{named}.*Nothing was imported"):
            await import_sessions(target, io.BytesIO("\n".join(map(json.dumps, [first, *others])).encode()))
        assert await target.get_session(**KEY) is None


async def test_the_seconds_to_wait_are_checked(elsewhere):
    for bad in (-1, float("nan"), "3"):
        with pytest.raises(InvalidInputError, match="0 or more"):
            await export_sessions(elsewhere, io.BytesIO(), wait_seconds=bad)
