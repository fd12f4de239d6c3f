"""Reads database URLs as people have them, and shows them without secrets."""

import configparser
import re
import ssl
from urllib.parse import unquote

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
# SQLAlchemy's parser takes one host and one port, so libpq's list is cut out before it sees the URL.
_HOST_LIST = re.compile(
    r"(?P<before>(?:store\+)?postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@|(?![^?]*@)))(?P<hosts>[^/?@]*,[^/?@]*)(?P<after>[/?].*)?"
)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>.+)\]|(?P<name>[^:]*))(?::(?P<port>[^:]*))?")
_SOCKET_FILE = re.compile(r"(?P<folder>.+)/\.s\.PGSQL\.(?P<port>\d+)")
_POSTGRESQL_PORT = "5432"
SCHEMES = [
    "postgres",
    *_ASYNC_DRIVERS,
    *(f"{backend}+{driver}" for backend, drivers in _ASYNC_DRIVERS.items() for driver in drivers),
]


def parse_url(given: str | sa.URL) -> sa.URL:
    """The URL with an async driver. Errors never quote it: a malformed one hides its password anywhere."""
    try:
        url = _read(given.strip()) if isinstance(given, str) else sa.make_url(given)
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
    if any(re.search("encryption.?key|store.?key", name, re.IGNORECASE) for name in url.query):
        raise InvalidInputError("Keys do not belong in a URL, which others may see. Set SESSION_STORE_KEYS.")
    if backend == "sqlite" and (url.host or url.username):
        raise InvalidInputError("A SQLite URL has no host. Write sqlite:///relative.db or sqlite:////absolute.db.")
    if backend != "sqlite" and ("@" in f"{url.host}{url.database}" or _SECOND_AT.search(str(given))):
        raise InvalidInputError("The database URL has more than one '@'. Write '%40' for the one in the password.")
    url = url.set(drivername=f"{backend}+{driver if driver in drivers else drivers[0]}")
    return _with_hosts_in_one_form(url) if backend == "postgresql" else url


def _read(text: str) -> sa.URL:
    if listed := _HOST_LIST.fullmatch(text):
        return sa.make_url(listed["before"] + (listed["after"] or "")).set(host=listed["hosts"])
    return sa.make_url(text)


def _with_hosts_in_one_form(url: sa.URL) -> sa.URL:
    """Lists and sockets become `?host=h1,h2&port=p1,p2`, which SQLAlchemy reads for every driver."""
    query = url.normalized_query
    in_query = query.get("unix_sock") or query.get("host")
    entries = ",".join(in_query or [unquote(url.host or "")]).split(",")
    if not in_query and len(entries) == 1 and not entries[0].startswith("/"):
        return url
    ports = ",".join(query.get("port") or [str(url.port or "")]).split(",")
    ports *= len(entries) if len(ports) == 1 else 1
    if len(ports) != len(entries):
        raise InvalidInputError("The database URL must give one port for all hosts, or one for each.")
    hosts, ports = map(list, zip(*map(_address, entries, ports), strict=True))
    if not all(hosts) or not all(port.isdecimal() for port in ports if port):
        raise InvalidInputError("The database URL's hosts are malformed. Write them as HOST:PORT,HOST:PORT.")
    kept = dict(url.difference_update_query(["unix_sock", "port"]).query, host=",".join(hosts))
    if len(hosts) > 1:
        kept.setdefault("target_session_attrs", "read-write")
    if len(hosts) > 1 or ports[0]:
        kept["port"] = ",".join(port or _POSTGRESQL_PORT for port in ports)
    return sa.URL.create(url.drivername, url.username, url.password, database=url.database, query=kept)


def _address(entry: str, default_port: str) -> tuple[str, str]:
    if file := _SOCKET_FILE.fullmatch(entry):
        return file["folder"], file["port"]
    # A socket's folder may hold colons, as Cloud SQL's does.
    if not entry.startswith("/") and (parts := _HOST_AND_PORT.fullmatch(entry)):
        return parts["ipv6"] or parts["name"], parts["port"] or default_port
    return entry, default_port


def with_schema(url: str, schema: str) -> str:
    return parse_url(url).update_query_dict({"schema": schema}).render_as_string(hide_password=False)


def last_values(url: sa.URL) -> dict[str, str]:
    """The URL's parameters. Of a repeated one the last counts, as in libpq."""
    return {name: values[-1] for name, values in url.normalized_query.items()}


def is_on(name: str, value: str) -> bool:
    """Reads a parameter that is a switch. A mistyped value must not pass for "off"."""
    if (on := configparser.ConfigParser.BOOLEAN_STATES.get(value.lower())) is None:
        raise ValueError(f"{name} must be true or false")
    return on


def require_as_strict(given: object) -> None:
    """For an `ssl` in `connect_args`, which takes the place of the URL's TLS parameters and must not weaken them."""
    if not (isinstance(given, ssl.SSLContext) and given.check_hostname):
        raise ValueError("the ssl in connect_args would override its TLS parameters. Give only one of the two")


def shown(url: sa.URL) -> str:
    """The URL for messages: without the password, and with only the hosts of the query, which may hold one."""
    address = "&".join(f"{name}={value}" for name in ("host", "port") for value in url.normalized_query.get(name, ()))
    bare = url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
    return f"{bare}?{address}" if address else bare
