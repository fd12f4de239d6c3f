"""`export` and the reader on ADK's own tables, which must stay as they are."""

import asyncio
import io
import json
import re
import tracemalloc
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy, operations
from session_store.database.connect import opened
from session_store.errors import InvalidInputError, UnreadableEventError, UpgradeError
from session_store.legacy.reading import read_sessions
from session_store.storage.whole import ReadOptions
from tests.conftest import DATABASES
from tests.legacy.support import (
    FIXTURES,
    OLD_TABLES,
    PICKLED,
    WITH_JSON,
    assert_holds,
    key_of,
    kind_of,
    old_append,
    old_rows,
    restore,
    table_names,
)
from tests.servers import sql
from tests.support import cli, cli_json


async def exported(url, **options):
    stream = io.BytesIO()
    async with ColumnSessionService(url) as service:
        await operations.export_sessions(service, stream, **options)
    return [json.loads(line) for line in stream.getvalue().splitlines()]


async def read(url, **options):
    async with opened(url) as database:
        return [session async for session in read_sessions(database, ReadOptions(**options))]


@pytest.fixture
async def reader(url):
    """Gives the URL for a role that may only read what is there now."""
    name, parsed = f"reader_{uuid.uuid4().hex[:8]}", sa.make_url(url)
    grants = {
        "postgresql": [
            f"CREATE ROLE {name} LOGIN PASSWORD 'x'",
            f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}",
        ],
        "mysql": [
            statement
            for user in (f"'{name}'@'localhost'", f"'{name}'@'%'")
            for statement in (f"CREATE USER {user} IDENTIFIED BY 'x'", f"GRANT SELECT ON {parsed.database}.* TO {user}")
        ],
    }
    if kind_of(url) == "sqlite":
        return f"{url}?mode=ro"
    await sql(url, *grants[kind_of(url)])
    return parsed.set(username=name, password="x").render_as_string(hide_password=False)


ONE_OF_EACH_KIND = {*PICKLED.values(), *WITH_JSON.values()}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ONE_OF_EACH_KIND or re.search("web|jakarta", name) else pytest.mark.slow)
        for name in sorted(path.name for path in FIXTURES.iterdir())
    ],
)
def test_every_layout_is_exported_as_its_upgrade_would_be(name, request):
    kind = name.split("-")[1].replace("mariadb", "mysql")
    if kind not in DATABASES:
        pytest.skip("not among TEST_DATABASES")
    url, zone = request.getfixturevalue(f"{kind}_url"), "Asia/Jakarta" if "jakarta" in name else None

    def comparable(lines):
        """Each record with the events that follow it. An upgrade keeps no time for a key."""
        records = []
        for line in lines:
            if line.pop("key_times", None) is not None or "format" in line:
                records.append([])
            records[-1].append(line)
        return sorted(json.dumps(record, sort_keys=True) for record in records)

    async def compare():
        truth = await restore(name, url)
        before = await exported(url, legacy_timezone=zone)
        assert before[-1]["counts"]["events"] == sum(len(session["events"]) for session in truth["sessions"])
        assert (await legacy.upgrade(url, legacy_timezone=zone)).ok
        assert comparable(before) == comparable(await exported(url))

    asyncio.run(compare())


async def test_three_sources_move_into_one_postgresql(mysql_url, postgresql_url, tmp_path):
    sources = {"1.16.0-mariadb": mysql_url} | {
        name: f"sqlite:///{tmp_path}/{name}.db" for name in ("1.14.0-sqlite", "1.19.0-sqlite-adkweb")
    }
    truths = []
    for name, url in sources.items():
        truths.append(truth := await restore(name, url))
        # The fixtures all have the same sessions, so each gets apps of its own.
        renamed = f"CONCAT(app_name, '{name}')" if url == mysql_url else f"app_name || '{name}'"
        await sql(
            url,
            *(["SET foreign_key_checks = 0"] if url == mysql_url else []),
            *(f"UPDATE {table} SET app_name = {renamed}" for table in OLD_TABLES),
        )
        for session in truth["sessions"]:
            session["app_name"] += name
        before = await old_rows(url), await table_names(url)
        counts = await cli_json("export", url, tmp_path / "moved.jsonl")
        assert await cli_json("import", postgresql_url, tmp_path / "moved.jsonl") == counts
        assert (await old_rows(url), await table_names(url)) == before
    for truth, url in zip(truths, sources.values(), strict=True):
        await assert_holds(postgresql_url, truth, written_on=url)


async def test_a_role_that_can_only_read_gets_the_sessions_that_it_asks_for(url, truth, reader):
    found = {(s.app_name, s.user_id, s.id): s for s in await read(reader)}
    assert len(found) == len(truth["sessions"])
    for expected in truth["sessions"]:
        [session] = await read(reader, **key_of(expected))
        assert session == found[tuple(key_of(expected).values())]
        assert (session.state, len(session.events)) == (expected["state"], len(expected["events"]))
    user = truth["sessions"][0]["user_id"]
    records = [line for line in await exported(reader, user_id=user) if "app_name" in line]
    assert {line.get("user_id") for line in records} == {user}


@pytest.mark.parametrize("query", ["", "?mode=ro"])
async def test_a_sqlite_file_in_wal_mode_is_left_alone(sqlite_url, tmp_path, query):
    await restore("1.28.0-sqlite", sqlite_url)
    await sql(sqlite_url, "PRAGMA journal_mode=WAL")
    file = Path(sa.make_url(sqlite_url).database)
    before = file.read_bytes()
    assert (await cli("export", sqlite_url + query, "-")).exit_code == 0
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)


async def test_an_unreadable_row_is_named(url, truth, tmp_path, caplog):
    await old_append(url, truth["sessions"][0], actions=b"junk", id="broken")
    with pytest.raises(UnreadableEventError, match=r"'broken'.*pickle is damaged"):
        await read(url)
    refused = await cli("export", url, tmp_path / "out")
    assert (refused.exit_code, "'broken'" in refused.output, (tmp_path / "out").exists()) == (1, True, False)
    counts = await cli_json("export", "--set-aside", url, tmp_path / "out")
    assert (counts["set_aside"], counts["sessions"]) == (1, len(truth["sessions"]))
    assert "'broken'" in caplog.text


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("table", ["events", "user_states"])
async def test_hidden_rows_are_refused(url, truth, reader, table):
    await sql(url, f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
    with pytest.raises(UpgradeError, match="BYPASSRLS"):
        await exported(reader)


async def test_once_an_upgrade_has_begun_the_old_tables_are_not_exported(sqlite_url):
    await restore("1.28.0-sqlite", sqlite_url)
    await legacy.upgrade(sqlite_url, live=True)
    with pytest.raises(UpgradeError, match="finish"):
        await exported(sqlite_url)
    await legacy.finish(sqlite_url)
    with pytest.raises(InvalidInputError, match="for ADK's own tables"):
        await exported(sqlite_url, legacy_timezone="UTC")


async def test_events_are_not_all_in_memory_at_once(url, truth):
    session = key_of(truth["sessions"][0])
    await old_append(url, truth["sessions"][0], "x" * 20_000, id="large")
    numbers = " UNION ALL ".join(f"SELECT '{number}' AS n" for number in range(200))
    await sql(
        url,
        "INSERT INTO sessions (app_name, user_id, id, state, create_time, update_time) "
        f"SELECT app_name, user_id, n, state, create_time, update_time FROM sessions, ({numbers}) numbers "
        "WHERE app_name = :app_name AND user_id = :user_id AND id = :session_id",
        *(
            "INSERT INTO events (id, app_name, user_id, session_id, invocation_id, author, timestamp, actions, content)"
            f" SELECT '{id}', app_name, user_id, n, invocation_id, author, timestamp, actions, content "
            f"FROM events, ({numbers}) numbers WHERE id = 'large'"
            for id in range(5)
        ),
        **session,
    )
    tracemalloc.start()
    try:
        async with opened(url) as database:
            events = sum([len(each.events) async for each in read_sessions(database, ReadOptions())])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert events > 1000
    assert peak < 1000 * 20_000 / 2
