"""The command that prints a store's size and backlog."""

import datetime
from typing import Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import database_url, visible_rows_option
from session_store.cli.output import json_option, say, say_json, say_table

_HEADINGS = {"app_name": "app", "user_id": "user", "session_id": "session", "bytes": "size"}
_HEADINGS |= {"attachment_bytes": "in attachments"}


def _say_rows(rows: list[dict[str, Any]]) -> None:
    from rich.filesize import decimal

    def cell(name: str, value: str | int) -> str:
        return value if isinstance(value, str) else decimal(value) if name.endswith("bytes") else f"{value:,}"

    if rows:
        headings = [_HEADINGS.get(name, name.replace("_", " ")) for name in rows[0]]
        say_table(headings, [[cell(name, value) for name, value in row.items()] for row in rows])
        say()


@click.command("stats")
@database_url
@click.option("--largest", type=int, default=10, show_default=True, metavar="N", help="How many sessions to list.")
@visible_rows_option
@json_option
def stats_command(url: str, as_json: bool, **options: Any) -> None:
    """Print the size of each table and app, the largest sessions, open interrupts and abandoned runs.

    It reads every row, changes nothing, and needs no encryption key.

    Example: session-store stats sqlite:///sessions.db
    """
    report = on_store(url, lambda service, operations: operations.stats(service, **options))
    if as_json:
        say_json(report)
        return
    if not report["tables"]:
        say("This build of SQLite cannot tell the size of a table.")
    _say_rows([{"table": name, "bytes": size} for name, size in report["tables"].items()])
    _say_rows(report["apps"])
    _say_rows(report["largest_sessions"])
    _say_rows(
        [
            {"interrupts": kind, "open": each["open"], "oldest": _as_age(each["oldest_age"]) if each["open"] else ""}
            for kind, each in report["interrupts"].items()
        ]
    )
    say(f"Abandoned runs: {report['abandoned_runs']:,}")


def _as_age(seconds: float) -> str:
    try:
        return str(datetime.timedelta(seconds=round(seconds)))
    except OverflowError:  # An event may carry any timestamp.
        return f"{seconds:g} s"
