"""Prints reports, with control characters escaped so that stored text cannot act on the terminal."""

import json
from typing import Any

import click

from session_store.events.infinity import finite
from session_store.terminal import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
credentials_option = click.option("--show-credentials", is_flag=True, help="Do not mask tokens, keys and passwords.")


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(report: Any) -> None:
    """In ASCII, so that no stored control character reaches the terminal."""
    click.echo(finite(json.dumps(report, indent=2)))


def say_table(headings: list[str], rows: list[list[Any]]) -> None:
    """Aligns the columns, and shortens no cell, so that an id can be copied from it."""
    from rich.cells import cell_len

    lines = [["" if cell is None else printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.echo("  ".join(padded).rstrip())


def say_page(headings: list[str], rows: list[list[Any]], next_cursor: str | None) -> None:
    say_table(headings, rows)
    if next_cursor:
        say(f"More: repeat with --cursor {next_cursor}")


def say_counts(counts: dict[str, int], sentence: str, as_json: bool, err: bool = False) -> None:
    if as_json:
        say_json(counts)
    else:
        click.echo(sentence.format_map({name: f"{number:,}" for name, number in counts.items()}), err=err)
