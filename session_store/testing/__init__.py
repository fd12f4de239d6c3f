"""Conformance and restart tests for any ADK session service. See docs/testing-kit.md."""

from session_store.testing.restarts.legs import ReplyValue
from session_store.testing.running.own_workflow import Run, assert_survives_restarts
from session_store.testing.running.suites import ConformanceSuite, RestartSuite, SessionServiceSuite
from session_store.testing.support.services import KitUsageError, OpenService

__all__ = [
    "ConformanceSuite",
    "KitUsageError",
    "OpenService",
    "ReplyValue",
    "RestartSuite",
    "Run",
    "SessionServiceSuite",
    "assert_survives_restarts",
]
