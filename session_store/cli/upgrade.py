"""The commands that move a database from ADK's tables, and back."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

import click

from session_store.cli.options import database_url
from session_store.cli.output import json_option, say, say_json
from session_store.cli.progress import shown_progress

# Each command imports `legacy` when it runs: that loads ADK, which `--help` should not wait for.
if TYPE_CHECKING:
    from session_store.legacy import Report

_Command = Callable[..., Coroutine[Any, Any, "Report"]]

timezone_option = click.option(
    "--legacy-timezone",
    metavar="ZONE",
    help="The time zone of the processes that wrote the old rows. Default: UTC, if the server and the rows show that.",
)
force_timezone_option = click.option(
    "--force-timezone", is_flag=True, help="Use --legacy-timezone even if the stored times suggest another."
)
version_option = click.option(
    "--adk-version",
    metavar="X",
    help="The oldest ADK release that will read the old tables. Default: the one that the newest rows show.",
)
set_aside_option = click.option(
    "--set-aside", is_flag=True, help="Go on without the rows that cannot be read. They stay in the old tables."
)
accept_option = click.option(
    "--accept",
    multiple=True,
    metavar="CODE",
    help="Take the loss that a blocker with this code names. May be repeated.",
)
rate_option = click.option(
    "--max-events-per-second", type=float, metavar="N", help="Limit the load. Ignored once 1.x can no longer write."
)
jobs_option = click.option(
    "--jobs",
    type=int,
    metavar="N",
    help="Copy and verify in N processes. Default: one per core, up to 4, if the tables are large.",
)
recopy_option = click.option(
    "--recopy", is_flag=True, help="Replace copies that differ from the old tables. They lose 2.x-only fields."
)


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Otherwise the garbage collector takes much of the time, as ADK's import and each batch create many objects."""
    before = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _run(command: _Command, url: str, as_json: bool, **options: Any) -> "Report":
    gc.freeze()  # ADK's modules stay loaded, so the garbage collector need not look at them again.
    with shown_progress() as progress:
        report = asyncio.run(command(url, progress=progress, **options))
    if as_json:
        say_json(report.to_dict())
    else:
        for line in report.lines():
            say(line)
    return report


def _run_or_fail(command: _Command, url: str, **options: Any) -> None:
    if not _run(command, url, **options).ok:
        sys.exit(1)


@click.command("status")
@database_url
@timezone_option
@json_option
def status_command(url: str, **options: Any) -> None:
    """Show the layout, the phase, and what an upgrade would do. Changes nothing.

    Example: session-store status postgresql://dba@localhost/agents
    """
    from session_store import legacy

    _run(legacy.status, url, **options)


@click.command("upgrade")
@database_url
@click.option("--live", is_flag=True, help="Let 1.x and 2.x processes share the sessions until `finish`.")
@timezone_option
@force_timezone_option
@version_option
@set_aside_option
@recopy_option
@accept_option
@rate_option
@jobs_option
@click.option("--sql", is_flag=True, help="Print the statements for review, and change nothing.")
@json_option
@_seldom_collecting()
def upgrade_command(url: str, sql: bool, **options: Any) -> None:
    """Copy ADK's tables to the store's, verify the copy, and stop 1.x from writing.

    It is safe to repeat, to kill, and to run twice at once.

    Example: session-store upgrade --legacy-timezone Europe/Berlin postgresql://dba@localhost/agents
    """
    from session_store import legacy

    if sql:
        from session_store.legacy.commands.review import statements_for

        click.echo(statements_for(url, live=options["live"]), nl=False)
    else:
        _run_or_fail(legacy.upgrade, url, **options)


@click.command("finish")
@database_url
@set_aside_option
@recopy_option
@accept_option
@rate_option
@jobs_option
@json_option
@_seldom_collecting()
def finish_command(url: str, **options: Any) -> None:
    """End a live upgrade: copy what is left, verify, and stop 1.x from writing.

    Example: session-store finish postgresql://dba@localhost/agents
    """
    from session_store import legacy

    _run_or_fail(legacy.finish, url, **options)


@click.command("verify")
@database_url
@json_option
@_seldom_collecting()
def verify_command(url: str, **options: Any) -> None:
    """Compare ADK's tables with the store's, event by event and state by state.

    Example: session-store verify postgresql://dba@localhost/agents
    """
    from session_store import legacy

    _run_or_fail(legacy.verify, url, **options)


@click.command("rollback")
@database_url
@version_option
@timezone_option
@accept_option
@json_option
def rollback_command(url: str, **options: Any) -> None:
    """Write newer events and state back to ADK's tables, and let 1.x write again.

    Example: session-store rollback --adk-version 1.16 postgresql://dba@localhost/agents
    """
    from session_store import legacy

    _run_or_fail(legacy.rollback, url, **options)


@click.command("drop-legacy")
@database_url
@click.option("--yes", is_flag=True, help="Do not ask.")
@accept_option
@json_option
def drop_legacy_command(url: str, yes: bool, **options: Any) -> None:
    """Verify a finished upgrade once more, then drop ADK's tables. No rollback is possible afterwards.

    Example: session-store drop-legacy postgresql://dba@localhost/agents
    """
    from session_store import legacy

    if not yes:
        with shown_progress() as progress:
            report = asyncio.run(legacy.status(url, progress=progress))
        if report.phase == "finished":
            report.next_command = None
            click.echo("\n".join(report.lines()), err=True)
        click.confirm("Drop ADK's tables for good?", abort=True, err=True)
    _run_or_fail(legacy.drop_legacy, url, **options)
