"""Reads database URLs as people have them, and shows them without secrets."""

import re

import sqlalchemy as sa

from session_store.errors import InvalidInputError

_ASYNC_DRIVERS = {
    "sqlite": ("aiosqlite",),
    "postgresql": ("asyncpg", "psycopg", "psycopg_async"),
    "mysql": ("aiomysql", "asyncmy"),
    "mariadb": ("aiomysql", "asyncmy"),
}
# A 1.x application's URL may name one of these; it means the same database.
_SYNC_DRIVERS = {
    "",
    "pysqlite",
    "psycopg2",
    "pg8000",
    "pymysql",
    "mysqldb",
    "mysqlconnector",
    "mariadbconnector",
}
# A password with a bare '@'. What follows that would be taken for the host, and shown in messages.
_SECOND_AT = re.compile(r"://[^:/]*:[^@]*@[^=]*@")
SCHEMES = [
    "postgres",
    *_ASYNC_DRIVERS,
    *(f"{backend}+{driver}" for backend, drivers in _ASYNC_DRIVERS.items() for driver in drivers),
]


def parse_url(given: str | sa.URL) -> sa.URL:
    """The URL with an async driver. Errors never quote it: a malformed one hides its password anywhere."""
    try:
        url = sa.make_url(given.strip() if isinstance(given, str) else given)
    except (sa.exc.ArgumentError, ValueError):
        raise InvalidInputError(
            "The database URL is malformed. Write it as sqlite:///FILE or postgresql://USER:PASSWORD@HOST:PORT/NAME."
        ) from None
    backend, _, driver = url.drivername.removeprefix("store+").partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    if backend not in _ASYNC_DRIVERS:
        raise InvalidInputError(f"The database URL names {backend!r}. Use one of: {', '.join(_ASYNC_DRIVERS)}.")
    drivers = _ASYNC_DRIVERS[backend]
    if driver not in drivers and driver not in _SYNC_DRIVERS:
        raise InvalidInputError(f"The database URL names the driver {driver!r}. Leave it out, or use {drivers[0]}.")
    if backend == "sqlite" and (url.host or url.username):
        raise InvalidInputError("A SQLite URL has no host. Write sqlite:///relative.db or sqlite:////absolute.db.")
    if backend != "sqlite" and ("@" in f"{url.host}{url.database}" or _SECOND_AT.search(str(given))):
        raise InvalidInputError("The database URL has more than one '@'. Write '%40' for the one in the password.")
    return url.set(drivername=f"{backend}+{driver if driver in drivers else drivers[0]}")


def with_schema(url: str, schema: str) -> str:
    return parse_url(url).update_query_dict({"schema": schema}).render_as_string(hide_password=False)


def shown(url: sa.URL) -> str:
    """The URL for messages: without the password, and without the query, which may hold `password=`."""
    return url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
