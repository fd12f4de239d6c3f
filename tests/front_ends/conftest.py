import importlib.util

import pytest

from tests import servers
from tests.front_ends.shop import file_of
from tests.front_ends.support import Order, write_agents

# `tox -e tests` and `tests-short` install these packages. The environments for other releases of ADK do not.
collect_ignore = [
    file
    for file, package in [("test_a2a.py", "a2a"), ("test_ag_ui.py", "ag_ui_adk")]
    if not importlib.util.find_spec(package)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        made = write_agents(tmp_path_factory.mktemp("shop"))
        patch.setenv("SHOP", str(made))
        yield made


@pytest.fixture(scope="module")
def shared_url(postgresql_server):
    with servers.new_database(postgresql_server) as url:
        yield url


@pytest.fixture
def order(folder):
    yield (made := Order())
    file_of(made.word, "held").unlink(missing_ok=True)  # A later test on the same database may recover its run.
