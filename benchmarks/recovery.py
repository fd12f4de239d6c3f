"""How the time of a recovery grows with the number of finished steps. Each row is milliseconds of CPU time."""

import asyncio
import contextlib
import functools
import time

from google.adk import Event, Workflow
from google.adk.workflow import FunctionNode

from benchmarks import peers
from benchmarks.report import LONG_RUN, SHORT_RUN
from benchmarks.workload import interleaved, key_of, milliseconds, new_session
from session_store import ColumnSessionService, DurableRunner
from tests.support import run_turn

STEPS = {SHORT_RUN: 500, LONG_RUN: 5000}


def loop(steps, count, last):
    def step(ctx):
        done = ctx.state.get("done", 0) + 1
        return Event(output=count(), state={"done": done}, route="again" if done < steps else "enough")

    node = FunctionNode(func=step)
    return Workflow(name="loop", edges=[("START", node), (node, {"again": node, "enough": last})])


def started_by_code(steps, count, last):
    async def arrange(ctx):
        node = FunctionNode(func=count)
        for _ in range(steps):
            await ctx.run_node(node)
        await ctx.run_node(last)

    return Workflow(name="code", edges=[("START", FunctionNode(func=arrange, rerun_on_resume=True))])


class LongRun:
    """A run that never gets past its last node. Each runner hands it back there, so it can be recovered again."""

    def __init__(self, service, shape, steps):
        self._service, self._steps, self._steps_run, self._at_the_end = service, steps, 0, asyncio.Event()

        def count():
            self._steps_run += 1
            return {"note": "done"}

        async def last():
            self._at_the_end.set()
            await asyncio.Event().wait()

        self._root = shape(steps, count, FunctionNode(func=last))

    async def until_the_last_node(self, begin):
        self._at_the_end.clear()
        options = {"app_name": "bench", "session_service": self._service, "shutdown_seconds": 0}
        async with DurableRunner(node=self._root, **options) as runner:
            tasks = [asyncio.ensure_future(each) for each in (begin(runner), self._at_the_end.wait())]
            either = asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            taken = await milliseconds(either, clock=time.process_time)
            assert self._at_the_end.is_set(), tasks[0].result()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert self._steps_run == self._steps, "A finished step has run again"
        return taken

    async def recover(self):
        return await self.until_the_last_node(DurableRunner.recover)


async def run(kind, server_url, rounds):
    for name, shape in {"a loop of nodes": loop, "nodes that code starts": started_by_code}.items():
        async with contextlib.AsyncExitStack() as stack:
            runs, first = {}, {}
            for size, steps in STEPS.items():
                url = await stack.enter_async_context(peers.empty_database(server_url))
                service = await stack.enter_async_context(ColumnSessionService(url))
                runs[size] = LongRun(service, shape, steps)
                turn = functools.partial(run_turn, key=key_of(await new_session(service)), message="go")
                first[size] = await runs[size].until_the_last_node(turn)
            yield f"The first attempt at {name}", first
            yield "Its recovery, " + name, await interleaved(LongRun.recover, runs, rounds)
