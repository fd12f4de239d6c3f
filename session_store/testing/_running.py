"""The list of checks, and how one is run and cleaned up after."""

import asyncio
import dataclasses
import functools
from collections.abc import Coroutine
from typing import Any, Literal, TypeVar

from google.adk.sessions.base_session_service import GetSessionConfig

from session_store.testing._agent_scenarios import AGENT_SCENARIOS
from session_store.testing._checks import (
    USER,
    Check,
    CheckFailed,
    CheckSkipped,
    Level,
    Probe,
    SessionKey,
    event,
    key_of,
    new_app_name,
)
from session_store.testing._contract import contract
from session_store.testing._fields import fields
from session_store.testing._hosting import hosting, startup
from session_store.testing._losses import resume
from session_store.testing._payloads import values
from session_store.testing._processes import PROCESS_SECONDS, ensure_portable, run_in_new_processes
from session_store.testing._services import KitUsageError, OpenService, described, opened, settled, without_passwords
from session_store.testing._workflow_scenarios import WORKFLOW_SCENARIOS
from session_store.testing._writes import writes

Status = Literal["passed", "failed", "skipped"]
T = TypeVar("T")

# Start-up comes first, while the database may still be empty.
CONFORMANCE: list[Check] = [*startup, *contract, *resume, *fields, *values, *writes, *hosting]
SCENARIOS = {scenario.name: scenario for scenario in (*WORKFLOW_SCENARIOS, *AGENT_SCENARIOS)}
RESTART = [scenario.as_check() for scenario in SCENARIOS.values()]
CHECKS = {check.name: check for check in (*CONFORMANCE, *RESTART)}

# Longer than a process may take, so that a process that hangs is reported as that.
_CHECK_SECONDS = 3 * PROCESS_SECONDS


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    level: Level
    status: Status
    detail: str | None
    effect: str | None
    cleanup_error: str | None

    @property
    def explanation(self) -> str:
        return f"{self.detail}. What users would see: {self.effect}."


def run_on_own_loop(call: Coroutine[Any, Any, T]) -> T:
    # Unlike asyncio.run, a loop factory leaves alone the current loop, which a pytest plugin may own.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(call)


def run_check(check: Check, open_service: OpenService) -> Result:
    ensure_portable(open_service)
    probe = Probe(open_service, new_app_name())
    try:
        status, detail = run_on_own_loop(_isolated(check, probe) if check.own_process else _judge(check, probe))
    finally:
        cleanup_error = run_on_own_loop(clean_up(probe))
    detail = detail and without_passwords(detail, open_service)
    effect = check.effect if status == "failed" else None
    return Result(check.name, check.level, status, detail, effect, cleanup_error)


async def _judge(check: Check, probe: Probe) -> tuple[Status, str | None]:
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
    except KitUsageError:
        raise
    except Exception as error:
        if limit.expired():
            return "failed", f"no answer within {_CHECK_SECONDS:g} s"
        return "failed", f"the service raised {described(error)}"
    return "passed", None


async def _judge_by_name(name: str, open_service: OpenService, app: str) -> tuple[Status, str | None]:
    return await _judge(CHECKS[name], Probe(open_service, app))


async def _isolated(check: Check, probe: Probe) -> tuple[Status, str | None]:
    call = functools.partial(_judge_by_name, check.name, probe.open_service, probe.app)
    [outcome] = await asyncio.to_thread(run_in_new_processes, call)
    return ("failed", outcome.error) if outcome.error else outcome.returned


async def clean_up(probe: Probe) -> str | None:
    """Removes what was written under the probe's app names. Returns what went wrong, if anything did."""
    try:
        async with asyncio.timeout(PROCESS_SECONDS), opened(probe.open_service) as service:
            for app in probe.app, probe.other_app:
                await _remove_app(service, app, [key for key in probe.created if key["app_name"] == app])
    except Exception as error:
        problem = f"data may be left under the app name {probe.app}: {described(error)}"
        return without_passwords(problem, probe.open_service)
    return None


async def _remove_app(service: Any, app: str, created: list[SessionKey]) -> None:
    if hasattr(service, "delete_app"):
        await settled(service.delete_app(app_name=app))
        return
    # Other processes make sessions too, and a faulty service may list either way and not the other.
    keys = list(created)
    for user in USER, None:
        keys += map(key_of, (await service.list_sessions(app_name=app, user_id=user)).sessions)
    for key in {tuple(key.values()): key for key in keys}.values():
        try:
            await _blank_shared_state(service, key)
        finally:
            await service.delete_session(**key)


async def _blank_shared_state(service: Any, key: SessionKey) -> None:
    """`BaseSessionService` cannot delete app or user state. None is the nearest thing."""
    session = await service.get_session(**key, config=GetSessionConfig(num_recent_events=0))
    state = session.state if session else {}
    if shared := [name for name in state if name.startswith(("app:", "user:")) and state[name] is not None]:
        await service.append_event(session, event(delta=dict.fromkeys(shared)))
