"""The command that checks a store."""

import dataclasses
from typing import Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import app_option, database_url, visible_rows_option
from session_store.cli.output import json_option, say, say_json
from session_store.cli.progress import shown_progress


@click.command("doctor")
@database_url
@app_option
@click.option("--repair", is_flag=True, help="Rebuild what is derived from the events, where it is wrong.")
@click.option("--accept", metavar="CODE", multiple=True, help="Count this kind of fault as a warning. Can be repeated.")
@click.option("--max-events-per-second", type=float, metavar="N", help="Read no faster.")
@visible_rows_option
@json_option
def doctor_command(url: str, as_json: bool, **options: Any) -> None:
    """Check the schema and every row, beside live traffic. Exit with 1 on damage or a blocker.

    Example: session-store doctor sqlite:///sessions.db
    """
    with shown_progress(name_steps=False) as progress:
        checkup = on_store(
            url, lambda service, operations: operations.check_store(service, progress=progress, **options)
        )
    if as_json:
        say_json(dataclasses.asdict(checkup))
    else:
        for fault in checkup.faults:
            say(str(fault))
        repaired = f", and repaired {checkup.repaired:,} sessions" if options["repair"] else ""
        say(f"Checked {checkup.sessions:,} sessions with {checkup.events:,} events{repaired}.")
        if checkup.unverifiable:
            say(f"In {checkup.unverifiable:,} an edit may not show: they are older than 0.3.0, or than the keys.")
        found = ", ".join(f"{count:,} {code}" for code, count in checkup.counts.items())
        say(f"Found: {found}." if found else "Found nothing wrong.")
    if not checkup.ok:
        raise click.exceptions.Exit(1)
