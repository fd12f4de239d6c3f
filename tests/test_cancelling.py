"""Whenever calls are cancelled, as `asyncio.run` cancels all tasks at its end, the next call works."""

import asyncio
import itertools

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from tests.support import said, texts

DRIVERS = ["sqlite+aiosqlite", "postgresql+asyncpg", "postgresql+psycopg", "mysql+aiomysql", "mysql+asyncmy"]
SCENES = {
    "an append": lambda service, sessions: [service.append_event(sessions[0], said("cut"))],
    "a shared commit": lambda service, sessions: [service.append_event(each, said("cut")) for each in sessions],
    "a close": lambda service, sessions: [service.append_event(sessions[0], said("cut")), service.close()],
}


@pytest.mark.parametrize("every_task", [False, True], ids=["the callers", "every task"])
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_cancellation_at_each_pass_of_the_event_loop(request, driver, scene, every_task):
    url = sa.make_url(await asyncio.to_thread(request.getfixturevalue, f"{driver.partition('+')[0]}_url"))
    async with ColumnSessionService(url.set(drivername=driver), pool_size=3, max_overflow=0) as service:
        for passes in itertools.count():
            *sessions, last = [await service.create_session(app_name="shop", user_id="u") for _ in range(4)]
            others = asyncio.all_tasks()
            calls = list(map(asyncio.ensure_future, SCENES[scene](service, sessions)))
            for number in range(passes):
                # The database answers in its own time. Without a pause, many passes would look the same.
                await asyncio.sleep(0 if number < 10 else 0.0005)
            if all(call.done() for call in calls):
                break
            for task in asyncio.all_tasks() - others if every_task else calls:
                task.cancel()
            async with asyncio.timeout(30):
                await asyncio.gather(service.append_event(last, said("next")), asyncio.wait(calls))
                for each in [*sessions, last]:
                    loaded = await service.get_session(app_name="shop", user_id="u", session_id=each.id)
                    assert texts(loaded) in ([["next"]] if each is last else [[], ["cut"]])
        assert passes > 1
