"""A folder of apps for ADK's server, and a client for one session on it."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import uuid
from typing import NamedTuple

import httpx
import uvicorn

from tests import servers
from tests.support import ROOT

ADK = [sys.executable, "-m", "google.adk.cli"]


def write_agents(folder, services=None):
    for name in ("single", "unvisited", "double", "chat", "parrot"):
        (folder / name).mkdir(parents=True)
        (folder / name / "agent.py").write_text(f"from tests.runs.http_agents import {name} as root_agent\n")
    if services:
        (folder / "services.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{services}\n")
    return folder


@contextlib.contextmanager
def two_adk_servers(command, url, agents, payments):
    """Their ports and processes. Their logs are in the folder of payments."""
    ports, processes = [servers.free_port(), servers.free_port()], []
    with contextlib.ExitStack() as stack:
        for port in ports:
            arguments = [*ADK, *command, "--port", str(port), "--session_service_uri", f"store+{url}", agents]
            log = stack.enter_context((payments / f"{port}.log").open("w"))
            environment = os.environ | {"PAYMENTS": str(payments), "HOME": str(payments)}  # For ADK's settings.
            processes.append(stack.enter_context(subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        for port, process in zip(ports, processes, strict=True):
            servers.wait_for_port(port, process, 120)
        yield ports, processes


def client_of(port):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


@contextlib.asynccontextmanager
async def listening(app, **options):
    """A client of a real Uvicorn in this process, which is its `uvicorn`. httpx's own transport cannot stream."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.ensure_future(server.serve([listener]))
        try:
            async with client_of(listener.getsockname()[1]) as client:
                client.uvicorn = server
                yield client
        finally:
            server.should_exit = True
            await asyncio.wait_for(serving, 60)


class Frame(NamedTuple):
    event: str
    id: str | None
    data: object


async def frames(response):
    """The messages of a stream, parsed as strictly as a browser does."""
    assert response.raise_for_status().headers["Content-Type"].startswith("text/event-stream")
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
            continue
        if "data" in fields:
            assert not re.search(r"\b(NaN|Infinity)\b", fields["data"])
            yield Frame(fields.get("event", "message"), fields.get("id"), json.loads(fields["data"]))
        fields = {}


def answer(value, id="q"):
    return {"functionResponse": {"id": id, "name": "adk_request_input", "response": {"result": value}}}


def outcome(response):
    return response.status_code, response.json()["reason"], "Retry-After" in response.headers


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.05)


class Visit:
    """A session and its payment counter. Each call names the server that it goes to."""

    def __init__(self, payments, app="single"):
        self.id, self.app = uuid.uuid4().hex, app
        self.path = f"/apps/{app}/users/u/sessions/{self.id}"
        self._counter = payments / self.id
        self._counter.touch()

    @property
    def payments(self):
        return self._counter.read_text().split()

    async def begin(self, server):
        (await server.post(self.path, json={})).raise_for_status()
        self.events = (await self.send(server, {"text": "go"})).raise_for_status().json()
        self.invocation = self.events[0]["invocationId"]
        return self

    def send(self, server, *parts, route="/run", headers=None, **fields):
        message = {"newMessage": {"role": "user", "parts": parts}} if parts else {}
        body = {"appName": self.app, "userId": "u", "sessionId": self.id, **message, **fields}
        return asyncio.ensure_future(server.post(route, json=body, headers=headers))

    async def held(self, server, *parts, **fields):
        """The request's task, once its payment is under way."""

        async def is_paying():
            assert not request.done(), request.result().text
            return self.payments

        self._counter.with_suffix(".held").touch()
        request = self.send(server, *parts, **fields)
        await until(is_paying)
        return request

    def release(self):
        self._counter.with_suffix(".held").unlink()
