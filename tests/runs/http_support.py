"""A folder of apps for ADK's server, and a client for one session on it."""

import asyncio
import uuid

from tests.support import ROOT


def write_agents(folder, services=None):
    for name in ("single", "unvisited", "double", "chat"):
        (folder / name).mkdir(parents=True)
        (folder / name / "agent.py").write_text(f"from tests.runs.http_agents import {name} as root_agent\n")
    if services:
        (folder / "services.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{services}\n")
    return folder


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

    def send(self, server, *parts, route="/run", **fields):
        message = {"newMessage": {"role": "user", "parts": parts}} if parts else {}
        body = {"appName": self.app, "userId": "u", "sessionId": self.id, **message, **fields}
        return asyncio.ensure_future(server.post(route, json=body))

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
