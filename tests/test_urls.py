"""The URLs that libpq, the managed providers and 1.x applications use."""

import socket
import ssl
from urllib.parse import urlencode

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from session_store.database.connect import open_database
from session_store.database.urls import parse_url, shown, with_schema
from session_store.errors import InvalidInputError
from tests import servers
from tests.support import KEY, said, texts

CLOUD_SQL = "/cloudsql/project:region:instance"
TWO_HOSTS = {"host": ["h1", "h2"], "port": [5432, 5433], "target_session_attrs": "read-write"}
VERIFIED = "postgresql://?" + urlencode(
    {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile}
)
UNCHECKED, CA_CHECKED, HOST_CHECKED = (ssl.CERT_NONE, False), (ssl.CERT_REQUIRED, False), (ssl.CERT_REQUIRED, True)
# Each URL, and some of what the driver gets. Nothing connects to these hosts.
FORMS = {
    "postgresql://u:p@h1:5432,h2:5433/d": TWO_HOSTS | {"user": "u", "password": "p", "database": "d"},
    "postgres://u:a,b%40@h1,h2:5433/d": TWO_HOSTS | {"password": "a,b@"},
    "postgresql://u:a,b/c@h/d": {"host": "h", "password": "a,b/c"},
    "store+postgresql://h1,h2:5433": TWO_HOSTS,
    "postgresql://u@/d?host=h1&host=h2:5433": TWO_HOSTS,
    "postgresql:///d?host=h1,h2&port=5432,5433": TWO_HOSTS,
    "postgresql:///d?host=h1,h2&port=6432": {"port": [6432, 6432]},
    "postgresql://[::1]:1,[::2]/d": {"host": ["::1", "::2"], "port": [1, 5432]},
    "postgresql://h1,h2/d?target_session_attrs=any": {"target_session_attrs": "any"},
    "postgresql+psycopg://u@h1,h2:5433/d": TWO_HOSTS | {"host": "h1,h2", "port": "5432,5433"},
    "postgresql://[::1]:5433/d": {"host": "::1", "port": 5433},
    "postgresql://%2Frun%2Fpostgresql/d": {"host": "/run/postgresql"},
    f"postgresql+psycopg2://u:p@/d?host={CLOUD_SQL}": {"host": CLOUD_SQL},
    f"postgresql+pg8000://u:p@/d?unix_sock={CLOUD_SQL}/.s.PGSQL.5433": {"host": CLOUD_SQL, "port": 5433},
    "postgresql://u@h/d?sslmode=require&channel_binding=require": {"dsn": VERIFIED},
    "postgresql://u@h/d?options=endpoint%3Dep-1": {"dsn": "postgresql://?options=endpoint%3Dep-1"},
    "postgres://u.ref@h:6543/d?pgbouncer=true&supa=base-pooler.x": {"statement_cache_size": 0},
    "postgresql://u@h/d?ssl=true": {"dsn": VERIFIED},
    "postgresql://u@h/d?ssl=true&sslmode=verify-full": {"dsn": VERIFIED},
    "postgresql+asyncpg://u@h/d?ssl=verify-ca": {"dsn": "postgresql://?sslmode=verify-ca"},
    "postgresql://u@h/d?statement_cache_size=0&command_timeout=2.5": {"command_timeout": 2.5},
    "postgresql+psycopg://u@h/d?ssl=1&gssencmode=require": {"sslmode": "verify-full", "gssencmode": "require"},
    "postgresql+psycopg://u@h/d?pgbouncer=1&keepalives=1": {"prepare_threshold": None, "keepalives": "1"},
    f"mysql+pymysql://u:p@/d?unix_socket={CLOUD_SQL}": {"unix_socket": CLOUD_SQL, "ssl": None},
    "mysql://u@h/d?ssl=false&charset=latin1": {"ssl": None, "charset": "utf8mb4"},
    "mysql://u@h/d?ssl=true": {"ssl": (ssl.CERT_REQUIRED, True)},
    "mysql://u@h/d?ssl-mode=REQUIRED": {"ssl": UNCHECKED},
    "mysql+mysqldb://u@h/d?ssl_mode=VERIFY_CA": {"ssl": CA_CHECKED},
    "mysql+mysqlconnector://u@h/d?ssl_verify_cert=true&ssl_disabled=false": {"ssl": CA_CHECKED},
    "mysql://u@h/d?useSSL=true&sslMode=VERIFY_IDENTITY": {"ssl": HOST_CHECKED},
    "mysql://u@h/d?sslaccept=strict": {"ssl": HOST_CHECKED},
    'mysql://u@h/d?ssl={"rejectUnauthorized":true}': {"ssl": HOST_CHECKED},
}
REFUSED = {
    "postgresql://u:secret@h1:x,h2/d": "HOST:PORT",
    "postgresql://u:secret@h1,/d": "HOST:PORT",
    "postgresql://u:x@secret,@h/d": "more than one '@'",
    "postgresql://u:secret@/d?host=a,b,c&port=1,2": "one for each",
    "postgresql://u:secret@h/d?gssencmode=require": "gssencmode.*psycopg",
    "postgresql://u:secret@h/d?require_auth=scram-sha-256": "require_auth.*psycopg",
    "postgresql://u:secret@h/d?sslcrldir=/crls": "sslcrldir.*psycopg",
    "postgresql://u:secret@h/d?sslrootcert=system&sslmode=require": "verify-full",
    "postgresql://u:secret@h/d?ssl=true&sslmode=disable": "contradicts",
    "postgresql://u:secret@h/d?pgbouncer=ture": "true or false",
    "postgresql://u:secret@h/d?keepalives_idle=soon": "whole number",
    "mysql://u:secret@h/d?ssl=ture": "true or false",
    "mysql://u:secret@h/d?ssl-mode=VERIFY": "VERIFY_IDENTITY",
    "mysql://u:secret@h/d?ssl=false&ssl_ca=/ca.pem": "both on and off",
    "mysql://u:secret@h/d?ssl_ca=/absent.pem": "cannot be loaded",
}


class Intercepted(Exception):
    pass


async def given_to_the_driver(url):
    engine = open_database(url).engine

    @sa.event.listens_for(engine.sync_engine, "do_connect")
    def intercept(dialect, record, positional, arguments):
        raise Intercepted(arguments)

    with pytest.raises(Intercepted) as caught:
        await engine.connect()
    [arguments] = caught.value.args
    context = arguments.get("ssl")
    return arguments | {"ssl": context and (context.verify_mode, context.check_hostname)}


@pytest.mark.parametrize("url", FORMS)
async def test_what_the_driver_gets(url):
    for spelling in (url, parse_url(url).render_as_string(hide_password=False)):
        arguments = await given_to_the_driver(spelling)
        assert {name: arguments[name] for name in FORMS[url]} == FORMS[url]


@pytest.mark.parametrize("url", REFUSED)
def test_what_cannot_be_honoured_is_refused(url):
    with pytest.raises(InvalidInputError, match=REFUSED[url]) as caught:
        ColumnSessionService(url)
    assert "secret" not in str(caught.value)


def test_messages_name_every_host_and_no_password():
    url = parse_url(with_schema("postgresql://u:secret@h1,h2:1/d?sslpassword=secret", "s"))
    assert shown(url) == "postgresql://u:***@/d?host=h1,h2&port=5432,1"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Only Linux has it")
async def test_keepalives_reach_asyncpgs_socket(postgresql_url):
    engine = open_database(f"{postgresql_url}?keepalives_idle=31&keepalives_count=4&tcp_user_timeout=9000").engine
    async with engine.connect() as connection:
        opened = (await connection.get_raw_connection()).driver_connection._transport.get_extra_info("socket")
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
        assert [opened.getsockopt(socket.IPPROTO_TCP, name) for name in names] == [31, 4, 9000]
        assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    await engine.dispose()


async def test_a_silent_host_does_not_hide_the_next(postgresql_url):
    url = sa.make_url(postgresql_url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = [f"127.0.0.1:{silent.getsockname()[1]}", f"{url.host}:{url.port}"]
        async with ColumnSessionService(url.set(query={"host": hosts, "connect_timeout": "1"})) as service:
            assert await service.get_session(**KEY) is None


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
@pytest.mark.parametrize("form", ["{dead},{live}/{name}", "/{name}?host={dead}&host={live}"])
async def test_a_list_of_hosts_leads_to_the_one_that_answers(postgresql_url, driver, form):
    url = sa.make_url(postgresql_url)
    hosts = form.format(dead=f"127.0.0.1:{servers.free_port()}", live=f"{url.host}:{url.port}", name=url.database)
    async with ColumnSessionService(f"postgresql+{driver}://{url.username}:{url.password or ''}@{hosts}") as service:
        await service.append_event(await service.create_session(**KEY), said("hi"))
        assert texts(await service.get_session(**KEY)) == ["hi"]
