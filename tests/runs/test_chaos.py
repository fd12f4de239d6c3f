"""Three replicas finish every approved workflow while they are killed, frozen and cut off from the database."""

import asyncio
import collections
import contextlib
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

from session_store import ColumnSessionService, DurableRunner, adk, idempotency_key
from session_store.operations import list_interrupts
from tests.conftest import DATABASES
from tests.servers import end_connections, free_port, sql

pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals"),
    pytest.mark.skipif(adk.RELEASE < (2, 2), reason="ADK 2.0 and 2.1 start a resumed workflow over"),
]
LEASE_SECONDS = 2
CLIENTS_AT_ONCE = 8


def purchases(log):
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

    edges = [("START", reserve), (reserve, {"buy": ask, "hello": chat}), (ask, pay, receipt)]
    return Workflow(name="purchases", edges=edges)


async def serve(url, port, log):
    service = ColumnSessionService(url)
    # The faults hit replicas at random, so no run is to blame for them.
    options = {"lease_seconds": LEASE_SECONDS, "max_attempts": 100}
    runner = DurableRunner(app_name="shop", node=purchases(log), session_service=service, **options)
    runner.keep_recovering()

    async def handle(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(Exception):  # The client looks at the database.
            session_id, message = json.loads(await reader.readline())
            async for _ in runner.run_async(user_id="u", session_id=session_id, new_message=types.Content(**message)):
                pass

    await (await asyncio.start_server(handle, "127.0.0.1", port)).serve_forever()


def replica(*arguments):
    logging.disable(logging.CRITICAL)
    asyncio.run(serve(*arguments))


class Chaos:
    def __init__(self, url, log, service, seed):
        self.url, self.log, self.service, self.seed = url, log, service, seed
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([__name__])
        self.replicas, self.faults = {}, collections.Counter()

    def start_replica(self):
        port = free_port()
        self.replicas[port] = self.context.Process(target=replica, args=(self.url, port, self.log))
        self.replicas[port].start()

    def end_replica(self, port):
        process = self.replicas.pop(port)
        process.kill()
        process.join()

    async def kill(self, rng):
        self.end_replica(rng.choice(list(self.replicas)))
        await asyncio.to_thread(self.start_replica)

    async def freeze_past_the_lease(self, rng):
        process = rng.choice(list(self.replicas.values()))
        os.kill(process.pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(1.7 * LEASE_SECONDS)
        finally:
            os.kill(process.pid, signal.SIGCONT)

    async def end_connections(self, rng):
        await end_connections(self.url)

    async def strike_until(self, done):
        rng = random.Random(self.seed)
        while not done.done():
            for fault in rng.sample([self.kill, self.kill, self.freeze_past_the_lease, self.end_connections], 4):
                # While a payment is in flight, which is when it hurts.
                payments = self.log.read_text().count('"pay"')
                while not done.done() and self.log.read_text().count('"pay"') < payments + 2:
                    await asyncio.sleep(0.02)
                if not done.done():
                    await asyncio.sleep(rng.uniform(0, 0.4))
                    await fault(rng)
                    self.faults[fault.__name__] += 1

    async def send(self, rng, session_id, message, delay=0.0):
        await asyncio.sleep(delay)
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", rng.choice(list(self.replicas)))
            with contextlib.closing(writer):
                writer.write(json.dumps([session_id, message.model_dump(exclude_none=True)]).encode() + b"\n")
                await reader.read()

    async def purchase(self, session_id):
        """A client sends a message again only while the store does not have it. Returns the approved invocation."""
        rng, key = random.Random(f"{self.seed} {session_id}"), {"app_name": "shop", "user_id": "u"}

        async def waiting():
            return (await list_interrupts(self.service, **key, session_id=session_id)).items

        session = await self.service.create_session(**key, session_id=session_id)
        while not session.events:
            await self.send(rng, session_id, types.UserContent("buy"), 0.05)
            session = await self.service.get_session(**key, session_id=session_id)
        while not (found := await waiting()):
            await asyncio.sleep(0.1)
        interrupt = found[0]
        while interrupt in await waiting():
            messages = [interrupt.reply(True)] * rng.choice([1, 2, 3]) + [types.UserContent("hello")] * rng.randint(
                0, 1
            )
            await asyncio.gather(*(self.send(rng, session_id, each, rng.uniform(0, 0.4)) for each in messages))
        return interrupt.invocation_id


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("url", "count"),
    [("postgresql", 24), *(pytest.param(kind, 300, marks=pytest.mark.slow) for kind in DATABASES)],
    indirect=["url"],
)
async def test_every_approved_workflow_finishes_and_pays_once(url, service, tmp_path, count):
    (log := tmp_path / "nodes").touch()
    await DurableRunner(app_name="shop", node=purchases(log), session_service=service).recover()
    chaos, clients = Chaos(url, log, service, seed=count), asyncio.Semaphore(CLIENTS_AT_ONCE)

    async def purchase(number):
        async with clients:
            return str(number), await chaos.purchase(str(number))

    try:
        for _ in range(3):
            chaos.start_replica()
        buying = asyncio.gather(*map(purchase, range(count)))
        await chaos.strike_until(buying)
        approved = dict(await buying)
        async with asyncio.timeout(120):
            while await sql(url, "SELECT 1 FROM store_runs WHERE end_time IS NULL"):
                await asyncio.sleep(0.2)
    finally:
        for port in list(chaos.replicas):
            chaos.end_replica(port)

    ran = collections.Counter(tuple(json.loads(line)) for line in log.read_text().splitlines())
    runs = await sql(url, "SELECT invocation_id, attempts, status, error FROM store_runs")
    for session_id, invocation in approved.items():
        session = await service.get_session(app_name="shop", user_id="u", session_id=session_id)
        stored = [event.output for event in session.events if event.invocation_id == invocation and event.output]
        assert stored == ["buy", "paid", "sent"], session_id
        assert len({key for id, _, node, key in ran if (id, node) == (session_id, "pay")}) == 1
    # One node is in flight at a time, so each takeover accounts for one repeat at most.
    repeats, takeovers = collections.Counter(), collections.Counter()
    for (_, invocation, _, _), times in ran.items():
        repeats[invocation] += times - 1
    for invocation, attempts, _, _ in runs:
        takeovers[invocation] += attempts - 1
    assert repeats - takeovers == {}
    assert {(status, error) for _, _, status, error in runs} <= {
        ("finished", None),
        ("failed", "It was cut off before it stored its message"),
    }
    assert takeovers.total() > 0, "no fault cut a run off"
    print(f"{dict(chaos.faults)}: {takeovers.total()} takeovers, {repeats.total()} nodes ran again")
