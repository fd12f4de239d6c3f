"""The rate limit of long jobs, on a clock that only the test and `sleep` move."""

from types import SimpleNamespace

import pytest

from session_store.database import pacing
from session_store.database.pacing import Pace


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += max(0, seconds)

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=sleep))
    return clock


@pytest.mark.parametrize("seconds_of_work", [0, 0.25])
async def test_it_waits_until_the_work_fits_the_rate(clock, seconds_of_work):
    pace, ends = Pace(10), []
    for items in (20, 5, 10):
        clock.now += seconds_of_work
        await pace.after(items)
        ends.append(clock.now)
    assert ends == [2, 2.5, 3.5]


async def test_a_long_stall_earns_only_one_second_of_extra_work(clock):
    pace = Pace(10)
    clock.now = 60
    await pace.after(50)
    assert clock.now == 64


async def test_without_a_limit_it_does_not_wait(clock):
    lifted = Pace(10)
    lifted.lift_limit()
    for pace in Pace(), lifted:
        await pace.after(1000)
    assert clock.now == 0
