"""What each release stored is migrated, opens whole, and goes on."""

import base64
import json
import random

import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import AlreadyAnsweredError, EncryptionError, SchemaError
from tests.legacy.support import old_append
from tests.released import source
from tests.released.content import ENCRYPTION_KEYS, export_of, key, plain
from tests.released.support import assert_holds, migrated_from, read, revision_of, stored_by
from tests.servers import sql
from tests.support import approval_runner, reply_to, run_turn, said, texts

NEW_KEY = base64.urlsafe_b64encode(b"n" * 32).decode()
each_release = pytest.mark.parametrize("release", source.COMMITS)
each_store = pytest.mark.parametrize(
    ("release", "name"), [("0.1.0", "plain"), ("0.2.0", "plain"), ("0.2.0", "encrypted")]
)
# It is stored in pieces of 1 MiB, and so is too large for a fixture.
LARGE_FILE_WRITER = """
import asyncio, pathlib, sys
from google.adk.events import Event
from google.genai import types
from session_store import ColumnSessionService

async def main(url, file, keys):
    async with ColumnSessionService(url, min_attachment_bytes=65536, encryption_keys=keys) as service:
        session = await service.create_session(app_name="shop", user_id="alice", session_id="large")
        part = types.Part.from_bytes(data=pathlib.Path(file).read_bytes(), mime_type="a/b")
        await service.append_event(session, Event(author="user", message=part))

asyncio.run(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
"""


def keys_for(name):
    return ENCRYPTION_KEYS if name == "encrypted" else []


def without_migrating(url, name="plain"):
    return ColumnSessionService(url, create_tables=False, encryption_keys=keys_for(name))


@pytest.fixture
async def unchanging_service(url):
    async with without_migrating(url) as service:
        yield service


@pytest.fixture
async def newest_revision(tmp_path):
    async with ColumnSessionService(url := f"sqlite:///{tmp_path}/new.db") as service:
        await service.prepare_tables()
    return await revision_of(url)


async def assert_resumes(service, capsys):
    [interrupt] = (await operations.list_interrupts(service)).items
    assert (interrupt.session_id, interrupt.message) == ("paused", "Approve a purchase of 1200.00?")
    events = await run_turn(approval_runner(service), key("paused"), interrupt.reply({"approved": True}))
    assert capsys.readouterr().out.splitlines() == ["ran decide", "ran pay"]
    assert events[-1].output == {"paid": 1200}
    assert (await operations.list_interrupts(service)).items == []


async def assert_stays_answered(service):
    session = await service.get_session(**key("answered"))
    [question] = [event for event in session.events if event.long_running_tool_ids]
    with pytest.raises(AlreadyAnsweredError):
        await service.append_event(session, Event(author="user", content=reply_to(question, approved=False)))
    [decision] = (await operations.list_interrupts(service, session_id="answered", answered=True)).items
    assert (decision.event_id, decision.answer, decision.answered_by) == (question.id, {"approved": True}, None)


async def old_event_ids(url, where):
    of_session = "app_name = :app_name AND user_id = :user_id AND session_id = :session_id"
    return {id for (id,) in await sql(url, f"SELECT id FROM events WHERE {of_session}", **where)}


@each_store
async def test_a_service_migrates_at_its_start_and_the_workflow_resumes(url, release, name, newest_revision, capsys):
    expected = await stored_by(release, name, url)
    async with ColumnSessionService(url, encryption_keys=keys_for(name)) as service:
        await assert_holds(service, expected)
        assert await revision_of(url) == newest_revision
        await assert_stays_answered(service)
        await assert_resumes(service, capsys)


@each_release
@pytest.mark.parametrize("name", ["plain", "live"])
async def test_a_service_that_may_not_migrate_names_the_command(url, release, name, unchanging_service):
    expected = await stored_by(release, name, url)
    stored_revision = await revision_of(url)
    with pytest.raises(SchemaError, match=r"session-store upgrade (--live )?URL"):
        await unchanging_service.get_session(**key("paused"))
    assert await revision_of(url) == stored_revision
    assert (await legacy.upgrade(url, live=name == "live")).ok
    await assert_holds(unchanging_service, expected)


@each_store
async def test_a_migrated_store_takes_appends_and_deletes(url, release, name):
    [before, *_] = await migrated_from(release, name, url)
    async with without_migrating(url, name) as service:
        session = await service.get_session(**key("awkward"))
        delta = {"key \0": 1, "user:tier": 2, "app:open": 3}
        event = await service.append_event(session, said("more", state=delta))
        assert await read(service, key("awkward")) == before | {
            "state": before["state"] | delta,
            "events": [*before["events"], plain(event)],
        }
        await service.delete_session(**key("paused"))
        assert await service.get_session(**key("paused")) is None
        assert (await operations.list_interrupts(service)).items == []


@each_store
async def test_a_migrated_store_moves_to_a_new_key(url, release, name):
    expected = await migrated_from(release, name, url)
    async with ColumnSessionService(url, encryption_keys=[NEW_KEY, *keys_for(name)]) as service:
        report = await operations.rekey(service)
    assert list(report["rows"]) == [report["key"]]
    async with ColumnSessionService(url, encryption_keys=[NEW_KEY]) as service:
        await assert_holds(service, expected)


async def test_an_encrypted_store_still_needs_its_keys(url, unchanging_service):
    await migrated_from("0.2.0", "encrypted", url)
    with pytest.raises(EncryptionError):
        await unchanging_service.get_session(**key("files"))
    with pytest.raises(EncryptionError):
        await unchanging_service.create_session(**key("new"), state={"card": "in clear text"})


@pytest.mark.parametrize("name", ["plain", "encrypted"])
async def test_a_stored_attachment_is_not_stored_again_and_goes_with_its_session(url, name):
    await migrated_from("0.2.0", name, url)
    async with ColumnSessionService(url, encryption_keys=keys_for(name)[::-1], min_attachment_bytes=64) as service:
        session = await service.get_session(**key("files"))
        await service.append_event(session, Event(author="user", content=session.events[0].content))
        assert await sql(url, "SELECT count(*) FROM store_attachments") == [(2,)]
        await service.delete_session(**key("files"))
    assert await sql(url, "SELECT count(*) FROM store_attachments") == [(0,)]


@pytest.mark.parametrize("name", ["plain", "encrypted"])
async def test_an_attachment_in_several_pieces_opens(url, name, python_on, tmp_path):
    (file := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(2_200_000))
    (program := tmp_path / "writer.py").write_text(LARGE_FILE_WRITER)
    python_on("0.2.0").run(program, url, file, *keys_for(name))
    assert await sql(url, "SELECT count(*) FROM store_attachments") == [(3,)]
    async with ColumnSessionService(url, encryption_keys=keys_for(name)) as service:
        [event] = (await service.get_session(**key("large"))).events
    assert event.content.parts[0].inline_data.data == data


@each_release
async def test_an_export_imports(service, release, capsys):
    expected = json.loads(export_of(release).with_name("expected.json").read_text())
    counts = await operations.import_sessions(service, export_of(release))
    assert (counts["sessions"], counts["events"]) == (len(expected), sum(len(each["events"]) for each in expected))
    await assert_holds(service, expected)
    await assert_stays_answered(service)
    await assert_resumes(service, capsys)


@each_release
@pytest.mark.parametrize("migrated_by", ["the command", "the service"])
async def test_the_bridge_goes_on(url, release, migrated_by, newest_revision, capsys):
    expected = await (migrated_from if migrated_by == "the command" else stored_by)(release, "live", url)
    async with ColumnSessionService(url, create_tables=migrated_by == "the service") as service:
        await assert_holds(service, expected)
        assert ((await legacy.status(url)).phase, await revision_of(url)) == ("live", newest_revision)
        await assert_resumes(service, capsys)
        await old_append(url, key("shared") | {"id": "shared"}, "from 1.x")
        await service.append_event(await service.get_session(**key("shared")), said("from 2.x"))
        session = await service.get_session(**key("shared"))
    assert texts(session) == ["before the upgrade", "mirrored", "not pulled yet", "from 1.x", "from 2.x"]
    assert await old_event_ids(url, key("shared")) == {event.id for event in session.events}


@each_release
async def test_a_live_upgrade_finishes(url, release, unchanging_service, newest_revision, capsys):
    expected = await stored_by(release, "live", url)
    report = await legacy.finish(url)
    assert (report.ok, report.phase, await revision_of(url)) == (True, "finished", newest_revision)
    await assert_holds(unchanging_service, expected)
    with pytest.raises(sa.exc.DBAPIError, match="session-store rollback"):
        await old_append(url, key("shared") | {"id": "shared"})
    await assert_resumes(unchanging_service, capsys)


@each_release
async def test_a_live_upgrade_rolls_back_and_starts_again(url, release, unchanging_service, newest_revision):
    expected = await stored_by(release, "live", url)
    report = await legacy.rollback(url)
    assert (report.ok, report.phase, await revision_of(url)) == (True, "rolled_back", newest_revision)
    for session in expected:
        assert await old_event_ids(url, session["key"]) == {event["id"] for event in session["events"]}
    assert (await legacy.upgrade(url)).ok
    await assert_holds(unchanging_service, expected)


@each_release
async def test_a_releases_fence_lets_deletes_pass_and_lifts(url, release, python_on):
    await stored_by(release, "live", url)
    python_on(release).run("-m", "session_store", "finish", url)
    async with ColumnSessionService(url) as service:
        await service.prepare_tables()
        assert (await legacy.verify(url)).ok
        with pytest.raises(sa.exc.DBAPIError, match="session-store rollback"):
            await old_append(url, key("shared") | {"id": "shared"})
        await service.delete_session(**key("untouched"))
        assert await old_event_ids(url, key("untouched")) == set()
        event = await service.append_event(await service.get_session(**key("shared")), said("after the finish"))
    assert (await legacy.rollback(url)).ok
    late_id = await old_append(url, key("shared") | {"id": "shared"})
    assert {event.id, late_id} <= await old_event_ids(url, key("shared"))


def test_the_helper_runs_the_release_and_not_the_working_tree(released_source):
    found = source.run(released_source, "-c", "import session_store; print(session_store.__file__)")
    assert found.strip() == str(released_source / "session_store" / "__init__.py")
