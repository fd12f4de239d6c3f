import datetime
import itertools

import pytest
from google.adk.events import Event
from google.genai import types

from session_store.errors import InvalidInputError
from session_store.legacy.bridge import BridgedStore
from session_store.operations import list_runs, prune, stats
from session_store.service import store_of
from session_store.storage import tables
from session_store.storage.runs import run_rows
from session_store.storage.store import Store
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, cli, cli_json

DAY = datetime.timedelta(days=1)
LEASED = 1e11
SHOW = ["--app", "shop", "--user", "alice", "--session", "s1"]


async def record(url, session_id, status, lease_until=0, number=1, arrived=1, app_name="shop", user_id="alice"):
    await sql(
        url,
        f"""INSERT INTO store_runs (app_name, user_id, session_id, number, session_origin, kind, status, holder,
                lease_until, attempts, cancel_requested, create_time, end_time, start_seq)
            SELECT app_name, user_id, id, {number}, incarnation >> 32, 'run', '{status}', 1,
                {lease_until}, 1, 0, {arrived}, {"NULL" if status in ("running", "waiting") else 2}, 0
            FROM store_sessions WHERE app_name = '{app_name}' AND user_id = '{user_id}' AND id = '{session_id}'""",
    )


async def old_session(service, session_id, **key):
    await service.append_event(
        await service.create_session(**KEY | key | {"session_id": session_id}), Event(timestamp=1)
    )


async def paged(service, **filters):
    found, cursor = [], None
    while True:
        page = await list_runs(service, limit=2, cursor=cursor, **filters)
        found += [(run.session_id, run.number, run.status) for run in page.items]
        if not (cursor := page.next_cursor):
            return found


async def test_runs_are_filtered_and_paged(url, service):
    for id in "abc":
        await old_session(service, id)
    await old_session(service, "d", app_name="bank", user_id="bob")
    await record(url, "a", "finished")
    await record(url, "a", "failed", number=2)
    await record(url, "b", "given_up")
    await record(url, "a", "running", LEASED, number=3, arrived=2)
    await record(url, "a", "waiting", number=4, arrived=3)
    await record(url, "a", "waiting", LEASED, number=5, arrived=4)
    await record(url, "c", "running", arrived=5)
    await record(url, "d", "cancelled", arrived=LEASED, app_name="bank", user_id="bob")
    everything = [("d", 1, "cancelled"), ("c", 1, "abandoned"), ("a", 5, "waiting"), ("a", 3, "running")]
    everything += [("b", 1, "given_up"), ("a", 2, "failed"), ("a", 1, "finished")]
    assert await paged(service) == everything
    for run in everything:
        assert await paged(service, status=run[2]) == [run]
    assert await paged(service, app_name="shop") == await paged(service, older_than=DAY) == everything[1:]
    assert await paged(service, user_id="bob") == await paged(service, newer_than=DAY) == everything[:1]
    assert await paged(service, **KEY | {"session_id": "a"}) == [run for run in everything if run[0] == "a"]
    assert [run["session_id"] for run in (await cli_json("runs", url, "--status", "abandoned"))["runs"]] == ["c"]
    assert "given_up" in (await cli("runs", url, "--session", "b")).stdout
    for bad in ({"status": "dead"}, {"cursor": "x"}, {"limit": 0}):
        with pytest.raises(InvalidInputError):
            await list_runs(service, **bad)


async def test_every_row_is_listed_as_the_runner_judges_it(url, service, session):
    cases = list(
        itertools.product(["waiting", "running", "failed"], ["journaled", "started", "run"], [0, LEASED], [0, 1])
    )
    for number, (status, kind, lease_until, cancel) in enumerate(cases, start=1):
        await record(url, "s1", status, lease_until, number, arrived=number)
        await sql(url, f"UPDATE store_runs SET kind = '{kind}', cancel_requested = {cancel} WHERE number = {number}")
    rows = await (await store_of(service)).database.query(run_rows.RUNS.order_by(tables.runs.c.number.desc()))
    judged = [
        ("s1", row.number, run_rows.status_of(row))
        for row in rows
        if run_rows.will_go_on(row) or run_rows.has_ended(row)
    ]
    assert len(judged) == len(cases) - 2  # Without the waiting runs whose caller has died.
    for scope in ({}, KEY):
        assert await paged(service, **scope) == judged
        for status in run_rows.Status:
            assert await paged(service, status=status, **scope) == [run for run in judged if run[2] == status]
    assert {run.kind for run in (await list_runs(service)).items} == {"run"}
    assert (await stats(service))["abandoned_runs"] == sum(run[2] == "abandoned" for run in judged) == 6


async def test_a_journal_counts_for_its_session_and_is_pruned_with_it(url, service, session):
    runner = durable(service, payment(gate := Gate()))
    await crash(url, runner, await held_at(gate, runner, (await asked(runner)).reply(True), request_id="r"), gate)
    await sql(url, "UPDATE store_runs SET status = 'given_up', end_time = 1 WHERE status = 'running'")
    [before] = (await stats(service))["largest_sessions"]
    await sql(url, f"UPDATE store_journal SET data = '{'x' * 1000}' WHERE part LIKE 'request%'")
    report = await stats(service)
    assert (
        report["largest_sessions"][0]["bytes"]
        == report["apps"][0]["bytes"]
        == pytest.approx(before["bytes"] + 1000, abs=30)
    )
    assert (await prune(service, older_than=datetime.timedelta()))["sessions"] == 1
    assert await sql(url, "SELECT * FROM store_journal") == []


async def test_prune_spares_an_unfinished_run(url, service):
    runs = {"running": ("running", LEASED), "abandoned": ("running", 0), "dead": ("waiting", 0), "over": ("failed", 0)}
    for id, run in runs.items():
        await old_session(service, id)
        await record(url, id, *run)
    counts = {
        "sessions": 2,
        "events": 2,
        "files": 0,
        "decisions": 0,
        "runs": 0,
        "waiting": 0,
        "became_active": 0,
        "unfinished": 2,
    }
    assert "2 with an unfinished run" in (await cli("prune", url, "--older-than", "1d", "--dry-run")).stdout
    assert await prune(service, older_than=DAY, include_waiting=True) == counts
    assert sorted(id for id, _, _ in await paged(service)) == ["abandoned", "running"]


@pytest.mark.parametrize("delete", [Store.delete_unchanged, BridgedStore.delete_unchanged], ids=["plain", "bridged"])
async def test_prune_spares_a_run_that_starts_after_its_look(url, service, monkeypatch, delete):
    async def start_first(store, *arguments):
        await record(url, "s1", "running", LEASED)
        return await delete(store, *arguments)

    await old_session(service, "s1")
    monkeypatch.setattr(BridgedStore, "delete_unchanged", start_first)
    assert await prune(service, older_than=DAY) == dict.fromkeys(
        ["sessions", "events", "decisions", "files", "runs", "waiting", "unfinished"], 0
    ) | {"became_active": 1}
    assert await service.get_session(**KEY)


async def test_show_marks_a_cut_off_run(url, service, session):
    gate = Gate()
    runner = durable(service, payment(gate))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    assert "CUT OFF" not in (await cli("show", url, *SHOW)).stdout
    await crash(url, runner, turn, gate)
    assert "CUT OFF run 2, abandoned" in (await cli("show", url, *SHOW)).stdout.splitlines()[-1]
    [run] = (await cli_json("show", url, *SHOW))["cut_off_runs"]
    assert (run["number"], run["status"]) == (2, "abandoned")


async def test_show_gives_the_reason_of_a_run_that_code_does_not_fit_and_no_mark_to_a_cancelled_waiter(
    url, service, session
):
    async def marks():
        return [line.strip() for line in (await cli("show", url, *SHOW)).stdout.splitlines() if "CUT OFF" in line]

    runner = durable(service, payment(gate := Gate()))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    waiting = await runner.start(**WHERE, new_message=types.UserContent("more"))
    await runner.cancel(**WHERE, run=waiting.number)
    assert (await marks(), (await paged(service))[0]) == ([], ("s1", 3, "cancelled"))
    await crash(url, runner, turn, gate)
    await durable(service, payment(gate).model_copy(update={"name": "renamed"})).recover()
    [mark] = await marks()
    assert mark.startswith("CUT OFF run 2, abandoned: recovery has yet to finish it. The code does not fit")
    assert "does not fit" in (await cli("runs", url, "--status", "abandoned")).stdout
    await sql(url, "UPDATE store_runs SET status = 'failed', end_time = 1 WHERE number = 2")
    assert (await marks())[0].startswith("CUT OFF run 2, failed: The code does not fit")
    await sql(url, "UPDATE store_runs SET error = 'KeyError' WHERE number = 2")
    assert await marks() == []
