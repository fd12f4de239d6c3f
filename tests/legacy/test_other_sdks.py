"""Tables that ADK's TypeScript and Go SDKs wrote."""

import json

import pytest

from session_store import ColumnSessionService, legacy
from session_store.database.connect import opened
from session_store.errors import UpgradeError
from session_store.events.codec import Codec
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.legacy.commands.facts import origin
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage.phases import Phase
from tests.legacy.support import WITH_JSON, key_of, kind_of, old_rows, restore, table_names
from tests.servers import sql
from tests.support import cli, said


async def findings(url):
    async with opened(url) as database:
        context = UpgradeContext(await find_layout(database), UpgradeRecord(Phase.COPYING), Codec())
        return [(each.code, each.is_blocker) for each in await origin.findings(database, context)]


@pytest.fixture
async def typescript(url):
    """The key of a session with one event in milliseconds. On SQLite, its time column has them too."""
    key = key_of((await restore(WITH_JSON[kind_of(url)], url))["sessions"][0])
    when = 1735689601500 if kind_of(url) == "sqlite" else "'2025-01-01 00:00:01.5'"
    await sql(
        url,
        "DELETE FROM events",
        "INSERT INTO events (id, app_name, user_id, session_id, invocation_id, timestamp, event_data) "
        f"VALUES ('e', :app_name, :user_id, :session_id, 'i', {when}, :data)",
        **key,
        data=json.dumps({"author": "bot", "timestamp": 1735689601500, "route": "left"}),
    )
    return key


async def test_typescript_is_converted_and_never_written_to(url, typescript):
    before = await table_names(url), await old_rows(url)
    assert await findings(url) == [("typescript-sdk", False)]
    with pytest.raises(UpgradeError, match="TypeScript"):
        await legacy.upgrade(url, live=True)
    assert await table_names(url) == before[0]
    assert (await legacy.upgrade(url)).ok
    assert (await legacy.rollback(url)).phase == "rolled_back"
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**typescript)
        assert [(event.timestamp, event.actions.route) for event in session.events] == [(1735689601.5, "left")]
        await service.append_event(session, said("new"))
        with pytest.raises(UpgradeError, match="TypeScript"):
            await legacy.rollback(url)
        await service.append_event(session, said("the service goes on"))
    assert await old_rows(url) == before[1]


async def test_go_is_named_and_refused(url, truth):
    await sql(url, "UPDATE events SET actions = :actions", actions=b'{"stateDelta":{"k":1}}')
    before = await table_names(url)
    assert await findings(url) == [("go-sdk", True)]
    for command in (["upgrade", "--set-aside", url], ["export", url, "-"]):
        result = await cli(*command)
        assert (result.exit_code, "Go SDK" in result.output) == (1, True)
    assert await table_names(url) == before


async def test_a_contradicted_zone_is_a_blocker(sqlite_url):
    await restore("1.21.0-sqlite-jakarta", sqlite_url)
    assert await findings(sqlite_url) == [("time-zone", True)]
