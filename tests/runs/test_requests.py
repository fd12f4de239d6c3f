"""Starting a run without waiting for it, sending a request twice, and trying a failed run again."""

import asyncio
import contextvars
import functools

import pytest
from google.adk.agents.run_config import RunConfig
from google.adk.events import RequestInput
from google.adk.workflow import JoinNode, RetryConfig, Workflow, node
from google.genai import types

from session_store import ColumnSessionService, adk, idempotency_key
from session_store.adk import SessionNotFoundError
from session_store.errors import (
    AlreadyAnsweredError,
    InvalidInputError,
    InvalidReplyError,
    RunFailedError,
    SessionBusyError,
)
from tests.runs.recovery.copies import Declined, agent, flow
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment, statuses, until_statuses
from tests.runs.test_following import echo, rest, text_of
from tests.support import KEY, run_turn


def start(runner, text, **options):
    return runner.start(**WHERE, new_message=types.UserContent(text) if isinstance(text, str) else text, **options)


async def test_started_runs_are_carried_out_in_order_by_another_replica_if_theirs_stops_at_once(url, service, session):
    gate = Gate()
    gate.shut()
    async with durable(service, echo(gate), shutdown_seconds=0) as leaving:
        for text in "abc":
            await start(leaving, text, state_delta={text: 1})
    gate.open()
    async with ColumnSessionService(url) as other:
        assert [run.status for run in await durable(other, echo(gate)).recover()] == ["finished"] * 3
    stored = await service.get_session(**KEY)
    state = dict.fromkeys("abc", 1) if adk.RELEASE >= (2, 2) else {}  # ADK 2.0 and 2.1 drop a workflow's state_delta.
    assert (list(map(text_of, stored.events)), stored.state) == (list("aabbcc"), state)


async def test_a_started_run_has_a_fresh_context_and_the_message_as_it_was(service, session):
    user, seen = contextvars.ContextVar("user", default="nobody"), []

    def note(node_input: str):
        seen.append((user.get(), node_input))

    user.set("alice")
    message = types.UserContent("first")
    for restore in (None, lambda run, config: user.set(config.custom_metadata["user"])):
        runner = durable(service, flow(note), restore_context=restore)
        run = await start(runner, message, run_config=RunConfig(custom_metadata={"user": "bob"}))
        message.parts[0].text = "second"
        await rest(runner.follow(**WHERE, run=run.number))
    assert seen == [("nobody", "first"), ("bob", "second")]


async def test_start_refuses_what_run_async_refuses_and_stores_nothing(url, service, session):
    gate = Gate()
    runner = durable(service, payment(gate), when_busy="reject")
    interrupt = await asked(runner)
    with pytest.raises(InvalidReplyError):
        await start(runner, interrupt.reply("perhaps"))
    with pytest.raises(TypeError, match="colour"):
        await start(runner, "hi", colour="red")
    with pytest.raises(InvalidInputError, match="request_id"):
        await start(runner, "hi", request_id="x" * 9999)
    with pytest.raises(InvalidInputError, match="max_depth"):
        await start(runner, "hi", state_delta=functools.reduce(lambda inner, _: {"a": inner}, range(300), {}))
    with pytest.raises(SessionNotFoundError):
        await runner.start(user_id="nobody", session_id="s", new_message=types.UserContent("hi"))
    turn = await held_at(gate, runner, interrupt.reply(True))
    with pytest.raises(SessionBusyError):
        await start(runner, "hi")
    gate.open()
    await turn
    with pytest.raises(AlreadyAnsweredError):
        await start(runner, interrupt.reply(True))
    assert await statuses(url) == ["finished"] * 2


@pytest.mark.parametrize("when", ["at once", "while it runs", "after a crash", "afterwards"])
@pytest.mark.parametrize("is_reply", [False, True], ids=["a message", "a reply"])
async def test_a_repeated_request_joins_the_first_and_gets_its_events(url, service, session, when, is_reply):
    gate = Gate()
    root = payment(gate) if is_reply else echo(gate)
    runner = durable(service, root, when_busy="reject")
    message = (await asked(runner)).reply(True) if is_reply else "order"
    before = len((await service.get_session(**KEY)).events)
    async with ColumnSessionService(url) as other:
        again = run_turn(durable(other, root, when_busy="reject"), KEY, message, request_id="r")
        if when == "at once":
            _, events = await asyncio.gather(run_turn(runner, KEY, message, request_id="r"), again)
        else:
            first = await held_at(gate, runner, message, request_id="r")
            if when == "after a crash":
                await crash(url, runner, first, gate)
            elif when == "afterwards":
                gate.open()
                await first
            asyncio.get_running_loop().call_later(0.1, gate.open)
            events = await again
    assert [event.id for event in events] == [e.id for e in (await service.get_session(**KEY)).events[before + 1 :]]
    assert (len(gate.keys), len(set(gate.keys))) == (1 + (when == "after a crash"), 1)
    assert await statuses(url) == ["finished"] * (1 + is_reply)


async def test_a_request_id_is_for_one_message_in_one_session(service, session):
    gate = Gate()
    runner = durable(service, echo(gate), auto_create_session=True)
    await run_turn(runner, KEY, "order", request_id="r")
    for message, more in [("other", {}), ("order", {"state_delta": {"a": 1}})]:
        with pytest.raises(InvalidInputError, match="another message"):
            await run_turn(runner, KEY, message, request_id="r", **more)
    await run_turn(runner, KEY | {"session_id": "other"}, "order", request_id="r")
    await service.delete_session(**KEY)
    await run_turn(runner, KEY, "other", request_id="r")
    assert len(gate.keys) == 3


async def test_a_started_reply_that_is_refused_only_in_its_turn_is_listed_as_failed(url, service, session):
    runner = durable(service, payment(gate := Gate()))
    interrupt = await asked(runner)
    busy = await held_at(holding := Gate(), durable(service, echo(holding)), "hi")
    _, second = [await start(runner, interrupt.reply(answer)) for answer in (True, False)]
    holding.open()
    await busy
    await until_statuses(url, *["finished"] * 3, "failed")
    assert ((await runner.get_run(**WHERE, run=second.number)).error, len(gate.keys)) == ("AlreadyAnsweredError", 1)


async def test_a_refused_request_leaves_its_id_free(service, session):
    gate = Gate()
    runner = durable(service, payment(gate))
    interrupt = await asked(runner)
    with pytest.raises(InvalidReplyError):
        await run_turn(runner, KEY, interrupt.reply("perhaps"), request_id="r")
    await run_turn(runner, KEY, interrupt.reply(True), request_id="r")
    assert len(gate.keys) == 1


async def test_a_repeat_takes_the_place_of_a_request_that_gives_up_waiting(url, service, session):
    gate = Gate()
    holding = await held_at(gate, durable(service, echo(gate)), "first")
    hasty = asyncio.ensure_future(run_turn(durable(service, echo(gate), wait_seconds=1), KEY, "second", request_id="r"))
    await until_statuses(url, "running", "waiting")
    patient = asyncio.ensure_future(run_turn(durable(service, echo(gate)), KEY, "second", request_id="r"))
    with pytest.raises(SessionBusyError):
        await hasty
    gate.open()
    await holding
    assert [event.output for event in await patient] == ["second"]


class Shop:
    """Its payment is declined until `has_funds`."""

    def __init__(self):
        self.has_funds, self.done, self.keys = False, [], set()

    def step(self, name):
        async def step():
            await asyncio.sleep(0.05 * (name == "slow"))
            self.done.append(name)
            return name

        step.__name__ = name
        return step

    def payment(self):
        def pay(tool_context=None, ctx=None):
            self.keys.add(idempotency_key(tool_context or ctx))
            if not self.has_funds:
                raise Declined
            self.done.append("pay")
            return "paid"

        return pay

    def as_node(self, **options):
        def pay(ctx):
            return self.payment()(ctx)

        return node(pay, **options)

    def chain(self):
        return flow(self.step("reserve"), self.as_node(), self.step("ship"))

    def with_retries(self):
        pay = self.as_node(retry_config=RetryConfig(max_attempts=2, initial_delay=0.001))
        return flow(self.step("reserve"), pay, self.step("ship"))

    def chat(self):
        def pay(tool_context):
            return self.payment()(tool_context)

        return agent(self.step("reserve"), pay, self.step("ship"))

    def beside_another(self):
        first, join = node(self.step("reserve")), JoinNode(name="join")
        edges = [("START", first), (first, self.as_node(), join), (first, self.step("slow"), join)]
        return Workflow(name="flow", edges=[*edges, (join, self.step("ship"))])

    def started_by_code(self):
        async def boss(ctx):
            await ctx.run_node(node(self.step("reserve")))
            return await ctx.run_node(self.as_node())

        return flow(node(boss, rerun_on_resume=True), self.step("ship"))


@pytest.mark.parametrize("shape", ["chain", "with_retries", "chat", "beside_another", "started_by_code"])
async def test_a_retry_goes_on_from_the_step_that_failed(service, session, shape):
    shop = Shop()
    runner = durable(service, getattr(shop, shape)())
    with pytest.raises(Declined):
        await run_turn(runner, KEY, "go", request_id="r")
    with pytest.raises(RunFailedError, match="failed: Declined"):
        await run_turn(runner, KEY, "go", request_id="r")
    for attempts, status in [(2, "failed"), (3, "finished")]:
        shop.has_funds = status == "finished"
        await rest(runner.follow(**WHERE, run=(await runner.retry(**WHERE)).number))
        run = await runner.get_run(**WHERE)
        assert (run.number, run.attempts, run.status, run.error) == (
            1,
            attempts,
            status,
            None if shop.has_funds else "Declined",
        )
    assert [each for each in shop.done if each != "slow"] == ["reserve", "pay", "ship"]
    assert (shop.done.count("slow"), len(shop.keys)) == (shape == "beside_another", 1)


async def test_only_the_last_run_is_tried_again_and_only_if_it_failed(service, session):
    shop = Shop()
    runner = durable(service, shop.chain())
    with pytest.raises(InvalidInputError, match="has no run"):
        await runner.retry(**WHERE)
    with pytest.raises(Declined):
        await run_turn(runner, KEY, "go")
    with pytest.raises(InvalidInputError, match="not the last"):
        await runner.retry(**WHERE, run=2)
    shop.has_funds = True
    await run_turn(runner, KEY, "something else")
    with pytest.raises(InvalidInputError, match="is finished"):
        await runner.retry(**WHERE)


async def test_the_same_reply_tries_its_failed_run_again(url, service, session):
    def ask():
        yield RequestInput(response_schema=bool)

    shop = Shop()
    runner = durable(service, flow(ask, shop.step("reserve"), shop.as_node()))
    reply = (await asked(runner)).reply(True)
    for _ in range(2):
        with pytest.raises(Declined):
            await run_turn(runner, KEY, reply)
    shop.has_funds = True
    assert [event.output for event in await run_turn(runner, KEY, reply)] == ["paid"]
    assert (shop.done, await statuses(url)) == (["reserve", "pay"], ["finished"] * 2)
