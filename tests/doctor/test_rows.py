"""`doctor` finds every damage to rows, and none in a healthy store."""

import asyncio
import io
import random
import tracemalloc

import pytest
from google.adk.sessions.base_session_service import GetSessionConfig

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import InvalidInputError
from session_store.operations import check_store
from session_store.storage import tables
from tests.doctor.stores import OPTIONS, converse, damaged_at_random, import_again, recover_a_payment
from tests.protection.support import NEW, OLD, id_of, with_keys
from tests.released.support import migrated_from
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, cli, cli_json, run_turn, said


def codes(checkup):
    return {fault.code: fault.severity for fault in checkup.faults}


async def everything(url):
    return [sorted(map(repr, await sql(url, f"SELECT * FROM {name}"))) for name in tables.metadata.tables]


@pytest.mark.parametrize(("seed", "keys"), [(1, []), (2, [OLD])])
async def test_every_damage_is_found_in_its_session_and_nothing_changes(url, seed, keys):
    async with with_keys(url, *keys, **OPTIONS) as service:
        expected = await damaged_at_random(url, service, seed)
        before, checkup = await everything(url), await check_store(service)
    assert (checkup.ok, {fault.user_id for fault in checkup.faults} - set(expected)) == (False, set())
    for user, (wanted, statement) in expected.items():
        assert {f.code for f in checkup.faults if f.user_id == user and f.severity == "damage"} & {*wanted}, statement
    assert await everything(url) == before


@pytest.mark.parametrize("keys", [[], [OLD]])
async def test_a_healthy_store_under_load_has_no_fault(url, keys):
    async with with_keys(url, *keys, **OPTIONS) as service:
        await recover_a_payment(url, service)

        async def talk(seed):
            for number in range(5):
                key = await converse(service, random.Random(10 * seed + number), f"user{seed}", f"s{number}")
                if number % 2:
                    await (import_again(service, key) if seed else service.delete_session(**key))

        async def pay():
            async with durable(service, payment(Gate())) as runner:
                for number in range(3):
                    await service.create_session(**(key := KEY | {"session_id": f"paid{number}"}))
                    await run_turn(runner, key, "go")
                    [question] = (await operations.list_interrupts(service, **key)).items
                    await run_turn(runner, key, question.reply(True))

        load, checkups = asyncio.gather(pay(), *map(talk, range(3))), []
        while not load.done():
            checkups.append(await check_store(service))
        await load
        checkups.append(await check_store(service))
    assert ([each.faults for each in checkups if each.faults], len(checkups) > 1) == ([], True)
    assert (checkups[-1].sessions, checkups[-1].unverifiable) == (17, 0)


async def test_an_edit_shows_on_either_side_of_a_takeover_until_it_is_accepted(url, service):
    await recover_a_payment(url, service)
    assert (await cli("doctor", url)).output.endswith("Found nothing wrong.\n")
    for seq in (1, len((await service.get_session(**KEY)).events)):
        await sql(url, f"UPDATE store_events SET output = '\"redacted\"' WHERE seq = {seq}")
        found = await cli("doctor", url, "--repair")
        assert (found.exit_code, "Damage [edited-events] in app 'shop', user 'alice'" in found.output) == (1, True)
        assert (await cli_json("doctor", url, "--accept", "edited-events"))["counts"] == {"edited-events": 1}
        assert (await cli_json("doctor", url, "--repair", "--accept", "edited-events"))["repaired"] == 1
        await service.append_event(await service.get_session(**KEY), said("more"))
        assert (await check_store(service)).faults == []
    with pytest.raises(InvalidInputError, match="It takes: edited-events"):
        await check_store(service, accept=["missing-events"])


async def test_an_import_onto_a_session_that_was_taken_over_is_no_edit(url, service):
    await recover_a_payment(url, service, crashes=1)
    async with ColumnSessionService("sqlite://") as copy:
        await operations.export_sessions(service, there := io.BytesIO())
        await operations.import_sessions(copy, io.BytesIO(there.getvalue()))
        await copy.append_event(await copy.get_session(**KEY), said("more", state={"k": 1}))
        await operations.export_sessions(copy, back := io.BytesIO())
    assert (await operations.import_sessions(service, io.BytesIO(back.getvalue())))["events"] == 1
    assert ((checkup := await check_store(service)).faults, checkup.unverifiable) == ([], 0)


async def test_a_repair_does_not_open_a_question_again_whose_reply_was_deleted(url, service):
    await converse(service, random.Random(0), "alice", "s1")
    await sql(url, "DELETE FROM store_events WHERE author = 'user' AND invocation_id = 'asking'")
    before = await everything(url)
    assert codes(await check_store(service, repair=True, accept=["edited-events"])) == {"missing-events": "damage"}
    assert await everything(url) == before


async def test_runs_that_nobody_recovers_and_their_journals(url, service, session):
    gate = Gate()
    runner = durable(service, payment(gate))
    turn = await held_at(gate, runner, (await asked(runner)).reply(True))
    assert codes(await check_store(service)) == {}
    await crash(url, runner, turn, gate)
    assert (codes(checkup := await check_store(service)), checkup.ok) == ({"abandoned-run": "warning"}, True)
    await sql(url, "UPDATE store_runs SET lease_until = create_time - 600")
    assert (codes(checkup := await check_store(service)), checkup.ok) == ({"abandoned-run": "blocker"}, False)
    await sql(url, "UPDATE store_journal SET position = position + 100 WHERE part = 'steps'")
    assert "broken-journal" in codes(await check_store(service))
    await sql(url, "DELETE FROM store_journal", "UPDATE store_runs SET end_seq = 99 WHERE number = 1")
    assert {"broken-journal", "impossible-runs"} < codes(await check_store(service)).keys()


async def test_keys_that_the_process_or_the_store_lacks(url, service):
    await converse(service, random.Random(0), "clear", "s1")
    for key, user in ((OLD, "old"), (NEW, "new")):
        async with with_keys(url, key, OLD) as writer:
            await converse(writer, random.Random(0), user, "s1")
    async with with_keys(url, OLD) as reader:
        [fault] = (checkup := await check_store(reader)).faults
        assert (fault.code, id_of(NEW) in fault.message, checkup.sessions) == ("missing-key", True, 2)
    async with with_keys(url, NEW, OLD) as reader:
        assert ((checkup := await check_store(reader)).faults, checkup.unverifiable) == ([], 0)
        await operations.rekey(reader)
        assert ((checkup := await check_store(reader)).faults, checkup.unverifiable) == ([], 1)
        await sql(url, "DELETE FROM store_keys")
        assert codes(await check_store(reader)) == {"unlisted-key": "damage"}
        await operations.rekey(reader)
        assert codes(await check_store(reader)) == {}


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "plain"), ("0.2.0", "plain"), ("0.2.0", "live")])
async def test_what_earlier_releases_stored_is_healthy_but_cannot_show_an_edit(url, release, name):
    await migrated_from(release, name, url)
    if name == "live":
        assert (await legacy.finish(url)).ok
    checkup = await cli_json("doctor", url, "--repair")
    assert (checkup["faults"], checkup["unverifiable"] > 0) == ([], True)


async def test_a_load_that_sees_a_gap_says_so(url, service, session, caplog):
    async def warnings(**config):
        caplog.clear()
        await service.get_session(**KEY, config=GetSessionConfig(**config))
        return sum("has a gap in its events" in line for line in caplog.messages)

    await service.append_events(session, [said("hello", timestamp=time) for time in (5, 1, 5, 5, 5)])
    selections = [{}, {"num_recent_events": 2}, {"num_recent_events": 4}, {"after_timestamp": 3}]
    assert [await warnings(**each) for each in selections] == [0, 0, 0, 0]
    await sql(url, "DELETE FROM store_events WHERE seq = 3")
    assert [await warnings(**each) for each in selections] == [1, 0, 1, 0]
    await sql(url, "DELETE FROM store_events WHERE seq = 5")
    assert await warnings(num_recent_events=1) == 1


async def test_memory_does_not_grow_with_a_sessions_text_or_the_number_of_faults(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.create_session(**KEY)
        await service.append_events(session, [said("x" * 20_000) for _ in range(2000)])
        orphans = ", ".join(f"('shop', 'u', 's{n}', 'steps', 1, 0, '', NULL)" for n in range(250))
        await sql(sqlite_url, f"INSERT INTO store_journal VALUES {orphans}")
        tracemalloc.start()
        checkup = await check_store(service)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (checkup.events, len(checkup.faults), checkup.counts) == (2000, 100, {"orphaned-rows": 250})
    assert peak < 15_000_000, "the session has 40 MB of text"
