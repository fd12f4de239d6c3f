"""What `SinceCompaction` reads, and how it works with the store's other features."""

import gc

import pytest
from google.adk import Workflow
from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig
from google.adk.events import Event, EventActions
from google.genai import types

from benchmarks.long_sessions import Brief, chat, compacted
from session_store import ColumnSessionService, DurableRunner, SinceCompaction, adk, legacy
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec
from session_store.events.encryption import new_key
from session_store.operations import export_sessions, import_sessions, rekey
from tests.legacy.support import WITH_JSON, kind_of, restore
from tests.runs.support import Gate
from tests.servers import sql
from tests.support import cli, run_turn

SHORT = SinceCompaction(overlap_size=1)


@pytest.fixture
def rows_read(monkeypatch):
    decrypt, seqs = Codec.decrypt_row, []
    monkeypatch.setattr(
        Codec, "decrypt_row", lambda codec, owner, seq, row: seqs.append(seq) or decrypt(codec, owner, seq, row)
    )
    return seqs


async def ids(service, key, config=SHORT):
    return [event.id for event in (await service.get_session(**key, config=config)).events]


async def test_after_one_whole_load_any_process_reads_only_a_few_events(url, rows_read):
    keys = [new_key()]
    async with ColumnSessionService(url, encryption_keys=keys, min_attachment_bytes=10) as service:
        key = await compacted(service, 400)
        image = types.UserContent(types.Part.from_bytes(data=b"image" * 10, mime_type="image/png"))
        session = await service.get_session(**key, config=SHORT)
        await service.append_event(session, Event(author="user", content=image, invocation_id="new"))
    async with ColumnSessionService(url, encryption_keys=[new_key(), *keys]) as service:
        await rekey(service)
        rows_read.clear()
        again = await service.get_session(**key, config=SHORT)
        assert {event.id for event in again.events} <= {event.id for event in session.events}
        assert again.events[-1].content.parts == image.parts
        assert len(set(rows_read)) == len(again.events) < 10


async def test_a_shortlist_is_no_fault_and_does_not_outlive_its_events(url, service, tmp_path):
    key = await compacted(service, 100)
    first = await ids(service, key)
    assert (await cli("doctor", url)).exit_code == 0
    await export_sessions(service, tmp_path / "export.jsonl")
    shortlist = "SELECT * FROM store_journal"
    assert len(await sql(url, shortlist)) == 1
    await service.delete_session(**key)
    assert await sql(url, shortlist) == []
    await import_sessions(service, tmp_path / "export.jsonl")
    assert await ids(service, key) == first
    await sql(url, "UPDATE store_journal SET data = :data", data="[1,100,99,[]]")
    assert await ids(service, key) == first, "it is of another session with this id"


async def test_a_rewind_brings_back_what_its_summary_had_covered(service):
    key = await compacted(service, 100)
    session = await service.get_session(**key, config=SHORT)
    await service.append_event(session, Event(author="user", actions=EventActions(rewind_before_invocation_id="e-5")))
    assert await ids(service, key) == await ids(service, key, None) == [event.id for event in session.events]


async def test_a_reader_that_may_not_write_loads_too(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service, ColumnSessionService(f"{sqlite_url}?mode=ro") as reader:
        key = await compacted(service, 100)
        assert await ids(reader, key) == await ids(service, key)


async def test_a_recovered_run_has_the_events_that_its_first_attempt_had(url, service):
    async def look(ctx):
        seen.append([event.id for event in ctx.session.events])
        await gate.pass_through(ctx)

    gate, seen, key = Gate(), [], await compacted(service, 100)
    options = {"app_name": "bench", "node": Workflow(name="w", edges=[("START", look)]), "session_service": service}
    async with DurableRunner(**options, get_session_config=SHORT, shutdown_seconds=0) as runner:
        gate.shut()
        await runner.start(user_id=key["user_id"], session_id=key["session_id"], new_message=types.UserContent("go"))
        await gate.reached.wait()
    gate.open()
    [run] = await DurableRunner(**options, get_session_config=SHORT).recover()
    assert (run.status, seen[0], len(seen[0]) < 10) == ("finished", seen[1], True)


@pytest.mark.skipif(adk.RELEASE < (2, 5), reason="ADK ignores a RunConfig's get_session_config")
async def test_a_runs_own_choice_of_events_wins_over_the_runners(service):
    seen, key = [], await compacted(service, 100)
    app = chat()
    app.root_agent = LlmAgent(
        name="desk",
        model=Brief(),
        before_agent_callback=lambda callback_context: seen.append(len(callback_context.session.events)),
    )
    runner = DurableRunner(app=app, session_service=service, get_session_config=SHORT)
    await run_turn(runner, key, "go", run_config=RunConfig(get_session_config={"num_recent_events": 50}))
    await run_turn(runner, key, "go")
    assert seen[0] == 51 and seen[1] < 15
    with pytest.raises(InvalidInputError, match="takes no num_recent_events"):
        await service.get_session(**key, config=SinceCompaction(num_recent_events=5))


async def test_it_works_through_the_bridge(url):
    await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url) as service:
        key = await compacted(service, 100)
        first = await ids(service, key)
        await run_turn(DurableRunner(app=chat(), session_service=service, get_session_config=SHORT), key, "go")
        later = await ids(service, key)
        assert (later[: len(first)], len(later), len(first) < 10) == (first, len(first) + 2, True)


@pytest.mark.parametrize("is_enabled", [True, False])
async def test_a_long_load_leaves_the_garbage_collector_as_it_was(sqlite_url, is_enabled):
    async with ColumnSessionService(sqlite_url) as service:
        key = await compacted(service, 300)
        (gc.enable if is_enabled else gc.disable)()
        try:
            await service.get_session(**key)
            assert gc.isenabled() == is_enabled
        finally:
            gc.enable()
