"""The commands that delete old sessions, or all that one user has."""

import os
from typing import Any
from urllib.parse import urlparse

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import (
    app_option,
    database_url,
    parse_age,
    visible_rows_option,
)
from session_store.cli.output import json_option, say_counts
from session_store.cli.progress import shown_progress


def _open_artifact_service(context: click.Context, parameter: click.Parameter, uri: str | None) -> Any:
    """Refuses a URI for which ADK would create an empty service, where deleting would succeed and do nothing."""
    if uri is None:
        return None
    from urllib.request import url2pathname

    from google.adk.cli.service_registry import get_service_registry

    try:
        parts = urlparse(uri)
    except ValueError:
        parts = urlparse("")
    if parts.scheme == "memory":
        raise click.BadParameter(
            "this cannot reach files in another process's memory. Call prune() or erase_user() in that process."
        )
    is_local = parts.netloc in ("", "localhost")
    if parts.scheme == "file" and not (is_local and os.path.isdir(url2pathname(parts.path))):
        raise click.BadParameter("there is no such folder. Write file:// and then its absolute path.")
    try:
        service = parts.scheme and get_service_registry().create_artifact_service(uri, agents_dir=os.getcwd())
    except Exception as error:  # Its message may quote the URI, and with it a password.
        remedy = "Install its client library." if isinstance(error, ImportError) else "Check the URI and credentials."
        raise click.BadParameter(f"ADK cannot open it ({type(error).__name__}). {remedy}") from None
    if not service:
        raise click.BadParameter("write gs://BUCKET or file:///FOLDER.")
    return service


artifact_service_option = click.option(
    "--artifact-service-uri",
    "--artifact_service_uri",
    "artifact_service",
    metavar="URI",
    callback=_open_artifact_service,
    help="Delete the files in this artifact service too: gs://BUCKET or file:///FOLDER, as for `adk web`.",
)
keep_files_option = click.option("--keep-files", is_flag=True, help="Go on even if saved files are left behind.")


@click.command("prune")
@database_url
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Time since a session's last event, such as 90d.")
@click.option("--runs-older-than", metavar="AGE", callback=parse_age, help="Delete ended runs of sessions that stay.")
@app_option
@click.option("--include-waiting", is_flag=True, help="Delete sessions with an open interrupt too.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@click.option("--max-events-per-second", type=float, metavar="N", help="Delete no faster.")
@artifact_service_option
@keep_files_option
@visible_rows_option
@json_option
def prune_command(url: str, as_json: bool, **options: Any) -> None:
    """Delete old sessions or old runs, in short batches beside live traffic.

    Example: session-store prune --older-than 90d --dry-run sqlite:///sessions.db
    """
    with shown_progress(name_steps=False) as progress:
        counts = on_store(url, lambda service, operations: operations.prune(service, progress=progress, **options))
    verb = "Would delete" if options["dry_run"] else "Deleted"
    deleted = "{sessions} sessions with {events} events" + (" and {files} files" if options["artifact_service"] else "")
    deleted += ", and {decisions} decisions from the record" if counts["decisions"] else ""
    spared = (
        "{waiting} with an open interrupt, {unfinished} with an unfinished run, and {became_active} that became active"
    )
    sentences = [] if options["older_than"] is None else [f"{verb} {deleted}. Spared {spared}."]
    sentences += [] if options["runs_older_than"] is None else [f"{verb} {{runs}} old runs."]
    say_counts(counts, " ".join(sentences), as_json)


@click.command("erase-user")
@database_url
@click.option("--user", "user_id", metavar="ID", required=True, help="The user.")
@app_option
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@artifact_service_option
@keep_files_option
@visible_rows_option
@click.option(
    "--vacuum/--no-vacuum", default=True, help="Rewrite a SQLite file, so that no fragment of text stays. Default: yes."
)
@json_option
def erase_user_command(url: str, yes: bool, as_json: bool, **options: Any) -> None:
    """Delete one user's sessions, events, runs and user state, in ADK's old tables too, and check that none is left.

    Example: session-store erase-user --user alice sqlite:///sessions.db
    """
    if not yes:
        click.confirm(f"Erase everything of the user {options['user_id']!r}?", abort=True, err=True)
    counts = on_store(url, lambda service, operations: operations.erase_user(service, **options))
    sentence = "Erased {sessions} sessions, {files} files, and the user's state."
    if options["artifact_service"] is None:
        sentence = "Erased {sessions} sessions, and the user's state. No artifact service was searched for files."
    say_counts(counts, sentence, as_json)
