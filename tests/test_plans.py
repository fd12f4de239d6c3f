import pytest

from session_store import ColumnSessionService
from tests import plans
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
    read = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'store_events'"
    # A connection reports its counts as it closes.
    assert (await sql(postgresql_url, "SELECT pg_sleep(0.5)", read))[0][0] < 400
