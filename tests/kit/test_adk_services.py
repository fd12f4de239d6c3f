"""The kit asks no more than ADK does: what it calls required, ADK's own service passes."""

import functools

import google.adk
from google.adk.sessions import DatabaseSessionService

from session_store.testing.running.run_check import CONFORMANCE_CHECKS, run_check
from tests import servers


def test_database_session_service_fails_no_required_check(sqlite_url):
    open_service = functools.partial(DatabaseSessionService, servers.with_driver(sqlite_url))
    results = [run_check(check, open_service) for check in CONFORMANCE_CHECKS if check.level == "required"]
    failures = {result.name: result.detail for result in results if result.status == "failed"}
    if google.adk.__version__ == "2.0.0":
        # Against its own documentation, that release returns every event for a limit of 0.
        assert "{'num_recent_events': 0}" in failures.pop("contract.get_session_config")
    assert failures == {}
    assert sum(result.status == "passed" for result in results) > 30
