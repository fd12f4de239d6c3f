"""An application on ADK's own service. It runs under any release, and takes one JSON command for each line."""

import asyncio
import json
import sys
import time
import warnings

import sqlalchemy
from google.adk.events import Event, EventActions
from google.genai import types
from write_legacy import open_service


class Application:
    def __init__(self, service):
        self.service = service
        self.handles = {}

    async def create(self, key, state=None):
        await self.service.create_session(**key, state=state)

    async def delete(self, key):
        await self.service.delete_session(**key)

    async def read(self, key):
        session = self.handles[key["session_id"]] = await self.service.get_session(**key)
        if session is None:
            return None
        events = [json.loads(event.model_dump_json(exclude_none=True)) for event in session.events]
        return {"state": session.state, "events": events}

    async def append(self, key, text, delta=None, reload=True):
        if reload:
            await self.read(key)
        content = types.Content(role="user", parts=[types.Part(text=text)])
        event = Event(
            author="user", invocation_id="old", content=content, actions=EventActions(state_delta=delta or {})
        )
        await self.service.append_event(self.handles[key["session_id"]], event)

    async def keep_writing(self, keys, name, pause):
        """Until a line arrives. Returns what was acknowledged, what failed, and the slowest append."""
        stop = asyncio.get_running_loop().run_in_executor(None, sys.stdin.readline)
        acknowledged, failures, slowest, number = [], [], 0, 0
        while not stop.done():
            key, number = keys[number % len(keys)], number + 1
            try:
                self.handles[key["session_id"]] = await self.service.get_session(**key)
                started = time.monotonic()
                await self.append(key, f"{name} {number}", {name: number} if number % 3 == 0 else None, reload=False)
                acknowledged.append([key["session_id"], f"{name} {number}"])
                slowest = max(slowest, time.monotonic() - started)
            except Exception as error:
                failures.append(str(error)[:300])
            await asyncio.sleep(pause)
        return {"acknowledged": acknowledged, "failures": failures, "slowest": slowest}


async def main(url, kind):
    if kind == "ours":
        from session_store import ColumnSessionService

        application = Application(ColumnSessionService(url))
    else:
        application = Application(open_service(sqlalchemy.make_url(url), kind))
    while line := sys.stdin.readline():
        command, arguments = json.loads(line)
        try:
            answer = {"result": await getattr(application, command)(**arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    asyncio.run(main(*sys.argv[1:]))
