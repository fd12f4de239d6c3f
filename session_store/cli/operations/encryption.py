"""The commands for encryption keys. Keys come from the environment, never from an argument."""

import sys
from typing import Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import database_url
from session_store.cli.output import json_option, say, say_json, say_table
from session_store.cli.progress import shown_progress


@click.command("new-key")
def new_key_command() -> None:
    """Print a new encryption key, and its id to standard error.

    Example: session-store new-key
    """
    from session_store.events.encryption import Keyring, new_key

    key = new_key()
    click.echo(key)
    [key_id] = Keyring.parse([key]).by_id
    click.echo(f"Its id is {key_id}. Keep the key in a secret store: without it, the data is lost.", err=True)


@click.command("rekey")
@database_url
@click.option("--dry-run", is_flag=True, help="Only count the rows under each key. This needs no keys.")
@click.option("--max-rows-per-second", type=float, metavar="N", help="Rewrite no faster.")
@json_option
def rekey_command(url: str, as_json: bool, dry_run: bool, **options: Any) -> None:
    """Encrypt every row with the first key of SESSION_STORE_KEYS, beside live traffic.

    Give every running service that key first. The command can be killed and repeated.

    Example: session-store rekey sqlite:///sessions.db
    """
    with shown_progress() as progress:
        report = on_store(
            url,
            lambda service, operations: operations.rekey(service, dry_run=dry_run, progress=progress, **options),
        )
    is_unfinished = not dry_run and bool(report["rows"].keys() - {report["key"]})
    if as_json:
        say_json(report)
    else:
        say_table(["KEY", "ROWS"], [[key_id, f"{rows:,}"] for key_id, rows in report["rows"].items()])
        if is_unfinished:
            say("Some rows were written meanwhile in clear text or with another key. Run this again.")
        elif not dry_run:
            say(f"Rewrote {report['rewritten']:,} rows. Every row is now under the key {report['key']}.")
            say("Backups, exports, ADK's own tables and the database's free space are not encrypted by this.")
    sys.exit(1 if is_unfinished else 0)
