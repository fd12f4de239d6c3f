import logging
import sys
import traceback

import pytest
from google.adk.events import Event
from google.genai import types

from session_store import ColumnSessionService
from session_store.errors import DatabaseError, InvalidInputError
from tests.servers import free_port
from tests.support import KEY, said


def nested(levels):
    value = "core"
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize("field", KEY)
async def test_an_id_past_the_limit_is_refused_by_name(service, field):
    for bad in ("x" * 513, "📦" * 129, "a\0b", "\ud800", 7):
        with pytest.raises(InvalidInputError, match=f"{field} must be text of at most 512 bytes"):
            await service.create_session(**KEY | {field: bad})
        assert await service.get_session(**KEY | {field: bad}) is None


async def test_the_longest_ids_fit_together(service):
    def longest(start):
        return "".join(chr(start + 997 * place) for place in range(128))

    key = {field: longest(0x10000 + place) for place, field in enumerate(KEY)}
    session = await service.create_session(**key)
    await service.append_event(session, Event(id=longest(0x10005), state={"k" * 100_000: 1}))
    loaded = await service.get_session(**key)
    assert (loaded.events, loaded.state) == (session.events, session.state)


async def test_an_event_of_64_megabytes_is_kept(service, session):
    data = bytes(range(256)) * 2**18
    await service.append_event(session, Event(message=types.Part.from_bytes(data=data, mime_type="video/mp4")))
    assert (await service.get_session(**KEY)).events[0].content.parts[0].inline_data.data == data


@pytest.mark.parametrize(("options", "levels"), [({}, 197), ({"max_depth": 400}, 397)])
async def test_nesting_up_to_the_limit_is_kept(url, options, levels):
    async with ColumnSessionService(url, **options) as service:
        session = await service.create_session(**KEY)
        await service.append_event(session, Event(output=nested(levels), state={"k": nested(levels)}))
        loaded = await service.get_session(**KEY)
        assert loaded.events[0].output == loaded.state["k"] == nested(levels)
        with pytest.raises(InvalidInputError, match="max_depth"):
            await service.append_event(session, Event(state={"k": nested(levels + 1)}))


def unstorable_events():
    cycle = []
    cycle.append(cycle)
    doubling = [0]
    for _ in range(60):
        doubling = [doubling, doubling]
    assigned = said("hi")
    assigned.actions.route = {"not": "a route"}
    return [
        (said("é" * 3000), "max_event_bytes"),
        (Event(output=doubling), "max_event_bytes"),
        (Event(output=nested(100_000)), "max_depth"),
        (Event(output=cycle), "contains itself"),
        (Event(output=object()), "type object has no JSON form"),
        (Event(output={1: "a", "1": "b"}), "the same in JSON"),
        (Event(output=10**5000), "digits"),
        (Event(id="x" * 513), "event's id"),
        (Event(timestamp=float("nan")), "timestamp"),
        (assigned, "actions.route"),
    ]


async def test_an_unstorable_event_stops_its_whole_batch(url):
    async with ColumnSessionService(url, max_event_bytes=5000) as service:
        session = await service.create_session(**KEY)
        for event, cause in unstorable_events():
            with pytest.raises(InvalidInputError, match=cause):
                await service.append_events(session, [Event(state={"user:k": 1, "temp:k": 1}), event])
        with pytest.raises(InvalidInputError, match="max_event_bytes"):
            await service.create_session(**KEY | {"session_id": "s2"}, state={"user:k": "x" * 5001})
        loaded = await service.get_session(**KEY)
        assert (loaded.events, loaded.state) == (session.events, session.state) == ([], {})


async def test_temp_values_need_no_json_form(service, session):
    cycle = []
    cycle.append(cycle)
    await service.append_event(session, Event(state={"temp:cycle": cycle, "kept": 1}))
    assert session.state["temp:cycle"] is cycle
    assert (await service.get_session(**KEY)).state == {"kept": 1}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2", "malformed"),
        ("postgresql//u:hunter2@127.0.0.1/db", "malformed"),
        ("postgresql://u:hunter2/db", "malformed"),
        ("postgresql://u:p@hunter2@127.0.0.1/db", "%40"),
        ("postgresql://u:p@hunter2?x@127.0.0.1/db", "%40"),
        ("oracle://u:hunter2@127.0.0.1/db", "names 'oracle'"),
        ("postgresql+fast://u:hunter2@127.0.0.1/db", "driver 'fast'"),
        ("sqlite://sessions.db", "has no host"),
        ("sqlite:///x.db?schema=a", "is for PostgreSQL"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(InvalidInputError, match=cause) as raised:
        ColumnSessionService(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InvalidInputError, match=r"psycopg .* is not installed"):
        ColumnSessionService("postgresql+psycopg://127.0.0.1/db")


@pytest.mark.parametrize("form", ["postgres://u:{}@127.0.0.1:{}/db", "postgresql://u@127.0.0.1:{1}/db?password={0}"])
async def test_a_server_that_is_down_is_named_without_the_password(form, caplog):
    caplog.set_level(logging.DEBUG)
    secret, port = "hunter" + "2", free_port()
    with pytest.raises(DatabaseError, match=f"Cannot connect to .*127.0.0.1:{port}") as raised:
        await ColumnSessionService(form.format(secret, port)).create_session(**KEY)
    assert secret not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_a_file_that_is_no_database_is_left_as_it_was(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes " * 100)
    with pytest.raises(DatabaseError, match="not a database"):
        await ColumnSessionService(f"sqlite:///{path}").create_session(**KEY)
    assert path.read_text() == "my notes " * 100
