"""The commands that list and dismiss interrupts."""

import dataclasses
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
from session_store.terminal import as_time, shortened

if TYPE_CHECKING:
    from session_store.operations import Interrupt

_MESSAGE_CHARACTERS = 80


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
@click.option("--older-than", metavar="AGE", callback=parse_age, help="Only those at least this old, such as 2h.")
@click.option("--answered", is_flag=True, help="List the answered and the dismissed ones instead.")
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
    page = on_store(url, lambda service, operations: operations.list_interrupts(service, **filters))
    items: list[Any] = page.items if show_credentials else list(map(_masked, page.items))
    if as_json:
        say_json({"interrupts": list(map(dataclasses.asdict, items)), "next_cursor": page.next_cursor})
        return
    headings = ["asked", "app", "user", "session", "kind", "node", "interrupt", "message"]
    headings += ["status", "at", "answer"] if filters["answered"] else []
    rows = []
    for each in items:
        message = shortened(each.message or each.name or "", _MESSAGE_CHARACTERS)
        key = each.app_name, each.user_id, each.session_id
        rows.append([as_time(each.timestamp), *key, each.kind, each.node_path, each.id, message])
        if filters["answered"]:
            answer = shortened(json.dumps(each.answer, ensure_ascii=False), _MESSAGE_CHARACTERS)
            rows[-1] += [each.status, as_time(each.answer_time), answer]
    say_page(headings, rows, page.next_cursor)


@click.command("dismiss")
@database_url
@session_options
@click.option("--interrupt", "interrupt_id", metavar="ID", required=True, help="The interrupt, as `pending` lists it.")
@click.option("--reason", metavar="TEXT", help="Stored as the interrupt's error. The agent's model may read it.")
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
