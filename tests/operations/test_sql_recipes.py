"""The SQL of docs/sql.md, run as it stands there."""

import datetime
import re
import time

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from google.genai import types

from session_store import ColumnSessionService
from tests.legacy.support import kind_of
from tests.protection.support import OLD, a_file, with_keys
from tests.servers import is_real_mysql, sql
from tests.support import KEY, ROOT, approval_runner, asks, run_turn, said

PAGE = (ROOT / "docs/sql.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^### ([^\n]*)\n.*?^```sql\n(.*?)^```", PAGE, re.M | re.S))
NAMES = {"sqlite": "SQLite", "postgresql": "PostgreSQL", "mysql": "MariaDB"}
ON_EVERY_DATABASE = ["Routes taken", "Failing nodes", "Oldest open approvals"]
MIDNIGHT = (time.time() // 86400 - 2) * 86400
DAY_BEFORE, DAY = (str(datetime.datetime.fromtimestamp(MIDNIGHT + s, datetime.UTC).date()) for s in (-1, 0))
AWKWARD = ["a\0b", "\ud800", "x\udfff", "\udc00\ud800 😀", "\\\0", "\\u0000", "\\\\ud800", "\\ud8", '"function_call"']


async def report(url, name, *before):
    server = "MySQL" if await is_real_mysql(url) else NAMES[kind_of(url)]
    rows = await sql(url, *before, RECIPES[name if name in RECIPES else f"{name} on {server}"])
    as_text = {bytes: bytes.decode, datetime.date: str}
    return [tuple(as_text.get(type(cell), lambda same: same)(cell) for cell in row) for row in rows]


def answer(*tools, at=MIDNIGHT, model="flash", carrying="plain"):
    """A model's answer of 10 + 2 tokens, and 3 for thinking."""
    calls = [types.Part(function_call=types.FunctionCall(name=tool, args={"q": carrying})) for tool in tools]
    usage = types.GenerateContentResponseUsageMetadata(
        prompt_token_count=10, candidates_token_count=2, total_token_count=15
    )
    content = types.Content(role="model", parts=[types.Part(text=str(carrying)), *calls])
    fields = {"model_version": model, "usage_metadata": usage, "custom_metadata": {"note": carrying}}
    return Event(author="agent", content=content, timestamp=at, **fields)


def test_every_recipe_is_run_here():
    by_database = [f"{report} on {name}" for name in (*NAMES.values(), "MySQL") for report in ("Tokens", "Tool calls")]
    assert sorted(RECIPES) == sorted(ON_EVERY_DATABASE + by_database)
    blocks = {page.name: page.read_text("utf-8").count("```sql") for page in (ROOT / "docs").glob("*.md")}
    # tests/ways_in/test_additions.py runs the other one.
    assert {name: count for name, count in blocks.items() if count} == {"sql.md": len(RECIPES), "moving-in.md": 1}


@pytest.mark.parametrize("keys", [[], [OLD]], ids=["clear", "encrypted"])
async def test_routes_failures_and_approvals(url, keys):
    async with with_keys(url, *keys) as service:
        await service.create_session(**KEY)
        await run_turn(approval_runner(service), KEY, "1200")
        events = [Event(error_code="Boom", node_path="w@1/pay@1", error_message=text) for text in AWKWARD]
        events += [Event(error_code="a\0\ud800", node_path="n\0\ud800", route="r\0\ud800") for _ in range(2)]
        await service.append_events(await service.get_session(**KEY), [*events, asks("\0\ud800", node_path="q\0")])
    assert [(path, route.strip(), times) for path, route, times in await report(url, "Routes taken")] == [
        ("n\ufffd\ufffd", r'"r\u0000\ud800"', 2),
        ("purchase_approval@1/check_amount@1", '"large"', 1),
    ]
    failing = [("w@1/pay@1", "Boom", len(AWKWARD)), ("n\ufffd\ufffd", "a\ufffd\ufffd", 2)]
    assert await report(url, "Failing nodes") == failing
    waiting = [("purchase_approval@1/ask_manager@1", "input"), ("q\ufffd", "input")]
    assert [row[:2] for row in await report(url, "Oldest open approvals")] == waiting


async def test_tokens_and_tool_calls_are_counted_whatever_the_messages_hold(url):
    lookalike = {"function_call": {"name": "fake"}, "usage_metadata": {"total_token_count": 99}, "n": float("inf")}
    events = [answer("search", "search", "pay", carrying=value) for value in (*AWKWARD, lookalike)]
    events += [answer("search", "Search", at=MIDNIGHT - 0.25), answer(model=None), said("\0", timestamp=MIDNIGHT)]
    events += [answer("old", at=MIDNIGHT - 40 * 86400), answer("never", at=1e300), Event(timestamp=MIDNIGHT)]
    events += [said("no usage", custom_metadata=lookalike, timestamp=MIDNIGHT - 86400 * 3)]
    events[0].content.parts.append(types.Part.from_bytes(data=a_file(200), mime_type="image/png"))
    async with ColumnSessionService(url, min_attachment_bytes=100) as service:
        await service.append_events(await service.create_session(**KEY), events)
        await service.append_event(await service.create_session(**KEY | {"app_name": "other"}), answer("pay"))
    settings = {
        "sqlite": [],
        "postgresql": ["SET timezone = 'Asia/Tokyo'"],
        "mysql": ["SET time_zone = '+09:00'", "SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI_QUOTES,ONLY_FULL_GROUP_BY'"],
    }
    for before in ([], settings[kind_of(url)]):
        assert set(await report(url, "Tokens", *before)) == {
            (DAY_BEFORE, "shop", "flash", 10, 2, 15, 0),
            (DAY, "other", "flash", 10, 2, 15, 0),
            (DAY, "shop", "flash", 100, 20, 150, 0),
            (DAY, "shop", None, 10, 2, 15, 0),
        }
        assert set(await report(url, "Tool calls", *before)) == {
            (DAY_BEFORE, "shop", "Search", 1, 0),
            (DAY_BEFORE, "shop", "search", 1, 0),
            (DAY, "other", "pay", 1, 0),
            (DAY, "shop", "pay", 10, 0),
            (DAY, "shop", "search", 20, 0),
        }


async def test_awkward_names_and_deep_nesting_spoil_no_other_row(url, service, session):
    deep = []
    for _ in range(150):
        deep = [deep]
    events = [answer("pay"), answer("t\0\ud800", model="m\0\ud800"), answer("nest", model="pro", carrying=deep)]
    await service.append_events(session, events)
    replaced = r"\u0000\ud800" if kind_of(url) == "sqlite" else "\ufffd\ufffd"
    too_deep = kind_of(url) == "mysql"
    tokens = {"flash": (15, 0), f"m{replaced}": (15, 0)} | ({"(too deep)": (None, 1)} if too_deep else {"pro": (15, 0)})
    assert {row[2]: row[-2:] for row in await report(url, "Tokens")} == tokens
    calls = {"pay": (1, 0), f"t{replaced}": (1, 0)} | ({"(too deep)": (0, 1)} if too_deep else {"nest": (1, 0)})
    assert {row[2]: row[-2:] for row in await report(url, "Tool calls")} == calls


async def test_wide_and_long_events_are_counted(url, service, session):
    wide, long = [{"a": ["[{\\", '"']} for _ in range(300)], "word " * 400_000
    await service.append_events(session, [answer("pay", carrying=wide), answer("pay", carrying=long)])
    assert await report(url, "Tokens") == [(DAY, "shop", "flash", 20, 4, 30, 0)]
    assert await report(url, "Tool calls") == [(DAY, "shop", "pay", 2, 0)]


async def test_nulls_and_floats_that_a_copied_row_may_hold(url, service, session):
    await service.append_events(session, [answer(), answer()])
    content = '{"parts":[{"text":"x","function_call":null},{"function_call":{"name":"pay"}}]}'
    usage = '{"usage_metadata":{"prompt_token_count":null,"total_token_count":3.0}}'
    for seq, overflow in enumerate([usage, '{"model_version":"none","usage_metadata":null}'], 1):
        await sql(url, f"UPDATE store_events SET content = :c, overflow = :o WHERE seq = {seq}", c=content, o=overflow)
    assert await report(url, "Tokens") == [(DAY, "shop", None, None, None, 3, 0)]
    assert await report(url, "Tool calls") == [(DAY, "shop", "pay", 2, 0)]


async def test_a_report_shows_the_encrypted_events_that_it_could_not_count(url, service, session):
    await service.append_event(session, answer("clear"))
    async with with_keys(url, OLD) as encrypting:
        events = [answer("hidden"), answer(), Event(timestamp=MIDNIGHT)]
        await encrypting.append_events(await encrypting.get_session(**KEY), events)
    tokens = {(DAY, "shop", "flash", 10, 2, 15, 0), (DAY, "shop", "(encrypted)", None, None, None, 2)}
    assert set(await report(url, "Tokens")) == tokens
    assert set(await report(url, "Tool calls")) == {(DAY, "shop", "clear", 1, 0), (DAY, "shop", "(encrypted)", 0, 2)}


async def test_postgresql_needs_the_replacement(postgresql_url):
    async with ColumnSessionService(postgresql_url) as service:
        await service.append_event(await service.create_session(**KEY), answer("pay", carrying="\0"))
    with pytest.raises(sa.exc.DBAPIError, match="unsupported Unicode escape"):
        await sql(postgresql_url, "SELECT content -> 'role' FROM store_events")
