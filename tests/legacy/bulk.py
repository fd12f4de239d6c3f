"""Large tables of ADK's, for tests and benchmarks."""

import datetime
import json
import random
import uuid

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from tests.legacy.support import pickled
from tests.servers import with_driver

_START = datetime.datetime(2026, 1, 1)


def _content(turn, rng):
    words = " ".join(rng.choice(["order", "parcel", "refund", "today", "please", "arrived"]) for _ in range(50))
    call = {"id": f"call-{turn}", "name": "find_order"}
    part = [
        {"text": words},
        {"function_call": call | {"args": {"query": words, "limit": 5}}},
        {"function_response": call | {"response": {"note": words, "lines": [{"qty": 2}]}}},
        {"text": words},
    ][turn % 4]
    return {"role": "model", "parts": [part]}


async def fill(url, events, *, app="bulk", per_session=50, per_user=1):
    """Adds an app to existing tables. Sessions interleave, and one event in four has a state delta of its own."""
    rng, plain = random.Random(app), pickled()
    engine = create_async_engine(with_driver(url))

    async def insert(table, rows):
        def stored(value):
            return str(value) if isinstance(value, datetime.datetime) and engine.name == "sqlite" else value

        statement = sa.text(f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES (:{', :'.join(rows[0])})")
        async with engine.begin() as connection:
            await connection.execute(statement, [{name: stored(v) for name, v in row.items()} for row in rows])

    async with engine.connect() as connection:
        as_json = "event_data" in list((await connection.execute(sa.text("SELECT * FROM events LIMIT 0"))).keys())

    def payload(turn, id):
        delta = {"turn": rng.getrandbits(30)} if turn % 4 == 2 else {}
        when = _START + datetime.timedelta(seconds=turn + 1.000001)
        row, content = {"id": id, "invocation_id": f"e-{turn // 4}", "timestamp": when}, _content(turn, rng)
        if as_json:
            epoch = when.replace(tzinfo=datetime.UTC).timestamp()
            event = {"author": "agent", "content": content, "actions": {"state_delta": delta}, "timestamp": epoch}
            return row | {"event_data": json.dumps(event)}
        actions = pickled(state_delta=delta) if delta else plain
        return row | {"author": "agent", "content": json.dumps(content), "actions": actions}

    def new_id():
        return str(uuid.UUID(int=rng.getrandbits(128)))

    await insert("app_states", [{"app_name": app, "state": "{}", "update_time": _START}])
    for first in range(0, events // per_session, 100):
        numbers = range(first, min(first + 100, events // per_session))
        owners = {new_id(): {"app_name": app, "user_id": f"user-{number // per_user}"} for number in numbers}
        state = {"state": '{"locale": "en", "turn": 1}', "update_time": _START}
        if users := [owner | state for n, owner in zip(numbers, owners.values(), strict=True) if n % per_user == 0]:
            await insert("user_states", users)
        await insert("sessions", [owner | state | {"id": id, "create_time": _START} for id, owner in owners.items()])
        rows = [
            owner | {"session_id": id} | payload(turn, new_id())
            for turn in range(per_session)
            for id, owner in owners.items()
        ]
        await insert("events", rows)
    await engine.dispose()


async def repeat(url, times):
    """Makes `times` of every user, with all of their sessions and events. Returns the number of events."""
    numbers = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {times - 1})"
    engine = create_async_engine(with_driver(url))
    async with engine.begin() as connection:
        for table in ("user_states", "sessions", "events"):
            names = (await connection.execute(sa.text(f"SELECT * FROM {table} LIMIT 0"))).keys()
            renamed = ("user_id", "id") if table == "events" else ("user_id",)
            values = ", ".join(f"{name} || '-' || n" if name in renamed else f'"{name}"' for name in names)
            await connection.execute(sa.text(f"INSERT INTO {table} {numbers} SELECT {values} FROM copies, {table}"))
        events = await connection.scalar(sa.text("SELECT count(*) FROM events"))
    await engine.dispose()
    return events
