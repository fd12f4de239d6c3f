"""Conformance and restart tests for any ADK session service. See docs/testing-kit.md."""

from session_store.testing._own_workflow import Run, assert_survives_restarts
from session_store.testing._suites import ConformanceSuite, RestartSuite, SessionServiceSuite

__all__ = ["ConformanceSuite", "RestartSuite", "Run", "SessionServiceSuite", "assert_survives_restarts"]
