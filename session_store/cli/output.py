"""Printing that keeps stored text as text."""

import json
from typing import Any

import click

from session_store.events.infinity import finite
from session_store.terminal import printable as printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
credentials_option = click.option("--show-credentials", is_flag=True, help="Do not mask tokens, keys and passwords.")


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(report: Any) -> None:
    """In ASCII, so that no stored control character reaches the terminal."""
    click.echo(finite(json.dumps(report, indent=2)))


def say_table(headings: list[str], rows: list[list[Any]]) -> None:
    """Aligned, and never cut: an id has to survive copy and paste."""
    from rich.cells import cell_len

    lines = [["" if cell is None else printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.echo("  ".join(padded).rstrip())
