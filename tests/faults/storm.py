"""Starts writers, and breaks things under them."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import subprocess
import time

import pytest

from session_store.errors import DatabaseError
from tests import servers
from tests.faults import writer
from tests.support import KEY


class Storm:
    """`host` is what the database runs on: a server, a cluster, a small disk, or None."""

    def __init__(self, url, folder, host):
        self.url, self.folder, self.host = url, folder, host
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tests.faults.warm"])
        self.writers, self.names = {}, []

    def start_writer(self):
        self.names.append(name := f"w{len(self.names)}")
        for lane in ("shared", "runs", *writer.OWN_LANES):
            (self.folder / f"{name}.{lane}").touch()
        self.writers[name] = self.context.Process(target=writer.write, args=(self.url, name, self.folder))
        self.writers[name].start()

    def end_writer(self, name):
        process = self.writers.pop(name)
        process.kill()
        process.join()
        process.close()

    def end_writers(self):
        for name in list(self.writers):
            self.end_writer(name)

    def acknowledged(self, name, lane):
        return (self.folder / f"{name}.{lane}").stat().st_size

    def events_of_runs(self, name):
        return [line.split() for line in (self.folder / f"{name}.runs").read_text().splitlines()]

    async def until_every_writer_goes_on(self, lanes=("own0",)):
        """Two acknowledgements, because the first may have been on its way before the fault."""
        before = {(name, lane): self.acknowledged(name, lane) for name in self.writers for lane in lanes}
        deadline = time.monotonic() + 90
        while any(self.acknowledged(*each) < count + 2 for each, count in before.items()):
            assert all(process.is_alive() for process in self.writers.values())
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    async def kill_a_writer(self, rng):
        self.end_writer(rng.choice(sorted(self.writers)))
        self.start_writer()

    async def cancel_calls(self, rng):
        for process in self.writers.values():
            os.kill(process.pid, signal.SIGUSR1)

    async def end_connections(self, rng):
        await servers.end_connections(self.url)

    async def crash_the_server(self, rng):
        self.host.stop()
        self.host.start()

    async def switch_over(self, rng):
        await self.host.switch_over()
        await self.host.make_synchronous()

    async def kill_the_primary(self, rng):
        await self.host.kill_and_promote()
        await self.host.replace_the_dead()
        await self.host.make_synchronous()

    async def fill_the_disk(self, rng):
        ballast = self.host / "ballast"
        with pytest.raises(OSError, match="No space"), open(ballast, "wb", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        # Larger than any room that the log has left.
        async with writer.open_service(self.url) as service:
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
