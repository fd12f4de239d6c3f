"""Starts, repeats, cancels, retries, crashes and followers in random order on three replicas, beside a plain model."""

import asyncio
import contextlib
import dataclasses
import random

import pytest
from google.genai import types

from session_store import ColumnSessionService, idempotency_key
from session_store.errors import DatabaseError, InvalidInputError
from session_store.operations import list_runs
from tests.runs.recovery.copies import Declined, flow
from tests.runs.support import WHERE, durable
from tests.servers import sql
from tests.support import KEY

MAX_ATTEMPTS = 3


@dataclasses.dataclass
class Run:
    number: int
    status: str = "waiting"
    attempts: int = 0
    is_paid: bool = False


class Model:
    def __init__(self):
        self.runs = []

    @property
    def running(self):
        return next((run for run in self.runs if run.status == "running"), None)

    @property
    def unfinished(self):
        return [run for run in self.runs if run.status in ("running", "waiting")]

    def move_up(self):
        if self.unfinished and not self.running:
            self.unfinished[0].status = "running"
            self.running.attempts += 1

    def crash(self):
        if self.running.attempts >= MAX_ATTEMPTS:
            self.running.status = "given_up"
        else:
            self.running.attempts += 1


class Replica:
    def __init__(self, url, world):
        async def reserve(node_input: str):
            world.reserved.append(int(node_input))
            return node_input

        async def pay(ctx, node_input: str):
            world.keys.setdefault(int(node_input), set()).add(idempotency_key(ctx))
            verdict = asyncio.get_running_loop().create_future()
            world.paying = self, int(node_input), verdict
            await verdict
            return f"paid {node_input}"

        self.url, self.service, self.holders = url, ColumnSessionService(url), []
        self.runner = durable(self.service, flow(reserve, pay), max_attempts=MAX_ATTEMPTS, shutdown_seconds=0)
        self.runner.keep_recovering(0.05)
        carry_out = self.runner._scheduler.carry_out

        def noting(turn):
            self.holders.append(turn.lease.holder)
            return carry_out(turn)

        self.runner._scheduler.carry_out = noting

    async def crash(self):
        async def unreachable(*_):
            raise DatabaseError("dead")

        self.service._store.database._retrying = unreachable
        await self.close()
        await sql(self.url, *(f"UPDATE store_runs SET lease_until = 0 WHERE holder = {n}" for n in [-1, *self.holders]))

    async def close(self):
        await self.runner.close()
        await self.service.close()


class World:
    def __init__(self, url, service, seed):
        self.url, self.service, self.random, self.model = url, service, random.Random(seed), Model()
        self.reserved, self.keys, self.paying, self.followers = [], {}, None, []
        self.replicas = [Replica(url, self) for _ in range(3)]
        # Its followers outlive the crashes of the others.
        self.onlooker = durable(service, flow(idle))

    @property
    def runner(self):
        return self.random.choice(self.replicas).runner

    def send(self, number, request):
        return self.runner.start(**WHERE, new_message=types.UserContent(str(number)), request_id=f"request {request}")

    async def start(self):
        self.model.runs.append(run := Run(len(self.model.runs) + 1))
        twice = await asyncio.gather(self.send(run.number, run.number), self.send(run.number, run.number))
        assert [each.number for each in twice] == [run.number] * 2

    async def repeat(self):
        run = self.random.choice(self.model.runs)
        again = await self.send(run.number, run.number)
        assert (again.number, again.status) == (run.number, run.status)
        with pytest.raises(InvalidInputError, match="another message"):
            await self.send(0, run.number)

    async def finish(self):
        if run := self.model.running:
            self.paying[2].set_result(None)
            run.status, run.is_paid = "finished", True

    async def fail(self):
        if run := self.model.running:
            self.paying[2].set_exception(Declined())
            run.status = "failed"

    async def cancel(self):
        number = self.random.choice([None, self.random.choice(self.model.runs).number])
        run = next((each for each in self.model.unfinished if number in (None, each.number)), None)
        # Another replica would hear of it only at its next renewal.
        runner = self.paying[0].runner if run and run is self.model.running else self.runner
        assert await runner.cancel(**WHERE, run=number) == bool(run)
        if run:
            run.status = "cancelled"

    async def retry(self):
        last = self.model.runs[-1]
        if last.status in ("failed", "given_up"):
            assert (await self.runner.retry(**WHERE)).number == last.number
            last.status = "waiting"
        else:
            with pytest.raises(InvalidInputError):
                await self.runner.retry(**WHERE)

    async def crash(self):
        victim = (
            self.paying[0] if self.model.running and self.random.random() < 0.7 else self.random.choice(self.replicas)
        )
        if self.model.running and victim is self.paying[0]:
            self.model.crash()
        await victim.crash()
        self.replicas[self.replicas.index(victim)] = Replica(self.url, self)

    async def follow(self):
        async def collect(number):
            return [event async for event in self.onlooker.follow(**WHERE, run=number)]

        run = self.random.choice(self.model.runs)
        self.followers.append((run, asyncio.ensure_future(collect(run.number))))

    async def settle(self):
        self.model.move_up()
        running, expected = self.model.running, [(run.number, run.status, run.attempts) for run in self.model.runs]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(30):
                while True:
                    listed = (await list_runs(self.service, limit=1000)).items
                    found = sorted((run.number, run.status, run.attempts) for run in listed)
                    paying = self.paying[1] if self.paying and not self.paying[2].done() else None
                    if (found, paying) == (expected, running and running.number):
                        break
                    await asyncio.sleep(0.01)
        assert (found, paying) == (expected, running and running.number)
        for run, following in [each for each in self.followers if each[0] not in self.model.unfinished]:
            self.followers.remove((run, following))
            await self.check_events(run, await asyncio.wait_for(following, 30))

    async def check_events(self, run, events):
        stored = (await self.service.get_session(**KEY)).events
        own = {
            event.invocation_id for event in stored if event.content and event.content.parts[0].text == str(run.number)
        }
        assert events == [event for event in stored if event.invocation_id in own]
        expected = [str(run.number)] * bool(run.attempts) + [f"paid {run.number}"] * run.is_paid
        assert [event.output for event in events if event.output] == expected


def idle():
    pass


MOVES = {"start": 4, "repeat": 1, "finish": 2, "fail": 2, "cancel": 2, "retry": 3, "crash": 3, "follow": 2}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
async def test_runs_stand_as_the_model_says(url, service, session, seed):
    world = World(url, service, seed)
    try:
        for move in ["start", *world.random.choices(list(MOVES), list(MOVES.values()), k=80)]:
            # A short queue, so that a failed run is often the last.
            await getattr(world, "finish" if move == "start" and len(world.model.unfinished) > 2 else move)()
            await world.settle()
        while world.model.running:
            await world.finish()
            await world.settle()
    finally:
        await asyncio.gather(*(replica.close() for replica in world.replicas))
    begun = [run.number for run in world.model.runs if run.attempts]
    assert (world.reserved, len(set().union(*world.keys.values()))) == (begun, len(begun))
