"""Generated agents end as a whole run does, wherever a real process is killed."""

import asyncio
import collections
import dataclasses
import functools
import json

import pytest

from session_store import ColumnSessionService
from session_store.service import unprepared_store_of
from session_store.testing.crashes.points import CrashPoint, PointKind
from session_store.testing.crashes.sweep import Sweep
from tests import servers
from tests.conftest import DATABASES, needing_a_server
from tests.generated import cases, contested, features_of, generate, parts_of
from tests.generated.endings import STEADY
from tests.generated.sweeping import Tally, conversation_for

# Each database gets cases of its own.
IN_CI = {"postgresql": range(30), "sqlite": range(30, 60), "mysql": range(60, 90), "citus": range(110, 140)}
POINTS_FOR_EACH = 3
SLOW_CASES, SLOW_POINTS_FOR_EACH, SLOW_BATCHES = 600, 10, 12


def steerable(seeds):
    """Where branches race for one node or one counter, the sweep may find no whole run that the same branch wins."""

    def has_such_a_race(case):
        writers = [part for part in parts_of(case) if "race" in part.get("work", {}).get("writes", ())]
        return len(writers) > 1 or features_of(case) & {"gather", "fan_in"}

    return [seed for seed in seeds if not has_such_a_race(generate(seed))]


def sweep(url, seeds, most_points, draw=generate):
    """Cases that are encrypted come last, as a database that has got a key refuses writers without one."""
    tally, seeds = Tally(), list(seeds)
    for place, seed in enumerate(seeds):
        tally.sweep(draw(seed), url, most_points=most_points, encrypted=2 * place >= len(seeds))
    print(dict(tally.counts))
    assert not tally.faults, "\n".join(tally.faults)
    assert tally.counts["recoveries killed"] > 0
    assert tally.counts["cases in which a turn fails"] <= len(seeds) / 4
    return tally.counts


def test_a_seeded_sample(url, request):
    seeds = steerable(IN_CI[request.node.callspec.params["url"]])
    assert sweep(url, seeds, POINTS_FOR_EACH)["points"] >= 0.9 * POINTS_FOR_EACH * len(seeds)


def test_nodes_that_a_tool_starts_inside_an_agent_tool(sqlite_url):
    tally = Tally()
    tally.sweep(generate(3004, without=STEADY) | {"turns": 1}, sqlite_url, recovery_crashes=0)
    assert (tally.faults, tally.counts["points"] > 20) == ([], True)


def test_an_agent_inside_an_agent_tool_finds_its_earlier_events_in_its_invocation(sqlite_url):
    with Sweep(conversation_for(generate(1112), sqlite_url)) as one:
        one.run_whole()
        assert not one.crash_at([CrashPoint(PointKind.AT_A_STEPS_END, 10)]).problems


def with_late_answers(url):
    service = ColumnSessionService(url)
    database = unprepared_store_of(service).database
    commit = database.share_commit

    async def commit_and_wait(work):
        return await asyncio.sleep(0.01, await commit(work))

    database.share_commit = commit_and_wait
    return service


def test_a_write_that_is_committed_just_before_the_crash_and_never_acknowledged(sqlite_url):
    conversation = conversation_for(contested(233), sqlite_url)
    with Sweep(dataclasses.replace(conversation, open_service=functools.partial(with_late_answers, sqlite_url))) as one:
        one.run_whole()
        for point in [each for each in one.points if each.kind is not PointKind.AFTER_A_WRITE and each.number <= 6]:
            verdict = one.crash_at([point])
            assert (verdict.stop_reason, verdict.problems) == (None, []), verdict.where


@pytest.mark.parametrize(("seed", "write"), [(1233, 41), (1234, 51)], ids=["after a reply", "without an output"])
def test_a_merge_behind_nodes_that_leave_no_step(sqlite_url, seed, write):
    with Sweep(conversation_for(generate(seed), sqlite_url)) as one:
        one.run_whole()
        verdict = one.crash_at([CrashPoint(PointKind.AFTER_A_WRITE, write)])
        assert (verdict.stop_reason, verdict.problems) == (None, [])


def test_through_pgbouncer(postgresql_server, postgresql_url):
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as pgbouncer:
        assert sweep(f"{pgbouncer.route(postgresql_url)}?pgbouncer=true", steerable(range(96, 102)), POINTS_FOR_EACH)[
            "points"
        ]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("batch", range(SLOW_BATCHES))
def test_five_thousand_points(batch, request):
    url = request.getfixturevalue(f"{DATABASES[batch % len(DATABASES)]}_url")
    size = SLOW_CASES // SLOW_BATCHES
    counts = sweep(url, range(1000 + batch * size, 1000 + (batch + 1) * size), SLOW_POINTS_FOR_EACH)
    assert counts["points"] >= 5000 / SLOW_BATCHES and counts["summaries"] > 0


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_branches_that_contest_one_key(url, request):
    first = 100 * list(IN_CI).index(request.node.callspec.params["url"])
    assert sweep(url, range(first, first + 40), 8, contested)["points"] >= 300


def test_a_case_is_plain_data_that_depends_only_on_its_seed():
    assert [json.loads(json.dumps(generate(seed))) for seed in range(50)] == [generate(seed) for seed in range(50)]


def test_the_cases_have_every_feature():
    def counted(seeds):
        return collections.Counter(feature for seed in seeds for feature in features_of(generate(seed, (2, 99))))

    everything = counted(range(5000))
    assert len(everything) > 70 and set(cases.SINCE) <= everything.keys()
    in_the_slow_sweep = counted(range(1000, 1000 + SLOW_CASES))
    assert [feature for feature in everything if in_the_slow_sweep[feature] < 3] == []
