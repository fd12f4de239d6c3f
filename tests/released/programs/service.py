"""docs/service.md: the service's calls, options, values and errors."""

import asyncio
import datetime
import sys

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from session_store import ColumnSessionService, errors, service_from_uri
from tests.released.shell import raises, sqlite

URL = sys.argv[1]
ALICE = {"app_name": "shop", "user_id": "alice"}
KEY = ALICE | {"session_id": "42"}


async def sessions_and_events(service):
    state = {"cart": 1, "user:tier": "gold", "app:open": True}
    session = await service.create_session(**KEY, state=state | {"temp:note": 1})
    with raises(AlreadyExistsError):
        await service.create_session(**KEY)
    stale = await service.get_session(**KEY)
    assert stale.state == state

    first = await service.append_event(session=session, event=Event(output=0, route="small", state={"cart": 2}))
    await service.append_event(session, first)
    await service.append_event(session, Event(message="typing", partial=True))
    batch = await service.append_events(session=session, events=[Event(output=1), Event(output=2)])
    await service.flush()
    assert (await service.get_session(**KEY)).events == [first, *batch]
    assert (await service.get_session(**KEY, config=GetSessionConfig(num_recent_events=1))).events == batch[-1:]

    with raises(ValueError):
        await service.append_event(stale, Event(output=3))
    with raises(errors.DuplicateEventError):
        await service.append_event(session, Event(id=first.id, output="another"))
    assert await service.get_user_state(**ALICE) == {"tier": "gold"}

    await service.create_session(app_name="shop", user_id="bob")
    assert len((await service.list_sessions(app_name="shop")).sessions) == 2
    [listed] = (await service.list_sessions(**ALICE)).sessions
    assert (listed.id, listed.state["cart"], listed.events) == ("42", 2, [])
    await service.delete_session("shop", "alice", "42")
    await service.delete_session(**KEY)
    with raises(SessionNotFoundError):
        await service.append_event(session, Event(output=4))
    await service.delete_app(app_name="shop")
    assert (await service.create_session(**ALICE)).state == {}


async def values(service):
    exact = {"z": "NUL \0 and \ud83d", "a": [-0.0, float("inf"), 2**70, None]}
    session = await service.create_session(**KEY)
    await service.append_event(session, Event(output=[exact, (1, 2), {2, 1}, datetime.date(2026, 1, 2)]))
    [event] = (await service.get_session(**KEY)).events
    assert repr(event.output) == repr([exact, [1, 2], [1, 2], "2026-01-02"])
    with raises(errors.InvalidInputError):
        await service.create_session(app_name="shop", user_id="u" * 513)


async def options():
    limits = {"max_event_bytes": 2000, "max_depth": 8, "cache_bytes": 0, "reconnect_patience": 5}
    async with ColumnSessionService(db_url=make_url(URL), create_tables=False, pool_size=2, **limits) as service:
        for too_much in ("x" * 3000, [[[[[[[[[[1]]]]]]]]]]):
            with raises(errors.InvalidInputError):
                await service.append_event(await service.get_session(**KEY), Event(output=too_much))
    async with service_from_uri(uri=f"store+{URL}?max_depth=3", agents_dir=".", max_depth=50) as service:
        with raises(errors.InvalidInputError):
            await service.create_session(**ALICE, state={"deep": [[[[1]]]]})

    engine = create_async_engine(URL.replace("sqlite", "sqlite+aiosqlite", 1))
    async with ColumnSessionService(db_engine=engine) as service:
        assert len((await service.get_session(**KEY)).events) == 1
    async with engine.connect() as connection:
        assert await connection.scalar(text("SELECT count(*) FROM store_events")) == 1
    await engine.dispose()

    async with ColumnSessionService(f"{URL}?mode=ro") as service:
        assert await service.get_session(**KEY)
    async with ColumnSessionService("sqlite:///:memory:") as service:
        assert await service.get_session(**KEY) is None


async def failures():
    async with ColumnSessionService("sqlite:///new.db", create_tables=False) as service:
        with raises(errors.SchemaError):
            await service.prepare_tables()
    with raises(errors.InvalidInputError):
        ColumnSessionService("oracle://localhost/agents")
    sqlite(make_url(URL).database, "UPDATE store_events SET content = '{\"parts\": 5}'")
    async with ColumnSessionService(URL) as service:
        with raises(errors.UnreadableEventError):
            await service.get_session(**KEY)
    with open("notes.db", "w") as notes:
        notes.write("This is not a database. " * 100)
    async with ColumnSessionService("sqlite:///notes.db") as service:
        with raises(errors.DatabaseError):
            await service.prepare_tables()


async def main():
    service = ColumnSessionService(URL)
    assert isinstance(service, BaseSessionService)
    await service.prepare_tables()
    await sessions_and_events(service)
    await values(service)
    await service.close()
    await options()
    await failures()


asyncio.run(main())
assert issubclass(errors.DuplicateEventError, errors.InvalidInputError)
assert issubclass(errors.InvalidInputError, ValueError)
for kind in (errors.InvalidInputError, errors.DatabaseError, errors.SchemaError, errors.DependencyError):
    assert issubclass(kind, errors.StoreError)
