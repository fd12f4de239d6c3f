"""Real old releases on the other side of the fence and of the bridge."""

import asyncio
import os
import subprocess
import time
from pathlib import Path

import pytest
from google.adk.auth.auth_tool import AuthConfig
from google.adk.events import Event, EventActions
from google.genai import types

from session_store import ColumnSessionService, legacy
from session_store.adk import StaleSessionError
from session_store.cli import demo_workflow
from tests import releases
from tests.legacy import bulk
from tests.legacy.processes import FENCED, HERE, STALE, Process, Refused, rehearse
from tests.legacy.support import assert_holds, key_of, kind_of, read_truth
from tests.legacy.write_legacy import API_KEY, OAUTH
from tests.support import KEY, approval_runner, reply_to, run_turn, said, texts

pytestmark = pytest.mark.old_releases
LIVE_RELEASES = ["1.16.0", "1.22.0", "1.40.0"]
BINARY = b"\xfb\xff\xbf\xfe"


@pytest.fixture(scope="session")
def releases_folder(tmp_path_factory):
    return Path(os.environ.get("TEST_RELEASES_FOLDER") or tmp_path_factory.mktemp("releases"))


@pytest.fixture
def python_of(releases_folder, url):
    def install(release):
        # 1.22.0 cannot open its own tables on MySQL a second time: it leaves the word `key` unquoted.
        return releases.install(
            "1.27.1" if (release, kind_of(url)) == ("1.22.0", "mysql") else release, releases_folder
        )

    return install


def events_that_break_old_readers():
    summary = {"start_timestamp": 1, "end_timestamp": 2, "compacted_content": said("summary").content}
    auth = {"a": AuthConfig.model_validate(API_KEY), "b": AuthConfig.model_validate(OAUTH)}
    part = types.Part(
        inline_data={"data": BINARY, "mime_type": "a/b"}, thought_signature=BINARY, part_metadata={"k": 1}
    )
    return [
        Event(output={"n": float("inf")}, route=[1], node_path="w@1/n@1", isolation_scope="c", state={"k": "a\0"}),
        Event(content=types.Content(role="model", parts=[part]), branch="b" * 300, error_message="e" * 2000),
        Event(content=types.Content(role="model"), finish_reason="STOP", usage_metadata={"total_token_count": 1}),
        Event(actions=EventActions(compaction=summary, set_model_response={"a": 1}, agent_state={"b": 2})),
        Event(actions=EventActions(requested_auth_configs=auth, requested_tool_confirmations={"c": {"hint": "ok?"}})),
        Event(actions=EventActions(render_ui_widgets=[{"id": "w", "provider": "mcp", "payload": {}}])),
        said("new", grounding_metadata={"web_search_queries": ["q"]}, state={"user:new": 1, "app:new": 2}),
    ]


@pytest.mark.parametrize(
    ("release", "kind"),
    [*((release, "database") for release in ("1.0.0", "1.16.0", "1.19.0", "1.22.0", "1.40.0")), ("1.22.0", "sqlite")],
)
async def test_there_and_back_and_there_again(url, python_of, release, kind, tmp_path):
    if kind == "sqlite" and kind_of(url) != "sqlite":
        pytest.skip("adk web's own service is for SQLite")
    python, zone = python_of(release), "America/New_York"
    write = [python, HERE / "write_legacy.py", url, tmp_path / "truth.json", "--seed", "77", "--service", kind]
    subprocess.run(write, check=True, env={**os.environ, "TZ": zone}, capture_output=True)
    truth = read_truth(tmp_path / "truth.json")
    key = key_of(truth["sessions"][1])

    assert (await legacy.upgrade(url, legacy_timezone=zone if truth["layout"].startswith("v0") else None)).ok
    await assert_holds(url, truth)
    with Process(python, url, kind, zone) as old:
        with pytest.raises(Refused, match=FENCED):
            old("append", key, text="refused")
        async with ColumnSessionService(url) as service:
            sessions = [await service.get_session(**key), await service.create_session(**KEY | {"user_id": "newcomer"})]
            for session in sessions:
                for event in events_that_break_old_readers():
                    await asyncio.sleep(1.0 if kind_of(url) == "mysql" and release == "1.0.0" else 0)
                    event.timestamp = round(time.time(), 6)
                    await service.append_event(session, event)

            assert (await legacy.rollback(url)).ok
            for session in sessions:
                seen = old("read", key_of(dict(session)))
                assert [event["id"] for event in seen["events"]] == [event.id for event in session.events]
                assert seen["events"][-6]["content"]["parts"][0]["inline_data"]["data"] in ("-_-__g==", "+/+//g==")
                assert (seen["state"]["user:new"], seen["state"]["app:new"]) == (1, 2)
                old("append", key_of(dict(session)), text="old again", delta={"user:new": 3})

            assert (await legacy.upgrade(url)).ok
            for session in sessions:
                loaded = await service.get_session(**key_of(dict(session)))
                assert loaded.events[:-1] == session.events
                assert loaded.events[-1].content.parts[0].text == "old again"
                assert (loaded.state["k"], loaded.state["user:new"]) == ("a\0", 3)


@pytest.mark.parametrize("release", LIVE_RELEASES)
async def test_old_and_new_take_turns(url, python_of, release, capsys):
    other = KEY | {"session_id": "s2"}
    with Process(python_of(release), url) as old:
        old("create", KEY, state={"user:by": "old"})
        old("append", KEY, text="1")
        await legacy.upgrade(url, live=True, adk_version=release)
        async with ColumnSessionService(url) as service:
            session = await service.get_session(**KEY)
            await service.append_event(session, said("2", route="a", state={"k": 2, "user:by": "new"}))
            if (release, kind_of(url)) != ("1.22.0", "mysql"):  # 1.24 to 1.27 reload a stale handle and go on.
                with pytest.raises(Refused, match=STALE):
                    old("append", KEY, text="stale", reload=False)
            old("append", KEY, text="3", delta={"app:k": 3})
            old("append", KEY, text="4")
            with pytest.raises(StaleSessionError):
                await service.append_event(session, said("stale"))
            session, seen = await service.get_session(**KEY), old("read", KEY)
            assert texts(session) == list("1234")
            assert [event["id"] for event in seen["events"]] == [event.id for event in session.events]
            assert session.state == seen["state"] == {"k": 2, "user:by": "new", "app:k": 3}
            assert session.events[1].actions.route == "a"

            await service.create_session(**other)
            question = (await run_turn(approval_runner(service), other, "1200"))[-1]
            old("append", other, text="any news?")
            await run_turn(approval_runner(service), other, reply_to(question, approved=True))
            assert capsys.readouterr().out.split()[1::2] == demo_workflow.EXPECTED_NODES
            assert len(old("read", other)["events"]) == len((await service.get_session(**other)).events)

            old("delete", other)
            await service.delete_session(**KEY)
            assert (await service.get_session(**other), old("read", KEY)) == (None, None)


@pytest.mark.parametrize("release", LIVE_RELEASES)
async def test_a_rehearsal_under_load(url, python_of, release):
    async def fill():
        await bulk.fill(url, 20_000)
        return 20_000

    await rehearse(python_of(release), url, fill)


@pytest.mark.parametrize(
    ("release", "kind"), [*((each, "database") for each in ("1.0.0", *LIVE_RELEASES)), ("1.22.0", "sqlite")]
)
async def test_an_old_process_stores_nothing_after_the_drop(url, python_of, release, kind):
    if kind == "sqlite" and kind_of(url) != "sqlite":
        pytest.skip("adk web's own service is for SQLite")
    with Process(python_of(release), url, kind) as old:
        old("create", KEY)
        old("append", KEY, text="before")
    await legacy.upgrade(url)
    await legacy.drop_legacy(url)
    with (
        Process(python_of(release), url, kind) as old,
        pytest.raises(Refused, match=r"app_states|adk_internal_metadata|no such column"),
    ):
        old("create", KEY | {"session_id": "later"})
    async with ColumnSessionService(url) as service:
        assert texts(await service.get_session(**KEY)) == ["before"]
