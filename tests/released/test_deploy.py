"""A deploy is "migrate, then roll out": the last release writes throughout, and no write fails or is lost."""

import asyncio
import json

import pytest

from session_store import ColumnSessionService, operations
from tests.released import source
from tests.released.content import ENCRYPTION_KEYS, key
from tests.released.support import revision_of
from tests.released.writer import Writer
from tests.support import texts

WRITER = ["-m", "tests.released.writer"]


async def write_more(process):
    print(file=process.stdin, flush=True)
    return json.loads(await asyncio.to_thread(process.stdout.readline))


def by_writer(stored, names):
    """Each writer's texts, in the order in which they were stored."""
    return {name: [text for text in stored if text.split()[0] == name] for name in names}


async def assert_all_is_stored(service, reports):
    appended, turns = (
        {name: each["acknowledged"][kind] for name, each in reports.items()} for kind in ("appends", "turns")
    )
    session = await service.get_session(**key("appends"))
    assert by_writer(texts(session), reports) == appended
    assert session.state == {scope + name: sent[-1] for name, sent in appended.items() for scope in ("", "user:")}

    stored = [each.output or each.content.parts[0].text for each in (await service.get_session(**key("turns"))).events]
    messages = stored[::3]
    assert by_writer(messages, reports) == turns
    assert stored == [message + end for message in messages for end in ("", " taken", " taken and shipped")]
    runs = (await operations.list_runs(service, limit=10_000)).items
    assert [(run.status, run.attempts) for run in runs] == [("finished", 1)] * len(messages)


@pytest.mark.parametrize("keys", ["", pytest.param(ENCRYPTION_KEYS[0], marks=pytest.mark.slow)], ids=["clear", "keys"])
async def test_migrate_then_roll_out(url, keys, released_source, python_on, monkeypatch):
    released, working_tree = python_on(source.LAST_RELEASE), python_on(source.WORKING_TREE)
    monkeypatch.setenv("SESSION_STORE_KEYS", keys)
    with source.start(released_source, *WRITER, url, "old") as old:
        await write_more(old)
        released_revision = await revision_of(url)

        await asyncio.to_thread(working_tree.run, "-m", "session_store", "upgrade", url)
        migrated_revision = await revision_of(url)
        assert (await write_more(old))["stale_handles"] == 0

        async with Writer(url, "new", create_tables=False) as new:
            await asyncio.gather(new.write_more(), write_more(old))
            options = {"stdin": "\n", "variables": {"SESSION_STORE_KEYS": keys}}
            restarted = await asyncio.to_thread(released.run, *WRITER, url, "restarted", **options)
            last_of_old, _ = await asyncio.to_thread(old.communicate)
            await new.write_more()
    assert old.returncode == 0

    reports = {"old": json.loads(last_of_old), "restarted": json.loads(restarted.splitlines()[-1]), "new": new.report()}
    async with ColumnSessionService(url, create_tables=False) as service:
        await assert_all_is_stored(service, reports)
    assert released_revision < migrated_revision == await revision_of(url)
