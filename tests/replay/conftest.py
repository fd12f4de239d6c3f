import pytest

from tests.replay.support import work


@pytest.fixture(autouse=True)
def no_work_yet():
    work.clear()
