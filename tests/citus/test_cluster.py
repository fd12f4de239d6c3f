"""What is particular to Citus. `tox -e citus` also runs the kit and the tests of other features on a cluster."""

import asyncio
import contextlib
import re

import asyncpg
import pytest
import sqlalchemy as sa
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService
from session_store.operations import erase_user
from session_store.storage import tables
from session_store.storage.schema import sharding
from tests import plans
from tests.citus import clusters
from tests.protection.support import NEW, with_keys
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, asks, cli, run_turn, said, texts
from tests.test_failover import Writers


@pytest.fixture
def database(citus_server):
    with clusters.new_database(citus_server) as (url, _):
        yield url


@pytest.fixture
def with_a_spare_worker(citus_server):
    with clusters.new_database(citus_server, workers=-1) as (url, [spare]):
        yield url, spare


@contextlib.asynccontextmanager
async def writing(url, prefix=""):
    """Eight sessions on two drivers. No call may fail, and all that is acknowledged must be there at the end."""
    async with ColumnSessionService(url) as one, ColumnSessionService(url.replace("://", "+psycopg://")) as other:
        writers = Writers([one, one, other, other] * 2, prefix)
        await writers.go_on()
        yield writers
        await writers.go_on()
        await writers.assert_all_is_stored_once(url)


async def layout(url):
    rows = await sql(url, "SELECT table_name::text, distribution_column, colocation_id FROM citus_tables")
    return {name: (column, group) for name, column, group in rows}


def test_every_table_of_the_service_has_its_place():
    ours = {name for name in tables.metadata.tables if not name.startswith("store_legacy_")}
    assert {*sharding.SHARDED_BY, *sharding.ON_EVERY_NODE} == ours | {tables.VERSION_TABLE}


@pytest.mark.parametrize("url", ["sqlite", "postgresql"], indirect=True)
async def test_a_database_without_citus_is_refused(url, service):
    await service.prepare_tables()
    result = await cli("distribute", url)
    assert result.exit_code == 1
    assert "is not a Citus database" in result.output


async def test_a_store_is_sharded_with_its_rows_under_writers(database):
    key = KEY | {"app_name": "another"}
    async with ColumnSessionService(database) as service:
        session = await service.create_session(**key, state={"k": 1, "user:k": 2, "app:k": 3})
        await service.append_events(session, [said("before"), asks("q")])
        async with writing(database):
            await clusters.distribute(database)
        await service.append_event(session, said("after"))
    async with ColumnSessionService(database) as service:
        assert (await service.get_session(**key)).model_dump() == session.model_dump()
    placed = await layout(database)
    assert {placed[name] for name in sharding.SHARDED_BY} == {
        (column, placed["store_sessions"][1]) for column in ("id", "session_id")
    }
    sizes = "SELECT sum(pg_relation_size(logicalrelid)) FROM pg_dist_partition"
    assert await sql(database, sizes) == [(0,)], "the coordinator's copy would outlive an erasure"
    await clusters.distribute(database)
    assert await layout(database) == placed


async def test_the_printed_steps_do_the_same_in_an_awkward_schema(database):
    schema = "Bob's 100% \\ :store"
    async with ColumnSessionService(database, schema=schema) as service:
        await service.append_event(await service.create_session(**KEY), said("kept"))
        script = (await cli("distribute", database, "--schema", schema, "--sql")).stdout
        assert await layout(database) == {}
        connection = await asyncpg.connect(database)
        await connection.execute(script)
        await connection.close()
        assert len(await layout(database)) == len(sharding.SHARDED_BY) + len(sharding.ON_EVERY_NODE)
        for url in (database, database.replace("://", "+psycopg://")):
            assert "are sharded" in (await cli("distribute", url, "--schema", schema)).output
        assert texts(await service.get_session(**KEY)) == ["kept"]


async def test_what_is_in_the_way_is_named_and_nothing_changes(database):
    async def refusal():
        result = await cli("distribute", database)
        assert result.exit_code == 1
        return result.output

    assert "are missing. Run `session-store upgrade URL`" in await refusal()
    await cli("upgrade", database)
    await sql(database, "INSERT INTO store_upgrade VALUES (1, 'finished', NULL, NULL, 0, 0)")
    assert "drop-legacy" in await refusal()
    await sql(database, "DELETE FROM store_upgrade", "SELECT create_distributed_table('store_events', 'user_id')")
    assert "undistribute_table('store_events')" in await refusal()
    assert list(await layout(database)) == ["store_events"]


def test_a_cluster_without_workers_is_refused(citus_server):
    with clusters.new_database(citus_server, workers=0) as (url, _):
        assert "has no worker" in asyncio.run(cli("distribute", url)).output


async def shards_of_each_statement(url, work):
    """For each statement that `work` sends, the shards of sessions' data in its plan, as the number of each group."""
    with plans.noting_statements() as sent:
        await work()
    connection = await asyncpg.connect(url, server_settings={"citus.explain_all_tasks": "on"})
    groups = dict(await connection.fetch("SELECT shardid, shardminvalue FROM pg_dist_shard WHERE shardminvalue <> ''"))
    found = []
    for text, values in sent.items():
        # Citus cannot explain a statement with parameters, so the server writes them out.
        types = [kind.name for kind in (await connection.prepare(text)).get_parameters()]
        literals = [
            f"({await connection.fetchval(f'SELECT quote_nullable($1::{kind})', value)}::{kind})"
            for kind, value in zip(types, values, strict=True)
        ]
        written_out = re.sub(r"\$(\d+)", lambda number, literals=literals: literals[int(number[1]) - 1], text)
        plan = "\n".join(row[0] for row in await connection.fetch(f"EXPLAIN {written_out}"))
        assert set(re.findall(r"Task Count: (\d+)", plan)), plan
        tasks = max(map(int, re.findall(r"Task Count: (\d+)", plan)))
        found.append((tasks, {groups[int(id)] for id in re.findall(r"store_\w+?_(\d{6,})", plan) if int(id) in groups}))
    await connection.close()
    return found


async def test_an_append_and_a_load_each_go_to_one_shard(citus_url):
    async with ColumnSessionService(citus_url) as service:
        session = await service.create_session(**KEY)

        async def ordinary():
            await service.append_event(session, said("plain"))
            await service.append_event(session, said("with state", state={"k": 1}))
            await service.get_session(**KEY)
            await service.get_session(**KEY, config=GetSessionConfig(num_recent_events=1))

        statements = await shards_of_each_statement(citus_url, ordinary)
        assert {tasks for tasks, _ in statements} == {1}
        assert len(set().union(*(shards for _, shards in statements))) == 1
        listing = await shards_of_each_statement(citus_url, lambda: service.list_sessions(app_name=KEY["app_name"]))
        assert max(tasks for tasks, _ in listing) == 6


async def test_a_run_that_is_cut_off_before_the_store_is_sharded_is_recovered_after_it(database):
    gate, seen = Gate(), []
    async with with_keys(database, NEW) as service:
        await service.create_session(**KEY)
        runner = durable(service, payment(gate, seen=seen))
        await crash(database, runner, await held_at(gate, runner, (await asked(runner)).reply(True)), gate)
        await clusters.distribute(database)
        assert await sql(database, "SELECT pg_relation_size('store_journal')") == [(0,)]
        [run] = await durable(service, payment(gate, seen=seen)).recover()
    assert (run.status, seen, gate.keys) == ("finished", ["reserve", None], gate.keys[:1] * 2)
    assert await sql(database, "SELECT * FROM store_journal WHERE run > 0") == []


async def test_only_shared_state_takes_a_commit_in_two_phases(citus_url):
    async def two_phase_commits():
        return set(await sql(citus_url, "SELECT gid FROM pg_dist_transaction"))

    async with ColumnSessionService(citus_url) as service, durable(service, payment(Gate())) as runner:
        before = await two_phase_commits()
        await service.create_session(**KEY, state={"k": 1})
        await run_turn(runner, KEY, (await asked(runner)).reply(True))
        session = await service.get_session(**KEY)
        await service.append_events(session, [said("a", state={"k": 2}), said("b")])
        assert await two_phase_commits() - before == set()
        await service.append_event(session, said("shared", state={"user:k": 1}))
        assert await two_phase_commits() - before


@pytest.mark.parametrize("prefix", ["", "user:"])
async def test_calls_wait_for_a_worker_that_is_killed_and_nothing_is_lost(database, prefix):
    await sql(database, "ALTER SYSTEM SET citus.recover_2pc_interval = '2s'", "SELECT pg_reload_conf()")
    await clusters.distribute(database)
    async with writing(database, prefix) as writers:
        for worker in await clusters.workers_of(database) * 10:
            # When one of its processes dies of SIGKILL, PostgreSQL ends all others and recovers from its log.
            with pytest.raises((sa.exc.DBAPIError, OSError, asyncpg.PostgresError)):
                await sql(worker, "COPY (SELECT) TO PROGRAM 'kill -9 $PPID'")
            await writers.go_on()


async def test_a_worker_is_added_and_shards_move_under_writers(with_a_spare_worker):
    url, spare = with_a_spare_worker
    await clusters.distribute(url)
    async with writing(url):
        await clusters.add_worker(url, spare)
        await sql(url, "SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count')")
    on_the_spare = "SELECT 1 FROM citus_shards WHERE table_name = 'store_events'::regclass AND nodeport = :port"
    assert await sql(url, on_the_spare, port=sa.make_url(spare).port)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_transaction_that_reads_every_shard_may_then_write_shared_state(citus_url, driver):
    """Citus opens more connections to a worker when it is slow. This setting makes it do so every time."""
    url = citus_url.replace("://", f"+{driver}://") + "?options=-c%20citus.force_max_query_parallelization%3Don"
    async with with_keys(url, NEW) as service:
        session = await service.create_session(**KEY, state={"user:k": 1, "k": 2})
        assert (await service.get_session(**KEY)).state == session.state == {"user:k": 1, "k": 2}
        assert await erase_user(service, user_id=KEY["user_id"]) == {"sessions": 1, "files": 0}
