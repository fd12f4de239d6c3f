"""docs/encryption.md: encrypt a store, change its key, decrypt it, and keep files as attachments."""

import asyncio
import sys

from google.adk.events import Event
from google.genai import types
from sqlalchemy import make_url

from session_store import ColumnSessionService, operations
from session_store.errors import EncryptionError
from tests.released.shell import command, raises, report, sqlite

URL = sys.argv[1]
FILE = make_url(URL).database
KEY = {"app_name": "shop", "user_id": "alice", "session_id": "42"}
SCAN = types.Part.from_bytes(data=bytes(range(256)) * 256, mime_type="image/png")
OLD, NEW = (command("new-key").strip() for _ in range(2))


async def assert_reads(url, **options):
    async with ColumnSessionService(url, **options) as service:
        session = await service.get_session(**KEY)
    assert (session.state, [event.content.parts for event in session.events]) == ({"card": "4242"}, [[SCAN]] * 2)


async def main():
    async with ColumnSessionService(URL, min_attachment_bytes=65536) as service:
        session = await service.create_session(**KEY, state={"card": "4242"})
        for _ in range(2):
            await service.append_event(session, Event(author="user", message=SCAN))
    assert sqlite(FILE, "SELECT count(*) FROM store_attachments") == [(1,)]
    assert all('"attachment"' in content for (content,) in sqlite(FILE, "SELECT content FROM store_events"))
    assert report(f"rekey --dry-run {URL}")["rows"] == {"clear": 4}

    done = report(f"rekey --max-rows-per-second 1000 {URL}", variables={"SESSION_STORE_KEYS": OLD})
    assert (done["rewritten"], done["rows"]) == (4, {done["key"]: 4})
    assert all(content.startswith('["encrypted"') for (content,) in sqlite(FILE, "SELECT content FROM store_events"))
    await assert_reads(URL, encryption_keys=[OLD, NEW])

    async with ColumnSessionService(URL, encryption_keys=[NEW, OLD]) as service:
        assert (await operations.rekey(service, dry_run=True))["rows"] == done["rows"]
        steps = []
        done = await operations.rekey(service, max_rows_per_second=1000, progress=lambda *step: steps.append(step))
        assert steps and done["rows"] == {done["key"]: 4}
    await assert_reads(URL, encryption_keys=[NEW.encode()])
    for keys in ([], [OLD]):
        with raises(EncryptionError):
            await assert_reads(URL, encryption_keys=keys)

    command(f"export {URL} clear.jsonl", variables={"SESSION_STORE_KEYS": f"{NEW},{OLD}"})
    command("import sqlite:///clear.db clear.jsonl")
    await assert_reads("sqlite:///clear.db")


asyncio.run(main())
