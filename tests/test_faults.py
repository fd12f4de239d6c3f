"""Four processes append to shared sessions and shared user keys while things break under them."""

import asyncio
import collections
import contextlib
import multiprocessing
import os
import random
import subprocess
import time

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService
from session_store.adk import StaleSessionError
from session_store.errors import DatabaseError
from tests import servers
from tests.conftest import DATABASES, needing_a_server
from tests.support import KEY

KEYS = [KEY | {"session_id": f"s{number}"} for number in range(3)]


async def write(url, name, folder):
    service, rng = ColumnSessionService(url), random.Random(name)
    with open(folder / name, "w", buffering=1) as acknowledged:
        for number in range(10**9):
            event = None
            while True:
                try:
                    if event is None:
                        session = await service.get_session(
                            **rng.choice(KEYS), config=GetSessionConfig(num_recent_events=0)
                        )
                        id = f"{name}:{number}"
                        delta = {"count": session.state.get("count", 0) + 1, f"user:{name}": number, "user:last": id}
                        event = Event(id=id, state=delta, output="x" * 500)
                    await service.append_event(session, event)
                    break
                except StaleSessionError:
                    event = None
                except DatabaseError:  # In doubt, so the same event is sent again.
                    await asyncio.sleep(0.02)
            print(number, file=acknowledged)
            await asyncio.sleep(0.002)


def writer(*arguments):
    asyncio.run(write(*arguments))


class Storm:
    def __init__(self, url, folder, server):
        self.url, self.folder, self.server = url, folder, server
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([__name__])
        self.writers, self.started = {}, 0

    def start_writer(self):
        name, self.started = f"w{self.started}", self.started + 1
        (self.folder / name).touch()
        self.writers[name] = self.context.Process(target=writer, args=(self.url, name, self.folder))
        self.writers[name].start()

    def end_writer(self, name):
        process = self.writers.pop(name)
        process.kill()
        process.join()

    def acknowledged(self, name):
        return (self.folder / name).read_text().count("\n")

    async def until_every_writer_goes_on(self):
        before, deadline = {name: self.acknowledged(name) for name in self.writers}, time.monotonic() + 90
        while any(self.acknowledged(name) < count + 2 for name, count in before.items()):
            assert all(process.is_alive() for process in self.writers.values())
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    async def kill_a_writer(self, rng):
        self.end_writer(rng.choice(sorted(self.writers)))
        self.start_writer()

    async def end_connections(self, rng):
        if self.url.startswith("postgresql"):
            others = "datname = current_database() AND pid <> pg_backend_pid()"
            await servers.sql(self.url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
            return
        others = "SELECT id FROM information_schema.processlist WHERE db = DATABASE()"
        for (id,) in await servers.sql(self.url, others):
            with contextlib.suppress(sa.exc.DBAPIError):  # It ended by itself.
                await servers.sql(self.server.url, f"KILL {id}")

    async def crash_the_server(self, rng):
        self.server.stop()
        self.server.start()

    async def fill_the_disk(self, rng):
        ballast = self.server / "ballast"
        with pytest.raises(OSError, match="No space"), open(ballast, "wb", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        # Larger than any room that the log has left.
        async with ColumnSessionService(self.url) as service:
            with pytest.raises(DatabaseError, match="disk is full"):
                await service.create_session(**KEY | {"session_id": "refused"}, state={"user:big": "x" * 2**25})
        await asyncio.sleep(0.1)
        ballast.unlink()


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    in_ci = os.environ.get("CI") == "true"
    as_root = ["sudo", "--non-interactive"] if in_ci and os.geteuid() != 0 else []  # As on GitHub's runners.
    mount = [*as_root, "mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", folder]
    if (mounted := subprocess.run(mount, capture_output=True, text=True)).returncode:
        (pytest.fail if in_ci else pytest.skip)(f"a disk to fill needs the right to mount a tmpfs: {mounted.stderr}")
    try:
        yield folder
    finally:
        subprocess.run([*as_root, "umount", "--lazy", folder], check=True)


@pytest.fixture(params=[*DATABASES, *["full-disk"] * ("sqlite" in DATABASES)])
def storm(request, tmp_path):
    """On a server of its own, which no other test needs."""
    if os.name == "nt":
        pytest.skip("needs fork")
    with contextlib.ExitStack() as stack:
        server, faults = None, ["kill_a_writer"]
        if request.param == "sqlite":
            url = f"sqlite:///{tmp_path}/sessions.db"
        elif request.param == "full-disk":
            server, faults = stack.enter_context(small_disk(tmp_path / "disk")), [*faults, "fill_the_disk"]
            url = f"sqlite:///{server}/sessions.db"
        else:
            with needing_a_server():
                server = stack.enter_context(servers.local_server(request.param))
            url = stack.enter_context(servers.new_database(server.url))
            faults += ["end_connections", "crash_the_server"]
        made = Storm(url, tmp_path, server)
        yield made, faults
        for name in list(made.writers):
            made.end_writer(name)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [6, pytest.param(210, marks=pytest.mark.slow)])
async def test_no_acknowledged_event_is_lost_repeated_or_reordered(storm, count):
    storm, kinds = storm
    rng, faults = random.Random(count), (kinds * count)[:count]
    rng.shuffle(faults)
    async with ColumnSessionService(storm.url) as service:
        for key in KEYS:
            await service.create_session(**key)
        for _ in range(4):
            storm.start_writer()
        for fault in faults:
            await storm.until_every_writer_goes_on()
            await asyncio.sleep(rng.uniform(0, 0.05))
            await getattr(storm, fault)(rng)
            assert await service.get_session(**KEYS[0], config=GetSessionConfig(num_recent_events=1))
        await storm.until_every_writer_goes_on()
        for name in list(storm.writers):
            storm.end_writer(name)
        await asyncio.sleep(0.2)  # A killed writer's last statement may still be running.
        sessions = [await service.get_session(**key) for key in KEYS]
        user_state = await service.get_user_state(app_name=KEY["app_name"], user_id=KEY["user_id"])

    stored = collections.defaultdict(list)
    for session in sessions:
        counts = [event.actions.state_delta["count"] for event in session.events]
        assert counts == list(range(1, session.state["count"] + 1))
        in_this_session = collections.defaultdict(list)
        for name, number in (event.id.split(":") for event in session.events):
            in_this_session[name].append(int(number))
            stored[name].append(int(number))
        assert all(numbers == sorted(numbers) for numbers in in_this_session.values())
    for name in (f"w{number}" for number in range(storm.started)):
        # A killed writer may have committed one event more than it noted.
        assert sorted(stored[name]) in [list(range(storm.acknowledged(name) + more)) for more in (0, 1)]
    assert user_state.pop("last") in {session.events[-1].id for session in sessions}
    assert user_state == {name: max(numbers) for name, numbers in stored.items() if numbers}
    print(f"{dict(collections.Counter(faults))}, {sum(map(len, stored.values())):,} events")
