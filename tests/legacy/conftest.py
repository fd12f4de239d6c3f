import pytest

from tests.legacy.support import PICKLED, WITH_JSON, kind_of, restore


@pytest.fixture
async def truth(url):
    """Fills `url` with pickled tables."""
    return await restore(PICKLED[kind_of(url)], url)


@pytest.fixture(params=[PICKLED, WITH_JSON], ids=["pickled", "json"])
async def either_truth(url, request):
    return await restore(request.param[kind_of(url)], url)
