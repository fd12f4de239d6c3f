"""One way of making a two-tool turn durable, in a process of its own, because DBOS keeps threads and global state.

Each line of input is a request. The answer is a line of JSON.
"""

import asyncio
import collections
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

from dbos import DBOS
from dbos_google_adk import DBOSPlugin
from google.adk.agents import LlmAgent
from google.adk.runners import Runner

from benchmarks import peers
from benchmarks.workload import key_of, new_session
from session_store import ColumnSessionService, DurableRunner
from session_store.testing.support.stub_model import StubModel
from tests.servers import sql
from tests.support import run_turn

KEY = {"app_name": "bench", "user_id": "u", "session_id": "s"}
TURNS = 20


class Trail:
    """Notes in a file what a process does, and kills it at the note with the number `dies_at`."""

    def __init__(self, path, dies_at=None):
        self._path, self._left = path, dies_at

    def __call__(self, what):
        with self._path.open("a") as lines:
            print(what, file=lines)
        if self._left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        self._left = self._left and self._left - 1


def agent(note, decorate):
    class Model(StubModel):
        def _answer(self, prompt):
            note("model")
            return super()._answer(prompt)

    @decorate
    async def reserve(item: str) -> str:
        note("reserve")
        return "reserved"

    @decorate
    async def pay(amount: int) -> str:
        note("pay")
        return "paid"

    model = Model(calls={"reserve": {"item": "laptop"}, "pay": {"amount": 1200}}, says="Done.")
    return LlmAgent(name="clerk", model=model, tools=[reserve, pay])


def noting_appends(service, note):
    append = service.append_event

    async def append_and_note(session, event):
        stored = await append(session, event)
        note("event")
        return stored

    service.append_event = append_and_note
    return service


@contextlib.asynccontextmanager
async def engine(name, url, note=lambda what: None):
    """Yields the session service, a function that runs a turn, and one that waits until a cut-off turn is finished."""
    async with peers.adk_database(url) if name == peers.DBOS_ON_ADK else ColumnSessionService(url) as service:
        options = {"app_name": KEY["app_name"], "session_service": noting_appends(service, note)}
        decorate = DBOS.step() if name in (peers.DBOS_ON_ADK, peers.DBOS_ON_OURS) else lambda tool: tool
        if name == peers.DURABLE:

            async def recover():
                await sql(url, "UPDATE store_runs SET lease_until = 0")  # In place of waiting for the lease.
                assert [run.status for run in await runner.recover()] == ["finished"]

            async with DurableRunner(agent=agent(note, decorate), **options) as runner:
                yield service, lambda key: run_turn(runner, key, "go"), recover
            return
        runner = Runner(agent=agent(note, decorate), plugins=[DBOSPlugin()], **options)

        @DBOS.workflow()
        async def turn(key):
            await run_turn(runner, key, "go")

        async def recover():
            [workflow] = await DBOS.list_workflows_async()
            await (await DBOS.retrieve_workflow_async(workflow.workflow_id)).get_result(polling_interval_sec=0.05)

        own_url = f"{url}.dbos" if url.startswith("sqlite") else url
        DBOS(config={"name": "bench", "system_database_url": own_url, "log_level": "ERROR"})
        DBOS.launch()
        try:
            yield service, turn, recover
        finally:
            DBOS.destroy()


async def time_turns(name, url):
    async with engine(name, url) as (service, turn, _):
        while await asyncio.to_thread(sys.stdin.readline):
            keys = [key_of(await new_session(service)) for _ in range(TURNS)]
            gc.collect()
            began = time.perf_counter(), time.process_time()
            for key in keys:
                await turn(key)
            taken = time.perf_counter() - began[0], time.process_time() - began[1]
            assert len((await service.get_session(**keys[-1])).events) == 6
            print(json.dumps([1000 * seconds / TURNS for seconds in taken]), flush=True)


async def _attempt(name, url, trail, is_first):
    async with engine(name, url, trail) as (service, turn, recover):
        if is_first:
            await service.create_session(**KEY)
        await (turn(KEY) if is_first else recover())


def _in_a_fork(*arguments):
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_attempt(*arguments)))
    process.start()
    process.join()
    return process.exitcode


def crash_and_recover(name, url, dies_at):
    """The notes of both processes, by their number. `dies_at` is None for a turn without a crash."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        second.touch()
        assert _in_a_fork(name, url, Trail(first, dies_at), True) == (0 if dies_at is None else -signal.SIGKILL)
        assert dies_at is None or _in_a_fork(name, url, Trail(second), False) == 0
        notes = first.read_text().split()
        # The step that was cut off has to run again, so it does not count.
        cut_off = notes[-1:] if dies_at is not None else []
        counts = collections.Counter(notes + second.read_text().split()) - collections.Counter(cut_off)
    table = "events" if name == peers.DBOS_ON_ADK else "store_events"
    [(counts["event"],)] = asyncio.run(sql(url, f"SELECT count(*) FROM {table}"))
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    match sys.argv[1:]:
        case [name, url]:
            asyncio.run(time_turns(name, url))
        case [name]:
            for line in sys.stdin:
                print(json.dumps(crash_and_recover(name, **json.loads(line))), flush=True)
