"""The list of checks, and how one is run and cleaned up after."""

import asyncio
import dataclasses
import functools
from typing import Any, Literal

from google.adk.sessions.base_session_service import GetSessionConfig

from session_store.testing.checks.contract import contract
from session_store.testing.checks.fields import fields
from session_store.testing.checks.hosting import hosting, startup
from session_store.testing.checks.resume import resume
from session_store.testing.checks.values import values
from session_store.testing.checks.writes import writes
from session_store.testing.processes.launcher import PROCESS_SECONDS, ensure_sendable, run_in_new_processes
from session_store.testing.restarts.agents import AGENT_SCENARIOS
from session_store.testing.restarts.workflows import WORKFLOW_SCENARIOS
from session_store.testing.support.check import Check, Level
from session_store.testing.support.events import event
from session_store.testing.support.expectations import CheckFailed, CheckSkipped
from session_store.testing.support.probe import Probe, SessionIds, key_of, new_app_name
from session_store.testing.support.services import (
    KitUsageError,
    OpenService,
    awaited,
    describe_error,
    opened_service,
    run_on_own_loop,
    without_passwords,
)

CheckStatus = Literal["passed", "failed", "skipped", "blocked"]

# The `startup` group comes first, while the database may still be empty.
CONFORMANCE_CHECKS: list[Check] = [*startup, *contract, *resume, *fields, *values, *writes, *hosting]
SCENARIOS = {scenario.name: scenario for scenario in (*WORKFLOW_SCENARIOS, *AGENT_SCENARIOS)}
RESTART_CHECKS = [scenario.as_check() for scenario in SCENARIOS.values()]
CHECKS = {check.name: check for check in (*CONFORMANCE_CHECKS, *RESTART_CHECKS)}
# If this one fails, most others fail with it, and what they say of their own subject cannot be trusted.
FIRST_STEPS = CHECKS["contract.first_steps"]

# Longer than the limit of one process, so that the report names the process that hangs.
_CHECK_SECONDS = 3 * PROCESS_SECONDS


@dataclasses.dataclass(frozen=True)
class CheckResult:
    name: str
    level: Level
    status: CheckStatus
    detail: str | None
    effect: str | None
    cleanup_error: str | None

    @property
    def explanation(self) -> str:
        return f"{self.detail}. What users would see: {self.effect}."

    def blocked(self) -> "CheckResult":
        """This failure, marked as a consequence of the failure of `FIRST_STEPS`."""
        return dataclasses.replace(self, status="blocked", detail=f"blocked by {FIRST_STEPS.name}", effect=None)


def run_check(check: Check, open_service: OpenService) -> CheckResult:
    ensure_sendable(open_service)
    probe = Probe(open_service, new_app_name())
    try:
        run = _run_in_own_process if check.own_process else _run_here
        status, detail = run_on_own_loop(run(check, probe))
    finally:
        cleanup_error = run_on_own_loop(clean_up(probe))
    detail = detail and without_passwords(detail, open_service)
    effect = check.effect if status == "failed" else None
    return CheckResult(check.name, check.level, status, detail, effect, cleanup_error)


async def _run_here(check: Check, probe: Probe) -> tuple[CheckStatus, str | None]:
    limit = asyncio.timeout(_CHECK_SECONDS)
    try:
        async with limit:
            try:
                await check.body(probe)
            finally:
                await probe.close()
    except CheckSkipped as reason:
        return "skipped", str(reason)
    except CheckFailed as failure:
        return "failed", str(failure)
    except KitUsageError as error:
        raise KitUsageError(without_passwords(str(error), probe.open_service)) from None
    except Exception as error:
        if limit.expired():
            return "failed", f"no answer within {_CHECK_SECONDS:g} s"
        return "failed", f"the service raised {describe_error(error)}"
    return "passed", None


async def _run_in_own_process(check: Check, probe: Probe) -> tuple[CheckStatus, str | None]:
    call = functools.partial(_run_here, check, Probe(probe.open_service, probe.app))
    [result] = await asyncio.to_thread(run_in_new_processes, call)
    return ("failed", result.error) if result.error else result.returned


async def clean_up(probe: Probe) -> str | None:
    """Removes what was written under the probe's app names. Returns what went wrong, if anything did."""
    try:
        async with asyncio.timeout(PROCESS_SECONDS), opened_service(probe.open_service) as service:
            for app in probe.app, probe.other_app:
                await _remove_app(service, app, probe.user, [key for key in probe.created if key["app_name"] == app])
    except Exception as error:
        problem = f"data may be left under the app name {probe.app}: {describe_error(error)}"
        return without_passwords(problem, probe.open_service)
    return None


async def _remove_app(service: Any, app: str, user_id: str, created: list[SessionIds]) -> None:
    if hasattr(service, "delete_app"):
        await awaited(service.delete_app(app_name=app))
        return
    # `created` lacks the sessions that other processes made. List both by user and by app, since a faulty service
    # may get one of the two wrong.
    keys = list(created)
    for user in user_id, None:
        keys += map(key_of, (await service.list_sessions(app_name=app, user_id=user)).sessions)
    for key in {tuple(key.values()): key for key in keys}.values():
        try:
            await _blank_shared_state(service, key)
        finally:
            await service.delete_session(**key)


async def _blank_shared_state(service: Any, key: SessionIds) -> None:
    """Sets app and user state to None, since `BaseSessionService` has no way to delete it."""
    session = await service.get_session(**key, config=GetSessionConfig(num_recent_events=0))
    state = session.state if session else {}
    if shared := [name for name in state if name.startswith(("app:", "user:")) and state[name] is not None]:
        await service.append_event(session, event(delta=dict.fromkeys(shared)))
