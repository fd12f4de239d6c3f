"""`export --service`, and the comparison of a file with the store."""

import io
import json

import pytest
from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService, InMemorySessionService, Session

from session_store import ColumnSessionService
from session_store.errors import InvalidInputError, StoreError
from session_store.operations import compare_sessions, export_service, export_sessions, import_sessions
from tests.legacy.support import table_names
from tests.support import KEY, asks, cli, cli_json, said

BOB = KEY | {"user_id": "bob"}


class Unlisting(InMemorySessionService):
    """As ADK 1.x first defined it: a listing needs a user."""

    async def list_sessions(self, *, app_name, user_id):
        if user_id is None:
            raise ValueError("a user is needed by db://admin:hunter2@host")
        return await super().list_sessions(app_name=app_name, user_id=user_id)


class Forgetful(InMemorySessionService):
    """It stores neither an event's id nor its time."""

    async def get_session(self, **key):
        session = await super().get_session(**key)
        session.events = [
            Event(author=event.author, content=event.content, actions=event.actions) for event in session.events
        ]
        return session


SERVICES = {}


def open_service(url):
    print("connecting")
    return SERVICES[url]


async def filled(service):
    session = await service.create_session(**KEY, state={"own": 1, "user:plan": "free", "app:limit": 5})
    for event in said("hi", state={"user:name": "Al"}, output=0, node_path="w@1"), asks("q"):
        await service.append_event(session, event)
    await service.create_session(**BOB, state={"user:plan": "gold"})
    await service.create_session(**KEY | {"app_name": "other"})
    return service


async def exported(service, **options):
    await export_service(service, file := io.BytesIO(), app_name="shop", **options)
    return file.getvalue()


async def differences(store, file):
    found = (await compare_sessions(store, io.BytesIO(file))).differences
    return {(each.user_id, each.session_id): (each.kind, each.detail) for each in found}


async def assert_same(store, old, *keys):
    for key in keys:
        ours, theirs = await store.get_session(**key), await old.get_session(**key)
        assert ours.model_dump(exclude={"last_update_time"}) == theirs.model_dump(exclude={"last_update_time"})


async def test_copy_while_it_runs_then_copy_the_rest(service, tmp_path):
    old = await filled(DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/old.db"))
    await import_sessions(service, io.BytesIO(await exported(old)))
    await old.append_event(await old.get_session(**KEY), said("more", state={"own": 2, "user:plan": "paid"}))
    await old.create_session(**KEY | {"session_id": "s2"}, state={"user:name": "Alice", "app:limit": 6})
    await old.delete_session(**BOB)
    rest = await exported(old)
    assert await differences(service, rest) == {
        ("alice", "s1"): ("differs", "the file has 3 events and the store 2; the state differs in 'own'"),
        ("alice", "s2"): ("only_in_file", ""),
        ("alice", None): ("differs", "the state differs in 'user:name', 'user:plan'"),
        (None, None): ("differs", "the state differs in 'app:limit'"),
        ("bob", "s1"): ("only_in_store", ""),
        ("bob", None): ("only_in_store", ""),
    }
    await import_sessions(service, io.BytesIO(rest))
    await assert_same(service, old, KEY, KEY | {"session_id": "s2"})
    assert (await differences(service, rest)).keys() == {("bob", "s1"), ("bob", None)}
    await old.close()


async def test_an_export_after_the_swap_does_not_undo_newer_state(service):
    old = await filled(InMemorySessionService())
    await import_sessions(service, io.BytesIO(await exported(old)))
    newer = {"user:plan": "cancelled", "user:name": "A."}
    await service.append_event(await service.get_session(**KEY), Event(state=newer))
    await import_sessions(service, io.BytesIO(await exported(old)))
    assert (await service.get_session(**KEY)).state.items() >= newer.items()


async def test_a_service_that_stores_no_ids_or_times_can_be_copied_twice(service):
    old = await filled(Forgetful())
    await import_sessions(service, io.BytesIO(await exported(old)))
    await old.append_event(await old.get_session(**KEY), said("more"))
    assert await import_sessions(service, io.BytesIO(await exported(old))) == {"sessions": 0, "events": 1}
    assert await differences(service, await exported(old)) == {}


async def test_an_event_that_is_stored_twice_is_kept_twice(service):
    old = await filled(InMemorySessionService())
    (events := old.sessions["shop"]["alice"]["s1"].events).append(events[0])
    assert await import_sessions(service, io.BytesIO(await exported(old))) == {"sessions": 2, "events": 3}


async def test_shared_keys_that_a_service_keeps_by_session_get_their_last_value(service, caplog):
    class Tagged(Session):
        tenant: str = "t"

    old = InMemorySessionService()
    for id, moment in ("a", 1e9), ("b", 3e9), ("c", 2e9):
        event = Event(state={"user:plan": id}, timestamp=moment)
        stored = Tagged(app_name="shop", user_id="alice", id=id, state={"user:plan": id}, events=[event])
        old.sessions.setdefault("shop", {}).setdefault("alice", {})[id] = stored
    await import_sessions(service, io.BytesIO(await exported(old)))
    assert (await service.get_session(**KEY | {"session_id": "a"})).state == {"user:plan": "b"}
    assert ("disagree on 'user:plan'" in caplog.text, "left out: 'tenant'" in caplog.text) == (True, True)


@pytest.mark.skipif(not hasattr(InMemorySessionService, "get_user_state"), reason="this ADK cannot read it")
async def test_a_named_user_without_a_session_keeps_their_state(service):
    old = await filled(InMemorySessionService())
    await old.delete_session(**BOB)
    await import_sessions(service, io.BytesIO(await exported(old, user_ids=["alice", "bob"])))
    assert (await service.create_session(**BOB)).state == {"app:limit": 5, "user:plan": "gold"}


async def test_a_failing_service_leaves_the_earlier_export(tmp_path, monkeypatch):
    old, file = await filled(InMemorySessionService()), tmp_path / "all.jsonl"
    await export_service(old, file, app_name="shop")
    before = file.read_bytes()
    with pytest.raises(InvalidInputError, match="user 'bob'"):
        await export_service(old, file, app_name="shop", user_ids=["alice"])

    async def finds_nothing(**key):
        return None

    monkeypatch.setattr(old, "get_session", finds_nothing)
    with pytest.raises(StoreError, match="but does not load it"):
        await export_service(old, file, app_name="shop")
    assert file.read_bytes() == before


async def test_the_commands(sqlite_url, tmp_path):
    old = SERVICES[url := "db://admin:hunter2@host"] = await filled(Unlisting())
    export = "export", "--service", f"{__name__}:open_service", url, (file := tmp_path / "shop.jsonl")
    (users := tmp_path / "users.txt").write_bytes(b"\xef\xbb\xbfalice\r\n\r\nbob \r\n")
    for options, cause in (
        ([], "needs --app"),
        (["--app", "shop"], "--users-from"),
        (["--app", "shpo", "--user", "alice"], "nothing to export"),
        (["--app", "shop", "--set-aside"], "does not apply"),
    ):
        result = await cli(*export, *options)
        assert (result.exit_code > 0, cause in result.output, "hunter2" in result.output) == (True, True, False)
    assert await cli_json(*export, "--app", "shop", "--users-from", users) == {"sessions": 2, "events": 2}
    assert (await cli_json("validate", file))["findings"] == []

    async with ColumnSessionService(sqlite_url) as store:
        await store.create_session(**KEY | {"app_name": "helpdesk"})
        before = await cli("import", "--compare", sqlite_url, file)
        assert (before.exit_code, await store.get_session(**KEY)) == (1, None)
        assert "only in the file: session 's1', user 'bob', app 'shop'" in before.output.splitlines()
        await cli_json("import", sqlite_url, file)
        await assert_same(store, old, KEY, BOB)
    after = await cli_json("import", "--compare", sqlite_url, file)
    assert after == {"ok": True, "same_sessions": 2, "differences": [], "other_apps": ["helpdesk"]}


async def test_a_comparison_creates_no_tables(postgresql_url):
    result = await cli("import", "--compare", postgresql_url, "-", input=await exported(await filled(Forgetful())))
    assert (result.exit_code, await table_names(postgresql_url)) == (1, set())


async def test_every_field_of_an_event_is_compared(service):
    await filled(service)
    await export_sessions(service, file := io.BytesIO())
    assert await differences(service, file.getvalue()) == {}
    lines = list(map(json.loads, file.getvalue().splitlines()))
    [event] = [line for line in lines if line.get("output") == 0]
    for name, value in {"output": False, "id": "x", "timestamp": 5, "model_version": "m", "actions": {}}.items():
        changed = "\n".join(json.dumps(line | {name: value} if line is event else line) for line in lines)
        assert await differences(service, changed.encode()) == {
            ("alice", "s1"): ("differs", f"event 1 differs in {name}")
        }
