"""A PostgreSQL primary with a streaming standby, both on loopback."""

import asyncio
import contextlib
import os
import shutil
import signal
import time

from tests.servers import LocalPostgres, sql


def copy_as_standby(primary, server):
    server.run("pg_basebackup", "-D", "data", "-d", primary.url, "-R", "-N", "-c", "fast")


class Standby(LocalPostgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def initialise(self):
        copy_as_standby(self._primary, self)


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not await condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


class Cluster:
    def __init__(self, primary, standby):
        self.primary, self.standby = primary, standby
        self.url = f"postgresql://postgres@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"

    async def make_synchronous(self):
        await sql(self.primary.url, "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
        await until(lambda: sql(self.primary.url, "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
        await self.caught_up()

    async def caught_up(self):
        [(position,)] = await sql(self.primary.url, "SELECT pg_current_wal_flush_lsn()::text")
        await until(lambda: sql(self.standby.url, f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{position}'"))

    async def _control(self, server, *arguments):
        await asyncio.to_thread(server.run, "pg_ctl", *arguments, "-w", "-D", "data")

    async def restart(self):
        await self._control(self.primary, "stop", "-m", "fast")
        await asyncio.to_thread(self.primary.start)

    async def promote(self):
        await self._control(self.standby, "promote")
        self.primary, self.standby = self.standby, self.primary

    async def switch_over(self):
        """The old primary comes back as the standby. It is first in the URL, and takes no writes."""
        await self._control(self.primary, "stop", "-m", "fast")
        await self.promote()
        data = self.standby.folder / "data"
        (data / "standby.signal").touch()
        (data / "postgresql.auto.conf").write_text(f"primary_conninfo = '{self.primary.url}'\n")
        await asyncio.to_thread(self.standby.start)

    async def kill_and_promote(self):
        """SIGKILL for every process of the primary, as when its machine dies."""
        processes = await sql(self.primary.url, "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
        postmaster = int((self.primary.folder / "data/postmaster.pid").read_text().split()[0])
        for pid in (postmaster, *(pid for (pid,) in processes)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.primary.stop = lambda: None
        await self.promote()

    async def replace_the_dead(self):
        """A new standby in the place of the primary that was killed."""
        del self.standby.stop
        shutil.rmtree(self.standby.folder / "data")
        await asyncio.to_thread(copy_as_standby, self.primary, self.standby)
        await asyncio.to_thread(self.standby.start)

    async def cut_replication(self):
        await self.caught_up()
        await sql(self.standby.url, "ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()")
        await until(lambda: sql(self.primary.url, "SELECT 1 WHERE NOT EXISTS (SELECT FROM pg_stat_replication)"))


@contextlib.contextmanager
def cluster():
    with LocalPostgres() as primary, Standby(primary) as standby:
        yield Cluster(primary, standby)
