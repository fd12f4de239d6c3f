import os

import pytest

from tests.released import source


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """The folder to give to `source.run`. A checkout without history skips the test, and fails it in CI."""
    try:
        return source.extract(tmp_path_factory.mktemp("released"))
    except source.NoHistory as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))
