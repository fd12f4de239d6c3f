"""Arguments that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click


def database_url(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command a `url` that carries the PostgreSQL schema, if one was named."""

    @click.argument("url", envvar="SESSION_STORE_URL")
    @click.option("--schema", metavar="NAME", help="The PostgreSQL schema of the tables.")
    @functools.wraps(command)
    def run(url: str, schema: str | None, **options: Any) -> Any:
        if schema:
            from session_store.storage.urls import with_schema

            url = with_schema(url, schema)
        return command(url, **options)

    return run
