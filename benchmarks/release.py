"""The working tree beside one of our releases. Each has a process and a database, and they take turns."""

import contextlib
import functools
import json
import tempfile

from benchmarks import peers, report, speed, upgrading
from benchmarks.release_worker import WORKS
from benchmarks.workload import interleaved
from tests.released import source

UPGRADED_EVENTS = 5000


async def measure(worker, **request):
    print(json.dumps(request), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@contextlib.asynccontextmanager
async def started(folder, server_url):
    async with peers.empty_database(server_url) as url:
        with source.start(folder, "-m", "benchmarks.release_worker", url) as process:
            imported_from = process.stdout.readline().strip()
            assert imported_from == str(folder), f"The worker runs {imported_from}, not {folder}"
            yield process


async def run(kind, server_url, rounds, release=source.LAST_RELEASE):
    async def upgrade(worker):
        async with peers.empty_database(server_url) as url:
            await upgrading.pickled_tables(kind, url, UPGRADED_EVENTS)
            return await measure(worker, upgrade=url)

    # 0.1.0 has no DurableRunner.
    works = [work for work in WORKS if (release, work) != ("0.1.0", speed.DURABLE_TURN)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = source.extract(temporary, release)
        async with started(source.ROOT, server_url) as tree, started(folder, server_url) as released:
            workers = {report.WORKING_TREE: tree, report.RELEASE: released}
            for work in works:
                yield work, await interleaved(functools.partial(measure, work=work), workers, rounds)
            yield f"Upgrading {UPGRADED_EVENTS:,} pickled events", await interleaved(upgrade, workers, rounds)
