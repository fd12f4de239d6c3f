"""Real database servers for tests and benchmarks: a URL from the environment, a container, or local binaries."""

import asyncio
import contextlib
import glob
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql", "mariadb": "aiomysql"}


_WITHOUT_SYNCING = {
    "postgresql": ["ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()"],
    "mysql": ["SET GLOBAL innodb_flush_log_at_trx_commit = 2", "SET GLOBAL sync_binlog = 0"],
}


class NoServer(Exception):
    pass


def with_driver(url):
    url = sa.make_url(url)
    backend = url.get_backend_name()
    return url.set(drivername=f"{backend}+{DRIVERS[backend]}").render_as_string(hide_password=False)


async def sql(url, *statements, **parameters):
    """Runs each statement in a transaction of its own, past the store. Returns the last one's rows."""
    engine = create_async_engine(with_driver(url), isolation_level="AUTOCOMMIT")
    try:
        async with engine.connect() as connection:
            for statement in statements:
                result = await connection.execute(sa.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else None
    finally:
        await engine.dispose()


async def postgresql_release(url):
    return int((await sql(url, "SHOW server_version_num"))[0][0]) // 10000


async def is_real_mysql(url):
    return url.startswith("mysql") and "MariaDB" not in (await sql(url, "SELECT VERSION()"))[0][0]


async def allow_triggers(url, *accounts):
    """With the binary log on, as it is by default on MySQL, the TRIGGER privilege is not enough."""
    if await sql(url, "SELECT @@log_bin") == [(1,)]:
        await sql(url, *(f"GRANT SUPER ON *.* TO {account}" for account in accounts))


async def end_connections(url):
    """Every other connection to that database, from the server's side."""
    if url.startswith("postgresql"):
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        await sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
    elif url.startswith("mysql"):
        others = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()"
        engine = create_async_engine(with_driver(url))
        async with engine.connect() as connection:
            for (id,) in await connection.exec_driver_sql(others):
                with contextlib.suppress(sa.exc.DBAPIError):  # It ended by itself.
                    await connection.exec_driver_sql(f"KILL {id}")
        await engine.dispose()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, seconds=60):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.05)
    raise RuntimeError(f"{process.args[0]} did not start listening")


def find_binary(name):
    folders = [os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        raise NoServer(f"{name} is not installed")
    return path


class LocalServer:
    """A throwaway server in a temporary folder. These servers refuse to run as root."""

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="session-store-"))
        self.as_user = {"cwd": self.folder}
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
            self.as_user["user"] = "nobody"

    def run(self, binary, *arguments):
        return subprocess.run([find_binary(binary), *arguments], check=True, capture_output=True, **self.as_user).stdout

    def spawn(self, binary, *arguments):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([find_binary(binary), *arguments], **quiet, **self.as_user)
        wait_for_port(self.port, self.process)

    def stop(self):
        """As a crash would."""
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            self.initialise()
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class LocalPostgres(LocalServer):
    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def initialise(self):
        self.run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c timezone=UTC"
        self.run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self.run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")


class LocalMySQL(LocalServer):
    """MariaDB or MySQL, whichever `mysqld` is."""

    @property
    def url(self):
        return f"mysql://root@127.0.0.1:{self.port}/mysql"

    def initialise(self):
        # A server that starts deletes the temporary tables in its tmpdir, so two must not share one.
        self.options = ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]
        if b"MariaDB" in self.run("mysqld", "--version"):
            self.run("mariadb-install-db", *self.options, "--auth-root-authentication-method=normal", "--skip-test-db")
        else:
            self.run("mysqld", *self.options, "--initialize-insecure")
            self.options.append("--mysqlx=OFF")

    def start(self):
        self.spawn(
            "mysqld",
            *self.options,
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            "--bind-address=127.0.0.1",
            "--character-set-server=utf8mb4",
            "--default-time-zone=+00:00",
            "--max-allowed-packet=256M",
        )


def make_certificate(server, name):
    """Writes NAME.crt and NAME.key. The certificate is its own CA, and is valid for 127.0.0.1 alone."""
    request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    server.run("openssl", *request.split(), "-keyout", f"{name}.key", "-out", f"{name}.crt")


class TlsPostgres(LocalPostgres):
    """Takes only TLS over TCP, and asks the user `certified` for a certificate. It has a socket in its folder too."""

    def initialise(self):
        super().initialise()
        for name in ("server", "certified"):
            make_certificate(self, name)
        (self.folder / "data/pg_hba.conf").write_text(
            "local all all trust\nhostssl all postgres all trust\nhostssl all certified all cert\n"
            "hostssl all all all scram-sha-256\n"
        )

    def start(self):
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -k {self.folder} -c ssl=on -c ssl_cert_file=../server.crt "
            "-c ssl_key_file=../server.key -c ssl_ca_file=../certified.crt -c ssl_max_protocol_version=TLSv1.2"
        )
        self.run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)


class TlsMySQL(LocalMySQL):
    """Takes only TLS over TCP."""

    def initialise(self):
        super().initialise()
        for name in ("server", "certified"):
            make_certificate(self, name)
        files = {"cert": "server.crt", "key": "server.key", "ca": "certified.crt"}
        self.options += [f"--ssl-{option}={self.folder / file}" for option, file in files.items()]
        self.options.append("--require-secure-transport=ON")


class LocalPgBouncer(LocalServer):
    """Transaction pooling in front of `upstream`, with fewer server connections than clients."""

    def __init__(self, upstream, settings=""):
        super().__init__()
        self.settings = settings
        self.upstream = sa.make_url(upstream)

    def route(self, url):
        return sa.make_url(url).set(host="127.0.0.1", port=self.port).render_as_string(hide_password=False)

    def initialise(self):
        to = self.upstream
        # From 1.21 it can track prepared statements, and from 1.24 does so by default. Tests want the harder case.
        version = tuple(map(int, re.findall(rb"\d+", self.run("pgbouncer", "--version"))[:2]))
        untracked = "max_prepared_statements = 0\n" if version >= (1, 21) else ""
        password = f"password={to.password}" if to.password else ""
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={to.host} port={to.port or 5432} user={to.username} {password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
            f"{untracked}{self.settings}"
        )

    def start(self):
        self.spawn("pgbouncer", "pgbouncer.ini")


def local_server(kind):
    return LocalPostgres() if kind == "postgresql" else LocalMySQL()


def docker_answers():
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def container(kind):
    if kind == "postgresql":
        from testcontainers.community.postgres import PostgresContainer

        return PostgresContainer("postgres:17", driver=None)
    from testcontainers.community.mysql import MySqlContainer

    return MySqlContainer("mariadb:11.4", username="root").with_command("--max-allowed-packet=256M")


@contextlib.contextmanager
def server(kind, durable=True):
    """An administrator's URL for `postgresql` or `mysql`. Raises NoServer when there is no way to get one.

    Without `durable`, a local server does not sync its files, which makes creating and dropping databases quicker.
    """
    variable = f"TEST_{kind.upper()}_URL"
    given = os.environ.get(variable)
    if given and given != "local":
        yield given
    elif not given and docker_answers():
        with container(kind) as running:
            yield running.get_connection_url()
    else:
        try:
            with local_server(kind) as local:
                if not durable:
                    asyncio.run(sql(local.url, *_WITHOUT_SYNCING[kind]))
                yield local.url
        except NoServer as missing:
            raise NoServer(f"no {kind} server: {variable} is unset, Docker does not answer, and {missing}") from None


@contextlib.contextmanager
def new_database(server_url, options=""):
    name = f"test_{uuid.uuid4().hex[:16]}"
    force = " WITH (FORCE)" if server_url.startswith("postgresql") else ""
    asyncio.run(sql(server_url, f"CREATE DATABASE {name} {options}"))
    try:
        yield sa.make_url(server_url).set(database=name).render_as_string(hide_password=False)
    finally:
        asyncio.run(sql(server_url, f"DROP DATABASE {name}{force}"))
