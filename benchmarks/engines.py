"""`DurableRunner` beside DBOS's plugin for ADK: the cost of a turn, and what each repeats after a crash."""

import collections
import contextlib
import json
import statistics

from benchmarks import peers
from benchmarks.workload import interleaved
from tests.released import source

TIMED = (peers.DURABLE, peers.DBOS_ON_ADK, peers.DBOS_ON_OURS)


def worker(*arguments):
    return source.start(source.ROOT, "-m", "benchmarks.engines_worker", *arguments)


def ask(process, **request):
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


async def run(kind, server_url, rounds):
    cpu = collections.defaultdict(list)

    async def measure(process):
        wall_time, cpu_time = ask(process)
        cpu[process].append(cpu_time)
        return wall_time

    async with contextlib.AsyncExitStack() as stack:
        urls = {name: await stack.enter_async_context(peers.empty_database(server_url)) for name in TIMED}
        workers = {name: stack.enter_context(worker(name, url)) for name, url in urls.items()}
        yield "A two-tool turn", await interleaved(measure, workers, rounds)
        yield "Its CPU time", {name: statistics.median(cpu[process][1:]) for name, process in workers.items()}


async def crashes(kind, server_url, rounds):
    """Kills the turn after each stored event, and inside each call of the model or of a tool."""

    async def counts(process, dies_at):
        async with peers.empty_database(server_url) as url:
            return collections.Counter(ask(process, url=url, dies_at=dies_at))

    rows = collections.defaultdict(dict)
    for name in (*TIMED, peers.DBOS_UNDECORATED):
        with worker(name) as process:
            whole = await counts(process, None)
            endings = [await counts(process, point) for point in range(whole.total())]
        assert not any(whole - ending for ending in endings), f"{name} has left something out"
        extra = [ending - whole for ending in endings]
        rows["Crash points"][name] = len(extra)
        rows["Those after which a finished model call ran again"][name] = sum("model" in each for each in extra)
        rows["A finished tool ran again"][name] = sum("reserve" in each or "pay" in each for each in extra)
        rows["Events were stored again"][name] = sum("event" in each for each in extra)
    for work, row in rows.items():
        yield work, row
