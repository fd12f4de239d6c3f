"""Three processes write, with every feature on, while things break under them."""

import asyncio
import collections
import contextlib
import os
import random

import pytest

from session_store.operations import list_runs
from tests import replication, servers
from tests.conftest import DATABASES, needing_a_server
from tests.faults import writer
from tests.faults.storm import Storm, small_disk
from tests.generated import run_options
from tests.generated.endings import ending
from tests.protection.support import files_in
from tests.support import KEY

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs fork")
# The long run, 10,000 in all. The short one has each kind once.
FAULTS = {
    "postgresql": {"kill_a_writer": 700, "cancel_calls": 1200, "end_connections": 1200, "crash_the_server": 100},
    "postgresql-failover": {"kill_a_writer": 200, "cancel_calls": 500, "switch_over": 50, "kill_the_primary": 50},
    "mysql": {"kill_a_writer": 700, "cancel_calls": 1200, "end_connections": 1200, "crash_the_server": 100},
    "sqlite": {"kill_a_writer": 1000, "cancel_calls": 1500},
    "sqlite-small-disk": {"kill_a_writer": 200, "fill_the_disk": 100},
}


@pytest.fixture(params=[place for place in FAULTS if place.split("-")[0] in DATABASES])
def place(request):
    return request.param


@pytest.fixture
def storm(place, tmp_path):
    """On a server of its own, which no other test needs."""
    with contextlib.ExitStack() as stack, needing_a_server():
        if place == "sqlite":
            host, url = None, f"sqlite:///{tmp_path}/sessions.db"
        elif place == "sqlite-small-disk":
            host = stack.enter_context(small_disk(tmp_path / "disk"))
            url = f"sqlite:///{host}/sessions.db"
        elif place == "postgresql-failover":
            host = stack.enter_context(replication.cluster())
            url = host.url
            asyncio.run(host.make_synchronous())
        else:
            host = stack.enter_context(servers.local_server(place))
            url = stack.enter_context(servers.new_database(host.url))
        made = Storm(url, tmp_path, host)
        stack.callback(made.end_writers)
        yield made


def numbers_by_writer(session):
    """Also checks that the state, the order and the files agree with the events."""
    counts = [event.actions.state_delta["count"] for event in session.events]
    assert counts == list(range(1, session.state.get("count", 0) + 1))
    ids = [(name, int(number)) for name, number in (event.id.split(":") for event in session.events)]
    assert files_in(session) == [file for _, number in ids for file in writer.file_of(number)]
    found = collections.defaultdict(list)
    for name, number in ids:
        found[name].append(number)
    assert all(numbers == sorted(numbers) for numbers in found.values())
    return found


def assert_stored_once(numbers, acknowledged):
    # A killed writer may have committed one event more than it noted.
    assert numbers in [list(range(acknowledged + more)) for more in (0, 1)]


async def check_appends(storm, service):
    sessions = [await service.get_session(**key) for key in writer.SHARED]
    shared, stored = [numbers_by_writer(session) for session in sessions], 0
    assert sessions[0].state["user:last"] in {session.events[-1].id for session in sessions if session.events}
    for name in storm.names:
        lanes = {"shared": sorted(number for each in shared for number in each[name])}
        assert sessions[0].state.get(f"user:{name}") == max(lanes["shared"], default=None)
        for lane in writer.OWN_LANES:
            session = await service.get_session(**KEY | {"user_id": name, "session_id": lane})
            lanes[lane] = numbers_by_writer(session)[name] if session else []
        for lane, numbers in lanes.items():
            assert_stored_once(numbers, storm.acknowledged(name, lane))
            stored += len(numbers)
    return stored


async def finish_all_runs(service, runners):
    async with asyncio.timeout(600):
        while any([(await list_runs(service, status=each)).items for each in ("waiting", "running", "abandoned")]):
            await asyncio.gather(*(runner.recover() for runner in runners.values()))
            await asyncio.sleep(0.2)


async def check_runs(storm, service, runners):
    """Each run whose request was stored has ended as one does that nothing disturbs. Returns how many there are."""
    acknowledged, ended = collections.defaultdict(list), 0
    for user_id, event_id in (each for name in storm.names for each in storm.events_of_runs(name)):
        acknowledged[user_id].append(event_id)
    for seed, case in writer.CASES.items():
        users = [each.user_id for each in (await service.list_sessions(app_name=f"generated_{seed}")).sessions]
        await service.create_session(**writer.conversation(seed, "whole"), state=run_options(case).state)
        await writer.first_turn(runners[seed], seed, "whole")
        whole = await ending(service, seed, "whole")
        for user_id in users:
            found, shown = await ending(service, seed, user_id), acknowledged.pop(user_id, [])
            stored = [event.id for event in (await service.get_session(**writer.conversation(seed, user_id))).events]
            assert [id for id in stored if id in shown] == shown, user_id
            assert found == whole or not (found["runs"] or stored), f"seed {seed}, user {user_id}"
            ended += bool(found["runs"])
    assert not acknowledged
    return ended


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    "length", ["short", *(pytest.param(each, marks=pytest.mark.slow) for each in ("tenth", "long"))]
)
async def test_no_acknowledged_event_is_lost_repeated_or_reordered(storm, place, length):
    share = {"short": 0, "tenth": 0.1, "long": 1}[length]
    faults = [kind for kind, times in FAULTS[place].items() for _ in range(round(share * times) or 1)]
    (rng := random.Random(place)).shuffle(faults)
    async with writer.open_service(storm.url) as service:
        for key in writer.SHARED:
            await service.create_session(**key)
        for _ in range(3):
            storm.start_writer()
        for fault in faults:
            await storm.until_every_writer_goes_on()
            await asyncio.sleep(rng.uniform(0, 0.05))
            await getattr(storm, fault)(rng)
            assert await service.get_session(**writer.SHARED[0], config=writer.NO_EVENTS)
        await storm.until_every_writer_goes_on(lanes=["shared", "runs", *writer.OWN_LANES])
        storm.end_writers()
        await finish_all_runs(service, runners := writer.durable_runners(service))
        appended, finished = await check_appends(storm, service), await check_runs(storm, service, runners)
    assert finished > 0
    print(f"{dict(collections.Counter(faults))}: {appended:,} appended events, {finished:,} runs of generated agents")
