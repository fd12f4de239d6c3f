"""What encryption costs, and what attachments save."""

import asyncio
import functools
import os
import random
import sys
import time

from google.adk.events import Event
from google.genai import types

from benchmarks import peers, speed
from benchmarks.workload import append_all, interleaved, key_of, new_session
from session_store.events.encryption import new_key
from tests import servers

IMAGES, IMAGE_BYTES = 20, 10**6
SECURE = "adk-secure-sessions"


def secure_sessions(url, key):
    from adk_secure_sessions import AesGcmBackend, EncryptedSessionService

    options = {"connect_args": {"timeout": 120}} if url.startswith("sqlite") else {}
    return EncryptedSessionService(servers.with_driver(url), AesGcmBackend(key), **options)


def openers(**options):
    found = {
        peers.OURS: functools.partial(peers.ColumnSessionService, **options),
        peers.ENCRYPTED: functools.partial(peers.ColumnSessionService, encryption_keys=[new_key()], **options),
        peers.ADK: peers.adk_database,
    }
    if sys.version_info >= (3, 12):  # It installs on no earlier Python.
        found[SECURE] = functools.partial(secure_sessions, key=os.urandom(32))
    return found


def images(distinct):
    files = [random.Random(number % distinct).randbytes(IMAGE_BYTES) for number in range(IMAGES)]
    parts = [types.Part.from_bytes(data=data, mime_type="image/png") for data in files]
    return [Event(author="user", content=types.Content(role="user", parts=[part])) for part in parts]


async def longest_stall(work):
    """In milliseconds: the longest that a task which wakes every millisecond had to wait."""
    running, longest = asyncio.ensure_future(work), 0.0
    while not running.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before - 0.001)
    await running
    return 1000 * longest


async def stall(contender):
    session, batch = await new_session(contender.service), images(IMAGES)

    async def append_and_load():
        await append_all(contender.service, session, batch)
        await contender.service.get_session(**key_of(session))

    return await longest_stall(append_and_load())


async def with_images(contender, distinct):
    """A session of images, and the bytes on disk for each distinct byte in it."""
    session = await new_session(contender.service)
    before = await speed.bytes_on_disk(contender.url)
    await append_all(contender.service, session, images(distinct))
    return session, (await speed.bytes_on_disk(contender.url) - before) / (distinct * IMAGE_BYTES)


async def appends_and_loads(chosen, server_url, rounds):
    async with speed.opened(chosen, server_url) as contenders:
        appends = await interleaved(speed.one_append, contenders, 2 * rounds)
        first, again = await speed.loads(contenders, 2 * rounds)
    return {
        "One append": appends,
        "First load of 1,000 events": first,
        "Loading them again after another's append": again,
    }


async def cost_of_keys(kind, server_url, rounds):
    """Without the slow peers, so that there is time for the many rounds that a small difference needs."""
    pair = {name: openers()[name] for name in (peers.OURS, peers.ENCRYPTED)}
    for row in (await appends_and_loads(pair, server_url, 5 * rounds)).items():
        yield row


async def run(kind, server_url, rounds):
    for row in (await appends_and_loads(openers(), server_url, rounds)).items():
        yield row
    async with speed.opened(openers(min_attachment_bytes=2**16), server_url) as contenders:
        stored = {name: await with_images(contender, IMAGES) for name, contender in contenders.items()}
        sessions = {contenders[name].url: session for name, (session, _) in stored.items()}
        for work, again in (("First load of 20 images of 1 MB", False), ("Loading them again", True)):
            yield (
                work,
                await interleaved(lambda c, again=again: speed.load(c, sessions[c.url], again), contenders, rounds),
            )
        yield "Disk per distinct byte, 20 images", {name: ratio for name, (_, ratio) in stored.items()}
        repeated = {name: (await with_images(contender, 1))[1] for name, contender in contenders.items()}
        yield "Disk per distinct byte, one image 20 times", repeated
        yield "Longest stall of the event loop, storing and loading them", await interleaved(stall, contenders, rounds)
