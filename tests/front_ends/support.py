"""Servers of the shop in processes of their own, and an order's files."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import uuid
from types import SimpleNamespace

import httpx

from tests import servers
from tests.front_ends.shop import LEASE_SECONDS, file_of
from tests.runs.http_support import until
from tests.support import ROOT

AGENT = """
from google.adk.apps import App, ResumabilityConfig
from tests.front_ends.shop import clerk
root_agent = clerk()
app = App(name="shop", root_agent=root_agent, resumability_config=ResumabilityConfig(is_resumable=True))
"""
CARD = {"name": "shop", "description": "Pays.", "url": "http://127.0.0.1/a2a/shop", "version": "1", "skills": []}
CARD |= {"capabilities": {"streaming": True}, "defaultInputModes": ["text/plain"], "defaultOutputModes": ["text/plain"]}
# The docs leave the lease at its default, for which a test cannot wait.
SERVE = f"""
import sys, uvicorn, session_store
session_store.DurableRunner.__init__.__kwdefaults__["lease_seconds"] = {LEASE_SECONDS}
program = {{}}
exec(sys.argv[1], program)
uvicorn.run(program["api"], port=int(sys.argv[2]), ws="none")
"""
ADK_SERVER = f"""
import inspect, os, session_store
from google.adk.cli.fast_api import get_fast_api_app
session_store.register(durable={{"lease_seconds": {LEASE_SECONDS}}})
url = os.environ["DATABASE_URL"]
if "trigger_auth_verifier" in inspect.signature(get_fast_api_app).parameters:
    options["trigger_auth_verifier"] = lambda request: None
agents = os.environ["SHOP"] + "/agents"
api = get_fast_api_app(agents_dir=agents, session_service_uri="store+" + url, web=False, **options)
"""


def write_agents(folder):
    (folder / "agents/shop").mkdir(parents=True)
    (folder / "agents/shop/agent.py").write_text(AGENT)
    (folder / "agents/shop/agent.json").write_text(json.dumps(CARD))
    return folder


def adk_server(**options):
    return f"options = {options!r}\n{ADK_SERVER}"


def printed(word):
    """The one example of the manual's page that has this word."""
    page = (ROOT / "docs/front-ends.md").read_text("utf-8")
    [code] = [each for each in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if word in each]
    return code


@contextlib.contextmanager
def serving(folder, url, *programs):
    """Each program defines `api`."""
    environment = os.environ | {"DATABASE_URL": url, "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "agents")])}
    environment |= {"ADK_TRIGGER_RETRY_BASE_DELAY": "0.01", "ADK_TRIGGER_MAX_CONCURRENT": "2"}
    with contextlib.ExitStack() as stack:
        started = []
        for program in programs:
            port = servers.free_port()
            log = stack.enter_context((folder / f"{port}.log").open("w"))
            command = [sys.executable, "-c", SERVE, program, str(port)]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(process.kill)
            started.append(SimpleNamespace(port=port, process=process, url=f"http://127.0.0.1:{port}"))
        for each in started:
            servers.wait_for_port(each.port, each.process, 120)
        yield started


async def post(url, **request):
    async with httpx.AsyncClient(timeout=60, trust_env=False) as client:
        return await client.post(url, **request)


class Order:
    def __init__(self):
        self.word = uuid.uuid4().hex
        self.answer = f"Paid for {self.word}."
        file_of(self.word, "paid").touch()

    @property
    def payments(self):
        return file_of(self.word, "paid").read_text().split()

    def fails_with(self, *errors):
        """After its payment."""
        file_of(self.word, "errors").write_text("\n".join(errors))

    def kills_its_server(self):
        file_of(self.word, "kill").touch()

    async def held(self, request):
        """The request's task, once its payment is under way."""

        async def is_paying():
            return self.payments

        file_of(self.word, "held").touch()
        task = asyncio.ensure_future(request)
        await until(is_paying)
        return task

    def release(self):
        file_of(self.word, "held").unlink()
