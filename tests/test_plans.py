import pytest

from session_store import ColumnSessionService
from tests import plans
from tests.servers import sql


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
