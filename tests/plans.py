"""Asks the database how it runs each statement that the service and the listings send."""

import asyncio
import contextlib
import datetime
import re
import sqlite3
from unittest import mock

import asyncpg
import sqlalchemy as sa
from google.adk.events import Event
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService, Deadline, DurableRunner, operations
from session_store.database.transaction import Compiled
from session_store.events.ids import hash_of
from tests.runs.support import Gate, payment
from tests.servers import postgresql_release, sql
from tests.support import asks, reply_to, run_turn, said


async def fill(url, service, sessions):
    """Ten events, a key, a run and a decision in each session, ten keys for each user, and some open interrupts."""
    await service.prepare_tables()
    numbers = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
    owners = "app_name, user_id, id"
    await sql(
        url,
        f"""{numbers.format(sessions)} INSERT INTO store_sessions
            SELECT 'app', 'user-' || (i / 5), 'session-' || i, i, 10, i, i, i, NULL FROM n""",
        f"""{numbers.format(10)} INSERT INTO store_events (app_name, user_id, session_id, seq, id, invocation_id,
            author, timestamp, content)
            SELECT {owners}, i, 'event-' || i, 'e', 'agent', i, '{{"parts":[{{"text":"hi"}}]}}'
            FROM store_sessions, n""",
        """UPDATE store_events SET long_running_tool_ids = '["q"]' WHERE seq IN (8, 10)""",
        """UPDATE store_events SET content = '{"parts":[{"function_response":{"id":"q"}}]}' WHERE seq = 9""",
        f"""INSERT INTO store_decisions SELECT {owners}, 9, '{hash_of("q")}', 8, 'tool', NULL, 8, update_time,
            CASE WHEN incarnation % 50 = 0 THEN '{hash_of("kim")}' ELSE 'other' END, 0 FROM store_sessions""",
        f"INSERT INTO store_session_states SELECT {owners}, 'h', 'k', NULL, '1', 0, 0 FROM store_sessions",
        f"""{numbers.format(10)} INSERT INTO store_user_states
            SELECT app_name, user_id, 'h' || i, 'k' || i, NULL, '1', i, 0 FROM store_sessions, n
            GROUP BY app_name, user_id, i""",
        f"""INSERT INTO store_interrupts SELECT {owners}, '{hash_of("q")}', 'q', 'tool', NULL, update_time, 10, 0
            FROM store_sessions WHERE incarnation % 10 = 0""",
        f"""INSERT INTO store_runs SELECT {owners}, 1, 0, 'run', 'finished', 'e', 0, 0, 1, 0, update_time, update_time,
            0, 10, NULL FROM store_sessions""",
        f"INSERT INTO store_attachments SELECT {owners}, 'name', 0, 'clear', 'data' FROM store_sessions",
        f"INSERT INTO store_journal SELECT {owners}, 'request:h', 1, 0, 'digest', NULL FROM store_sessions",
        "ANALYZE",
    )


async def _statistics(url, query):
    """On PostgreSQL, where a connection reports its counts as it closes."""
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    # On Citus the nodes keep connections to each other, to look for deadlocks.
    clients = "backend_type = 'client backend' AND NOT starts_with(application_name, 'citus_internal')"
    while await sql(url, f"{others} AND {clients}"):
        await asyncio.sleep(0.02)
    if await postgresql_release(url) < 15:
        await asyncio.sleep(0.7)  # A collector passes the counts on, twice a second.
    return await sql(url, query)


async def table_scans(url, table):
    return dict(await _statistics(url, "SELECT relname, seq_scan FROM pg_stat_user_tables"))[table]


async def rows_scanned(url):
    return dict(await _statistics(url, "SELECT relname, seq_tup_read FROM pg_stat_user_tables"))


async def index_entries_read(url):
    return dict(await _statistics(url, "SELECT relname, sum(idx_tup_read) FROM pg_stat_user_indexes GROUP BY 1"))


async def indexes_used(url, table):
    used = await _statistics(url, "SELECT relname, indexrelname FROM pg_stat_user_indexes WHERE idx_scan > 0")
    return {index for name, index in used if name == table}


async def _work(service):
    key = {"app_name": "app", "user_id": "user-7", "session_id": "new"}
    session, question = await service.create_session(**key, state={"k": 1}), asks("q")
    await service.append_event(session, said("hi", state={"k": 2, "user:k": 2, "app:k": 2}))
    await service.append_events(session, [said("a"), question])
    await service.append_event(session, Event(author="user", content=reply_to(question, ok=True)))
    for config in (None, None, GetSessionConfig(num_recent_events=20), GetSessionConfig(after_timestamp=1)):
        await service.get_session(**key, config=config)
    await service.list_sessions(app_name="app", user_id="user-7")
    await service.get_user_state(app_name="app", user_id="user-7")
    for listing, filters in [
        (operations.page_sessions, {}),
        (operations.page_sessions, {"app_name": "app", "updated_after": 5, "newest_first": False}),
        (operations.page_sessions, {"app_name": "app", "user_id": "user-7"}),
        (operations.page_events, key),
        (operations.list_interrupts, {}),
        (operations.list_interrupts, {"app_name": "app", "user_id": "user-8"}),
        (operations.list_interrupts, {"answered": True}),
        (operations.list_interrupts, {"answered": True, "answered_by": "kim"}),
        (
            operations.list_interrupts,
            {"answered": True, "app_name": "app", "since": datetime.datetime.fromtimestamp(9, datetime.UTC)},
        ),
        (operations.list_interrupts, {"answered": True, "app_name": "app", "user_id": "user-8"}),
    ]:
        await listing(service, **filters, cursor=(await listing(service, **filters, limit=2)).next_cursor)
    runner = DurableRunner(
        app_name="app", node=payment(Gate()), session_service=service, on_interrupt=lambda _: Deadline(60, False)
    )
    *_, asking = await run_turn(runner, key, "go", request_id="first")
    await run_turn(runner, key, reply_to(asking, result=True))
    await runner.recover()
    await runner.close()
    await service.delete_session(**key)


@contextlib.contextmanager
def noting_statements():
    """Yields the last arguments of each statement that is sent meanwhile, by its text."""
    sent, arguments, fetch = {}, Compiled.arguments, asyncpg.Connection.fetch

    def noting_compiled(compiled, parameters):
        sent[compiled.sql] = arguments(compiled, parameters)
        return sent[compiled.sql]

    def noting_direct(connection, statement, *values, **options):
        sent.update({statement: values} if values else {})
        return fetch(connection, statement, *values, **options)

    with (
        mock.patch.object(Compiled, "arguments", noting_compiled),
        mock.patch.object(asyncpg.Connection, "fetch", noting_direct),
    ):
        yield sent


async def scans_by_hot_statements(url):
    """The number of statements, and the lines of their plans that read a whole table of sessions' data."""
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()
        with noting_statements() as sent:
            await _work(service)
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(sa.make_url(url).database)) as connection:
            lines = [
                row[-1]
                for text, values in sent.items()
                for row in connection.execute(f"EXPLAIN QUERY PLAN {text}", values)
            ]
    else:
        connection = await asyncpg.connect(url)
        lines = [row[0] for text, values in sent.items() for row in await connection.fetch(f"EXPLAIN {text}", *values)]
        await connection.close()
    # The tables left out hold a row or two here. The first app's name is one step into an index.
    scan = re.compile(
        r"(SCAN|Seq Scan on) store_(?!upgrade|keys|alembic_version|app_states)(?!sessions USING COVERING INDEX)"
        r"(?!decisions USING INDEX store_decisions_by_time)"  # A first page walks it from its start.
    )
    return len(sent), [line for line in lines if scan.search(line)]
