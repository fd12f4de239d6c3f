"""During a deploy, a process of 0.2.0 meets runs that have a journal, of which it knows nothing."""

import asyncio
import datetime

import pytest
from google.genai import types

from session_store import DurableRunner, operations
from tests.released import source
from tests.released.agents import Provider, runner_for, send
from tests.released.content import key
from tests.runs.support import Gate, crash
from tests.servers import sql

# It prints the steps that it has run.
OLD_PROCESS = """
import asyncio, sys
from session_store import ColumnSessionService, DurableRunner
from tests.released.agents import Provider, runner_for, send
from tests.released.content import key

async def main(url, *actions):
    async with ColumnSessionService(url) as service:
        runner = runner_for(DurableRunner, service, "checkout", provider := Provider())
        for action in actions:
            if action == "recover":
                await runner.recover()
            elif action == "delete":
                await service.delete_session(**key("s"))
            elif action == "create":
                await service.create_session(**key("s"))
            else:
                await send(runner, "s", action)
    print(*(step for step, _ in provider.requests))

asyncio.run(main(*sys.argv[1:]))
"""
WHERE = {"user_id": "alice", "session_id": "s"}
WHOLE = ["reserve", "pay", "ship"]


@pytest.fixture
def old_process(url, python_on, tmp_path):
    (program := tmp_path / "old.py").write_text(OLD_PROCESS)

    async def run(*actions):
        return (await asyncio.to_thread(python_on(source.LAST_RELEASE).run, program, url, *actions)).split()

    return run


async def cut_off(url, service, message="order-1", in_step="pay", waiting=None, **options):
    """Returns the provider. `waiting` is the request id of a second message, whose caller dies too."""
    gate = Gate()

    class Holding(Provider):
        async def request(self, step, context, effect=""):
            done = await super().request(step, context, effect)
            if step == in_step:
                await gate.pass_through(context)
            return done

    gate.shut()
    runner = runner_for(DurableRunner, service, "checkout", provider := Holding())
    turn = asyncio.ensure_future(send(runner, "s", message, **options))
    await gate.reached.wait()
    if waiting:
        await runner.start(**WHERE, new_message=types.UserContent(waiting), request_id=waiting)
        await sql(url, "UPDATE store_runs SET kind = 'journaled', holder = 0, lease_until = 0")
    await crash(url, runner, turn, gate)
    return provider


async def runs_of(service):
    return [(run.number, run.status) for run in (await operations.list_runs(service)).items[::-1]]


def steps(provider):
    return [step for step, _ in provider.requests]


async def test_it_fails_an_abandoned_run_without_any_work_and_a_retry_finishes_that(url, service, old_process):
    first = await cut_off(url, service)
    assert (await old_process("recover"), await runs_of(service)) == ([], [(1, "failed")])
    async with runner_for(DurableRunner, service, "checkout", second := Provider()) as runner:
        await runner.retry(**WHERE)
    assert (steps(second), second.requests[0]) == (["pay", "ship"], first.requests[-1])
    assert (await runs_of(service), await sql(url, "SELECT * FROM store_journal")) == ([(1, "finished")], [])


async def test_its_next_message_does_not_resume_the_run_and_the_journal_goes_later(url, service, old_process):
    await cut_off(url, service)
    assert await old_process("order-2") == WHOLE
    await send(runner_for(DurableRunner, service, "checkout", Provider()), "s", "order-3")
    assert await runs_of(service) == [(1, "failed"), (2, "finished"), (3, "finished")]
    assert await sql(url, "SELECT * FROM store_journal") == []


@pytest.mark.parametrize("then", [["order-3"], []], ids=["its own run", "no run"])
async def test_a_request_whose_dead_waiter_it_has_deleted_is_carried_out_when_sent_again(
    url, service, old_process, then
):
    await cut_off(url, service, waiting="order-2")
    await old_process("recover", *then)
    runner = runner_for(DurableRunner, service, "checkout", provider := Provider())
    await send(runner, "s", "another message", request_id="another")
    for _ in range(2):
        await send(runner, "s", "order-2", request_id="order-2")
    assert steps(provider) == WHOLE * 2


async def test_a_session_that_it_deletes_and_creates_again_inherits_no_journal(url, service, old_process):
    await cut_off(url, service, "the deleted order", in_step="ship", request_id="order")
    await old_process("delete", "create")
    first = await cut_off(url, service, in_step="reserve", request_id="order")
    assert "the deleted order" not in str(await sql(url, "SELECT data FROM store_journal"))
    await runner_for(DurableRunner, service, "checkout", second := Provider()).recover()
    assert (steps(second), second.requests[0], await runs_of(service)) == (WHOLE, first.requests[0], [(1, "finished")])


@pytest.mark.parametrize("job", ["prune", "erase-user"])
async def test_the_journal_of_a_session_that_it_has_deleted_is_found(url, service, old_process, job):
    await cut_off(url, service)
    await old_process("delete")
    await send(runner_for(DurableRunner, service, "checkout", Provider()), "t", "go", user_id="bob", request_id="kept")
    assert await service.get_session(**key("s")) is None
    assert len(await sql(url, "SELECT DISTINCT session_id FROM store_journal")) == 2
    if job == "prune":
        await operations.prune(service, older_than=datetime.timedelta(days=1))
    else:
        await operations.erase_user(service, user_id="alice")
    assert len(await sql(url, "SELECT DISTINCT session_id FROM store_journal")) == 1
    assert await sql(url, "SELECT count(*) FROM store_journal WHERE user_id = 'bob'") == [(1,)]
