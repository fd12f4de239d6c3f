"""Ids and values stay data, however the server reads string literals."""

import functools

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, legacy
from session_store.errors import DependencyError
from session_store.testing.running.run_check import CONFORMANCE_CHECKS, run_check
from tests.legacy.support import PICKLED, WITH_JSON, kind_of, restore
from tests.servers import sql
from tests.support import said, texts

AWKWARD = ["O'Brien", "CORP\\alice", "ends\\", "\\'), ('x", 'say "%s" :x 📦']
MYSQL_DRIVERS = ["aiomysql", "asyncmy"]
SETTINGS = [
    *((driver, mode) for mode in ("NO_BACKSLASH_ESCAPES", "ANSI_QUOTES", "") for driver in MYSQL_DRIVERS),
    *((driver, "standard_conforming_strings=off") for driver in ("asyncpg", "psycopg")),
]
QUICK = [("aiomysql", "NO_BACKSLASH_ESCAPES"), ("psycopg", "standard_conforming_strings=off")]


def url_with(request, driver, setting):
    """An empty database's plain URL, and one whose connections have the setting."""
    on_mysql = driver in MYSQL_DRIVERS
    plain = request.getfixturevalue("mysql_url" if on_mysql else "postgresql_url")
    query = {"init_command": f"SET sql_mode = '{setting}'"} if on_mysql else {"options": f"-c {setting}"}
    url = sa.make_url(plain).set(drivername=f"{kind_of(plain)}+{driver}", query=query)
    return plain, url.render_as_string(hide_password=False)


@pytest.fixture(
    params=[pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in SETTINGS], ids="-".join
)
def urls(request):
    return url_with(request, *request.param)


def key_from(text):
    return dict.fromkeys(("app_name", "user_id", "session_id"), text)


async def write_awkward_sessions(service, names=AWKWARD):
    for text in names:
        session = await service.create_session(**key_from(text), state={text: text, "": ""})
        state = {f"user:{text}": text, f"app:{text}": text}
        await service.append_events(session, [said(text, id=text, state=state, timestamp=1e9), said("", branch="")])


async def assert_awkward_sessions(service):
    for text in AWKWARD:
        session = await service.get_session(**key_from(text))
        assert (texts(session), session.events[0].id) == ([text, ""], text)
        assert session.state == dict.fromkeys((text, f"user:{text}", f"app:{text}"), text) | {"": ""}
        assert [each.user_id for each in (await service.list_sessions(app_name=text)).sessions] == [text]


@pytest.mark.slow
def test_the_kits_values(urls):
    checks = [check for check in CONFORMANCE_CHECKS if check.name.startswith("values.")]
    results = [run_check(check, functools.partial(ColumnSessionService, urls[1])) for check in checks]
    assert results
    assert [result for result in results if result.status != "passed"] == []


@pytest.mark.parametrize("layouts", [PICKLED, pytest.param(WITH_JSON, marks=pytest.mark.slow)], ids=["pickle", "json"])
async def test_the_bridge_a_rollback_and_an_upgrade(urls, layouts):
    plain, url = urls
    await restore(layouts[kind_of(plain)], plain)
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as service:
        await write_awkward_sessions(service, AWKWARD[:3])
        assert (await legacy.finish(url)).ok
        await write_awkward_sessions(service, AWKWARD[3:])
    assert (await legacy.rollback(url)).ok
    assert {(text, text) for text in AWKWARD} <= set(await sql(plain, "SELECT user_id, id FROM events"))
    assert (await legacy.upgrade(url)).ok
    assert (await legacy.verify(plain)).ok
    async with ColumnSessionService(plain) as service:
        await assert_awkward_sessions(service)


@pytest.mark.parametrize("driver", MYSQL_DRIVERS)
@pytest.mark.parametrize("mode", ["NO_BACKSLASH_ESCAPES", "ANSI,TRADITIONAL,EMPTY_STRING_IS_NULL"])
@pytest.mark.parametrize("set_by", ["init_command", pytest.param("server", marks=pytest.mark.slow)])
async def test_the_callers_engine_keeps_its_mode(mysql_url, driver, mode, set_by):
    [(version, default)] = await sql(mysql_url, "SELECT version(), @@global.sql_mode")
    if "MariaDB" not in version:
        mode = mode.removesuffix(",EMPTY_STRING_IS_NULL")
    arguments = {"init_command": f"SET sql_mode = '{mode}'"} if set_by == "init_command" else {}
    url = sa.make_url(mysql_url).set(drivername=f"mysql+{driver}", query={"charset": "utf8mb4"})
    engine = create_async_engine(url, connect_args=arguments, pool_size=1, max_overflow=0)
    try:
        if set_by == "server":
            await sql(mysql_url, f"SET GLOBAL sql_mode = '{mode}'")
        async with ColumnSessionService(db_engine=engine) as service:
            await write_awkward_sessions(service)
        async with engine.connect() as connection:
            assert set(mode.split(",")) <= set((await connection.scalar(sa.text("SELECT @@sql_mode"))).split(","))
    finally:
        await sql(mysql_url, f"SET GLOBAL sql_mode = '{default}'")
        await engine.dispose()
    async with ColumnSessionService(mysql_url) as service:
        await assert_awkward_sessions(service)
        assert (await service.get_session(**key_from(AWKWARD[0]))).events[1].branch == ""


async def test_an_asyncmy_that_escapes_bytes_with_backslashes_is_refused(request, mysql_url, monkeypatch):
    monkeypatch.setattr("asyncmy.converters.escape_bytes_prefixed", lambda value: "_binary'\\''")
    async with ColumnSessionService(url_with(request, "asyncmy", "NO_BACKSLASH_ESCAPES")[1]) as service:
        with pytest.raises(DependencyError, match=r"asyncmy>=0\.3"):
            await write_awkward_sessions(service)
