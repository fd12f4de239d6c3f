import pytest

from tests import servers
from tests.conftest import DATABASES


@pytest.fixture(scope="session")
def shared_sqlite_url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('kit')}/sessions.db"


@pytest.fixture(scope="session")
def shared_postgresql_url(postgresql_server):
    with servers.new_database(postgresql_server) as url:
        yield url


@pytest.fixture(scope="session")
def shared_mysql_url(mysql_server):
    with servers.new_database(mysql_server) as url:
        yield url


@pytest.fixture(params=DATABASES)
def kit_url(request):
    """A database of each kind: empty for the start-up checks, and shared by the rest to save time."""
    is_startup = request.node.callspec.params.get("conformance_check", "").startswith("startup.")
    return request.getfixturevalue(f"{request.param}_url" if is_startup else f"shared_{request.param}_url")
