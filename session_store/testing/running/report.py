"""The work behind `session-store check`."""

import asyncio
import dataclasses
import fnmatch
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import google.adk

from session_store.errors import StoreError
from session_store.testing.processes.launcher import PROCESS_SECONDS, ensure_sendable
from session_store.testing.running.run_check import (
    CHECKS,
    FIRST_STEPS,
    CheckResult,
    CheckStatus,
    run_check,
)
from session_store.testing.support.check import Check, Level
from session_store.testing.support.probe import APP_PREFIX, new_app_name
from session_store.testing.support.services import (
    KitUsageError,
    OpenService,
    describe_error,
    opened_service,
    run_on_own_loop,
    without_passwords,
)
from session_store.testing.support.users import users_of, with_users

T = TypeVar("T")
_MOST_CLEANUP_NOTES = 3


def _factory(target: str) -> Any:
    module, _, name = target.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def service_opener(target: str, url: str) -> OpenService:
    """`target` is `module:name`, a class or a function that takes the URL."""
    module, _, name = target.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), *name.split("."))):
        # Not echoed: it may be the URL, given first by mistake.
        raise KitUsageError("name the service first, as module:Class, such as my_store:MyService")
    # As with `python -m`, a module in the current folder is found.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    open_service = functools.partial(_call, target, url)
    try:
        factory = _factory(target)
    except Exception as error:
        reason = without_passwords(describe_error(error), open_service)
        raise KitUsageError(f"cannot load {target} ({reason}). Install it, or run from its folder") from None
    try:
        inspect.signature(factory).bind(url)
    except TypeError:
        raise KitUsageError(
            f"{target} cannot be called with just a URL. Name a function that takes one and returns the service"
        ) from None
    return open_service


def _call(target: str, *arguments: Any) -> Any:
    return _factory(target)(*arguments)


def with_named_users(open_service: OpenService, create: str | None, ids: Sequence[str]) -> OpenService:
    """`create` is `module:name`."""
    try:
        if create:
            inspect.signature(_factory(create)).bind("service", "app_name", "user_id")
    except Exception as error:
        raise KitUsageError(
            f"--create-user needs module:name of a function of the service, an app's name and a user's id "
            f"({without_passwords(describe_error(error), open_service)})"
        ) from None
    return with_users(open_service, create=functools.partial(_call, create) if create else None, ids=ids)


def select_checks(patterns: Sequence[str]) -> list[Check]:
    """Checks by name, by group or by wildcard; all of them without a pattern."""
    chosen = set() if patterns else set(CHECKS)
    for pattern in patterns:
        if not (names := fnmatch.filter(CHECKS, pattern) + fnmatch.filter(CHECKS, f"{pattern}.*")):
            groups = ", ".join(dict.fromkeys(name.partition(".")[0] for name in CHECKS))
            raise KitUsageError(f"no check matches {pattern!r}. The groups are {groups}")
        chosen.update(names)
    return [check for name, check in CHECKS.items() if name in chosen]


@dataclasses.dataclass(frozen=True)
class CheckReport:
    results: list[CheckResult]
    strict: bool
    removes_shared_state: bool

    def count(self, status: CheckStatus, level: Level | None = None) -> int:
        return sum(result.status == status and level in (None, result.level) for result in self.results)

    @property
    def ok(self) -> bool:
        return not self.count("failed", None if self.strict else "required")

    @property
    def left_behind(self) -> list[str]:
        notes = [result.cleanup_error for result in self.results if result.cleanup_error]
        if len(notes) > _MOST_CLEANUP_NOTES:
            notes[1:] = [f"data of {len(notes) - 1} more checks, under app names that start with {APP_PREFIX}"]
        if not self.removes_shared_state:
            notes.append(
                f"blank app and user state under app names that start with {APP_PREFIX}, "
                "which BaseSessionService has no way to delete"
            )
        return notes

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "adk_version": google.adk.__version__,
            "passed": self.count("passed"),
            "failed_required": self.count("failed", "required"),
            "failed_advisable": self.count("failed", "advisable"),
            "skipped": self.count("skipped"),
            "blocked": self.count("blocked"),
            "left_behind": self.left_behind,
            "checks": [dataclasses.asdict(result) for result in self.results],
        }


async def _can_delete_apps(open_service: OpenService) -> bool:
    async with opened_service(open_service) as service:
        return hasattr(service, "delete_app")


async def _list_no_sessions(open_service: OpenService) -> None:
    async with asyncio.timeout(PROCESS_SECONDS), opened_service(open_service) as service:
        await service.list_sessions(app_name=new_app_name(), user_id=users_of(open_service).first)


def _run_or_give_up(call: Coroutine[Any, Any, T], open_service: OpenService) -> T:
    """Runs a call that any working service can do. If it fails, raises an error that ends the whole run."""
    try:
        return run_on_own_loop(call)
    except KitUsageError:
        raise
    except Exception as error:
        reason = without_passwords(describe_error(error), open_service)
        kind = KitUsageError if isinstance(error, ValueError | TypeError) else StoreError
        raise kind(f"the service does not work at all ({reason}). Check the URL and the server") from None


def check_service(
    open_service: OpenService, checks: Sequence[Check], *, strict: bool, on_result: Callable[[CheckResult], None]
) -> CheckReport:
    ensure_sendable(open_service)
    removes_shared_state = _run_or_give_up(_can_delete_apps(open_service), open_service)
    results: dict[str, CheckResult] = {}
    first_steps = functools.cache(lambda: run_check(FIRST_STEPS, open_service))

    def add(result: CheckResult) -> None:
        if result.name not in results:
            results[result.name] = result
            on_result(result)

    for check in checks:
        result = first_steps() if check is FIRST_STEPS else run_check(check, open_service)
        # If the first check does not pass, see whether the service works at all, and stop with one error if not.
        # Trying that beforehand would create the tables, and the first check needs an empty database.
        if result.status != "passed" and not results:
            _run_or_give_up(_list_no_sessions(open_service), open_service)
        if result.status == "failed" and first_steps().status == "failed":
            # Report the underlying failure first, even if that check was not selected.
            add(first_steps())
            result = result.blocked()
        add(result)
    return CheckReport(list(results.values()), strict, removes_shared_state)
