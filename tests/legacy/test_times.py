import datetime
import pickle
import uuid
import zoneinfo

import pytest
import sqlalchemy as sa
from google.adk.events import EventActions

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import OLD_TABLES, PICKLED, assert_holds, key_of, kind_of, old_append, restore, table_names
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


async def fill_in_zones(url, writer, server, delays, created=1784000000):
    """Replaces the sessions as an early release would write them. Session n has its event after `delays[n]` seconds."""

    def local(epoch, zone):
        return f"{datetime.datetime.fromtimestamp(epoch, zoneinfo.ZoneInfo(zone)):%F %T}"

    await sql(url, "DELETE FROM events", "DELETE FROM sessions")
    for number, delay in enumerate(delays):
        start = created[number] if isinstance(created, list) else created
        when = local(start, server)
        await sql(url, f"INSERT INTO sessions VALUES ('shop', 'ann', '{number}', '{{}}', '{when}', '{when}')")
        if delay is not None:
            session = {"app_name": "shop", "user_id": "ann", "id": str(number)}
            await old_append(url, session, when=local(start + delay, writer))


async def stored_times(url):
    return await sql(url, "SELECT create_time - 1784000000, update_time - 1784000000 FROM store_sessions ORDER BY id")


async def assert_asks_for(zone, url, writer=None):
    for command in (["upgrade", url], ["upgrade", "--live", url], ["export", url, "-"]):
        result = await cli(*command)
        assert (result.exit_code, f"Give --legacy-timezone {zone} " in result.output) == (1, True), result.output
    assert await table_names(url) == set(OLD_TABLES)
    assert (await legacy.upgrade(url, legacy_timezone=writer or zone)).ok


@pytest.mark.parametrize(
    ("writer", "server", "setting"),
    [
        ("America/Los_Angeles", "America/Los_Angeles", "ALTER DATABASE {database}"),
        ("Asia/Tokyo", "Asia/Tokyo", "ALTER ROLE {role} IN DATABASE {database}"),
        ("UTC", "Asia/Tokyo", "ALTER DATABASE {database}"),
    ],
)
async def test_on_a_server_in_another_zone_the_writers_zone_is_asked_for(postgresql_url, writer, server, setting):
    url = postgresql_url
    await restore(PICKLED["postgresql"], url)
    database, role = sa.make_url(url).database, f"app_{uuid.uuid4().hex[:8]}"
    await sql(url, f"CREATE ROLE {role}", f"GRANT INSERT ON sessions TO {role}")
    await sql(url, f"{setting.format(database=database, role=role)} SET timezone = '{server}'")
    await fill_in_zones(url, writer, server, [2, 3, 5000, None])
    await assert_asks_for(writer, url)
    assert await stored_times(url) == [(0, 2), (0, 3), (0, 5000), (0, 0)]
    await sql(url, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


@pytest.fixture
def mysql_in_los_angeles(monkeypatch):
    monkeypatch.setenv("TZ", "America/Los_Angeles")
    with needing_a_server(), servers.LocalMySQL() as server, servers.new_database(server.url) as url:
        monkeypatch.undo()
        yield url


@pytest.mark.slow
async def test_mysql_in_a_zone_that_it_only_knows_by_an_abbreviation(mysql_in_los_angeles):
    url = mysql_in_los_angeles
    await sql(url, "SET GLOBAL time_zone = 'SYSTEM'")
    await restore(PICKLED["mysql"], url)
    await fill_in_zones(url, "America/Los_Angeles", "America/Los_Angeles", [2, 3, 5000, None])
    assert "-08:00 in January, -07:00 in July" in (await cli("status", url)).output
    await assert_asks_for("America/Los_Angeles", url)
    assert await stored_times(url) == [(0, 2), (0, 3), (0, 5000), (0, 0)]


async def test_sessions_that_a_later_release_created_in_utc_are_not_shifted_by_the_servers_zone(postgresql_url):
    truth = await restore("2.17.1-postgresql", postgresql_url)
    created = "SELECT extract(epoch FROM create_time)::float FROM sessions ORDER BY 1"
    await sql(postgresql_url, f"ALTER DATABASE {sa.make_url(postgresql_url).database} SET timezone = 'Asia/Tokyo'")
    assert (await legacy.upgrade(postgresql_url)).ok
    await assert_holds(postgresql_url, truth)
    ours = await sql(postgresql_url, "SELECT create_time FROM store_sessions ORDER BY 1")
    assert [each for (each,) in ours] == pytest.approx(
        [each for (each,) in await sql(postgresql_url, created)], abs=1e-3
    )


async def test_rows_that_show_no_zone_do_not_pass_for_utc(url, truth):
    await fill_in_zones(url, "Asia/Tokyo", "UTC", [200, 1200, 3000])
    await assert_asks_for("UTC", url, "Asia/Tokyo")
    assert await stored_times(url) == [(0, 200), (0, 1200), (0, 3000)]


async def test_a_zone_that_differs_from_utc_only_in_summer_is_noticed(url, truth):
    await fill_in_zones(url, "Europe/London", "UTC", [2] * 16, created=[1768000000] * 13 + [1784000000] * 3)
    await assert_asks_for("+01:00", url, "Europe/London")


async def test_finish_checks_the_zone_of_what_was_written_since_a_live_upgrade(url, truth):
    await fill_in_zones(url, "UTC", "UTC", [])
    await legacy.upgrade(url, live=True)
    await fill_in_zones(url, "Asia/Tokyo", "UTC", [2, 3])
    with pytest.raises(UpgradeError, match=r"The times fit \+09:00"):
        await legacy.finish(url)
