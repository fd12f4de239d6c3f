"""Small things that many tests need."""

import asyncio
import inspect
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner
from google.adk.events import Event
from google.adk.runners import Runner
from google.genai import types

from session_store.cli import main

ROOT = Path(__file__).parent.parent
KEY = {"app_name": "shop", "user_id": "alice", "session_id": "s1"}


def said(text, author="agent", **fields):
    return Event(author=author, content=types.Content(role="model", parts=[types.Part(text=text)]), **fields)


def texts(session):
    return [event.content.parts[0].text for event in session.events]


def exactly(value):
    """Unlike `==`, this tells 1 from True and 0.0 from -0.0, and sees the order of keys."""
    return json.dumps(value)


def run_command(*arguments, **options):
    """Runs `session-store` in this process. The result has `stdout`, `stderr`, and both in `output`."""
    arguments, options = [str(argument) for argument in arguments], {"catch_exceptions": False} | options
    if "mix_stderr" not in inspect.signature(CliRunner).parameters:
        return CliRunner().invoke(main, arguments, **options)
    done = CliRunner(mix_stderr=False).invoke(main, arguments, **options)  # Before click 8.2.
    return SimpleNamespace(**vars(done), stdout=done.stdout, stderr=done.stderr, output=done.stdout + done.stderr)


async def cli(*arguments, **options):
    """On a thread, because commands start their own event loop."""
    return await asyncio.to_thread(run_command, *arguments, **options)


async def cli_json(*arguments, status=0, **options):
    result = await cli(*arguments, "--json", **options)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def alembic(url, *arguments):
    command = [sys.executable, "-m", "alembic", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env={**os.environ, "SESSION_STORE_URL": url}, capture_output=True, text=True
    )


def approval_runner(service, key=KEY):
    workflow = runpy.run_path(ROOT / "examples/purchase_approval/agent.py")["root_agent"]
    return Runner(app_name=key["app_name"], node=workflow, session_service=service)


async def run_turn(runner, key, message, **options):
    if isinstance(message, str):
        message = types.Content(role="user", parts=[types.Part(text=message)])
    run = runner.run_async(user_id=key["user_id"], session_id=key["session_id"], new_message=message, **options)
    return [event async for event in run]


def reply_to(question, **response):
    [call] = question.get_function_calls()
    reply = types.FunctionResponse(id=call.id, name=call.name, response=response)
    return types.Content(role="user", parts=[types.Part(function_response=reply)])


def asks(id, name="adk_request_input", flagged=True, **fields):
    call = types.Part(function_call=types.FunctionCall(id=id, name=name, args={}))
    return Event(author="agent", message=call, long_running_tool_ids={id} if flagged else None, **fields)
