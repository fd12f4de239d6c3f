"""What open deadlines cost a sweep."""

import contextlib

from google.adk import Workflow
from google.adk.events import RequestInput

from benchmarks import peers
from benchmarks.report import BASE, MEASURED
from benchmarks.workload import interleaved, key_of, milliseconds, new_session
from session_store import ColumnSessionService, Deadline, DurableRunner
from tests import servers
from tests.support import run_turn

_DIGITS = " UNION ALL ".join(f"SELECT {digit} AS digit" for digit in range(10))
_SWEEPS = 50


def ask():
    yield RequestInput(message="Pay?", response_schema=bool)


async def with_deadlines(service, url, places):
    """One real deadline, and copies of its row for 10 to the power of `places` other sessions."""
    runner = DurableRunner(
        app_name="bench",
        node=Workflow(name="pay", edges=[("START", ask)]),
        session_service=service,
        on_interrupt=lambda question: Deadline(seconds=86_400, answer=False),
    )
    await run_turn(runner, key_of(await new_session(service)), "go")
    number = " + ".join(f"d{place}.digit * {10**place}" for place in range(places))
    digits = ", ".join(f"({_DIGITS}) d{place}" for place in range(places))
    copies = f"""INSERT INTO store_journal SELECT app_name, user_id, 's' || ({number}), part, run, position, data,
        due_time + {number} FROM store_journal, {digits} WHERE due_time IS NOT NULL"""
    await servers.sql(url, copies, "ANALYZE")
    assert await servers.sql(url, "SELECT count(due_time) FROM store_journal") == [(10**places + 1,)]
    return runner


async def sweeps(runner):
    for _ in range(_SWEEPS):
        await runner.recover()


async def run(kind, server_url, rounds):
    async with contextlib.AsyncExitStack() as stack:
        runners = {}
        for name, places in {MEASURED: 5, BASE: 2}.items():
            url = await stack.enter_async_context(peers.empty_database(server_url))
            service = await stack.enter_async_context(ColumnSessionService(url))
            runners[name] = await stack.enter_async_context(await with_deadlines(service, url, places))
        row = await interleaved(lambda runner: milliseconds(sweeps(runner), per=_SWEEPS), runners, rounds)
        yield "A sweep beside 100,000 open deadlines, against 100", row
