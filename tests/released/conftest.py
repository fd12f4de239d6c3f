import contextlib
import functools

import pytest

from tests.released import forking, source

pytest.register_assert_rewrite("tests.released.support")


@pytest.fixture(scope="session")
def python_on(released_source, tmp_path_factory):
    """Gives the `forking.Python` of a release, or of `source.WORKING_TREE`."""
    folders = {source.WORKING_TREE: source.ROOT, source.LAST_RELEASE: released_source}
    with contextlib.ExitStack() as started:

        @functools.cache
        def start(release):
            folder = folders.get(release) or source.extract(tmp_path_factory.mktemp("released"), release)
            return started.enter_context(contextlib.closing(forking.Python(folder)))

        yield start
