"""Restores what a release stored, and checks that a service finds all of it."""

import json

from session_store import legacy
from tests.legacy.support import restore
from tests.released.content import described, fixture
from tests.servers import sql


async def stored_by(release, name, url):
    """Restores a fixture, and returns its `expected.json`."""
    return await restore(fixture(release, name, url), url)


async def migrated_from(release, name, url):
    expected, is_live = await stored_by(release, name, url), name == "live"
    report = await legacy.upgrade(url, live=is_live)
    assert (report.ok, report.phase) == (True, "live" if is_live else None)
    return expected


async def revision_of(url):
    [(revision,)] = await sql(url, "SELECT version_num FROM store_alembic_version")
    return revision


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
