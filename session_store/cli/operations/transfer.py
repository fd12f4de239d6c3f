"""The commands that export and import a store."""

import asyncio
import contextlib
import dataclasses
import sys
from typing import IO, TYPE_CHECKING, Any

import click

from session_store.cli.operations.opening import on_store
from session_store.cli.options import (
    app_option,
    database_url_and_file,
    visible_rows_option,
)
from session_store.cli.output import json_option, say, say_counts, say_json
from session_store.cli.progress import shown_progress
from session_store.cli.upgrade import force_timezone_option, set_aside_option, timezone_option
from session_store.errors import InvalidInputError, StoreError

if TYPE_CHECKING:
    from session_store.operations import FileComparison


@click.command("export")
@database_url_and_file
@app_option
@click.option("--user", "users", metavar="ID", multiple=True, help="Only this user. With --service it may be repeated.")
@click.option("--service", metavar="MODULE:NAME", help="Read another service: a class or a function that takes URL.")
@click.option("--users-from", type=click.File("rb"), help="With --service: a file with a user's id on each line.")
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
def export_command(
    url: str,
    file: str,
    as_json: bool,
    service: str | None,
    users: tuple[str, ...],
    users_from: IO[bytes] | None,
    **options: Any,
) -> None:
    """Write sessions, events, state and runs to FILE as JSON Lines, or to standard output for -.

    An export is clear text, also from an encrypted store, and can hold credentials. FILE is made readable by its
    owner only. Before an upgrade has begun it reads ADK's own tables, and changes nothing in the database.
    With --service and --app it reads any session service.

    Example: session-store export sqlite:///sessions.db backup.jsonl
    """
    target = sys.stdout.buffer if file == "-" else file
    with shown_progress(name_steps=False) as progress:
        if service:
            _require_service_options(options)
            named = [*users, *_users_in(users_from)] if users or users_from else None
            counts = _export_service(
                service, url, target, app_name=options["app_name"], user_ids=named, progress=progress
            )
        elif len(users) > 1 or users_from:
            raise click.UsageError("Several users can be named only with --service. Name one, or none for all.")
        else:
            options |= {"user_id": next(iter(users), None), "progress": progress}
            counts = on_store(url, lambda store, operations: operations.export_sessions(store, target, **options))
    sentence = "Exported {sessions} sessions with {events} events. It is clear text, and can hold credentials."
    sentence += " Left out {set_aside} rows that cannot be read." if "set_aside" in counts else ""
    sentence += " {unfinished} runs were unfinished." if "unfinished" in counts else ""
    say_counts(counts, sentence, as_json and file != "-", err=file == "-")


def _require_service_options(options: dict[str, Any]) -> None:
    if options["app_name"] is None:
        raise click.UsageError("--service needs --app, because a session service cannot list its apps.")
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) is click.core.ParameterSource.COMMANDLINE
        if is_given and option.name in {"schema", *options} - {"app_name"}:
            raise click.UsageError(f"{option.opts[0]} does not apply to --service. Leave it out.")


def _users_in(file: IO[bytes] | None) -> list[str]:
    try:
        text = file.read().decode("utf-8-sig") if file else ""
    except UnicodeDecodeError:
        raise InvalidInputError("The file of users is not UTF-8 text. Save it again as UTF-8.") from None
    return [user for line in text.splitlines() if (user := line.strip())]


def _export_service(name: str, url: str, target: str | IO[bytes], **options: Any) -> dict[str, int]:
    from session_store.operations import export_service
    from session_store.testing.running.report import service_opener
    from session_store.testing.support.services import describe_error, opened_service, without_passwords

    async def run() -> dict[str, int]:
        async with opened_service(open_service) as service:
            return await export_service(service, target, **options)

    # What a service prints must not end up inside the export or the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        open_service = service_opener(name, url)
        try:
            return asyncio.run(run())
        except StoreError as error:
            kind = InvalidInputError if isinstance(error, InvalidInputError) else StoreError
            raise kind(without_passwords(str(error), open_service)) from None
        except Exception as error:
            reason = without_passwords(describe_error(error), open_service)
            raise StoreError(f"Cannot open or close the service ({reason}). Check the URL and the server.") from None


@click.command("import")
@database_url_and_file
@click.option("--replace", is_flag=True, help="If a stored session differs from the file's, delete it and store that.")
@click.option("--compare", is_flag=True, help="Write nothing, and name what differs. Exits 1 if anything does.")
@visible_rows_option
@json_option
def import_command(url: str, file: str, as_json: bool, replace: bool, compare: bool, visible_rows_only: bool) -> None:
    """Store an export, or a session file from any SDK. FILE may be - for standard input.

    A file with any fault changes nothing. Stored sessions are brought up to date, and what is newer stays.

    Example: session-store import postgresql://localhost/agents backup.jsonl
    """
    source = sys.stdin.buffer if file == "-" else file
    if replace if compare else visible_rows_only:
        raise click.UsageError("--replace is for an import, and --visible-rows-only is for --compare.")
    with shown_progress(name_steps=False) as progress:

        def work(store: Any, operations: Any) -> Any:
            if compare:
                return operations.compare_sessions(
                    store, source, visible_rows_only=visible_rows_only, progress=progress
                )
            return operations.import_sessions(store, source, replace=replace, progress=progress)

        result = on_store(url, work, create=not compare)
    if not compare:
        say_counts(result, "Imported {sessions} new sessions and {events} new events.", as_json)
        return
    if as_json:
        say_json({"ok": not result.differences, **dataclasses.asdict(result)})
    else:
        _say_comparison(result)
    click.get_current_context().exit(1 if result.differences else 0)


def _say_comparison(result: "FileComparison") -> None:
    for each in result.differences:
        ids = {"session": each.session_id, "user": each.user_id, "app": each.app_name}
        what = ", ".join(f"{name} {id!r}" for name, id in ids.items() if id is not None)
        what = what if each.session_id is not None else f"the state of {what}"
        say(": ".join(filter(None, [each.kind.replace("_in_", " in the "), what, each.detail])))
    if result.other_apps:
        say(f"Not compared, as the file has nothing of them: the apps {', '.join(map(repr, result.other_apps))}.")
    say(f"{result.same_sessions:,} sessions are the same. Differences: {len(result.differences):,}.")
