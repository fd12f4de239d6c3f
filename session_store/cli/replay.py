"""The commands that try stored sessions against today's code."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import click

from session_store.cli.options import app_option, user_option
from session_store.cli.output import credentials_option, json_option, say, say_json
from session_store.cli.progress import shown_progress
from session_store.cli.upgrade import timezone_option


def _shared_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.argument("agent"),
        click.argument("source", envvar="SESSION_STORE_URL"),
        app_option,
        user_option,
        click.option("--session", "session_id", metavar="ID", help="Only this session."),
        click.option("--limit", type=int, help="Stop after this many sessions."),
        click.option("--allow-connections", is_flag=True, help="Let callbacks and plugins open connections."),
        click.option("--allow-processes", is_flag=True, help="Let callbacks and plugins start processes."),
        click.option("--strict", is_flag=True, help="Also exit 1 if a turn or a session could not be judged."),
        click.option("--timeout", type=float, default=60, show_default=True, help="Seconds allowed for each session."),
        timezone_option,
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _run(check: Callable[..., Any], as_json: bool, **options: Any) -> None:
    # ADK logs a traceback for each session that fails, and the agent may print. Keep both out of the report.
    adk_logger = logging.getLogger("google_adk")
    level = adk_logger.level
    adk_logger.setLevel(logging.CRITICAL)
    try:
        with shown_progress(name_steps=False) as progress, contextlib.redirect_stdout(sys.stderr):
            report = asyncio.run(check(progress=progress, **options))
    finally:
        adk_logger.setLevel(level)
    if as_json:
        say_json(report.to_dict())
    else:
        for line in report.lines():
            say(line)
    sys.exit(0 if report.ok else 1)


@click.command("replay")
@_shared_options
@click.option("--ignore", multiple=True, metavar="KEY", help="A key that is not compared, at any depth. Repeatable.")
@click.option("--run-tools", is_flag=True, help="Run the real tools and nodes, with all their effects.")
@click.option("--run-models", is_flag=True, help="Ask the real models.")
@credentials_option
def replay_command(**options: Any) -> None:
    """Replay stored conversations on today's code, and report what differs.

    AGENT is a folder as for `adk run`, FILE.py:NAME or MODULE:NAME. SOURCE is the URL or SQLite file of a store or of
    ADK's own tables, an export, a session file, or a folder of those. Models and tools give their stored answers.

    Example: session-store replay agents/shop sqlite:///sessions.db --app shop --limit 500
    """
    from session_store.replay import replay

    _run(replay, **options)


@click.command("check-resume")
@_shared_options
def check_resume_command(**options: Any) -> None:
    """Try each waiting session, and each cut-off run, against today's code.

    AGENT and SOURCE are as for `replay`. Each session is resumed on a copy in memory, and stopped before any new work.

    Example: session-store check-resume agents/shop sqlite:///sessions.db --app shop
    """
    from session_store.replay import check_resume

    _run(check_resume, **options)
