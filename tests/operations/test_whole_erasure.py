"""Erasure works by key and checks its outcome, and a new session inherits nothing."""

import asyncio
import contextlib
import datetime
import io
import random
import sqlite3

import asyncpg
import pytest
import sqlalchemy as sa
from google.adk.events import Event
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, StoreError, UpgradeError
from session_store.legacy.bridge import BridgedStore
from session_store.operations import erase_user, import_sessions, prune, rekey
from session_store.storage import tables
from tests.legacy.support import WITH_JSON, key_of, kind_of, restore
from tests.operations.test_retention import traces_of
from tests.operations.test_transfer import exported
from tests.protection.support import NEW, dump, with_keys
from tests.servers import sql, with_driver
from tests.support import KEY, cli, cli_json, said, texts

DAY = datetime.timedelta(days=1)


async def leave_rows(service, key, among=tables.OF_A_SESSION):
    """A row in each table, made from its columns alone, so that a table that joins them is covered too."""
    filler = {int: 77, float: 77.0, bytes: b"77", str: "77"}

    def value(column):
        return key.get(column.name) or filler[column.type.python_type]

    await service.prepare_tables()
    await service._store.database.write(lambda tx: [tx.insert(t, [{c.name: value(c) for c in t.c}]) for t in among])


async def left_rows(url, key):
    """The tables that still have a row of `leave_rows`."""
    found = []
    for table in tables.OF_A_SESSION:
        marks = [c.name for c in table.primary_key if c.name not in key]
        condition = " AND ".join([*(f"{name} = :{name}" for name in key), *(f"{name} = '77'" for name in marks)])
        found += [table.name] if await sql(url, f"SELECT 1 FROM {table.name} WHERE {condition}", **key) else []
    return found


async def test_rows_without_a_session_are_erased_from_every_table(url, service):
    for table in tables.OF_A_SESSION:
        await leave_rows(service, KEY | {"app_name": table.name}, [table])
    await leave_rows(service, bob := KEY | {"user_id": "bob"})
    assert await erase_user(service, user_id="alice") == {"sessions": len(tables.OF_A_SESSION), "files": 0}
    assert await traces_of(url, "alice") == set()
    assert await left_rows(url, bob) == [table.name for table in tables.OF_A_SESSION]
    await service.delete_app(app_name="shop")
    assert await traces_of(url, "shop") == set()


async def test_a_created_or_imported_session_inherits_no_row(url, service):
    async with ColumnSessionService("sqlite://") as source:
        await source.append_event(await source.create_session(**KEY), said("new"))
        file = await exported(source)
    for make in (lambda: service.create_session(**KEY), lambda: import_sessions(service, io.BytesIO(file))):
        await service.delete_session(**KEY)
        await leave_rows(service, KEY)
        await make()
        assert await left_rows(url, KEY) == []
    assert texts(await service.get_session(**KEY)) == ["new"]


@pytest.mark.parametrize("way", ["all at once", "on the bridge"])
async def test_a_copy_from_adks_tables_inherits_no_row(url, way):
    key = key_of((await restore(WITH_JSON[kind_of(url)], url))["sessions"][0])
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as service:
        copied = await service.get_session(**key)
        await sql(url, "DELETE FROM store_sessions", "DELETE FROM store_legacy_sessions")
        await leave_rows(service, key)
        if way == "all at once":
            await legacy.upgrade(url, live=True)
        again = await service.get_session(**key)
    assert (again.events, again.state, await left_rows(url, key)) == (copied.events, copied.state, [])


async def test_a_rollback_does_not_give_a_new_session_the_old_ones_events(url):
    key = key_of((await restore(WITH_JSON[kind_of(url)], url))["sessions"][0])
    await legacy.upgrade(url)
    await sql(url, "DELETE FROM store_sessions WHERE id = :session_id", session_id=key["session_id"])
    async with ColumnSessionService(url) as service:
        await service.append_event(await service.create_session(**key), said("new"))
    with pytest.raises(UpgradeError, match="cannot be added to ADK's tables"):
        await legacy.rollback(url, adk_version="1.22.0")


async def test_a_create_on_postgresql_takes_one_round_trip_for_that(postgresql_url, monkeypatch):
    sent, fetch = [], asyncpg.Connection.fetch
    async with ColumnSessionService(postgresql_url) as service:
        await leave_rows(service, KEY)
        monkeypatch.setattr(asyncpg.Connection, "fetch", lambda *call: sent.append(call[1]) or fetch(*call))
        await service.create_session(**KEY)
    [deleting] = [statement for statement in sent if "DELETE" in statement]
    assert all(table.name in deleting for table in tables.OF_A_SESSION)


async def test_of_clients_that_create_one_session_at_once_one_wins_and_keeps_its_state(service):
    await leave_rows(service, KEY)
    attempts = [service.create_session(**KEY, state={f"k{n}": n}) for n in range(6)]
    results = await asyncio.gather(*attempts, return_exceptions=True)
    [won] = [each for each in results if type(each).__name__ != "AlreadyExistsError"]
    assert (len(won.state), (await service.get_session(**KEY)).state) == (1, won.state)


async def ignore_deletes(url, table):
    if kind_of(url) == "mysql":
        pytest.skip("A trigger there can refuse a delete, and cannot skip it.")
    if kind_of(url) == "postgresql" and await sql(url, "SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
        pytest.skip("Citus takes no trigger on a sharded table.")
    on_sqlite = f"CREATE TRIGGER keep BEFORE DELETE ON {table} BEGIN SELECT RAISE(IGNORE); END"
    on_postgresql = [
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        f"CREATE TRIGGER keep BEFORE DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION keep()",
    ]
    await sql(url, *([on_sqlite] if kind_of(url) == "sqlite" else on_postgresql))


@pytest.mark.parametrize("table", ["store_sessions", "store_events", "store_user_states"])
async def test_rows_that_a_trigger_keeps_are_named(url, service, session, table):
    await service.append_event(session, Event(timestamp=1, state={"user:k": 1}))
    await ignore_deletes(url, table)
    if table != "store_user_states":
        with pytest.raises(StoreError, match=f"still in {table} after"):
            await prune(service, older_than=DAY)
        assert len((await service.get_session(**KEY)).events) == 1
    result = await cli("erase-user", url, "--user", "alice", "--yes")
    assert (result.exit_code, f"still in {table} after" in result.output) == (1, True), result.output


@pytest.mark.parametrize("table", ["sessions", "user_states"])
async def test_rows_that_stay_in_adks_tables_are_named(url, table):
    await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url)
    await ignore_deletes(url, table)
    async with ColumnSessionService(url) as service:
        with pytest.raises(StoreError, match=f"still in {table} after"):
            await erase_user(service, user_id="alice", keep_files=True)


async def test_a_session_that_is_created_during_the_erasure_goes_too(url, service, session, monkeypatch):
    first_step, late = BridgedStore._erase_sessions, [KEY | {"session_id": "late"}]

    async def overtaken(store, under):
        erased = await first_step(store, under)
        while late:
            await service.create_session(**late.pop())
        return erased

    monkeypatch.setattr(BridgedStore, "_erase_sessions", overtaken)
    assert (await erase_user(service, user_id="alice"))["sessions"] == 2
    assert await traces_of(url, "alice") == set()


async def test_no_fragment_of_an_erased_user_stays_in_sqlites_files(sqlite_url):
    """Rows of many sizes arrive in any order, so they move between pages."""
    draw, users = random.Random(0), [f"user{n}." for n in range(20)]
    async with ColumnSessionService(sqlite_url) as service:
        sessions = [await service.create_session(app_name="shop", user_id=user) for user in users * 3]
        for session in draw.choices(sessions, k=1000):
            await service.append_event(session, said(session.user_id * draw.choice([3, 20, 100])))
        for user in users:
            assert user.encode() in dump(sqlite_url)
            await erase_user(service, user_id=user)
            assert dump(sqlite_url).count(user.encode()) == 0


async def test_rewriting_the_file_keeps_the_order_of_adks_rows(sqlite_url):
    await restore(WITH_JSON["sqlite"], sqlite_url)
    await legacy.upgrade(sqlite_url, live=True)
    before = await sql(sqlite_url, others := "SELECT rowid, id FROM events WHERE user_id <> 'alice'")
    await cli_json("erase-user", sqlite_url, "--user", "alice", "--yes", "--keep-files")
    assert await sql(sqlite_url, others) == before != []


@pytest.mark.parametrize("way", ["erase-user", "prune", "delete_app", "rekey"])
async def test_sqlites_log_loses_the_text_while_a_service_has_it_open(sqlite_url, way):
    async with ColumnSessionService(sqlite_url) as service:
        await service.append_event(await service.create_session(**KEY), said("SECRET", timestamp=1))
        assert b"SECRET" in dump(sqlite_url)
        if way == "delete_app":
            await service.delete_app(app_name="shop")
        elif way == "rekey":
            async with with_keys(sqlite_url, NEW) as encrypting:
                await rekey(encrypting)
        else:
            options = ["--older-than", "1d"] if way == "prune" else ["--user", "alice", "--yes", "--no-vacuum"]
            await cli_json(way, sqlite_url, *options)
        assert dump(sqlite_url).count(b"SECRET") == 0


@pytest.mark.parametrize("way", ["in memory", "the caller's engine", "through SQLAlchemy"])
async def test_an_erasure_works_on_every_kind_of_sqlite_connection(sqlite_url, way, monkeypatch):
    if way == "through SQLAlchemy":
        monkeypatch.setattr("session_store.database.sqlite.file._can_run_on_its_thread", lambda: False)
    engine = create_async_engine(with_driver("sqlite://" if way == "in memory" else sqlite_url))
    async with ColumnSessionService(db_engine=engine) as service:
        await service.append_event(await service.create_session(**KEY), said("SECRET"))
        assert (await erase_user(service, user_id="alice"))["sessions"] == 1
        assert b"SECRET" not in dump(sqlite_url)
    await engine.dispose()


async def test_a_long_reader_of_sqlite_fails_the_erasure_and_holds_up_no_writer(sqlite_url, monkeypatch):
    async with ColumnSessionService(sqlite_url) as service:
        await service.append_event(await service.create_session(**KEY), said("SECRET"))
        monkeypatch.setattr("session_store.database.sqlite.file.BUSY_TIMEOUT_SECONDS", 1)
        with contextlib.closing(sqlite3.connect(sa.make_url(sqlite_url).database)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM store_events").fetchall()
            erasing, writes = asyncio.ensure_future(erase_user(service, user_id="alice")), 0
            while not erasing.done():
                await service.create_session(app_name="shop", user_id="bob")
                writes += not await service.get_session(**KEY)
            with pytest.raises(DatabaseError, match=r"not fully erased.*long transaction"):
                await erasing
        assert writes > 5
        await erase_user(service, user_id="alice")
        assert b"SECRET" not in dump(sqlite_url)
