"""The commands that list and dismiss interrupts."""

import dataclasses
import datetime
import json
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
from session_store.cli.output import credentials_option, json_option, say, say_counts, say_json, say_page
from session_store.cli.spreadsheets import spreadsheet
from session_store.terminal import as_time, shortened

if TYPE_CHECKING:
    from session_store.operations import Interrupt

_MESSAGE_CHARACTERS = 80
_CSV_COLUMNS = (
    *("answered_utc", "answered_by", "status", "answer", "reason", "outcome", "message", "payload", "asked_utc"),
    *("app_name", "user_id", "session_id", "node_path", "kind", "id", "event_id", "invocation_id", "run"),
)
_node_option = click.option("--node", metavar="NAME", help="Only at this node: its name, or its whole path.")
_kind_option = click.option(
    "--kind", type=click.Choice(["input", "confirmation", "auth", "tool"]), help="Only this kind."
)


def _masked(interrupt: "Interrupt") -> "Interrupt":
    from session_store.operations.masking import masked

    fields = {name: getattr(interrupt, name) for name in ("message", "payload", "response_schema", "answer", "reason")}
    return dataclasses.replace(interrupt, **masked(fields))


@click.command("pending")
@database_url
@app_option
@user_option
@click.option("--session", "session_id", metavar="ID", help="Only this session.")
@_node_option
@_kind_option
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those at least this old, such as 2h.")
@click.option("--answered", is_flag=True, help="List the answers and the dismissals instead, as `decisions` does.")
@click.option("--count", is_flag=True, help="Print only how many there are.")
@page_options
@credentials_option
@json_option
def pending_command(url: str, count: bool, show_credentials: bool, as_json: bool, **filters: Any) -> None:
    """List the interrupts that wait for a human, oldest first.

    Example: session-store pending --app shop --older-than 2h sqlite:///sessions.db
    """
    if count:
        del filters["limit"], filters["cursor"]
        total = on_store(url, lambda service, operations: operations.count_interrupts(service, **filters))
        say_counts({"count": total}, str(total), as_json)
        return
    _print_page(url, filters, show_credentials, as_json)


def _print_page(url: str, filters: dict[str, Any], show_credentials: bool, as_json: bool) -> None:
    page = on_store(url, lambda service, operations: operations.list_interrupts(service, **filters))
    items: list[Any] = page.items if show_credentials else list(map(_masked, page.items))
    if as_json:
        say_json({"interrupts": list(map(dataclasses.asdict, items)), "next_cursor": page.next_cursor})
        return
    headings = ["asked", "app", "user", "session", "kind", "node", "interrupt", "message"]
    headings += ["status", "at", "by", "answer", "outcome"] if filters["answered"] else ["deadline", "error"]
    rows = []
    for each in items:
        message = shortened(each.message or each.name or "", _MESSAGE_CHARACTERS)
        key = each.app_name, each.user_id, each.session_id
        rows.append([as_time(each.timestamp), *key, each.kind, each.node_path, each.id, message])
        if filters["answered"]:
            answer = shortened(json.dumps(each.answer, ensure_ascii=False), _MESSAGE_CHARACTERS)
            rows[-1] += [each.status, as_time(each.answer_time), each.answered_by, answer, each.outcome]
        else:
            rows[-1] += [each.deadline and as_time(each.deadline), each.error]
    say_page(headings, rows, page.next_cursor)


def _parse_time(context: click.Context, parameter: click.Parameter, text: str | None) -> datetime.datetime | None:
    try:
        moment = None if text is None else datetime.datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter("write a date or a time, such as 2026-11-01 or 2026-11-01T00:00+01:00.") from None
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC))


@click.command("decisions")
@database_url
@app_option
@user_option
@click.option("--session", "session_id", metavar="ID", help="Only this session.")
@_node_option
@_kind_option
@click.option("--by", "answered_by", metavar="NAME", help="Only this approver's, or with `deadline` the deadlines'.")
@click.option("--since", metavar="TIME", callback=_parse_time, help="From this time on. Without an offset it is UTC.")
@click.option("--until", metavar="TIME", callback=_parse_time, help="Before this time.")
@click.option("--failed", is_flag=True, help="Only those whose run has failed or was given up.")
@click.option("--csv", "as_csv", is_flag=True, help="Print all of them, and not one page, for a spreadsheet.")
@page_options
@credentials_option
@json_option
def decisions_command(url: str, show_credentials: bool, as_csv: bool, as_json: bool, **filters: Any) -> None:
    """List who answered what, when, and what came of it.

    Example: session-store decisions --app shop --since 2026-11-01 --until 2026-12-01 sqlite:///sessions.db
    """
    filters["answered"] = True
    if not as_csv:
        return _print_page(url, filters, show_credentials, as_json)
    is_given = click.get_current_context().get_parameter_source("limit") is not click.core.ParameterSource.DEFAULT
    if as_json or is_given or filters["cursor"]:
        raise click.UsageError("--csv prints every decision. Leave out --json, --limit and --cursor.")

    async def write(service: Any, operations: Any) -> None:
        page = await operations.list_interrupts(service, **filters)
        with spreadsheet(_CSV_COLUMNS) as add_row:
            while True:
                for each in page.items if show_credentials else map(_masked, page.items):
                    add_row(_csv_row(each))
                if page.next_cursor is None:
                    return
                page = await operations.list_interrupts(service, **filters | {"cursor": page.next_cursor})

    on_store(url, write)


def _csv_row(each: "Interrupt") -> list[object]:
    def as_json(value: Any) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False)

    cells = vars(each) | {"payload": as_json(each.payload), "answer": as_json(each.answer)}
    cells |= {"asked_utc": as_time(each.timestamp)[:-1], "answered_utc": as_time(each.answer_time or 0)[:-1]}
    return [cells[name] for name in _CSV_COLUMNS]


@click.command("dismiss")
@database_url
@session_options
@click.option("--interrupt", "interrupt_id", metavar="ID", required=True, help="The interrupt, as `pending` lists it.")
@click.option("--reason", metavar="TEXT", help="Stored as the interrupt's error. The agent's model may read it.")
@click.option("--by", "answered_by", metavar="NAME", help="Who dismisses it, for the record.")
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
