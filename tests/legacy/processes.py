"""Drives `old_application.py` in a process of its own, and a rehearsal of a live upgrade under load."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from session_store import ColumnSessionService
from tests.servers import sql
from tests.support import texts

HERE = Path(__file__).parent
COMMAND = [sys.executable, "-m", "session_store"]
STALE = re.compile("stale|modified in storage|earlier than the update_time", re.IGNORECASE)
FENCED = "session-store rollback"
# MySQL refuses a write that is in flight while a trigger waits for its table's metadata lock.
FENCED_IN_FLIGHT = r"\(1213, 'Deadlock found"


class Refused(Exception):
    pass


class Process:
    def __init__(self, python, url, kind="database", zone="UTC"):
        command = [python, HERE / "old_application.py", url, kind]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env={**os.environ, "TZ": zone}, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def send(self, command, **arguments):
        print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)

    def answer(self):
        answer = json.loads(self._process.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["result"]

    def __call__(self, command, key, **arguments):
        self.send(command, key=key, **arguments)
        return self.answer()

    def stop_writing(self):
        print(file=self._process.stdin, flush=True)
        return self.answer()


async def copied(url):
    try:
        return (await sql(url, "SELECT coalesce(sum(seq), 0) FROM store_sessions"))[0][0]
    except Exception:  # The table is not there yet.
        return 0


async def kill_in_mid_copy(url, *options):
    with subprocess.Popen([*COMMAND, "upgrade", *options, url], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not await copied(url):
            await asyncio.sleep(0.05)
        process.kill()
    return await copied(url)


async def rehearse(python, url, fill, pause=0.02):
    """Returns each writer's slowest append, and the commands' peak memory. One old writer races `finish`."""
    keys = [{"app_name": "shop", "user_id": "u", "session_id": f"s{number}"} for number in range(4)]

    def run(*arguments):
        with subprocess.Popen([*COMMAND, *arguments, url], stdout=sys.__stderr__) as command:
            _, status, usage = os.wait4(command.pid, 0)
        assert status == 0
        megabytes.append(usage.ru_maxrss / 1024)

    megabytes = []

    with Process(python, url) as first:  # Alone: two old processes that create their tables at once crash.
        for key in keys:
            first("create", key)
    with Process(python, url) as old, Process(python, url) as racing, Process(sys.executable, url, "ours") as new:
        events = await fill()
        racing("read", keys[0])
        old.send("keep_writing", keys=keys, name="old", pause=pause)
        racing.send("keep_writing", keys=keys[::-1], name="racing", pause=pause)
        assert await kill_in_mid_copy(url, "--live") < events
        new.send("keep_writing", keys=keys, name="new", pause=pause)
        run("upgrade", "--live")
        results = {"old": old.stop_writing()}
        run("finish")
        await asyncio.sleep(1)
        results |= {"racing": racing.stop_writing(), "new": new.stop_writing()}
    if events <= 100_000:  # `finish` has verified too, and on more rows that takes minutes.
        run("verify")

    assert any(FENCED in failure for failure in results["racing"]["failures"])
    async with ColumnSessionService(url) as service:
        stored = {key["session_id"]: texts(await service.get_session(**key)) for key in keys}
    for name, result in results.items():
        allowed = f"{STALE.pattern}|{FENCED}|{FENCED_IN_FLIGHT}" if name == "racing" else STALE.pattern
        assert [f for f in result["failures"] if not re.search(allowed, f, re.IGNORECASE)] == []
        assert len(result["acknowledged"]) > len(keys)
        for session_id, found in stored.items():
            acknowledged = [text for where, text in result["acknowledged"] if where == session_id]
            assert [text for text in found if text.startswith(name)] == acknowledged
    return {name: result["slowest"] for name, result in results.items()}, max(megabytes)
