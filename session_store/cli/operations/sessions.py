"""The commands that list sessions and their runs, and show one session."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import (
    app_option,
    database_url,
    page_options,
    parse_age,
    session_options,
    user_option,
)
from session_store.cli.output import credentials_option, json_option, say, say_json, say_page
from session_store.errors import StoreError
from session_store.terminal import as_time

if TYPE_CHECKING:
    from session_store import ColumnSessionService

_RUN_STATUSES = ["waiting", "running", "abandoned", "finished", "failed", "cancelled", "given_up"]


@click.command("runs")
@database_url
@app_option
@user_option
@click.option("--session", "session_id", metavar="ID", help="Only this session.")
@click.option("--status", type=click.Choice(_RUN_STATUSES), help="Only this status.")
@click.option("--newer-than", metavar="AGE", callback=parse_age, help="Only those that arrived within this time.")
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those at least this old, such as 2h.")
@page_options
@json_option
def runs_command(url: str, as_json: bool, **filters: Any) -> None:
    """List the runs of DurableRunners, the last to arrive first.

    Example: session-store runs --app shop --status abandoned sqlite:///sessions.db
    """
    page = on_store(url, lambda service, operations: operations.list_runs(service, **filters))
    if as_json:
        say_json({"runs": list(map(dataclasses.asdict, page.items)), "next_cursor": page.next_cursor})
        return
    fields = "app_name", "user_id", "session_id", "number", "status", "attempts", "invocation_id", "error"
    rows = [[as_time(run.create_time), *(getattr(run, name) for name in fields)] for run in page.items]
    headings = ["arrived", "app", "user", "session", "run", "status", "attempts", "invocation", "error"]
    say_page(headings, rows, page.next_cursor)


@click.command("sessions")
@database_url
@app_option
@user_option
@click.option(
    "--newer-than", metavar="AGE", callback=parse_age, help="Only those updated within this time, such as 7d."
)
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those not updated for this long.")
@click.option("--oldest-first", is_flag=True, help="Reverse the order.")
@page_options
@json_option
def sessions_command(
    url: str, newer_than: Any, older_than: Any, oldest_first: bool, as_json: bool, **options: Any
) -> None:
    """List sessions, the most recently updated first.

    Example: session-store sessions --app shop --user alice sqlite:///sessions.db
    """
    for name, age in (("updated_after", newer_than), ("updated_before", older_than)):
        options[name] = None if age is None else time.time() - age.total_seconds()
    options |= {"newest_first": not oldest_first, "with_state": False}
    page = on_store(url, lambda service, operations: operations.page_sessions(service, **options))
    if as_json:
        sessions = [session.model_dump(exclude={"state", "events"}) for session in page.items]
        say_json({"sessions": sessions, "next_cursor": page.next_cursor})
        return
    rows = [[as_time(each.last_update_time), each.app_name, each.user_id, each.id] for each in page.items]
    say_page(["updated", "app", "user", "session"], rows, page.next_cursor)


@click.command("show")
@database_url
@session_options
@click.option("--full", is_flag=True, help="Do not shorten long values.")
@credentials_option
@json_option
def show_command(url: str, full: bool, show_credentials: bool, as_json: bool, **key: str) -> None:
    """Print one session as a timeline of nodes, routes, outputs, errors, interrupts and cut-off runs.

    Example: session-store show --app shop --user alice --session 42 sqlite:///sessions.db
    """
    from session_store.cli.operations.timeline import describe, show_json, was_cut_off

    async def read(service: "ColumnSessionService", operations: Any) -> Any:
        waiting = await operations.list_interrupts(service, **key, limit=10_000)
        runs = await operations.list_runs(service, **key, limit=10_000)
        session = await service.get_session(**key)  # type: ignore[arg-type]
        return session, {each.id for each in waiting.items}, list(filter(was_cut_off, reversed(runs.items)))

    session, waiting, cut_off = on_store(url, read)
    if session is None:
        raise StoreError("There is no such session. `session-store sessions URL` lists them.")
    if as_json:
        show_json(session, waiting, cut_off, show_credentials)
    else:
        for line in describe(session, waiting, cut_off, full, show_credentials):
            say(line)
