"""Test classes for pytest. They import pytest only when a test runs, and need no plugin."""

import warnings
from typing import Any, ClassVar

from session_store.testing.running.run_check import CHECKS, CONFORMANCE_CHECKS, FIRST_STEPS, RESTART_CHECKS, run_check
from session_store.testing.support.check import Check
from session_store.testing.support.services import KitUsageError, OpenService

# For each suite whose service fails `FIRST_STEPS`: the one check whose test reports that failure.
_reporters: dict[type, str] = {}


class _Suite:
    strict: ClassVar[bool] = False
    """Whether a failed advisable check fails its test. Otherwise it is reported as xfailed."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        for argument, checks in ("conformance_check", CONFORMANCE_CHECKS), ("restart_check", RESTART_CHECKS):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, [check.name for check in checks])

    def _run(self, check: Check, open_service: OpenService) -> None:
        import pytest

        # No failure has a traceback: it would show the fixture, and with it the database's password.
        try:
            result = run_check(check, open_service)
            needs_a_cause = result.status == "failed" and check is not FIRST_STEPS
            first_steps = run_check(FIRST_STEPS, open_service) if needs_a_cause else result
        except KitUsageError as error:
            raise pytest.fail.Exception(f"open_service: {error}", pytrace=False) from None
        if result.cleanup_error:
            warnings.warn(result.cleanup_error, stacklevel=1)
        if result.status == "skipped":
            pytest.skip(str(result.detail))
        if first_steps.status == "failed":
            # Fail one test and skip the others. If all were skipped, a broken service would seem to pass.
            if _reporters.setdefault(type(self), check.name) != check.name and check is not FIRST_STEPS:
                pytest.skip(f"blocked by {FIRST_STEPS.name}")
            pytest.fail(f"{FIRST_STEPS.name}, required: {first_steps.explanation}", pytrace=False)
        if result.status == "failed" and (self.strict or result.level == "required"):
            pytest.fail(f"{result.level}: {result.explanation}", pytrace=False)
        if result.status == "failed":
            pytest.xfail(f"{result.level}: {result.explanation}")


class ConformanceSuite(_Suite):
    """pytest tests of ADK's contract, every event field, unusual values and concurrent writes.

    Subclass it with an `open_service` fixture, as for `SessionServiceSuite`.

    Attributes:
        strict: Set it to True in your subclass to make a failed advisable check fail its test. By default
            such a test is reported as xfailed.
    """

    def test_conformance(self, conformance_check: str, open_service: OpenService) -> None:
        """Runs one conformance check. pytest calls it once for each.

        Args:
            conformance_check: The check's name, which the suite supplies.
            open_service: Your fixture. Its value opens a new service on the same storage each time it is called.

        Raises:
            pytest.fail.Exception: A required check failed, an advisable one failed under `strict`, or
                `open_service` cannot be used.
        """
        self._run(CHECKS[conformance_check], open_service)


class RestartSuite(_Suite):
    """pytest tests that run real ADK workflows and agents, and continue each after a restart in a new process.

    Subclass it with an `open_service` fixture, as for `SessionServiceSuite`.

    Attributes:
        strict: Set it to True in your subclass to make a failed advisable check fail its test. By default
            such a test is reported as xfailed.
    """

    def test_restart(self, restart_check: str, open_service: OpenService) -> None:
        """Runs one restart scenario. pytest calls it once for each.

        Args:
            restart_check: The check's name, which the suite supplies.
            open_service: Your fixture. Its value opens a new service on the same storage each time it is called.

        Raises:
            pytest.fail.Exception: A required check failed, an advisable one failed under `strict`, or
                `open_service` cannot be used.
        """
        self._run(CHECKS[restart_check], open_service)


class SessionServiceSuite(RestartSuite, ConformanceSuite):
    """Every check of the kit as a pytest test: `ConformanceSuite` and `RestartSuite` together.

    Subclass it under a name that starts with `Test`. Supply a fixture `open_service` whose value opens a
    new service on the same storage each time it is called, such as `functools.partial(MyService, url)`.

    Attributes:
        strict: Set it to True in your subclass to make a failed advisable check fail its test. By default
            such a test is reported as xfailed.
    """
