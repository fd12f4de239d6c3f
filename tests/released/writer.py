"""An application that keeps appending and running turns, on any release: `python -m tests.released.writer URL NAME`.

For each line of input it waits for some more writes, and prints what has been acknowledged. It stops at the end of
its input, and prints that once more. Any error but a stale handle ends it.
"""

import asyncio
import json
import random
import sys

from google.adk import Event, Workflow
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService, DurableRunner
from session_store.errors import StoreError
from tests.released.agents import send
from tests.released.content import key


def take_order(node_input: str):
    return f"{node_input} taken"


def ship(node_input: str):
    return f"{node_input} and shipped"


class Writer:
    """Appends to the session `appends`, and runs durable turns on the session `turns`."""

    def __init__(self, url, name, **options):
        self.name, self.service = name, ColumnSessionService(url, **options)
        workflow = Workflow(name="orders", edges=[("START", take_order, ship)])
        self.runner = DurableRunner(app_name="shop", node=workflow, session_service=self.service)
        self.acknowledged, self.stale_handles = {"appends": [], "turns": []}, 0
        self._session, self._is_stopping, self._random = None, False, random.Random(name)

    async def __aenter__(self):
        for session_id in self.acknowledged:
            if await self.service.get_session(**key(session_id)) is None:
                await self.service.create_session(**key(session_id))
        self.runner.keep_recovering(0.1)
        writes = {"appends": self._append, "turns": self._run_turn}
        self._tasks = [asyncio.ensure_future(self._keep(kind, write)) for kind, write in writes.items()]
        return self

    async def __aexit__(self, *_):
        self._is_stopping = True
        async with self.service, self.runner:
            await asyncio.gather(*self._tasks)

    async def write_more(self, count=3):
        """Returns when each kind of write has been acknowledged `count` more times."""
        goals = {kind: len(texts) + count for kind, texts in self.acknowledged.items()}
        while any(len(self.acknowledged[kind]) < goal for kind, goal in goals.items()):
            for failed in (await asyncio.wait(self._tasks, timeout=0.02))[0]:
                failed.result()

    def report(self):
        return {"acknowledged": self.acknowledged, "stale_handles": self.stale_handles}

    async def _keep(self, kind, write):
        while not self._is_stopping:
            text = f"{self.name} {len(self.acknowledged[kind])}"
            if await write(text):
                self.acknowledged[kind].append(text)
            # Beside another writer, a longer pause lets each of them have its turn.
            await asyncio.sleep(self._random.uniform(0, 0.05 if self.stale_handles else 0.01))

    async def _append(self, text):
        recent = GetSessionConfig(num_recent_events=1)
        self._session = self._session or await self.service.get_session(**key("appends"), config=recent)
        try:
            event = Event(author="user", message=text, state={self.name: text, f"user:{self.name}": text})
            return await self.service.append_event(self._session, event)
        except StoreError:
            raise
        except ValueError:  # A stale handle, which before ADK 2.7 has no class of its own.
            self._session, self.stale_handles = None, self.stale_handles + 1

    async def _run_turn(self, text):
        return await send(self.runner, "turns", text)


async def main(url, name):
    async with Writer(url, name) as writer:
        while await asyncio.to_thread(sys.stdin.readline):
            await writer.write_more()
            print(json.dumps(writer.report()), flush=True)
    print(json.dumps(writer.report()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
