"""`session-store check`."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from session_store.cli.output import json_option, say, say_json

if TYPE_CHECKING:
    from session_store.testing.running.run_check import CheckResult


@click.command("check")
@click.argument("service")
@click.argument("url", envvar="SESSION_STORE_URL")
@click.option(
    "--only",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Run one check, a group such as restart, or a wildcard. May be repeated.",
)
@click.option("--strict", is_flag=True, help="Exit 1 when an advisable check fails, too.")
@click.option(
    "--create-user",
    metavar="MODULE:NAME",
    help="A function of the service, an app's name and a user's id that creates the two, if they must exist.",
)
@click.option("--user", "users", multiple=True, metavar="ID", help="A user for the checks to use. Name three, or none.")
@json_option
def check_command(
    service: str,
    url: str,
    patterns: tuple[str, ...],
    strict: bool,
    create_user: str | None,
    users: tuple[str, ...],
    as_json: bool,
) -> None:
    """Test any session service against ADK's contract and across restarts.

    SERVICE is module:name, a class or a function that takes URL and returns the service. URL may come from
    SESSION_STORE_URL. The checks write under app names of their own, and delete their sessions.

    \b
    Example: session-store check my_store:MyService sqlite:///check.db
    """
    with _quietly():
        from session_store.testing.running.report import check_service, select_checks, service_opener, with_named_users

        open_service = with_named_users(service_opener(service, url), create_user, users)
        checks = select_checks(patterns)
        # What a service prints must not end up inside the JSON.
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            on_result = (lambda _: None) if as_json else _say_result
            report = check_service(open_service, checks, strict=strict, on_result=on_result)
    totals = report.as_json()
    if as_json:
        say_json({"service": service, **totals})
    else:
        say()
        say(
            f"{service} on ADK {totals['adk_version']}: {totals['passed']} passed, "
            f"{totals['failed_required']} required and {totals['failed_advisable']} advisable failed, "
            f"{totals['skipped']} skipped"
        )
        if totals["blocked"]:
            say(f"Blocked by the failure above: {totals['blocked']} more. Fix it, and run the checks again.")
        for note in report.left_behind:
            say(f"Left behind: {note}")
    if not report.ok:
        raise click.exceptions.Exit(1)


def _say_result(result: "CheckResult") -> None:
    if result.status == "blocked":
        return
    failure = "FAIL" if result.level == "required" else "WARN"
    label = {"passed": "ok", "skipped": "skip", "failed": failure}[result.status]
    say(f"{label:<5} {result.name}" + (f" ({result.level})" if result.status == "failed" else ""))
    if result.detail:
        say(f"      {result.detail}")
    if result.effect:
        say(f"      What users would see: {result.effect}")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Turns off logs and warnings: the checks cause errors on purpose, and a log of them may hold a password."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
