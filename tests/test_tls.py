"""Servers that take only TLS, and the parameters that need a server of their own."""

import asyncio
import os
import shutil
import ssl
import types

import aiomysql
import asyncpg
import pytest

from session_store import ColumnSessionService
from session_store.database.mysql import connecting
from session_store.errors import DatabaseError, DependencyError, InvalidInputError
from tests import servers
from tests.conftest import needing_a_server
from tests.support import said, texts

each_postgresql_driver = pytest.mark.parametrize("driver", ["postgresql+asyncpg", "postgresql+psycopg"])
each_mysql_driver = pytest.mark.parametrize("driver", ["mysql+aiomysql", "mysql+asyncmy"])
CLIENT_CERTIFICATE = "sslcert={files}/certified.crt&sslkey={files}/certified.key"


def for_clients(server, files):
    """Fills in URLs. The files are copied, as libpq wants a key that only its user can read."""
    for name in ("server.crt", "certified.crt", "certified.key"):
        shutil.copy(server.folder / name, files)
    return lambda text: text.format(port=server.port, socket=server.folder, files=files)


@pytest.fixture(scope="module")
def postgresql(tmp_path_factory):
    with needing_a_server(), servers.TlsPostgres() as server:
        roles = [
            "SET password_encryption = 'scram-sha-256'",
            "CREATE USER certified SUPERUSER",
            "CREATE USER ann SUPERUSER PASSWORD 'pw'",
        ]
        asyncio.run(servers.sql(server.url, *roles))
        files = tmp_path_factory.mktemp("postgresql")
        (files / "pgpass").write_text("*:*:*:ann:pw\n")
        os.chmod(files / "pgpass", 0o600)
        (files / "services").write_text(f"[shop]\nhost=127.0.0.1\nport={server.port}\nuser=postgres\ndbname=postgres\n")
        yield for_clients(server, files)


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    with needing_a_server(), servers.TlsMySQL() as server:
        user = ["CREATE USER certified@localhost REQUIRE X509", "GRANT ALL ON shop.* TO certified@localhost"]
        by_socket = f"mysql://root@/mysql?unix_socket={server.folder}/socket"
        asyncio.run(servers.sql(by_socket, "CREATE DATABASE shop", *user))
        yield for_clients(server, tmp_path_factory.mktemp("mysql"))


async def converse(url, **options):
    async with ColumnSessionService(url, **options) as service:
        session = await service.create_session(app_name="a", user_id="u")
        await service.append_event(session, said("📦"))
        assert texts(await service.get_session(app_name="a", user_id="u", session_id=session.id)) == ["📦"]


@each_postgresql_driver
@pytest.mark.parametrize(
    "rest",
    [
        "postgres@127.0.0.1:{port}/postgres?ssl=true",
        "postgres@127.0.0.1:{port}/postgres?sslmode=verify-full&sslrootcert={files}/server.crt",
        "postgres@localhost:{port}/postgres?sslmode=verify-ca&sslrootcert={files}/server.crt",
        "postgres@127.0.0.1:{port}/postgres?sslrootcert=system",
        "certified@127.0.0.1:{port}/postgres?sslmode=require&" + CLIENT_CERTIFICATE,
        "ann@127.0.0.1:{port}/postgres?passfile={files}/pgpass&sslmode=require&channel_binding=require",
        "postgres@127.0.0.1:{port}/postgres?keepalives=1&keepalives_interval=5&tcp_user_timeout=9000&gssencmode=disable"
        "&client_encoding=latin1&ssl_min_protocol_version=TLSv1.2&target_session_attrs=read-write",
        "?service=shop",
        "postgres@/postgres?host={socket}&port={port}&keepalives_idle=30",
        "postgres@/postgres?unix_sock={socket}/.s.PGSQL.{port}",
    ],
)
async def test_postgresql_connects(postgresql, driver, rest, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", postgresql("{files}/server.crt"))
    monkeypatch.setenv("PGSERVICEFILE", postgresql("{files}/services"))
    await converse(postgresql(f"{driver}://{rest}"))


@each_postgresql_driver
@pytest.mark.parametrize(
    ("host", "query", "reason"),
    [
        ("127.0.0.1", "sslmode=disable", "no encryption|SSL off"),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert={files}/certified.crt", "certificate verify failed"),
        ("127.0.0.1", "sslmode=require&sslrootcert={files}/certified.crt", "certificate verify failed"),
        ("127.0.0.1", "ssl=true", "certificate verify failed.*sslmode=require"),
        ("127.0.0.1", "ssl=true&sslmode=require", "certificate verify failed"),
        ("localhost", "ssl=true&sslrootcert={files}/server.crt", "mismatch|does not match"),
        ("127.0.0.1", "sslrootcert=system", "certificate verify failed"),
        ("localhost", "sslmode=verify-full&sslrootcert={files}/server.crt", "mismatch|does not match"),
        ("127.0.0.1", "sslmode=require&ssl_min_protocol_version=TLSv1.3", "protocol version"),
    ],
)
async def test_postgresql_is_refused(postgresql, driver, host, query, reason):
    with pytest.raises(DatabaseError, match=reason):
        await converse(postgresql(f"{driver}://postgres@{host}:{{port}}/postgres?{query}"))


@each_mysql_driver
@pytest.mark.parametrize(
    "rest",
    [
        "root@127.0.0.1:{port}/shop?ssl=true&ssl_ca={files}/server.crt",
        "root@localhost:{port}/shop?ssl-mode=REQUIRED",
        "root@127.0.0.1:{port}/shop?ssl-mode=PREFERRED",
        "root@127.0.0.1:{port}/shop?ssl_ca={files}/server.crt",
        "root@localhost:{port}/shop?ssl_ca={files}/server.crt&ssl_check_hostname=false",
        "root@localhost:{port}/shop?ssl-ca={files}/server.crt&ssl-mode=VERIFY_CA",
        "certified@127.0.0.1:{port}/shop?ssl_cert={files}/certified.crt&ssl_key={files}/certified.key",
        "root@/shop?unix_socket={socket}/socket",
    ],
)
async def test_mysql_connects(mysql, driver, rest):
    await converse(mysql(f"{driver}://{rest}"))


@each_mysql_driver
@pytest.mark.parametrize(
    ("host", "query", "reason"),
    [
        ("127.0.0.1", "ssl=false", "Access denied|insecure transport"),
        ("127.0.0.1", "ssl_ca={files}/certified.crt", "certificate verify failed"),
        ("127.0.0.1", "ssl-mode=REQUIRED&ssl_ca={files}/certified.crt", "certificate verify failed"),
        ("127.0.0.1", "ssl=true", "certificate verify failed.*ssl-mode=REQUIRED"),
        ("127.0.0.1", "useSSL=true", "certificate verify failed"),
        ("127.0.0.1", "ssl-mode=VERIFY_CA", "certificate verify failed"),
        ("localhost", "ssl=true&ssl_ca={files}/server.crt", "mismatch"),
    ],
)
async def test_mysql_is_refused(mysql, driver, host, query, reason):
    with pytest.raises(DatabaseError, match=reason):
        await converse(mysql(f"{driver}://root@{host}:{{port}}/shop?{query}"))


@each_mysql_driver
async def test_pymysqls_ssl_argument_is_checked(mysql, driver):
    url = mysql(f"{driver}://root@127.0.0.1:{{port}}/shop")
    await converse(url, connect_args={"ssl": {"ca": mysql("{files}/server.crt")}})
    with pytest.raises(DatabaseError, match="certificate verify failed"):
        await converse(url, connect_args={"ssl": {"ca": mysql("{files}/certified.crt")}})


@each_mysql_driver
async def test_a_mysql_server_without_tls_serves_only_those_who_allow_that(mysql_url, driver):
    if (await servers.sql(mysql_url, "SHOW VARIABLES LIKE 'have_ssl'")) != [("have_ssl", "DISABLED")]:
        pytest.skip("This server offers TLS")
    url = mysql_url.replace("mysql://", f"{driver}://")
    await converse(f"{url}?ssl-mode=PREFERRED")
    with pytest.raises(DatabaseError, match="TLS"):
        await converse(f"{url}?ssl=true")


@each_mysql_driver
async def test_preferred_tls_is_not_dropped_after_another_error(mysql, driver, monkeypatch):
    tried_with_tls, connect = [], connecting._connect

    def noting(driver, arguments):
        tried_with_tls.append(arguments["ssl"] is not None)
        return connect(driver, arguments)

    monkeypatch.setattr(connecting, "_connect", noting)
    with pytest.raises(DatabaseError, match="Access denied"):
        await converse(mysql(f"{driver}://root:wrong@127.0.0.1:{{port}}/shop?ssl-mode=PREFERRED"))
    assert set(tried_with_tls) == {True}


async def test_an_aiomysql_that_would_log_in_without_tls_is_refused(mysql, monkeypatch):
    log_in = aiomysql.Connection._request_authentication

    async def past_our_check(connection):
        await read_greeting(connection)
        await log_in(connection)

    read_greeting = aiomysql.Connection._get_server_information
    monkeypatch.setattr(aiomysql.Connection, "_get_server_information", past_our_check)
    monkeypatch.setattr(connecting, "_probed", set())
    with pytest.raises(DependencyError, match="could log in without TLS"):
        await converse(mysql("mysql+aiomysql://root@127.0.0.1:{port}/shop?ssl-mode=REQUIRED"))


async def test_an_asyncpg_that_hides_its_socket_is_refused(postgresql_url, monkeypatch):
    connect = asyncpg.connect

    async def without_transport(**arguments):
        connection = await connect(**arguments)
        return types.SimpleNamespace(terminate=connection.terminate)

    monkeypatch.setattr(asyncpg, "connect", without_transport)
    with pytest.raises(DependencyError, match="keepalives cannot be set"):
        await converse(postgresql_url)


@pytest.mark.parametrize(
    ("host", "query"),
    [("127.0.0.1", ""), ("127.0.0.1", "&sslmode=require"), ("localhost", "&sslrootcert={files}/server.crt")],
)
async def test_asyncpg_checks_the_certificate_in_place_of_channel_binding(postgresql, host, query):
    with pytest.raises(DatabaseError, match="certificate verify failed"):
        await converse(postgresql(f"postgresql://postgres@{host}:{{port}}/postgres?channel_binding=require{query}"))


@pytest.mark.parametrize("url", ["postgresql://u@h/d?sslmode=verify-full", "mysql://u@h/d?ssl=true"])
def test_connect_args_cannot_weaken_the_urls_tls(url):
    unchecked = ssl.create_default_context()
    ColumnSessionService(url, connect_args={"ssl": unchecked})
    unchecked.check_hostname = False
    with pytest.raises(InvalidInputError, match="would override its TLS parameters"):
        ColumnSessionService(url, connect_args={"ssl": unchecked})
