"""Tests for any ADK session service, and for your own agent. See docs/testing-kit.md."""

from session_store.testing.crashes.points import record_effect
from session_store.testing.restarts.legs import ReplyValue
from session_store.testing.running.own_crashes import CrashReport, assert_survives_crashes
from session_store.testing.running.own_workflow import Run, assert_survives_restarts
from session_store.testing.running.suites import ConformanceSuite, RestartSuite, SessionServiceSuite
from session_store.testing.support.services import KitUsageError, OpenService
from session_store.testing.support.users import with_users

__all__ = [
    "ConformanceSuite",
    "CrashReport",
    "KitUsageError",
    "OpenService",
    "ReplyValue",
    "RestartSuite",
    "Run",
    "SessionServiceSuite",
    "assert_survives_crashes",
    "assert_survives_restarts",
    "record_effect",
    "with_users",
]
