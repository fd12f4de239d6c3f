"""`on_interrupt`, and the deadlines that it returns."""

import asyncio
import contextvars
import runpy
import time

import pytest
from google.adk.agents.run_config import RunConfig
from google.genai import types

from session_store import ColumnSessionService, Deadline, DurableRunner
from session_store.errors import AlreadyAnsweredError, InvalidInputError
from session_store.events.encryption import new_key
from session_store.operations import dismiss_interrupt, export_sessions, import_sessions, list_runs
from tests.approvals.support import invoices, record, until, waiting
from tests.runs.support import WHERE, Gate, asked, durable, held_at, payment, statuses, until_statuses
from tests.servers import sql
from tests.support import KEY, ROOT, cli, run_turn

tenant = contextvars.ContextVar("tenant", default=None)


async def test_each_question_is_announced_once_after_its_commit_on_any_replica(url, service, session):
    async def tell(question):
        told.append((question.message, [each.event_id for each in await waiting(other)] == [question.event_id]))
        await asyncio.sleep(1.5 * (question.payload == 20))  # Longer than a lease.

    told, options = [], {"on_interrupt": tell, "lease_seconds": 1}
    async with ColumnSessionService(url) as other, durable(other, invoices([]), **options) as replica:
        replica.keep_recovering(0.05)
        async with durable(service, invoices([]), **options) as runner:
            question = await asked(runner)
        await run_turn(replica, KEY, question.reply(True))
        await run_turn(replica, KEY, (await waiting(service))[0].reply(True))
    assert told == [("Pay 20?", True), ("Pay 9000?", True)]
    assert await sql(url, "SELECT part FROM store_journal") == []


async def test_a_question_whose_announcement_was_cut_off_is_announced_by_another_replica(service, session):
    async def hang(question):
        reached.set()
        await asyncio.Event().wait()

    reached, told = asyncio.Event(), []
    async with durable(service, invoices([]), on_interrupt=hang, lease_seconds=1, shutdown_seconds=0) as runner:
        await runner.start(**WHERE, new_message=types.UserContent("go"))
        await reached.wait()
    async with (
        durable(service, invoices([])) as without_a_hook,
        durable(service, invoices([]), on_interrupt=told.append) as b,
    ):
        await asyncio.sleep(1)
        await without_a_hook.recover()
        await b.recover()
        await b.recover()
    assert [each.message for each in told] == ["Pay 20?"]


@pytest.mark.parametrize("failures", [1, 2])
async def test_a_hook_that_raises_is_tried_again_with_a_bound_and_shows_in_the_listing(url, service, session, failures):
    async def tell(question):
        errors.append(question.error)
        if len(errors) <= failures:
            raise ConnectionError("hunter2")

    async def is_settled():
        return not await sql(url, "SELECT 1 FROM store_journal WHERE due_time IS NOT NULL")

    errors = []
    async with durable(service, invoices([]), on_interrupt=tell, lease_seconds=3, max_attempts=2) as runner:
        await asked(runner)
        await until(is_settled)
    assert errors == [None, "on_interrupt raised ConnectionError (try 1 of 2)"]
    last = "on_interrupt raised ConnectionError (try 2 of 2)"
    assert [each.error for each in await waiting(service)] == [last if failures == 2 else None]
    assert (last in (await cli("pending", url)).stdout) == (failures == 2)


async def test_a_hook_may_answer_its_own_question(service, session):
    async def approve_small_ones(question):
        if question.payload < 100:
            await run_turn(runner, KEY, question.reply(True), answered_by="rule")

    async with durable(service, invoices(paid := []), on_interrupt=approve_small_ones, lease_seconds=9000) as runner:
        assert ((await asked(runner)).message, paid) == ("Pay 9000?", [20])


async def test_a_deadline_whose_answer_does_not_fit_is_shown_at_once(service, session):
    async with durable(
        service, invoices([]), on_interrupt=lambda _: Deadline(3600, "perhaps"), max_attempts=1
    ) as runner:
        assert "The answer of its Deadline does not fit its schema" in (await asked(runner)).error


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "2d", None])
def test_a_deadline_needs_a_number_of_seconds(seconds):
    with pytest.raises(InvalidInputError, match="must be a number"):
        Deadline(seconds=seconds, answer=True)


async def test_a_deadline_holds_nothing_and_is_kept_by_one_of_the_replicas_that_come_later(url):
    def restore(run, run_config):
        tenant.set(run_config.custom_metadata["tenant"])

    def tell(question):
        seen.append(tenant.get())
        return Deadline(seconds=1, answer=True)

    keys, seen, paid = [new_key()], [], []
    async with ColumnSessionService(url, encryption_keys=keys) as service:
        await service.create_session(**KEY)
        async with durable(service, invoices(paid, [20]), on_interrupt=tell, restore_context=restore) as runner:
            before = time.time()
            await run_turn(runner, KEY, "go", run_config=RunConfig(custom_metadata={"tenant": "acme"}))
            assert before + 0.99 <= (deadline := (await waiting(service))[0].deadline) <= time.time() + 1
        assert (await statuses(url), seen, paid) == (["finished"], ["acme"], [])
        assert "acme" not in str(await sql(url, "SELECT data FROM store_journal"))
        replicas = [durable(service, invoices(paid, [20]), when_busy="reject") for _ in range(3)]
        for replica in replicas:
            replica.keep_recovering()
        await until_statuses(url, "finished", "finished")
        await asyncio.gather(*(replica.close() for replica in replicas))
        [decision] = await record(service)
        assert (decision.answered_by, decision.reason) == ("deadline", "No answer came within 1 seconds.")
        assert (decision.answer_time >= deadline, decision.outcome, paid) == (True, "finished", [20])
        assert (await service.get_session(**KEY)).events[-1].custom_metadata == {"tenant": "acme"}


@pytest.mark.parametrize("closed_by", ["a reply", "a dismissal", "a rewind"])
async def test_a_closed_question_has_no_deadline_and_nor_has_the_next_one_under_its_id(
    url, service, session, closed_by
):
    async with durable(service, invoices(paid := []), on_interrupt=lambda _: Deadline(1, True)) as runner:
        question = await asked(runner)
    async with durable(service, invoices(paid)) as runner:
        if closed_by == "a reply":
            await run_turn(runner, KEY, question.reply(False))
        elif closed_by == "a dismissal":
            await dismiss_interrupt(service, **KEY, interrupt_id="approve")
        else:
            await runner.rewind_async(**WHERE, rewind_before_invocation_id=question.invocation_id)
        assert [each.deadline for each in await waiting(service)] == [None] * (closed_by == "a reply")
        await asyncio.sleep(question.deadline + 0.05 - time.time())
        await runner.recover()
    assert (paid, await record(service, answered_by="deadline")) == ([], [])
    assert await sql(url, "SELECT 1 FROM store_journal WHERE due_time IS NOT NULL") == []


@pytest.mark.parametrize("human_says", [True, False])
@pytest.mark.parametrize("first", ["human", "deadline"])
async def test_of_a_human_and_a_deadline_that_both_wait_only_the_first_counts(url, service, session, first, human_says):
    gate, fails = Gate(), [RuntimeError("The bank is down.")]
    async with durable(service, invoices([], [20]), on_interrupt=lambda _: Deadline(1, True)) as runner:
        question = await asked(runner)
    async with durable(service, payment(gate)) as busy, durable(service, invoices(paid := [], [20], fails)) as runner:
        await sql(url, "UPDATE store_journal SET due_time = 1e12")
        await run_turn(busy, KEY, "go")
        holding = await held_at(gate, busy, (await waiting(service))[1].reply(True))
        await asyncio.sleep(question.deadline + 0.05 - time.time())
        for sender in sorted(["human", "deadline"], key=first.__ne__):
            if sender == "human":
                human = asyncio.ensure_future(run_turn(runner, KEY, question.reply(human_says), answered_by="kim"))
            else:
                await sql(url, "UPDATE store_journal SET due_time = 0 WHERE due_time IS NOT NULL")
                await runner.recover()
            await until_statuses(url, "finished", "finished", "running", *["waiting"] * (1 + (sender != first)))
        if first == "deadline":
            fails.clear()
        gate.open()
        await holding
        with pytest.raises(RuntimeError if first == "human" else AlreadyAnsweredError):
            await human
    expected = ("kim", "failed") if first == "human" else ("deadline", "finished")
    assert await record(service, "answered_by", "outcome", node="invoices") == [expected]
    assert (paid, len((await list_runs(service)).items)) == ([20] * (first == "deadline"), 4)


async def test_a_deadline_moves_with_an_export(service, session, tmp_path):
    async with durable(service, invoices([], [20]), on_interrupt=lambda _: Deadline(1, True)) as runner:
        question = await asked(runner)
    await export_sessions(service, tmp_path / "export.jsonl")
    async with (
        ColumnSessionService(f"sqlite:///{tmp_path}/new.db") as new,
        durable(new, invoices(paid := [], [20])) as runner,
    ):
        await import_sessions(new, tmp_path / "export.jsonl")
        assert await waiting(new) == [question]
        runner.keep_recovering()
        [decision] = await until(lambda: record(new))
    assert (paid, decision.answer_time >= question.deadline) == ([20], True)


async def test_the_example_escalates_from_the_manager_to_the_director(service, session):
    async def tell(question):
        return await example["on_interrupt"](question, seconds=0 if question.payload["role"] == "manager" else 3600)

    example = runpy.run_path(ROOT / "examples/purchase_approval/agent.py")
    async with DurableRunner(
        app_name="shop", node=example["root_agent"], session_service=service, on_interrupt=tell
    ) as runner:
        await run_turn(runner, KEY, "1200")
        [question] = await until(lambda: waiting(service, node="ask_director"))
        events = await run_turn(runner, KEY, question.reply({"approved": True}), answered_by="director")
    assert events[-1].output == {"paid": 1200}
    assert await record(service, "answered_by", "outcome") == [("deadline", "finished"), ("director", "finished")]
