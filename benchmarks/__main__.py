"""Runs the benchmarks, each contender in a database of its own, and prints Markdown tables."""

import argparse
import asyncio
import contextlib
import functools
import logging
import sys
import warnings
from pathlib import Path

from benchmarks import (
    bloat,
    clients,
    deadlines,
    engines,
    growth,
    long_sessions,
    protection,
    recovery,
    release,
    replaying,
    report,
    sharding,
    speed,
    upgrading,
)
from tests import servers
from tests.released import source

PARTS = {
    "speed": speed.run,
    "durable": speed.durable,
    "recovery": recovery.run,
    "clients": clients.run,
    "deadlines": deadlines.run,
    "long": long_sessions.run,
    "dbos": engines.run,
    "dbos-crashes": engines.crashes,
    "protection": protection.run,
    "keys": protection.cost_of_keys,
    "upgrade": upgrading.run,
    "growth": growth.run,
    "bloat": bloat.run,
    "citus": sharding.run,
    "stalls": upgrading.stalls,
    "downtime": upgrading.downtime,
    "replay": replaying.run,
    "release": release.run,
}


async def measure(part, kind, server_url, rounds):
    rows = {}
    async for work, row in PARTS[part](kind, server_url, rounds):
        print(f"{kind}: {work}", file=sys.stderr)
        rows[work] = row
    return rows


@contextlib.contextmanager
def server_for(kind):
    if kind == "sqlite":
        yield None
        return
    with servers.server("mysql" if kind == "mysql" else "postgresql") as url:
        yield url.replace("postgresql:", "postgresql+psycopg:") if kind == "psycopg" else url


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: speed, upgrade and growth")
    parser.add_argument(
        "--database",
        action="append",
        choices=["postgresql", "sqlite", "mysql", "psycopg"],
        help="default: the first two",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--release", choices=source.COMMITS, default=source.LAST_RELEASE, help="for --part release")
    options = parser.parse_args()
    PARTS["release"] = functools.partial(release.run, release=options.release)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    beside_peers = {}
    for kind in options.database or ["postgresql", "sqlite"]:
        with server_for(kind) as server_url:
            for part in options.part or ["speed", "upgrade", "growth"]:
                rows = asyncio.run(measure(part, kind, server_url, options.rounds))
                print(report.table(kind, rows), end="\n\n")
                if part in ("speed", "upgrade"):
                    beside_peers.setdefault(kind, {}).update(rows)
    if options.chart:
        options.chart.write_text(report.chart(beside_peers), "utf-8")


main()
