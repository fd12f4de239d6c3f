"""Mirrors are written for the ADK release that the rows show. Where they show none, it is asked for."""

import pytest
from google.adk import Runner, Workflow
from google.adk.events import Event, EventActions, RequestInput
from google.adk.sessions import DatabaseSessionService

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from session_store.legacy.commands.facts.releases import INSTALLED
from session_store.operations import list_interrupts
from tests.legacy.support import PICKLED, WITH_JSON, key_of, kind_of, old_rows, restore, table_names
from tests.servers import sql, with_driver
from tests.support import KEY, alembic, run_turn, said

ASKS = f"probably --adk-version {INSTALLED} "


@pytest.fixture
async def adk(url):
    """The installed ADK's own service, with its tables."""
    async with DatabaseSessionService(with_driver(url)) as service:
        await service.create_session(**KEY | {"session_id": "before"})
        yield service


async def append(service, event, session_id="before"):
    await service.append_event(await service.get_session(**KEY | {"session_id": session_id}), event)


@pytest.mark.parametrize("way", ["rollback", "live", "rollback for 1.x first", "alembic"])
async def test_a_2x_workflow_goes_on_in_adks_own_service(url, adk, way):
    ran = []

    def charge():
        ran.append("charge")
        return "charged"

    def ask():
        yield RequestInput(message="Ship?", response_schema=bool)

    def ship():
        ran.append("ship")

    def runner(service):
        workflow = Workflow(name="w", edges=[("START", charge, ask, ship)])
        return Runner(app_name="shop", node=workflow, session_service=service, auto_create_session=True)

    await append(adk, said("written by 2.x"))
    await legacy.upgrade(url, live=way == "live")
    async with ColumnSessionService(url) as service:
        await run_turn(runner(service), KEY, "go")
        [question] = (await list_interrupts(service, **KEY)).items
    if way == "rollback":
        assert (await legacy.rollback(url)).paused_workflows.count == 0
    elif way == "alembic":
        done = alembic(url, "downgrade", "base")
        assert done.returncode == 0, done.stderr
    elif way != "live":
        assert (await legacy.rollback(url, adk_version="1.22")).paused_workflows.count == 1
        await legacy.rollback(url, adk_version=INSTALLED)
    await run_turn(runner(adk), KEY, question.reply(True))
    assert ran == ["charge", "ship"]


@pytest.mark.parametrize(
    ("fixture", "release"),
    [("1.0.0-sqlite", "1.0"), ("1.14.0-sqlite", "1.14"), ("1.19.0-sqlite-adkweb", "1.19"), ("1.28.0-sqlite", "1.22")],
)
async def test_rows_of_1x_show_1x(sqlite_url, fixture, release):
    await restore(fixture, sqlite_url)
    assert f"mirrored for ADK {release}." in "".join((await legacy.upgrade(sqlite_url, live=True)).notes)


async def test_a_pickle_shows_a_later_release_than_its_table(mysql_url):
    await restore(PICKLED["mysql"], mysql_url)
    assert "mirrored for ADK 1.16." in "".join((await legacy.upgrade(mysql_url, live=True)).notes)


async def test_tables_without_events_show_no_release(url, adk):
    with pytest.raises(UpgradeError, match=ASKS):
        await legacy.upgrade(url, live=True)
    assert "store_sessions" not in await table_names(url)
    await legacy.upgrade(url)
    assert (await legacy.rollback(url)).phase == "rolled_back", "With no event to write, it does not matter."
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        await append(service, said("new"))
        before = await old_rows(url)
        with pytest.raises(UpgradeError, match=ASKS):
            await legacy.rollback(url)
        assert await old_rows(url) == before
        await append(service, said("the service goes on"))
    assert (await legacy.rollback(url, adk_version=INSTALLED)).counts["events_written_back"] == 2


async def test_a_release_is_not_remembered_past_a_rollback_and_mirrors_are_no_evidence(url):
    key = key_of((await restore(WITH_JSON[kind_of(url)], url))["sessions"][0])
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        await service.append_event(await service.get_session(**key), Event(id="ours", output=1, node_path="w@1/n@1"))
    await legacy.rollback(url, adk_version=INSTALLED)
    await legacy.upgrade(url)
    await legacy.rollback(url)
    assert "node_info" not in str(await sql(url, "SELECT event_data FROM events WHERE id = 'ours'"))

    async with DatabaseSessionService(with_driver(url)) as adk:
        await adk.append_event(await adk.create_session(**KEY), said("the team has moved to 2.x"))
    await legacy.upgrade(url)
    with pytest.raises(UpgradeError, match=f"Both ADK 1.x and 2.x.*{ASKS}"):
        await legacy.rollback(url)


@pytest.mark.skipif("transfer_reason" not in EventActions.model_fields, reason="needs a field of ADK 2.9")
async def test_the_exact_2x_release_is_asked_for_when_a_field_depends_on_it(url, adk):
    await append(adk, said("written by some 2.x"))
    await legacy.upgrade(url)
    async with ColumnSessionService(url) as service:
        await append(service, Event(actions=EventActions(transfer_reason="billing")))
    with pytest.raises(UpgradeError, match=ASKS):
        await legacy.rollback(url)
    await legacy.rollback(url, adk_version=INSTALLED)
    assert (await adk.get_session(**KEY | {"session_id": "before"})).events[-1].actions.transfer_reason == "billing"
