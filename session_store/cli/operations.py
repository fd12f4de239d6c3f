"""The commands that read and keep a store."""

import dataclasses
import datetime
import json
import re
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from session_store.cli.artifacts import artifact_service_option
from session_store.cli.options import database_url, database_url_and_file
from session_store.cli.output import credentials_option, json_option, say, say_json, say_table
from session_store.cli.progress import shown_progress
from session_store.cli.store import on_store
from session_store.cli.upgrade import force_timezone_option, set_aside_option, timezone_option
from session_store.errors import StoreError
from session_store.terminal import as_time, shortened

if TYPE_CHECKING:
    from session_store import ColumnSessionService
    from session_store.operations import Interrupt

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MESSAGE_CHARACTERS = 80
_RUN_STATUSES = ["waiting", "running", "abandoned", "finished", "failed", "cancelled", "given_up"]


def _age(context: click.Context, parameter: click.Parameter, text: str | None) -> datetime.timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhdw])", text)):
        raise click.BadParameter("write a number and s, m, h, d or w, such as 90d.")
    return datetime.timedelta(seconds=float(found[1]) * _SECONDS[found[2]])


def _page_options(command: Callable[..., Any]) -> Callable[..., Any]:
    limit = click.option("--limit", type=int, default=100, show_default=True, help="The size of a page.")
    return limit(click.option("--cursor", help="Where the page before said to go on.")(command))


def _session_options(command: Callable[..., Any]) -> Callable[..., Any]:
    app = click.option("--app", "app_name", metavar="NAME", required=True, help="The session's app.")
    user = click.option("--user", "user_id", metavar="ID", required=True, help="The session's user.")
    session = click.option("--session", "session_id", metavar="ID", required=True, help="The session.")
    return app(user(session(command)))


app_option = click.option("--app", "app_name", metavar="NAME", help="Only this app.")
user_option = click.option("--user", "user_id", metavar="ID", help="Only this user.")


def _say_page(headings: list[str], rows: list[list[Any]], next_cursor: str | None) -> None:
    say_table(headings, rows)
    if next_cursor:
        say(f"More: repeat with --cursor {next_cursor}")


def _say_counts(counts: dict[str, int], sentence: str, as_json: bool, err: bool = False) -> None:
    if as_json:
        say_json(counts)
    else:
        click.echo(sentence.format_map({name: f"{number:,}" for name, number in counts.items()}), err=err)


def _masked(interrupt: "Interrupt") -> "Interrupt":
    from session_store.operations.masking import masked

    fields = {name: getattr(interrupt, name) for name in ("message", "payload", "response_schema", "answer")}
    return dataclasses.replace(interrupt, **masked(fields))


@click.command("pending")
@database_url
@app_option
@user_option
@click.option("--node", metavar="NAME", help="Only at this node: its name, or its whole path.")
@click.option("--kind", type=click.Choice(["input", "confirmation", "auth", "tool"]), help="Only this kind.")
@click.option("--older-than", metavar="AGE", callback=_age, help="Only those asked this long ago, such as 2h.")
@click.option("--answered", is_flag=True, help="The answered and the dismissed ones instead, by session.")
@click.option("--count", is_flag=True, help="Print only how many there are.")
@_page_options
@credentials_option
@json_option
def pending_command(url: str, count: bool, show_credentials: bool, as_json: bool, **filters: Any) -> None:
    """List the interrupts that wait for a human, oldest first.

    Example: session-store pending --app shop --older-than 2h sqlite:///sessions.db
    """
    if count:
        del filters["limit"], filters["cursor"]
        total = on_store(url, lambda service, operations: operations.count_interrupts(service, **filters))
        _say_counts({"count": total}, str(total), as_json)
        return
    page = on_store(url, lambda service, operations: operations.list_interrupts(service, **filters))
    items: list[Any] = page.items if show_credentials else list(map(_masked, page.items))
    if as_json:
        say_json({"interrupts": list(map(dataclasses.asdict, items)), "next_cursor": page.next_cursor})
        return
    rows = [
        [
            as_time(i.timestamp),
            i.app_name,
            i.user_id,
            i.session_id,
            i.kind,
            i.node_path,
            i.id,
            shortened(i.message or i.name or "", _MESSAGE_CHARACTERS),
        ]
        for i in items
    ]
    headings = ["asked", "app", "user", "session", "kind", "node", "interrupt", "message"]
    if filters["answered"]:
        headings += ["status", "at", "answer"]
        for row, i in zip(rows, items, strict=True):
            answer = json.dumps(i.answer, ensure_ascii=False)
            row += [i.status, as_time(i.answer_time), shortened(answer, _MESSAGE_CHARACTERS)]
    _say_page(headings, rows, page.next_cursor)


@click.command("dismiss")
@database_url
@_session_options
@click.option("--interrupt", "interrupt_id", metavar="ID", required=True, help="The interrupt, as `pending` lists it.")
@click.option("--reason", metavar="TEXT", help="Stored with it. The agent's model may read it.")
@credentials_option
@json_option
def dismiss_command(url: str, reason: str | None, show_credentials: bool, as_json: bool, **options: str) -> None:
    """Close an interrupt that nobody will answer. Nothing runs, and a later reply is refused.

    Example: session-store dismiss --app shop --user alice --session 42 --interrupt ask-1 sqlite:///sessions.db
    """
    options |= {"reason": reason} if reason else {}
    dismissed = on_store(url, lambda service, operations: operations.dismiss_interrupt(service, **options))
    if as_json:
        say_json(dataclasses.asdict(dismissed if show_credentials else _masked(dismissed)))
    else:
        say(f"Dismissed {dismissed.id}.")


@click.command("runs")
@database_url
@app_option
@user_option
@click.option("--session", "session_id", metavar="ID", help="Only this session.")
@click.option("--status", type=click.Choice(_RUN_STATUSES), help="Only this status.")
@click.option("--newer-than", metavar="AGE", callback=_age, help="Only those that arrived within this time.")
@click.option("--older-than", metavar="AGE", callback=_age, help="Only those that arrived this long ago, such as 2h.")
@_page_options
@json_option
def runs_command(url: str, as_json: bool, **filters: Any) -> None:
    """List the runs of DurableRunners, the last to arrive first.

    Example: session-store runs --app shop --status abandoned sqlite:///sessions.db
    """
    page = on_store(url, lambda service, operations: operations.list_runs(service, **filters))
    if as_json:
        say_json({"runs": list(map(dataclasses.asdict, page.items)), "next_cursor": page.next_cursor})
        return
    rows = [
        [
            as_time(r.create_time),
            r.app_name,
            r.user_id,
            r.session_id,
            r.number,
            r.status,
            r.attempts,
            r.invocation_id,
            r.error,
        ]
        for r in page.items
    ]
    headings = ["arrived", "app", "user", "session", "run", "status", "attempts", "invocation", "error"]
    _say_page(headings, rows, page.next_cursor)


@click.command("sessions")
@database_url
@app_option
@user_option
@click.option("--newer-than", metavar="AGE", callback=_age, help="Only those updated within this time, such as 7d.")
@click.option("--older-than", metavar="AGE", callback=_age, help="Only those not updated for this long.")
@click.option("--oldest-first", is_flag=True, help="Reverse the order.")
@_page_options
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
    _say_page(["updated", "app", "user", "session"], rows, page.next_cursor)


@click.command("show")
@database_url
@_session_options
@click.option("--full", is_flag=True, help="Do not shorten long values.")
@credentials_option
@json_option
def show_command(url: str, full: bool, show_credentials: bool, as_json: bool, **key: str) -> None:
    """Print one session as a timeline of nodes, routes, outputs, errors, interrupts and cut-off runs.

    Example: session-store show --app shop --user alice --session 42 sqlite:///sessions.db
    """
    from session_store.cli.timeline import describe, show_json, was_cut_off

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


@click.command("prune")
@database_url
@click.option(
    "--older-than", metavar="AGE", callback=_age, required=True, help="The age of the last event, such as 90d."
)
@app_option
@click.option("--include-waiting", is_flag=True, help="Delete sessions with an open interrupt too.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@click.option("--max-events-per-second", type=float, metavar="N", help="Delete no faster.")
@artifact_service_option
@json_option
def prune_command(url: str, as_json: bool, **options: Any) -> None:
    """Delete old sessions, in short batches beside live traffic.

    Example: session-store prune --older-than 90d --dry-run sqlite:///sessions.db
    """
    with shown_progress(name_steps=False) as progress:
        counts = on_store(url, lambda service, operations: operations.prune(service, progress=progress, **options))
    verb = "Would delete" if options["dry_run"] else "Deleted"
    spared = "Spared {waiting} that wait on an interrupt, and {became_active} that became active."
    spared += " Spared {unfinished} with an unfinished run." if "unfinished" in counts else ""
    files = " and {files} files" if "files" in counts else ""
    _say_counts(counts, verb + " {sessions} sessions with {events} events" + files + ". " + spared, as_json)


@click.command("erase-user")
@database_url
@click.option("--user", "user_id", metavar="ID", required=True, help="The user.")
@app_option
@click.option("--yes", is_flag=True, help="Do not ask.")
@artifact_service_option
@json_option
def erase_user_command(url: str, yes: bool, as_json: bool, **options: Any) -> None:
    """Delete one user's sessions, events, runs and user state, with their copies in ADK's old tables.

    Example: session-store erase-user --user alice sqlite:///sessions.db
    """
    if not yes:
        click.confirm(f"Erase everything of the user {options['user_id']!r}?", abort=True, err=True)
    erased = on_store(url, lambda service, operations: operations.erase_user(service, **options))
    if options["artifact_service"] is None:
        sentence = "Erased {sessions} sessions, and the user's state. Files stay without --artifact-service-uri."
        _say_counts({"sessions": erased}, sentence, as_json)
    else:
        sentence = "Erased {sessions} sessions, {files} files, and the user's state."
        _say_counts({"sessions": erased, "files": erased.files}, sentence, as_json)


@click.command("reindex")
@database_url
@app_option
@json_option
def reindex_command(url: str, as_json: bool, **options: Any) -> None:
    """Rebuild the index of interrupts from the events, beside live traffic.

    Example: session-store reindex sqlite:///sessions.db
    """
    counts = on_store(url, lambda service, operations: operations.reindex_interrupts(service, **options))
    _say_counts(counts, "Read {sessions} sessions, and repaired the index of {repaired}.", as_json)


@click.command("export")
@database_url_and_file
@app_option
@user_option
@timezone_option
@force_timezone_option
@set_aside_option
@json_option
def export_command(url: str, file: str, as_json: bool, **options: Any) -> None:
    """Write sessions, events and state to FILE as JSON Lines, or to standard output for -.

    An export is clear text, also from an encrypted store, and can hold credentials. FILE is made readable by its
    owner only. Before an upgrade has begun it reads ADK's own tables, and changes nothing in the database.

    Example: session-store export sqlite:///sessions.db backup.jsonl
    """
    target = sys.stdout.buffer if file == "-" else file
    with shown_progress(name_steps=False) as progress:
        options["progress"] = progress
        counts = on_store(url, lambda service, operations: operations.export_sessions(service, target, **options))
    sentence = "Exported {sessions} sessions with {events} events. It is clear text, and can hold credentials."
    sentence += " Left out {set_aside} rows that cannot be read." if "set_aside" in counts else ""
    _say_counts(counts, sentence, as_json and file != "-", err=file == "-")


@click.command("import")
@database_url_and_file
@json_option
def import_command(url: str, file: str, as_json: bool) -> None:
    """Store an export, or a session file from `adk web`. FILE may be - for standard input.

    A file with any fault changes nothing. What the store already has is skipped.

    Example: session-store import postgresql://localhost/agents backup.jsonl
    """
    source = sys.stdin.buffer if file == "-" else file
    with shown_progress(name_steps=False) as progress:
        counts = on_store(
            url, lambda service, operations: operations.import_sessions(service, source, progress=progress), create=True
        )
    _say_counts(counts, "Imported {sessions} new sessions and {events} new events.", as_json)
