"""A payment that a test can hold in mid-air, and a crash that needs no process."""

import asyncio
import dataclasses

from google.adk import Workflow
from google.adk.events import RequestInput

from session_store import DurableRunner, idempotency_key
from session_store.operations import list_interrupts
from tests.servers import sql
from tests.support import KEY, run_turn

WHERE = {"user_id": KEY["user_id"], "session_id": KEY["session_id"]}


class Gate:
    """`pass_through` notes a side effect, and waits while the gate is shut."""

    def __init__(self):
        self.keys, self.reached, self._open = [], asyncio.Event(), asyncio.Event()
        self.open()

    def open(self):
        self._open.set()

    def shut(self):
        self._open.clear()
        self.reached.clear()

    async def pass_through(self, context):
        self.keys.append(idempotency_key(context))
        self.reached.set()
        await self._open.wait()


def payment(gate, result="paid", seen=None):
    def reserve():
        if seen is not None:
            seen.append("reserve")
        return "reserved"

    def ask():
        yield RequestInput(message="Pay?", response_schema=bool)

    async def pay(ctx, node_input: bool):
        if node_input:
            await gate.pass_through(ctx)
        return result

    def note(ctx):
        if seen is not None:
            seen.append(ctx.state.get("crm"))
        return result

    return Workflow(name="payment", edges=[("START", reserve, ask, pay, note)])


def durable(service, root, **options):
    return DurableRunner(app_name=KEY["app_name"], node=root, session_service=service, **options)


async def asked(runner):
    await run_turn(runner, KEY, "go")
    *_, interrupt = (await list_interrupts(runner.session_service)).items
    return interrupt


async def held_at(gate, runner, message, **options):
    """A turn's task, once it stands at the gate."""
    gate.shut()
    turn = asyncio.ensure_future(run_turn(runner, KEY, message, **options))
    reached = asyncio.ensure_future(gate.reached.wait())
    await asyncio.wait([turn, reached], return_when=asyncio.FIRST_COMPLETED)
    assert reached.done(), turn.result()
    return turn


async def crash(url, runner, turn, gate):
    """Leaves the database as SIGKILL would once the lease has lapsed. The runner's tasks end without a write."""
    await sql(url, "UPDATE store_runs SET holder = 0, lease_until = 0 WHERE status = 'running'")
    runner._scheduler.options = dataclasses.replace(runner._scheduler.options, shutdown_seconds=0)
    await runner.close()
    await asyncio.gather(turn, return_exceptions=True)
    gate.open()


async def statuses(url):
    return [status for (status,) in await sql(url, "SELECT status FROM store_runs ORDER BY number")]


async def until_statuses(url, *expected):
    async with asyncio.timeout(60):
        while await statuses(url) != list(expected):
            await asyncio.sleep(0.02)
