import logging

import pytest
from google.adk.events import Event

from session_store import ColumnSessionService, operations
from session_store.errors import EncryptionError, InvalidInputError
from session_store.serving.registration import service_from_uri
from session_store.testing.checks.fields import VARIANTS, EventSampler
from tests.citus.clusters import SHARDED_STORES
from tests.protection.support import NEW, OLD, OTHER, SECRET, a_file, dump, id_of, in_env, sends, shows, with_keys
from tests.servers import sql
from tests.support import KEY, alembic, asks, cli, cli_json, said, texts

BOB = KEY | {"user_id": "bob"}
# As docs/encryption.md lists them.
READABLE = {"id", "invocation_id", "author", "branch", "isolation_scope", "long_running_tool_ids", "error_code"}
READABLE |= {"path", "output_for", "route"}


class Marked(EventSampler):
    """Puts a marker of its own in every text and every run of bytes."""

    def __init__(self, variant):
        super().__init__(variant)
        self.markers = {}

    def _value(self, annotation, name, parents):
        value = super()._value(annotation, name, parents)
        marker = f"marker-{self.variant}-{next(self.numbers):06}-end"
        if annotation in (str, bytes) or (isinstance(value, dict) and "camelKey" in value):
            self.markers[marker] = name if len(parents) == 1 or parents[1].__name__ != "Content" else "content"
            if parents[-1].__name__ not in ("Event", "NodeInfo", "EventActions"):
                self.markers[marker] = f"{parents[-1].__name__}.{name}"
            return marker if annotation is str else marker.encode() if annotation is bytes else {"value": marker}
        return value


async def store_marked_events(service):
    """Returns the field of each marker."""
    markers = {f"marker-of-{scope}state": "state" for scope in ("", "user:", "app:")}
    session = await service.create_session(**KEY, state={m[10:]: m for m in markers})
    for variant in range(VARIANTS):
        sampler = Marked(variant)
        event = sampler.event()
        await service.append_event(session, event)
        markers |= {m: field for m, field in sampler.markers.items() if shows(repr(event).encode(), m)}
    return markers


@pytest.mark.parametrize("min_attachment_bytes", [None, 1])
async def test_a_dump_shows_only_the_readable_fields(url, min_attachment_bytes):
    async with with_keys(url, NEW, min_attachment_bytes=min_attachment_bytes) as service:
        markers = await store_marked_events(service)
        stored = dump(url)
    assert len(markers) > 300
    assert {field for marker, field in markers.items() if shows(stored, marker)} == READABLE - {"id"}


@pytest.mark.parametrize("min_attachment_bytes", [None, 1])
async def test_without_keys_that_search_finds_every_marker(url, min_attachment_bytes):
    async with ColumnSessionService(url, min_attachment_bytes=min_attachment_bytes) as service:
        markers = await store_marked_events(service)
    stored = dump(url)
    # SQLite cuts a long row into pages, and with it a marker now and then.
    assert sum(not shows(stored, marker) for marker in markers) <= len(markers) // 50


@pytest.fixture
async def filled(url):
    """Alice and Bob have sessions alike in all but their values."""
    async with with_keys(url, OLD, min_attachment_bytes=100) as service:
        for key in (KEY, BOB):
            name = key["user_id"]
            session = await service.create_session(**key, state={"a": name, "b": 2, "user:card": name})
            await service.append_event(session, said(name, id="e1", output=name, error_message=name))
            await service.append_event(session, said(SECRET[::-1], id="e2", output=2, error_message="second"))
            await service.append_event(session, sends(a_file(200), id="e3"))
    return url


def start_at(url, revision):
    if revision != "head" and url in SHARDED_STORES:
        pytest.skip("a sharded store has the newest tables")
    assert alembic(url, "upgrade", revision).returncode == 0


def moved(table, column, source, target):
    value = f"SELECT v FROM (SELECT {column} AS v FROM {table} WHERE {source} LIMIT 1) t"
    return f"UPDATE {table} SET {column} = ({value}) WHERE {target}"


ALICE, OF_BOB = "user_id = 'alice'", "user_id = 'bob'"
FIRST = f"{ALICE} AND seq = 1"
TAMPERING = {
    "to another user": moved("store_events", "content", f"{OF_BOB} AND seq = 1", FIRST),
    "to another event": moved("store_events", "output", f"{ALICE} AND seq = 2", FIRST),
    "an error message": moved("store_events", "error_message", f"{ALICE} AND seq = 2", FIRST),
    "to another column": f"UPDATE store_events SET output = content WHERE {FIRST}",
    "emptied": f"UPDATE store_events SET output = NULL WHERE {FIRST}",
    "content emptied": f"UPDATE store_events SET content = NULL WHERE {FIRST}",
    "all emptied": f"UPDATE store_events SET content = NULL, output = NULL, error_message = NULL WHERE {FIRST}",
    "clear output": f"UPDATE store_events SET output = '1' WHERE {FIRST}",
    "renumbered": f"UPDATE store_events SET seq = 9 WHERE {FIRST}",
    "state of another user": moved("store_user_states", "value", OF_BOB, ALICE),
    "state of another key": moved("store_session_states", "value", f"{ALICE} AND name = 'b'", ALICE),
    "state renamed": f"UPDATE store_session_states SET name = 'c' WHERE {ALICE} AND name = 'b'",
    "clear state": f"UPDATE store_user_states SET value = '\"admin\"' WHERE {ALICE}",
    "attachment of another user": moved("store_attachments", "data", OF_BOB, ALICE),
    "clear attachment": f"UPDATE store_attachments SET key_id = 'clear' WHERE {ALICE}",
}


@pytest.mark.parametrize("change", TAMPERING)
async def test_a_value_is_bound_to_its_place(filled, change):
    await sql(filled, TAMPERING[change])
    async with with_keys(filled, OLD) as service:
        with pytest.raises(EncryptionError, match=r"alice.*(altered|clear text)"):
            await service.get_session(**KEY)
        assert (await service.get_session(**BOB)).state["a"] == "bob"


async def test_any_changed_character_of_a_value_is_noticed(sqlite_url):
    async with with_keys(sqlite_url, OLD) as service:
        # Two digits fill the last group of base64, whose spare bits could otherwise change and mean the same.
        await service.create_session(**KEY, state={"user:pin": 10})
        [(stored,)] = await sql(sqlite_url, "SELECT value FROM store_user_states")
        for place, character in enumerate(stored):
            changed = stored[:place] + ("b" if character == "a" else "a") + stored[place + 1 :]
            await sql(sqlite_url, "UPDATE store_user_states SET value = :value", value=changed)
            with pytest.raises(EncryptionError):
                await service.get_user_state(app_name="shop", user_id="alice")


@pytest.mark.parametrize("keys", [[], [OTHER]], ids=["none", "wrong"])
async def test_a_process_that_lacks_the_key_hears_its_id_and_writes_nothing(filled, keys, caplog):
    caplog.set_level(logging.DEBUG)
    async with with_keys(filled, OLD) as owner, with_keys(filled, *keys) as service:
        handle = await owner.get_session(**KEY)
        calls = [
            service.get_session(**KEY),
            service.list_sessions(app_name="shop"),
            service.get_user_state(app_name="shop", user_id="alice"),
            service.create_session(app_name="shop", user_id="new"),
            service.append_event(handle, said(SECRET)),
            service.append_events(handle, [said(SECRET), asks("q")]),
            operations.page_events(service, **KEY),
        ]
        for call in calls:
            with pytest.raises(EncryptionError, match=id_of(OLD)) as raised:
                await call
            assert not any(key in str(raised.value) + caplog.text for key in (OLD, OTHER))
        assert not shows(dump(filled), SECRET)
        assert await operations.erase_user(service, user_id="alice") == {"sessions": 1, "files": 0}


@pytest.mark.parametrize("revision", ["0002", "head"])
async def test_a_running_process_without_keys_stops_writing_once_another_has_used_one(url, revision):
    start_at(url, revision)
    async with with_keys(url) as clear, with_keys(url, NEW) as keyed:
        session = await clear.create_session(**KEY, state={"user:n": 1})
        await clear.append_event(session, said("before"))
        assert texts(await keyed.get_session(**KEY)) == ["before"]
        await clear.append_event(session, said("a read turns nothing on"))
        await keyed.create_session(**BOB)
        with pytest.raises(EncryptionError, match="no keys"):
            await clear.append_event(session, said(SECRET))
        await keyed.append_event(session, said(SECRET))
    async with with_keys(url, NEW) as later:
        assert texts(await later.get_session(**KEY)) == ["before", "a read turns nothing on", SECRET]
    assert not shows(dump(url), SECRET)


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["clear", "encrypted"])
async def test_a_users_value_that_looks_encrypted_is_only_a_value(url, keys):
    text = f'["encrypted", "{id_of(NEW)}", "AAAA"]'
    array = ["encrypted", id_of(NEW), "AAAA"]
    async with with_keys(url, *keys) as service:
        session = await service.create_session(**KEY, state={"text": text, "array": array})
        await service.append_events(session, [Event(output=array, error_message=text), Event(error_message="")])
        loaded = await service.get_session(**KEY)
    assert (loaded.state, loaded.events) == (session.state, session.events)


async def test_the_checksum_of_a_session_does_not_depend_on_its_secrets(url):
    async with with_keys(url, NEW) as service:
        for key in (KEY, BOB):
            await service.create_session(**key)
        await sql(url, "UPDATE store_sessions SET incarnation = 1")
        for key, pin in ((KEY, 1234), (BOB, 4321)):
            await service.append_event(await service.get_session(**key), Event(id="e", timestamp=1, output=pin))
    assert len(set(await sql(url, "SELECT incarnation FROM store_sessions"))) == 1


@pytest.mark.parametrize("key", ["", "short", NEW[:-2], NEW + "AA", "+" + NEW[1:], 5, None], ids=range(7))
def test_a_malformed_key_is_refused_without_being_quoted(key):
    with pytest.raises(InvalidInputError, match=r"^Key 2 of encryption_keys is not 32 bytes in URL-safe base64\. `"):
        ColumnSessionService("sqlite://", encryption_keys=[OLD, key])


async def test_keys_come_from_the_environment_and_never_from_a_url(sqlite_url, monkeypatch):
    made = await cli("new-key")
    key = made.stdout.strip()
    assert id_of(key) in made.stderr and key != (await cli("new-key")).stdout.strip()
    monkeypatch.setenv("SESSION_STORE_KEYS", f" {key}, {OLD}\r\n")
    async with service_from_uri(f"store+{sqlite_url}?min_attachment_bytes=1") as service:
        await service.append_event(await service.create_session(**KEY), sends(b"file"))
    assert await sql(sqlite_url, "SELECT key_id FROM store_attachments") == [(id_of(key),)]
    for name in ("encryption_keys", "encryption_key", "SESSION_STORE_KEYS"):
        with pytest.raises(InvalidInputError, match=r"^Keys do not belong in a URL, which others may see\. Set \w+\.$"):
            service_from_uri(f"{sqlite_url}?{name}={key}")


async def test_the_commands_read_with_the_keys_and_fail_without(filled, tmp_path):
    session = ["--app", "shop", "--user", "alice", "--session", "s1"]
    assert SECRET[::-1] in (await cli("show", filled, *session, **in_env(OLD))).output
    for command in (["show", filled, *session], ["export", filled, tmp_path / "none.jsonl"]):
        failed = await cli(*command)
        assert failed.exit_code == 1 and id_of(OLD) in failed.output
    assert not (tmp_path / "none.jsonl").exists()

    exported = await cli("export", filled, tmp_path / "all.jsonl", **in_env(OLD))
    assert "clear text" in exported.output
    copy = f"sqlite:///{tmp_path}/copy.db"
    assert await cli_json("import", copy, tmp_path / "all.jsonl", **in_env(NEW)) == {"sessions": 2, "events": 6}
    assert await cli_json("import", filled, tmp_path / "all.jsonl", **in_env(OLD)) == {"sessions": 0, "events": 0}
    assert not shows(dump(copy), SECRET[::-1])
    async with with_keys(filled, OLD) as original, with_keys(copy, NEW) as imported:
        one, other = await original.get_session(**KEY), await imported.get_session(**KEY)
        assert (one.events, one.state) == (other.events, other.state)
        assert [e.seq for e in (await operations.page_events(imported, **KEY, errors_only=True)).items] == [1, 2]


async def test_a_downgrade_that_would_strand_the_values_is_refused(filled):
    refused = alembic(filled, "-x", "force=true", "downgrade", "0002")
    assert refused.returncode and "encrypted or holds attachments" in refused.stdout + refused.stderr
