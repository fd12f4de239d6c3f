import io

import pytest
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService, legacy, operations
from tests import plans
from tests.legacy import bulk
from tests.legacy.support import WITH_JSON, restore
from tests.servers import sql
from tests.support import KEY, said


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def test_no_hot_statement_scans_a_table(url):
    async with ColumnSessionService(url) as service:
        await plans.fill(url, service, sessions=20_000)
    statements, scans = await plans.scans_by_hot_statements(url)
    assert (statements > 25, scans) == (True, [])
    await sql(url, "DROP INDEX store_interrupts_by_age")
    assert (await plans.scans_by_hot_statements(url))[1]


async def test_a_batch_does_not_read_a_session_that_statistics_take_for_short(postgresql_url):
    async with ColumnSessionService(postgresql_url) as service:
        await plans.fill(postgresql_url, service, sessions=2000)
        session = await service.create_session(**KEY)
        for _ in range(20):
            await service.append_events(session, [said("hi") for _ in range(20)])
    assert (await plans.index_entries_read(postgresql_url))["store_events"] < 400


@pytest.mark.parametrize("way", ["recent", "page", "export"])
async def test_a_few_events_of_a_long_session_are_read_without_the_rest(postgresql_url, way):
    """Sessions interleave and have 40 events on average, for which reading all and sorting is the cheaper plan."""
    async with ColumnSessionService(postgresql_url) as service:
        await service.create_session(**KEY)
        events = "INSERT INTO store_events (app_name, user_id, session_id, seq, id, invocation_id, author, timestamp)"
        await sql(
            postgresql_url,
            f"""{events} SELECT (ARRAY[:app_name, 'b', 'c', 'd'])[i % 4 + 1], :user_id, i % 125, i, i, 'e', 'agent', i
                FROM generate_series(1, 20000) i""",
            "ANALYZE",
            f"{events} SELECT :app_name, :user_id, :session_id, i, i, 'e', 'agent', i FROM generate_series(1, 2000) i",
            "UPDATE store_sessions SET seq = 2000",
            **KEY,
        )
        if way == "recent":
            read = len((await service.get_session(**KEY, config=GetSessionConfig(num_recent_events=50))).events)
        elif way == "page":
            read = len((await operations.page_events(service, **KEY, limit=50)).items)
        else:
            read = (await operations.export_sessions(service, io.BytesIO()))["events"]
    assert read == (2000 if way == "export" else 50)
    assert (await plans.index_entries_read(postgresql_url))["store_events"] < 1.5 * read


async def test_a_session_is_not_sought_among_all_of_its_users(postgresql_url):
    """Most users have one session, so the statistics say that a user's id is as good as the whole key."""
    async with ColumnSessionService(postgresql_url) as service:
        await service.prepare_tables()
        await sql(
            postgresql_url,
            "INSERT INTO store_sessions SELECT 'app', i, i, i, 0, i, i, i FROM generate_series(1, 2000) i",
            "ANALYZE",
        )
        session = await service.create_session(**KEY)
        await service.append_event(session, said("one"))
        await service.append_events(session, [said("two"), said("three")])
        await service.get_session(**KEY)
        await service.delete_session(**KEY)
    assert await plans.indexes_used(postgresql_url, "store_sessions") == {"store_sessions_pkey"}
    async with ColumnSessionService(postgresql_url) as service:
        await operations.page_sessions(service, app_name="app")
        await operations.page_sessions(service, app_name="app", user_id="7")
    assert len(await plans.indexes_used(postgresql_url, "store_sessions")) == 3


@pytest.mark.parametrize("shape", [{"per_session": 1500}, {"per_session": 1, "per_user": 1500}], ids=str)
async def test_an_upgrade_reads_each_row_a_few_times_whatever_the_statistics_say(postgresql_url, shape):
    await restore(WITH_JSON["postgresql"], postgresql_url)
    await bulk.fill(postgresql_url, 1000, per_session=2)
    await sql(postgresql_url, "ANALYZE")
    await bulk.fill(postgresql_url, 1500, app="lopsided", **shape)
    await legacy.upgrade(postgresql_url, live=True)
    assert (await legacy.status(postgresql_url)).counts["events_to_copy"] == 0
    assert (await legacy.finish(postgresql_url)).ok
    async with ColumnSessionService(postgresql_url) as service:
        assert (await operations.export_sessions(service, io.BytesIO()))["events"] > 2500
    assert max((await plans.index_entries_read(postgresql_url)).values()) < 20 * 2500


async def test_an_upgrade_of_many_short_sessions_does_not_scan_its_copy_for_each(postgresql_url):
    await restore("1.19.0-postgresql", postgresql_url)
    events = await bulk.repeat(postgresql_url, 100)
    assert (await legacy.upgrade(postgresql_url)).ok
    scanned = await plans.rows_scanned(postgresql_url)
    assert max(rows for table, rows in scanned.items() if table.startswith("store_")) < 20 * events


async def test_old_events_without_a_usable_index_are_not_scanned_for_each_event(postgresql_url):
    await restore(WITH_JSON["postgresql"], postgresql_url)
    await bulk.fill(postgresql_url, 500)
    await sql(postgresql_url, "ALTER TABLE events DROP CONSTRAINT events_pkey, ADD n bigserial PRIMARY KEY")
    assert (await legacy.status(postgresql_url)).counts["events_to_copy"] > 500
    assert await plans.table_scans(postgresql_url, "events") < 100
    assert (await legacy.upgrade(postgresql_url)).ok
