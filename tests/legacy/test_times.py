import datetime
import pickle
import zoneinfo

import pytest
from google.adk.events import EventActions

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from tests.legacy.support import OLD_TABLES, key_of, kind_of, old_append, restore, table_names
from tests.legacy.test_preflight import found
from tests.servers import sql
from tests.support import alembic, cli, said, texts

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")


def empty_session(truth):
    return next(session for session in truth["sessions"] if not session["events"])


async def test_rows_that_contradict_utc_stop_the_upgrade_before_any_change(sqlite_url):
    await restore("1.21.0-sqlite-jakarta", sqlite_url)
    assert "--legacy-timezone ZONE" in (await cli("status", sqlite_url)).stdout
    result = await cli("upgrade", sqlite_url)
    assert result.exit_code == 1
    assert "+07:00" in result.output
    assert "--legacy-timezone" in result.output
    assert (await cli("upgrade", "--legacy-timezone", "Mars/Olympus", sqlite_url)).exit_code == 2
    assert await table_names(sqlite_url) == set(OLD_TABLES)
    assert await sql(sqlite_url, "PRAGMA journal_mode") == [("delete",)]


async def test_the_zone_cannot_change_once_events_are_copied(url, truth):
    await legacy.upgrade(url, live=True)
    with pytest.raises(UpgradeError, match="copied as UTC"):
        await legacy.upgrade(url, legacy_timezone="Europe/Berlin")


async def test_the_repeated_hour_keeps_its_order(url, truth):
    if kind_of(url) == "mysql":
        pytest.skip("InnoDB keeps no order of writing")
    session = empty_session(truth)
    start = datetime.datetime(2027, 10, 30, 23, 50, tzinfo=datetime.UTC).timestamp()
    epochs = [start + 25 * 60 * step for step in range(7)]
    for step, epoch in enumerate(epochs):
        await old_append(url, session, str(step), f"{datetime.datetime.fromtimestamp(epoch, BERLIN):%F %T}")
    assert (await legacy.upgrade(url, legacy_timezone="Europe/Berlin", force_timezone=True)).ok
    async with ColumnSessionService(url) as service:
        loaded = await service.get_session(**key_of(session))
    assert (texts(loaded), [event.timestamp for event in loaded.events]) == (list("0123456"), epochs)


@pytest.mark.skipif("transfer_reason" not in EventActions.model_fields, reason="needs a pickle of ADK 2.9 or later")
async def test_rows_that_a_newer_release_wrote_in_utc_are_not_shifted(url, truth):
    session = empty_session(truth)
    await old_append(url, session, "local", "2027-01-01 07:00:00")
    await old_append(url, session, "utc", "2027-01-01 00:00:01", actions=pickle.dumps(EventActions()))
    assert (await legacy.upgrade(url, legacy_timezone="Asia/Jakarta", force_timezone=True)).ok
    async with ColumnSessionService(url) as service:
        loaded = await service.get_session(**key_of(session))
    assert [event.timestamp for event in loaded.events] == [1798761600, 1798761601]


async def test_a_rollback_writes_in_the_zone_that_exact_times_reveal(postgresql_url):
    truth = await restore("1.22.0-postgresql", postgresql_url)
    await sql(postgresql_url, "UPDATE events SET timestamp = timestamp - interval '5 hours'")
    await legacy.upgrade(postgresql_url)
    async with ColumnSessionService(postgresql_url) as service:
        session = await service.get_session(**key_of(truth["sessions"][0]))
        assert session.events[0].timestamp == truth["sessions"][0]["events"][0]["timestamp"]
        await service.append_event(session, said("new", id="new", timestamp=1798761600))
    await legacy.rollback(postgresql_url)
    [(written,)] = await sql(postgresql_url, "SELECT timestamp FROM events WHERE id = 'new'")
    assert written == datetime.datetime(2026, 12, 31, 19)


@pytest.mark.skipif("transfer_reason" not in EventActions.model_fields, reason="needs a pickle of ADK 2.9 or later")
async def test_a_contradicted_zone_stops_unless_overruled_and_can_be_changed_later(url, truth):
    session = empty_session(truth)
    await sql(url, "DELETE FROM events", "UPDATE sessions SET create_time = '2025-01-01 10:00:00'")
    await old_append(url, session, when="2025-01-01 15:30:02")
    for zone in (None, "UTC", "Asia/Jakarta"):
        with pytest.raises(UpgradeError, match=r"Give --legacy-timezone \+05:30"):
            await legacy.upgrade(url, legacy_timezone=zone)
    assert await table_names(url) == set(OLD_TABLES)
    assert (await cli("upgrade", "--legacy-timezone", "Asia/Jakarta", "--force-timezone", url)).exit_code == 0
    async with ColumnSessionService(url) as service:
        await service.append_event(await service.get_session(**key_of(session)), said("new", timestamp=1798761600))
    with pytest.raises(UpgradeError, match=r"rollback --adk-version 2\.9 URL`, `alembic downgrade base`"):
        await legacy.upgrade(url, legacy_timezone="+05:30")
    await legacy.rollback(url, adk_version="2.9")
    downgraded = alembic(url, "downgrade", "base")
    assert downgraded.returncode == 0, downgraded.stderr
    assert (await legacy.upgrade(url, legacy_timezone="+05:30")).ok
    async with ColumnSessionService(url) as service:
        loaded = await service.get_session(**key_of(session))
    assert [event.timestamp for event in loaded.events] == [1735725602, 1798761600]


async def test_a_zone_is_overruled_once_for_the_whole_upgrade(url, truth):
    await sql(url, "DELETE FROM events", "UPDATE sessions SET create_time = '2025-01-01 10:00:00'")
    await old_append(url, empty_session(truth), when="2025-01-01 15:30:02")
    assert found(await legacy.status(url))["time-zone"] == "blocker"
    await legacy.upgrade(url, live=True, force_timezone=True)
    assert found(await legacy.status(url))["time-zone"] == "warning"
    assert (await legacy.finish(url)).phase == "finished"
    assert (await legacy.drop_legacy(url)).phase == "dropped"
