"""The commands that export and import a store."""

import sys
from typing import Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import (
    app_option,
    database_url_and_file,
    user_option,
    visible_rows_option,
)
from session_store.cli.output import json_option, say_counts
from session_store.cli.progress import shown_progress
from session_store.cli.upgrade import force_timezone_option, set_aside_option, timezone_option


@click.command("export")
@database_url_and_file
@app_option
@user_option
@timezone_option
@force_timezone_option
@set_aside_option
@visible_rows_option
@click.option(
    "--wait-seconds", type=float, default=30, show_default=True, metavar="N", help="For runs that are under way."
)
@click.option(
    "--allow-unfinished", is_flag=True, help="Export sessions with unfinished runs too, which then do not go on."
)
@json_option
def export_command(url: str, file: str, as_json: bool, **options: Any) -> None:
    """Write sessions, events, state and runs to FILE as JSON Lines, or to standard output for -.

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
    sentence += " {unfinished} runs were unfinished." if "unfinished" in counts else ""
    say_counts(counts, sentence, as_json and file != "-", err=file == "-")


@click.command("import")
@database_url_and_file
@click.option("--replace", is_flag=True, help="If a stored session differs from the file's, delete it and store that.")
@json_option
def import_command(url: str, file: str, as_json: bool, **options: Any) -> None:
    """Store an export, or a session file from `adk web`. FILE may be - for standard input.

    A file with any fault changes nothing. Stored sessions are brought up to date, and what is newer stays.

    Example: session-store import postgresql://localhost/agents backup.jsonl
    """
    source = sys.stdin.buffer if file == "-" else file
    with shown_progress(name_steps=False) as progress:
        options["progress"] = progress
        counts = on_store(
            url, lambda service, operations: operations.import_sessions(service, source, **options), create=True
        )
    say_counts(counts, "Imported {sessions} new sessions and {events} new events.", as_json)
