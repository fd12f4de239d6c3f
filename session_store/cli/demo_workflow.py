"""Runs the example workflow across two killed processes. Each process is this module, run as a script."""

import asyncio
import contextlib
import os
import runpy
import subprocess
import sys
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents.context import Context
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.genai import types

from session_store.bundled import bundled
from session_store.database.connect import opened
from session_store.errors import InvalidInputError, StoreError
from session_store.events.codec import Codec
from session_store.events.encryption import Keyring
from session_store.operations import Interrupt, list_interrupts
from session_store.runs.idempotency import idempotency_key
from session_store.runs.runner import DurableRunner
from session_store.service import ColumnSessionService
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.reading import event_page
from session_store.storage.sessions.records import NumberedRow

EXPECTED_NODES = ["check_amount", "ask_manager", "decide", "pay"]
_APP, _USER = "purchase_approval", "demo"
_MORE_EVENTS_THAN_IT_HAS = 100
_LEASE_SECONDS = 2
_STORIES = {
    "ask": "a purchase of 1200 arrives",
    "approve": "a new runner gets the approval",
    "finish": "takes over the run once its lease has lapsed",
}


@dataclass
class DemoResult:
    key: SessionKey
    # Lists "pay" once for each payment that was carried out.
    nodes_run: list[str] = field(default_factory=list)
    # The idempotency key of each request to the payment provider.
    charges: list[str] = field(default_factory=list)
    events: list[NumberedRow] = field(default_factory=list)
    decisions: list[Interrupt] = field(default_factory=list)


def run_demo(url: str, tell: Callable[[str], None]) -> DemoResult:
    result = DemoResult(SessionKey(_APP, _USER, f"demo-{uuid.uuid4().hex[:12]}"))
    asyncio.run(_create(url, result.key))
    with contextlib.ExitStack() as stack:
        children = {}
        # All start now, because importing ADK takes most of the time. Each waits for a line before it does anything.
        for leg in _STORIES:
            command = [sys.executable, "-m", __name__, leg, result.key.session_id]
            environment = {**os.environ, "SESSION_STORE_URL": url}
            children[leg] = stack.enter_context(
                subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(children[leg].kill)
        for leg, child in children.items():
            tell(f"Process {child.pid}: {_STORIES[leg]}")
            _follow(child, result, tell)
    result.events = asyncio.run(_stored_events(url, result.key))
    result.decisions = asyncio.run(_decisions(url, result.key))
    return result


def _follow(child: "subprocess.Popen[str]", result: DemoResult, tell: Callable[[str], None]) -> None:
    """Acts as the payment provider, and kills the process at an interrupt or in the middle of the first payment."""
    assert child.stdin and child.stdout
    with contextlib.suppress(BrokenPipeError):  # Its status is reported below.
        os.write(child.stdin.fileno(), b"start\n")
    for line in child.stdout:
        tell(f"  {line.strip()}")
        word, last = line.partition(" ")[0], line.strip().rpartition(" ")[2]
        if word == "ran":
            result.nodes_run.append(last)
        elif word == "charging":
            is_new = last not in result.charges
            tell("  provider: paid" if is_new else "  provider: this key is paid already")
            result.nodes_run += ["pay"] * is_new
            result.charges.append(last)
        if word == "paused:" or (word == "charging" and len(result.charges) == 1):
            child.kill()
            tell(f"Process {child.pid} killed" + (" in mid-run" if word == "charging" else ""))
            return
    if child.wait() != 0:
        raise StoreError(f"The demo's process failed with status {child.returncode}; its error is above.")


async def _create(url: str, key: SessionKey) -> None:
    async with ColumnSessionService(url) as service:
        if service.db_engine.name == "sqlite" and service.db_engine.url.database in (None, "", ":memory:"):
            raise InvalidInputError("A database in memory does not outlive its process. Name a file.")
        await service.create_session(**key._asdict())


async def _stored_events(url: str, key: SessionKey) -> list[NumberedRow]:
    async with opened(url) as database:
        return await database.read(
            lambda tx: event_page(tx, Codec(keyring=Keyring.parse(None)), key, 0, _MORE_EVENTS_THAN_IT_HAS)
        )


async def _decisions(url: str, key: SessionKey) -> list[Interrupt]:
    async with ColumnSessionService(url) as service:
        return (await list_interrupts(service, **key._asdict(), answered=True)).items


async def _run_leg(leg: str, session_id: str) -> None:
    def pay(ctx: Context) -> dict[str, Any]:
        print(f"charging {ctx.state['amount']:.2f} with the idempotency key {idempotency_key(ctx)}", flush=True)
        if leg == "approve":
            sys.stdin.read()  # Wait to be killed, with the payment made and not recorded.
        return {"paid": ctx.state["amount"]}

    async def run(runner: Runner, **arguments: Any) -> list[Event]:
        return [event async for event in runner.run_async(user_id=_USER, session_id=session_id, **arguments)]

    example = runpy.run_path(str(bundled("examples") / _APP / "agent.py"))
    async with ColumnSessionService(os.environ["SESSION_STORE_URL"]) as service:
        runner = DurableRunner(
            app_name=_APP,
            node=example["purchase_workflow"](pay),
            session_service=service,
            lease_seconds=_LEASE_SECONDS,
            on_interrupt=example["on_interrupt"],
        )
        if leg == "ask":
            await run(runner, new_message=types.UserContent("A laptop for 1200"))
        ids: dict[str, Any] = {"app_name": _APP, "user_id": _USER, "session_id": session_id}
        for question in (await list_interrupts(service, **ids, answered=leg == "finish")).items:
            if leg == "ask":
                print(f"paused: {question.message}", flush=True)
                sys.stdin.read()  # Wait to be killed, with its connections open.
            elif leg == "approve":
                await run(runner, new_message=question.reply({"approved": True}), answered_by="manager")
            else:
                # Not `recover()`, which would also take up the app's other runs in this database.
                await run(runner, invocation_id=question.invocation_id)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*EXPERIMENTAL")
    if sys.stdin.readline():
        asyncio.run(_run_leg(*sys.argv[1:]))
