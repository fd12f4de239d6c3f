import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, legacy
from session_store.cli import demo_workflow
from session_store.errors import UpgradeError
from session_store.legacy.steps import rollback
from tests.legacy.support import (
    OLD_TABLES,
    WITH_JSON,
    assert_holds,
    key_of,
    kind_of,
    old_append,
    old_rows,
    restore,
    table_names,
)
from tests.servers import sql
from tests.support import KEY, alembic, approval_runner, cli_json, reply_to, run_turn, said

HARD = {
    "nul\0": "a\0b\ud800",
    "big": 1e23,
    "far": float("inf"),
    "order": {"z": 1, "a": 2},
    "user:k": 1e23,
    "app:k": "\0",
}


async def test_a_later_upgrade_gives_the_2x_fields_back(url, either_truth):
    continued = key_of(next(each for each in either_truth["sessions"] if each["user_id"] == "bob"))
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        sessions = [await service.get_session(**continued), await service.create_session(**KEY, state={"first": 1})]
        await service.append_event(
            sessions[0], said("a\0", output=0, route=True, node_path="w@1/n@1", state=dict(HARD), branch="b" * 999)
        )
        await service.append_events(sessions[1], [said(str(n)) for n in range(400)])
        before = [await service.get_session(**key) for key in (continued, KEY)]

        assert (await legacy.rollback(url)).counts["events_written_back"] == 401
        with pytest.raises(UpgradeError, match="rolled back"):
            await service.append_event(sessions[1], said("would be lost"))
        assert (await legacy.rollback(url)).counts["events_written_back"] == 0
        assert (await legacy.verify(url)).ok

        assert (await legacy.upgrade(url)).ok
        after = [await service.get_session(**key) for key in (continued, KEY)]
    assert [(s.events, repr(s.state)) for s in after] == [(s.events, repr(s.state)) for s in before]


async def test_a_later_upgrade_follows_what_1x_did_meanwhile(url, truth):
    continued, deleted, replaced, *_ = truth["sessions"]
    await legacy.upgrade(url)
    await legacy.rollback(url)
    await old_append(url, continued)
    for table, column in (("events", "session_id"), ("sessions", "id")):
        await sql(url, f"DELETE FROM {table} WHERE {column} = :id", id=deleted["id"])
    await sql(url, "DELETE FROM events WHERE app_name = 'travel' AND user_id = 'alice'")
    await old_append(url, replaced, "again")
    await sql(
        url, "UPDATE sessions SET create_time = '2027-01-01 00:00:00' WHERE app_name = 'travel' AND user_id = 'alice'"
    )
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        found = [await service.get_session(**key_of(each)) for each in (continued, deleted, replaced)]
    assert [session and len(session.events) for session in found] == [len(continued["events"]) + 1, None, 1]


async def test_a_session_that_the_service_deletes_stays_deleted_in_every_phase(url, truth):
    async with ColumnSessionService(url) as service:
        steps = [lambda: legacy.upgrade(url, live=True), lambda: legacy.finish(url), lambda: legacy.rollback(url)]
        for step in steps:
            await step()
            await service.delete_session(**key_of(truth["sessions"].pop()))
    report = await legacy.upgrade(url)
    assert (report.counts["sessions"], report.counts["orphan_events"]) == (len(truth["sessions"]), 0)
    await assert_holds(url, truth)


async def test_a_migrated_session_pauses_and_resumes_across_a_rollback(url, truth, capsys):
    key = key_of(truth["sessions"][0])
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        question = (await run_turn(approval_runner(service, key), key, "1200"))[-1]
    ran = capsys.readouterr().out
    [paused] = (await cli_json("rollback", url))["paused_workflows"]["rows"]
    assert (paused["key"], "ask_manager" in paused["reason"]) == (list(key.values()), True)
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as restarted:
        events = await run_turn(approval_runner(restarted, key), key, reply_to(question, approved=True))
    assert events[-1].output == {"paid": 1200}
    assert (ran + capsys.readouterr().out).split()[1::2] == demo_workflow.EXPECTED_NODES


async def test_what_an_old_column_cannot_hold_stops_the_rollback_with_the_service_running(url, truth):
    if kind_of(url) == "sqlite":
        pytest.skip("SQLite's columns hold any length")
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        session = await service.create_session(**KEY | {"session_id": "s" * 200})
        with pytest.raises(UpgradeError, match=r"sessions\.id holds 128"):
            await legacy.rollback(url)
        await service.append_event(session, said("still works"))


async def test_downgrade_refuses_to_destroy_2x_data_unless_forced(url, truth):
    key = key_of(truth["sessions"][0])
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**key)
        await service.append_event(session, Event(id="routed", route="a"))
        refused = alembic(url, "downgrade", "base")
        assert refused.returncode != 0
        assert "force=true" in refused.stdout + refused.stderr
        assert alembic(url, "-x", "force=true", "downgrade", "0001").returncode != 0
        await service.append_event(session, said("the refusal changed nothing"))
    assert alembic(url, "-x", "force=true", "downgrade", "base").returncode == 0
    assert await table_names(url) == {*OLD_TABLES, "store_alembic_version"}
    assert await sql(url, "SELECT user_id FROM events WHERE id = 'routed'") == [("alice",)]
    await old_append(url, truth["sessions"][0])


async def test_downgrade_needs_no_force_when_1x_can_hold_everything(sqlite_url):
    truth = await restore("1.14.0-sqlite", sqlite_url)
    await legacy.upgrade(sqlite_url)
    before = await old_rows(sqlite_url)
    async with ColumnSessionService(sqlite_url) as service:
        await service.append_event(await service.get_session(**key_of(truth["sessions"][0])), said("plain"))
    assert alembic(sqlite_url, "downgrade", "base").returncode == 0
    assert len((await old_rows(sqlite_url))["events"]) == len(before["events"]) + 1


async def test_downgrade_protects_a_store_that_never_had_old_tables(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**KEY)
        assert alembic(sqlite_url, "downgrade", "base").returncode != 0
        assert await service.get_session(**KEY)


async def test_a_mistyped_downgrade_changes_nothing(sqlite_url):
    await restore("1.14.0-sqlite", sqlite_url)
    await legacy.upgrade(sqlite_url)
    assert [alembic(sqlite_url, "downgrade", target).returncode == 0 for target in ("bsae", "head")] == [False, True]
    assert (await legacy.status(sqlite_url)).phase == "finished"


async def test_naming_an_older_release_later_rewrites_the_mirrors(url):
    await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        widgets = [{"id": "w", "provider": "mcp", "payload": {}}]
        await service.append_event(
            await service.create_session(**KEY), Event(id="e", actions={"render_ui_widgets": widgets})
        )
    for version, has_widgets in (("1.40", True), ("1.22", False)):
        await legacy.rollback(url, adk_version=version)
        assert (
            "render_ui_widgets" in str(await sql(url, "SELECT event_data FROM events WHERE id = 'e'"))
        ) == has_widgets
    assert (await legacy.verify(url)).ok


async def test_what_does_not_fit_at_the_last_moment_leaves_the_service_running(postgresql_url, monkeypatch):
    await restore("1.22.0-postgresql", postgresql_url)
    await legacy.upgrade(postgresql_url)
    write_back, late = rollback.write_back, KEY | {"session_id": "s" * 200}
    async with ColumnSessionService(postgresql_url) as service:

        async def then_a_late_session(*arguments):
            written = await write_back(*arguments)
            await service.create_session(**late)
            return written

        monkeypatch.setattr(rollback, "write_back", then_a_late_session)
        with pytest.raises(UpgradeError, match="holds 128"):
            await legacy.rollback(postgresql_url)
        await service.append_event(await service.get_session(**late), said("still works"))
