"""The runs that 0.2.0 stored are migrated and go on, under the idempotency keys that 0.2.0 would give."""

import json

import pytest
from google.adk.runners import Runner

from session_store import ColumnSessionService, DurableRunner, adk, operations
from session_store.errors import RunFailedError
from tests.released.agents import Provider, approve, runner_for, send
from tests.released.content import FIXTURES, key
from tests.released.support import assert_holds, migrated_from, stored_by
from tests.servers import sql
from tests.support import texts

each_runner = pytest.mark.parametrize("kind", [DurableRunner, Runner])
by_invocation_id = pytest.mark.skipif(adk.RELEASE < (2, 2), reason="ADK ignores the id, and begins a new invocation")


@pytest.fixture
async def stored(url):
    return await migrated_from("0.2.0", "runs", url)


async def runs_of(service, session_id):
    return (await operations.list_runs(service, session_id=session_id)).items[::-1]


async def test_sessions_and_ended_runs_are_as_they_were(stored, service):
    await assert_holds(service, stored["sessions"])
    ended = [run for run in (await operations.list_runs(service)).items if run.session_id not in stored["cut_off"]]
    fields = stored["ended_runs"][0]
    assert [{name: getattr(run, name) for name in fields} for run in ended] == stored["ended_runs"]


async def test_a_new_run_follows_each_kind_of_ended_run(stored, service):
    for session_id in ("finished", "failed", "cancelled", "rewound"):
        before, provider = await runs_of(service, session_id), Provider()
        await send(runner_for(DurableRunner, service, "checkout", provider, when_busy="reject"), session_id, "order-2")
        *earlier, new = await runs_of(service, session_id)
        assert (earlier, new.number, new.status) == (before, len(before) + 1, "finished")
        assert [step for step, _ in provider.requests] == ["reserve", "pay", "ship"]


@pytest.mark.skipif(adk.RELEASE >= (2, 2), reason="ADK resumes it")
async def test_an_adk_that_would_start_over_runs_nothing(stored, service):
    [failed], provider = await runs_of(service, "failed"), Provider()
    runner = runner_for(DurableRunner, service, "checkout", provider)
    with pytest.raises(RunFailedError, match=r"Use ADK 2\.2 or later"):
        await send(runner, "failed", invocation_id=failed.invocation_id)
    assert provider.requests == []


@by_invocation_id
async def test_a_failed_run_is_resumed_under_its_key(stored, service):
    [failed], provider = await runs_of(service, "failed"), Provider()
    await send(runner_for(DurableRunner, service, "checkout", provider), "failed", invocation_id=failed.invocation_id)
    [payment, (last_step, _)] = provider.requests
    assert (payment, last_step) == (stored["failed_requests"][-1], "ship")


@by_invocation_id
@pytest.mark.parametrize("session_id", ["cut off in a node", "cut off in a tool"])
async def test_a_cut_off_run_is_given_up_and_resumed_under_its_key(stored, service, session_id):
    cut_off, provider = stored["cut_off"].pop(session_id), Provider()
    for of_another_agent in stored["cut_off"]:
        await service.delete_session(**key(of_another_agent))
    runner = runner_for(DurableRunner, service, cut_off["agent"], provider)
    [run] = await runner.recover()
    assert (run.status, run.attempts, provider.requests) == ("given_up", 1, [])
    assert "0.2.0" in run.error and "invocation id" in run.error
    await send(runner, session_id, invocation_id=run.invocation_id)
    assert [run.status for run in await runs_of(service, session_id)] == ["given_up", "finished"]
    assert [request for request in provider.requests if request[0] != "ship"] == cut_off["requests"][-1:]
    *_, last = (each for each in (await service.get_session(**key(session_id))).events if each.output or each.content)
    assert (last.output or last.content.parts[0].text) == {"checkout": "ship: done", "clerk": "Paid."}[cut_off["agent"]]


@each_runner
async def test_a_paused_run_goes_on_under_the_releases_keys(stored, service, kind):
    for paused in stored["paused"]:
        await approve(runner_for(kind, service, paused["agent"], provider := Provider()), paused["session_id"])
        assert provider.requests == paused["requests_after"]
    assert await operations.count_interrupts(service) == 0


@by_invocation_id
@each_runner
async def test_the_same_invocation_gets_the_releases_keys_from_its_start(sqlite_url, kind):
    async with ColumnSessionService(sqlite_url) as service:
        for paused in json.loads((FIXTURES / "0.2.0/runs-sqlite/expected.json").read_text())["paused"]:
            runner = runner_for(kind, service, paused["agent"], provider := Provider())
            await send(runner, paused["session_id"], "order-1", invocation_id=paused["invocation_id"])
            for _ in range(paused["answers"] + 1):
                await approve(runner, paused["session_id"])
            assert provider.requests == paused["requests_before"] + paused["requests_after"]


async def test_migration_deletes_the_runs_of_sessions_that_the_first_release_deleted(url):
    expected = await stored_by("0.2.0", "orphans", url)
    in_use = expected["runs_in_use"]
    assert await sql(url, "SELECT count(*) FROM store_runs") == [(len(in_use) + expected["orphans"],)]
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()
        assert await sql(url, "SELECT count(*) FROM store_runs") == [(len(in_use),)]
        assert sorted([run.user_id, run.session_id] for run in (await operations.list_runs(service)).items) == in_use
        assert texts(await service.get_session(**key("created again"))) == ["A new start"]
        await send(runner_for(DurableRunner, service, "checkout", Provider()), "created again", "order-2")
        assert [(run.number, run.status) for run in await runs_of(service, "created again")] == [(1, "finished")]
