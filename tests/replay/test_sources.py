"""The commands, each kind of source, and each way to name an agent."""

import json
import sys

import pytest
from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.tools import FunctionTool
from google.genai import types
from pydantic import BaseModel, Field

from session_store import ColumnSessionService, adk, legacy
from session_store.adk import execution
from session_store.errors import DependencyError, InvalidInputError, UpgradeError
from session_store.replay import Verdict, check_resume, replay
from session_store.replay.replies import NoReply, reply_to
from tests.legacy.support import old_rows, restore, table_names
from tests.released.content import FIXTURES, SERVER_NAMES
from tests.replay.support import found, record, runner_for, send, work
from tests.replay.test_edits import clerk, pay
from tests.servers import sql, with_driver
from tests.support import approval_runner, cli, cli_json

root_agent = clerk()
renamed_key = clerk(output_key="reply")


def careful():
    return clerk(tools=[FunctionTool(pay, require_confirmation=True)])


async def in_adks_tables(url, agent, *ids):
    service = DatabaseSessionService(with_driver(url))
    for id in ids:
        await service.create_session(app_name="shop", user_id="u", session_id=id)
        await send(runner_for(agent, service), id, "one")
    await service.close()
    work.clear()


async def test_adks_own_tables_are_read_and_left_as_they_are(url):
    await in_adks_tables(url, careful(), "a", "b")
    before = await table_names(url), await old_rows(url)
    report = await replay(careful(), url)
    assert report.counts == {Verdict.SAME: 2}, report.lines()
    assert found(await check_resume(careful(), url)) == (Verdict.RESUMES, "at the tool pay")
    assert not (await check_resume(clerk(tools=[]), url, session_id="b")).ok
    assert (await table_names(url), await old_rows(url)) == before


async def test_a_row_that_cannot_be_read_is_named_and_its_session_not_judged(sqlite_url):
    await in_adks_tables(sqlite_url, clerk(), "a", "b", "c")
    await sql(sqlite_url, "UPDATE events SET event_data = '{' WHERE session_id = 'b'")
    report = await replay(clerk(), sqlite_url)
    assert (report.counts, report.groups[0].sessions) == (
        {Verdict.NOT_JUDGED: 1, Verdict.SAME: 2},
        [("shop", "u", "b")],
    )


async def test_a_live_upgrade_is_refused_because_a_load_would_write(sqlite_url):
    await in_adks_tables(sqlite_url, clerk(), "a")
    await legacy.upgrade(sqlite_url, live=True)
    with pytest.raises(UpgradeError, match="could write"):
        await replay(clerk(), sqlite_url)
    await legacy.finish(sqlite_url)
    assert (await replay(clerk(), sqlite_url)).ok


async def test_a_store_is_only_read(url):
    await record(url, careful(), "one")
    tables = sorted(await table_names(url))
    before = [await sql(url, f"SELECT * FROM {table}") for table in tables]
    assert (await replay(careful(), url)).ok
    assert (await check_resume(careful(), url)).ok
    assert [await sql(url, f"SELECT * FROM {table}") for table in tables] == before


async def test_a_store_of_the_last_release_on_a_read_only_connection(postgresql_url):
    await restore(FIXTURES / f"0.1.0/plain-{SERVER_NAMES['postgresql']}", postgresql_url)
    await cli("upgrade", postgresql_url)
    read_only = f"{postgresql_url}?options=-c+default_transaction_read_only%3Don"
    workflow = approval_runner(InMemorySessionService()).agent
    assert found(await check_resume(workflow, read_only))[0] is Verdict.RESUMES
    assert found(await replay(workflow, read_only, session_id="answered"))[0] is Verdict.SAME


async def test_an_export_and_session_files(sqlite_url, tmp_path):
    ids = [await record(sqlite_url, clerk(), "one", "two") for _ in range(2)]
    await cli("export", sqlite_url, str(export := tmp_path / "export.jsonl"))
    (folder := tmp_path / "sessions").mkdir()
    async with ColumnSessionService(sqlite_url) as service:
        for id in ids:
            session = await service.get_session(app_name="shop", user_id="u", session_id=id)
            text = session.model_dump_json(indent=2, by_alias=True, exclude_none=True)
            (folder / f"{id}.session.json").write_text(text, "utf-8-sig", newline="\r\n")
    for source, count in ((export, 2), (folder, 2), (folder / f"{ids[0]}.session.json", 1)):
        assert (await replay(clerk(), source)).counts == {Verdict.SAME: count}
    assert (await replay(renamed_key, folder)).counts == {Verdict.DIFFERS: 2}
    (folder / "bare.json").write_text(json.dumps({"events": json.loads(text)["events"]}), "utf-8-sig")
    assert (await replay(clerk(), folder)).counts == {Verdict.SAME: 3}
    (folder / "broken.json").write_text(json.dumps({"events": [{"author": 1}]}))
    with pytest.raises(InvalidInputError, match=r"broken\.json"):
        await replay(clerk(), folder)


async def test_a_database_file_by_its_path(tmp_path):
    await record(f"sqlite:///{tmp_path}/sessions", clerk(), "one")
    assert (await replay(clerk(), (tmp_path / "sessions").rename(tmp_path / "50% of?.db"))).counts == {Verdict.SAME: 1}


async def test_the_command_groups_by_the_first_difference(sqlite_url):
    for name in "abc":
        await record(sqlite_url, clerk(), "one", session_id=name)
    await record(sqlite_url, clerk(name="teller"), "one", session_id="d")
    result = await cli("replay", f"{__name__}:renamed_key", sqlite_url)
    assert (result.exit_code, result.stdout.splitlines()) == (
        1,
        [
            "Differs (3): the state key 'answer' changed",
            "  Such as session 'c' (app 'shop', user 'u'), turn 1",
            "    state.answer: recorded 'thanks', now not set",
            "Differs (1): agent clerk asks its model, where the record has no answer",
            "  Such as session 'd' (app 'shop', user 'u'), turn 1",
            "    recorded: node teller@1",
            "    now: node clerk" + "@1" * (adk.RELEASE >= (2, 10)),  # Earlier ones tell no agent its path.
            "Turns: 4 (differs: 4)",
            "Sessions: 4 (differs: 4)",
        ],
    )
    assert (await cli_json("replay", __name__, sqlite_url, "--limit", "2", status=1))["counts"] == {
        "differs": 1,
        "same": 1,
    }
    ignoring = ["--session", "a", "--ignore", "answer", "--ignore", "reply"]
    assert (await cli_json("replay", f"{__name__}:renamed_key", sqlite_url, *ignoring))["counts"] == {"same": 1}
    nothing_waits = await cli_json("check-resume", __name__, sqlite_url)
    assert nothing_waits == {
        "ok": True,
        "counts": {},
        "turn_counts": {},
        "groups": [],
    }


async def test_each_of_many_short_sessions_is_judged_once_up_to_the_limit(sqlite_url):
    for number in range(30):
        await record(sqlite_url, clerk(), "one", session_id=str(number))
    for limit, judged in [(None, 30), (25, 25), (31, 30)]:
        assert (await replay(clerk(), sqlite_url, limit=limit)).counts == {Verdict.SAME: judged}


async def test_an_agents_folder_or_file_and_what_it_prints(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    await record(sqlite_url, clerk(), "one")
    (folder := tmp_path / "shop_to_replay").mkdir()
    (folder / "agent.py").write_text(f"from {__name__} import root_agent\nprint('loading')")
    for agent in (folder, folder / "agent.py", f"{folder}/agent.py:root_agent"):
        assert json.loads((await cli("replay", str(agent), sqlite_url, "--json")).stdout)["counts"] == {"same": 1}


@pytest.mark.parametrize("has_init", [False, True])
async def test_a_file_with_a_relative_import(sqlite_url, tmp_path, monkeypatch, has_init):
    monkeypatch.setattr(sys, "path", list(sys.path))
    await record(sqlite_url, clerk(), "one")
    (folder := tmp_path / f"relative_{has_init}").mkdir()
    if has_init:
        (folder / "__init__.py").write_text("from . import agent")
    (folder / "parts.py").write_text(f"from {__name__} import root_agent")
    (folder / "agent.py").write_text("from .parts import root_agent as shop")
    assert (await replay(f"{folder}/agent.py:shop", sqlite_url)).ok


@pytest.mark.parametrize(
    ("agent", "source", "options", "message"),
    [
        ("no_such_module", "URL", {}, "Cannot load the agent"),
        (f"{__name__}:pay", "URL", {}, "not function"),
        (root_agent, "URL", {"app_name": "typo"}, "no session to replay"),
        (root_agent, "URL", {"limit": 0}, "positive"),
        (root_agent, "URL", {"ignore": "key"}, "list of keys"),
        (root_agent, "missing.json", {}, "missing.json"),
        (root_agent, "missing.db", {}, "missing.db"),
    ],
)
async def test_bad_input(sqlite_url, agent, source, options, message):
    await record(sqlite_url, clerk(), "one")
    with pytest.raises(InvalidInputError, match=message):
        await replay(agent, source.replace("URL", sqlite_url), **options)


async def test_an_adk_that_calls_tools_in_another_way_is_refused(sqlite_url, monkeypatch):
    monkeypatch.setattr(execution, "TOOL_FUNCTION_CALL", "_no_longer_called")
    execution.require_as_expected.cache_clear()
    with pytest.raises(DependencyError, match="could run the real ones"):
        await replay(clerk(), sqlite_url)


class Line(BaseModel):
    count: int = Field(gt=3)
    code: str = Field(min_length=8)
    note: str | None


class Order(BaseModel):
    lines: list[Line] = Field(min_length=2)
    kind: Verdict
    remark: str = ""


def test_a_made_up_reply_fits_its_schema_with_the_required_fields_alone():
    def reply(schema):
        call = types.FunctionCall(id="a", name="adk_request_input", args={"response_schema": schema})
        return reply_to(call).parts[0].function_response.response

    assert Order.model_validate(reply(Order.model_json_schema())).model_fields_set == {"lines", "kind"}
    assert reply({"type": "boolean"}) == {"result": True}
    with pytest.raises(NoReply):
        reply({"$ref": "#/$defs/loop", "$defs": {"loop": {"$ref": "#/$defs/loop"}}})
