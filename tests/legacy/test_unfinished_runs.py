"""Neither ADK's own service nor an older Alembic revision can finish a run, so going back waits for it."""

import asyncio

import pytest

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from session_store.legacy.commands.passes import writing_back
from tests.legacy.support import WITH_JSON, kind_of, old_rows, restore
from tests.runs.support import Gate, asked, crash, durable, held_at, payment, statuses
from tests.servers import sql
from tests.support import KEY, alembic, cli

NAMED = "run 2 of the session 's1' (app 'shop', user 'alice') is"


async def upgraded(url, **options):
    await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url, **options)


async def in_mid_payment(service, gate):
    await service.create_session(**KEY)
    runner = durable(service, payment(gate))
    return runner, await held_at(gate, runner, (await asked(runner)).reply(True))


@pytest.mark.parametrize("live", [False, True], ids=["finished", "live"])
async def test_a_rollback_is_refused_until_the_run_is_recovered(url, live):
    await upgraded(url, live=live)
    async with ColumnSessionService(url) as service:
        await crash(url, *await in_mid_payment(service, gate := Gate()), gate)
        result = await cli("rollback", url, "--adk-version", "1.22")
        assert result.exit_code == 1
        assert f"{NAMED} abandoned" in result.output and "--accept unfinished-runs" in result.output
        assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]
    assert (await legacy.rollback(url, adk_version="1.22")).phase == "rolled_back"


async def test_the_loss_can_be_accepted_and_the_command_repeated(url):
    await upgraded(url)
    async with ColumnSessionService(url) as service:
        await crash(url, *await in_mid_payment(service, gate := Gate()), gate)
    assert (await cli("rollback", url, "--adk-version", "1.22", "--accept", "unfinished-runs")).exit_code == 0
    assert (await legacy.rollback(url)).phase == "rolled_back"


async def test_a_rollback_waits_for_a_run_that_is_under_way(url):
    await upgraded(url)
    async with ColumnSessionService(url) as service:
        _, turn = await in_mid_payment(service, gate := Gate())
        rollback = asyncio.ensure_future(legacy.rollback(url, adk_version="1.22"))
        while not (rollback.done() or "Pay?" in str((await old_rows(url))["events"])):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.5)
        gate.open()
        last = (await turn)[-1]
        assert (await rollback).phase == "rolled_back"
    assert (await statuses(url), last.id in str((await old_rows(url))["events"])) == (["finished"] * 2, True)


async def test_a_run_that_began_at_the_last_moment_leaves_the_service_running(url, monkeypatch):
    await upgraded(url)
    async with ColumnSessionService(url) as service:
        await crash(url, *await in_mid_payment(service, gate := Gate()), gate)
        await sql(url, "UPDATE store_runs SET status = 'hidden' WHERE status = 'running'")
        write_back = writing_back.write_back

        async def showing_it_once_the_phase_has_changed(*arguments):
            if await sql(url, "SELECT phase FROM store_upgrade") == [("rolling_back",)]:
                await sql(url, "UPDATE store_runs SET status = 'running' WHERE status = 'hidden'")
            return await write_back(*arguments)

        monkeypatch.setattr(writing_back, "write_back", showing_it_once_the_phase_has_changed)
        with pytest.raises(UpgradeError, match="unfinished-runs"):
            await legacy.rollback(url, adk_version="1.22")
        assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]


async def test_a_downgrade_keeps_the_journal_of_an_unfinished_run(url, service):
    await crash(url, *await in_mid_payment(service, gate := Gate()), gate)
    refused = alembic(url, "downgrade", "0003")
    assert refused.returncode != 0 and f"{NAMED} abandoned" in refused.stdout + refused.stderr
    assert [run.status for run in await durable(service, payment(gate)).recover()] == ["finished"]
    await sql(url, "UPDATE store_runs SET status = 'running', end_time = NULL, kind = 'run' WHERE number = 2")
    assert alembic(url, "downgrade", "0003").returncode == 0, "a run of 0.2.0 needs no journal"
