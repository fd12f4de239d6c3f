"""Write sample sessions through whichever google-adk release is installed.

URL names no driver (sqlite:///FILE, postgresql://..., mysql://..., mariadb://...).
EXPECTED receives what the database now holds. If that file already exists, its
sessions are continued, so that two releases can write to one database in turn.
"""

import argparse
import asyncio
import datetime
import json
import math
import os
import random
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import pydantic
import sqlalchemy
from google.adk.auth.auth_tool import AuthConfig
from google.adk.events import Event, EventActions
from google.adk.sessions import database_session_service
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

IS_ASYNC = hasattr(database_session_service, "create_async_engine")
DRIVERS = {
    "sqlite": ("pysqlite", "aiosqlite"),
    "postgresql": ("psycopg2", "asyncpg"),
    "mysql": ("pymysql", "aiomysql"),
    "mariadb": ("pymysql", "aiomysql"),
}
TEXTS = [
    'Where is my order? It\'s "late"; 100% sure.\nC:\\orders\t<b>&</b>',
    "Pesanan saya belum sampai, café №5",
    "注文はどこですか？ 我的订单在哪里",
    "أين طلبي؟ איפה ההזמנה",
    "Где мой заказ? मेरा ऑर्डर कहाँ है 📦👩‍👩‍👧",
]
# These bytes encode differently in standard and in URL-safe base64.
BINARY = b"\x89PNG\r\n\x1a\n\x00\xfb\xff\xbf\xfe\xfb\xef\xbe"
OAUTH = {
    "auth_scheme": {
        "type": "oauth2",
        "flows": {
            "authorizationCode": {
                "authorizationUrl": "https://example.com/authorize",
                "tokenUrl": "https://example.com/token",
                "scopes": {"orders.read": "Read orders"},
            }
        },
    },
    "raw_auth_credential": {
        "auth_type": "oauth2",
        "oauth2": {"client_id": "example-id", "client_secret": "placeholder"},
    },
}
API_KEY = {"auth_scheme": {"type": "apiKey", "in": "header", "name": "X-Key"}}


class Order(pydantic.BaseModel):
    """An application's own class, which a reader of the database cannot import."""

    number: int
    items: list[str]


def known(model, **fields):
    """The fields that this release's model has."""
    return {name: value for name, value in fields.items() if name in model.model_fields}


def say(*parts, role="model"):
    return {"role": role, "parts": [known(types.Part, **part) for part in parts]}


def step(author="support", actions=None, **fields):
    return {"author": author, "actions": known(EventActions, **actions or {}), **known(Event, **fields)}


def conversation(rng):
    """Event fields in append order. `tie` reuses the previous event's timestamp."""
    number, now = rng.randrange(1000, 9999), round(time.time(), 6)
    call = {"id": f"adk-{number}", "name": "find_order"}
    found = {"status": "shipped", "eta": None, "total": 19.99, "lines": [{"qty": 2}]}
    return [
        step("user", content=say(*({"text": text} for text in rng.sample(TEXTS, 5)), role="user")),
        step(
            "user",
            content=say(
                {"inline_data": {"mime_type": "image/png", "data": BINARY + rng.randbytes(20)}},
                {"file_data": {"mime_type": "application/pdf", "file_uri": "gs://example/a.pdf"}},
                role="user",
            ),
        ),
        step(
            content=say(
                {"text": "Look it up first.", "thought": True},
                {
                    "function_call": {**call, "args": {"number": number, "note": None}},
                    "thought_signature": BINARY[8:] + rng.randbytes(9),
                },
            ),
            long_running_tool_ids=set(),
            finish_reason="STOP",
            model_version="stub-1",
            usage_metadata={"prompt_token_count": 120, "candidates_token_count": 14, "total_token_count": 134},
        ),
        step(
            content=say({"function_response": {**call, "response": found}}, role="user"),
            actions={
                "skip_summarization": True,
                "artifact_delta": {"label.png": 0, "user:id.pdf": 2},
                "state_delta": {
                    "order": number,
                    "cart": {"a": 1, "b": None},
                    "coupon": "X",
                    "user:tier": rng.choice(["gold", "銀"]),
                    "app:last_order": number,
                    "temp:scratch": "x",
                },
            },
        ),
        step(actions={"state_delta": {"coupon": None, "cart": {"c": 3}, "user:nick": None, "big": 2**53 + 1}}),
        step(content=say({"text": "tie one"})),
        {**step(content=say({"text": "tie two"})), "tie": True},
        {**step(content=say({"text": "tie three"})), "tie": True},
        step(
            content=say(*({"function_call": {"id": i, "name": "refund", "args": {}}} for i in ("lr-1", "lr-2"))),
            long_running_tool_ids={"lr-1", "lr-2"},
            actions={"requested_tool_confirmations": {"lr-1": {"hint": "Refund?", "payload": {"amount": 5}}}},
        ),
        step(actions={"requested_auth_configs": {"lr-2": AuthConfig.model_validate(OAUTH)}}),
        step(actions={"transfer_to_agent": "billing", "agent_state": {"step": 2}}),
        step(
            "billing",
            branch="support.billing",
            content=say({"text": rng.choice(TEXTS)}),
            turn_complete=True,
            custom_metadata={"trace": "é", "retry": None},
            partial=False,
            citation_metadata={"citations": [{"uri": "https://example.com/c", "start_index": 0}]},
            input_transcription={"text": "halo", "finished": True},
            output_transcription={"text": "hai"},
        ),
        step(content=say({"text": "See the policy."}), grounding_metadata={"web_search_queries": ["refund policy"]}),
        step(error_code="MAX_TOKENS", error_message="Réponse trop longue. " * 15, interrupted=True),
        step(
            "user",
            actions={
                "compaction": {
                    "start_timestamp": now,
                    "end_timestamp": now + 1.5,
                    "compacted_content": say({"text": "Summary: " + rng.choice(TEXTS)}),
                }
            },
        ),
        step(actions={"escalate": True, "end_of_agent": True}),
    ]


def odd_values():
    """Values that are not JSON. Most releases refuse some of them."""
    when = datetime.datetime(2025, 3, 4, 5, 6, 7, tzinfo=datetime.UTC)
    order = Order(number=7, items=["tea"])
    return [
        step("user", content=say({"text": "odd values"}, role="user")),
        step(actions={"state_delta": {"when": when, "tags": {1, 2}, "model": order}}),
        step(actions={"state_delta": {"temp:when": when, "temp:tags": {1, 2}, "kept": 1}}),
        step(actions={"state_delta": {"temp:model": order, "kept": 2}}),
        step(actions={"agent_state": {"when": when, "model": order}, "state_delta": {"kept": 3}}),
        step(actions={"requested_auth_configs": {"k-1": AuthConfig.model_validate(API_KEY)}}),
    ]


def new_id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def plan(rng, count):
    """(app, user, session id, steps) for each new session."""
    shared = new_id(rng)
    sessions = [
        ("shop", "alice", shared, conversation(rng)),
        ("shop", "Alice", new_id(rng), conversation(rng)[3:5]),
        ("travel", "alice", shared, conversation(rng)[:1]),
        ("travel", "ユーザー@example.com", f"empty-{rng.randrange(10**6)}", []),
        ("shop", "bob", f"odd-{rng.randrange(10**6)}", odd_values()),
    ]
    while len(sessions) < count:
        steps = conversation(rng)[: rng.randint(2, 5)]
        sessions.append((rng.choice(["shop", "travel"]), f"user-{rng.randrange(50)}", new_id(rng), steps))
    return sessions[:count]


def open_service(url, kind):
    if kind == "sqlite":
        from google.adk.sessions.sqlite_session_service import SqliteSessionService

        return SqliteSessionService(url.database)
    url = url.set(drivername=f"{url.drivername}+{DRIVERS[url.drivername][IS_ASYNC]}")
    return database_session_service.DatabaseSessionService(url.render_as_string(hide_password=False))


async def event_columns(engine):
    def read(connection):
        return {c["name"]: c["type"] for c in sqlalchemy.inspect(connection).get_columns("events")}

    if not IS_ASYNC:
        return read(engine)
    async with engine.connect() as connection:
        columns = await connection.run_sync(read)
    await engine.dispose()
    return columns


def as_stored(event, layout, columns, rounds):
    data = event.model_dump(mode="json", exclude_none=True)
    if "long_running_tool_ids" in data:
        data["long_running_tool_ids"].sort()
    if layout != "v0":
        return data
    if not getattr(columns["timestamp"], "fsp", 6):
        data["timestamp"] = float(math.floor(data["timestamp"] + 0.5 * rounds))
    return {name: value for name, value in data.items() if name in columns or f"{name}_json" in columns}


async def main(args):
    rng = random.Random(args.seed)
    url = sqlalchemy.make_url(args.url)
    service = open_service(url, args.service)
    earlier = json.loads(args.expected.read_text("utf-8")) if args.expected.exists() else None

    async def load(key):
        no_events = GetSessionConfig(after_timestamp=time.time() + 10**6)
        return await service.get_session(app_name=key[0], user_id=key[1], session_id=key[2], config=no_events)

    old, steps = {}, {}
    for session in earlier["sessions"] if earlier else []:
        key = session["app_name"], session["user_id"], session["id"]
        old[key] = session["events"]
        steps[key] = conversation(rng)[2:4] if len(old) == 1 else []
    for app, user, session_id, todo in plan(rng, args.sessions):
        state = {"locale": "id-ID", "user:name": user, "app:name": app, "temp:boot": 1} if todo else None
        await service.create_session(app_name=app, user_id=user, session_id=session_id, state=state)
        steps[app, user, session_id] = todo

    # Sessions take turns on the real clock, so rows interleave as they do in use.
    written = {key: [] for key in steps}
    for turn in range(max(map(len, steps.values()), default=0)):
        await asyncio.sleep(rng.uniform(0.05, 0.7))
        for key, todo in steps.items():
            if turn >= len(todo):
                continue
            fields = dict(todo[turn])
            if not fields["actions"] and len(fields) == 2:
                continue
            timestamp = written[key][-1].timestamp if fields.pop("tie", False) else round(time.time(), 6)
            event = Event(id=new_id(rng), invocation_id=f"e-{args.seed}-{turn // 4}", timestamp=timestamp, **fields)
            try:
                await service.append_event(await load(key), event)
            except (TypeError, sqlalchemy.exc.StatementError) as error:
                if "not JSON serializable" not in str(error):
                    raise
                print(f"refused: {key[2]} step {turn}", file=sys.stderr)
            else:
                written[key].append(event)

    states = {key: (await load(key)).state for key in steps}
    layout, columns, rounds = "sqlite-service", {}, False
    if args.service == "database":
        columns = await event_columns(service.db_engine)
        layout = "v0" if "actions" in columns else "v1"
        # In a column of whole seconds MySQL rounds, and MariaDB cuts the fraction off.
        rounds = not getattr(service.db_engine.dialect, "is_mariadb", True)
    result = {
        "adk": (earlier["adk"] + "+" if earlier else "") + version("google-adk"),
        "dialect": "mariadb" if url.drivername == "mysql" else url.drivername,
        "layout": f"v0-{len(columns)}" if layout == "v0" else layout,
        "writer_timezone": os.environ.get("TZ") or time.tzname[0],
        "sessions": [
            {
                "app_name": key[0],
                "user_id": key[1],
                "id": key[2],
                "state": states[key],
                "events": old.get(key, []) + [as_stored(event, layout, columns, rounds) for event in events],
            }
            for key, events in written.items()
        ],
    }
    args.expected.write_text(json.dumps(result, ensure_ascii=False, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("expected", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sessions", type=int, default=6)
    parser.add_argument("--service", choices=["database", "sqlite"], default="database")
    asyncio.run(main(parser.parse_args()))
