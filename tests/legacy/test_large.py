"""Upgrades that take long enough to kill, and to measure."""

import asyncio
import subprocess
import sys

import pytest

from session_store import legacy
from tests.legacy import bulk
from tests.legacy.processes import COMMAND, FENCED, copied, kill_in_mid_copy
from tests.legacy.support import PICKLED, assert_holds, old_append, restore
from tests.servers import sql


async def test_a_killed_upgrade_resumes(url, truth):
    await bulk.fill(url, 5000)
    assert 0 < await kill_in_mid_copy(url) < 5000
    left = await legacy.status(url)
    assert (left.phase, left.counts["events"] - left.counts["events_to_copy"]) == ("copying", await copied(url))
    report = await legacy.upgrade(url)
    assert (report.ok, report.counts["events_copied"]) == (True, left.counts["events_to_copy"])
    assert await copied(url) == report.counts["events"]
    await assert_holds(url, truth)


async def test_each_write_during_an_upgrade_is_kept_or_refused(url, truth):
    await bulk.fill(url, 2000)
    acknowledged = []

    async def write_until_fenced():
        with pytest.raises(Exception, match=FENCED):
            while True:
                when = f"2027-01-01 00:{len(acknowledged) // 60:02}:{len(acknowledged) % 60:02}"
                acknowledged.append(await old_append(url, truth["sessions"][0], when=when))

    writer = asyncio.create_task(asyncio.to_thread(asyncio.run, write_until_fenced()))
    assert (await legacy.upgrade(url)).ok
    await writer
    kept = await sql(url, "SELECT id FROM store_events WHERE invocation_id = 'late' ORDER BY seq")
    assert len(acknowledged) > 1
    assert [id.decode() if isinstance(id, bytes) else id for (id,) in kept] == acknowledged


async def test_a_session_longer_than_a_batch_keeps_its_order(url, truth, monkeypatch):
    monkeypatch.setattr("session_store.legacy.adk_tables.statements._EVENTS_AT_ONCE", 3)
    assert (await legacy.upgrade(url)).ok
    await assert_holds(url, truth)


# A small process in between, because a child's peak counts the memory of the process that it was forked from.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.slow
async def test_memory_does_not_grow_with_the_tables(tmp_path):
    """`python -m benchmarks --part stalls` goes on to 1,000,000 events."""
    peaks = []
    for events in (10_000, 100_000):
        url = f"sqlite:///{tmp_path}/{events}.db"
        await restore(PICKLED["sqlite"], url)
        await bulk.fill(url, events)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, *COMMAND, "upgrade", url])))
    assert peaks[1] < 1.15 * peaks[0]
