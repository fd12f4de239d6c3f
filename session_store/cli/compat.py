"""Commands for event schemas and for readiness for ADK 2.x. None of them imports ADK."""

import io
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from session_store.cli.output import json_option, say, say_json
from session_store.errors import InvalidInputError
from session_store.terminal import printable

if TYPE_CHECKING:
    from session_store.compat.check_schema.report import Rejection, SchemaReport
    from session_store.compat.validate.files import FileFinding, FileTotals

_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _open(path: str) -> tuple[BinaryIO, str]:
    try:
        return click.open_file(path, "rb"), "<stdin>" if path == "-" else path  # type: ignore[return-value]
    except OSError as error:
        raise InvalidInputError(f"Cannot open {path}: {error.strerror}. Give a readable file.") from None


@click.command("schema")
@click.argument("kind", type=click.Choice(["event", "session"]), default="event")
@click.option("--draft", type=click.Choice(["2020-12", "07"]), default="2020-12", help="Use 07 for older gateways.")
@click.option("--openapi", is_flag=True, help="Print an OpenAPI 3.1 document, with both among its components.")
@click.option("--typescript", is_flag=True, help="Print the TypeScript types of both.")
def schema_command(kind: str, draft: str, openapi: bool, typescript: bool) -> None:
    """Print the JSON Schema of an event or a session.

    Example: session-store schema event --draft 07 > event.schema.json
    """
    from session_store.compat.schema.published import openapi_text, schema_text, typescript_text

    if openapi + typescript + (draft != "2020-12") > 1:
        raise click.UsageError("--openapi, --typescript and --draft each choose a form. Give one of them.")
    click.echo(openapi_text() if openapi else typescript_text() if typescript else schema_text(kind, draft), nl=False)


def _findings(files: tuple[str, ...], totals: "FileTotals") -> Iterator["FileFinding"]:
    from session_store.compat.validate.files import validate_file

    for path in files:
        binary, name = _open(path)
        with binary:
            text = io.TextIOWrapper(binary, encoding="utf-8-sig")
            yield from validate_file(text, name, totals)


@click.command("validate")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=_FILE)
@json_option
def validate_command(files: tuple[str, ...], as_json: bool) -> None:
    """Check events and sessions against the schema.

    A FILE holds one event or session, an array, JSON Lines or a captured SSE stream. Use - for standard
    input. Exits 1 if anything is invalid or unreadable. A stream's error frames are only reported.

    Example: session-store validate events.jsonl session.json
    """
    from session_store.compat.validate.files import FileTotals

    totals = FileTotals()
    if as_json:
        findings = [asdict(finding) for finding in _findings(files, totals)]
        say_json({"ok": totals.ok, **asdict(totals), "findings": findings})
    else:
        for found in _findings(files, totals):
            parts = [f"{found.file}:{found.line}", found.kind.replace("-", " "), found.pointer, found.message]
            say(": ".join(part for part in parts if part))
        checked = _count(totals.events, "event")
        checked += f" and {_count(totals.sessions, 'session')}" if totals.sessions else ""
        results = [f"{totals.invalid:,} invalid"]
        results += [f"{totals.unreadable:,} unreadable"] if totals.unreadable else []
        results += [_count(totals.error_frames, "error frame")] if totals.error_frames else []
        say(f"Checked {checked}: {', '.join(results)}.")
    click.get_current_context().exit(0 if totals.ok else 1)


def _rejection_lines(rejection: "Rejection", note: str = "") -> list[str]:
    return [
        f"{rejection.field or '(event)'}: {rejection.reason} ({_count(rejection.events, 'event')}){note}",
        f"    at {rejection.schema_pointer}",
    ]


def _schema_report_lines(report: "SchemaReport", fix: bool) -> Iterator[str]:
    for rejection in report.rejections:
        note = " - change this by hand" if not rejection.fixable else " - fixed" if fix else ""
        yield from _rejection_lines(rejection, note)
    if report.application_rules:
        yield "Not counted, since these rules are about your application's own data:"
        for rule in report.application_rules:
            yield from (f"  {line}" for line in _rejection_lines(rule))
    casings = " and ".join({"camel": "camelCase", "snake": "snake_case"}[name] for name in report.casings)
    spelling = f"{casings}, {'with' if report.nulls else 'without'} explicit nulls"
    yield f"Your schema rejects {report.rejected_events} of {report.events} ADK 2.x events ({spelling})."
    if not fix and any(rejection.fixable for rejection in report.rejections):
        yield "Add --fix to print a schema that accepts these fields."


@click.command("check-schema")
@click.argument("theirs", metavar="THEIRS.json", type=_FILE)
@click.option("--fix", is_flag=True, help="Print the fixed schema. The report goes to standard error.")
@click.option("--pointer", default="", help="Where the event's schema is in the file, such as /$defs/Event.")
@click.option(
    "--casing", type=click.Choice(["camel", "snake"]), help="The spelling of keys. Default: the schema's own."
)
@click.option(
    "--nulls/--no-nulls",
    default=None,
    help="Also try events whose unset fields are null. Default: if the schema allows those nulls.",
)
@click.option("--typescript", is_flag=True, help="Also try events from the TypeScript SDK.")
@json_option
def check_schema_command(
    theirs: str,
    fix: bool,
    pointer: str,
    casing: str | None,
    nulls: bool | None,
    typescript: bool,
    as_json: bool,
) -> None:
    """Show what your own JSON Schema rejects in real ADK 2.x events.

    Exits 1 if it rejects any, or with --fix if a rule is left to change by hand. No $ref is fetched.

    Example: session-store check-schema gateway.json --fix > gateway.fixed.json
    """
    from session_store.compat.check_schema.report import check_schema
    from session_store.compat.check_schema.user_schema import MAX_SCHEMA_BYTES, UserSchema

    binary, name = _open(theirs)
    with binary:
        schema = UserSchema(binary.read(MAX_SCHEMA_BYTES + 1), name, pointer)
    report = check_schema(schema, casing=casing, nulls=nulls, typescript=typescript)
    ok = all(fix and rejection.fixable for rejection in report.rejections)
    if as_json:
        say_json({"ok": ok} | {key: value for key, value in asdict(report).items() if fix or key != "fixed_schema"})
    else:
        for line in _schema_report_lines(report, fix):
            click.echo(printable(line), err=fix)
        if fix:
            say_json(report.fixed_schema)
    click.get_current_context().exit(0 if ok else 1)


@click.command("scan")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@json_option
def scan_command(paths: tuple[Path, ...], as_json: bool) -> None:
    """Find Python code that ADK 2.x breaks, without running it.

    Exits 1 on an error. Warnings alone exit 0.

    Example: session-store scan src/
    """
    from session_store.compat.scan.files import scan

    report = scan(paths)
    errors = sum(finding.severity == "error" for finding in report.findings)
    warnings = len(report.findings) - errors
    if as_json:
        say_json({"ok": not errors, "errors": errors, "warnings": warnings, **asdict(report)})
    else:
        for finding in report.findings:
            say(f"{finding.file}:{finding.line}: {finding.severity} [{finding.rule}] {finding.message}")
            say(f"    {finding.remedy}")
        scanned = f"{_count(report.files, 'file')}, {report.adk_files:,} with ADK code"
        say(f"Scanned {scanned}: {_count(errors, 'error')}, {_count(warnings, 'warning')}.")
    click.get_current_context().exit(1 if errors else 0)
