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
from session_store.terminal import as_time, shortened

if TYPE_CHECKING:
    from session_store import ColumnSessionService
    from session_store.operations import Standing

_OUTCOMES = "complete waiting answered running queued abandoned failed stopped cancelled idle unknown asks_twice"
_STANDING = "outcome", "node", "since", "reason"
_REASON_CHARACTERS = 200
_outcome_option = click.option(
    "--outcome", type=click.Choice(_OUTCOMES.split()), help="Only those that stand like this."
)
_RUN_STATUSES = ["waiting", "running", "abandoned", "finished", "failed", "cancelled", "given_up"]


def _described(standing: "Standing", show_credentials: bool = False) -> dict[str, Any]:
    from session_store.operations.masking import masked

    names = "outcome", "node", "since", "reason", "open_interrupts", "asks_twice"
    fields = {name: getattr(standing, name) for name in names}
    return fields if show_credentials else fields | masked({"reason": standing.reason})


def _cells(standing: "Standing") -> list[Any]:
    fields = _described(standing)
    reason = shortened(fields["reason"] or "", _REASON_CHARACTERS)
    outcome = standing.outcome + " ASKS TWICE" * bool(standing.asks_twice)
    return [outcome, standing.node, standing.since and as_time(standing.since), reason]


@click.command("runs")
@database_url
@app_option
@user_option
@click.option("--session", "session_id", metavar="ID", help="Only this session.")
@click.option("--status", type=click.Choice(_RUN_STATUSES), help="Only this status.")
@_outcome_option
@click.option("--newer-than", metavar="AGE", callback=parse_age, help="Only those that arrived within this time.")
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those at least this old, such as 2h.")
@page_options
@json_option
def runs_command(url: str, as_json: bool, **filters: Any) -> None:
    """List the runs of DurableRunners, the last to arrive first, and what has come of each.

    Example: session-store runs --app shop --status abandoned sqlite:///sessions.db
    """
    page = on_store(url, lambda service, operations: operations.explain_runs(service, **filters))
    if as_json:
        runs = [dataclasses.asdict(each.run) | _described(each) for each in page.items]
        say_json({"runs": runs, "next_cursor": page.next_cursor})
        return
    fields = "app_name", "user_id", "session_id", "number", "status", "attempts", "invocation_id"
    rows = [[as_time(s.run.create_time), *(getattr(s.run, name) for name in fields), *_cells(s)] for s in page.items]
    headings = ["arrived", "app", "user", "session", "run", "status", "attempts", "invocation", *_STANDING]
    say_page(headings, rows, page.next_cursor)


@click.command("sessions")
@database_url
@app_option
@user_option
@click.option(
    "--newer-than", metavar="AGE", callback=parse_age, help="Only those updated within this time, such as 7d."
)
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those not updated for this long.")
@_outcome_option
@click.option("--oldest-first", is_flag=True, help="Reverse the order.")
@page_options
@json_option
def sessions_command(
    url: str, newer_than: Any, older_than: Any, oldest_first: bool, as_json: bool, **options: Any
) -> None:
    """List sessions, the most recently updated first, and where each stands.

    Example: session-store sessions --app shop --user alice sqlite:///sessions.db
    """
    for name, age in (("updated_after", newer_than), ("updated_before", older_than)):
        options[name] = None if age is None else time.time() - age.total_seconds()
    options["newest_first"] = not oldest_first
    page = on_store(url, lambda service, operations: operations.explain_sessions(service, **options))
    if as_json:
        names = "app_name", "user_id", "last_update_time"
        sessions = [
            {"id": s.session_id} | {name: getattr(s, name) for name in names} | _described(s) for s in page.items
        ]
        say_json({"sessions": sessions, "next_cursor": page.next_cursor})
        return
    rows = [[as_time(s.last_update_time), s.app_name, s.user_id, s.session_id, *_cells(s)] for s in page.items]
    say_page(["updated", "app", "user", "session", *_STANDING], rows, page.next_cursor)


@click.command("show")
@database_url
@session_options
@click.option("--full", is_flag=True, help="Do not shorten long values.")
@credentials_option
@json_option
def show_command(url: str, full: bool, show_credentials: bool, as_json: bool, **key: str) -> None:
    """Print where one session stands, each of its workflow's runs as a tree of nodes, and its events.

    Example: session-store show --app shop --user alice --session 42 sqlite:///sessions.db
    """
    from session_store.cli.operations.timeline import describe, show_json, was_cut_off

    async def read(service: "ColumnSessionService", operations: Any) -> Any:
        waiting = await operations.list_interrupts(service, **key, limit=10_000)
        runs = await operations.list_runs(service, **key, limit=10_000)
        standing = await operations.explain_session(service, **key)
        session = await service.get_session(**key)  # type: ignore[arg-type]
        return session, standing, {each.id for each in waiting.items}, list(filter(was_cut_off, reversed(runs.items)))

    session, standing, waiting, cut_off = on_store(url, read)
    if session is None or standing is None:
        raise StoreError("There is no such session. `session-store sessions URL` lists them.")
    if as_json:
        show_json(session, _described(standing, show_credentials), waiting, cut_off, show_credentials)
    else:
        for line in describe(session, _described(standing, show_credentials), waiting, cut_off, full, show_credentials):
            say(line)
