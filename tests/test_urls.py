"""The URLs that libpq, the managed providers and 1.x applications use."""

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from tests import servers
from tests.support import KEY, said, texts


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
@pytest.mark.parametrize("form", ["{dead},{live}/{name}", "/{name}?host={dead}&host={live}"])
async def test_a_list_of_hosts_leads_to_the_one_that_answers(postgresql_url, driver, form):
    url = sa.make_url(postgresql_url)
    hosts = form.format(dead=f"127.0.0.1:{servers.free_port()}", live=f"{url.host}:{url.port}", name=url.database)
    async with ColumnSessionService(f"postgresql+{driver}://{url.username}:{url.password or ''}@{hosts}") as service:
        await service.append_event(await service.create_session(**KEY), said("hi"))
        assert texts(await service.get_session(**KEY)) == ["hi"]
