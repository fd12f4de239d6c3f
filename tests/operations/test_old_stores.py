"""`prune` on sessions of any length, and on the runs of sessions that live on."""

import datetime

import pytest
from google.adk import Workflow
from google.adk.workflow import node

from session_store import ColumnSessionService, operations
from session_store.errors import AlreadyAnsweredError, InvalidInputError, StoreError
from session_store.operations import check_store, list_runs, prune
from session_store.operations.retention import old_runs
from session_store.storage.sessions import deleting
from tests.protection.support import a_file, sends
from tests.runs.support import Gate, asked, durable, payment
from tests.servers import sql
from tests.support import KEY, cli_json, run_turn, said

DAY = datetime.timedelta(days=1)
AGEING = "UPDATE store_runs SET end_time = end_time - 200000"
CHAT = Workflow(name="chat", edges=[("START", node(lambda: "hello", name="greet"))])
COUNTING = """
    CREATE TABLE deletes (transaction bigint, events bigint);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO deletes SELECT txid_current(), count(*) FROM gone; RETURN NULL; END';
    CREATE TRIGGER note AFTER DELETE ON store_events REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()"""


async def numbers(service):
    return [run.number for run in reversed((await list_runs(service, **KEY)).items)]


async def test_no_statement_deletes_more_than_a_batch_of_events(postgresql_url):
    lengths = [900] * 6 + [20_000, 5]
    async with ColumnSessionService(postgresql_url) as service:
        for number in range(len(lengths)):
            await service.create_session(**KEY | {"session_id": str(number)})
        await sql(
            postgresql_url,
            f"UPDATE store_sessions SET update_time = id::int, seq = (ARRAY{lengths})[id::int + 1]",
            "INSERT INTO store_events (app_name, user_id, session_id, seq, id, invocation_id, author, timestamp) "
            "SELECT app_name, user_id, id, n, n, 'i', 'a', 1 FROM store_sessions, generate_series(1, seq) n",
            *COUNTING.split(";\n"),
        )
        assert (await prune(service, older_than=DAY))["events"] == sum(lengths)
    by_transaction = "SELECT sum(events), max(events) FROM deletes GROUP BY transaction ORDER BY transaction"
    assert await sql(postgresql_url, by_transaction) == [(1800, 900)] * 3 + [(20_000, 2000), (5, 5)]


async def test_a_row_that_a_trigger_keeps_in_a_long_session_is_noticed(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        await service.append_events(await service.create_session(**KEY), [said("", timestamp=1) for _ in range(300)])
        keeping = "CREATE TRIGGER keep BEFORE DELETE ON store_events WHEN OLD.seq = 7 BEGIN SELECT RAISE(IGNORE); END"
        await sql(sqlite_url, keeping)
        with pytest.raises(StoreError, match="still in store_events"):
            await prune(service, older_than=DAY)


async def test_a_long_session_goes_whole_and_alone(url, monkeypatch):
    for name in ("EVENTS_DELETED_AT_ONCE", "_PIECES_DELETED_AT_ONCE", "_LONG_SESSION"):
        monkeypatch.setattr(deleting, name, 2)
    async with ColumnSessionService(url, min_attachment_bytes=10) as service:
        for name in ("s0", "s1", "s2"):
            session = await service.create_session(**KEY | {"session_id": name})
            await service.append_events(session, [sends(a_file(20, n), state={f"k{n}": n}) for n in range(7)])
        await service.delete_session(**KEY)
        assert ((checkup := await check_store(service)).faults, checkup.events) == ([], 14)


async def test_old_runs_go_and_those_that_are_needed_stay(url, service, session):
    gate = Gate()
    async with durable(service, CHAT) as chat, durable(service, payment(gate)) as pays:
        await run_turn(chat, KEY, "1", request_id="first")
        reply = (await asked(pays)).reply(True)
        await run_turn(pays, KEY, reply)
        await run_turn(chat, KEY, "4")
        still_open = await asked(pays)
        await run_turn(chat, KEY, "6")
        await run_turn(chat, KEY, "7")
        await sql(url, f"{AGEING} WHERE number <> 6")
        events, decided = (
            (await service.get_session(**KEY)).events,
            await operations.list_interrupts(service, answered=True),
        )

        assert (await prune(service, runs_older_than=DAY, dry_run=True))["runs"] == 2
        assert (await prune(service, runs_older_than=DAY, app_name="other"))["runs"] == 0
        assert (await cli_json("prune", url, "--runs-older-than", "1d"))["runs"] == 2
        assert (await numbers(service), await sql(url, "SELECT * FROM store_journal WHERE run = 1")) == (
            [2, 3, 5, 6, 7],
            [],
        )
        assert (await service.get_session(**KEY)).events == events
        assert await operations.list_interrupts(service, answered=True) == decided
        with pytest.raises(AlreadyAnsweredError):
            await run_turn(pays, KEY, reply)
        await run_turn(pays, KEY, still_open.reply(True))
    assert ((await numbers(service))[-1], len(set(gate.keys)), len(gate.keys)) == (8, 2, 2)
    assert (await check_store(service)).faults == []
    with pytest.raises(InvalidInputError, match="--runs-older-than"):
        await prune(service)


async def test_a_run_stays_for_what_its_journal_still_holds(url, service, session, monkeypatch):
    monkeypatch.setattr(old_runs, "_ROWS_AT_ONCE", 2)
    async with durable(service, CHAT) as chat:
        for _ in range(9):
            await run_turn(chat, KEY, "hello")
    insert = "INSERT INTO store_journal VALUES ('shop', 'alice', 's1', '{}', {}, 0, '', NULL)"
    await sql(url, AGEING, *map(insert.format, ("question:h", "invocation:h", "task"), (2, 4, 5)))
    assert ((await prune(service, runs_older_than=DAY))["runs"], await numbers(service)) == (6, [2, 4, 9])


async def test_an_invocation_that_is_resumed_during_the_prune_keeps_its_runs(url, service, session, monkeypatch):
    async with durable(service, CHAT) as chat:
        for _ in range(3):
            await run_turn(chat, KEY, "hello")
        await sql(url, AGEING)
        *_, first = (await list_runs(service)).items
        browse = service._store.browse

        async def then_resume(work):
            monkeypatch.undo()
            found = await browse(work)
            await run_turn(chat, KEY, "more")
            await sql(url, "UPDATE store_runs SET invocation_id = :id WHERE number = 4", id=first.invocation_id)
            return found

        monkeypatch.setattr(service._store, "browse", then_resume)
        assert ((await prune(service, runs_older_than=DAY))["runs"], await numbers(service)) == (1, [1, 3, 4])
