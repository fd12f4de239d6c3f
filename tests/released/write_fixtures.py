"""Writes `fixtures/` and `surface.txt` with the code of the release: `python -m tests.released.write_fixtures`.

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
from session_store import ColumnSessionService, legacy, operations
from tests import releases, servers
from tests.legacy.processes import Process
from tests.legacy.support import kind_of
from tests.released import source
from tests.released.content import EXPORT, FIXTURES, SERVER_NAMES, described, key
from tests.support import approval_runner, reply_to, run_turn, said

OLD_ADK = "1.16.0"
AWKWARD = {
    "z": "NUL \0, half a pair \ud83d, 銀 🙂, '\"\\ %s :name;\n",
    "a": [2**70, 9007199254740993, 1.0, -0.0, 1e-320, 0.1 + 0.2, float("inf"), True, None, {}, []],
}


class RecordingService(ColumnSessionService):
    """Keeps a copy of each event that it is given."""

    def __init__(self, url):
        super().__init__(url)
        self.given = {}

    async def append_event(self, session, event):
        self.given.setdefault(session.id, []).append(event.model_copy(deep=True))
        return await super().append_event(session, event)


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


async def write_plain(url):
    async with RecordingService(url) as service:
        first = {"changed": 1, "kept": AWKWARD, "user:tier": "none", "app:open": False}
        session = await service.create_session(**key("awkward"), state=first)
        for event in awkward_events():
            await service.append_event(session, event)
        await service.create_session(**key("empty ", "Alice"))
        await service.create_session(**key("elsewhere", "ユーザー", "travel"), state={"app:open": 0, "user:tier": 1})
        await start_purchase(service, "paused")
        question = await start_purchase(service, "answered")
        await run_turn(approval_runner(service), key("answered"), reply_to(question, approved=True))
        if kind_of(url) == "sqlite":
            await operations.export_sessions(service, EXPORT)
    shared = {"user:tier": "銀", "app:open": True}
    states = [
        (key("awkward"), shared | {"changed": 2, "Changed": None, "kept": AWKWARD, "key \0": AWKWARD}),
        (key("empty ", "Alice"), {"app:open": True}),
        (key("elsewhere", "ユーザー", "travel"), {"app:open": 0, "user:tier": 1}),
        (key("paused"), shared | {"amount": 1200.0}),
        (key("answered"), shared | {"amount": 1200.0}),
    ]
    return [described(where, state, service.given.get(where["session_id"], [])) for where, state in states]


async def write_live(url, old_python):
    with Process(old_python, url) as old:
        for session_id in ("shared", "untouched", "deleted by 1.x"):
            old("create", key(session_id), state={"by": "old", "user:by": "old"})
            old("append", key(session_id), text="before the upgrade")
        assert (await legacy.upgrade(url, live=True, adk_version=OLD_ADK)).ok
        async with RecordingService(url) as service:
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
    folder = FIXTURES / f"{name}-{SERVER_NAMES[kind_of(url)]}"
    folder.mkdir(parents=True, exist_ok=True)
    sessions = asyncio.run(write(url, *arguments))
    (folder / "expected.json").write_text(json.dumps(sessions, indent=1) + "\n")
    (folder / "dump.sql").write_bytes(dump(url))


def write_databases(folder):
    assert Path(session_store.__file__).is_relative_to(folder)
    old_python = releases.install(OLD_ADK, folder)
    save("plain", f"sqlite:///{folder}/plain.db", write_plain)
    save("live", f"sqlite:///{folder}/live.db", write_live, old_python)
    for kind in ("postgresql", "mysql"):
        with servers.local_server(kind) as server:
            with servers.new_database(server.url) as url:
                save("plain", url, write_plain)
            with servers.new_database(server.url) as url:
                save("live", url, write_live, old_python)


def start_on_the_release():
    with tempfile.TemporaryDirectory() as folder:
        source.extract(folder)
        FIXTURES.with_name("surface.txt").write_text(source.run(folder, "-m", "tests.released.surface"))
        source.run(folder, "-m", "tests.released.write_fixtures", folder)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_databases(Path(sys.argv[1]))
    else:
        start_on_the_release()
