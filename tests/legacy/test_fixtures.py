"""Every database that a real release wrote comes through equal to its truth."""

import pytest
from fastapi.openapi.models import APIKey

from session_store import ColumnSessionService, legacy
from tests.conftest import DATABASES
from tests.legacy.support import FIXTURES, assert_holds, key_of, old_rows, restore

NAMES = {path.name: path.name.split("-")[1].replace("mariadb", "mysql") for path in sorted(FIXTURES.iterdir())}


@pytest.fixture(params=[name for name, kind in NAMES.items() if kind in DATABASES])
def fixture(request):
    return request.param, request.getfixturevalue(f"{NAMES[request.param]}_url")


async def test_a_fixture_equals_its_truth_after_the_upgrade_and_after_a_round_trip(fixture):
    name, url = fixture
    truth = await restore(name, url)
    before = await old_rows(url)
    report = await legacy.upgrade(url, legacy_timezone="Asia/Jakarta" if "jakarta" in name else None)
    assert (report.ok, report.phase, report.layout) == (True, "finished", truth["layout"]), report.lines()
    assert report.counts["events_copied"] == sum(len(session["events"]) for session in truth["sessions"])
    await assert_holds(url, truth)
    assert await old_rows(url) == before

    async with ColumnSessionService(url) as service:
        odd = await service.get_session(**key_of(next(s for s in truth["sessions"] if s["id"].startswith("odd-"))))
    assert type(odd.events[-1].actions.requested_auth_configs["k-1"].auth_scheme) is APIKey

    assert (await legacy.rollback(url)).phase == "rolled_back"
    assert await old_rows(url) == before
    assert (await legacy.upgrade(url)).ok
    await assert_holds(url, truth)
