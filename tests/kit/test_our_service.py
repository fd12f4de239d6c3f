import functools

import pytest

from session_store import ColumnSessionService
from session_store.testing import SessionServiceSuite
from tests.kit.allowed_skips import may_skip
from tests.protection.support import NEW, OLD


class TestColumnSessionService(SessionServiceSuite):
    strict = True

    @pytest.fixture
    def open_service(self, kit_url):
        return functools.partial(ColumnSessionService, kit_url)

    def test_restart(self, restart_check, open_service):
        try:
            super().test_restart(restart_check, open_service)
        except pytest.skip.Exception as skip:
            assert may_skip(restart_check), skip.msg
            raise


class TestWithEncryptionAndAttachments(TestColumnSessionService):
    @pytest.fixture
    def kit_database(self):
        return "encrypted"

    @pytest.fixture
    def open_service(self, kit_url):
        return functools.partial(ColumnSessionService, kit_url, encryption_keys=[NEW, OLD], min_attachment_bytes=1)
