import contextlib
import random
import time
import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from session_store.database import sizes
from session_store.errors import InvalidInputError
from session_store.operations import stats
from session_store.storage.schema.revisions import TABLE_NAMES
from tests.citus.clusters import SHARDED_STORES
from tests.legacy.support import kind_of, restore
from tests.protection.support import OLD, a_file, sends, with_keys
from tests.released.content import FIXTURES, SERVER_NAMES
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, asks, cli, cli_json, said


def noise(size):
    """Text that PostgreSQL cannot compress. Each character is three bytes."""
    return "".join(map(chr, random.Random(size).choices(range(0x4E00, 0x9FFF), k=size // 3)))


def about(size):
    return pytest.approx(size, abs=2000)


async def fill(service):
    """Two users have a session `s1`, and so has another app."""
    large = await service.create_session(**KEY, state={"own": noise(30_000), "user:shared": noise(9_000)})
    await service.append_events(large, [said(noise(60_000)), sends(a_file(200_000)), sends(a_file(200_000))])
    small = await service.create_session(**KEY | {"user_id": "bob\x1b[2J"})
    await service.append_events(small, [asks("old", timestamp=time.time() - 7200), asks("new"), asks("t", "slow")])
    await service.create_session(**KEY | {"session_id": "empty"})
    await service.create_session(**KEY | {"app_name": "Shop"}, state={"own": noise(12_000), "app:all": noise(6_000)})


@contextlib.asynccontextmanager
async def only_reading(url):
    name, parsed = f"reader_{uuid.uuid4().hex[:8]}", sa.make_url(url)
    as_reader = parsed.set(username=name, password="secret").render_as_string(hide_password=False)
    if kind_of(url) == "sqlite":
        yield f"{url}?mode=ro"
    elif kind_of(url) == "postgresql":
        grant = f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}"
        await sql(url, f"CREATE ROLE {name} LOGIN PASSWORD 'secret'", grant)
        yield as_reader
        await sql(url, f"DROP OWNED BY {name}", f"DROP ROLE {name}")
    else:
        await sql(url, f"CREATE USER {name} IDENTIFIED BY 'secret'", f"GRANT SELECT ON {parsed.database}.* TO {name}")
        yield as_reader
        await sql(url, f"DROP USER {name}")


async def test_a_reader_gets_sizes_by_table_app_and_session(url):
    if url in SHARDED_STORES:
        pytest.skip("the shared sharded store keeps the free space of earlier tests")
    async with ColumnSessionService(url, min_attachment_bytes=1000) as service:
        await fill(service)
    if kind_of(url) == "mysql":
        await sql(url, "ANALYZE TABLE store_events, store_attachments")
    async with only_reading(url) as reader:
        report = await cli_json("stats", reader, "--largest", 2)
        printed = (await cli("stats", reader)).output
    assert sorted(report["tables"]) == sorted(TABLE_NAMES)
    assert next(iter(report["tables"])) == "store_attachments"
    assert 200_000 < report["tables"]["store_attachments"] < 2_000_000
    assert [list(app.values()) for app in report["apps"]] == [
        ["shop", 3, 6, about(300_000), about(200_000), 3, 0],
        ["Shop", 1, 0, about(18_000), 0, 0, 0],
    ]
    assert report["largest_sessions"] == [
        KEY | {"events": 3, "bytes": about(290_000), "attachment_bytes": about(200_000)},
        KEY | {"app_name": "Shop", "events": 0, "bytes": about(12_000), "attachment_bytes": 0},
    ]
    assert report["interrupts"] == {
        "input": {"open": 2, "oldest_age": pytest.approx(7200, abs=120)},
        "confirmation": {"open": 0, "oldest_age": 0},
        "auth": {"open": 0, "oldest_age": 0},
        "tool": {"open": 1, "oldest_age": pytest.approx(0, abs=120)},
    }
    lines = [line.split() for line in printed.splitlines()]
    assert ["Shop", "alice", "s1", "0", "12.0", "kB", "0", "bytes"] in lines
    assert ["auth", "0"] in lines
    assert "bob\\x1b[2J" in printed


async def test_an_encrypted_store_needs_no_key(url):
    async with with_keys(url, OLD, min_attachment_bytes=1000) as service:
        await fill(service)
    report = await cli_json("stats", url, env={"SESSION_STORE_KEYS": None})
    assert report["largest_sessions"][0]["bytes"] == about(200_000 + 90_000 * 4 / 3)
    assert report["interrupts"]["input"]["open"] == 2


@pytest.mark.parametrize("fixture", ["plain", pytest.param("live", marks=pytest.mark.slow)])
async def test_the_last_releases_tables_are_measured(url, fixture):
    sessions = await restore(FIXTURES / f"0.1.0/{fixture}-{SERVER_NAMES[kind_of(url)]}", url)
    async with ColumnSessionService(url) as service:
        report = await stats(service, largest=0)
    assert sum(app["sessions"] for app in report["apps"]) == len(sessions)
    assert [(sum(app["events"] for app in report["apps"]),)] == await sql(url, "SELECT count(*) FROM store_events")
    assert (report["interrupts"]["input"]["open"], report["abandoned_runs"], report["largest_sessions"]) == (1, 0, [])
    assert set(TABLE_NAMES) == set((await cli_json("stats", url))["tables"])


async def test_only_a_run_whose_lease_has_lapsed_is_abandoned(url, service, session):
    runner = durable(service, payment(gate := Gate()))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    running = await stats(service)
    assert (running["abandoned_runs"], running["interrupts"]["input"]["open"]) == (0, 0)
    await crash(url, runner, turn, gate)
    crashed = await stats(service)
    assert (crashed["abandoned_runs"], crashed["apps"][0]["abandoned_runs"]) == (1, 1)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_schema_is_measured_and_not_its_neighbour(postgresql_url, driver):
    url = postgresql_url.replace("postgresql:", f"postgresql+{driver}:")
    async with ColumnSessionService(url, schema="My 100% Schema") as ours, ColumnSessionService(url) as neighbour:
        await fill(ours)
        filled, empty = await stats(ours), await stats(neighbour)
    assert filled["tables"]["store_events"] > 400_000 > empty["tables"]["store_events"]
    assert (len(filled["largest_sessions"]), empty["apps"]) == (3, [])


async def test_a_sharded_store_gives_the_same_report(citus_server):
    schema = f"stats_{uuid.uuid4().hex[:8]}"
    try:
        async with ColumnSessionService(citus_server, schema=schema, min_attachment_bytes=1000) as service:
            await fill(service)
            before = await stats(service)
            assert (await cli("distribute", citus_server, "--schema", schema)).exit_code == 0
            after = await stats(service)
    finally:
        await sql(citus_server, f"DROP SCHEMA IF EXISTS {schema} CASCADE")
    assert (after["apps"], after["largest_sessions"]) == (before["apps"], before["largest_sessions"])
    assert sorted(after["tables"]) == sorted(TABLE_NAMES)
    assert after["tables"]["store_attachments"] > before["tables"]["store_attachments"] > 200_000


async def test_sqlite_without_dbstat_and_a_question_from_the_distant_past(sqlite_url, monkeypatch):
    monkeypatch.setattr(sizes, "_SQLITE_CAN_TELL", sa.text("SELECT 0 AS found"))
    async with ColumnSessionService(sqlite_url) as service:
        await service.append_event(await service.create_session(**KEY), asks("q", timestamp=-1e300))
        with pytest.raises(InvalidInputError, match="from 0 to 10,000"):
            await stats(service, largest=-1)
    printed = (await cli("stats", sqlite_url)).output
    assert printed.startswith("This build of SQLite cannot tell the size of a table.\napp ")
    assert "1e+300 s" in printed
