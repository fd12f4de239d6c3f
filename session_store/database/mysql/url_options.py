"""Turns the parameters of a MySQL URL into what the drivers take. Each client spells TLS in its own way."""

import enum
import functools
import ssl
from typing import Any

import sqlalchemy as sa

from session_store.database.base import CONNECT_TIMEOUT_SECONDS
from session_store.database.mysql.connecting import connect
from session_store.database.urls import is_on, last_values, require_as_strict


class TlsMode(enum.IntEnum):
    """The `mysql` client's `--ssl-mode`, weakest first."""

    DISABLED = enum.auto()
    PREFERRED = enum.auto()
    REQUIRED = enum.auto()
    VERIFY_CA = enum.auto()
    VERIFY_IDENTITY = enum.auto()


# Names are in lower case, without `-` and `_`. Each switch means one mode when it is on, and another when off.
_SWITCHES = {
    "ssl": (TlsMode.REQUIRED, TlsMode.DISABLED),
    "usessl": (TlsMode.REQUIRED, TlsMode.DISABLED),
    "requiressl": (TlsMode.REQUIRED, None),
    "ssldisabled": (TlsMode.DISABLED, None),
    "tls": (TlsMode.VERIFY_IDENTITY, TlsMode.DISABLED),
    "sslverifycert": (TlsMode.VERIFY_CA, TlsMode.REQUIRED),
    "sslverifyidentity": (TlsMode.VERIFY_IDENTITY, TlsMode.REQUIRED),
    "sslcheckhostname": (TlsMode.VERIFY_IDENTITY, TlsMode.REQUIRED),
}
# PlanetScale's URLs for Prisma and Node.
_STRICT_SPELLINGS = (("sslaccept", "strict"), ("ssl", '{"rejectUnauthorized":true}'))
_FILES_AND_CIPHERS = ("sslca", "sslcapath", "sslcert", "sslkey", "sslcipher")
_TLS_NAMES = {*_SWITCHES, *_FILES_AND_CIPHERS, "sslmode", "sslaccept"}


def configure(url: sa.URL, options: dict[str, Any]) -> sa.URL:
    if not url.database:
        raise ValueError("it names no database")
    query, arguments = last_values(url), options["connect_args"]
    if "connect_timeout" not in query:
        arguments.setdefault("connect_timeout", CONNECT_TIMEOUT_SECONDS)
    # REPEATABLE READ would lock the gaps between keys, and writers of different sessions would deadlock.
    options.setdefault("isolation_level", "READ COMMITTED")
    # A `Connection` rolls back by itself when it closes. The pool's ROLLBACK would be a round trip after each commit.
    options.setdefault("pool_reset_on_return", None)
    _configure_tls(query, arguments, url.get_driver_name())
    return url.set(query=query | {"charset": "utf8mb4"})


def _configure_tls(query: dict[str, str], arguments: dict[str, Any], driver: str) -> None:
    settings = _take_tls_settings(query)
    if isinstance(arguments.get("ssl"), dict) and driver == "aiomysql":  # PyMySQL's form, which asyncmy reads itself.
        arguments |= {f"ssl_{name}": value for name, value in arguments["ssl"].items()} | {"ssl": True}
    if isinstance(arguments.get("ssl"), ssl.SSLContext | dict):
        if settings:
            require_as_strict(arguments["ssl"])
        mode = TlsMode.REQUIRED
    else:
        settings |= _take_tls_settings(arguments)
        if (mode := _mode(settings)) is not TlsMode.DISABLED:
            arguments["ssl"] = _context(mode, settings)
    arguments.setdefault("async_creator_fn", functools.partial(connect, driver, mode is TlsMode.PREFERRED))


def _take_tls_settings(given: dict[str, Any]) -> dict[str, str]:
    plain = {name: name.lower().replace("-", "").replace("_", "") for name in given}
    taken = {plain[name]: given.pop(name) for name in plain if plain[name] in _TLS_NAMES}
    return {name: str(value) for name, value in taken.items() if value is not None}


def _mode(settings: dict[str, str]) -> TlsMode:
    """The strictest that any setting asks for. `ssl=true` or a CA checks the host too, unless a level is named."""
    asked = {name: mode for name, value in settings.items() if (mode := _mode_asked_by(name, value))}
    has_ca = bool(settings.keys() & {"sslca", "sslcapath"})
    modes = set(asked.values())
    names_a_level = asked.keys() & {"sslmode", "sslverifycert", "sslverifyidentity", "sslcheckhostname"}
    if (has_ca or TlsMode.REQUIRED in (asked.get("ssl"), asked.get("usessl"))) and not names_a_level:
        modes.add(TlsMode.VERIFY_IDENTITY)
    elif has_ca:
        modes.add(TlsMode.VERIFY_CA)
    if TlsMode.DISABLED in modes and len(modes) > 1:
        raise ValueError("its parameters turn TLS both on and off")
    return max(modes, default=TlsMode.DISABLED)


def _mode_asked_by(name: str, value: str) -> TlsMode | None:
    if (name, value) in _STRICT_SPELLINGS:
        return TlsMode.VERIFY_IDENTITY
    if name in _SWITCHES:
        when_on, when_off = _SWITCHES[name]
        return when_on if is_on(name, value) else when_off
    if name in _FILES_AND_CIPHERS:
        return TlsMode.REQUIRED
    if (mode := TlsMode.__members__.get(value.upper().replace("-", "_"))) is None:
        raise ValueError(f"{name} has an unknown value. Write ssl-mode= with one of: {', '.join(TlsMode.__members__)}")
    return mode


def _context(mode: TlsMode, settings: dict[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode is TlsMode.VERIFY_IDENTITY
    try:
        if mode < TlsMode.VERIFY_CA:
            context.verify_mode = ssl.CERT_NONE
        elif settings.keys() & {"sslca", "sslcapath"}:
            context.load_verify_locations(settings.get("sslca"), settings.get("sslcapath"))
        else:
            context.load_default_certs()
        if settings.keys() & {"sslcert", "sslkey"}:
            context.load_cert_chain(settings.get("sslcert", ""), settings.get("sslkey"))
        if "sslcipher" in settings:
            context.set_ciphers(settings["sslcipher"])
    except OSError as error:
        raise ValueError(f"its ssl_ca, ssl_cert, ssl_key or ssl_cipher cannot be loaded: {error}") from None
    return context
