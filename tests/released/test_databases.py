"""What the release stored opens and goes on, with no command run first and no table added."""

import json

import pytest
import sqlalchemy as sa
from google.adk.events import Event

from session_store import ColumnSessionService, legacy, operations
from session_store.errors import AlreadyAnsweredError
from tests.legacy.support import kind_of, old_append, restore
from tests.released import source
from tests.released.content import EXPORT, FIXTURES, SERVER_NAMES, described, key, plain
from tests.servers import sql
from tests.support import approval_runner, reply_to, run_turn, said, texts


@pytest.fixture
async def plain_store(url):
    return await restore(FIXTURES / f"plain-{SERVER_NAMES[kind_of(url)]}", url)


@pytest.fixture
async def live_upgrade(url):
    return await restore(FIXTURES / f"live-{SERVER_NAMES[kind_of(url)]}", url)


@pytest.fixture
async def unchanging_service(url):
    async with ColumnSessionService(url, create_tables=False) as service:
        yield service


async def read(service, where):
    session = await service.get_session(**where)
    return described(where, session.state, session.events)


async def assert_holds(service, expected):
    for session in expected:
        # As text, which tells 1 from 1.0 and True, and shows the order of keys.
        assert json.dumps(await read(service, session["key"]), indent=1) == json.dumps(session, indent=1)
    keys = [session["key"] for session in expected]
    for app in {where["app_name"] for where in keys}:
        listed = (await service.list_sessions(app_name=app)).sessions
        assert sorted(each.id for each in listed) == sorted(k["session_id"] for k in keys if k["app_name"] == app)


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


async def old_event_ids(url, where):
    of_session = "app_name = :app_name AND user_id = :user_id AND session_id = :session_id"
    return {id for (id,) in await sql(url, f"SELECT id FROM events WHERE {of_session}", **where)}


async def test_a_store_opens_and_its_workflow_resumes(plain_store, unchanging_service, capsys):
    await assert_holds(unchanging_service, plain_store)
    await assert_stays_answered(unchanging_service)
    await assert_resumes(unchanging_service, capsys)


async def test_a_store_takes_appends_and_deletes(plain_store, unchanging_service):
    service, [before, *_] = unchanging_service, plain_store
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


async def test_an_export_imports(service, capsys):
    expected = json.loads(EXPORT.with_name("expected.json").read_text())
    counts = await operations.import_sessions(service, EXPORT)
    assert (counts["sessions"], counts["events"]) == (len(expected), sum(len(each["events"]) for each in expected))
    await assert_holds(service, expected)
    await assert_stays_answered(service)
    await assert_resumes(service, capsys)


async def test_the_bridge_goes_on(url, live_upgrade, unchanging_service, capsys):
    service = unchanging_service
    assert (await legacy.status(url)).phase == "live"
    await assert_holds(service, live_upgrade)
    await assert_resumes(service, capsys)
    await old_append(url, key("shared") | {"id": "shared"}, "from 1.x")
    await service.append_event(await service.get_session(**key("shared")), said("from 2.x"))
    session = await service.get_session(**key("shared"))
    assert texts(session) == ["before the upgrade", "mirrored", "not pulled yet", "from 1.x", "from 2.x"]
    assert await old_event_ids(url, key("shared")) == {event.id for event in session.events}


async def test_a_live_upgrade_finishes(url, live_upgrade, unchanging_service, capsys):
    report = await legacy.finish(url)
    assert (report.ok, report.phase) == (True, "finished")
    await assert_holds(unchanging_service, live_upgrade)
    with pytest.raises(sa.exc.DBAPIError, match="session-store rollback"):
        await old_append(url, key("shared") | {"id": "shared"})
    await assert_resumes(unchanging_service, capsys)


async def test_a_live_upgrade_rolls_back_and_starts_again(url, live_upgrade, unchanging_service):
    report = await legacy.rollback(url)
    assert (report.ok, report.phase) == (True, "rolled_back")
    for session in live_upgrade:
        assert await old_event_ids(url, session["key"]) == {event["id"] for event in session["events"]}
    assert (await legacy.upgrade(url)).ok
    await assert_holds(unchanging_service, live_upgrade)


async def test_the_releases_fence_lets_deletes_pass_and_lifts(url, live_upgrade, unchanging_service, released_source):
    service = unchanging_service
    source.run(released_source, "-m", "session_store", "finish", url)
    assert (await legacy.verify(url)).ok
    await service.delete_session(**key("untouched"))
    assert await old_event_ids(url, key("untouched")) == set()
    event = await service.append_event(await service.get_session(**key("shared")), said("after the finish"))
    assert (await legacy.rollback(url)).ok
    late_id = await old_append(url, key("shared") | {"id": "shared"})
    assert {event.id, late_id} <= await old_event_ids(url, key("shared"))


def test_the_helper_runs_the_release_and_not_the_working_tree(released_source):
    found = source.run(released_source, "-c", "import session_store; print(session_store.__file__)")
    assert found.strip() == str(released_source / "session_store" / "__init__.py")
