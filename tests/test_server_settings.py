"""The service gives the same results under any settings that a managed server, a pooler or a DBA may choose."""

import asyncio
import datetime
import functools
import math
import random
import time

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, legacy, operations
from session_store.database.transaction import DatabaseClock
from session_store.service import store_of
from session_store.testing.running.run_check import CONFORMANCE_CHECKS, run_check
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import PICKLED, restore
from tests.protection.support import sends
from tests.relay import Relay
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, exactly, said

CHOICES = {
    "postgresql": {
        "default_transaction_isolation": ["repeatable read", "serializable"],
        "extra_float_digits": ["0", "-15"],
        "TimeZone": ["America/Los_Angeles", "Asia/Kathmandu"],
        "DateStyle": ["SQL, DMY", "German"],
        "IntervalStyle": ["iso_8601", "sql_standard"],
        "bytea_output": ["escape"],
        "standard_conforming_strings": ["off"],
    },
    "mysql": {
        "SESSION TRANSACTION ISOLATION LEVEL": ["READ UNCOMMITTED", "SERIALIZABLE"],
        "time_zone": ["'-08:00'", "'+05:45'"],
        "sql_mode": ["'NO_BACKSLASH_ESCAPES'", "'ANSI,TRADITIONAL'", "''"],
        "div_precision_increment": ["0"],
        "autocommit": ["1"],
    },
}
DRIVERS = ["postgresql+asyncpg", "postgresql+psycopg", "mysql+aiomysql", "mysql+asyncmy"]
# The first draw changes every setting at once. The others leave some as they are.
DRAWS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))]


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture
def plain(request, driver):
    return request.getfixturevalue(f"{driver.partition('+')[0]}_url")


@pytest.fixture(params=DRAWS)
async def unusual(request, driver, plain):
    """A URL whose connections begin with the drawn settings."""
    draw, url = random.Random(request.param), sa.make_url(plain).set(drivername=driver)
    choices = CHOICES[url.get_backend_name()].items()
    settings = {name: draw.choice(values) for name, values in choices if request.param == 0 or draw.random() < 0.6}
    if url.get_backend_name() == "postgresql":
        await sql(plain, "SELECT 1", *(f"ALTER DATABASE {url.database} SET {n} = '{v}'" for n, v in settings.items()))
    else:
        level = settings.pop("SESSION TRANSACTION ISOLATION LEVEL", "REPEATABLE READ").replace(" ", "-")
        [(version,)] = await sql(plain, "SELECT version()")
        settings["tx_isolation" if "MariaDB" in version else "transaction_isolation"] = f"'{level}'"
        url = url.set(query={"init_command": "SET " + ", ".join(f"{n} = {v}" for n, v in settings.items())})
    return url.render_as_string(hide_password=False)


@pytest.fixture(params=["our engine", "the caller's engine"])
async def service(request, unusual):
    engine = create_async_engine(unusual + ("&charset=utf8mb4" if unusual.startswith("mysql") else ""))
    source = {"db_url": unusual} if request.param == "our engine" else {"db_engine": engine}
    async with ColumnSessionService(**source, min_attachment_bytes=100) as opened:
        yield opened
    await engine.dispose()


async def test_values_paging_shared_writes_and_leases(service, plain):
    session, before = await service.create_session(**KEY), await service.get_session(**KEY)
    value = {"floats": [0.1 + 0.2, 5e-324, math.nan], "text": "back\\slash 'quote' 銀"}
    event = said("\\x00", timestamp=1767043784.1234567, output=value, state={"user:k": value})
    await service.append_events(session, [event, file := sends(bytes(range(256)))])
    await service.append_event(before, event)
    loaded = await service.get_session(**KEY)
    assert [(each.timestamp, each.content) for each in loaded.events] == [
        (e.timestamp, e.content) for e in (event, file)
    ]
    assert exactly([loaded.events[0].output, loaded.state["user:k"]]) == exactly([value, value])

    others = [await service.create_session(app_name="shop", user_id="bob") for _ in range(12)]
    writes = (service.append_event(each, Event(state={"user:n": n, "app:n": n})) for n, each in enumerate(others))
    await asyncio.gather(*writes)
    for newest_first in (True, False):
        seen, cursor = [], None
        for _ in others:
            where = {"app_name": "shop", "user_id": "bob", "newest_first": newest_first}
            page = await operations.page_sessions(service, **where, limit=1, cursor=cursor)
            seen, cursor = seen + [each.id for each in page.items], page.next_cursor
        assert (sorted(seen), cursor) == (sorted(each.id for each in others), None)

    [(now,)] = await (await store_of(service)).database.query(sa.select(DatabaseClock().label("now")))
    assert abs(now - time.time()) < 30
    runner, other = durable(service, payment(gate := Gate())), durable(service, payment(gate))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    assert await other.recover() == []
    await crash(plain, runner, turn, gate)
    assert [run.attempts for run in await other.recover()] == [2]
    assert (await operations.prune(service, older_than=datetime.timedelta(hours=1)))["sessions"] == 0


@pytest.mark.slow
def test_the_kits_checks_of_values(unusual):
    checks = [check for check in CONFORMANCE_CHECKS if check.name.startswith("values.")]
    results = [run_check(check, functools.partial(ColumnSessionService, unusual)) for check in checks]
    assert {result.status for result in results} == {"passed"}


@pytest.fixture
async def adks_tables(plain):
    await restore(PICKLED[sa.make_url(plain).get_backend_name()], plain)


async def test_an_upgrade(adks_tables, unusual, plain):
    assert (await legacy.upgrade(unusual, legacy_timezone="UTC")).ok
    assert (await legacy.verify(plain)).ok


@pytest.mark.parametrize("driver", DRIVERS[:2])
@pytest.mark.parametrize("unusual", [0], indirect=True)
async def test_behind_a_pooler(unusual, postgresql_server):
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as pooler:
        async with ColumnSessionService(f"{pooler.route(unusual)}?pgbouncer=true") as service:
            event = await service.append_event(await service.create_session(**KEY), Event(timestamp=1e9 + 0.1234567))
            assert (await service.get_session(**KEY)).events[0].timestamp == event.timestamp


async def test_writers_of_one_key_wait_for_each_other_under_a_stricter_default(postgresql_url):
    name = sa.make_url(postgresql_url).database
    await sql(postgresql_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    async with ColumnSessionService(postgresql_url) as service:
        sessions = [await service.create_session(app_name="shop", user_id="bob") for _ in range(15)]
        for _ in range(5):
            await asyncio.gather(*(service.append_event(each, Event(state={"user:n": 1})) for each in sessions))
    failed = f"SELECT xact_rollback FROM pg_stat_database WHERE datname = '{name}'"
    assert (await sql(postgresql_url, failed))[0][0] < 5


async def test_mysqls_clock_does_not_jump_when_summer_time_ends(mysql_url):
    """The hour after 01:00 UTC has the same local times as the hour before."""
    change = int(datetime.datetime(2026, 10, 25, 1, tzinfo=datetime.UTC).timestamp())
    zone = random.randrange(10**6, 10**9)
    await sql(
        mysql_url,
        f"INSERT INTO mysql.time_zone VALUES ({zone}, 'N')",
        f"INSERT INTO mysql.time_zone_name VALUES ('test/{zone}', {zone})",
        f"INSERT INTO mysql.time_zone_transition_type VALUES ({zone}, 0, 3600, 0, 'W'), ({zone}, 1, 7200, 1, 'S')",
        f"INSERT INTO mysql.time_zone_transition VALUES ({zone}, {change - 10**7}, 1), ({zone}, {change}, 0)",
    )
    for moment in (change - 600, change + 600):
        settings = {"init_command": f"SET time_zone = 'test/{zone}', timestamp = {moment}"}
        async with ColumnSessionService(mysql_url, connect_args=settings) as service:
            assert await (await store_of(service)).database.query(sa.select(DatabaseClock())) == [(moment,)]


async def test_a_server_that_never_greets_is_given_up_on(driver):
    held = []
    async with await asyncio.start_server(lambda reader, writer: held.append(writer), "127.0.0.1", 0) as server:
        url = f"{driver}://u@127.0.0.1:{server.sockets[0].getsockname()[1]}/d?connect_timeout=2"
        [error] = await asyncio.gather(
            asyncio.wait_for(ColumnSessionService(url).prepare_tables(), 30), return_exceptions=True
        )
        for writer in held:
            writer.close()
    assert "Cannot connect" in str(error)


async def test_a_callers_timeout_ends_a_call_to_a_server_that_has_gone_silent(driver, plain):
    async with Relay(sa.make_url(plain).set(drivername=driver)) as relay, ColumnSessionService(relay.url) as service:
        session = await service.create_session(**KEY)
        relay.is_silent = True
        call = asyncio.ensure_future(asyncio.wait_for(service.append_event(session, said("hi", id="e")), 0.5))
        await asyncio.wait([call], timeout=60)
        assert isinstance(call.exception(), TimeoutError)
        relay.is_silent = False
        await service.append_event(await service.get_session(**KEY), said("later"))
        assert (await service.get_session(**KEY)).events[-1].content.parts[0].text == "later"
