"""Arguments that several commands share."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

_schema_option = click.option("--schema", metavar="NAME", help="The PostgreSQL schema of the tables.")


def _in_schema(url: str, schema: str | None) -> str:
    from session_store.database.urls import with_schema

    return with_schema(url, schema) if schema else url


def database_url(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command a `url` that carries the PostgreSQL schema, if one was named."""

    @click.argument("url", envvar="SESSION_STORE_URL")
    @_schema_option
    @functools.wraps(command)
    def run(url: str, schema: str | None, **options: Any) -> Any:
        return command(_in_schema(url, schema), **options)

    return run


def database_url_and_file(command: Callable[..., Any]) -> Callable[..., Any]:
    """As `database_url`, with a `file` after it. Click itself cannot leave out the first of two arguments."""

    @click.argument("arguments", nargs=-1, metavar="URL FILE")
    @_schema_option
    @functools.wraps(command)
    def run(arguments: tuple[str | None, ...], schema: str | None, **options: Any) -> Any:
        url, file, *rest = (
            (os.environ.get("SESSION_STORE_URL"), *arguments) if len(arguments) == 1 else (*arguments, None, None)
        )
        if not url or not file or any(rest) or "://" in file:
            raise click.UsageError("Name the database's URL and then a file. SESSION_STORE_URL can stand for the URL.")
        return command(_in_schema(url, schema), file, **options)

    return run
