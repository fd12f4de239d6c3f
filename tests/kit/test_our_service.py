import functools

import pytest

import session_store
from session_store.testing import SessionServiceSuite


class TestColumnSessionService(SessionServiceSuite):
    strict = True

    @pytest.fixture
    def open_service(self, kit_url):
        return functools.partial(session_store.ColumnSessionService, kit_url)
