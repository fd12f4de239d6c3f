"""The upgrade as a DBA meets it."""

import asyncio
import json

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, legacy
from session_store.database.base import Mode
from session_store.database.connect import opened
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import fence
from tests.legacy.processes import FENCED
from tests.legacy.support import (
    OLD_TABLES,
    PICKLED,
    assert_holds,
    key_of,
    kind_of,
    old_append,
    old_rows,
    restore,
    table_names,
)
from tests.servers import sql
from tests.support import alembic, cli, cli_json, said


async def test_the_service_does_not_start_empty_beside_old_sessions(url, truth):
    async with ColumnSessionService(url) as service:
        with pytest.raises(UpgradeError, match="session-store upgrade"):
            await service.list_sessions(app_name="shop")
        assert await table_names(url) == set(OLD_TABLES)
        await legacy.upgrade(url)
        assert len((await service.list_sessions(app_name="shop")).sessions) > 2


async def test_status_reports_and_changes_nothing(url, truth):
    await sql(url, "ALTER TABLE events ADD COLUMN tenant integer")
    report = await cli_json("status", url)
    events = sum(len(session["events"]) for session in truth["sessions"])
    assert (report["layout"], report["phase"]) == (truth["layout"], None)
    assert report["counts"]["events"] == report["counts"]["events_to_copy"] == events
    assert report["counts"]["bytes_needed"] > 300 * events
    assert report["added_columns"] == ["events.tenant"]
    assert report["next_command"] == "session-store upgrade URL"
    assert await table_names(url) == set(OLD_TABLES)
    done = await cli("upgrade", env={"SESSION_STORE_URL": url})
    assert done.exit_code == 0
    assert "events.tenant" in done.output
    assert "read as UTC" in done.output


async def test_a_mistyped_sqlite_path_is_not_created(tmp_path):
    result = await cli("status", f"sqlite:///{tmp_path}/typo.db")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])


async def test_alembic_does_the_same_and_takes_options(postgresql_url):
    truth = await restore("1.8.0-postgresql-jakarta", postgresql_url)
    refused = alembic(postgresql_url, "upgrade", "head")
    assert refused.returncode != 0
    assert "legacy-timezone" in refused.stderr + refused.stdout
    assert await table_names(postgresql_url) == set(OLD_TABLES)
    done = alembic(postgresql_url, "-x", "legacy-timezone=Asia/Jakarta", "upgrade", "head")
    assert done.returncode == 0, done.stderr
    await assert_holds(postgresql_url, truth)


async def test_alembic_tells_an_upgrade_from_its_other_commands(sqlite_url):
    truth = await restore(PICKLED["sqlite"], sqlite_url)
    for arguments in ("upgrade", "0001"), ("upgrade", "+3"), ("stamp", "head"):
        assert alembic(sqlite_url, *arguments).returncode == 0
    assert (await legacy.status(sqlite_url)).phase is None
    # No Alembic revision is left to run, and it still copies.
    assert alembic(sqlite_url, "upgrade", "head").returncode == 0
    await assert_holds(sqlite_url, truth)


async def test_old_tables_in_a_schema_of_their_own(postgresql_url):
    truth = await restore("1.17.0-postgresql", postgresql_url)
    await sql(postgresql_url, 'ALTER SCHEMA public RENAME TO "My Agents"', "CREATE SCHEMA public")
    for command in ("upgrade", "rollback", "upgrade", "verify"):
        assert (await cli(command, "--schema", "My Agents", postgresql_url)).exit_code == 0
    await assert_holds(f"{postgresql_url}?schema=My+Agents", truth)
    assert (await cli("drop-legacy", "--yes", "--schema", "My Agents", postgresql_url)).exit_code == 0
    assert await table_names(postgresql_url) == set()


async def test_the_printed_ddl_makes_working_tables(url):
    printed = (await cli("upgrade", "--sql", url)).stdout
    assert "session-store upgrade URL" in printed
    assert await table_names(url) == set()
    lines = [line for line in printed.splitlines() if not line.startswith("--")]
    await sql(url, *filter(str.strip, "\n".join(lines).split(";")))
    async with ColumnSessionService(url, create_tables=False) as service:
        await service.append_event(await service.create_session(app_name="a", user_id="u"), said("hi"))


async def test_two_upgrades_at_once_and_a_repeat_copy_once(url, truth):
    reports = [*await asyncio.gather(legacy.upgrade(url), legacy.upgrade(url)), await legacy.upgrade(url)]
    assert [(report.ok, report.phase) for report in reports] == [(True, "finished")] * 3
    await assert_holds(url, truth)


async def test_the_fence_stops_every_kind_of_write(url, truth):
    await legacy.upgrade(url)
    before = await old_rows(url)
    with pytest.raises(Exception, match=FENCED):
        await old_append(url, truth["sessions"][0])
    statements = [f"DELETE FROM {table}" for table in OLD_TABLES]
    statements += [f"UPDATE {table} SET app_name = app_name" for table in OLD_TABLES]
    for statement in statements + ["TRUNCATE events"] * (kind_of(url) == "postgresql"):
        with pytest.raises(Exception, match=FENCED):
            await sql(url, statement)
    assert await old_rows(url) == before


async def test_what_the_old_application_does_during_the_copy_arrives(url, truth, monkeypatch):
    continued, deleted, *_ = truth["sessions"]
    put_up = fence.put_up

    async def write_then_fence(database):
        await old_append(url, continued, "written last, stamped first", when="2020-01-01 00:00:00")
        await sql(url, "UPDATE sessions SET state = :state WHERE id = :id", state='{"only": 1}', id=continued["id"])
        await sql(url, "UPDATE app_states SET state = '{}'")
        await sql(url, "DELETE FROM sessions WHERE id = :id", id=deleted["id"])
        await put_up(database)

    monkeypatch.setattr(fence, "put_up", write_then_fence)
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**key_of(continued))
        assert await service.get_session(**key_of(deleted)) is None
    assert len(session.events) == len(continued["events"]) + 1
    assert session.events[-1].content.parts[0].text == "written last, stamped first"
    assert {key: value for key, value in session.state.items() if not key.startswith("user:")} == {"only": 1}


TAMPERING = {
    "UPDATE store_events SET author = 'x' WHERE seq = 3": "differs in author",
    "UPDATE store_events SET output = '1' WHERE seq = 3": "differs in output",
    "UPDATE store_events SET timestamp = timestamp + 1 WHERE seq = 3": "differs in timestamp",
    "UPDATE store_events SET seq = 99 WHERE seq = 3": "reordered",
    "DELETE FROM store_events WHERE seq = 3": "not in store_events",
    "DELETE FROM store_sessions WHERE user_id = 'bob'": "not in store_sessions",
    "UPDATE store_session_states SET value = '0' WHERE name = 'order'": "state differs in 'order'",
    "DELETE FROM store_user_states WHERE name = 'tier'": "state differs in 'tier'",
    "UPDATE store_app_states SET value = 'true' WHERE name = 'name'": "state differs in 'name'",
    "UPDATE events SET invocation_id = 'x' WHERE user_id = 'bob'": "differs in invocation_id",
    "DELETE FROM events WHERE user_id = 'bob'": "not in ADK's tables",
    "DELETE FROM sessions WHERE user_id = 'bob'": "removed from ADK's tables",
    "DELETE FROM user_states WHERE user_id = 'bob'": "state differs in 'name'",
}


@pytest.mark.parametrize("statement", TAMPERING)
async def test_verify_names_a_row_that_changed_after_the_copy(url, truth, statement):
    await legacy.upgrade(url, live="store_" not in statement)
    assert (await legacy.verify(url)).ok
    await sql(url, statement)
    result = await cli("verify", url)
    assert result.exit_code == 1
    assert TAMPERING[statement] in result.stdout


async def test_verify_and_drop_legacy_allow_for_what_the_service_did_since(url, either_truth):
    continued, deleted, *_ = either_truth["sessions"]
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**key_of(continued))
        await service.append_event(session, Event(state={"order": 0, "user:tier": 0, "app:name": 0, "app:new": 0}))
        await service.delete_session(**key_of(deleted))
        await service.create_session(**key_of(deleted))
        assert await sql(url, "SELECT id FROM events WHERE session_id = :id", id=deleted["id"]) == []
        assert (await cli("verify", url)).exit_code == 0

        assert (await cli("drop-legacy", url, input="n\n")).exit_code == 1
        assert await table_names(url) >= set(OLD_TABLES)
        assert (await cli("drop-legacy", url, input="y\n")).exit_code == 0
        assert all(name.startswith("store_") for name in await table_names(url))
        assert (await service.get_session(**key_of(continued))).events == session.events
        await service.delete_session(**key_of(continued))
    await sql(url, "CREATE TABLE sessions (own integer)")
    assert (await cli("drop-legacy", "--yes", url)).exit_code == 0
    assert "sessions" in await table_names(url)


async def test_drop_legacy_refuses_an_unfinished_or_a_differing_copy(url, truth):
    assert "finished upgrade" in (await cli("drop-legacy", "--yes", url)).output
    await legacy.upgrade(url)
    await sql(url, "DELETE FROM store_events WHERE seq = 1")
    assert (await cli("drop-legacy", "--yes", url)).exit_code == 1
    assert await table_names(url) >= set(OLD_TABLES)


async def test_a_failed_finish_lifts_the_fence_and_recopy_mends_it(url, truth):
    await legacy.upgrade(url, live=True)
    await sql(url, "UPDATE store_events SET author = 'x' WHERE seq = 2")
    report = await cli_json("finish", url, status=1)
    assert (report["phase"], report["differences"]["rows"][0]["reason"]) == ("live", "differs in author")
    await sql(url, "UPDATE sessions SET app_name = app_name")
    assert (await cli_json("finish", "--recopy", url))["phase"] == "finished"
    await assert_holds(url, truth)


async def test_tables_that_were_patched_by_hand_and_hold_both_forms(url, truth):
    session = truth["sessions"][0]
    await sql(url, "ALTER TABLE events ADD COLUMN output_transcription text", "ALTER TABLE events ADD event_data text")
    both = await old_append(url, session)
    data = json.dumps({"author": "2.x", "output": 0, "timestamp": 1798761600.25})
    await sql(url, "UPDATE events SET event_data = :data WHERE id = :id", data=data, id=both)
    heard = await old_append(url, session, when="2027-01-02 00:00:00")
    await sql(url, "UPDATE events SET output_transcription = :t WHERE id = :id", t='{"text": "hai"}', id=heard)
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        *_, first, second = (await service.get_session(**key_of(session))).events
    assert (first.output, first.timestamp, second.output_transcription.text) == (0, 1798761600.25, "hai")


async def test_recopy_spares_a_session_that_1x_merely_continued(url, truth, monkeypatch):
    continued, put_up = truth["sessions"][0], fence.put_up
    await legacy.upgrade(url, live=True)

    async def write_then_fence(database):
        await old_append(url, continued)
        await put_up(database)

    monkeypatch.setattr(fence, "put_up", write_then_fence)
    async with ColumnSessionService(url) as service:
        await service.append_event(await service.get_session(**key_of(continued)), Event(output=1))
        await sql(url, "DELETE FROM events WHERE user_id = 'bob'")
        assert not (await legacy.finish(url)).ok
        report = await legacy.finish(url, recopy=True)
        assert (report.ok, ["'bob'" in note for note in report.notes if "afresh" in note]) == (True, [True])
        assert [event.output for event in (await service.get_session(**key_of(continued))).events[-3:]] == [
            1,
            None,
            None,
        ]


async def test_a_fence_that_a_restore_left_out_is_noticed_and_put_up_again(url, truth):
    async def lose_the_fence():
        async with opened(url) as database:
            await database.connected(lambda connection: fence.lift(connection, database.prefix), Mode.YIELDING)
            await fence.remove(database, wait=True)

    await legacy.upgrade(url)
    await lose_the_fence()
    assert "fence is missing" in (await cli("status", url)).stdout
    await legacy.upgrade(url)
    with pytest.raises(Exception, match=FENCED):
        await old_append(url, truth["sessions"][0])
    await lose_the_fence()
    late = await old_append(url, truth["sessions"][0])
    assert [row.key[-1] for row in (await legacy.upgrade(url)).differences.rows] == [late]
    await lose_the_fence()
    await sql(url, "DELETE FROM events WHERE id = :id", id=late)
    await legacy.drop_legacy(url)
    assert (await table_names(url)).isdisjoint(OLD_TABLES)


@pytest.mark.parametrize("command", [legacy.status, legacy.upgrade])
async def test_a_key_that_is_no_longer_text_is_named(postgresql_url, command):
    await restore(PICKLED["postgresql"], postgresql_url)
    await sql(postgresql_url, "ALTER TABLE events ALTER id TYPE uuid USING md5(id)::uuid")
    with pytest.raises(UpgradeError, match=r"events\.id is of type UUID.*varchar"):
        await command(postgresql_url)
    assert await table_names(postgresql_url) == set(OLD_TABLES)
