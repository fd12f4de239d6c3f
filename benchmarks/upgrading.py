"""The upgrade beside `adk migrate session`, and what a live upgrade costs the application."""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from google.adk.sessions import DatabaseSessionService

from benchmarks import peers, speed
from benchmarks.workload import interleaved, milliseconds
from session_store import ColumnSessionService, legacy
from tests import releases
from tests.legacy import bulk
from tests.legacy.processes import COMMAND, rehearse
from tests.legacy.support import restore
from tests.servers import sql, with_driver

NEWEST_PICKLED = {"sqlite": "1.21.0-sqlite-jakarta", "postgresql": "1.19.0-postgresql"}


async def pickled_tables(kind, url, events):
    await restore(NEWEST_PICKLED[kind], url)
    await sql(url, "DELETE FROM events", "DELETE FROM sessions")
    await bulk.fill(url, events)
    await sql(url, "ANALYZE")


async def repeated_fixture(kind, url, events):
    """What a real release wrote: sessions of about five events, with state, tool calls and credentials."""
    truth = await restore(NEWEST_PICKLED[kind], url)
    await bulk.repeat(url, round(events / sum(len(session["events"]) for session in truth["sessions"])))
    await sql(url, "ANALYZE")


async def command(*arguments):
    await asyncio.to_thread(subprocess.run, arguments, check=True, capture_output=True)


async def run(kind, server_url, rounds):
    async def ours(source, options):
        await command(*COMMAND, "upgrade", *options, source)

    async def adks(source, target):
        migrate = ["migrate", "session", "--source_db_url", source, "--dest_db_url", target]
        await command(sys.executable, "-m", "google.adk.cli", *migrate)

    zone = ["--legacy-timezone", "Asia/Jakarta"] if kind == "sqlite" else []
    for work, fill, events, options in (
        ("Upgrading 50,000 pickled events", pickled_tables, 50_000, []),
        ("Upgrading a fixture repeated to 56,000 events", repeated_fixture, 56_000, zone),
    ):
        async with peers.empty_database(server_url) as source, peers.empty_database(server_url) as target:
            await fill(kind, source, events)
            # ADK's migration goes first, because it leaves its source as it was.
            theirs = await milliseconds(adks(source, target))
            times = {peers.OURS: await milliseconds(ours(source, options)), peers.ADK: theirs}
            counted = [
                await sql(url, f"SELECT count(*) FROM {table}")
                for url, table in ((source, "events"), (source, "store_events"), (target, "events"))
            ]
            assert counted[0] == counted[1] == counted[2], counted
        yield work, times

    async with peers.empty_database(server_url) as url, DatabaseSessionService(with_driver(url)) as old:
        await old.prepare_tables()
        await bulk.fill(url, 5000)
        await legacy.upgrade(url, live=True)
        async with ColumnSessionService(url) as new:
            contenders = {peers.OURS: speed.Contender(new), peers.ADK: speed.Contender(old)}
            yield "One append through the bridge", await interleaved(speed.one_append, contenders, rounds)


async def stalls(kind, server_url, rounds):
    """With ADK 1.16, whose tables have no index by session: the hardest case."""
    with tempfile.TemporaryDirectory() as folder:
        python = releases.install("1.16.0", Path(folder))
        for events in (100_000, 1_000_000):
            async with peers.empty_database(server_url) as url:

                async def fill(url=url, events=events):
                    await bulk.fill(url, events)
                    return events

                slowest, megabytes = await rehearse(python, url, fill, pause=0.2)
            by_side = {"1.x writer": max(slowest["old"], slowest["racing"]), "2.x writer": slowest["new"]}
            row = {side: 1000 * seconds for side, seconds in by_side.items()} | {"peak memory, MB": megabytes}
            yield f"Slowest append during a live upgrade of {events:,} events", row


async def downtime(kind, server_url, rounds):
    """How much of a plain upgrade the old application spends behind the fence."""
    async with peers.empty_database(server_url) as url:
        await pickled_tables(kind, url, 1_000_000)
        began = {"start": time.perf_counter()}
        report = await legacy.upgrade(url, progress=lambda step, *_: began.setdefault(step, time.perf_counter()))
        assert report.phase == "finished"
    whole, fenced = (1000 * (began["Counting"] - began[step]) for step in ("start", "Fencing"))
    yield "Upgrading 1,000,000 events", {"whole run": whole, "behind the fence": fenced, "%": 100 * fenced / whole}
