"""Times the `session_store` that Python finds. Each line of input names a work, and the answer is milliseconds."""

import asyncio
import functools
import json
import logging
import sys
import warnings
from pathlib import Path

import session_store
from benchmarks import speed
from benchmarks.workload import append_all, events, milliseconds, new_session
from session_store import ColumnSessionService, legacy

_long_sessions = {}


async def load(contender, again):
    if contender.url not in _long_sessions:
        _long_sessions[contender.url] = await new_session(contender.service)
        await append_all(contender.service, _long_sessions[contender.url], events(1000))
    return await speed.load(contender, _long_sessions[contender.url], again)


async def upgrade(url):
    report = await legacy.upgrade(url)
    assert report.ok, report.lines()


WORKS = {
    "One append": speed.one_append,
    "32 sessions appending at once, per event": speed.many_sessions,
    "A 10-node turn": speed.ten_node_turn,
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
