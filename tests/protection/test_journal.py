"""The journal of a run that is cut off holds its request, results and state. It is protected as events are."""

import asyncio
import contextlib
import re

import pytest
from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig
from google.genai import types

from session_store import ColumnSessionService, operations
from session_store.errors import EncryptionError
from session_store.storage.runs import journal_rows
from session_store.testing.support.stub_model import StubModel
from tests.protection.support import NEW, OLD, dump, id_of, shows, with_keys
from tests.runs.support import WHERE, Gate, crash, durable, held_at
from tests.servers import sql
from tests.support import KEY, run_turn

PRIVATE = {name: f"private-{name}-4111" for name in ("message", "delta", "metadata", "before", "result", "argument")}
TEMP, HEADER = "private-temp-4111", "private-header-4111"
STEPS = "part = 'steps'"


class Shop:
    """A workflow with a node, an agent and its tool, and then a payment that the test can hold."""

    def __init__(self):
        self.gate, self.steps = Gate(), []

    def runner(self, service, **options):
        def reserve():
            self.steps.append("reserve")
            return Event(output=PRIVATE["result"], state={"card": "changed", "temp:own": TEMP})

        def look_up(card: str):
            self.steps.append("look_up")
            return PRIVATE["result"]

        async def pay(ctx):
            await self.gate.pass_through(ctx)
            return "paid"

        model = StubModel(calls={"look_up": {"card": PRIVATE["argument"]}}, says=PRIVATE["result"])
        edges = [("START", reserve, LlmAgent(name="clerk", model=model, tools=[look_up]), pay)]
        return durable(service, Workflow(name="shop", edges=edges), **options)

    async def cut_off(self, url, service, **options):
        await service.create_session(**KEY, state={"card": PRIVATE["before"]})
        config = {"custom_metadata": {"note": PRIVATE["metadata"]}}
        if "http_options" in RunConfig.model_fields:
            config["http_options"] = types.HttpOptions(headers={"Authorization": HEADER})
        arguments = {"state_delta": {"note": PRIVATE["delta"], "temp:given": TEMP}, "run_config": RunConfig(**config)}
        runner = self.runner(service, **options)
        turn = await held_at(self.gate, runner, PRIVATE["message"], request_id="order-1", **arguments)
        await crash(url, runner, turn, self.gate)

    async def assert_recovers(self, service):
        [run] = await self.runner(service).recover()
        assert (run.status, run.error, self.steps) == ("finished", None, ["reserve", "look_up"])
        assert self.gate.keys == self.gate.keys[:1] * 2


async def journal(url):
    return "".join(data for (data,) in await sql(url, "SELECT data FROM store_journal ORDER BY part, position"))


async def test_a_clear_journal_has_the_values_but_no_temp_value_or_header(url, service):
    await Shop().cut_off(url, service)
    text, everything = await journal(url), dump(url)
    assert [name for name, value in PRIVATE.items() if value not in text] == []
    assert not shows(everything, TEMP) and not shows(everything, HEADER)


async def test_keep_secrets_puts_those_into_it(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        await Shop().cut_off(sqlite_url, service, keep_secrets=True)
    text = await journal(sqlite_url)
    assert (TEMP in text, HEADER in text) == (True, "http_options" in RunConfig.model_fields)


async def test_with_keys_the_database_shows_nothing_of_a_cut_off_or_a_waiting_run(url):
    async with with_keys(url, OLD) as service:
        await Shop().cut_off(url, service, keep_secrets=True)
        async with Shop().runner(service, max_concurrent_runs=1, shutdown_seconds=0) as runner:
            await sql(url, "UPDATE store_runs SET lease_until = 1e11")  # So that the next one stays waiting.
            await runner.start(**WHERE, new_message=types.UserContent(PRIVATE["message"]))
    assert await sql(url, f"SELECT DISTINCT run FROM store_journal WHERE {STEPS} ORDER BY run") == [(1,), (2,)]
    everything = dump(url)
    assert [value for value in (*PRIVATE.values(), TEMP, HEADER) if shows(everything, value)] == []


@pytest.mark.parametrize("before", [[], [OLD]], ids=["clear", "old key"])
async def test_a_rekey_between_the_crash_and_the_recovery(url, before, monkeypatch):
    monkeypatch.setattr(journal_rows, "PIECE_CHARACTERS", 700)
    shop = Shop()
    async with with_keys(url, *before) as service:
        await shop.cut_off(url, service, keep_secrets=True)
    counted = [f"SELECT count(*) FROM store_{name}" for name in ("journal", "events", "session_states")]
    rows = sum([(await sql(url, each))[0][0] for each in counted])
    async with with_keys(url, NEW, *before) as service:
        assert (await operations.rekey(service, dry_run=True))["rows"] == {id_of(OLD) if before else "clear": rows}
        assert await operations.rekey(service) == {"key": id_of(NEW), "rewritten": rows, "rows": {id_of(NEW): rows}}
    async with with_keys(url, NEW) as service:
        await shop.assert_recovers(service)
        stored = await service.get_session(**KEY)
        arguments = {"request_id": "order-1", "state_delta": {"note": PRIVATE["delta"], "temp:given": TEMP}}
        await run_turn(shop.runner(service), KEY, PRIVATE["message"], **arguments)
        assert (await service.get_session(**KEY)).events == stored.events


async def test_a_rekey_beside_a_run_leaves_none_of_its_journal_under_the_old_key(url):
    shop = Shop()
    async with with_keys(url, OLD, NEW) as service, with_keys(url, NEW, OLD) as rekeying:
        await service.create_session(**KEY)
        runner = shop.runner(service)
        turn = await held_at(shop.gate, runner, "go", request_id="order-1")
        await operations.rekey(rekeying)
        shop.gate.open()
        await turn
        turn = await held_at(shop.gate, runner, "again")
        assert id_of(OLD) not in await journal(url) and id_of(NEW) in await journal(url)
        shop.gate.open()
        await turn


async def test_a_store_whose_only_clear_text_is_a_request_is_not_wholly_encrypted(url, service, session):
    shop = Shop()
    async with shop.runner(service, shutdown_seconds=0, restore_context=lambda *_: asyncio.Event().wait()) as runner:
        await runner.start(**WHERE, new_message=types.UserContent(PRIVATE["message"]))
    assert (await sql(url, "SELECT * FROM store_events"), PRIVATE["message"] in await journal(url)) == ([], True)
    async with with_keys(url, NEW) as encrypting:
        await encrypting.create_session(**KEY | {"session_id": "first"}, state={"k": 1})
        assert sorted(await sql(url, "SELECT id FROM store_keys")) == sorted([("clear",), (id_of(NEW),)])
        assert [run.status for run in await shop.runner(encrypting).recover()] == ["finished"]


def of_piece(position):
    return f"{STEPS} AND position = {position}"


DAMAGE = {
    "altered": f"UPDATE store_journal SET data = replace(data, 'A', 'B') WHERE {of_piece(1)}",
    "moved": f"UPDATE store_journal SET data = (SELECT * FROM (SELECT max(data) FROM store_journal WHERE {of_piece(2)})"
    f" other) WHERE {of_piece(1)}",
    "in clear text": f"UPDATE store_journal SET data = '[]' WHERE {of_piece(1)}",
    "first missing": f"DELETE FROM store_journal WHERE {of_piece(0)}",
    "one missing": f"DELETE FROM store_journal WHERE {of_piece(2)}",
    "end missing": f"DELETE FROM store_journal WHERE {STEPS} AND position > 1",
    "last missing": f"DELETE FROM store_journal WHERE {STEPS} AND position ="
    f" (SELECT * FROM (SELECT max(position) FROM store_journal WHERE {STEPS}) other)",
    "all but the request missing": f"DELETE FROM store_journal WHERE {STEPS} AND position > 0",
    "all missing": f"DELETE FROM store_journal WHERE {STEPS}",
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_journal_stops_the_run_before_any_new_work(url, damage):
    shop = Shop()
    async with with_keys(url, NEW) as service:
        await shop.cut_off(url, service, keep_secrets=True)
        before = await service.get_session(**KEY)
        await sql(url, DAMAGE[damage])
        [run] = await shop.runner(service).recover()
        assert run.status == "given_up" and re.search("(Its|has no) journal", run.error), run
        assert (shop.steps, len(shop.gate.keys)) == (["reserve", "look_up"], 1)
        assert (await service.get_session(**KEY)).events == before.events
        await run_turn(shop.runner(service), KEY, "The session goes on")


async def test_whatever_reads_an_altered_row_names_it(url, tmp_path):
    shop = Shop()
    async with with_keys(url, OLD) as service:
        await service.create_session(**KEY)
        await run_turn(shop.runner(service), KEY, "go", request_id="order-1")
        await sql(url, "UPDATE store_journal SET data = replace(data, '\"]', 'AAAA\"]')")
    async with with_keys(url, NEW, OLD) as service:
        for call in (
            operations.rekey(service),
            operations.export_sessions(service, tmp_path / "export.jsonl"),
            run_turn(shop.runner(service), KEY, "go", request_id="order-1"),
        ):
            with contextlib.closing(call), pytest.raises(EncryptionError, match=r"run 1 of the session 's1'.*altered"):
                await call
    assert len(shop.gate.keys) == 1
