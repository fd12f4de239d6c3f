"""Writes the last release's folder in `fixtures/` with that release's code: `python -m tests.released.write_fixtures`.

It needs pg_dump and mariadb-dump, and installs ADK 1.16. The expected content is what the writers handed to the
store, never what the store gave back.
"""

import asyncio
import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from google.adk.events import Event, EventActions
from google.genai import types

import session_store
from session_store import legacy, operations
from tests import releases, servers
from tests.legacy.processes import Process
from tests.legacy.support import kind_of
from tests.released import source, write_runs
from tests.released.content import ENCRYPTION_KEYS, FIXTURES, described, export_of, fixture, key
from tests.released.write_runs import RecordingService
from tests.servers import sql
from tests.support import approval_runner, reply_to, run_turn, said

OLD_ADK = "1.16.0"
AWKWARD = {
    "z": "NUL \0, half a pair \ud83d, 銀 🙂, '\"\\ %s :name;\n",
    "a": [2**70, 9007199254740993, 1.0, -0.0, 1e-320, 0.1 + 0.2, float("inf"), True, None, {}, []],
}


def awkward_events():
    binary = types.Part(inline_data={"data": b"\0\xfb\xff", "mime_type": "a/b"}, thought_signature=b"\xfe")
    return [
        said(AWKWARD["z"], id="ID 銀 ", branch="b" * 300, timestamp=1_800_000_000.1234567),
        Event(output=AWKWARD, route=["a", 1], node_path="w@1/n@1", isolation_scope="scope\0", timestamp=1.5),
        Event(output=False, route=0, error_code="Boom", error_message="half \udc00", custom_metadata=AWKWARD),
        Event(content=types.Content(role="model", parts=[binary]), usage_metadata={"total_token_count": 7}),
        Event(actions=EventActions(artifact_delta={"a.txt": 2}, transfer_to_agent="other", agent_state={"step": 1})),
        Event(state={"changed": 2, "key \0": AWKWARD, "Changed": None, "user:tier": "銀", "app:open": True}),
    ]


async def start_purchase(service, session_id):
    """Returns the event that asks the manager."""
    await service.create_session(**key(session_id))
    return (await run_turn(approval_runner(service), key(session_id), "1200"))[-1]


def events_with_files():
    """One file twice, one in a tool's result, and one that is too small to be an attachment."""
    scan, chart = ({"data": data, "mime_type": "image/png"} for data in (bytes(range(256)), b"chart \0\xff" * 10))
    result = types.FunctionResponse(id="c", name="draw", response={}, parts=[{"inline_data": chart}])
    messages = [
        [types.Part(inline_data=scan), types.Part(inline_data={"data": b"small", "mime_type": "a/b"})],
        [types.Part(function_response=result), types.Part(inline_data=scan)],
    ]
    return [Event(author="agent", content=types.Content(role="user", parts=parts)) for parts in messages]


async def write_store(url, keys):
    """With two keys, the older one writes first and the newer one takes over, as in a change of key."""
    given = {}
    async with RecordingService(url, given, encryption_keys=keys[::-1], min_attachment_bytes=64) as service:
        first = {"changed": 1, "kept": AWKWARD, "user:tier": "none", "app:open": False}
        session = await service.create_session(**key("awkward"), state=first)
        for event in awkward_events():
            await service.append_event(session, event)
        await service.create_session(**key("empty ", "Alice"))
        await service.create_session(**key("elsewhere", "ユーザー", "travel"), state={"app:open": 0, "user:tier": 1})
        session = await service.create_session(**key("files"))
        for event in events_with_files():
            await service.append_event(session, event)
        question = await start_purchase(service, "answered")
    async with RecordingService(url, given, encryption_keys=keys) as service:
        await start_purchase(service, "paused")
        await run_turn(approval_runner(service), key("answered"), reply_to(question, approved=True))
        assert await sql(url, "SELECT count(*) FROM store_attachments") == [(2,)]
        assert len((await operations.rekey(service, dry_run=True))["rows"]) == (len(keys) or 1)
        if kind_of(url) == "sqlite" and not keys:
            await operations.export_sessions(service, export_of(source.LAST_RELEASE))
    shared = {"user:tier": "銀", "app:open": True}
    states = [
        (key("awkward"), shared | {"changed": 2, "Changed": None, "kept": AWKWARD, "key \0": AWKWARD}),
        (key("empty ", "Alice"), {"app:open": True}),
        (key("elsewhere", "ユーザー", "travel"), {"app:open": 0, "user:tier": 1}),
        (key("files"), shared),
        (key("paused"), shared | {"amount": 1200.0}),
        (key("answered"), shared | {"amount": 1200.0}),
    ]
    return [described(where, state, given.get(where["session_id"], [])) for where, state in states]


async def write_live(url, old_python):
    with Process(old_python, url) as old:
        for session_id in ("shared", "untouched", "deleted by 1.x"):
            old("create", key(session_id), state={"by": "old", "user:by": "old"})
            old("append", key(session_id), text="before the upgrade")
        assert (await legacy.upgrade(url, live=True, adk_version=OLD_ADK)).ok
        async with RecordingService(url, {}) as service:
            session = await service.get_session(**key("shared"))
            event = said("mirrored", route="a", output={"n": 1}, state={"by": "new", "user:by": "new", "app:n": 1})
            await service.append_event(session, event)
            await start_purchase(service, "paused")
        # The store sees none of what follows before the dump.
        old("append", key("shared"), text="not pulled yet", delta={"late": True, "app:n": 2})
        old("create", key("created by 1.x", "bob"), state={"user:by": "bob"})
        old("append", key("created by 1.x", "bob"), text="not copied yet")
        old("delete", key("deleted by 1.x"))

        full = {event.id: event for events in service.given.values() for event in events}
        sessions = []
        for where in (key("shared"), key("untouched"), key("paused"), key("created by 1.x", "bob")):
            seen = old("read", where)
            events = [full.get(event["id"]) or Event.model_validate(event) for event in seen["events"]]
            sessions.append(described(where, seen["state"], events))
        return sessions


def dump(url):
    parts = sa.make_url(url)
    if kind_of(url) == "sqlite":
        with closing(sqlite3.connect(parts.database)) as connection:
            return "\n".join([*connection.iterdump(), ""]).encode()
    if kind_of(url) == "postgresql":
        dumped = subprocess.check_output([servers.find_binary("pg_dump"), "--inserts", "--no-owner", url])
        return re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dumped)  # Only psql knows these lines.
    server = [f"--host={parts.host}", f"--port={parts.port}", f"--user={parts.username}"]
    options = ["--hex-blob", "--skip-comments", "--default-character-set=utf8mb4"]
    return subprocess.check_output(["mariadb-dump", "--no-defaults", *server, *options, parts.database])


def save(name, url, write, *arguments):
    folder = fixture(source.LAST_RELEASE, name, url)
    folder.mkdir(parents=True)
    expected = asyncio.run(write(url, *arguments))
    (folder / "dump.sql").write_bytes(dump(url))
    if name == "runs":
        asyncio.run(write_runs.add_later_keys(url, expected))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_databases(folder):
    assert Path(session_store.__file__).is_relative_to(folder)
    (folder / "0.1.0").mkdir()
    writers = {
        "plain": (write_store, []),
        "encrypted": (write_store, ENCRYPTION_KEYS),
        "live": (write_live, releases.install(OLD_ADK, folder)),
        "runs": (write_runs.write_runs, folder),
        "orphans": (write_runs.write_orphans, folder, source.extract(folder / "0.1.0", "0.1.0")),
    }
    for name, writer in writers.items():
        save(name, f"sqlite:///{folder}/{name}.db", *writer)
    for kind in ("postgresql", "mysql"):
        with servers.local_server(kind) as server:
            for name, writer in writers.items():
                with servers.new_database(server.url) as url:
                    save(name, url, *writer)


def start_on_the_release():
    if (FIXTURES / source.LAST_RELEASE).exists():
        sys.exit(f"The fixtures of {source.LAST_RELEASE} exist. Users have such databases, so they are not rewritten.")
    with tempfile.TemporaryDirectory() as folder:
        source.run(source.extract(folder), "-m", "tests.released.write_fixtures", folder)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_databases(Path(sys.argv[1]))
    else:
        start_on_the_release()
