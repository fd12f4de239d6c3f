"""Whether anything gets slower with the size of a session or of the store."""

from google.adk.sessions.base_session_service import GetSessionConfig

from benchmarks import peers
from benchmarks.workload import append_all, events, interleaved, key_of, milliseconds, new_session
from session_store import ColumnSessionService
from session_store.operations import page_sessions
from tests import plans


async def repeated(operation, times=50):
    async def all_of_them():
        for _ in range(times):
            await operation()

    return await milliseconds(all_of_them(), times)


async def run(kind, server_url, rounds):
    async with peers.empty_database(server_url) as url, ColumnSessionService(url) as service:
        await plans.fill(url, service, sessions=100_000)
        long = await new_session(service)
        for _ in range(100):
            await service.append_events(long, events(1000))
            long.events.clear()

        async def short_session(length):
            session = await new_session(service)
            await service.append_events(session, events(length))
            return session

        async def append(session):
            return await milliseconds(append_all(service, session or await short_session(10), events(40)), 40)

        async def recent(session):
            config = GetSessionConfig(num_recent_events=20)
            return await repeated(lambda: service.get_session(**key_of(session), config=config))

        async def page(cursor):
            return await repeated(lambda: page_sessions(service, app_name="app", cursor=cursor), 10)

        deep = None
        for _ in range(9):
            deep = (
                await page_sessions(service, app_name="app", with_state=False, limit=10_000, cursor=deep)
            ).next_cursor
        yield "One append, at event 10 and 100,000", await interleaved(append, {"small": None, "large": long}, rounds)
        sessions = {"small": await short_session(20), "large": long}
        yield "The last 20 events, of 20 and of 100,000", await interleaved(recent, sessions, rounds)
        yield (
            "A page of 100 sessions, first and after 90,000",
            await interleaved(page, {"small": None, "large": deep}, rounds),
        )
        statements, scans = await plans.scans_by_hot_statements(url)
        print(f"{kind}: of {statements} hot statements, on 1,100,000 events, these scan a table: {scans or 'none'}")
