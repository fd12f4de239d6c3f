"""Turns the parameters of a PostgreSQL URL, which are libpq's, into what each driver takes."""

import functools
import os
import ssl
import uuid
from typing import Any
from urllib.parse import urlencode

import sqlalchemy as sa

from session_store.database.base import CONNECT_TIMEOUT_SECONDS
from session_store.database.postgresql import asyncpg_connect
from session_store.database.urls import is_on, last_values, require_as_strict

# An execution option of the engine.
BEHIND_PGBOUNCER = "session_store_behind_pgbouncer"
_ENCRYPTING_MODES = ("require", "verify-ca", "verify-full")
_MODES = ("disable", "allow", "prefer", *_ENCRYPTING_MODES)
# asyncpg understands these in a DSN, but not as the keywords that SQLAlchemy makes of them.
_IN_ASYNCPG_DSN = (
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "sslcrl",
    "sslpassword",
    "sslnegotiation",
    "ssl_min_protocol_version",
    "ssl_max_protocol_version",
    "application_name",
    "options",
    "service",
    "dbname",
)
_ASYNCPG_NUMBERS = {"command_timeout": float, "statement_cache_size": int, "max_cached_statement_lifetime": int}
# asyncpg lacks these. Each is listed with the values that ask for nothing more than it does anyway.
_ONLY_IN_LIBPQ = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),
    "sslsni": ("1",),
    "sslcrldir": (),
    "require_auth": (),
    "requirepeer": (),
    "hostaddr": (),
    "load_balance_hosts": ("disable",),
}


def for_psycopg(url: sa.URL, options: dict[str, Any]) -> sa.URL:
    query, arguments = _for_any_driver(url, binds_channels=True), options["connect_args"]
    if "connect_timeout" not in query:
        arguments.setdefault("connect_timeout", CONNECT_TIMEOUT_SECONDS)
    if _behind_pgbouncer(query, options):
        arguments.setdefault("prepare_threshold", None)
    # Any other encoding could not carry all of the users' text.
    return url.set(query=query | {"client_encoding": "utf8"})


def for_asyncpg(url: sa.URL, options: dict[str, Any]) -> sa.URL:
    query, arguments = _for_any_driver(url, binds_channels=False), options["connect_args"]
    _drop_what_asyncpg_lacks(query)
    arguments.setdefault("timeout", float(query.pop("connect_timeout", CONNECT_TIMEOUT_SECONDS)) or None)
    for name in query.keys() & _ASYNCPG_NUMBERS:
        arguments.setdefault(name, _ASYNCPG_NUMBERS[name](query.pop(name)))
    # The statements for many keys are longer than asyncpg keeps prepared by default.
    arguments.setdefault("max_cacheable_statement_size", 2**17)
    if _behind_pgbouncer(query, options):
        arguments.setdefault("statement_cache_size", 0)
        arguments.setdefault("prepared_statement_cache_size", 0)
        arguments.setdefault("prepared_statement_name_func", lambda: f"store_{uuid.uuid4().hex}")
    if name := query.pop("fallback_application_name", ""):
        query.setdefault("application_name", name)
    if libpq := {name: query.pop(name) for name in _IN_ASYNCPG_DSN if name in query}:
        if "dsn" in arguments:
            raise ValueError(f"the dsn in connect_args would override its {min(libpq)}. Give only one of the two")
        if "ssl" in arguments and any("ssl" in name for name in libpq):
            require_as_strict(arguments["ssl"])
        arguments.setdefault("dsn", f"postgresql://?{urlencode(libpq)}")
    connect = functools.partial(asyncpg_connect.connect, asyncpg_connect.take_socket_options(query))
    arguments.setdefault("async_creator_fn", connect)
    return url.set(query=query)


def _for_any_driver(url: sa.URL, *, binds_channels: bool) -> dict[str, str]:
    query = last_values(url)
    query.pop("client_encoding", None)
    query.pop("supa", None)  # Supabase's label for where the URL was copied from.
    if "timeout" in query:
        query.setdefault("connect_timeout", query.pop("timeout"))
    # `ssl=true` checks the certificate in JDBC and in asyncpg. Without channel binding, only that check gives the same
    # protection. Neon puts `channel_binding=require` into every URL, so it is not refused.
    must_verify = query.get("ssl") not in (None, *_MODES) and is_on("ssl", query["ssl"])
    for name in ("ssl", "requiressl"):
        if name in query:
            _merge_into_sslmode(query, name, query.pop(name))
    if not binds_channels and query.get("channel_binding") == "require":
        del query["channel_binding"]
        query["sslmode"], must_verify = "verify-full", True
    if must_verify and query["sslmode"] != "verify-ca":
        query["sslmode"] = "verify-full"
        if not (
            query.keys() & {"sslrootcert", "service"}
            or os.environ.get("PGSSLROOTCERT")
            or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
        ):
            query["sslrootcert"] = "system"
    if query.get("sslrootcert") == "system":
        if query.setdefault("sslmode", "verify-full") != "verify-full":
            raise ValueError("sslrootcert=system needs sslmode=verify-full, as anyone can get a public certificate")
        # asyncpg takes only a file, and psycopg's wheel has an OpenSSL of its own that may look elsewhere.
        query["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
    return query


def _merge_into_sslmode(query: dict[str, str], name: str, value: str) -> None:
    """`ssl=` holds a mode in asyncpg's URLs, and a switch in JDBC's."""
    if value in _MODES:
        agreeing: tuple[str, ...] = (value,)
    else:
        agreeing = _ENCRYPTING_MODES if is_on(name, value) else ("disable", "allow", "prefer")
    if query.setdefault("sslmode", agreeing[0]) not in agreeing:
        raise ValueError(f"{name}= contradicts sslmode=. Keep only sslmode")


def _behind_pgbouncer(query: dict[str, str], options: dict[str, Any]) -> bool:
    if pooled := is_on("pgbouncer", str(options.pop("pgbouncer", query.pop("pgbouncer", False)))):
        options["execution_options"] = {**options.get("execution_options", {}), BEHIND_PGBOUNCER: True}
    return pooled


def _drop_what_asyncpg_lacks(query: dict[str, str]) -> None:
    if query.get("sslrootcert") == "system":
        raise ValueError("this system has no file of trusted certificates. Name one in sslrootcert or SSL_CERT_FILE")
    for name, harmless in _ONLY_IN_LIBPQ.items():
        if name in query and query.pop(name) not in harmless:
            raise ValueError(f"asyncpg cannot honour this {name}. Install psycopg, and use postgresql+psycopg://")
