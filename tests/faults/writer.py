"""A process that writes in several lanes at once, with encryption and attachments, and notes what is acknowledged.

One lane contends with other processes for shared sessions and `user:` keys. Three have a session each, so that their
appends share commits. The last runs generated agents, and the process recovers those of others.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import signal

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from session_store import DurableRunner
from session_store.adk import StaleSessionError
from session_store.errors import DatabaseError
from tests.generated import build, generate, run_options
from tests.generated.endings import STEADY
from tests.protection.support import NEW, a_file, sends, with_keys
from tests.support import KEY

SHARED = [KEY | {"session_id": f"s{number}"} for number in range(3)]
OWN_LANES = ["own0", "own1", "own2"]
CASES = {seed: generate(seed, without=STEADY) for seed in range(3000, 3008)}
NO_EVENTS = GetSessionConfig(num_recent_events=0)


def open_service(url):
    return with_keys(url, NEW, min_attachment_bytes=256)


def file_of(number):
    """Every fourth event has one, and files recur."""
    return [a_file(1000, seed=number % 12)] if number % 4 == 0 else []


def durable_runners(service):
    # The faults strike at random, so no run is to blame for them.
    options = {"session_service": service, "lease_seconds": 3, "max_attempts": 1000}
    return {
        seed: DurableRunner(app=build(case, name=f"generated_{seed}"), **options | run_options(case).runner_options)
        for seed, case in CASES.items()
    }


def seed_of(user_id):
    return random.Random(user_id).choice(list(CASES))


def conversation(seed, user_id):
    """Each has a user of its own, as the agents read `user:` keys."""
    return {"app_name": f"generated_{seed}", "user_id": user_id, "session_id": "s"}


async def first_turn(runner, seed, user_id, on_event=lambda event: None):
    options = run_options(CASES[seed])
    turn = {"new_message": types.UserContent(options.messages[0]), "run_config": options.run_config}
    # Some agents are meant to fail. If it was the database, or another process took the run over, recovery ends it.
    with contextlib.suppress(Exception):
        async for event in runner.run_async(user_id=user_id, session_id="s", **turn):
            if not event.partial:
                on_event(event)


class Writer:
    def __init__(self, url, name, folder):
        self.service, self.name, self.folder = open_service(url), name, folder
        self.rng, self.calls = random.Random(name), set()

    def cancel_calls(self):
        for call in self.calls:
            call.cancel()

    async def until_sure(self, call):
        """Repeats a call whose outcome is in doubt, as an application would."""
        while True:
            task = asyncio.ensure_future(call())
            self.calls.add(task)
            await asyncio.wait([task])
            self.calls.discard(task)
            if not task.cancelled():
                with contextlib.suppress(DatabaseError):
                    return task.result()
                await asyncio.sleep(0.02)

    async def load(self, key):
        return await self.until_sure(lambda: self.service.get_session(**key, config=NO_EVENTS))

    async def create(self, key, state=None):
        with contextlib.suppress(AlreadyExistsError):  # An attempt that was in doubt has made it.
            await self.until_sure(lambda: self.service.create_session(**key, state=state))

    async def append(self, session, lane, number, **state):
        state["count"] = session.state.get("count", 0) + 1
        event = sends(*file_of(number), id=f"{self.name}:{number}", state=state, output="x" * 500)
        await self.until_sure(lambda: self.service.append_event(session, event))
        self.note(lane, ".")
        session.events.clear()

    def note(self, lane, text):
        with open(self.folder / f"{self.name}.{lane}", "a") as file:
            file.write(text)

    async def contend(self):
        number = 0
        while True:
            session = await self.load(self.rng.choice(SHARED))
            shared = {f"user:{self.name}": number, "user:last": f"{self.name}:{number}"}
            with contextlib.suppress(StaleSessionError):
                await self.append(session, "shared", number, **shared)
                number += 1
            await asyncio.sleep(0.01)

    async def write_alone(self, lane, beat):
        key = KEY | {"user_id": self.name, "session_id": lane}
        await self.create(key)
        session = await self.load(key)
        for number in itertools.count():
            await self.append(session, lane, number)
            await beat.wait()
            if (lane, number) == (OWN_LANES[0], 1):
                # The next fault waits for a new writer or a restarting server, so those get the CPU first.
                os.nice(15)

    async def run_agents(self):
        runners = durable_runners(self.service)
        for runner in runners.values():
            runner.keep_recovering()
        for number in itertools.count():
            seed = seed_of(user_id := f"{self.name}-{number}")
            await self.create(conversation(seed, user_id), run_options(CASES[seed]).state)
            await first_turn(runners[seed], seed, user_id, lambda e, id=user_id: self.note("runs", f"{id} {e.id}\n"))
            await asyncio.sleep(0.1)

    async def write(self):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self.cancel_calls)
        beat = asyncio.Barrier(len(OWN_LANES))
        alone = (self.write_alone(lane, beat) for lane in OWN_LANES)
        await asyncio.gather(self.contend(), self.run_agents(), *alone)


def write(*arguments):
    logging.disable(logging.CRITICAL)
    asyncio.run(Writer(*arguments).write())
