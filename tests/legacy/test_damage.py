"""Rows that cannot be read, and rows that must not be trusted."""

import collections
import dataclasses
import datetime
import decimal
import enum
import os
import pathlib
import pickle
import sys
import uuid
import zoneinfo

import pydantic
import pytest
from google.adk.events import EventActions
from hypothesis import given, settings
from hypothesis import strategies as st

from session_store import ColumnSessionService, legacy
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables.pickles import read_actions
from tests.legacy.support import assert_holds, key_of, kind_of, old_append, old_rows, pickled, restore
from tests.servers import sql
from tests.support import cli, cli_json, texts


class Command:
    def __init__(self, line):
        self.line = line

    def __reduce__(self):
        return os.system, (self.line,)


async def test_a_pickle_that_names_os_system_runs_nothing(url, truth, tmp_path):
    session, command = truth["sessions"][0], Command(f"touch {tmp_path}/ran")
    await old_append(url, session, actions=pickled(state_delta={"k": command}))
    whole = await old_append(url, session, actions=pickle.dumps(command))
    report = await legacy.upgrade(url, set_aside=True)
    assert [(row.key[-1], "system" in row.reason) for row in report.set_aside.rows] == [(whole, True)]
    async with ColumnSessionService(url) as service:
        assert (await service.get_session(**key_of(session))).events[-1].actions.state_delta == {"k": command.line}
    assert not (tmp_path / "ran").exists()


def test_a_pickle_imports_nothing():
    data = pickled(state_delta={"k": Command}).replace(b"tests.legacy.test_damage", b"this".ljust(24, b"_"))
    before = set(sys.modules)
    assert read_actions(data) == {"state_delta": {"k": "this" + "_" * 20 + ".Command"}}
    assert set(sys.modules) == before


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(slots=True)
class Line:
    sku: str


class Order(pydantic.BaseModel):
    discount: int | None = 10
    link: pydantic.HttpUrl
    due: datetime.datetime


Point = collections.namedtuple("Point", "x y")
NOON = datetime.datetime(2025, 3, 4, 12)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (
            Order(discount=None, link="https://example.com/a", due="2025-03-04T12:00+02:00"),
            {"discount": None, "link": "https://example.com/a", "due": "2025-03-04T12:00:00+02:00"},
        ),
        (Line("tea"), {"sku": "tea"}),
        ({Colour.RED: Colour.RED}, {"red": "red"}),
        (Point(1, 2), [1, 2]),
        (NOON.replace(tzinfo=zoneinfo.ZoneInfo("Asia/Jakarta")), "2025-03-04T12:00:00+07:00"),
        (
            [NOON, NOON.date(), NOON.time(), datetime.timedelta(days=1)],
            ["2025-03-04T12:00:00", "2025-03-04", "12:00:00", "P1D"],
        ),
        (decimal.Decimal("1.10"), "1.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (pathlib.PurePosixPath("/a/b"), "/a/b"),
        (
            [
                collections.OrderedDict(b=1),
                collections.defaultdict(list, a=[1]),
                collections.deque([1]),
                collections.Counter("aa"),
            ],
            [{"b": 1}, {"a": [1]}, [1], {"a": 2}],
        ),
        ([b"\xfb\xff", bytearray(b"a"), frozenset({2, 1})], ["-_8=", "YQ==", [1, 2]]),
    ],
)
def test_an_applications_values_become_plain_data(value, plain):
    assert read_actions(pickled(state_delta={"k": value})) == {"state_delta": {"k": plain}}


def test_a_pickle_that_would_exhaust_memory_is_refused():
    doubling = [0]
    for _ in range(60):
        doubling = [doubling, doubling]
    cycle = []
    cycle.append(cycle)
    for data in (
        pickled(agent_state={"k": doubling}),
        pickled(agent_state={"k": cycle}),
        b"\x80\x04]r\xff\xff\xff\x7f.",
    ):
        with pytest.raises(ValueError, match=r"larger than|contains itself|memo index"):
            read_actions(data)


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_pickle_gives_data_or_a_reason(data):
    whole = bytearray(pickled(state_delta={"a": NOON.replace(tzinfo=datetime.UTC), "b": Line("x"), "c": {1, 2}}))
    whole[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(read_actions(bytes(whole)), dict)
    except ValueError as reason:
        assert str(reason)


async def test_a_truncated_pickle_blocks_until_it_is_repaired_and_keeps_its_place(url, truth):
    session = truth["sessions"][0]
    damaged = await old_append(url, session, "first", actions=pickled()[:-20])
    await old_append(url, session, "second", when="2027-01-02 00:00:00")
    for command, status in (("status", 0), ("upgrade", 1)):
        [row] = (await cli_json(command, url, status=status))["unreadable"]["rows"]
        assert (row["key"], "damaged" in row["reason"]) == ([*key_of(session).values(), damaged], True)
    async with ColumnSessionService(url) as service:
        with pytest.raises(UpgradeError, match="not finished"):
            await service.get_session(**key_of(session))
        await sql(url, "UPDATE events SET actions = :whole WHERE id = :id", whole=pickled(), id=damaged)
        assert (await legacy.upgrade(url)).ok
        loaded = await service.get_session(**key_of(session))
    assert [event.content.parts[0].text for event in loaded.events[-2:]] == ["first", "second"]


async def test_invalid_json_is_named_and_set_aside_on_request(sqlite_url):
    truth = await restore("1.28.0-sqlite", sqlite_url)
    session = truth["sessions"][0]
    ids = [event["id"] for event in session["events"][:4]]
    for id, data in zip(ids, ('{"author": ', "[]", None, '{"content": {"parts": 7}}'), strict=True):
        await sql(sqlite_url, "UPDATE events SET event_data = :data WHERE id = :id", data=data, id=id)
    await sql(
        sqlite_url,
        "UPDATE sessions SET state = X'ff' WHERE user_id = 'bob'",
        "UPDATE user_states SET state = '{' WHERE user_id = 'bob'",
        f"INSERT INTO sessions VALUES ('shop', 'alice', '{'x' * 600}', '{{}}', '2026-01-01', '2026-01-01')",
    )
    before = await old_rows(sqlite_url)
    assert (await cli_json("status", sqlite_url))["unreadable"]["count"] == 7
    assert (await cli_json("upgrade", sqlite_url, status=1))["unreadable"]["count"] == 7
    report = await cli_json("upgrade", "--set-aside", sqlite_url)
    assert (report["phase"], report["set_aside"]["count"]) == ("finished", 7)
    assert "Rows set aside" in (await cli("verify", sqlite_url)).stdout
    assert await old_rows(sqlite_url) == before
    del session["events"][:4]
    odd = next(each for each in truth["sessions"] if each["user_id"] == "bob")
    odd["state"] = {key: value for key, value in odd["state"].items() if key.startswith("app:")}
    await assert_holds(sqlite_url, truth)


async def test_orphans_are_counted_and_stay_deleted(sqlite_url):
    truth = await restore("1.0.0-sqlite", sqlite_url)
    deleted = truth["sessions"].pop(1)
    await sql(sqlite_url, "DELETE FROM sessions WHERE id = :id", id=deleted["id"])
    assert (await legacy.upgrade(sqlite_url)).counts["orphan_events"] == len(deleted["events"])
    await assert_holds(sqlite_url, truth)
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(**key_of(deleted))
        await legacy.rollback(sqlite_url)
        assert (await legacy.upgrade(sqlite_url)).counts["orphan_events"] == 0
        assert texts(await service.get_session(**key_of(deleted))) == []


async def test_text_that_is_not_utf8_is_one_unreadable_row(sqlite_url):
    await restore("1.14.0-sqlite", sqlite_url)
    await sql(sqlite_url, "UPDATE events SET error_message = CAST(x'41e2' AS TEXT) WHERE rowid = 1")
    report = await legacy.upgrade(sqlite_url, set_aside=True)
    assert (report.phase, ["utf-8" in row.reason for row in report.set_aside.rows]) == ("finished", [True])


async def test_an_unreadable_state_is_saved_before_a_mirror_replaces_it(sqlite_url):
    truth = await restore("1.28.0-sqlite", sqlite_url)
    await sql(sqlite_url, "UPDATE app_states SET state = :cut WHERE app_name = 'shop'", cut='{"precious": 1,')
    await legacy.upgrade(sqlite_url, set_aside=True)
    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(app_name=truth["sessions"][0]["app_name"], user_id="u", state={"app:k": 1})
    await legacy.rollback(sqlite_url)
    assert await sql(sqlite_url, "SELECT replaced_state FROM store_legacy_set_aside") == [('{"precious": 1,',)]


async def test_missing_actions_are_empty_as_adk_reads_them(url, truth):
    session = truth["sessions"][0]
    allowing_null = {
        "sqlite": [
            "CREATE TABLE copy AS SELECT * FROM events",
            "DROP TABLE events",
            "ALTER TABLE copy RENAME TO events",
        ],
        "postgresql": ["ALTER TABLE events ALTER actions DROP NOT NULL"],
        "mysql": ["ALTER TABLE events MODIFY actions BLOB NULL"],
    }
    await sql(url, *allowing_null[kind_of(url)])
    await sql(url, "UPDATE events SET actions = NULL WHERE id = :id", id=await old_append(url, session))
    await old_append(url, session, when="2027-01-02 00:00:00", actions=pickle.dumps(None))
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        added = (await service.get_session(**key_of(session))).events[len(session["events"]) :]
    assert [event.actions for event in added] == [EventActions()] * 2
