"""The pytest entry. It imports pytest only when a test runs, and needs no plugin."""

import warnings
from typing import Any, ClassVar

from session_store.testing._checks import Check
from session_store.testing._running import CHECKS, CONFORMANCE, RESTART, run_check
from session_store.testing._services import KitUsageError, OpenService


class _Suite:
    strict: ClassVar[bool] = False
    """Whether a failed advisable check fails its test. Otherwise it is reported as xfailed."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        for argument, checks in ("conformance_check", CONFORMANCE), ("restart_check", RESTART):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, [check.name for check in checks])

    def _run(self, check: Check, open_service: OpenService) -> None:
        import pytest

        # No failure has a traceback: it would show the fixture, and with it the database's password.
        try:
            result = run_check(check, open_service)
        except KitUsageError as error:
            raise pytest.fail.Exception(f"open_service: {error}", pytrace=False) from None
        if result.cleanup_error:
            warnings.warn(result.cleanup_error, stacklevel=1)
        if result.status == "skipped":
            pytest.skip(str(result.detail))
        if result.status == "failed" and (self.strict or result.level == "required"):
            pytest.fail(f"{result.level}: {result.explanation}", pytrace=False)
        if result.status == "failed":
            pytest.xfail(f"{result.level}: {result.explanation}")


class ConformanceSuite(_Suite):
    """ADK's contract, every event field and known faults. Subclass it with an `open_service` fixture."""

    def test_conformance(self, conformance_check: str, open_service: OpenService) -> None:
        self._run(CHECKS[conformance_check], open_service)


class RestartSuite(_Suite):
    """Real ADK workflows, one process for each leg. Subclass it with an `open_service` fixture."""

    def test_restart(self, restart_check: str, open_service: OpenService) -> None:
        self._run(CHECKS[restart_check], open_service)


class SessionServiceSuite(RestartSuite, ConformanceSuite):
    """Every check.

    Subclass it under a name that starts with `Test`. Supply a fixture `open_service` whose value opens a
    new service on the same storage each time it is called, such as `functools.partial(MyService, url)`.
    """
