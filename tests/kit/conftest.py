import contextlib
import functools

import pytest

from tests import servers
from tests.citus import clusters
from tests.conftest import DATABASES


@contextlib.contextmanager
def databases_by_name(server_url, new_database=servers.new_database):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(new_database(server_url)))


@pytest.fixture(scope="session")
def shared_sqlite(tmp_path_factory):
    return functools.cache(lambda name: f"sqlite:///{tmp_path_factory.mktemp(name)}/sessions.db")


@pytest.fixture(scope="session")
def shared_sqlite_url(shared_sqlite):
    return shared_sqlite("default")


@pytest.fixture(scope="session")
def shared_postgresql(postgresql_server):
    with databases_by_name(postgresql_server) as url_of:
        yield url_of


@pytest.fixture(scope="session")
def shared_mysql(mysql_server):
    with databases_by_name(mysql_server) as url_of:
        yield url_of


@pytest.fixture(scope="session")
def shared_citus(citus_server):
    with databases_by_name(citus_server, clusters.new_sharded_store) as url_of:
        yield url_of


@pytest.fixture
def kit_database():
    return "default"


@pytest.fixture(params=DATABASES)
def kit_url(request, kit_database):
    """A database of each kind: empty for the start-up checks, and shared by the rest to save time."""
    is_startup = request.node.callspec.params.get("conformance_check", "").startswith("startup.")
    if is_startup:
        return request.getfixturevalue(f"{request.param}_url")
    return request.getfixturevalue(f"shared_{request.param}")(kit_database)
