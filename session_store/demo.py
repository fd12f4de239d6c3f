"""Runs the example workflow across a killed process. Each of the two processes is this module, run as a script."""

import asyncio
import os
import runpy
import subprocess
import sys
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from google.adk.runners import Runner
from google.genai import types

from session_store.bundled import bundled
from session_store.database.connect import opened
from session_store.errors import InvalidInputError, StoreError
from session_store.service import ColumnSessionService
from session_store.storage.keys import SessionKey
from session_store.storage.reading import event_page
from session_store.storage.records import NumberedRow

EXPECTED_NODES = ["check_amount", "ask_manager", "decide", "pay"]
_APP, _USER = "purchase_approval", "demo"
_MORE_EVENTS_THAN_IT_HAS = 100


@dataclass
class DemoResult:
    key: SessionKey
    nodes_run: list[str]
    events: list[NumberedRow]


def run_demo(url: str, tell: Callable[[str], None]) -> DemoResult:
    key = SessionKey(_APP, _USER, f"demo-{uuid.uuid4().hex[:12]}")
    asyncio.run(_create(url, key))
    nodes_run: list[str] = []
    for leg, story in (("ask", "a purchase of 1200 arrives"), ("approve", "a new Runner gets the approval")):
        command = [sys.executable, "-m", __name__, leg, key.session_id]
        environment = {**os.environ, "SESSION_STORE_URL": url}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child:
            tell(f"Process {child.pid}: {story}")
            for line in child.stdout or ():
                tell(f"  {line.strip()}")
                word, _, rest = line.strip().partition(" ")
                if word == "ran":
                    nodes_run.append(rest)
                elif word == "paused:":
                    child.kill()
                    tell(f"Process {child.pid} killed")
                    break
            else:
                if child.wait() != 0:
                    raise StoreError(f"The demo's process failed with status {child.returncode}; its error is above.")
    return DemoResult(key, nodes_run, asyncio.run(_stored_events(url, key)))


async def _create(url: str, key: SessionKey) -> None:
    async with ColumnSessionService(url) as service:
        if service.db_engine.name == "sqlite" and service.db_engine.url.database in (None, "", ":memory:"):
            raise InvalidInputError("A database in memory does not outlive its process. Name a file.")
        await service.create_session(**key._asdict())


async def _stored_events(url: str, key: SessionKey) -> list[NumberedRow]:
    async with opened(url) as database:
        return await database.read(lambda tx: event_page(tx, key, 0, _MORE_EVENTS_THAN_IT_HAS))


async def _run_leg(leg: str, session_id: str) -> None:
    workflow = runpy.run_path(str(bundled("examples") / _APP / "agent.py"))["root_agent"]
    async with ColumnSessionService(os.environ["SESSION_STORE_URL"]) as service:
        part = types.Part(text="A laptop for 1200")
        if leg == "approve":
            session = await service.get_session(app_name=_APP, user_id=_USER, session_id=session_id)
            assert session is not None
            *_, question = (call for event in session.events for call in event.get_function_calls())
            answer = types.FunctionResponse(id=question.id, name=question.name, response={"approved": True})
            part = types.Part(function_response=answer)
        runner = Runner(app_name=_APP, node=workflow, session_service=service)
        message = types.Content(role="user", parts=[part])
        events = [event async for event in runner.run_async(user_id=_USER, session_id=session_id, new_message=message)]
        for call in (call for event in events for call in event.get_function_calls()):
            print(f"paused: {(call.args or {})['message']}", flush=True)
            sys.stdin.read()  # Until it is killed, with its connections open.


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*EXPERIMENTAL")
    asyncio.run(_run_leg(*sys.argv[1:]))
