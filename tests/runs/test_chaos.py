"""Three replicas are killed, frozen, cut off from the database, and replaced by code that has renamed a node.

They serve conversations with generated agents, and purchases, whose approvals race each other and a deadline.
"""

import asyncio
import collections
import contextlib
import contextvars
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal

import pytest
from google.adk import Event, Workflow
from google.adk.events import RequestInput
from google.genai import types

from session_store import ColumnSessionService, Deadline, DurableRunner, idempotency_key
from session_store.operations import Interrupt, list_interrupts, list_runs
from tests.conftest import DATABASES
from tests.generated import Observer, answer, build, generate, run_options
from tests.generated.endings import STEADY, ending, without_ids
from tests.servers import end_connections, free_port, sql

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
LEASE_SECONDS = 2
CLIENTS_AT_ONCE = 8
# The name of the node that pays, before and after the deploy.
OLD, NEW = "pay", "charge"


def purchases(log, paying=OLD):
    def note(ctx, node):
        with open(log, "a") as file:
            print(json.dumps([ctx.session.id, ctx.invocation_id, node, idempotency_key(ctx)]), file=file)

    def reserve(ctx, node_input: str):
        note(ctx, "reserve")
        return Event(output=node_input, route=node_input)

    def ask(ctx):
        note(ctx, "ask")
        yield RequestInput(response_schema=bool)

    async def pay(ctx):
        note(ctx, "pay")
        await asyncio.sleep(0.3)
        return "paid"

    async def receipt(ctx):
        note(ctx, "receipt")
        await asyncio.sleep(0.05)
        return "sent"

    def chat(ctx):
        note(ctx, "chat")
        return "hello"

    pay.__name__ = paying
    edges = [("START", reserve), (reserve, {"buy": ask, "hello": chat}), (ask, pay, receipt)]
    return Workflow(name="purchases", edges=edges)


class Logging(Observer):
    def __init__(self, log):
        self.log = log

    def effect(self, name, key, **arguments):
        with open(self.log, "a") as file:
            print(json.dumps([user.get(), name, key, arguments]), file=file)


# Each conversation has a user of its own. A recovered run must act for that one too.
user = contextvars.ContextVar("user")


def who_approves(session_id):
    return [("clerk",), ("deadline",), ("clerk", "deadline")][int(session_id) % 3]


def announcing(log):
    async def on_interrupt(question):
        await asyncio.sleep(0.05)
        with open(log, "a") as file:
            print(json.dumps([question.session_id, vars(question)]), file=file)
        return Deadline(seconds=0.4, answer=True) if "deadline" in who_approves(question.session_id) else None

    return on_interrupt


def generated_runner(service, seed, log, **options):
    case = generate(seed, without=STEADY)
    options |= run_options(case).runner_options | {"restore_context": lambda run, _: user.set(run.user_id)}
    return DurableRunner(app=build(case, Logging(log), f"generated_{seed}"), session_service=service, **options)


async def take_turn(runner, user_id, session_id, message, request_id, run_config):
    user.set(user_id)
    turn = {"new_message": types.Content(**message), "request_id": request_id, "run_config": run_config}
    async for _ in runner.run_async(user_id=user_id, session_id=session_id, answered_by="clerk", **turn):
        pass


async def serve(url, port, folder, seeds, paying):
    service = ColumnSessionService(url)
    # The faults hit replicas at random, so no run is to blame for them.
    options = {"lease_seconds": LEASE_SECONDS, "max_attempts": 100}
    runners = {seed: generated_runner(service, seed, folder / "effects", **options) for seed in seeds}
    shop = purchases(folder / "nodes", paying)
    runners[None] = DurableRunner(
        app_name="shop", node=shop, session_service=service, on_interrupt=announcing(folder / "told"), **options
    )
    for runner in runners.values():
        runner.keep_recovering()

    async def handle(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(Exception):  # The client looks at the database.
            seed, *turn = json.loads(await reader.readline())
            await take_turn(runners[seed], *turn, None if seed is None else run_options_of(seed).run_config)

    await (await asyncio.start_server(handle, "127.0.0.1", port)).serve_forever()


def run_options_of(seed):
    return run_options(generate(seed, without=STEADY))


def replica(*arguments):
    logging.disable(logging.CRITICAL)
    asyncio.run(serve(*arguments))


async def converse(service, seed, user_id, send):
    """`send` need not get through. A message is sent again, under its request id, until its run has ended."""
    key, options = {"app_name": f"generated_{seed}", "user_id": user_id, "session_id": "s"}, run_options_of(seed)
    await service.create_session(**key, state=options.state)
    for number in itertools.count(1):
        asked = min((await list_interrupts(service, **key)).items, key=_name_of_the_asker, default=None)
        if not (asked or options.messages):
            return
        message = asked.reply(answer(asked)) if asked else types.UserContent(options.messages.pop(0))
        while sum(run.end_time is not None for run in (await list_runs(service, **key)).items) < number:
            await send(user_id, "s", message.model_dump(exclude_none=True), f"turn {number}")


def _name_of_the_asker(interrupt):
    return without_ids(interrupt.node_path or "")


async def whole_conversation(service, seed, log):
    async with generated_runner(service, seed, log) as runner:

        async def send(*turn):
            with contextlib.suppress(Exception):  # Some agents are meant to fail.
                await take_turn(runner, *turn, run_options_of(seed).run_config)

        await converse(service, seed, f"whole {seed}", send)


class Chaos:
    def __init__(self, url, folder, service, seed, seeds):
        self.url, self.folder, self.service, self.seed, self.seeds = url, folder, service, seed, seeds
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([__name__])
        self.replicas, self.faults = {}, collections.Counter()
        # Whether it is time to deploy.
        self.is_halfway = False

    def start_replica(self, paying):
        port = free_port()
        process = self.context.Process(
            target=replica, name=paying, args=(self.url, port, self.folder, self.seeds, paying)
        )
        process.start()
        self.replicas[port] = process

    def end_replica(self, port):
        process = self.replicas.pop(port)
        process.kill()
        process.join()
        return process.name

    @property
    def old_replicas(self):
        return [port for port, process in self.replicas.items() if process.name == OLD]

    async def kill(self, rng):
        await asyncio.to_thread(self.start_replica, self.end_replica(rng.choice(list(self.replicas))))

    async def deploy(self, rng):
        self.end_replica(rng.choice(self.old_replicas))
        await asyncio.to_thread(self.start_replica, NEW)

    async def freeze_past_the_lease(self, rng):
        process = rng.choice(list(self.replicas.values()))
        os.kill(process.pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(1.7 * LEASE_SECONDS)
        finally:
            os.kill(process.pid, signal.SIGCONT)

    async def end_connections(self, rng):
        await end_connections(self.url)

    def payments(self):
        return (self.folder / "nodes").read_text().count('"pay"')

    async def strike_until(self, done):
        rng = random.Random(self.seed)
        while not done.done():
            for fault in rng.sample([self.kill, self.kill, self.freeze_past_the_lease, self.end_connections], 4):
                # While a payment is in flight, which is when it hurts.
                payments = self.payments()
                while not done.done() and self.payments() == payments:
                    await asyncio.sleep(0.02)
                if not done.done():
                    await asyncio.sleep(rng.uniform(0, 0.3))
                    fault = self.deploy if self.is_halfway and self.old_replicas else fault
                    await fault(rng)
                    self.faults[fault.__name__] += 1

    async def post(self, rng, request, delay):
        await asyncio.sleep(delay)
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", rng.choice(list(self.replicas)))
            with contextlib.closing(writer):
                writer.write(json.dumps(request).encode() + b"\n")
                await reader.read()

    async def send(self, rng, session_id, message, delay, request_id=None):
        await self.post(rng, [None, "u", session_id, message.model_dump(exclude_none=True), request_id], delay)

    async def talk(self, seed, user_id):
        rng = random.Random(f"{self.seed} {user_id}")

        async def send(*turn):
            await asyncio.gather(
                *(self.post(rng, [seed, *turn], rng.uniform(0, 0.2)) for _ in range(rng.randint(1, 2)))
            )

        await converse(self.service, seed, user_id, send)

    async def purchase(self, session_id):
        """Returns the approved invocation."""
        rng, key = random.Random(f"{self.seed} {session_id}"), {"app_name": "shop", "user_id": "u"}

        async def waiting():
            return (await list_interrupts(self.service, **key, session_id=session_id)).items

        session = await self.service.create_session(**key, session_id=session_id)
        while not session.events:
            # A request is stored before its event. Without an id, its repeat could be a second purchase.
            await self.send(rng, session_id, types.UserContent("buy"), 0.05, request_id="buy")
            session = await self.service.get_session(**key, session_id=session_id)
        while not (told := dict(lines_of(self.folder / "told")).get(session_id)):
            await asyncio.sleep(0.1)
        interrupt = Interrupt(**told)
        while await waiting():
            clicks = rng.choice([1, 2, 3]) * ("clerk" in who_approves(session_id))
            messages = [interrupt.reply(True)] * clicks + [types.UserContent("hello")] * rng.randint(0, 1)
            sending = (self.send(rng, session_id, each, rng.uniform(0, 0.4)) for each in messages)
            await asyncio.gather(*sending, asyncio.sleep(0.2))
        return interrupt.invocation_id


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


async def all_runs(service, **filters):
    page = await list_runs(service, limit=10_000, **filters)
    assert page.next_cursor is None
    return page.items


async def retry_what_no_replica_fitted(stranded, service, log):
    """As an operator would, on the code that the run began with. Returns the sessions that have moved on instead."""
    moved_on = set()
    for run in stranded:
        reason, _, missing = run.error.rpartition(" ")
        assert (reason, missing in (OLD, NEW)) == ("The code does not fit the journal: it no longer has", True), run
        where = {"user_id": "u", "session_id": run.session_id}
        if (await list_runs(service, app_name="shop", **where)).items[0].number > run.number:
            moved_on.add(run.session_id)
            continue
        async with DurableRunner(app_name="shop", node=purchases(log, missing), session_service=service) as runner:
            await runner.retry(**where)
    return moved_on


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("url", "count", "agents"),
    [("postgresql", 24, 8), *(pytest.param(kind, 300, 30, marks=pytest.mark.slow) for kind in DATABASES)],
    indirect=["url"],
)
async def test_every_conversation_ends_as_a_whole_one_and_pays_once(url, service, tmp_path, count, agents):
    (log := tmp_path / "nodes").touch()
    (tmp_path / "told").touch()
    seeds = range(2000, 2000 + agents)
    for seed in seeds:
        await whole_conversation(service, seed, tmp_path / "effects")
    chaos, clients = Chaos(url, tmp_path, service, count, seeds), asyncio.Semaphore(CLIENTS_AT_ONCE)

    async def client(number):
        async with clients:
            chaos.is_halfway |= number >= count / 2
            talking = chaos.talk(seeds[number % agents], f"user {number}")
            return str(number), (await asyncio.gather(chaos.purchase(str(number)), talking))[0]

    try:
        for _ in range(3):
            chaos.start_replica(OLD)
        buying = asyncio.gather(*map(client, range(count)))
        await chaos.strike_until(buying)
        approved = dict(await buying)
        async with asyncio.timeout(120):
            while await sql(url, "SELECT 1 FROM store_runs WHERE end_time IS NULL"):
                await asyncio.sleep(0.2)
    finally:
        for port in list(chaos.replicas):
            chaos.end_replica(port)
    stranded = await all_runs(service, app_name="shop", status="failed")
    moved_on = await retry_what_no_replica_fitted(stranded, service, log)

    ran = collections.Counter(map(tuple, lines_of(log)))
    runs = await all_runs(service)
    paying_nodes = set()
    for session_id, invocation in approved.items():
        session = await service.get_session(app_name="shop", user_id="u", session_id=session_id)
        stored = [event for event in session.events if event.invocation_id == invocation and event.output]
        outputs, whole = [event.output for event in stored], ["buy", "paid", "sent"]
        assert outputs == (whole[: len(outputs)] if session_id in moved_on else whole), session_id
        keys = {key for id, _, node, key in ran if (id, node) == (session_id, "pay")}
        assert len(keys) == 1 or (not keys and session_id in moved_on), session_id
        [answer] = (event for event in session.events if event.get_function_responses())
        [decision] = (await list_interrupts(service, app_name="shop", session_id=session_id, answered=True)).items
        assert (decision.answer_time, decision.answered_by in who_approves(session_id)) == (answer.timestamp, True)
        assert decision.outcome == ("failed" if session_id in moved_on else "finished"), session_id
        told = {question["event_id"] for id, question in lines_of(tmp_path / "told") if id == session_id}
        assert told == {decision.event_id}, session_id
        paying_nodes |= {event.node_info.path for event in stored[1:2]}
    assert paying_nodes == {f"purchases@1/{OLD}@1", f"purchases@1/{NEW}@1"}
    assert {run.session_id for run in runs if run.app_name == "shop" and run.status != "finished"} == moved_on
    # One node is in flight at a time, so each takeover accounts for one repeat at most.
    repeats, takeovers = collections.Counter(), collections.Counter()
    for (_, invocation, _, _), times in ran.items():
        repeats[invocation] += times - 1
    for run in runs:
        takeovers[run.invocation_id if run.app_name == "shop" else run.user_id] += run.attempts - 1
    assert repeats - takeovers == {}

    effects = lines_of(tmp_path / "effects")
    for number in range(count):
        seed = seeds[number % agents]
        expected = await ending(service, seed, f"whole {seed}", effects)
        assert await ending(service, seed, f"user {number}", effects) == expected, f"seed {seed}, user {number}"
    of_generated = sum(takeovers[f"user {number}"] for number in range(count))
    assert takeovers.total() > of_generated > 0, "no fault cut a run off"
    print(f"{dict(chaos.faults)}: {takeovers.total()} takeovers, {of_generated} of them of generated agents.")
    print(f"{len(lines_of(tmp_path / 'told'))} announcements of {count} questions.")
    print(f"{repeats.total()} nodes of purchases ran again.")
    print(f"{len(stranded)} fitted no replica, {len(moved_on)} for good.")
