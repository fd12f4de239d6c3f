"""Forks, a loop for each request, cancellations, and engines that are set up in other ways."""

import asyncio
import contextlib
import gc
import itertools
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService
from session_store.database.pools import LOOPS_WITH_A_POOL
from session_store.errors import AlreadyAnsweredError, DatabaseError
from tests.conftest import DATABASES
from tests.servers import sql
from tests.support import KEY, ROOT, asks, reply_to, said, texts

DRIVERS = ["sqlite+aiosqlite", "postgresql+asyncpg", "postgresql+psycopg", "mysql+aiomysql", "mysql+asyncmy"]


@pytest.fixture(params=[driver for driver in DRIVERS if driver.partition("+")[0] in DATABASES])
def driver_url(request):
    url = request.getfixturevalue(f"{request.param.partition('+')[0]}_url")
    return sa.make_url(url).set(drivername=request.param).render_as_string(hide_password=False)


async def connections_to(url):
    if url.startswith("postgresql"):
        query = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database() AND usename IS NOT NULL"
    else:
        query = "SELECT count(*) - 1 FROM information_schema.processlist WHERE db = DATABASE()"
    return (await sql(url, query))[0][0]


FORK = """
import asyncio, os, sys
from session_store import ColumnSessionService
from tests.support import KEY, said

service, loop = ColumnSessionService(sys.argv[1], reconnect_patience=0), asyncio.new_event_loop()
session = loop.run_until_complete(service.create_session(**KEY))

async def append(first, last):
    session = await service.get_session(**KEY)
    for number in range(first, last):
        await service.append_event(session, said(str(number)))

async def connection_id():
    query = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT connection_id()"}.get(service.db_engine.name)
    async with service.db_engine.connect() as connection:
        return (await connection.exec_driver_sql(query or "SELECT 1")).scalar()

async def child():
    await append(0, 5)
    os.write(halfway[1], b".")
    os.read(parent_closed[0], 1)
    await append(5, 10)
    await service.close()

before = loop.run_until_complete(connection_id())
if os.fork() == 0:
    sys.exit()  # As a worker ends: everything that it inherited is freed.
os.wait()
assert loop.run_until_complete(connection_id()) == before

halfway, parent_closed = os.pipe(), os.pipe()
if os.fork() == 0:
    sys.exit(asyncio.run(child()))
os.close(halfway[1])
os.read(halfway[0], 1)
loop.run_until_complete(service.close())
os.write(parent_closed[1], b".")
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_a_forked_child_and_its_parent_leave_each_others_connections_alone(driver_url):
    done = subprocess.run([sys.executable, "-c", FORK, driver_url], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    async with ColumnSessionService(driver_url) as service:
        assert texts(await service.get_session(**KEY)) == list("0123456789")


FORKS_UNDER_LOAD = """
import asyncio, multiprocessing, sys
from session_store import ColumnSessionService
from tests.support import KEY, said

service = ColumnSessionService(sys.argv[1])

async def write(name, count):
    session = await service.create_session(**KEY | {"session_id": name})
    for number in range(count):
        await service.append_event(session, said(str(number)))

async def main():
    writers, children = asyncio.gather(*(write(f"parent{n}", 20) for n in range(4))), []
    for n in range(4):
        await asyncio.sleep(0.01)
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(write(f"child{n}", 20)))
        child.start()
        children.append(child)
    await writers
    await service.close()
    assert [child.join() or child.exitcode for child in children] == [0] * 4

asyncio.run(service.prepare_tables())
asyncio.run(main())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_multiprocessing_from_a_running_loop_loses_nothing(url):
    done = subprocess.run(
        [sys.executable, "-c", FORKS_UNDER_LOAD, url], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert await sql(url, "SELECT count(*) FROM store_events") == [(160,)]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("closed", [True, False], ids=["closed by hand", "dropped"])
def test_a_loop_for_each_request_keeps_threads_and_connections_bounded(driver_url, closed):
    service, threads = ColumnSessionService(driver_url), threading.active_count()
    session = asyncio.run(service.create_session(**KEY))
    for number in range(40):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(service.append_event(session, said(str(number))))
        if closed:
            loop.close()
    assert len(asyncio.run(service.get_session(**KEY)).events) == 40
    # For each pool: the thread of its SQLite connection, or the one that its loop looks up host names on.
    assert threading.active_count() - threads <= LOOPS_WITH_A_POOL + 2
    if not driver_url.startswith("sqlite"):
        assert asyncio.run(connections_to(driver_url)) <= LOOPS_WITH_A_POOL + 1
    asyncio.run(service.close())
    del service
    gc.collect()


async def cancel_at(step, call, again):
    """Cancels after this many turns of the loop that follow the start. Returns whether the call was still running."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    for _ in range(step):
        await asyncio.sleep(0)
        if not task.done():
            threading.Event().wait(0.0003)  # Lets the server answer, so that a turn is about one await.
    cancelled = task.cancel()
    while not task.done():
        await asyncio.sleep(0)
        if again:  # As anyio does, and so Starlette.
            task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        task.result()
    return cancelled


@pytest.mark.parametrize("again", [False, True], ids=["once", "at every later await too"])
@pytest.mark.parametrize("own_engine", [False, True], ids=["our engine", "the caller's engine"])
async def test_a_cancellation_at_any_await_costs_no_pool_slot_and_no_event(driver_url, own_engine, again):
    pool = {"pool_size": 3, "max_overflow": 0, "pool_timeout": 20}
    engine = create_async_engine(driver_url, **pool) if own_engine else None
    async with (
        ColumnSessionService(db_engine=engine) if engine else ColumnSessionService(driver_url, **pool) as service
    ):
        session, sent = await service.create_session(**KEY), []

        async def append(count):
            batch = [said(str(len(sent) + n), state={"n": len(sent) + n}) for n in range(count)]
            sent.extend(batch)
            await service.append_events(session, batch)

        calls = [lambda: service.list_sessions(app_name="shop"), lambda: append(1), lambda: append(2)]
        for call in calls:
            for step in itertools.count():
                cancelled = await cancel_at(step, call(), again)
                # Sent again, as after any doubt. It also opens a connection in place of one that was cut off.
                await service.append_events(session, sent[-2:])
                await service.get_session(**KEY)
                if not cancelled:
                    break
            assert step > 0
        loaded = await service.get_session(**KEY)
        assert (loaded.events, loaded.state) == (sent, {"n": len(sent) - 1})
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        assert service.db_engine.pool.checkedout() == 0
    if engine:
        await engine.dispose()


AUTOCOMMIT = {
    "option": {"isolation_level": "AUTOCOMMIT"},
    "execution option": {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
    "driver": {"connect_args": {"autocommit": True}},
    "no reset": {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None},
    "serializable": {"execution_options": {"isolation_level": "SERIALIZABLE"}},
}


@pytest.mark.parametrize("setting", AUTOCOMMIT)
@pytest.mark.parametrize("own_engine", [False, True], ids=["our engine", "the caller's engine"])
async def test_a_refused_batch_leaves_nothing_whatever_the_engines_options(driver_url, own_engine, setting):
    options = AUTOCOMMIT[setting] | {"pool_size": 1, "max_overflow": 0}
    if setting == "driver" and driver_url.startswith(("sqlite", "postgresql+asyncpg")):
        # These drivers have no such argument. It is SQLite's way to autocommit, and asyncpg always does.
        options["connect_args"] = {"isolation_level": None} if driver_url.startswith("sqlite") else {}
    engine = create_async_engine(driver_url, **options) if own_engine else None
    opened = ColumnSessionService(db_engine=engine) if engine else ColumnSessionService(driver_url, **options)
    async with opened as service:
        session, question = await service.create_session(**KEY), asks("q")
        await service.append_events(session, [question, Event(author="user", content=reply_to(question, ok=True))])
        with pytest.raises(AlreadyAnsweredError):
            refused = Event(author="user", content=reply_to(question, ok=False))
            await service.append_events(session, [said("lost", state={"k": 1}), refused])
        await service.append_event(session, said("kept"))
        assert await sql(driver_url, "SELECT count(*) FROM store_events") == [(3,)]
        assert (await service.get_session(**KEY)).state == {}
        if engine and setting != "serializable" and options.get("connect_args") != {}:
            async with service.db_engine.connect() as connection:
                await connection.execute(sa.text("DELETE FROM store_interrupts"))
            assert await sql(driver_url, "SELECT 1 FROM store_interrupts") == [], "the engine no longer autocommits"
    if engine:
        await engine.dispose()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_plan_that_an_alter_table_outdated_is_prepared_again(postgresql_url, driver):
    async with ColumnSessionService(postgresql_url.replace("://", f"+{driver}://"), pool_size=1) as service:
        await service.create_session(**KEY, state={"k": 1})
        for _ in range(8):  # psycopg prepares a statement from its fifth use on.
            await service.list_sessions(app_name="shop")
        await sql(postgresql_url, "ALTER TABLE store_session_states ALTER name TYPE varchar(500)")
        assert (await service.list_sessions(app_name="shop")).sessions[0].state == {"k": 1}


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_full_server_is_waited_for_and_then_named(postgresql_url, driver):
    role = f"few_{sa.make_url(postgresql_url).database}"
    owner = f"ALTER DATABASE {sa.make_url(postgresql_url).database} OWNER TO {role}"
    await sql(postgresql_url, f"CREATE ROLE {role} LOGIN PASSWORD 'pw' CONNECTION LIMIT 0", owner)
    url = sa.make_url(postgresql_url).set(drivername=f"postgresql+{driver}", username=role, password="pw")
    with pytest.raises(DatabaseError, match=r"too many connections.*Lower pool_size.*reconnect_patience"):
        await ColumnSessionService(url, reconnect_patience=0.1).prepare_tables()
    async with ColumnSessionService(url) as service:
        creating = asyncio.ensure_future(service.create_session(**KEY))
        await asyncio.sleep(0.1)
        await sql(postgresql_url, f"ALTER ROLE {role} CONNECTION LIMIT 5")
        assert (await creating).id == "s1"


@pytest.mark.parametrize("driver", ["aiomysql", "asyncmy"])
@pytest.mark.skipif(os.name == "nt", reason="uvloop does not run on Windows")
def test_a_connection_that_mysql_timed_out_is_replaced_under_uvloop(mysql_url, driver):
    import uvloop

    async def idle_in_between():
        options = {"connect_args": {"init_command": "SET wait_timeout = 1"}}
        async with ColumnSessionService(mysql_url.replace("://", f"+{driver}://"), **options) as service:
            session = await service.create_session(**KEY)
            while await connections_to(mysql_url):
                await asyncio.sleep(0.2)
            await service.append_event(session, said("after the timeout"))
            return texts(await service.get_session(**KEY))

    assert uvloop.run(idle_in_between()) == ["after the timeout"]


READ_AS_NOBODY = """
import asyncio, os, sys
from session_store import ColumnSessionService
from session_store.errors import DatabaseError
from tests.support import KEY, said, texts

async def main(url):
    await ColumnSessionService("sqlite://").create_session(**KEY)  # Imports all, while it may still be read.
    if os.geteuid() == 0:
        os.setuid(65534)
    async with ColumnSessionService(url) as service:
        for _ in sys.stdin:
            session = await service.get_session(**KEY)
            print(*texts(session), flush=True)
        try:
            await service.append_event(session, said("refused"))
        except DatabaseError as error:
            print(error)

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX rights")
@pytest.mark.parametrize("form", ["{}", "{}?mode=ro", "file:{}?mode=ro&uri=true"])
async def test_a_sqlite_file_in_a_read_only_folder_is_read(form):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/sessions.db"

        async def append(service, text):
            os.chmod(folder, 0o755)
            await service.append_event(await service.get_session(**KEY), said(text))

        def read():
            os.chmod(folder, 0o555)
            print(file=reader.stdin, flush=True)
            return reader.stdout.readline().split()

        async with ColumnSessionService(f"sqlite:///{path}") as service:
            await service.create_session(**KEY)
            await append(service, "one")
        os.chmod(path, 0o644)  # A new file is private.
        os.chmod(folder, 0o555)
        command = [sys.executable, "-c", READ_AS_NOBODY, f"sqlite:///{form.format(path)}"]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
            assert read() == ["one"]
            await append(service, "two")
            assert read() == ["one", "two"], "with a writer that has the file open"
            os.chmod(folder, 0o755)
            await service.close()
            assert read() == ["one", "two"]
            assert "right to write to the file and its folder" in reader.communicate()[0]
        os.chmod(folder, 0o755)


async def test_mode_ro_is_not_ignored(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.create_session(**KEY)
    async with ColumnSessionService(f"{sqlite_url}?mode=ro") as service:
        assert (await service.get_session(**KEY)).id == "s1"
        with pytest.raises(DatabaseError, match="without mode=ro"):
            await service.append_event(session, said("refused"))
    with contextlib.closing(sqlite3.connect(sa.make_url(sqlite_url).database)) as connection:
        assert connection.execute("SELECT count(*) FROM store_events").fetchall() == [(0,)]
