import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from session_store import ColumnSessionService
from tests import servers, short_run
from tests.citus import clusters
from tests.released import source
from tests.support import KEY

pytest.register_assert_rewrite("tests.legacy.support", "tests.legacy.processes")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DATABASES = os.environ.get("TEST_DATABASES", "sqlite,postgresql,mysql").split(",")


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="run most tests on PostgreSQL alone, not on each database")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--short"):
        repeats = short_run.repeats_among(items)
        config.hook.pytest_deselected(items=list(repeats))
        items[:] = [item for item in items if item not in repeats]


def pytest_collection_finish():
    # ADK and the collected tests live to the end, so the garbage collector need not walk them again and again.
    gc.freeze()


@contextlib.contextmanager
def needing_a_server():
    """A missing server skips the test, and fails it in CI."""
    try:
        yield
    except servers.NoServer as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def postgresql_server():
    with needing_a_server(), servers.server("postgresql", durable=False) as url:
        yield url


@pytest.fixture(scope="session")
def mysql_server():
    with needing_a_server(), servers.server("mysql", durable=False) as url:
        yield url


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/sessions.db"


@pytest.fixture
def postgresql_url(postgresql_server):
    with servers.new_database(postgresql_server) as url:
        yield url


@pytest.fixture
def mysql_url(mysql_server):
    with servers.new_database(mysql_server) as url:
        yield url


@pytest.fixture(scope="session")
def citus_server():
    if not (url := os.environ.get("TEST_CITUS_URL")):
        pytest.skip("needs a Citus coordinator with two or more workers in TEST_CITUS_URL")
    return url


@pytest.fixture(scope="session")
def sharded_store(citus_server):
    with clusters.new_sharded_store(citus_server) as url:
        yield url


@pytest.fixture
def citus_url(sharded_store):
    """Not an empty database, but an empty store whose tables are sharded. A new one would take seconds."""
    clusters.empty(sharded_store)
    return sharded_store


@pytest.fixture(params=DATABASES)
def url(request):
    """An empty database of each kind. The URL names no driver."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def service(url):
    async with ColumnSessionService(url) as opened:
        yield opened


@pytest.fixture
async def session(service):
    return await service.create_session(**KEY)


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """The folder to give to `source.run`. A checkout without history skips the test, and fails it in CI."""
    try:
        return source.extract(tmp_path_factory.mktemp("released"))
    except source.NoHistory as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))
