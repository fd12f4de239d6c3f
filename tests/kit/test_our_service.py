import functools

import google.adk
import pytest

from session_store import ColumnSessionService
from session_store.testing import SessionServiceSuite

# A scenario that is itself broken would be skipped everywhere, so only these may be.
SCENARIOS_THAT_ADK_FAILS = {
    "2.0.0": {
        "restart.failed_node",
        "restart.killed_in_mid_run",
        "restart.llm_node_with_text",
        "restart.llm_node_with_output_schema",
        "restart.sub_agent_results_stay_private",
        "restart.long_running_tool",
        "restart.compaction",
    },
    "2.11.0": {"restart.sub_agent_results_stay_private"},
}


class TestColumnSessionService(SessionServiceSuite):
    strict = True

    @pytest.fixture
    def open_service(self, kit_url):
        return functools.partial(ColumnSessionService, kit_url)

    def test_restart(self, restart_check, open_service):
        try:
            super().test_restart(restart_check, open_service)
        except pytest.skip.Exception as skip:
            assert restart_check in SCENARIOS_THAT_ADK_FAILS.get(google.adk.__version__, ()), skip.msg
            raise
