"""What only MySQL and MariaDB ask of the service."""

import functools
import re
import uuid

import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService
from session_store.errors import DatabaseError, InvalidInputError
from session_store.testing import ConformanceSuite
from tests import servers
from tests.servers import sql
from tests.support import KEY, said, texts


@pytest.fixture(scope="module")
def latin1_url(mysql_server):
    with servers.new_database(mysql_server, "CHARACTER SET latin1") as url:
        yield url


class TestWithAsyncmyInALatin1Database(ConformanceSuite):
    strict = True

    @pytest.fixture
    def open_service(self, latin1_url):
        return functools.partial(ColumnSessionService, latin1_url.replace("mysql://", "mysql+asyncmy://"))


@pytest.mark.parametrize("scheme", ["mariadb", "store+mariadb+asyncmy", "mysql+pymysql"])
async def test_other_spellings_of_the_url(mysql_url, scheme):
    [(version,)] = await sql(mysql_url, "SELECT version()")
    if "mariadb" in scheme and "MariaDB" not in version:
        pytest.skip("SQLAlchemy refuses a mariadb:// URL for MySQL")
    async with ColumnSessionService(sa.make_url(mysql_url).set(drivername=scheme)) as service:
        await service.append_event(await service.create_session(**KEY), said("📦", state={"user:k": 1}))
        assert texts(await service.get_session(**KEY)) == ["📦"]


async def test_an_event_past_max_allowed_packet_is_named(mysql_url):
    [(allowed,)] = await sql(mysql_url, "SELECT @@max_allowed_packet")
    async with ColumnSessionService(mysql_url, max_event_bytes=2**30) as service:
        session = await service.create_session(**KEY)
        # It fits until the driver escapes it.
        with pytest.raises(InvalidInputError, match="max_allowed_packet"):
            await service.append_event(session, Event(output="'" * (allowed // 2 + 1)))
        await service.append_event(session, said("small"))
        assert texts(await service.get_session(**KEY)) == ["small"]


async def test_a_first_login_without_tls_connects_or_names_the_options(mysql_url):
    if not await servers.is_real_mysql(mysql_url):
        pytest.skip("caching_sha2_password is MySQL's")
    url = sa.make_url(mysql_url).set(drivername="mysql+asyncmy", username=f"u{uuid.uuid4().hex[:8]}", password="pw")
    user = f"{url.username} IDENTIFIED WITH caching_sha2_password BY 'pw'"
    await sql(mysql_url, f"CREATE USER {user}", f"GRANT ALL ON {url.database}.* TO {url.username}")
    with pytest.raises(DatabaseError, match="ssl-mode=REQUIRED") as refusal:
        await ColumnSessionService(url).create_session(**KEY)
    ways = [url.update_query_string(option) for option in re.findall(r"[\w-]+=(?:REQUIRED|true)", str(refusal.value))]
    for way in [*ways, url.set(drivername="mysql")]:
        await sql(mysql_url, f"ALTER USER {user}")  # The server forgets the last login.
        async with ColumnSessionService(way) as service:
            await service.list_sessions(app_name="shop")
    await sql(mysql_url, f"DROP USER {url.username}")
    assert len(ways) == 2
