"""Times the `session_store` that Python finds. Each line of input names a work, and the answer is milliseconds."""

import asyncio
import functools
import json
import logging
import sys
import warnings
from pathlib import Path

from google.adk.events import Event

import session_store
from benchmarks import speed
from benchmarks.workload import append_all, events, milliseconds, new_session
from session_store import ColumnSessionService, legacy
from tests.support import asks, reply_to

_long_sessions = {}


async def load(contender, again):
    if contender.url not in _long_sessions:
        _long_sessions[contender.url] = await new_session(contender.service)
        await append_all(contender.service, _long_sessions[contender.url], events(1000))
    return await speed.load(contender, _long_sessions[contender.url], again)


async def create(contender, count=100):
    async def create_all():
        for _ in range(count):
            await contender.service.create_session(app_name="bench", user_id="u", state={"cart": []})

    return await milliseconds(create_all(), count)


async def ask_and_answer(contender, count=50):
    questions = [asks(f"question-{number}") for number in range(count)]
    batch = [event for each in questions for event in (each, Event(author="user", content=reply_to(each, ok=True)))]
    return await milliseconds(append_all(contender.service, await new_session(contender.service), batch), count)


async def upgrade(url):
    report = await legacy.upgrade(url)
    assert report.ok, report.lines()


WORKS = {
    "One append": speed.one_append,
    "32 sessions appending at once, per event": speed.many_sessions,
    "A 10-node turn": speed.ten_node_turn,
    speed.DURABLE_TURN: functools.partial(speed.ten_node_turn, durable=True),
    "Creating a session": create,
    "Storing a question and its answer": ask_and_answer,
    "First load of 1,000 events": functools.partial(load, again=False),
    "Loading them again after another's append": functools.partial(load, again=True),
}


async def serve(url):
    print(Path(session_store.__file__).parents[1], flush=True)
    async with ColumnSessionService(url) as service:
        contender = speed.Contender(service, url, ColumnSessionService)
        for line in sys.stdin:
            match json.loads(line):
                case {"work": work}:
                    print(await WORKS[work](contender), flush=True)
                case {"upgrade": old_tables_url}:
                    print(await milliseconds(upgrade(old_tables_url)), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    asyncio.run(serve(sys.argv[1]))
