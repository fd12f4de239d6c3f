"""Arguments and options that several commands share."""

import datetime
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import click

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
app_option = click.option("--app", "app_name", metavar="NAME", help="Only this app.")
user_option = click.option("--user", "user_id", metavar="ID", help="Only this user.")
visible_rows_option = click.option(
    "--visible-rows-only", is_flag=True, help="Go on even if row-level security may hide rows from this role."
)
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
    """Like `database_url`, with a `file` after it. Parsed here, as Click cannot make a first argument optional."""

    @click.argument("arguments", nargs=-1, metavar="URL FILE")
    @_schema_option
    @functools.wraps(command)
    def run(arguments: tuple[str | None, ...], schema: str | None, **options: Any) -> Any:
        url, file, *rest = (
            (os.environ.get("SESSION_STORE_URL"), *arguments) if len(arguments) == 1 else (*arguments, None, None)
        )
        if not url or not file or any(rest) or "://" in file:
            raise click.UsageError("Name the database's URL and then a file. The URL may come from SESSION_STORE_URL.")
        return command(_in_schema(url, schema), file, **options)

    return run


def parse_age(context: click.Context, parameter: click.Parameter, text: str | None) -> datetime.timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhdw])", text)):
        raise click.BadParameter("write a number and s, m, h, d or w, such as 90d.")
    return datetime.timedelta(seconds=float(found[1]) * _SECONDS[found[2]])


def page_options(command: Callable[..., Any]) -> Callable[..., Any]:
    limit = click.option("--limit", type=int, default=100, show_default=True, help="How many to list at most.")
    return limit(click.option("--cursor", help="List the next page. The previous page prints this value.")(command))


def session_options(command: Callable[..., Any]) -> Callable[..., Any]:
    app = click.option("--app", "app_name", metavar="NAME", required=True, help="The session's app.")
    user = click.option("--user", "user_id", metavar="ID", required=True, help="The session's user.")
    session = click.option("--session", "session_id", metavar="ID", required=True, help="The session.")
    return app(user(session(command)))
